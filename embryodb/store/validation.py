"""Check a snapshot: its manifest, its files, and the format's rules, in batches of bounded size."""

import io
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.parallel import stream
from embryodb.spec import IMAGES, TABLES, Key, Manifest, Part, Rule, arrow_schema
from embryodb.spec.manifest import MANIFEST_RULES, groups_of, key_of
from embryodb.spec.model import rules_of
from embryodb.store.history import DAMAGE, read_head
from embryodb.store.parquet import fingerprint, out_of_order
from embryodb.store.snapshot import Snapshot, column_list, connect, literal_path, no_rows

BATCH_ROWS = 1_000_000  # of a table that are checked together, unless one file has more
SHARED_ROWS = 1_500_000  # that one query holds for all its rules
ROWS_SHOWN = 10
THREADS = 4  # that read and hash files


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
    snapshot: Snapshot, changed: Collection[Key] | None = None, *, unreadable: Collection[Key] = ()
) -> list[Violation]:
    """Check every part, or only those whose validity the changed keys can affect.

    Args:
        unreadable: Parts that the snapshot no longer lists. What would need one is passed over.
    """
    found: dict[str, Violation] = {}
    with connect(snapshot) if snapshot.filesystem else _database().cursor() as connection:
        for checks in _grouped(_checks(snapshot, changed, unreadable)):
            with suppress(duckdb.Error):  # then each is run alone
                screens = (check.rule.screen or check.rule.sql for check in checks)
                queries = [f"SELECT {index} FROM ({screen})" for index, screen in enumerate(screens)]
                suspect = _run(connection, snapshot, checks, queries)
                checks = [checks[index] for (index,) in sorted(set(suspect.fetchall()))]
            for check in checks:
                name = f"{check.table}.{check.rule.name}"
                _collect(connection, snapshot, check, found.setdefault(name, Violation(name, check.rule.doc)))
    return [violation for violation in found.values() if violation.count]


@cache
def _database() -> duckdb.DuckDBPyConnection:
    """Kept open, as opening it takes longer than a small commit's checks. It keeps nothing."""
    return duckdb.connect(config={"python_enable_replacements": False})


if sys.platform != "win32":  # a child would wait at its exit for the database's threads, which it lacks
    os.register_at_fork(before=_database.cache_clear)


class _Source(NamedTuple):
    """Whole files of one table."""

    table: str
    paths: tuple[str, ...]
    rows: int


class _Check(NamedTuple):
    """A rule, and what the names of tables mean in it."""

    table: str
    rule: Rule
    sources: list[_Source]


def _checks(
    snapshot: Snapshot, changed: Collection[Key] | None, unreadable: Collection[Key]
) -> Iterator[_Check]:
    files: dict[str, list[Part]] = defaultdict(list)
    touched: dict[str, set[str | None]] = defaultdict(set)  # the changed specimens of each table
    for part in snapshot.by_key.values():
        files[part.get("path", "")].append(part)
    for key in changed or ():
        touched[key.table].add(key.specimen)

    def source(table: str, paths: Iterable[str]) -> _Source:
        paths = tuple(sorted(set(paths)))
        return _Source(table, paths, sum(part["rows"] for path in paths for part in files[path]))

    @cache
    def needed(table: str, own: _Source) -> _Source:
        names = {
            part.get(key) for path in own.paths for part in files[path] for key in ("specimen", "target")
        }
        parts = (part for name in names if name for part in snapshot.parts(table, str(name)))
        return source(table, (part["path"] for part in parts))

    @cache
    def batches(table: str, others: frozenset[str]) -> list[_Source]:
        """The files whose validity the changed keys can affect, for a rule that also names these tables."""
        blind = {key.specimen for key in unreadable if key.table in others}
        near = set().union(*(touched[other] for other in others))
        paths = {
            part["path"]: None
            for part in (snapshot.parts(table) if changed is None or near or touched[table] else ())
            if changed is None or _is_of(part, near) or key_of(table, part) in changed
            if not _is_of(part, blind)
        }
        found: list[list[str]] = []
        rows = 0
        for path in paths:
            if (rows := rows + (size := source(table, [path]).rows)) > BATCH_ROWS or not found:
                found.append([])
                rows = size
            found[-1].append(path)
        return [source(table, batch) for batch in found]

    for table in TABLES.values():
        placed = []
        for rule in rules_of(table) if snapshot.parts(table.name) else ():
            others = _mentioned(rule) - {table.name}
            for place, own in enumerate(batches(table.name, others)):
                sources = [own, *(needed(one, own) for one in sorted(others))]
                placed.append((place, _Check(table.name, rule, sources)))
        yield from (check for _, check in sorted(placed, key=itemgetter(0)))


