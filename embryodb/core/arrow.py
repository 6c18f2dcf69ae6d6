"""Between NumPy and Arrow. Arrow's own conversions import pandas, which is a third of a short command's time."""

from datetime import datetime
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

LONGEST_LIST = 200_000  # of Python objects, past which Arrow's speed makes up for the import


def to_arrow(values: Any, missing: np.ndarray | None = None) -> pa.Array | pa.ChunkedArray:
    """A column from an array or a list, with None, NaN and the `missing` entries as null."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if (
        type(values) is np.ndarray
        and values.ndim == 1
        and values.dtype.kind in "biuf"
        and values.dtype.isnative
    ):
        if values.dtype.kind == "f":
            missing = np.isnan(values) if missing is None else missing | np.isnan(values)
        data = np.packbits(values, bitorder="little") if values.dtype == bool else values
        return _array(pa.from_numpy_dtype(values.dtype), len(values), missing, data)
    if missing is None and isinstance(values, list | tuple | np.ndarray) and len(values) <= LONGEST_LIST:
        kinds, absent = set(map(type, values)), None
        if kinds <= {type(None)}:
            return pa.nulls(len(values))
        if type(None) in kinds:
            kinds, absent = kinds - {type(None)}, np.array([one is None for one in values])
        if kinds == {str}:
            text = "".join(words := list(values) if absent is None else [one or "" for one in values])
            offsets = _offsets(words if text.isascii() else [word.encode() for word in words])
            return _array(pa.string(), len(words), absent, offsets, np.frombuffer(text.encode(), np.uint8))
        if kinds == {list}:
            lists = [one or [] for one in values]
            mask = None if absent is None else to_arrow(absent)
            return pa.ListArray.from_arrays(to_arrow(_offsets(lists)), to_arrow([*chain(*lists)]), mask=mask)
        if kinds == {datetime} and absent is None and not any(one.tzinfo for one in values):
            return _array(
                pa.timestamp("us"), len(values), None, np.array(values, "datetime64[us]").view(np.int64)
            )
        if kinds in ({bool}, {int}, {float}):
            return to_arrow(np.array([0 if one is None else one for one in values], kinds.pop()), absent)
    return pa.array(values, mask=missing, from_pandas=True)


def _offsets(pieces: list[Any]) -> np.ndarray:
    return np.cumsum([0, *map(len, pieces)], dtype=np.int32)


def _array(kind: pa.DataType, count: int, missing: np.ndarray | None, *data: np.ndarray) -> pa.Array:
    valid = (
        None
        if missing is None or not missing.any()
        else pa.py_buffer(np.packbits(~missing, bitorder="little"))
    )
    return pa.Array.from_buffers(
        kind, count, [valid, *(pa.py_buffer(np.ascontiguousarray(one)) for one in data)]
    )


def to_numpy(column: pa.Array | pa.ChunkedArray, missing: float = np.nan) -> np.ndarray:
    """Numbers with `missing` for null, which may be read-only; or objects with None, where equals are shared."""
    if isinstance(column, pa.ChunkedArray):
        if not column.num_chunks:
            column = pa.nulls(0, column.type)
        else:
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        letter = (
            "f"
            if pa.types.is_floating(column.type)
            else "i"
            if pa.types.is_signed_integer(column.type)
            else "u"
        )
        valid, data = column.buffers()
        own = slice(column.offset, column.offset + len(column))
        values = np.frombuffer(data or b"", f"{letter}{column.type.byte_width}", own.stop)[own]
        values.flags.writeable = False
        if not column.null_count:
            return values
        return np.where(
            np.unpackbits(np.frombuffer(valid, np.uint8), bitorder="little")[own], values, missing
        )
    coded = column.dictionary_encode()
    return np.array([*coded.dictionary.to_pylist(), None], object)[to_numpy(coded.indices, -1)]
