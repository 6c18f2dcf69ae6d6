"""What people corrected. It is keyed by source id or name, so it outlives cell numbers and specimens."""

from embryodb.spec.model import GENE, SPECIMEN, Column, Rule, Table

_WHICH = (
    Column("source_id", "VARCHAR", "A nucleus of the cell.", nullable=True),
    Column("cell_name", "VARCHAR", "The cell's name, where there is no `source_id`.", nullable=True),
)


def _keyed(table: str) -> Rule:
    return Rule(
        "keyed",
        "A row has either a `source_id` or a `cell_name`.",
        f"FROM {table} WHERE (source_id IS NULL) = (cell_name IS NULL)",
    )


CURATED_NAMES = Table(
    "curated_names",
    "Names for cells, which override those of the source.",
    "curation",
    (SPECIMEN, *_WHICH, Column("name", "VARCHAR", "The name to give.")),
    key=("specimen", "source_id", "cell_name"),
    rules=(_keyed("curated_names"),),
)

CURATED_LINKS = Table(
    "curated_links",
    "Links that tracking must make, or must not.",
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
        *_WHICH,
        Column(
            "time", "DOUBLE", "With `cell_name`: when. Null: all of the cell's life.", "min", nullable=True
        ),
        Column("state", "TINYINT", "1 on, 0 off. With `source_id`, at that nucleus.", bounds=(0, 1)),
    ),
    key=("specimen", "gene", "source_id", "cell_name", "time"),
    split=("specimen", "gene"),
    rules=(_keyed("curated_states"),),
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

TABLES = (CURATED_NAMES, CURATED_LINKS, CURATED_STATES, CHOICES)
