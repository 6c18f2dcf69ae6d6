"""What a canonical specimen knows beyond its cells and nuclei: from its members, or from a reference file."""

from embryodb.spec.model import (
    CELL,
    FRAME,
    NOT_NEGATIVE,
    OF_CELL,
    OF_FRAME,
    OF_SPECIMEN,
    OF_TARGET,
    SPECIMEN,
    TARGET,
    UNIT_INTERVAL,
    Column,
    Reference,
    Table,
)
from embryodb.spec.tables.curation import CELL_ANNOTATION

_PRESENCE = Column(
    "presence",
    "FLOAT",
    "The share that have the cell, of the embryos that were filmed long enough to show it.",
    bounds=UNIT_INTERVAL,
)
_TARGET_CELL = Column("target_cell", "INTEGER", "The canonical cell's number.")
_OF_TARGET_CELL = Reference(("target", "target_cell"), "cells", ("specimen", "cell"))


def _mean_and_sd(name: str, what: str) -> tuple[Column, Column]:
    return (
        Column(f"{name}_mean", "DOUBLE", f"{what}, in the embryos that show it.", "min", nullable=True),
        Column(
            f"{name}_sd", "DOUBLE", "Null with fewer than two.", "min", nullable=True, bounds=NOT_NEGATIVE
        ),
    )


CANONICAL_CELLS = Table(
    "canonical_cells",
    "Presence and timing of each canonical cell, in canonical time. The view adds its name.",
    "derived",
    (
        SPECIMEN,
        CELL,
        Column("n_embryos", "INTEGER", "The embryos that have the cell.", bounds=NOT_NEGATIVE),
        _PRESENCE,
        *_mean_and_sd("birth_time", "Its mother's division"),
        *_mean_and_sd("division_time", "Its own division"),
        *_mean_and_sd("cycle_length", "From the one to the other"),
    ),
    key=("specimen", "cell"),
    references=(OF_CELL,),
)

CANONICAL_POSITIONS = Table(
    "canonical_positions",
    "The spread between embryos of each canonical nucleus. The view adds its time, mean position and volume.",
    "derived",
    (
        SPECIMEN,
        CELL,
        FRAME,
        *(
            Column(
                f"cov_{axes}",
                "FLOAT",
                "Sample covariance of position; null with fewer than two embryos.",
                "µm²",
                nullable=True,
                bounds=NOT_NEGATIVE if axes[0] == axes[1] else None,
            )
            for axes in ("xx", "xy", "xz", "yy", "yz", "zz")
        ),
        Column("n_embryos", "INTEGER", "The embryos that show the cell at this age.", bounds=NOT_NEGATIVE),
        _PRESENCE,
        Column("cell_volume", "FLOAT", "Of the whole cell.", "µm³", nullable=True, bounds=NOT_NEGATIVE),
    ),
    key=("specimen", "cell", "frame"),
    references=(OF_CELL, OF_FRAME),
)

MEMBERS = Table(
    "members",
    "The specimens that `pool` matched to a canonical one.",
    "derived",
    (
        SPECIMEN,
        TARGET,
        Column("averaged", "BOOLEAN", "False for one that was only compared."),
        Column("first_time", "DOUBLE", "The canonical time at which its movie starts.", "min"),
        Column("last_time", "DOUBLE", "That up to which it shows the whole embryo.", "min"),
    ),
    key=("specimen", "target"),
    split=("specimen", "target"),
    references=(OF_SPECIMEN, OF_TARGET),
)

MEMBER_CELLS = Table(
    "member_cells",
    "Each canonical cell in each member that has it or could have shown it. Times are canonical.",
    "derived",
    (
        SPECIMEN,
        TARGET,
        _TARGET_CELL,
        Column("present", "BOOLEAN", "Whether the member has the cell."),
        Column("birth_time", "DOUBLE", "Null if not seen.", "min", nullable=True),
        Column("division_time", "DOUBLE", "Null if not seen.", "min", nullable=True),
        Column("first_time", "DOUBLE", "Its birth, or when it is first seen.", "min", nullable=True),
        Column("last_time", "DOUBLE", "Its division, or when it is last seen.", "min", nullable=True),
        Column(
            "distance", "FLOAT", "RMS, from the canonical path.", "µm", nullable=True, bounds=NOT_NEGATIVE
        ),
    ),
    key=("specimen", "target", "target_cell"),
    split=("specimen", "target"),
    references=(OF_SPECIMEN, _OF_TARGET_CELL),
)

NAME_CONFLICTS = Table(
    "name_conflicts",
    "Cells whose given name is not that of the canonical cell that their path and descent make them.",
    "derived",
    (
        SPECIMEN,
        TARGET,
        CELL,
        Column("given_name", "VARCHAR", "What it was called."),
        _TARGET_CELL,
        Column("canonical_name", "VARCHAR", "What it seems to be."),
        Column("probability", "DOUBLE", "That it is that cell.", bounds=UNIT_INTERVAL),
    ),
    key=("specimen", "target", "cell"),
    split=("specimen", "target"),
    references=(OF_CELL, _OF_TARGET_CELL),
)


TABLES = (
    CANONICAL_CELLS,
    CANONICAL_POSITIONS,
    MEMBERS,
    MEMBER_CELLS,
    NAME_CONFLICTS,
    Table(
        "reference_cards",
        "One row for each canonical specimen that came from a reference file.",
        "input",
        (
            SPECIMEN,
            Column("description", "VARCHAR", "What it shows."),
            Column("n_embryos", "INTEGER", "That were pooled.", bounds=(1, None)),
            Column("sources", "VARCHAR[]", "Whose data it summarises."),
            Column("terms", "VARCHAR", "On which it may be used."),
            Column("accuracy", "VARCHAR[]", "How well it names the cells of other embryos."),
            Column("sha256", "VARCHAR", "Of the file."),
        ),
        key=("specimen",),
        references=(OF_SPECIMEN,),
    ),
    Table(
        "reference_arrays",
        "The mixture of Gaussians that `register` would otherwise estimate from the members.",
        "input",
        (
            SPECIMEN,
            Column("name", "VARCHAR", "The array's name."),
            Column("shape", "INTEGER[]", "Its size along each dimension."),
            Column("numbers", "DOUBLE[]", "With the first index changing fastest."),
        ),
        key=("specimen", "name"),
        references=(OF_SPECIMEN,),
    ),
    Table(
        "reference_annotations",
        "The annotations that a reference came with. Those in `annotations` override them, cell by cell.",
        "input",
        CELL_ANNOTATION,
        key=("specimen", "cell", "key", "value"),
        references=(OF_CELL,),
    ),
    Table(
        "reference_contacts",
        "The cells that touched in a reference's members, in some of its frames. Each pair is listed once.",
        "input",
        (
            SPECIMEN,
            FRAME,
            Column("cell_a", "INTEGER", "The cell with the lower number."),
            Column("cell_b", "INTEGER", "The other."),
            Column("area", "FLOAT", "The mean, where they touch.", "µm²", nullable=True, bounds=NOT_NEGATIVE),
            Column(
                "probability", "FLOAT", "The share of `n_embryos` in which they do.", bounds=UNIT_INTERVAL
            ),
            Column("measured", "BOOLEAN", "From masks, and not estimated from nuclei."),
            Column("n_embryos", "INTEGER", "That were looked at and have both cells.", bounds=(1, None)),
        ),
        key=("specimen", "frame", "cell_a", "cell_b"),
        references=tuple(
            Reference(("specimen", "frame", end), "nuclei", ("specimen", "frame", "cell"))
            for end in ("cell_a", "cell_b")
        ),
    ),
)
