"""Specimens and their lineages."""

from embryodb.spec.model import (
    CELL,
    FRAME,
    NOT_NEGATIVE,
    NUCLEUS,
    OF_CELL,
    OF_FRAME,
    OF_NUCLEUS,
    OF_SPECIMEN,
    SPECIMEN,
    TIME,
    UNIT_INTERVAL,
    Column,
    Reference,
    Rule,
    Table,
    unique,
)

SPECIMENS = Table(
    "specimens",
    "One row for each embryo. Users' own columns follow.",
    "input",
    (
        SPECIMEN,
        Column("kind", "VARCHAR", "Tracked, stained or pooled.", values=("live", "fixed", "canonical")),
        Column("species", "VARCHAR", "Free text.", nullable=True),
        Column("temperature_c", "DOUBLE", "At which it developed.", "°C", nullable=True, bounds=(-5, 60)),
        Column(
            "start_time",
            "DOUBLE",
            "From fertilisation to the first frame. Where it is null, times count from the first frame.",
            "min",
            nullable=True,
        ),
        Column(
            "stage", "DOUBLE", "A fixed specimen's declared age.", "min", nullable=True, bounds=NOT_NEGATIVE
        ),
        Column("replicate", "VARCHAR", "Free text.", nullable=True),
        Column("source", "VARCHAR", "The file that it came from.", nullable=True),
        Column("space_calibrated", "BOOLEAN", "False: lengths are in the source's voxels, not micrometres."),
        Column("time_calibrated", "BOOLEAN", "False: times count frames, not minutes."),
        Column("voxel_size", "DOUBLE[]", "Z, Y, X, where one was applied.", "µm", nullable=True),
    ),
    key=("specimen",),
    open=True,
)

FRAMES = Table(
    "frames",
    "The time of each frame. Frames may be unevenly spaced, and may hold no nucleus.",
    "input",
    (SPECIMEN, FRAME, TIME),
    key=("specimen", "frame"),
    order=("frame",),
    references=(OF_SPECIMEN,),
    rules=(
        Rule(
            "time_runs_forward",
            "A later frame has a later time.",
            "FROM frames QUALIFY time <= lag(time) OVER (PARTITION BY specimen ORDER BY frame)",
        ),
        Rule(
            "fixed_has_one",
            "A fixed specimen has one frame.",
            """SELECT specimen, count(*) AS frames FROM frames JOIN specimens USING (specimen)
            WHERE kind = 'fixed' GROUP BY ALL HAVING count(*) > 1""",
        ),
    ),
)

CELLS = Table(
    "cells",
    "Chains of nuclei, numbered from 0 in pre-order: the clone of a cell is `cell` to `subtree_end - 1`.",
    "input",
    (
        SPECIMEN,
        CELL,
        Column("parent", "INTEGER", "The mother; null at a root.", nullable=True),
        Column("root", "INTEGER", "The earliest ancestor, or the cell itself."),
        Column("name", "VARCHAR", "The name that `pool` gave to a canonical cell.", nullable=True),
        Column("given_name", "VARCHAR", "The name in the source.", nullable=True),
        Column("generation", "INTEGER", "Divisions since the root.", bounds=NOT_NEGATIVE),
        Column("first_frame", "INTEGER", "The frame of its first nucleus."),
        Column("last_frame", "INTEGER", "The frame of its last nucleus."),
        Column(
            "fate",
            "VARCHAR",
            "How it ends. `loss`: the track stops before the movie does, for no stated reason.",
            values=("division", "death", "loss", "end"),
        ),
        Column("subtree_end", "INTEGER", "One past the last cell of its clone."),
    ),
    key=("specimen", "cell"),
    order=("cell",),
    references=(OF_SPECIMEN, Reference(("specimen", "parent"), "cells", ("specimen", "cell"))),
    rules=(
        Rule(
            "no_cycle",
            "A parent has a lower number than its child, so no cell is its own ancestor.",
            "FROM cells WHERE parent >= cell",
        ),
        Rule(
            "one_parent",
            "A cell has one parent.",
            """SELECT specimen, cell, list(parent ORDER BY parent) AS parents FROM cells
            GROUP BY ALL HAVING min(coalesce(parent, -1)) <> max(coalesce(parent, -1))""",
            unique("key", "cells", "specimen", "cell", whole=True).screen,
        ),
        Rule(
            "time_runs_forward",
            "A cell starts after its parent ends, and does not end before it starts.",
            """SELECT c.* FROM cells c LEFT JOIN cells p ON (p.specimen, p.cell) = (c.specimen, c.parent)
            WHERE c.first_frame <= p.last_frame OR c.last_frame < c.first_frame""",
        ),
        Rule(
            "ancestry",
            "`root` and `generation` follow from the parent's.",
            """SELECT c.* FROM cells c LEFT JOIN cells p ON (p.specimen, p.cell) = (c.specimen, c.parent)
            WHERE c.root <> coalesce(p.root, c.cell) OR c.generation <> coalesce(p.generation + 1, 0)""",
        ),
        Rule(
            "intervals",
            "The clones of the roots tile the numbers from 0, and those of a cell's children tile the rest of its "
            "own.",
            """WITH last AS (SELECT specimen, parent, max(subtree_end) AS stop FROM cells GROUP BY ALL)
            SELECT c.* FROM cells c LEFT JOIN last ON (last.specimen, last.parent) = (c.specimen, c.cell)
            QUALIFY c.subtree_end <> coalesce(stop, c.cell + 1) OR c.cell <> coalesce(
                lag(c.subtree_end) OVER (PARTITION BY c.specimen, c.parent ORDER BY c.cell), c.parent + 1, 0)""",
        ),
        Rule(
            "fate",
            "A cell's fate is `division` exactly when it has a child.",
            "FROM cells WHERE (fate = 'division') <> (subtree_end > cell + 1)",
        ),
        Rule(
            "lifetime",
            "A cell has nuclei, from `first_frame` to `last_frame`.",
            """FROM cells c ANTI JOIN (
                SELECT specimen, cell, min(frame) AS first_frame, max(frame) AS last_frame FROM nuclei GROUP BY ALL
            ) USING (specimen, cell, first_frame, last_frame)""",
        ),
    ),
)

