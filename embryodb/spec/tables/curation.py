"""What people corrected and chose. It outlives cell numbers, lineages and specimens."""

from embryodb.spec.model import (
    FRAME,
    GENE,
    NOT_NEGATIVE,
    NUCLEUS,
    OF_NUCLEUS,
    SPECIMEN,
    UNIT_INTERVAL,
    Column,
    Rule,
    Table,
)

WHICH_CELL = (
    Column("source_id", "VARCHAR", "A nucleus of the cell. Null in a canonical specimen.", nullable=True),
    Column(
        "cell_name",
        "VARCHAR",
        "What the author called the cell. Without a `source_id`, its name in the stored `cells`.",
        nullable=True,
    ),
)


def _keyed(table: str) -> Rule:
    return Rule(
        "keyed",
        "A row has a `source_id` or a `cell_name`.",
        f"FROM {table} WHERE source_id IS NULL AND cell_name IS NULL",
    )


CURATED_NAMES = Table(
    "curated_names",
    "Names for cells, which override those of the source.",
    "curation",
    (SPECIMEN, *WHICH_CELL, Column("name", "VARCHAR", "The name to give.")),
    key=("specimen", "source_id", "cell_name"),
    rules=(_keyed("curated_names"),),
)

CURATED_LINKS = Table(
    "curated_links",
    "Links that the lineage must have, or must not.",
    "curation",
    (
        SPECIMEN,
        Column("source", "VARCHAR", "The `source_id` of the earlier nucleus."),
        Column("target", "VARCHAR", "That of the later one."),
        Column("linked", "BOOLEAN", "True pins the link; false forbids it."),
    ),
    key=("specimen", "source", "target"),
)

CURATED_STATES = Table(
    "curated_states",
    "Expression states that a biologist is sure of.",
    "curation",
    (
        SPECIMEN,
        GENE,
        *WHICH_CELL,
        Column(
            "time", "DOUBLE", "With `cell_name`: when. Null: all of the cell's life.", "min", nullable=True
        ),
        Column("state", "TINYINT", "1 on, 0 off. Without `cell_name`, at that nucleus.", bounds=(0, 1)),
        Column(
            "phase",
            "DOUBLE",
            "In a canonical specimen, how far `time` is through the cell's life.",
            nullable=True,
            bounds=UNIT_INTERVAL,
            since=2,
        ),
    ),
    key=("specimen", "gene", "source_id", "cell_name", "time"),
    split=("specimen", "gene"),
    rules=(_keyed("curated_states"),),
)

ANCHORS = Table(
    "anchors",
    "Where the nuclei of unresolved curation were, with a sample of the others. A curated row whose id reads "
    "`17 (unresolved 2)` means the nucleus 17 of set 2.",
    "curation",
    (
        SPECIMEN,
        Column("set", "INTEGER", "Numbers the lineages that the specimen had."),
        Column("id", "VARCHAR", "The nucleus's source id in that lineage."),
        Column("cell_name", "VARCHAR", "Its cell's given name.", nullable=True),
        FRAME,
        *(Column(axis, "FLOAT", "Position.", "µm", nullable=True) for axis in "xyz"),
        Column(
            "reach",
            "FLOAT",
            "Half the distance to the nearest nucleus.",
            "µm",
            nullable=True,
            bounds=NOT_NEGATIVE,
        ),
    ),
    key=("specimen", "set", "id"),
)

CELL_ANCHORS = Table(
    "cell_anchors",
    "For every name that a canonical cell has had, its nuclei in the members. Names and curation follow them.",
    "curation",
    (
        SPECIMEN,
        Column("target", "VARCHAR", "The canonical specimen."),
        Column("name", "VARCHAR", "The name in its stored `cells`."),
        Column("source_id", "VARCHAR", "A nucleus of the member."),
        Column("current", "BOOLEAN", "Whether the member's latest pool had the name."),
    ),
    key=("specimen", "target", "name", "source_id"),
    split=("specimen", "target"),
)

UNCURATED_LINKS = Table(
    "uncurated_links",
    "A lineage as it was before `curated_links` changed it, in the order of its rows. Other lineages have no part.",
    "derived",
    (
        SPECIMEN,
        NUCLEUS,
        Column("parent", "BIGINT", "The place of its predecessor among these rows, from 0.", nullable=True),
        Column("probability", "FLOAT", "Of that link.", nullable=True, bounds=UNIT_INTERVAL),
        Column("new_cell", "BOOLEAN", "It starts a cell although it has no sister."),
        Column("name", "VARCHAR", "Its cell's given name.", nullable=True),
        Column("fate", "VARCHAR", "At the last nucleus of a cell that does not divide.", nullable=True),
    ),
    key=("specimen", "nucleus"),
    references=(OF_NUCLEUS,),
)

CHOICES = Table(
    "choices",
    "Specimens' roles, and options that commands remember. A part holds one option, which is its `name`.",
    "choice",
    (
        SPECIMEN,
        Column("target", "VARCHAR", "The specimen for which it holds; null for all.", nullable=True),
        Column("option", "VARCHAR", "`role`, or the name of a command's option."),
        Column("value", "VARCHAR", "As JSON. A role is `member`, `compared` or `control`."),
    ),
    key=("specimen", "target", "option"),
    split=("specimen", "target"),
    rules=(Rule("json", "A value is JSON.", "FROM choices WHERE NOT json_valid(value)"),),
)

TABLES = (CURATED_NAMES, CURATED_LINKS, CURATED_STATES, ANCHORS, CELL_ANCHORS, UNCURATED_LINKS, CHOICES)
