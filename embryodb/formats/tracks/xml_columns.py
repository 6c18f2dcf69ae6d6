"""XML as data, without entities: small documents as trees, and large ones streamed into columns.

Tracking programs write millions of elements of a few kinds, all alike: `<Spot ID="7" X="1.5" />`. A parser
that makes a Python object for each value spends nearly all of its time on them. So each block of the file is
cut at its quotes with array operations, and Arrow converts the values, in a quarter of the time. Expat still checks
everything around those elements, and takes any block in which they are written in another way.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.arrays import Floats, Ints, members
from embryodb.core.errors import EmbryoDBError
from embryodb.formats.files import Damaged, check_size, unpacked
from embryodb.formats.tracks.incoming import whole

BLOCK = 1 << 22  # bytes
HIDING = re.compile(rb"<!--.*?-->|<!\[CDATA\[.*?]]>|(<!--|<!\[CDATA\[).*", re.DOTALL)
CUT_SHORT = {expat.errors.XML_ERROR_NO_ELEMENTS, expat.errors.XML_ERROR_UNCLOSED_TOKEN}
MOST_ATTRIBUTES = 500  # different ones, on one kind of element
KEY = re.compile(rb'(?:<\w+)?\s+([A-Za-z_][\w.-]*)="')
PADDING = bytes(32)  # after a block; lets a tag's name be compared past its end
CONTENT = "#content"  # the column of what stands between an element's tags
TAG_ENDS = list(b" \t\r\n/>")

Columns = dict[str, pa.Array]


def safe_parser() -> expat.XMLParserType:
    def refuse(*_: object) -> NoReturn:
        raise EmbryoDBError("it declares XML entities or a DOCTYPE, which are not read. Remove the DOCTYPE.")

    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler = refuse
    parser.buffer_text = True
    return parser


def feed(parser: expat.XMLParserType, data: bytes, last: bool = False) -> None:
    try:
        parser.Parse(data, last)
    except expat.ExpatError as error:
        cause = expat.ErrorString(error.code)
        cause = "the file is cut short" if cause in CUT_SHORT else f"the XML is broken ({cause})"
        raise Damaged(f"{cause} at line {error.lineno}") from None


def blocks(path: Path) -> Iterator[bytes]:
    """A file, gzipped or not, in pieces that end where a tag starts: an opening one, if possible."""
    with unpacked(path) as stream:
        rest = b""
        while block := stream.read(BLOCK):
            cut = block.rfind(b"<") if b"<" in block else len(block)
            if block[cut + 1 : cut + 2] in b"/" and b"<" in block[:cut]:
                cut = block.rfind(b"<", 0, cut)
            check_size(stream.tell(), path.stat().st_size)
            yield rest + block[:cut]
            rest = block[cut:]
        yield rest


def parse_tree(data: bytes) -> Element:
    parser, builder = safe_parser(), TreeBuilder()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler = builder.data
    feed(parser, data, last=True)
    return builder.close()


@dataclass(frozen=True)
class Mark:
    """An element that is not in a table, and how many rows each table had before it."""

    attributes: dict[str, str]
    rows: dict[str, int]


@dataclass
class Document:
    """Reads the elements in `tables` as rows, and those in `marked` as marks.

    A column is of floats unless it is in `texts` or holds other text. Columns in `ignored` are not read.
    `CONTENT` holds lists of floats.
    """

    tables: Collection[str]
    marked: Collection[str] = ()
    texts: Collection[str] = ()
    ignored: Collection[str] = ()
    rows: Counter[str] = field(default_factory=Counter)
    marks: defaultdict[str, list[Mark]] = field(default_factory=lambda: defaultdict(list))
    _parts: defaultdict[str, list[tuple[int, Columns]]] = field(default_factory=lambda: defaultdict(list))
    _parsed: defaultdict[str, list[dict[str, str]]] = field(default_factory=lambda: defaultdict(list))
    _open: dict[str, str] | None = None  # the row whose content the parser is in

    def read(self, path: Path) -> "Document":
        parser = safe_parser()
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._content
        # From version 2.6, expat may report an element only in a later block, which would reorder the rows.
        if defer := getattr(parser, "SetReparseDeferralEnabled", None):
            defer(False)
        unclosed = b""  # the opening of a comment or CDATA section that goes on, and can hide elements
        for block in blocks(path):
            data = np.frombuffer(block + PADDING, np.uint8)
            starts = np.flatnonzero(data == ord("<"))
            runs: list[tuple[int, int, int, str]] = []
            if unclosed or begins(data, starts, "<!").any():
                unclosed = b"".join(HIDING.findall(unclosed + block))
            else:
                for tag in self.tables:
                    if cut := cut_elements(data, starts, tag):
                        runs += [(start, stop, count, tag) for start, stop, count in cut[1].tolist()]
                        self._keep(tag, int(cut[1][:, 2].sum()), cut[0])
            at = 0
            for start, stop, count, tag in sorted(runs):
                lines = np.count_nonzero(data[start:stop] == ord("\n"))
                feed(parser, block[at:start] + b"\n" * lines)  # keeps the parser's line numbers true
                self.rows[tag] += count
                at = stop
            feed(parser, block[at:])
            self._keep_parsed()
        feed(parser, b"", last=True)
        self._keep_parsed()
        return self

    def columns(self, tag: str) -> Columns:
        """The attributes of a table's elements, with null where one is absent. Can be asked once."""
        parts = self._parts.pop(tag, [])
        names = dict.fromkeys(name for _, columns in parts for name in columns)
        if len(names) > MOST_ATTRIBUTES:
            raise ValueError(f"its {tag} elements have more than {MOST_ATTRIBUTES} attributes")
        found = {}
        for name in names:
            pieces = [columns.pop(name, None) or pa.nulls(count) for count, columns in parts]
            kinds = {piece.type for piece in pieces} - {pa.null()}
            kind = kinds.pop() if len(kinds) == 1 else pa.string()
            found[name] = pa.concat_arrays([piece.cast(kind) for piece in pieces])
        return found

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._open = attributes if tag in self.tables else None
        if tag in self.tables:
            self._parsed[tag].append(attributes)
            self.rows[tag] += 1
        elif tag in self.marked:
            self.marks[tag].append(Mark(attributes, {table: self.rows[table] for table in self.tables}))

    def _content(self, text: str) -> None:
        if self._open is not None:
            self._open[CONTENT] = self._open.get(CONTENT, "") + text

    def _end(self, tag: str) -> None:
        self._open = None

    def _keep_parsed(self) -> None:
        while self._parsed:
            tag, rows = self._parsed.popitem()
            names = list(dict.fromkeys(name for row in rows for name in row))[: MOST_ATTRIBUTES + 1]
            columns = {name: pa.array([row.get(name) for row in rows], pa.string()) for name in names}
            self._keep(tag, len(rows), columns)

    def _keep(self, tag: str, count: int, columns: Columns) -> None:
        kept = {
            name: values if name in self.texts else numbers_if_all(values)
            for name, values in columns.items()
            if name not in self.ignored and name != CONTENT
        }
        if CONTENT in columns and (lists := _number_lists(columns[CONTENT])):
            kept[CONTENT] = lists
        self._parts[tag].append((count, kept))


