"""Open files that may be packed or damaged, and turn what a parser raises into a message that names the cause."""

import gzip
import io
import lzma
import math
import re
import traceback
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from xml.parsers import expat

from embryodb.core.errors import EmbryoDBError

if TYPE_CHECKING:
    import numpy as np
    from pydantic import BaseModel


LARGEST = 2**31 - 1  # bytes of one table, unpacked: about 30 million nuclei
BLOCK, SAMPLE = 2**24, 2**27  # bytes that are read at once, and before the whole size is estimated
MOST_PACKING = 200  # unpacked bytes for each packed one; tracks reach about 10
ALWAYS_READ = 1 << 28  # bytes
LARGEST_CHUNK = 2**32  # bytes, unpacked
ZIP, PARQUET = b"PK\x03\x04", b"PAR1"  # how these files start
ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
PARSERS = ("h5py", "numcodecs", "openpyxl", "tifffile", "zarr")  # these raise TypeError too for bad data

Model = TypeVar("Model", bound="BaseModel")
Members = dict[str, Callable[[], bytes]]


@contextmanager
def unpacked(path: Path) -> Iterator[BufferedIOBase]:
    """Open a file, gunzipped if it is gzipped."""
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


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


class Damaged(ValueError):
    """A file is certainly truncated or corrupt, and not merely of a kind that is not read."""


DAMAGE = (Damaged, EOFError, gzip.BadGzipFile, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
# zipfile, h5py, zarr and the XML parsers share no base class for bad data.
BUILT_IN = (ArithmeticError, LookupError, OSError, RuntimeError, SyntaxError, ValueError)
BAD_DATA = (*DAMAGE, *BUILT_IN, expat.ExpatError)


@contextmanager
def reading(path: Path | str, kind: str) -> Iterator[None]:
    """Within this, every failure on bad data is an `EmbryoDBError` that names `path`. Our own faults are not."""
    try:
        yield
    except EmbryoDBError as error:
        if str(path) in str(error):
            raise
        raise EmbryoDBError(f"{path}: {error}") from error
    except MemoryError as error:
        raise EmbryoDBError(
            f"{path} is too large for the memory that is free. Split it, or free some."
        ) from error
    except RecursionError as error:
        raise EmbryoDBError(f"{path} cannot be read as {kind}: it is nested too deeply.") from error
    except (*BAD_DATA, AttributeError, TypeError) as error:
        if isinstance(error, AttributeError | TypeError) and not _from_parser(error):
            raise
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        cure = "Check that it is whole, and is of this format."
        if isinstance(error, DAMAGE) or "truncated file" in cause:  # which is how HDF5 says it
            cure = "It is truncated or damaged: save or copy it again."
        raise EmbryoDBError(f"{path} cannot be read as {kind}: {cause}. {cure}") from error


def _from_parser(error: Exception) -> bool:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = [module.partition(".")[0] for module in modules]
    return next((one in PARSERS for one in reversed(packages) if one in (*PARSERS, "embryodb")), False)


def checked(model: type[Model], metadata: object, what: str) -> Model:
    """Metadata with the types and defaults of a model."""
    from pydantic import ValidationError

    try:
        return model.model_validate(metadata)
    except ValidationError as error:
        fault = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, (what, *fault['loc'])))} is wrong ({fault['msg']})") from None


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
        found = (file for depth in ("*", "*/*") for file in path.glob(depth) if file.is_file())
        names = {file.relative_to(path).as_posix().lower().removesuffix(".gz"): file for file in found}
        yield {name: partial(read_bytes, file) for name, file in names.items()}
        return
    if not zipfile.is_zipfile(path):
        raise (Damaged("its end is cut off") if read_bytes(path, 4) == ZIP else ValueError("it is no zip"))
    with zipfile.ZipFile(path) as archive:
        check_size(sum(member.file_size for member in archive.infolist()), path.stat().st_size)
        yield {name.lower().replace("\\", "/"): partial(archive.read, name) for name in archive.namelist()}


def open_hdf5(path: Path) -> Any:
    """An `h5py.File`, gzipped or not."""
    import h5py

    return h5py.File(path if h5py.is_hdf5(path) else io.BytesIO(read_bytes(path)), "r")


def hdf5_arrays(path: Path, *groups: str) -> "dict[str, np.ndarray]":
    """The arrays whose names start in one of these ways. Links to other files are not followed."""
    import h5py

    found: dict[str, h5py.Dataset] = {}

    def note(key: str | bytes, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset) and item.shape and (name := str(key)).startswith(groups):
            if item.external or item.is_virtual:
                raise EmbryoDBError(f"{name} is stored in another file, which is not read. Repack it as one.")
            found[name] = item

    with open_hdf5(path) as file:
        file.visititems(note)
        check_size(sum(item.nbytes for item in found.values()), path.stat().st_size)
        return {name: item[()] for name, item in found.items()}


def check_array(array: Any, name: str) -> None:
    """Refuse a codec that would run code, and chunks that would exhaust memory."""
    if re.search(r"""['"](numcodecs\.)?pickle['"]""", str(array.metadata.to_dict())):
        raise EmbryoDBError(f"{name} is pickled, and pickles are not read. Write it as a plain array.")
    if math.prod(array.chunks) * array.dtype.itemsize > LARGEST_CHUNK:
        raise EmbryoDBError(f"{name} has chunks of more than {LARGEST_CHUNK:,} bytes. Write smaller ones.")


def numbered_files(folder: Path, pattern: re.Pattern[str]) -> list[tuple[int, Path]]:
    """The files whose names in lower case fit a pattern, in the order of the number that it finds."""
    return sorted(
        (int(at[1]), file) for file in folder.iterdir() if (at := pattern.fullmatch(file.name.lower()))
    )
