"""The words in which tables are defined, and the rules that follow from their columns, keys and references."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal

UNIT_INTERVAL = (0, 1)
NOT_NEGATIVE = (0, None)
ARROW_TYPES = {
    "BOOLEAN": "bool",
    "TINYINT": "int8",
    "SMALLINT": "int16",
    "INTEGER": "int32",
    "BIGINT": "int64",
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "VARCHAR": "string",
    "BLOB": "binary",
    "TIMESTAMP": "timestamp[us]",
}


@dataclass(frozen=True)
class Column:
    name: str
    type: str  # a key of `ARROW_TYPES`, or one followed by []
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

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]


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


@cache
def rules_of(table: Table) -> tuple[Rule, ...]:
    """Every rule of a table: the general ones, then its own."""
    columns = table.columns
    last = next(column for column in columns if column.name == table.key[-1])
    row_rules = {
        "required": (
            "Columns that are not optional have a value.",
            [f'"{column.name}" IS NULL' for column in columns if not column.nullable],
        ),
        "finite": ("Numbers are finite.", [test for column in columns for test in _not_finite(column)]),
        "range": (
            "Values lie within their column's bounds or choices.",
            [test for column in columns for test in _out_of_range(column)],
        ),
    }
    return (
        *(
            Rule(name, doc, f"FROM {table.name} WHERE {' OR '.join(tests)}")
            for name, (doc, tests) in row_rules.items()
            if tests
        ),
        unique("key", table.name, *table.key, skip_nulls=False, whole=last.type in ("INTEGER", "BIGINT")),
        *(_reference(table, reference) for reference in table.references),
        *table.rules,
    )


def unique(name: str, table: str, *columns: str, skip_nulls: bool = True, whole: bool = False) -> Rule:
    """No two rows agree in these columns. With `skip_nulls`, rows whose last one is null do not count.

    Where the last one is `whole` numbers, the screen keeps a bit for each in place of a group.
    """
    where = f'WHERE "{columns[-1]}" IS NOT NULL' if skip_nulls else ""
    listed = ", ".join(f'"{column}"' for column in columns)
    *first, last = (f'"{column}"' for column in columns)
    screen = f"""SELECT 1 FROM {table} {where} GROUP BY {", ".join([*first, last])} >> 6
        HAVING count(*) > coalesce(bit_count(bit_or(1::UBIGINT << ({last} & 63)::UBIGINT)), 0)"""
    return Rule(
        name,
        f"No two rows have the same {', '.join(columns)}.",
        f"SELECT {listed}, count(*) AS copies FROM {table} {where} GROUP BY ALL HAVING copies > 1",
        screen if whole else "",
    )


def _not_finite(column: Column) -> Iterator[str]:
    if column.type in ("FLOAT", "DOUBLE"):
        yield f'NOT isfinite("{column.name}")'
    elif column.type in ("FLOAT[]", "DOUBLE[]"):
        yield f'NOT isfinite(list_sum("{column.name}"))'


def _out_of_range(column: Column) -> Iterator[str]:
    if column.values:
        yield f'"{column.name}" NOT IN ({", ".join(map(repr, column.values))})'
    for sign, bound in zip("<>", column.bounds or (), strict=False):
        if bound is not None:
            yield f'"{column.name}" {sign} {bound}'


def _reference(table: Table, reference: Reference) -> Rule:
    pairs = list(zip(reference.columns, reference.to or reference.columns, strict=True))
    joined = " AND ".join(f'a."{ours}" = b."{theirs}"' for ours, theirs in pairs)
    given = " AND ".join(f'a."{ours}" IS NOT NULL' for ours, _ in pairs)
    return Rule(
        f"{reference.columns[-1]}_exists",
        f"({', '.join(reference.columns)}) is in `{reference.table}`.",
        f"FROM {table.name} a ANTI JOIN {reference.table} b ON {joined} WHERE {given}",
    )
