"""The bytes and the text of a file, gzipped or not."""

import gzip
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

from embryodb.core.errors import EmbryoDBError

LARGEST = 2**31 - 1  # bytes of one table, unpacked: about 30 million nuclei
ZIP, PARQUET = b"PK\x03\x04", b"PAR1"  # how these files start
ENCODINGS = ["utf-8", "windows-1252", "latin-1"]


@contextmanager
def unpacked(path: Path) -> Iterator[BufferedIOBase]:
    """Open a file, gunzipped if it is gzipped."""
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


def read_bytes(path: Path, most: int = LARGEST) -> bytes:
    """The start of a file, gunzipped if it is gzipped."""
    try:
        with unpacked(path) as stream:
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
    """The text of a file, by its byte-order mark or else in the first of `ENCODINGS` that fits."""
    from bs4 import UnicodeDammit

    text = UnicodeDammit(data, user_encodings=ENCODINGS).unicode_markup if data else ""
    return unicodedata.normalize("NFC", text or "")
