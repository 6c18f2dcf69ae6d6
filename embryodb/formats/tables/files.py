"""The bytes and the text of a file, gzipped or not."""

import gzip
import io
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

from embryodb.core.errors import EmbryoDBError

LARGEST = 2**31 - 1  # bytes of one table, unpacked: about 30 million nuclei
BLOCK, SAMPLE = 2**24, 2**27  # bytes that are read at once, and before the whole size is estimated
ZIP, PARQUET = b"PK\x03\x04", b"PAR1"  # how these files start
ENCODINGS = ["utf-8", "windows-1252", "latin-1"]


@contextmanager
def unpacked(path: Path) -> Iterator[BufferedIOBase]:
    """Open a file, gunzipped if it is gzipped."""
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


def is_gzipped(path: Path) -> bool:
    with unpacked(path) as stream:
        return isinstance(stream, gzip.GzipFile)


def read_bytes(path: Path, most: int | None = None) -> bytes:
    """A file or its start, gunzipped if it is gzipped. One that is too large is refused early."""
    try:
        with unpacked(path) as stream:
            if most is not None:
                return stream.read(most)
            data, stored = io.BytesIO(), getattr(stream, "fileobj", stream)
            while data.write(stream.read(BLOCK)):
                if data.tell() >= SAMPLE and data.tell() / stored.tell() * path.stat().st_size > LARGEST:
                    raise EmbryoDBError(
                        f"{path}: a file may hold 2 GB at most, unpacked. Split it by specimen."
                    )
            return data.getvalue()
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise EmbryoDBError(f"{path}: this gzip file is cut short or damaged. Copy it again.") from None
    except OSError as error:
        raise EmbryoDBError(f"{path}: {error.strerror}. Check the path.") from None


def decode(data: bytes) -> str:
    """The text of a file, by its byte-order mark or else in the first of `ENCODINGS` that fits."""
    from bs4 import UnicodeDammit

    text = UnicodeDammit(data, user_encodings=ENCODINGS).unicode_markup if data else ""
    return unicodedata.normalize("NFC", text or "")
