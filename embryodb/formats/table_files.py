"""The bytes and the text of a file, gzipped or not."""

import gzip
import unicodedata
import zlib
from pathlib import Path

import charset_normalizer

from embryodb.errors import EmbryoDBError

LARGEST = 2**31 - 1  # bytes of one table, unpacked: about 30 million nuclei
ZIP, PARQUET = b"PK\x03\x04", b"PAR1"  # how these files start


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