def _grouped(checks: Iterable[_Check]) -> Iterator[list[_Check]]:
    """Those that can be one query, which holds their tables in memory."""
    group: list[_Check] = []
    held: set[_Source] = set()
    for check in checks:
        if group and sum(source.rows for source in held.union(check.sources)) > SHARED_ROWS:
            yield group
            group, held = [], set()
        group.append(check)
        held.update(check.sources)
    yield from [group] if group else ()


def _run(
    connection: duckdb.DuckDBPyConnection, snapshot: Snapshot, checks: list[_Check], queries: list[str]
) -> duckdb.DuckDBPyConnection:
    """The rows of a query for each check. Files that several need are read once."""
    uses = Counter(source for check in checks for source in check.sources)
    numbers, scans = {source: number for number, source in enumerate(uses, 1)}, []
    for source, number in numbers.items():
        table = TABLES[source.table]
        files = f"read_parquet(getvariable('files')[{number}], hive_partitioning = false)"
        scan = f"SELECT {column_list(table, snapshot.manifest['version'])} FROM {files}"
        held = "MATERIALIZED" if uses[source] > 1 else "NOT MATERIALIZED"
        scans.append(f"_{number} AS {held} ({scan if source.paths else no_rows(table)})")
    names = (
        ", ".join(f"{source.table} AS NOT MATERIALIZED (FROM _{numbers[source]})" for source in check.sources)
        for check in checks
    )
    paths = [[literal_path(f"{snapshot.table_root}/{path}") for path in source.paths] for source in uses]
    connection.execute("SET VARIABLE files = ?", [paths])
    union = " UNION ALL ".join(map("FROM (WITH {} {})".format, names, queries))
    return connection.execute(f"WITH {', '.join(scans)} {union}")


def _collect(
    connection: duckdb.DuckDBPyConnection, snapshot: Snapshot, check: _Check, violation: Violation
) -> None:
    try:
        broken = f"({check.rule.sql})"
        [(count,)] = _run(connection, snapshot, [check], [f"SELECT count(*) FROM {broken}"]).fetchall()
        violation.count += count
        shown = max(ROWS_SHOWN - len(violation.rows), 0)
        first = _run(connection, snapshot, [check], [f"FROM {broken} ORDER BY ALL LIMIT {shown}"])
        columns = [column[0] for column in first.description]
        violation.rows += [dict(zip(columns, row, strict=True)) for row in first.fetchall()]
    except duckdb.Error as error:
        violation.count += 1
        violation.rows.append({"could not be checked": str(error).splitlines()[0]})


@cache
def _mentioned(rule: Rule) -> frozenset[str]:
    return frozenset(re.findall(r"(?:FROM|JOIN)\s+(\w+)", rule.sql)) & frozenset(TABLES)


def _is_of(part: Part, specimens: set[str | None]) -> bool:
    return any(name in specimens for name in (part.get("specimen"), part.get("target")) if name)


Finding = tuple[str, dict[str, object]]  # a name in MANIFEST_RULES, and the offender


def violations(snapshot: Snapshot) -> list[Violation]:
    """Every broken rule of a snapshot."""
    findings = list(manifest_findings(snapshot))
    files = defaultdict(list)
    for key, part in snapshot.by_key.items():
        if key.table != IMAGES:
            files[key.table, part["path"]].append(key)
        elif "path" in part and (fault := image_fault(snapshot, part)):
            findings.append(("file", {"path": part["path"], "fault": fault}))
    unreadable: set[Key] = set()

    def inspect(keys: list[Key]) -> list[Finding]:
        return list(_file_findings(snapshot, keys[0].table, [snapshot.by_key[key] for key in keys]))

    for keys, found in zip(files.values(), stream(inspect, files.values(), THREADS), strict=True):
        findings += found
        if any(rule in ("file", "columns") for rule, _ in found):
            unreadable.update(keys)

    by_rule: dict[str, Violation] = {}
    for rule, row in findings:
        violation = by_rule.setdefault(rule, Violation(f"manifest.{rule}", MANIFEST_RULES[rule]))
        violation.count += 1
        violation.rows += [row] * (violation.count <= ROWS_SHOWN)
    return [*by_rule.values(), *broken_rules(snapshot.without(unreadable), unreadable=unreadable)]


