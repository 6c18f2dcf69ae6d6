"""Parts as Parquet: types, encodings, checksums, and the files that a run writes."""

import hashlib
import io
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embryodb.core.arrays import Flags, Ints, members
from embryodb.core.errors import EmbryoDBError
from embryodb.core.files import delete, same_tree, sync, sync_tree
from embryodb.core.parallel import stream
from embryodb.spec import FORMAT_VERSION, TABLES, Key, Part, arrow_schema
from embryodb.store.snapshot import Parts, Snapshot

ROW_GROUP = 65_536
ROW_GROUP_BYTES = 2**23
PAGE_ROWS = 4096  # DuckDB skips pages as it does row groups
# Sorted by cell, one frame is spread over the whole file, so a large movie is first cut into blocks of frames.
BLOCKED_FROM = 2**18  # rows
BLOCK_FRAMES = 32  # or as many more as fill a row group
REMEMBERED_ROWS, REMEMBERED_BYTES = 4096, 2**16  # a file within both is decoded once
SYNCS = 16  # at once, as the file system then flushes them together

Rows: TypeAlias = pa.Table | Mapping[str, Any]


def conform(key: Key, rows: Rows) -> pa.Table:
    """Rows in their table's types, with the key's columns filled in and NaN as null. Other columns follow."""
    given = {name: rows[name] for name in (rows.column_names if isinstance(rows, pa.Table) else rows)}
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
        safe = field.type != pa.float32()
        columns[field.name] = values if coded_text else values.cast(field.type, safe=safe)
    return pa.table(columns | given)


class Written(TypedDict):
    bytes: int
    sha256: str


def fingerprint(file: io.BufferedIOBase) -> Written:
    digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"bytes": file.seek(0, os.SEEK_END), "sha256": digest}


def blocks_for(table: str, rows: pa.Table) -> list[int]:
    """The frames at which a part's blocks start, after the first; none if it is small or in their order already."""
    if table != "nuclei" or len(rows) < BLOCKED_FROM or rows["frame"].null_count:
        return []
    frames, counts = np.unique(frame := rows["frame"].to_numpy(), return_counts=True)
    filled = (np.cumsum(counts) - counts)[::BLOCK_FRAMES] // ROW_GROUP
    blocks = frames[::BLOCK_FRAMES][1:][np.diff(filled) > 0].tolist()
    return blocks if _falls([_block_of(frame, blocks)]).any() else []


def lacks_blocks(snapshot: Snapshot, part: Part) -> bool:
    """Whether nuclei would get blocks if they were written now."""
    large = part["rows"] >= BLOCKED_FROM and "blocks" not in part  # and so too large to be in a pack
    return large and bool(blocks_for("nuclei", read_part(snapshot, part, ["frame"])))


def _block_of(frame: Ints, blocks: Sequence[int]) -> Ints:
    starts = np.array(blocks, frame.dtype)
    return np.searchsorted(starts, frame, side="right").astype(np.min_scalar_type(len(blocks)))


def _falls(columns: Sequence[np.ndarray]) -> Flags:
    falls = np.False_
    for values in reversed(columns):
        falls = (values[1:] < values[:-1]) | ((values[1:] == values[:-1]) & falls)
    return np.asarray(falls)


def out_of_order(table: str, part: Part, rows: pa.Table) -> Ints:
    """Those of a part's rows, as its file has them, that belong before the previous one."""
    keys = rows.select(TABLES[table].order).drop_null()
    # `to_numpy` would load pandas.
    columns: list[np.ndarray] = [np.from_dlpack(column.combine_chunks()) for column in keys.columns]
    if "blocks" in part and table == "nuclei":
        columns.insert(0, _block_of(columns[-1], part["blocks"]))
    return np.flatnonzero(_falls(columns)) + 1


def _taken(rows: pa.Table, order: Ints) -> pa.Table:
    columns = [one[: len(order)] if one.null_count == len(one) else one.take(order) for one in rows.columns]
    return pa.table(columns, schema=rows.schema)


def write_file(path: Path, rows: pa.Table, blocks: Sequence[int] = ()) -> Written:
    """Write a file, which is not yet synced."""
    encodings = {}
    for field in rows.schema:
        if field.type in (pa.int32(), pa.int64()):
            encodings[field.name] = "DELTA_BINARY_PACKED"
        elif field.type == pa.float32():
            encodings[field.name] = "BYTE_STREAM_SPLIT"
        elif field.type == pa.string() and field.name == "source_id":
            encodings[field.name] = "DELTA_BYTE_ARRAY"
    pieces: Iterable[pa.Table] = [rows]
    if blocks:
        rows, block = rows.combine_chunks(), _block_of(rows["frame"].to_numpy(), blocks)
        pieces = stream(partial(_taken, rows), members(block, len(blocks) + 1), most=1)
    group = min(ROW_GROUP, ROW_GROUP_BYTES * len(rows) // max(rows.nbytes, 1) + 1)
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)  # never write through a link
    with path.open("x+b") as file:
        with pq.ParquetWriter(
            file,
            rows.schema,
            compression="zstd",
            use_dictionary=[name for name in rows.column_names if name not in encodings],
            column_encoding=encodings,
            # Measurements span their range in every row group, so their statistics would skip none.
            write_statistics=[field.name for field in rows.schema if field.type != pa.float32()],
            store_schema=False,
            write_page_checksum=True,
            write_page_index=len(rows) > PAGE_ROWS,
            max_rows_per_page=PAGE_ROWS,
        ) as writer:
            for piece in pieces:
                writer.write_table(piece, group)
        file.seek(0)
        return fingerprint(file)


