"""What a reference has in place of members."""

from embryodb.spec.model import (
    CELL,
    FRAME,
    NOT_NEGATIVE,
    OF_CELL,
    OF_SPECIMEN,
    SPECIMEN,
    UNIT_INTERVAL,
    Column,
    Reference,
    Table,
)

TABLES = (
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
        (
            SPECIMEN,
            CELL,
            Column("key", "VARCHAR", "What is said, such as `tissue`."),
            Column("value", "VARCHAR", "As text."),
            Column("share", "FLOAT", "Of the cell's terminal descendants.", bounds=UNIT_INTERVAL),
        ),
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
