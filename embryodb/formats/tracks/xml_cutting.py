"""Cut a block of XML into columns of attributes, with array operations in place of a parser."""

import re

import numpy as np
import pyarrow as pa

from embryodb.core.arrays import members
from embryodb.core.lineage import Ints

MOST_ATTRIBUTES = 500  # different ones, on one kind of element
KEY = re.compile(rb'(?:<\w+)?\s+([A-Za-z_][\w.-]*)="')
PADDING = bytes(32)  # after a block; lets a tag's name be compared past its end
CONTENT = "#content"  # the column of what stands between an element's tags
TAG_ENDS = list(b" \t\r\n/>")

Columns = dict[str, pa.Array]


def cut_elements(data: np.ndarray, starts: Ints, tag: str) -> tuple[Columns, Ints] | None:
    """The attributes of a block's `tag` elements, and the start, stop and count of each run of them.

    None if there are none, or if one is not of the form `<tag a="1" b="2"/>` or `<tag a="1">text</tag>`.
    """
    bounds = np.append(starts, len(data) - len(PADDING))
    named = begins(data, starts, f"<{tag}") & np.isin(data[starts + len(tag) + 1], TAG_ENDS)
    own = np.flatnonzero(named)
    if not len(own):
        return None
    quotes = np.flatnonzero(data == ord('"'))
    each = np.diff(np.searchsorted(quotes, bounds))
    ampersands = np.flatnonzero(data == ord("&"))
    if (
        (each[own] % 2).any()
        or not each[own].all()
        or np.diff(np.searchsorted(ampersands, bounds))[own].any()
    ):
        return None
    opening, closing = quotes[quotes >= starts[0]][np.repeat(named, each)].reshape(-1, 2).T
    attributes = each[own] // 2
    last = np.cumsum(attributes) - 1

    tail = closing[last] + 1
    tail += data[tail] == ord(" ")
    closed = begins(data, tail, "/>")
    ended = begins(data, tail, ">") & begins(data, bounds[own + 1], f"</{tag}>")
    if not (closed | ended).all():
        return None

    keys = np.roll(closing, 1) + 1
    keys[last + 1 - attributes] = starts[own]
    columns = _by_name(_pieces(data, keys, opening + 1, closing), np.repeat(np.arange(len(own)), attributes))
    if columns is None:
        return None
    if ended.any():
        contents = _pieces(data, tail + 1, bounds[own + 1])
        columns[CONTENT] = contents.take(pa.array(2 * np.arange(len(own)), mask=~ended)).view(pa.string())
    stops = own + 1 + ended
    first = np.flatnonzero(own != np.append(-1, stops[:-1]))
    after = np.append(first[1:], len(own))
    return columns, np.column_stack([starts[own[first]], bounds[stops[after - 1]], after - first])


def _pieces(data: np.ndarray, *cuts: Ints) -> pa.Array:
    """The bytes between successive cuts, which are taken from each of `cuts` in turn. Nothing is copied."""
    offsets = np.column_stack(cuts).astype(np.int32).ravel()
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, [None, *map(pa.py_buffer, (offsets, data))])


def _by_name(pieces: pa.Array, row: Ints) -> Columns | None:
    """Columns from pieces that come in threes: ` name="`, the value, and what follows it."""
    keys = pieces.take(np.arange(0, len(pieces), 3)).dictionary_encode()
    matches = [KEY.fullmatch(key) for key in keys.dictionary.to_pylist()]
    if len(matches) > MOST_ATTRIBUTES or not all(matches):
        return None
    spelled = [match[1].decode() for match in matches if match]
    names = list(dict.fromkeys(spelled))
    code = np.array([names.index(name) for name in spelled], np.uint16)[keys.indices.to_numpy()]
    columns = {}
    for name, group in zip(names, members(code, len(names)), strict=True):
        value = np.full(row[-1] + 1, -1)
        value[row[group]] = 3 * group + 1
        if np.count_nonzero(value >= 0) < len(group):  # an attribute is repeated
            return None
        try:
            columns[name] = pieces.take(pa.array(value, mask=value < 0)).cast(pa.string())
        except pa.ArrowInvalid:  # not UTF-8
            return None
    return columns


def begins(data: np.ndarray, at: Ints, text: str) -> np.ndarray:
    return np.logical_and.reduce([data[at + k] == byte for k, byte in enumerate(text.encode())])
