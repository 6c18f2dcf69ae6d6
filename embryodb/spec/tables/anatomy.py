"""What cells are, and which way an embryo faces."""

from embryodb.spec.model import CELL, OF_CELL, SPECIMEN, UNIT_INTERVAL, Column, Table
from embryodb.spec.tables.curation import WHICH_CELL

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

TABLES = (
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
        (
            SPECIMEN,
            CELL,
            *_ANNOTATION,
            Column("share", "FLOAT", "Of the cell's terminal descendants.", bounds=UNIT_INTERVAL),
        ),
        key=("specimen", "cell", "key", "value"),
        references=(OF_CELL,),
    ),
)
