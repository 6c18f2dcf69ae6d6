"""The one reader of tables as people save them.

table = read_table(path, ["id", "name"])
ids, names = table.need("id", "source_id").ids(), table.need("name").text()
raise EmbryoDBError(f"{table.place(row)}: ...")
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from embryodb.core.arrays import Floats, Ints
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.text import FORMULA, printable
from embryodb.formats.files import reading
from embryodb.formats.tables.layout import NUMBER, Grid, key, read_grid, sheet_grid, sheets, split_unit
from embryodb.formats.units import is_unit

MOST_COLUMNS = 5000  # that are stored
TOTAL = re.compile(r"(?i)(grand )?(totals?|sum|mean|average):?")


def read_table(path: str | Path, expect: Iterable[str] = (), *, optional_header: bool = False) -> "Table":
    """Read a CSV, TSV, xlsx or Parquet file, gzipped or not. Blank rows and totals below it are dropped.

    Args:
        path: The file.
        expect: Headers that the table may have, in all their spellings. They help to find its header row.
        optional_header: If no row has any of them, the first row is data. Without this, the first row is
            data only if it is mostly numbers. Columns without a header have the name "".
    """
    with reading(path, "a table"):
        return _table(Path(path), read_grid(Path(path), {key(word) for word in expect}, optional_header))


def read_sheets(path: Path, expect: Iterable[str] = ()) -> dict[str, "Table"]:
    """The table on each sheet of a workbook that is not empty, by the sheet's name."""
    filled = {name: rows for name, rows in sheets(path).items() if any(any(cells) for _, cells in rows)}
    expected = set(map(key, expect))
    return {name: _table(path, sheet_grid(path, [rows], expected)) for name, rows in filled.items()}


def _table(path: Path, grid: Grid) -> "Table":
    cells = [_tidy(column) for column in grid.columns]
    kept = [(name, c) for name, c in zip(grid.headers, cells, strict=True) if name or c.null_count < len(c)]
    if not any(grid.headers):
        kept = [("", column) for column in cells]
    table = Table(path, [name for name, _ in kept], [c for _, c in kept], grid.lines, grid.separator)
    if all(column.null_count for column in cells):
        table = table.take(np.any([column.is_valid().to_numpy(False) for column in cells], axis=0))
    rows = len(table)
    while rows and TOTAL.fullmatch(str(table.cells[0][rows - 1])):
        rows -= 1
    return _with_units(table if rows == len(table) else table.take(np.arange(rows)))


def _with_units(table: "Table") -> "Table":
    """Move a row of units, which are words over columns of numbers, into the header. A dash is no unit."""
    if len(table) < 2 or not any(table.headers):
        return table
    words = []
    for cells in table.cells:
        word = str(cells[0]) if cells[0].is_valid and str(cells[0]) != "-" else ""
        if word and (NUMBER.fullmatch(word) or isinstance(to_numbers(cells[1:9], table.decimal), int)):
            return table
        words.append(word)
    if any(words) and not any(map(is_unit, words)):
        return table
    return table.with_units(words)


def _tidy(cells: pa.Array) -> pa.Array:
    """Text without spaces around it or the apostrophe that guards a formula, and null for an empty cell."""
    if not (pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)):
        return cells
    cells = cells.cast(pa.string())
    if np.frombuffer(cells.buffers()[2] or b"", np.int8).min(initial=127) <= ord("'"):  # not in bare numbers
        cells = pc.utf8_trim_whitespace(cells)
        if (guarded := pc.starts_with(cells, "'")).true_count:
            bare = pc.utf8_slice_codeunits(cells, 1)
            cells = pc.if_else(pc.and_(guarded, pc.match_substring_regex(bare, FORMULA)), bare, cells)
    empty = pc.equal(pc.binary_length(cells), 0)
    return pc.if_else(empty, None, cells) if empty.true_count else cells


