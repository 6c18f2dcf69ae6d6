"""What a canonical specimen knows beyond its cells and nuclei."""

from embryodb.spec.model import (
    CELL,
    FRAME,
    NOT_NEGATIVE,
    OF_CELL,
    OF_FRAME,
    SPECIMEN,
    UNIT_INTERVAL,
    Column,
    Table,
)

_SUPPORT = (
    Column("n_embryos", "INTEGER", "The embryos that have the cell.", bounds=NOT_NEGATIVE),
    Column("presence", "FLOAT", "Their share of those that could have shown it.", bounds=UNIT_INTERVAL),
)

CANONICAL_CELLS = Table(
    "canonical_cells",
    "Presence and timing of each canonical cell.",
    "derived",
    (SPECIMEN, CELL, *_SUPPORT),
    key=("specimen", "cell"),
    references=(OF_CELL,),
)

CANONICAL_POSITIONS = Table(
    "canonical_positions",
    "The spread between embryos of each canonical nucleus.",
    "derived",
    (SPECIMEN, CELL, FRAME, *_SUPPORT),
    key=("specimen", "cell", "frame"),
    references=(OF_CELL, OF_FRAME),
)

TABLES = (CANONICAL_CELLS, CANONICAL_POSITIONS)
