"""Find a table in its file: the separator, the header under any title and in any spelling, and the rows below."""

import csv
import io
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, time
from functools import lru_cache
from itertools import islice, zip_longest
from pathlib import Path
from statistics import median_high

import numpy as np
import pyarrow as pa
import pyarrow.csv

from embryodb.core.arrays import Ints
from embryodb.core.errors import EmbryoDBError
from embryodb.formats.files import PARQUET, ZIP, check_size, decode, read_bytes, reading
from embryodb.formats.units import DURATIONS, LENGTHS, VOXELS, unit_word


@lru_cache(4096)
def key(header: str) -> str:
    """A header without letter case, spaces or punctuation: `Parent ID` and `parent_id` give `parentid`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", header).casefold())


@lru_cache(4096)
def split_unit(header: str) -> tuple[str, str | None]:
    """The name and the unit of `x (µm)`, `x [px]`, `x_um` or `time/s`."""
    if found := re.fullmatch(r"(.+?)[(\[]([^(\[]*)[)\]]", header[:200]):
        return found[1].strip(), found[2].strip()
    if found := re.fullmatch(r"(.+?)(?: in |[ _/.])([^ _/.]+)", header[:200]):
        timed = key(found[1]) == "t" or key(found[1]).endswith(("time", "age", "start", "interval", "step"))
        word = unit_word(found[2].rstrip("3³"))
        if word in (DURATIONS if timed else LENGTHS.keys() | VOXELS):
            return found[1], found[2]
    return header, None


def keys(cells: Iterable[str]) -> set[str]:
    """The keys of some cells, with and without their units."""
    return {key(name) for cell in cells for name in (cell, split_unit(cell.strip())[0])} - {""}


Row = tuple[int, list[str]]  # a line number and its cells


def sheets(path: Path, most: int | None = None) -> dict[str, list[Row]]:
    """The first rows of each visible sheet of a workbook, as text, by its name."""
    import openpyxl

    with reading(path, "an xlsx workbook"), path.open("rb") as file:
        check_size(sum(part.file_size for part in zipfile.ZipFile(file).infolist()), path.stat().st_size)
        found = {}
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()
            if sheet.sheet_state == "visible":
                rows = enumerate(islice(sheet.iter_rows(values_only=True), most), 1)
                found[sheet.title] = [(line, list(map(_cell_text, row))) for line, row in rows]
        return found


def _cell_text(cell: object) -> str:
    if isinstance(cell, datetime) and cell.time() == time():  # a workbook has no dates without a time
        cell = cell.date()
    return "" if cell is None else unicodedata.normalize("NFC", str(cell))


def peek(path: Path) -> set[str]:
    """The keys of the cells at the top of a table, whatever separates them. Empty if it is no table."""
    head = read_bytes(path, 2**13)
    if head.startswith(ZIP):
        return keys(cell for rows in sheets(path, 20).values() for _, row in rows for cell in row)
    if head.startswith(PARQUET):
        from pyarrow.parquet import read_schema

        with reading(path, "Parquet"):
            return keys(read_schema(path).names)
    text = decode(head)
    if text.count("\0") > len(text) / 100 or text.lstrip().startswith(("<", "{")):
        return set()
    return keys(set(re.split(r'[,;|"\t\r\n]', "\n".join(text.splitlines()[:20]))))


TOP = 100  # the header is among this many lines
MOST_CELLS = 500_000_000
SEPARATORS = "\t;,| "  # of two that fit as well, the first wins: a comma may be a decimal mark
WORDS = re.compile(r"\s*[^\d\t;,|][^\t;,|]*")  # a header holds no separator, unless a wrong one split it
ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")  # in a spreadsheet's cell
NUMBER = re.compile(r"\s*[-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?\s*")


@dataclass(frozen=True)
class Grid:
    headers: list[str]  # empty strings where the file has none
    columns: list[pa.Array]  # text as written, except from Parquet
    lines: Ints
    separator: str | None = None  # None in a workbook or Parquet file


@dataclass(frozen=True, order=True)
class _Start:
    """Where a table would start if its rows were split in one way. The greatest fits best."""

    known: int  # how many expected words the row holds
    regular: float  # the share of rows that have the usual number of cells
    row: Row


def read_grid(path: Path, expected: set[str], optional_header: bool) -> Grid:
    signature = read_bytes(path, 4)
    if signature == PARQUET:
        return _parquet(path)
    if signature == ZIP:
        return sheet_grid(path, list(sheets(path).values()), expected, optional_header)

    text = _text(path)
    top = list(islice(io.StringIO(text[: 2**21], newline=""), TOP))
    readings = [list(_split(path, top, mark)) for mark in SEPARATORS]
    start, page = _best(path, readings[:-1], expected)
    found = start.known > 1 or (start.known and len(start.row[1]) > 1)
    if not found:  # or else spaces are within headers, as in "Centroid X"
        start, page = _best(path, readings, expected)
    separator, (headers, skip) = SEPARATORS[page], _header(start, optional_header)
    below = [cells for line, cells in readings[page] if line > skip and cells]
    longer = {len(cells) for cells in below} == {len(headers) + 1} and any(cells[-1] for cells in below)
    if longer and (not start.known or top[skip].startswith('"1"')):
        headers = ["", *headers]  # R gives its row names no header
    _check_size(path, text.count("\n") or text.count("\r"), len(headers))
    if separator != " " and (columns := _regular(text, separator, skip, len(headers))):
        return Grid(headers, columns, np.arange(len(columns[0])) + skip + 1, separator)
    rows = [row for row in _split(path, io.StringIO(text, newline=""), separator, True) if row[0] > skip]
    if rows and not text.endswith(("\n", "\r")) and _is_cut(rows):
        raise EmbryoDBError(f"{path}, line {rows[-1][0]}: the file is cut short in mid-row. Copy it again.")
    return Grid(*_gather(path, headers, rows), separator)


def sheet_grid(path: Path, pages: list[list[Row]], expected: set[str], optional_header: bool = False) -> Grid:
    """The table on the sheet that has most of the expected headers."""
    start, page = _best(path, [rows[:TOP] for rows in pages], expected)
    headers, skip = _header(start, optional_header)
    return Grid(*_gather(path, headers, pages[page][skip:]))


def _text(path: Path) -> str:
    if "\0" in (text := decode(read_bytes(path))):
        line = text.count("\n", 0, text.index("\0")) + 1
        raise EmbryoDBError(
            f"{path}, line {line}: a NUL character shows that this is damaged, or no text. Save the table "
            "as CSV or xlsx."
        )
    return text


def _check_size(path: Path, rows: int, columns: int) -> None:
    if rows * max(columns, 10) > MOST_CELLS:
        raise EmbryoDBError(
            f"{path}: {rows:,} rows of {columns:,} columns are too many. Split it by specimen."
        )


def _header(start: _Start, optional: bool) -> tuple[list[str], int]:
    """The headers, and how many lines are above the first row."""
    line, cells = start.row
    numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
    if start.known or not (optional or 2 * numbers >= _filled(cells)):
        return [cell.strip() for cell in cells], line
    return [""] * len(cells), line - 1


def _split(path: Path, lines: Iterable[str], separator: str, strict: bool = False) -> Iterator[Row]:
    if separator == " ":
        lines = (line.replace("\t", " ").strip().removeprefix("# ") for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        if strict:
            raise EmbryoDBError(f"{path}, line {reader.line_num}: {error}. Check the quotes.") from None


def _filled(cells: list[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))


def _best(path: Path, readings: list[list[Row]], expected: set[str]) -> tuple[_Start, int]:
    """The start of the table, and which of the readings it is in."""
    starts = [(start, index) for index, rows in enumerate(readings) if (start := _start(rows, expected))]
    if not starts:
        raise EmbryoDBError(f"{path}: this holds no table. Save one as CSV or xlsx.")
    return max(starts, key=lambda found: (found[0].known, found[0].regular))


def _start(rows: list[Row], expected: set[str]) -> _Start | None:
    filled = [(row, count) for row in rows if (count := _filled(row[1]))]
    if not filled:
        return None
    width, count = Counter(len(cells) for (_, cells), _ in reversed(filled)).most_common(1)[0]
    regular = count / len(filled) if width > 1 else 0.5
    usual = median_high(count for _, count in filled)
    wide = [row for row, count in filled if count > usual / 2]
    known = [len(expected & keys(filter(WORDS.fullmatch, cells))) for _, cells in wide[:30]]
    if max(known):
        return _Start(max(known), regular, wide[known.index(max(known))])
    return _Start(0, regular, next((row for row in wide if len(row[1]) >= width - 1), wide[0]))


def _regular(text: str, separator: str, skip: int, width: int) -> list[pa.Array] | None:
    """The columns, read fast, if each line is one row of this width."""
    if ' "' in text:  # Arrow would not take this for an opening quote
        return None
    names = [str(index) for index in range(width)]
    data = text.encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names, skip_rows=skip, block_size=2**23),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    if b'"' in data and (len(table) + skip != len(data.splitlines()) or data.count(b'"') % 2):
        return None
    return [column.combine_chunks() for column in table.columns]


def _is_cut(rows: list[Row]) -> bool:
    """Whether the last row alone is short."""
    widths = {len(cells) for _, cells in rows[:-1] if cells}
    last = rows[-1][1]
    return len(widths) == 1 and len(last) < min(widths) and _filled(last) > 0 and not _is_comment(last)


def _is_comment(cells: list[str]) -> bool:
    return bool(cells) and cells[0].startswith(("#", "```")) and not ERROR.fullmatch(cells[0])


def _gather(path: Path, headers: list[str], rows: list[Row]) -> tuple[list[str], list[pa.Array], Ints]:
    """Columns from rows of any length."""
    _check_size(path, len(rows), len(headers))
    rows = [row for row in rows if len(row[1]) == len(headers) or not _is_comment(row[1])]
    for line, cells in rows:
        if _filled(cells[len(headers) :]):
            raise EmbryoDBError(
                f"{path}, line {line}: this row has {len(cells)} cells, but the first has {len(headers)}. "
                "Give every column a header, and put quotes around a value that holds the separator."
            )
    columns = islice(zip_longest(headers, *(cells for _, cells in rows), fillvalue=""), len(headers))
    lines = np.array([line for line, _ in rows], np.int64)
    return headers, [pa.array(column[1:], pa.string()) for column in columns], lines


def _parquet(path: Path) -> Grid:
    from pyarrow.parquet import ParquetFile

    with reading(path, "Parquet"), ParquetFile(path) as file:
        _check_size(path, file.metadata.num_rows, file.metadata.num_columns)
        table = file.read()
    columns = [column.combine_chunks() for column in table.columns]
    columns = [c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in columns]
    return Grid(table.column_names, columns, np.arange(len(table)) + 1)
