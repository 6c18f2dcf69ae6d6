"""Parts as Parquet: types, encodings, checksums, and the files that a run writes."""

import hashlib
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embryodb.core.errors import EmbryoDBError
from embryodb.core.files import delete, same_tree, sync, sync_tree, write_synced
from embryodb.spec import FORMAT_VERSION, TABLES, Key, Part
from embryodb.spec.arrow import arrow_schema
from embryodb.store.snapshot import Parts, Snapshot

ROW_GROUP = 65_536
ROW_GROUP_BYTES = 2**23

Rows: TypeAlias = pa.Table | Mapping[str, Any]


def conform(key: Key, rows: Rows) -> pa.Table:
    """Rows in their table's types, with the key's columns filled in and NaN as null. Other columns follow."""
    given = (
        dict(zip(rows.column_names, rows.columns, strict=True)) if isinstance(rows, pa.Table) else dict(rows)
    )
    count = next((len(values) for values in given.values() if values is not None), 1)
    columns = {}
    for field in arrow_schema(key.table):
        values = given.pop(field.name, None)
        if field.name in TABLES[key.table].split:
            values = getattr(key, field.name)
            if values is not None:
                columns[field.name] = pa.DictionaryArray.from_arrays(np.zeros(count, np.int8), [values])
                continue
        if values is None:
            values = pa.nulls(count, field.type)
        elif not isinstance(values, pa.Array | pa.ChunkedArray):
            nested = pa.types.is_list(field.type)
            values = pa.array(list(values), field.type) if nested else pa.array(values, from_pandas=True)
        coded_text = pa.types.is_dictionary(values.type) and field.type == values.type.value_type
        columns[field.name] = (
            values if coded_text else values.cast(field.type, safe=field.type != pa.float32())
        )
    return pa.table(columns | given)


class Written(TypedDict):
    bytes: int
    sha256: str


