"""The cells of a CSV, TSV, xlsx or Parquet file, gzipped or not, with the line that each row is on."""

import gzip
import io
import re
import unicodedata
import zlib
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import charset_normalizer

from embryodb.errors import EmbryoDBError
from embryodb.formats.units import DURATIONS, LENGTHS, VOXELS, unit_word

LARGEST = 2**31 - 1  # bytes of one table, unpacked: about 30 million nuclei
TOP = 100  # the header is among this many lines

Row = tuple[int, list[str]]  # a line number and its cells


def key(header: str) -> str:
    """A header without letter case, spaces or punctuation: `Parent ID` and `parent_id` give `parentid`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", header).casefold())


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


def read_bytes(path: Path, most: int = LARGEST) -> bytes:
    """The start of a file, gunzipped if it is gzipped."""
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            parts: list[bytes] = []
            while part := stream.read(min(most, 2**24)):
                parts.append(part)
                most -= len(part)
            return b"".join(parts)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise EmbryoDBError(f"{path}: this gzip file is cut short or damaged. Copy it again.") from None
    except OSError as error:
        raise EmbryoDBError(f"{path}: {error.strerror}. Check the path.") from None


def decode(data: bytes) -> str:
    """The text of a file; empty if it is not text."""
    found = charset_normalizer.from_bytes(data, threshold=10, cp_isolation=["utf_8", "utf_16", "cp1252"])
    return unicodedata.normalize("NFC", str(found.best() or ""))


def sheets(path: Path, data: bytes, most: int | None = None) -> list[list[Row]]:
    """The first rows of each visible sheet of a workbook, as text."""
    import openpyxl

    try:
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        found = []
        for sheet in book.worksheets:
            sheet.reset_dimensions()
            if sheet.sheet_state == "visible":
                rows = enumerate(islice(sheet.iter_rows(values_only=True), most), 1)
                found.append([(n, ["" if cell is None else str(cell) for cell in row]) for n, row in rows])
        return found
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise EmbryoDBError(f"{path}: this is no readable xlsx workbook ({error}). Save it again.") from None


def peek(path: Path) -> set[str]:
    """The keys of the cells at the top of a table, whatever separates them. Empty if it is no table."""
    head = read_bytes(path, 2**13)
    if head.startswith(b"PK\x03\x04"):
        return keys(cell for rows in sheets(path, read_bytes(path), 20) for _, row in rows for cell in row)
    if head.startswith(b"PAR1"):
        return {"parquet"}
    text = decode(head[: head.rfind(b"\n") // 2 * 2] if len(head) == 2**13 else head)
    if "\0" in text or text.lstrip().startswith(("<", "{")):
        return set()
    return keys(re.split(r'[,;|"\t\r\n]', "\n".join(text.splitlines()[:20])))
