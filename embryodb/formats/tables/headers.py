"""What a header means, however it is spelled, and a cheap look at the top of any table."""

import re
import unicodedata
import zipfile
from collections.abc import Iterable
from datetime import datetime, time
from functools import lru_cache
from itertools import islice
from pathlib import Path

from embryodb.formats.damage import check_size, reading
from embryodb.formats.tables.files import PARQUET, ZIP, decode, read_bytes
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
                found[sheet.title] = [(line, list(map(_text, row))) for line, row in rows]
        return found


def _text(cell: object) -> str:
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
