"""Check a snapshot: its manifest, its files, and the format's rules, in batches of bounded size."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embryodb.core.errors import EmbryoDBError, listing
from embryodb.spec import IMAGES, TABLES, Key, Manifest, Part, Rule, Table
from embryodb.spec.arrow import arrow_schema
from embryodb.spec.manifest import MANIFEST_RULES, key_of
from embryodb.spec.rules import rules_of
from embryodb.store.history import DAMAGE
from embryodb.store.parquet import fingerprint
from embryodb.store.publishing import read_head
from embryodb.store.snapshot import Snapshot, column_list, connect, literal_path, no_rows, with_parts

BATCH_ROWS = 4_000_000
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
    snapshot: Snapshot,
    changed: Collection[Key] | None = None,
    *,
    unreadable: Collection[Key] = (),
) -> list[Violation]:
    """Check every part, or only those whose validity the changed keys can affect.

    Args:
        unreadable: Parts that the snapshot no longer lists. What would need one is passed over.
    """
    found = []
    with connect(snapshot) as connection:
        views = _Views(snapshot, connection)
        for table in TABLES.values():
            for rule in rules_of(table) if snapshot.parts(table.name) else ():
                violation = Violation(f"{table.name}.{rule.name}", rule.doc)
                blind = {key.specimen for key in unreadable if key.table in _mentioned(rule) - {table.name}}
                parts = [
                    part for part in _at_stake(snapshot, table, rule, changed) if not _is_of(part, blind)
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
        columns = column_list(table, self.snapshot.manifest["version"])
        scan = f"SELECT {columns} FROM read_parquet(getvariable('{table.name}'), hive_partitioning = false)"
        self.connection.execute(f"CREATE OR REPLACE VIEW {table.name} AS {scan if files else no_rows(table)}")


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

    with ThreadPoolExecutor(THREADS) as pool:
        for keys, found in zip(files.values(), pool.map(inspect, files.values()), strict=True):
            findings += found
            if any(rule in ("file", "columns") for rule, _ in found):
                unreadable.update(keys)

    by_rule: dict[str, Violation] = {}
    for rule, row in findings:
        violation = by_rule.setdefault(rule, Violation(f"manifest.{rule}", MANIFEST_RULES[rule]))
        violation.count += 1
        violation.rows += [row] * (violation.count <= ROWS_SHOWN)
    readable = with_parts(
        snapshot.manifest, {key: part for key, part in snapshot.by_key.items() if key not in unreadable}
    )
    rest = Snapshot(snapshot.root, readable, filesystem=snapshot.filesystem)
    return [*by_rule.values(), *broken_rules(rest, unreadable=unreadable)]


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
    groups = (*manifest["tables"].items(), (IMAGES, manifest["images"]))
    listed = [(table, part) for table, parts in groups for part in parts]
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
        return (
            None
            if snapshot.filesystem.exists(f"{snapshot.locate(part)}/zarr.json")
            else "it has no zarr.json"
        )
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
        found = fingerprint(content).items()
        if not all(found <= part.items() for part in parts):
            yield "checksum", {**where}
        file = pq.ParquetFile(pa.BufferReader(content))
        spans = sorted((part.get("first_row", 0), part.get("rows", 0)) for part in parts)
        if [0, *(first + rows for first, rows in spans)] != [
            *(first for first, _ in spans),
            file.metadata.num_rows,
        ]:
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
        if spec.order:
            falls = np.False_
            for values in (own[name].to_numpy() for name in reversed(spec.order)):
                falls = (values[1:] < values[:-1]) | ((values[1:] == values[:-1]) & falls)
            if falls.any():
                yield "order", {"specimen": part.get("specimen"), "row": int(falls.argmax()) + 1}


def _plain(kind: pa.DataType) -> pa.DataType:
    """Without the Arrow variants that other writers note in a file, and that are one type in Parquet."""
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    return pa.string() if pa.types.is_large_string(kind) else kind