def manifest_findings(snapshot: Snapshot) -> Iterator[Finding]:
    from pydantic import TypeAdapter, ValidationError

    manifest = snapshot.manifest
    try:
        TypeAdapter(Manifest).validate_python(manifest, strict=True)
    except ValidationError as error:
        for fault in error.errors():
            yield "schema", {"at": ".".join(map(str, fault["loc"])), "fault": fault["msg"]}
    try:
        if not snapshot.filesystem:
            read_head(Path(snapshot.root))
    except EmbryoDBError as error:
        yield "newest", {"fault": str(error).removeprefix(f"{snapshot.root}: ")}
    listed = [(table, part) for table, parts in groups_of(manifest) for part in parts]
    ids = Counter(part["id"] for _, part in listed)
    for name, copies in (Counter(key_of(table, part) for table, part in listed) + ids).items():
        if copies > 1:
            yield "unique", {"part": name, "copies": copies}
    for key, part in snapshot.by_key.items():
        gone = [source for source in part.get("inputs", ()) if source not in ids]
        come = [name for name in part.get("absent", ()) if tuple(name) in snapshot.by_key]
        if gone or come:
            yield "current", {"part": key, "inputs": gone + come}


def image_fault(snapshot: Snapshot, part: Part) -> str | None:
    if snapshot.filesystem:
        found = snapshot.filesystem.exists(f"{snapshot.locate(part)}/zarr.json")
        return None if found else "it has no zarr.json"
    from embryodb.store.zarr_writer import missing_shards

    try:
        missing = missing_shards(Path(snapshot.locate(part)))
    except DAMAGE as error:
        return f"its metadata cannot be read ({type(error).__name__}: {error})"
    return f"it has no {listing(missing, 3)}" if missing else None


def _file_findings(snapshot: Snapshot, table: str, parts: list[Part]) -> Iterator[Finding]:
    where, path = {"path": parts[0]["path"]}, snapshot.locate(parts[0])
    if not snapshot.filesystem and not Path(path).resolve().is_relative_to(snapshot.root):
        yield "file", {**where, "fault": "it is a link to outside the atlas"}
        return
    try:
        with snapshot.open_file(parts[0]) as handle:
            content = handle.read()
        found = fingerprint(io.BytesIO(content)).items()
        if not all(found <= part.items() for part in parts):
            yield "checksum", {**where}
        file = pq.ParquetFile(pa.BufferReader(content))
        spans = sorted((part.get("first_row", 0), part.get("rows", 0)) for part in parts)
        starts, ends = [first for first, _ in spans], [first + rows for first, rows in spans]
        if [0, *ends] != [*starts, file.metadata.num_rows]:
            yield "rows", {**where, "rows": file.metadata.num_rows, "listed": sum(rows for _, rows in spans)}
        if table in TABLES:
            faults = _column_findings(table, snapshot.manifest["version"], content, file, parts)
            yield from ((rule, where | row) for rule, row in faults)
    except (OSError, pa.ArrowException, EmbryoDBError) as error:
        yield "file", {**where, "fault": error}


def _column_findings(
    table: str, version: int, content: bytes, file: pq.ParquetFile, parts: list[Part]
) -> Iterator[Finding]:
    spec, schema = TABLES[table], file.schema_arrow
    usable = True
    for column, expected in zip(spec.columns, arrow_schema(table).types, strict=True):
        if column.since > version:
            continue
        if column.name not in schema.names:
            usable = False
            yield "columns", {"missing": column.name}
        elif (found := _plain(schema.field(column.name).type)) != expected:
            usable &= column.name not in (*spec.split, *spec.order)
            yield "types", {"column": column.name, "type": found, "expected": expected}
    if not usable or not spec.split:
        return
    coded = pq.ParquetFile(pa.BufferReader(content), metadata=file.metadata, read_dictionary=spec.split)
    rows = coded.read([*spec.split, *spec.order], use_threads=False)
    for part in parts:
        own = rows.slice(part.get("first_row", 0), part.get("rows"))
        for name in spec.split:
            if others := set(own[name].unique().to_pylist()) - {part.get(name)}:
                yield "split", {name: part.get(name), "also holds": sorted(map(str, others))}
        if len(late := out_of_order(table, part, own)):
            yield "order", {"specimen": part.get("specimen"), "row": int(late[0])}


def _plain(kind: pa.DataType) -> pa.DataType:
    """Without the Arrow variants that other writers note in a file, and that are one type in Parquet."""
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    return pa.string() if pa.types.is_large_string(kind) else kind