def read_parts(snapshot: Snapshot, table: str, parts: list[Part], columns: Sequence[str] | None) -> pa.Table:
    if not parts:
        empty = pa.Table.from_batches([], arrow_schema(table))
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
            if fingerprint(source)["sha256"] != part["sha256"]:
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
    """Its rows in their table's order, whatever the file's."""
    verify(snapshot, part)
    try:
        with snapshot.open_file(part) as source:
            small = part["rows"] <= REMEMBERED_ROWS and part["bytes"] <= REMEMBERED_BYTES
            if small and _without_layout(part) == part:
                return _decoded(source.read(), None if columns is None else tuple(columns))
            file = pq.ParquetFile(source, page_checksum_verification=True)
            first = part.get("first_row", 0)
            ends = np.cumsum([0] + [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)])
            groups = np.flatnonzero((ends[1:] > first) & (ends[:-1] < first + part["rows"]))

            def read(columns: Sequence[str] | None) -> pa.Table:
                rows = file.read_row_groups(groups.tolist(), columns, use_threads=part["rows"] > ROW_GROUP)
                return rows.slice(first - ends[groups[0]], part["rows"]) if len(groups) else rows

            if not part.get("blocks"):
                return read(columns)
            order = np.argsort(read(["cell"])[0].to_numpy(), kind="stable")
            return pa.table(
                {name: _taken(read([name]), order)[0] for name in columns or file.schema_arrow.names}
            )
    except (OSError, pa.ArrowInvalid) as error:
        raise _damaged(snapshot, part, error) from error


@lru_cache(256)
def _decoded(content: bytes, columns: tuple[str, ...] | None) -> pa.Table:
    file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
    return file.read(columns, use_threads=False)


def readable_runs(snapshot: Snapshot) -> list[dict[str, Any]]:
    """The rows of `runs` in the order of their commits, without those of damaged files."""
    runs = []
    for part in snapshot.parts("runs"):
        with suppress(EmbryoDBError):
            runs += read_part(snapshot, part).to_pylist()
    return sorted(runs, key=lambda run: run["commit"])


def _without_layout(part: Part) -> Part:
    return cast(Part, {name: value for name, value in part.items() if name not in ("first_row", "blocks")})


class Drafts:
    """Every file's name starts with the id of a run whose lock is held, by which `gc` knows to spare it."""

    def __init__(self, root: Path, run: str, stage: str, keeper: str | None = None) -> None:
        self._root, self._run, self._stage = root, run, stage
        self._prefix = f"{keeper}-{run}" if keeper else run
        self._numbers = itertools.count()
        self._files: list[Path] = []
        self._synced: set[Path] = set()
        self._moved: dict[Path, Path] = {}  # image groups, and where in a workspace they came from
        self._repacked: dict[tuple[str, ...], list[Part]] = {}

    def __bool__(self) -> bool:
        return bool(self._files)

    def table(self, key: Key, rows: Rows) -> Part:
        table, part = conform(key, rows), self._new_part(key)
        return self._write(key.table, part["id"], [{**part, "rows": len(table)}], table)[0]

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
        return {**_without_layout(old), **self.table(key, rows), "id": old["id"], "stage": old["stage"]}

    def pack(self, snapshot: Snapshot, table: str, parts: list[Part]) -> list[Part]:
        """Copy parts of one schema into one new file."""
        pieces = [read_part(snapshot, part) for part in parts]
        starts = itertools.accumulate(map(len, pieces), initial=0)
        moved: list[Part] = [
            {**_without_layout(part), "first_row": start} for part, start in zip(parts, starts, strict=False)
        ]
        return self._write(table, self._new_id(), moved, pa.concat_tables(pieces))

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

    def sync(self) -> None:
        """Flush the files that are new since the last time, and then their folders."""
        files, self._synced = set(self._files) - self._synced, set(self._files)
        folders = {path.parent for path in files}
        folders |= {self._root / above for one in folders for above in one.relative_to(self._root).parents}
        with ThreadPoolExecutor(SYNCS) as pool:
            for paths in (files, folders):
                list((pool.map if len(paths) > SYNCS else map)(sync, paths))

    def discard(self) -> None:
        for path in self._files:
            if path in self._moved and path.exists():  # hours of work, which the next try can take up
                os.renames(path, self._moved[path])
            delete(path)

    def _write(self, table: str, name: str, parts: list[Part], rows: pa.Table) -> list[Part]:
        path = f"tables/{table}/{name}.parquet"
        if blocks := blocks_for(table, rows) if len(parts) == 1 else []:
            parts = [{**parts[0], "blocks": blocks}]
        written = write_file(self._new_file(path), rows, blocks)
        return [{**part, "path": path, **written} for part in parts]

    def _new_id(self) -> str:
        return f"{self._prefix}-{next(self._numbers)}"

    def _new_part(self, key: Key) -> Part:
        about = {
            name: value for name, value in key._asdict().items() if name != "table" and value is not None
        }
        return cast(Part, {"id": self._new_id(), "run": self._run, "stage": self._stage, **about})

    def _new_file(self, path: str) -> Path:
        self._files.append(self._root / path)
        self._files[-1].parent.mkdir(parents=True, exist_ok=True)
        return self._files[-1]
