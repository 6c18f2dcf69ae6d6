"""Image formats. Each is a module whose `read(path, hints)` gives a lazy `Image`.

Telling which one takes a file costs a glance at it, and no heavy import.
"""

import re
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Image
from embryodb.formats.files import reading
from embryodb.formats.images.stack import Hints, SeveralImages

TIFF_SUFFIXES = {".tif", ".tiff", ".btf", ".tf8", ".lsm", ".stk"}
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
VENDOR_SUFFIXES = {".czi", ".nd2", ".lif", ".dv", ".r3d", ".oir", ".oib", ".oif", ".vsi", ".ims", ".png"}
ZARR_MARKS = (b'"multiscales"', b'"bioformats2raw.layout"', b'"plate"')


def address_of(path: Path) -> str | None:
    """The URL, if this path was made from one. A `Path` keeps only one of the two slashes."""
    found = re.fullmatch(r"(https?|s3|gs):/((?!.*::).+)", path.as_posix())
    return f"{found[1]}://{found[2]}" if found else None


def tiffs_in(folder: Path) -> list[Path]:
    """A folder's TIFF files, less hidden ones."""
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in TIFF_SUFFIXES)


def _head(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(2**16)


def image_format(path: Path) -> str | None:
    """The module that reads this file or folder, if it is an image."""
    if address_of(path):
        return "ome_zarr"
    if path.is_dir():
        attributes = _head(path / "zarr.json") + _head(path / ".zattrs")
        if any(mark in attributes for mark in ZARR_MARKS):
            return "ome_zarr"
        tracked = any(child.name.lower().endswith("_track.txt") for child in path.iterdir())
        return "tiff" if tiffs_in(path) and not tracked else None
    head = _head(path)
    if not head:
        return None
    if path.suffix.lower() in VENDOR_SUFFIXES:
        return "vendor"
    if head.startswith(TIFF_SIGNATURES) or path.suffix.lower() in TIFF_SUFFIXES:
        return "tiff"
    return "bdv" if path.suffix.lower() in (".xml", ".h5") and b"<SpimData" in _head(bdv_xml(path)) else None


def bdv_xml(path: Path) -> Path:
    """The description of a BigDataViewer data set, given either of its files."""
    return path.with_suffix(".xml") if path.suffix.lower() == ".h5" else path


def is_image(path: Path) -> bool:
    """Whether this holds pixels alone. Masks with a table of tracks beside them are a lineage."""
    return image_format(path) is not None


def list_series(path: Path) -> dict[int, str]:
    """The name of each position, scene or view that a file holds, by `--series`. Empty if it is one image."""
    try:
        # Other hints may be needed to read it, and `import` will say so.
        with suppress(EmbryoDBError):
            open_image(path, Hints(listing=True))
    except SeveralImages as several:
        return several.args[0]
    return {}


def open_image(path: str | Path, hints: Hints | None = None) -> Image:
    """Open an image of any known format, without reading its pixels."""
    path = Path(path)
    if address := address_of(path):
        return import_module(f"{__package__}.ome_zarr").open_levels(address, hints)[0]
    if not path.exists():
        raise EmbryoDBError(f"{path}: there is no such file or folder. Check the path.")
    module = image_format(path) or (path.is_dir() and tiffs_in(path) and "tiff")
    if not module:
        raise EmbryoDBError(
            f"{path} is empty or no image. Give a TIFF, a folder of TIFF frames, an OME-Zarr, a "
            "BigDataViewer XML file or a microscope's own file."
        )
    with reading(path, "an image"):
        return import_module(f"{__package__}.{module}").read(path, hints or Hints())
