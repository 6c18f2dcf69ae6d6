"""The words in which tables and their rules are defined."""

from dataclasses import dataclass
from typing import Literal

UNIT_INTERVAL = (0, 1)
NOT_NEGATIVE = (0, None)


@dataclass(frozen=True)
class Column:
    name: str
    type: str  # a key of `spec.arrow.TYPES`, or one followed by []
    doc: str
    unit: str = ""
    nullable: bool = False
    bounds: tuple[float, float | None] | None = None  # inclusive
    values: tuple[str, ...] = ()
    since: int = 1  # the format version that added it; an older atlas has it as null


@dataclass(frozen=True)
class Reference:
    """Where none of `columns` is null, they equal `to` (by default, the same names) in a row of `table`."""

    columns: tuple[str, ...]
    table: str
    to: tuple[str, ...] = ()


@dataclass(frozen=True)
class Rule:
    """A query that gives the rows of one table that break the rule.

    It names stored tables, not views. Its own table holds only the parts being checked, and the others
    hold at least the rows of those parts' specimens and targets.
    """

    name: str
    doc: str
    sql: str
    screen: str = ""  # a quicker query, which has rows if that one has


@dataclass(frozen=True)
class Table:
    """A stored table. Each part of it has one value in the columns that `split` names."""

    name: str
    doc: str
    role: Literal["input", "curation", "choice", "derived", "history"]
    columns: tuple[Column, ...]
    key: tuple[str, ...]
    split: tuple[Literal["specimen", "gene", "target"], ...] = ("specimen",)
    references: tuple[Reference, ...] = ()
    rules: tuple[Rule, ...] = ()
    order: tuple[str, ...] = ()  # the columns by which the rows of a part are sorted
    open: bool = False  # whether users' own columns follow the fixed ones


SPECIMEN = Column("specimen", "VARCHAR", "The specimen's name.")
TARGET = Column("target", "VARCHAR", "The specimen that it was matched to.")
GENE = Column("gene", "VARCHAR", "The gene's name. Letter case matters.")
CELL = Column("cell", "INTEGER", "The cell's number in its specimen.")
NUCLEUS = Column("nucleus", "BIGINT", "The nucleus's id in its specimen.")
FRAME = Column("frame", "INTEGER", "The frame number, as in the source.")
TIME = Column("time", "DOUBLE", "The time of the frame.", "min")

OF_SPECIMEN = Reference(("specimen",), "specimens")
OF_TARGET = Reference(("target",), "specimens", ("specimen",))
OF_CELL = Reference(("specimen", "cell"), "cells")
OF_NUCLEUS = Reference(("specimen", "nucleus"), "nuclei")
OF_FRAME = Reference(("specimen", "frame"), "frames")
