"""A workbook's rows, and a cheap look at the top of any table."""

import re
import unicodedata
import zipfile
from datetime import datetime, time
from itertools import islice
from pathlib import Path

from embryodb.formats.damage import check_size, reading
from embryodb.formats.tables.files import PARQUET, ZIP, decode, read_bytes
from embryodb.formats.tables.headers import keys

Row = tuple[int, list[str]]  # a line number and its cells


def sheets(path: Path, most: int | None = None) -> list[list[Row]]:
    """The first rows of each visible sheet of a workbook, as text."""
    import openpyxl

    with reading(path, "an xlsx workbook"), path.open("rb") as file:
        check_size(sum(part.file_size for part in zipfile.ZipFile(file).infolist()), path.stat().st_size)
        found = []
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()
            if sheet.sheet_state == "visible":
                rows = enumerate(islice(sheet.iter_rows(values_only=True), most), 1)
                found.append([(line, list(map(_text, row))) for line, row in rows])
        return found


def _text(cell: object) -> str:
    if isinstance(cell, datetime) and cell.time() == time():  # a workbook has no dates without a time
        cell = cell.date()
    return "" if cell is None else unicodedata.normalize("NFC", str(cell))


def peek(path: Path) -> set[str]:
    """The keys of the cells at the top of a table, whatever separates them. Empty if it is no table."""
    head = read_bytes(path, 2**13)
    if head.startswith(ZIP):
        return keys(cell for rows in sheets(path, 20) for _, row in rows for cell in row)
    if head.startswith(PARQUET):
        from pyarrow.parquet import read_schema

        with reading(path, "Parquet"):
            return keys(read_schema(path).names)
    text = decode(head)
    if text.count("\0") > len(text) / 100 or text.lstrip().startswith(("<", "{")):
        return set()
    return keys(set(re.split(r'[,;|"\t\r\n]', "\n".join(text.splitlines()[:20]))))