def fingerprint(content: bytes | memoryview) -> Written:
    return {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def write_file(path: Path, rows: pa.Table) -> Written:
    """Write and sync a file."""
    encodings = {}
    for field in rows.schema:
        if field.type in (pa.int32(), pa.int64()):
            encodings[field.name] = "DELTA_BINARY_PACKED"
        elif field.type == pa.float32():
            encodings[field.name] = "BYTE_STREAM_SPLIT"
        elif field.type == pa.string() and field.name == "source_id":
            encodings[field.name] = "DELTA_BYTE_ARRAY"
    sink = pa.BufferOutputStream()
    pq.write_table(
        rows,
        sink,
        compression="zstd",
        row_group_size=min(ROW_GROUP, ROW_GROUP_BYTES * len(rows) // max(rows.nbytes, 1) + 1),
        use_dictionary=[name for name in rows.column_names if name not in encodings],
        column_encoding=encodings,
        # Measurements span their range in every row group, so their statistics would skip none.
        write_statistics=[field.name for field in rows.schema if field.type != pa.float32()],
        store_schema=False,
        write_page_checksum=True,
    )
    content = memoryview(sink.getvalue())
    write_synced(path, content)
    return fingerprint(content)


def read_parts(snapshot: Snapshot, table: str, parts: list[Part], columns: Sequence[str] | None) -> pa.Table:
    if not parts:
        empty = arrow_schema(table).empty_table()
        return empty if columns is None else empty.select(columns)
    pieces = [read_part(snapshot, part, columns) for part in parts]
    if snapshot.manifest["version"] < FORMAT_VERSION and table in TABLES:
        pieces = [_with_new_columns(table, piece, columns) for piece in pieces]
    if any(piece.schema != pieces[0].schema for piece in pieces):  # open tables: keep what all share
        pieces = [piece.select(arrow_schema(table).names) for piece in pieces]
    return pa.concat_tables(pieces)


def _with_new_columns(table: str, rows: pa.Table, columns: Sequence[str] | None) -> pa.Table:
    """Rows of an older format version, with nulls in the columns that it lacks."""
    schema = arrow_schema(table)
    for name in columns or schema.names:
        if name in schema.names and name not in rows.column_names:
            rows = rows.append_column(name, pa.nulls(len(rows), schema.field(name).type))
    return rows.select(columns or list(dict.fromkeys([*schema.names, *rows.column_names])))


def verify(snapshot: Snapshot, part: Part) -> None:
    """Refuse a local file that is not as it was written. A remote one is read in ranges, by its page checksums."""
    if snapshot.filesystem or part["path"] in snapshot.verified:
        return
    try:
        with open(snapshot.locate(part), "rb") as source:
            if hashlib.file_digest(source, "sha256").hexdigest() != part["sha256"]:
                raise _damaged(snapshot, part, "its checksum is wrong")
    except OSError as error:
        raise _damaged(snapshot, part, error.strerror) from error
    snapshot.verified.add(part["path"])


def _damaged(snapshot: Snapshot, part: Part, cause: object) -> EmbryoDBError:
    return EmbryoDBError(
        f"{snapshot.locate(part)} cannot be read: {cause}. `embryodb validate` lists all damage, and "
        "`embryodb restore` returns to the last sound snapshot."
    )


def is_same(snapshot: Snapshot, old: Part, new: Part) -> bool:
    """Whether two parts hold the same table or image. A damaged or linked one is the same as no other."""
    if "rows" not in new:
        stored = "path" in old and "path" in new and old.get("attributes") == new.get("attributes")
        return stored and same_tree(Path(snapshot.locate(old)), Path(snapshot.locate(new)))
    if old["rows"] != new["rows"]:
        return False
    try:
        verify(snapshot, old)
        return old["sha256"] == new["sha256"] or read_part(snapshot, old).equals(read_part(snapshot, new))
    except EmbryoDBError:
        return False


def read_part(snapshot: Snapshot, part: Part, columns: Sequence[str] | None = None) -> pa.Table:
    verify(snapshot, part)
    try:
        with (
            snapshot.open_file(part) as source,
            pq.ParquetFile(source, page_checksum_verification=True) as file,
        ):
            first = part.get("first_row", 0)
            ends = np.cumsum([0] + [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)])
            groups = np.flatnonzero((ends[1:] > first) & (ends[:-1] < first + part["rows"]))
            rows = file.read_row_groups(groups.tolist(), columns, use_threads=part["rows"] > ROW_GROUP)
            return rows.slice(first - ends[groups[0]], part["rows"]) if len(groups) else rows
    except (OSError, pa.ArrowInvalid) as error:
        raise _damaged(snapshot, part, error) from error


def readable_runs(snapshot: Snapshot) -> list[dict[str, Any]]:
    """The rows of `runs` in the order of their commits, without those of damaged files."""
    runs = []
    for part in snapshot.parts("runs"):
        with suppress(EmbryoDBError):
            runs += read_part(snapshot, part).to_pylist()
    return sorted(runs, key=lambda run: run["commit"])


def pack(snapshot: Snapshot, parts: list[Part], path: str) -> list[Part]:
    """Copy parts of one schema into one new file."""
    pieces = [read_part(snapshot, part) for part in parts]
    written = write_file(Path(snapshot.root, path), pa.concat_tables(pieces))
    starts = np.cumsum([0] + [len(piece) for piece in pieces]).tolist()
    return [
        {**part, "path": path, "first_row": start, **written}
        for part, start in zip(parts, starts, strict=False)
    ]


class Drafts:
    """Every file's name starts with the id of a run whose lock is held, by which `gc` knows to spare it."""

    def __init__(self, root: Path, run: str, stage: str, keeper: str | None = None) -> None:
        self._root, self._run, self._stage = root, run, stage
        self._prefix = f"{keeper}-{run}" if keeper else run
        self._numbers = itertools.count()
        self._files: list[Path] = []
        self._moved: dict[Path, Path] = {}  # image groups, and where in a workspace they came from
        self._repacked: dict[tuple[str, ...], list[Part]] = {}

    def __bool__(self) -> bool:
        return bool(self._files)

    def table(self, key: Key, rows: Rows) -> Part:
        table, part = conform(key, rows), self._new_part(key)
        path = f"tables/{key.table}/{part['id']}.parquet"
        return {**part, "path": path, "rows": len(table), **write_file(self._new_file(path), table)}

    def image(self, key: Key, group: Path | str) -> Part:
        part = self._new_part(key)
        if isinstance(group, str):
            return {**part, "link": group}
        sync_tree(group)
        path = f"images/{part['id']}.ome.zarr"
        self._moved[self._new_file(path)] = group
        os.replace(group, self._root / path)
        return {**part, "path": path}

    def copy(self, key: Key, rows: Rows, old: Part) -> Part:
        """A part with other rows or another key, which is the old one to all that was derived from it."""
        part: Part = {**old, **self.table(key, rows), "id": old["id"], "stage": old["stage"]}
        part.pop("first_row", None)
        return part

    def pack(self, snapshot: Snapshot, table: str, parts: list[Part]) -> list[Part]:
        path = f"tables/{table}/{self._new_id()}.parquet"
        self._new_file(path)
        return pack(snapshot, parts, path)

    def repack(self, before: Snapshot, parts: Parts) -> Parts:
        """A listed file holds live rows only, so one that has lost some of its parts is written again."""
        held = Counter(part["path"] for part in before.by_key.values() if "first_row" in part)
        kept = defaultdict(list)
        for key, part in parts.items():
            if part.get("path") in held:
                kept[key.table, part["path"]].append(key)
        moved: Parts = {}
        for (table, path), keys in kept.items():
            if len(keys) < held[path]:
                contents = (path, *(parts[key]["id"] for key in keys))
                if contents not in self._repacked:
                    self._repacked[contents] = self.pack(before, table, [parts[key] for key in keys])
                moved.update(zip(keys, self._repacked[contents], strict=True))
        return parts | moved

    def forget(self, parts: Iterable[Part | None]) -> None:
        """Delete the files of drafts that turned out not to be needed."""
        unneeded = {self._root / part["path"] for part in parts if part and "path" in part}
        for path in unneeded.intersection(self._files):
            delete(path)
        self._files = [path for path in self._files if path not in unneeded]

    def sync_folders(self) -> None:
        for folder in {folder for path in self._files for folder in path.relative_to(self._root).parents}:
            sync(self._root / folder)

    def discard(self) -> None:
        for path in self._files:
            if path in self._moved and path.exists():  # hours of work, which the next try can take up
                os.renames(path, self._moved[path])
            delete(path)

    def _new_id(self) -> str:
        return f"{self._prefix}-{next(self._numbers)}"

    def _new_part(self, key: Key) -> Part:
        about = {
            field: value for field, value in key._asdict().items() if field != "table" and value is not None
        }
        return cast(Part, {"id": self._new_id(), "run": self._run, "stage": self._stage, **about})

    def _new_file(self, path: str) -> Path:
        self._files.append(self._root / path)
        self._files[-1].parent.mkdir(parents=True, exist_ok=True)
        return self._files[-1]
