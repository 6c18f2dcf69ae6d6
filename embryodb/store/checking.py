"""Run the format's rules over a snapshot, in batches of bounded size."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache

import duckdb

from embryodb.spec import TABLES, Key, Part, Rule, Table
from embryodb.spec.manifest import key_of
from embryodb.spec.rules import rules_of
from embryodb.store.scan import column_list, connect, literal_path, no_rows
from embryodb.store.screening import screen
from embryodb.store.snapshot import Snapshot

BATCH_ROWS = 4_000_000
ROWS_SHOWN = 10


@dataclass
class Violation:
    """A broken rule, with its first rows."""

    rule: str
    doc: str
    count: int = 0
    rows: list[dict[str, object]] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [", ".join(f"{name}={str(value)[:200]}" for name, value in row.items()) for row in self.rows]
        if self.count > len(lines):
            lines.append(f"and {self.count - len(lines)} more")
        return "\n    ".join([f"{self.rule}: {self.doc}", *lines])


def broken_rules(
    snapshot: Snapshot,
    changed: Collection[Key] | None = None,
    *,
    unreadable: Collection[Key] = (),
    sound: bool = True,
) -> list[Violation]:
    """Check every part, or only those whose validity the changed keys can affect.

    Args:
        unreadable: Parts that the snapshot no longer lists. What would need one is passed over.
        sound: The files are as the manifest says, so large ones can be screened.
    """
    found = []
    kept = screen(snapshot, snapshot.by_key if changed is None else changed) if sound else set()
    with connect(snapshot) as connection:
        views = _Views(snapshot, connection)
        for table in TABLES.values():
            for rule in rules_of(table) if snapshot.parts(table.name) else ():
                violation = Violation(f"{table.name}.{rule.name}", rule.doc)
                blind = {key.specimen for key in unreadable if key.table in _mentioned(rule) - {table.name}}
                parts = [
                    part
                    for part in _at_stake(snapshot, table, rule, changed)
                    if (part["path"], rule.name) not in kept and not _is_of(part, blind)
                ]
                for batch in _batches(snapshot, table, parts):
                    views.show(table, batch, _mentioned(rule))
                    try:
                        _collect(connection, rule, violation)
                    except duckdb.Error as error:
                        violation.count += 1
                        violation.rows.append({"could not be checked": str(error).splitlines()[0]})
                if violation.count:
                    found.append(violation)
    return found


def _collect(connection: duckdb.DuckDBPyConnection, rule: Rule, violation: Violation) -> None:
    if count := connection.execute(f"SELECT count(*) FROM ({rule.sql})").fetchall()[0][0]:
        violation.count += count
        first = connection.sql(rule.sql).order("ALL").limit(max(ROWS_SHOWN - len(violation.rows), 0))
        violation.rows += [dict(zip(first.columns, row, strict=True)) for row in first.fetchall()]


@cache
def _mentioned(rule: Rule) -> frozenset[str]:
    return frozenset(re.findall(r"(?:FROM|JOIN)\s+(\w+)", rule.sql)) & frozenset(TABLES)


def _at_stake(snapshot: Snapshot, table: Table, rule: Rule, changed: Collection[Key] | None) -> list[Part]:
    parts = snapshot.parts(table.name)
    if changed is None:
        return parts
    others = _mentioned(rule) - {table.name}
    touched = {key.specimen for key in changed if key.table in others}
    if not touched and not any(key.table == table.name for key in changed):
        return []
    return [part for part in parts if _is_of(part, touched) or key_of(table.name, part) in changed]


def _is_of(part: Part, specimens: set[str | None]) -> bool:
    return any(name in specimens for name in (part.get("specimen"), part.get("target")) if name)


def _batches(snapshot: Snapshot, table: Table, parts: list[Part]) -> Iterator[list[Part]]:
    """Whole files, with all the parts in them."""
    wanted = {part["path"] for part in parts}
    parts = [part for part in snapshot.parts(table.name) if part["path"] in wanted] if wanted else []
    sizes: Counter[str] = Counter()
    for part in parts:
        sizes[part["path"]] += part["rows"]
    files: set[str] = set()
    rows = 0
    for index, (path, size) in enumerate(sizes.items(), 1):
        files.add(path)
        rows += size
        if rows >= BATCH_ROWS or index == len(sizes):
            yield [part for part in parts if part["path"] in files]
            files, rows = set(), 0


class _Views:
    """Points the table names of a connection at the files that a batch needs."""

    def __init__(self, snapshot: Snapshot, connection: duckdb.DuckDBPyConnection) -> None:
        self.snapshot, self.connection = snapshot, connection
        self.shown: dict[str, list[str]] = {}

    def show(self, table: Table, batch: list[Part], mentioned: frozenset[str]) -> None:
        specimens = {name for part in batch for name in (part.get("specimen"), part.get("target")) if name}
        self._point(table, batch)
        for other in mentioned - {table.name}:
            self._point(
                TABLES[other], [part for name in specimens for part in self.snapshot.parts(other, name)]
            )

    def _point(self, table: Table, parts: list[Part]) -> None:
        files = sorted({literal_path(f"{self.snapshot.table_root}/{part['path']}") for part in parts})
        if self.shown.get(table.name) == files:
            return
        self.shown[table.name] = files
        self.connection.execute(f"SET VARIABLE {table.name} = ?", [files])
        scan = f"SELECT {column_list(table)} FROM read_parquet(getvariable('{table.name}'), hive_partitioning = false)"
        self.connection.execute(f"CREATE OR REPLACE VIEW {table.name} AS {scan if files else no_rows(table)}")
