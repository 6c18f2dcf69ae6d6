"""Show on arrays that a large part keeps its table's general rules, which is several times faster than SQL.

A rule that is not shown to hold may hold all the same: its query decides, and lists the offenders.
"""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.errors import EmbryoDBError
from embryodb.spec import TABLES, Column, Key, Part, Reference, Table
from embryodb.spec.rules import rules_of
from embryodb.store.parquet import read_part
from embryodb.store.snapshot import Snapshot

LEAST_ROWS = 10_000  # below this, one query over many files is quicker
THREADS = min(os.cpu_count() or 1, 4)  # each holds a file
_MIXER = 0x5851F42D4C957F2D  # odd, so that multiplying by it loses no bits


def screen(snapshot: Snapshot, keys: Iterable[Key]) -> set[tuple[str, str]]:
    """Pairs of a file's path and the name of a rule that it keeps."""

    def kept(key: Key) -> list[tuple[str, str]]:
        part = snapshot.by_key[key]
        try:
            return [(part["path"], rule) for rule in _kept(snapshot, TABLES[key.table], part)]
        except EmbryoDBError:  # a page that cannot be decoded
            return []

    large = [
        key
        for key in keys
        if key.table in TABLES
        and (part := snapshot.by_key.get(key))
        and part["rows"] >= LEAST_ROWS
        and "first_row" not in part
    ]
    with ThreadPoolExecutor(THREADS) as pool:
        return {pair for pairs in pool.map(kept, large) for pair in pairs}


def _kept(snapshot: Snapshot, table: Table, part: Part) -> Iterator[str]:
    rules = rules_of(table)
    reused = {
        name for rule in rules for name in (rule.reference.columns if rule.reference else rule.distinct)
    }
    names = [column.name for column in table.columns if column.name not in table.split]
    size = len(names) if part["rows"] < 2**20 else 1  # columns read at once
    held: dict[str, pa.ChunkedArray] = {}
    tame = all(name in part for name in table.split)
    for first in range(0, len(names), size):
        rows = read_part(snapshot, part, names[first : first + size])
        for column in (column for column in table.columns if column.name in rows.column_names):
            tame = tame and _is_tame(column, rows[column.name])
            if column.name in reused:
                held[column.name] = rows[column.name]
    if tame:
        yield from ("required", "finite", "range")
    alone = [part] == snapshot.parts(
        table.name, part.get("specimen"), gene=part.get("gene"), target=part.get("target")
    )
    for rule in rules:
        if rule.distinct and alone and {*table.split} <= {*rule.distinct}:
            if _are_distinct([held[name] for name in rule.distinct if name in held]):
                yield rule.name
        elif rule.reference and _resolves(snapshot, part, rule.reference, held):
            yield rule.name


def _is_tame(column: Column, values: pa.ChunkedArray) -> bool:
    if values.null_count and not column.nullable:
        return False
    if values.null_count == len(values) or column.type == "BOOLEAN":
        return True
    if column.type == "VARCHAR":
        return not column.values or set(values.unique().to_pylist()) <= {*column.values, None}
    if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        return False
    chunks = [chunk.to_numpy() for chunk in values.drop_null().chunks if len(chunk)]
    ends = np.array([(chunk.min(), chunk.max()) for chunk in chunks], float)  # NaN if any value is
    low, high = column.bounds or (-np.inf, None)
    return bool(np.isfinite(ends).all() and low <= ends.min() and (high is None or ends.max() <= high))


def _are_distinct(columns: list[pa.ChunkedArray]) -> bool:
    """Equal rows have equal codes, so rows whose codes all differ are distinct."""
    if not columns or any(values.null_count for values in columns):
        return False
    codes = np.zeros(len(columns[0]), np.int64)
    for values in columns:
        if not pa.types.is_integer(values.type):
            return False
        codes *= _MIXER
        codes += values.to_numpy()
    codes.sort()
    return not (codes[1:] == codes[:-1]).any()


def _resolves(snapshot: Snapshot, part: Part, reference: Reference, held: dict[str, pa.ChunkedArray]) -> bool:
    """For a reference to the specimen's or target's own rows: look up the last column, and compare the others."""
    (owner, *ours), (owned, *theirs) = reference.columns, reference.to or reference.columns
    if owned != "specimen" or not isinstance(specimen := part.get(owner), str) or not {*ours} <= held.keys():
        return False
    if not ours:
        return bool(snapshot.parts(reference.table, specimen))
    other = snapshot.read(reference.table, specimen, columns=theirs)
    if all(held[a].equals(other[b]) for a, b in zip(ours, theirs, strict=True)):
        return True
    rows = pc.index_in(held[ours[-1]], other[theirs[-1]].combine_chunks(), skip_nulls=True)
    return rows.null_count == held[ours[-1]].null_count and all(
        held[a].equals(other[b].take(rows)) for a, b in zip(ours[:-1], theirs, strict=False)
    )
