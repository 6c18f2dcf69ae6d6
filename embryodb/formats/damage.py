"""Open files that may be damaged, and turn what a parser raises into a message that names the cause."""

import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from xml.parsers import expat

from embryodb.core.errors import EmbryoDBError
from embryodb.formats.tables.files import read_bytes

Members = dict[str, Callable[[], bytes]]

MOST_PACKING = 200  # unpacked bytes for each packed one; tracks reach about 10
ALWAYS_READ = 1 << 28  # bytes

# zipfile, h5py, zarr and the XML parsers share no base class for bad data.
DAMAGE = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
    expat.ExpatError,
)


@contextmanager
def reading(path: Path | str, kind: str) -> Iterator[None]:
    """Within this, every failure on bad data is an `EmbryoDBError` that names `path`."""
    try:
        yield
    except EmbryoDBError as error:
        if str(path) in str(error):
            raise
        raise EmbryoDBError(f"{path}: {error}") from error
    except DAMAGE as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise EmbryoDBError(
            f"{path} cannot be read as {kind}: {cause}. If it is truncated or damaged, save or copy it again."
        ) from error


def check_size(unpacked: int, stored: int) -> None:
    """Refuse, before reading them, data that claim to be far larger than their file."""
    if unpacked > max(MOST_PACKING * stored, ALWAYS_READ):
        raise EmbryoDBError(
            f"its {stored:,} bytes unpack to {unpacked:,}, which tracks never do. Check the file."
        )


@contextmanager
def open_members(path: Path) -> Iterator[Members]:
    """The files in a folder or a zip, by their paths in lower case without `.gz`."""
    if path.is_dir():
        files = (file for depth in ("*", "*/*") for file in path.glob(depth) if file.is_file())
        yield {
            file.relative_to(path).as_posix().lower().removesuffix(".gz"): partial(read_bytes, file)
            for file in files
        }
        return
    if not zipfile.is_zipfile(path):
        raise ValueError("it is no zip, or its end is cut off")
    with zipfile.ZipFile(path) as archive:
        check_size(sum(member.file_size for member in archive.infolist()), path.stat().st_size)
        yield {name.lower().replace("\\", "/"): partial(archive.read, name) for name in archive.namelist()}
