"""What people corrected and chose. It outlives cell numbers, lineages and specimens."""

from embryodb.spec.model import (
    CELL,
    FRAME,
    GENE,
    NOT_NEGATIVE,
    NUCLEUS,
    OF_CELL,
    OF_NUCLEUS,
    SPECIMEN,
    TARGET,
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


_SOURCE_ID = Column("source_id", "VARCHAR", "A nucleus of the specimen.")

CURATED_NUCLEI = Table(
    "curated_nuclei",
    "Nuclei that were added or deleted, in that order. Reference nuclei show where those places are in a new import "
    "or segmentation, and that it is of the same embryo.",
    "curation",
    (
        SPECIMEN,
        Column("set", "INTEGER", "Numbers the lineages that were edited. Each has its own references."),
        Column("number", "INTEGER", "Orders the rows."),
        Column("kind", "VARCHAR", "What the row is.", values=("added", "deleted", "reference")),
        Column("id", "VARCHAR", "The nucleus's source id in that lineage."),
        FRAME,
        *(Column(axis, "FLOAT", "Position.", "µm") for axis in "xyz"),
        Column(
            "reach",
            "FLOAT",
            "Half the distance to the nearest other nucleus.",
            "µm",
            nullable=True,
            bounds=NOT_NEGATIVE,
        ),
    ),
    key=("specimen", "number"),
)

CURATED_MATCHES = Table(
    "curated_matches",
    "Matches that override those of `pool` and `register`.",
    "curation",
    (
        SPECIMEN,
        TARGET,
        _SOURCE_ID,
        Column(
            "partner",
            "VARCHAR",
            "The stored name of a canonical cell, or the source id of a nucleus in another target. Null: no match.",
            nullable=True,
        ),
    ),
    key=("specimen", "target", "source_id"),
    split=("specimen", "target"),
)

REVIEWS = Table(
    "reviews",
    "Places that were looked at and found right, which the proofreading list leaves out.",
    "curation",
    (SPECIMEN, _SOURCE_ID, Column("kind", "VARCHAR", "What was in doubt, such as `link` or `name`.")),
    key=("specimen", "source_id", "kind"),
)


MESHES = Table(
    "meshes",
    "Imported meshes, which the viewer shows in place of its own. A part holds one frame, which is its `name`.",
    "curation",
    (
        SPECIMEN,
        FRAME,
        Column("name", "VARCHAR", "The object's name in its file."),
        Column("source_id", "VARCHAR", "The nucleus that it shows; null for scenery.", nullable=True),
        Column("colour", "VARCHAR", "In sRGB, as #rrggbb.", nullable=True),
        Column("vertices", "FLOAT[]", "x, y and z of each vertex in turn.", "µm"),
        Column("faces", "INTEGER[]", "The three vertices of each triangle in turn, from 0."),
    ),
    key=("specimen", "frame", "name"),
    rules=(
        Rule(
            "triangles",
            "Vertices and faces come in threes, and each face's vertices exist.",
            """SELECT specimen, frame, name FROM meshes WHERE len(vertices) % 3 + len(faces) % 3 > 0
            OR list_min(faces) < 0 OR list_max(faces) >= len(vertices) // 3""",
        ),
    ),
)


# The direction of each side, where there are anatomical axes.
SIDES = {
    "anterior": (-1, 0, 0),
    "posterior": (1, 0, 0),
    "left": (0, -1, 0),
    "right": (0, 1, 0),
    "ventral": (0, 0, -1),
    "dorsal": (0, 0, 1),
}

_ANNOTATION = (
    Column("key", "VARCHAR", "What is said, such as `tissue`."),
    Column("value", "VARCHAR", "As text."),
)
_SHARE = Column("share", "FLOAT", "Of the cell's terminal descendants.", bounds=UNIT_INTERVAL)
CELL_ANNOTATION = (SPECIMEN, CELL, *_ANNOTATION, _SHARE)

TABLES = (
    CURATED_NAMES,
    CURATED_LINKS,
    CURATED_STATES,
    ANCHORS,
    CELL_ANCHORS,
    UNCURATED_LINKS,
    CHOICES,
    CURATED_NUCLEI,
    CURATED_MATCHES,
    REVIEWS,
    MESHES,
    Table(
        "curated_axes",
        "Cells that mark the sides of a canonical specimen. Its x, y and z are anatomical if it has any.",
        "curation",
        (SPECIMEN, *WHICH_CELL, Column("side", "VARCHAR", "Where the cell lies.", values=tuple(SIDES))),
        key=("specimen", "source_id", "cell_name", "side"),
    ),
    Table(
        "curated_annotations",
        "Annotations of cells that have no systematic name.",
        "curation",
        (SPECIMEN, *WHICH_CELL, *_ANNOTATION),
        key=("specimen", "source_id", "cell_name", "key"),
    ),
    Table(
        "named_annotations",
        "Annotations by Sulston's or Conklin's name, also of cells before or after those that the specimen has.",
        "curation",
        (SPECIMEN, Column("name", "VARCHAR", "In its usual spelling."), *_ANNOTATION),
        key=("specimen", "name", "key"),
    ),
    Table(
        "annotations",
        "A specimen's curated annotations and tags, passed along its tree. `cell_annotations` adds those of matches.",
        "derived",
        CELL_ANNOTATION,
        key=("specimen", "cell", "key", "value"),
        references=(OF_CELL,),
    ),
)