def numbers_if_all(texts: pa.Array) -> pa.Array:
    try:
        return texts.cast(pa.float64())
    except pa.ArrowInvalid:
        return texts


def _number_lists(texts: pa.Array) -> pa.Array | None:
    """The numbers between spaces in each text. None if there are none, or if other words are among them."""
    texts = pc.ascii_trim_whitespace(texts)
    words = pc.ascii_split_whitespace(pc.if_else(pc.equal(texts, ""), None, texts))
    try:
        return words.cast(pa.list_(pa.float32())) if words.null_count < len(words) else None
    except pa.ArrowInvalid:
        return None


def numbers(columns: Columns, name: str, element: str) -> Floats:
    """Take out a column that must have a number in every row."""
    if name not in columns or columns[name].null_count:
        row = columns[name].is_null().index(True).as_py() if name in columns else 0
        raise EmbryoDBError(f"{element} number {row + 1} has no {name}. Correct or remove it.")
    return _floats(columns.pop(name), f"the {name} of {element}")


def integers(columns: Columns, name: str, element: str) -> Ints:
    return whole(numbers(columns, name, element), f"the {name} of {element}")


def optional_numbers(columns: Columns, name: str, element: str) -> Floats | None:
    """Take out a column of numbers if it is there, with NaN for those that are absent."""
    return _floats(columns.pop(name), f"the {name} of {element}") if name in columns else None


def _floats(column: pa.Array, what: str) -> Floats:
    if column.type != pa.string():
        return column.to_numpy(zero_copy_only=False)
    values = np.empty(len(column))
    for row, text in enumerate(column.fill_null("nan").to_pylist()):
        try:
            values[row] = float(text)
        except ValueError:
            raise EmbryoDBError(
                f"{what} number {row + 1} is {text!r}, which is no number. Correct it."
            ) from None
    return values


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
    ampersands = np.diff(np.searchsorted(np.flatnonzero(data == ord("&")), bounds))
    if (each[own] % 2).any() or not each[own].all() or ampersands[own].any():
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