NUCLEI = Table(
    "nuclei",
    "One row for each detection. A nucleus is linked from the one before it in its cell, or from the last one of "
    "the mother. A large part may be sorted by its `blocks` of frames first.",
    "input",
    (
        SPECIMEN,
        Column(
            "nucleus",
            "BIGINT",
            "Assigned once and never renumbered; the source's id where that is an integer.",
        ),
        CELL,
        FRAME,
        TIME,
        *(
            Column(axis, "FLOAT", "Position; null in a lineage without positions.", "µm", nullable=True)
            for axis in "xyz"
        ),
        Column(
            "volume",
            "FLOAT",
            "Its volume, or its area in flat data.",
            "µm³",
            nullable=True,
            bounds=NOT_NEGATIVE,
        ),
        Column("label", "BIGINT", "Its value in the label image.", nullable=True, bounds=(1, None)),
        Column("source_id", "VARCHAR", "Its id in the source; null where that is `nucleus`.", nullable=True),
        Column(
            "link_probability",
            "FLOAT",
            "Of the link to it; null where the link was given.",
            nullable=True,
            bounds=UNIT_INTERVAL,
        ),
    ),
    key=("specimen", "nucleus"),
    order=("cell", "frame"),
    references=(OF_CELL, Reference(("specimen", "time", "frame"), "frames")),
    rules=(
        Rule(
            "one_per_frame",
            "A cell has one nucleus in a frame. The rows are sorted, so a second would follow the first.",
            """SELECT specimen, cell, frame FROM nuclei
            QUALIFY frame = lag(frame) OVER () AND cell = lag(cell) OVER () AND specimen = lag(specimen) OVER ()""",
        ),
        Rule(
            "positions",
            "A specimen has all of its positions, or none.",
            """SELECT specimen, count(*) AS nuclei, least(count(x), count(y), count(z)) AS placed FROM nuclei
            GROUP BY ALL HAVING count(x) + count(y) + count(z) NOT IN (0, 3 * count(*))""",
        ),
        unique("unique_source_id", "nuclei", "specimen", "source_id"),
        unique("unique_label", "nuclei", "specimen", "frame", "label", whole=True),
    ),
)

FEATURES = Table(
    "features",
    "Whatever else a source says of its nuclei (intensity, radius, tags), in its own columns and units.",
    "input",
    (SPECIMEN, NUCLEUS),
    key=("specimen", "nucleus"),
    references=(OF_NUCLEUS,),
    open=True,
)

EXTRA_LINKS = Table(
    "extra_links",
    "Links that a tree cannot hold: the second link into a merge.",
    "input",
    (
        SPECIMEN,
        Column("source", "BIGINT", "The earlier nucleus."),
        Column("target", "BIGINT", "The later one."),
    ),
    key=("specimen", "source", "target"),
    references=tuple(
        Reference(("specimen", end), "nuclei", ("specimen", "nucleus")) for end in ("source", "target")
    ),
)

CONTACTS = Table(
    "contacts",
    "Cells that touch in a frame, each pair once.",
    "input",
    (
        SPECIMEN,
        FRAME,
        Column("cell_a", "INTEGER", "The cell with the lower number."),
        Column("cell_b", "INTEGER", "The other."),
        Column("area", "FLOAT", "Of the contact.", "µm²", nullable=True, bounds=NOT_NEGATIVE),
    ),
    key=("specimen", "frame", "cell_a", "cell_b"),
    references=(
        OF_FRAME,
        *(
            Reference(("specimen", "frame", end), "nuclei", ("specimen", "frame", "cell"))
            for end in ("cell_a", "cell_b")
        ),
    ),
    rules=(Rule("ordered", "`cell_a` is less than `cell_b`.", "FROM contacts WHERE cell_a >= cell_b"),),
)

CELL_NAMES = Table(
    "cell_names",
    "Names that cells got after import: from `curated_names` (with a null target), or from a match.",
    "derived",
    (
        SPECIMEN,
        Column("target", "VARCHAR", "The specimen whose cell lent the name.", nullable=True),
        CELL,
        Column("name", "VARCHAR", "The name."),
        Column("probability", "FLOAT", "That the name is right.", bounds=UNIT_INTERVAL),
    ),
    key=("specimen", "target", "cell"),
    split=("specimen", "target"),
    references=(OF_CELL,),
)

TABLES = (SPECIMENS, FRAMES, CELLS, NUCLEI, FEATURES, EXTRA_LINKS, CONTACTS, CELL_NAMES)