@dataclass(frozen=True)
class Table:
    path: Path
    headers: list[str]
    cells: list[pa.Array]
    lines: Ints  # of each row, in the file
    separator: str | None  # None in a workbook or Parquet file

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def columns(self) -> list["Column"]:
        return [Column(self, header, cells) for header, cells in zip(self.headers, self.cells, strict=True)]

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark, or None if the numbers do not tell."""
        return decimal_mark(self.cells, self.separator)

    @cached_property
    def _by_header(self) -> dict[tuple[int, str], list["Column"]]:
        """The columns by their exact header (0), its key (1), and its key without the unit (2)."""
        found: dict[tuple[int, str], list[Column]] = {}
        for column in self.columns:
            for way in enumerate((column.header, key(column.header), key(column.name))):
                found.setdefault(way, []).append(column)
        return found

    def place(self, row: int) -> str:
        """Where a row is, for a message."""
        return f"{self.path}, {'line' if self.separator else 'row'} {self.lines[row]}"

    def find(self, *spellings: str) -> "Column | None":
        """The column with the first of these headers that is there, whatever its case, spacing and unit."""
        for spelling in spellings:
            for way in enumerate((spelling, key(spelling), key(spelling))):
                matches = self._by_header.get(way, [])
                if any(not column.cells.equals(matches[0].cells) for column in matches[1:]):
                    raise EmbryoDBError(
                        f"{self.path}: the columns {listing(repr(column.header) for column in matches)} "
                        f"all mean '{spelling}'. Keep one, or rename the others."
                    )
                if matches:
                    return matches[0]
        return None

    def need(self, *spellings: str) -> "Column":
        """As `find`, but the column must be there."""
        if column := self.find(*spellings):
            return column
        has = f"its columns are {listing(self.headers, 20)}" if any(self.headers) else "it has no header"
        raise EmbryoDBError(f"{self.path}: there is no column '{spellings[0]}'; {has}. Add or rename one.")

    def take(self, rows: ArrayLike) -> "Table":
        """The rows with these indices, or where this mask is true."""
        chosen = np.flatnonzero(rows) if np.asarray(rows).dtype == bool else np.asarray(rows, int)
        return replace(self, cells=[cells.take(chosen) for cells in self.cells], lines=self.lines[chosen])

    def part(self, rows: Ints) -> "Table":
        """Some rows, whose numbers are read with the decimal mark of the whole table."""
        taken = self.take(rows)
        vars(taken)["decimal"] = self.decimal
        return taken

    def under(self, words: Sequence[str]) -> "Table":
        """The table without its first row, and with these words after its headers."""
        pairs = zip(self.headers, words, strict=True)
        headers = [
            header if word.strip("()") == split_unit(header)[1] else f"{header} {word}".strip()
            for header, word in pairs
        ]
        return replace(self, headers=headers, cells=[cells[1:] for cells in self.cells], lines=self.lines[1:])

    def with_units(self, units: Sequence[str]) -> "Table":
        return self.under([unit and f"({unit.strip('()[]')})" for unit in units])

    def drop(self, *columns: "Column | None") -> "Table":
        """The table without these columns."""
        kept = [column for column in self.columns if column not in columns]
        return replace(self, headers=[c.header for c in kept], cells=[c.cells for c in kept])

    def without(self, mask: pa.Array) -> "Table":
        """The rows where a mask is not true."""
        return self.take(~mask.fill_null(False).to_numpy(False)) if mask.true_count else self

    def rest(self, *used: "Column | None") -> dict[str, pa.Array]:
        """The other columns that hold anything, by header, as numbers where they can be."""
        self.check_width()
        found: dict[str, pa.Array] = {}
        taken: set[str] = set()
        for number, column in enumerate(self.columns, 1):
            if column not in used and column.cells.null_count < len(self):
                name = column.header or f"column {number}"
                found[f"{name} ({number})" if name.casefold() in taken else name] = column.values()
                taken.add(name.casefold())
        return found

    def check_width(self) -> None:
        """Refuse more columns than a table of an atlas can take."""
        if len(self.headers) > MOST_COLUMNS:
            raise EmbryoDBError(
                f"{self.path}: it has {len(self.headers):,} columns, and {MOST_COLUMNS:,} at most are "
                "imported. Keep those that you need. Counts of sequenced cells go to `embryodb map-scrna`."
            )


@dataclass(frozen=True, eq=False)
class Column:
    table: Table
    header: str
    cells: pa.Array

    @property
    def name(self) -> str:
        return split_unit(self.header)[0]

    @property
    def unit(self) -> str | None:
        return split_unit(self.header)[1]

    def filled(self) -> "Column":
        """This column, which must have no empty cell."""
        if self.cells.null_count:
            self.refuse(pc.index(self.cells.is_null(), True).as_py(), "is not allowed", "Fill it in.")
        return self

    def text(self) -> pa.Array:
        """The cells as text, null where empty."""
        return self.cells.cast(pa.string())

    def ids(self) -> pa.Array:
        """Integers if all are, else text; null where empty. `12.0` is 12."""
        return to_ids(self.cells, self.table.decimal)

    def values(self) -> pa.Array:
        """Integers or floats if all are, else text; null where empty."""
        if self.cells.type != pa.string() or is_padded(self.cells):
            return self.cells
        numbers = to_numbers(self.cells, self.table.decimal)
        return self.cells if isinstance(numbers, int) else numbers

    def numbers(self, *, optional: bool = False) -> Floats:
        """Finite floats. If `optional`, an empty cell, `NA` and the like give NaN."""
        numbers = to_numbers(self.cells, self.table.decimal)
        if isinstance(numbers, int):
            if re.match(AMBIGUOUS, str(self.cells[numbers])):
                fault = "could have a decimal mark or one between thousands"
                self.refuse(numbers, fault, "Save the table with decimal points and no other marks.")
            self.refuse(numbers, "is not a number")
        found = numbers.cast(pa.float64(), safe=False).to_numpy(False)
        if (bad := np.isinf(found) if optional else ~np.isfinite(found)).any():
            self.refuse(int(bad.argmax()), "is not a number")
        return found

    def integers(self) -> Ints:
        """Whole numbers; none may be empty."""
        found = self.numbers()
        if (bad := (found != np.rint(found)) | (np.abs(found) > 2**53)).any():
            self.refuse(int(bad.argmax()), "is not a whole number")
        return found.astype(np.int64)

    def refuse(self, row: int, fault: str, cure: str = "Correct it.") -> NoReturn:
        """Raise the error for one cell."""
        value = self.cells[row].as_py()
        what = "an empty cell" if value is None else f"'{printable(str(value)[:80])}'"
        name = f"'{self.header}'" if self.header else self.table.columns.index(self) + 1
        raise EmbryoDBError(f"{self.table.place(row)}: {what} in column {name} {fault}. {cure}")


MISSING = ["na", "n/a", "#n/a", "nan", "<na>", "none", "null", "nil", "-", "\u2013", "\u2014"]
AMBIGUOUS = r"^[-+]?[1-9]\d?\d?[.,]\d{3}$"  # has a decimal mark, or one between thousands
_SPACES = " '\u2019\xa0\u202f"  # between thousands, whatever the decimal mark
_SAMPLE = 1000


def decimal_mark(columns: list[pa.Array], separator: str | None = None) -> str | None:
    """The mark that the first numbers of some columns use. None if they show no comma, or do not tell."""
    cells = pa.chunked_array([c[:_SAMPLE] for c in columns if c.type == pa.string()], pa.string())
    if not _any(cells, r"^\S?[\d.]*,[\d,.]+([eE][-+]?\d+)?$"):
        return None
    comma, point = (_any(cells, _surely_decimal(mark, other)) for mark, other in (",.", ".,"))
    if comma != point:
        return "," if comma else "."
    return "," if separator == ";" and not point else None


def _surely_decimal(mark: str, other: str) -> str:
    """A pattern for numbers in which `mark` cannot be the one between thousands."""
    after = rf"\d*[{mark}](\d\d?|\d{{4,}}|\d+[eE][-+]?\d+)"
    before = rf"(0?|\d{{4,}}|\d+([{other}{_SPACES}]\d{{3}})+)[{mark}]\d+"
    return rf"^[-+\x{{2212}}]?({after}|{before})$"


def _any(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _cast(cells: pa.Array, *kinds: pa.DataType) -> pa.Array | None:
    for kind in kinds:
        try:
            cells[:100].cast(kind)  # a cast that fails goes through all its cells, slowly
            return cells.cast(kind)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            continue
    return None


def without_missing(cells: pa.Array) -> pa.Array:
    """Text with null for `NA` and the like."""
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING)), None, cells)


def to_numbers(cells: pa.Array, decimal: str | None) -> pa.Array | int:
    """The cells as integers or floats, or else the first row that is no number."""
    if cells.type != pa.string():
        numbers = _cast(cells, pa.float64())
        return 0 if numbers is None else numbers
    if decimal == "," and (pointed := pc.match_substring(cells, ".")).true_count:
        sure = pointed.false_count or _any(cells, r",|\..*\.")
        return _spelled_numbers(cells, decimal) if sure else pc.index(pointed, True).as_py()
    pointed = pc.replace_substring(cells, ",", ".") if decimal == "," else cells
    if (numbers := _cast(pointed, pa.int64(), pa.float64())) is not None:
        return numbers
    return _spelled_numbers(cells, decimal or decimal_mark([cells.filter(pc.match_substring(cells, ","))]))


def _spelled_numbers(cells: pa.Array, decimal: str | None) -> pa.Array | int:
    """`to_numbers` for cells with `NA`, a typeset minus or marks between thousands."""
    if len(cells) > 100 and isinstance(early := _spelled_numbers(cells[:100], decimal), int):
        return early
    cells = pc.replace_substring(without_missing(cells), "\u2212", "-")
    between = "[" + _SPACES + {",": ".", ".": ",", None: ""}[decimal] + "]"
    grouped = pc.match_substring_regex(cells, rf"^[-+]?[1-9]\d?\d?({between}\d{{3}})+([.,]\d*)?$")
    if grouped.true_count:
        cells = pc.if_else(grouped, pc.replace_substring_regex(cells, between, ""), cells)
    mark = decimal or "."
    valid = pc.match_substring_regex(cells, rf"(?i)^[-+]?((\d+[{mark}]?\d*|[{mark}]\d+)(e[-+]?\d+)?|inf)$")
    if valid.false_count:
        return pc.index(valid, False).as_py()
    return _cast(pc.replace_substring(cells, ",", "."), pa.int64(), pa.float64())


def is_padded(cells: pa.Array) -> bool:
    """Whether some cell is a code such as `007`, which a number would not keep."""
    return cells.type == pa.string() and _any(cells.filter(pc.starts_with(cells, "0")), r"^0[\dxX]")


def to_ids(cells: pa.Array, decimal: str | None) -> pa.Array:
    """The cells as integers if all are whole numbers, else as text."""
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    if is_padded(cells):
        return without_missing(cells)
    if (whole := _cast(cells, pa.int64())) is not None:
        return whole
    text = without_missing(cells.cast(pa.string()))
    numbers = to_numbers(text, decimal)
    exact = not isinstance(numbers, int) and (pc.max(pc.abs(numbers)).as_py() or 0) < 2**53
    if exact and (whole := _cast(numbers, pa.int64())) is not None:
        return whole
    return pc.replace_substring_regex(text, r"^(-?\d+)[.,]0+$", r"\1")
