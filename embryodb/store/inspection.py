"""Check a manifest, and each file against what the manifest and the format say of it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter, ValidationError

from embryodb.core.errors import EmbryoDBError
from embryodb.spec import IMAGES, TABLES, Key, Manifest, Part
from embryodb.spec.arrow import arrow_schema
from embryodb.spec.manifest import MANIFEST_RULES, key_of
from embryodb.store.checking import ROWS_SHOWN, Violation, broken_rules
from embryodb.store.parquet import fingerprint
from embryodb.store.screening import THREADS
from embryodb.store.snapshot import Snapshot, with_parts

Finding = tuple[str, dict[str, object]]  # a name in MANIFEST_RULES, and the offender


def violations(snapshot: Snapshot) -> list[Violation]:
    """Every broken rule of a snapshot."""
    findings = list(_manifest_findings(snapshot))
    files = defaultdict(list)
    for key, part in snapshot.by_key.items():
        if key.table != IMAGES:
            files[key.table, part["path"]].append(key)
        elif "path" in part and not _exists(snapshot, f"{snapshot.locate(part)}/zarr.json"):
            findings.append(("file", {"path": part["path"], "fault": "it has no zarr.json"}))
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
    return [*by_rule.values(), *broken_rules(rest, unreadable=unreadable, sound=not findings)]


def _manifest_findings(snapshot: Snapshot) -> Iterator[Finding]:
    manifest = snapshot.manifest
    try:
        TypeAdapter(Manifest).validate_python(manifest, strict=True)
    except ValidationError as error:
        for fault in error.errors():
            yield "schema", {"at": ".".join(map(str, fault["loc"])), "fault": fault["msg"]}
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


def _exists(snapshot: Snapshot, path: str) -> bool:
    return bool(snapshot.filesystem.exists(path)) if snapshot.filesystem else Path(path).is_file()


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
            yield from ((rule, where | row) for rule, row in _column_findings(table, content, file, parts))
    except (OSError, pa.ArrowException, EmbryoDBError) as error:
        yield "file", {**where, "fault": error}


def _column_findings(
    table: str, content: bytes, file: pq.ParquetFile, parts: list[Part]
) -> Iterator[Finding]:
    spec, schema = TABLES[table], file.schema_arrow
    usable = True
    for field in arrow_schema(table):
        if field.name not in schema.names:
            usable = False
            yield "columns", {"missing": field.name}
        elif (found := _plain(schema.field(field.name).type)) != field.type:
            usable &= field.name not in (*spec.split, *spec.order)
            yield "types", {"column": field.name, "type": found, "expected": field.type}
    if not usable or not spec.split:
        return
    coded = pq.ParquetFile(pa.BufferReader(content), metadata=file.metadata, read_dictionary=spec.split)
    rows = coded.read([*spec.split, *spec.order], use_threads=False)
    for part in parts:
        own = rows.slice(part.get("first_row", 0), part.get("rows"))
        for column in spec.split:
            if strays := set(own[column].unique().to_pylist()) - {part.get(column)}:
                yield "split", {column: part.get(column), "also holds": sorted(map(str, strays))}
        if spec.order:
            falls = np.False_
            for values in (own[column].to_numpy() for column in reversed(spec.order)):
                falls = (values[1:] < values[:-1]) | ((values[1:] == values[:-1]) & falls)
            if falls.any():
                yield "order", {"specimen": part.get("specimen"), "row": int(falls.argmax()) + 1}


def _plain(kind: pa.DataType) -> pa.DataType:
    """Without the Arrow variants that other writers note in a file, and that are one type in Parquet."""
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    return pa.string() if pa.types.is_large_string(kind) else kind
