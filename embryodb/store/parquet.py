"""Parts as Parquet: types, encodings, and files that hold several parts."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embryodb.core.errors import EmbryoDBError
from embryodb.core.files import write_synced
from embryodb.spec import TABLES, Key, Part
from embryodb.spec.arrow import arrow_schema
from embryodb.store.snapshot import Snapshot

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
    )
    content = memoryview(sink.getvalue())
    write_synced(path, content)
    return fingerprint(content)


def read_parts(snapshot: Snapshot, table: str, parts: list[Part], columns: Sequence[str] | None) -> pa.Table:
    if not parts:
        empty = arrow_schema(table).empty_table()
        return empty if columns is None else empty.select(columns)
    pieces = [read_part(snapshot, part, columns) for part in parts]
    if any(piece.schema != pieces[0].schema for piece in pieces):  # open tables: keep what all share
        pieces = [piece.select(arrow_schema(table).names) for piece in pieces]
    return pa.concat_tables(pieces)


def read_part(snapshot: Snapshot, part: Part, columns: Sequence[str] | None = None) -> pa.Table:
    path = snapshot.locate(part)
    try:
        with snapshot.open_file(part) as source, pq.ParquetFile(source) as file:
            first = part.get("first_row", 0)
            ends = np.cumsum([0] + [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)])
            groups = np.flatnonzero((ends[1:] > first) & (ends[:-1] < first + part["rows"]))
            rows = file.read_row_groups(groups.tolist(), columns, use_threads=part["rows"] > ROW_GROUP)
            return rows.slice(first - ends[groups[0]], part["rows"]) if len(groups) else rows
    except (OSError, pa.ArrowInvalid) as error:
        raise EmbryoDBError(
            f"{path} cannot be read: {error}. `embryodb validate` lists all damage."
        ) from error


def pack(snapshot: Snapshot, parts: list[Part], path: str) -> list[Part]:
    """Copy parts of one schema into one new file."""
    pieces = [read_part(snapshot, part) for part in parts]
    written = write_file(Path(snapshot.root, path), pa.concat_tables(pieces))
    starts = np.cumsum([0] + [len(piece) for piece in pieces]).tolist()
    return [
        {**part, "path": path, "first_row": start, **written}
        for part, start in zip(parts, starts, strict=False)
    ]
