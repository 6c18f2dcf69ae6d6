"""TIFF stacks, hyperstacks, OME-TIFF and LSM, alone or in numbered series. Only the strips of a box are decoded."""

import logging
import math
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.image import Box, Image, common, within
from embryodb.formats.files import reading
from embryodb.formats.images import TIFF_SUFFIXES, tiffs_in
from embryodb.formats.images.stack import Hints, Take, as_image, duration, length, with_gaps
from embryodb.formats.units import micrometres, minutes

SMALLEST_PAGE = 50  # bytes, of a header with four tags
LARGEST_PIECE = 2**31  # bytes
OTHER_IMAGES = "PMRAJK"  # tifffile's axes of positions, tiles, regions, angles, and a grid's columns and rows

# tifffile logs these and carries on with what it has. Tag 270 is the description, which names the axes.
LOSSES = "invalid (page offset|offset to first page)|circular|corrupted|failed to read|missing|TiffTag 270"


def read(path: Path, hints: Hints) -> Image:
    return _read_folder(path, hints) if path.is_dir() else _read_file(path, hints)


def open_tiff(path: Path, hints: Hints | None = None, *, whole_set: bool = False) -> Image:
    """Open a TIFF file, without reading its pixels. With `whole_set` it stands for all the files that it names."""
    with reading(path, "a TIFF"):
        return _read_file(path, hints or Hints(), whole_set)


def _names_other_files(paths: list[Path]) -> bool:
    """Whether these are one set of OME-TIFF files, which the first describes."""
    with reading(paths[0], "a TIFF"), _refusing_losses(), _opened(paths[0]) as file:
        if not file.is_ome:
            return False
        named = ElementTree.fromstring(file.ome_metadata).iterfind(".//{*}UUID")
    return {one.get("FileName") for one in named} >= {path.name for path in paths}


def _opened(path: Path) -> Any:
    """With its OME-XML, which may be in a file beside it. Micro-Manager's own index would fuse its positions."""
    with tifffile.TiffFile(path, is_mmstack=False) as file:
        bare = ElementTree.fromstring(own).find("{*}BinaryOnly") if (own := file.ome_metadata) else None
    description: Any = None
    if bare is not None:
        companion = path.with_name(Path(bare.get("MetadataFile", "")).name)
        if not companion.is_file():
            raise EmbryoDBError(
                f"it is described in {companion.name}, which is not beside it. Put that there."
            )
        is_tiff = companion.suffix.lower() in TIFF_SUFFIXES
        description = tifffile.tiffcomment(companion) if is_tiff else companion.read_text("utf-8")
    return tifffile.TiffFile(path, is_mmstack=False, omexml=description)


def _read_file(path: Path, hints: Hints, whole_set: bool = False) -> Image:
    with _refusing_losses(), _opened(path) as file:
        with suppress(IndexError):  # tifffile would follow a circle for ever
            file.pages.get(path.stat().st_size // SMALLEST_PAGE + 1)
            raise ValueError("its planes link in a circle")
        found: list[Any] = list(file.series)
        number, notes = 0, {}
        if found[0].kind == "ome":
            own = [at for at, one in enumerate(found) if whole_set or len(found) == 1 or _lies_in(one, file)]
            number, chosen = hints.choose([(one.name, _other_images(one, hints)) for one in found], own)
            found = [found[number]]
        else:  # planes that were appended one by one are a series each, and so are thumbnails
            largest = max(found, key=lambda one: one.size)
            found = [one for one in found if (one.shape, one.dtype) == (largest.shape, largest.dtype)]
            notes["smaller images in the file were left out"] = len(file.series) - len(found)
            _, chosen = hints.choose([("", _other_images(largest, hints))])
        first = found[0]
        stated = zip(f"Q{first.axes}", (len(found), *first.shape), strict=True)
        axes, shape = zip(*([(axis, size) for axis, size in stated if size > 1] or [("X", 1)]), strict=True)
        if len(found) == 1 and first.dataoffset is not None:
            files = {holder := _file_of(first[0])}
            _check_end(holder, first.dataoffset + first.nbytes)
            stored = first.dtype.newbyteorder(first[0].parent.byteorder)
            take = _mapped(holder, first.dataoffset, stored, shape)
        else:
            pages = [page for one in found for page in one]
            if file.is_micromanager and axes[0] == "T" and None in pages:  # the acquisition was stopped
                each = len(pages) // shape[0]
                frames = max(pages.index(None) // each, 1)
                notes["frames from the first incomplete one were left out"] = shape[0] - frames
                pages, shape = pages[: frames * each], (frames, *shape[1:])
            if any(page is None for page in pages):
                raise ValueError("some of its planes are missing")
            for page in pages:
                _check_end(_file_of(page), max(np.add(page.dataoffsets, page.databytecounts)))
            take, files = _paged(pages, shape), set(map(_file_of, pages))
        metadata = _stated_by(file, number)

    def take_chosen(index: tuple[slice, ...]) -> np.ndarray:
        fixed = {axis: slice(at, at + 1) for axis, at in chosen.items()}
        return take(tuple(fixed.get(axis, along) for axis, along in zip(axes, index, strict=True)))

    sizes = [1 if axis in chosen else size for axis, size in zip(axes, shape, strict=True)]
    metadata |= {"files": sorted(files), "notes": notes}
    return as_image(path, take_chosen, sizes, "".join(axes), first.dtype, hints, **metadata)


def _other_images(series: Any, hints: Hints) -> dict[str, int]:
    """The sizes of the axes that count images, unless `--axes` names them as something else."""
    long = {at: size for at, size in enumerate(series.shape) if size > 1}
    others = {series.axes[at]: size for at, size in long.items() if series.axes[at] in OTHER_IMAGES}
    return {} if len(hints.axes or "") == len(long) else others


@contextmanager
def _refusing_losses() -> Iterator[None]:
    said, thread = [], threading.get_ident()

    def listen(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            said.append(record.getMessage())
        return record.thread != thread

    tifffile.logger().addFilter(listen)
    try:
        yield
    except (struct.error, AssertionError, AttributeError) as error:
        raise ValueError("a header is cut short or makes no sense") from error
    finally:
        tifffile.logger().removeFilter(listen)
    if any(re.search(LOSSES, message) for message in said if "OME series is missing" not in message):
        raise ValueError("some of its planes or headers are missing")


def _lies_in(series: Any, file: Any) -> bool:
    return any(page is not None and page.parent is file for page in series)


def _file_of(page: Any) -> Path:
    return Path(page.parent.filehandle.path)


def _check_end(path: Path, end: int) -> None:
    if (size := path.stat().st_size) < end:
        raise ValueError(f"{path.name} has {size:,} bytes, but its pixels reach to byte {end:,}")


def _mapped(path: Path, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> Take:
    """Uncompressed pixels in one piece. The file is mapped anew for each box, so that memory is let go."""
    return lambda index: np.memmap(path, dtype, "r", offset, shape)[index]


def _paged(pages: list[Any], shape: tuple[int, ...]) -> Take:
    inner = [at for at, size in enumerate(pages[0].keyframe.shaped) if size > 1]
    outer = shape[: len(shape) - len(inner)]
    if math.prod(outer) != len(pages):
        raise ValueError(f"it has {len(pages)} planes where {math.prod(outer)} are expected")
    numbers = np.arange(len(pages)).reshape(outer)

    def take(index: tuple[slice, ...]) -> np.ndarray:
        window = [slice(0, 1)] * 5
        for at, along in zip(inner, index[len(outer) :], strict=True):
            window[at] = along
        wanted = np.ravel(numbers[index[: len(outer)]])
        pixels = np.zeros([len(wanted), *(along.stop - along.start for along in window)], pages[0].dtype)
        for number, out in zip(wanted, pixels, strict=True):
            _decode(pages[number], tuple(window), out)
        return pixels.reshape([along.stop - along.start for along in index])

    return take


def _decode(page: Any, window: Box, out: np.ndarray) -> None:
    """Fill `out` with a window on a page's axes: separate samples, depth, rows, columns, joint samples."""
    key = page.keyframe
    rows, columns = key.tilelength or key.rowsperstrip, key.tilewidth or key.imagewidth
    piece = (1, key.tiledepth, rows, columns, key.shaped[4])
    if math.prod(piece) * out.itemsize > LARGEST_PIECE:
        raise ValueError(f"one of its strips or tiles would unpack to more than {LARGEST_PIECE:,} bytes")
    grid = [-(-size // step) for size, step in zip(key.shaped, piece, strict=True)]
    if math.prod(grid) > len(page.dataoffsets):
        raise ValueError("a plane has too few strips or tiles for its size")
    touched = tuple(
        slice(along.start // step, -(-along.stop // step)) for along, step in zip(window, piece, strict=True)
    )
    with _file_of(page).open("rb") as file:
        for number in np.arange(math.prod(grid)).reshape(grid)[touched].ravel().tolist():
            if not page.databytecounts[number]:
                continue
            file.seek(page.dataoffsets[number])
            data = file.read(page.databytecounts[number])
            pixels, corner, _ = key.decode(
                data, number, jpegtables=page.jpegtables, jpegheader=key.jpegheader
            )
            held = tuple(map(slice, corner, np.add(corner, (1, *pixels.shape))))
            both = common(held, window)
            out[within(both, window)] = pixels[None][within(both, held)]


CENTIMETRE = 3  # TIFF's code for this unit of resolution
WIDEST_PIXEL = 100.0  # micrometres; past this a resolution is meant for printing, as 72 dots an inch is


def _stated_by(file: Any, series: int) -> dict[str, Any]:
    """What an open `tifffile.TiffFile` says about one of its images."""
    if file.is_ome:
        return _ome_xml(file.ome_metadata, series)
    if file.is_lsm:
        lsm = file.lsm_metadata
        return {
            "voxel_size": [length(lsm[f"VoxelSize{axis}"], "m") for axis in "ZYX"],
            "interval": duration(lsm["TimeIntervall"], "s"),
            "channels": (lsm.get("ChannelColors") or {}).get("ColorNames", ()),
        }
    page, imagej = file.pages.first, file.imagej_metadata or {}
    unit = imagej.get("unit", "cm" if page.resolutionunit == CENTIMETRE else None)
    sizes, scale = [], [imagej.get("spacing", 1)]  # ImageJ leaves out a spacing of 1
    for tag, own_unit in (("YResolution", "yunit"), ("XResolution", "unit")):
        pixels, units = page.tags.valueof(tag, (0, 0))
        size = length(pixels and units / pixels, imagej.get(own_unit, unit))
        scale.append(units / pixels if pixels and imagej else 1)
        sizes.append(size if size and size < WIDEST_PIXEL else None)
    labels = imagej.get("Labels", ())
    names = [label.strip() for label in labels[: imagej.get("channels", 1)]] if type(labels) is list else []
    repeated = len(names) > 1 and labels == labels[: len(names)] * (len(labels) // len(names))
    depth = length(scale[0], imagej.get("zunit", unit)) if imagej and all(sizes) else None
    return {
        "voxel_size": [depth, *sizes],
        "scale": scale if "spacing" in imagej and not micrometres(unit) else (1, 1, 1),
        "interval": duration(imagej.get("finterval"), imagej.get("tunit", "s")),
        "channels": names if repeated else (),  # otherwise they label planes, not channels
    }


def _ome_xml(text: str, series: int) -> dict[str, Any]:
    pixels = ElementTree.fromstring(text).findall("{*}Image/{*}Pixels")[series]
    began: dict[int, float] = {}
    for plane in pixels.iterfind("{*}Plane[@DeltaT]"):
        time = float(plane.attrib["DeltaT"]) * (minutes(plane.get("DeltaTUnit", "s")) or 0)
        frame = int(plane.attrib["TheT"])
        began[frame] = min(time, began.get(frame, time))
    return {
        "voxel_size": [
            length(pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "um"))
            for axis in "ZYX"
        ],
        "scale": [float(pixels.get(f"PhysicalSize{axis}", 1)) for axis in "ZYX"],
        "interval": duration(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s")),
        "times": [began[frame] for frame in sorted(began)],
        "channels": [channel.get("Name") for channel in pixels.iterfind("{*}Channel")],
    }


# The word before a number says what it counts. Any other word means frames.
COUNTS = {
    "C": "c ch cm chn channel w",
    "Z": "z p pl plane slice",
    "T": "t tp tl tm time frame",
    "series": "s pos position xy series scene well view angle tile field fov site emb embryo sample specimen",
}
AXIS_OF = {word: axis for axis, words in COUNTS.items() for word in words.split()}


def _read_folder(folder: Path, hints: Hints) -> Image:
    """Files that are numbered by frame, and perhaps by channel, plane or specimen too."""
    paths = tiffs_in(folder)
    if _names_other_files(paths):
        return open_tiff(paths[0], hints, whole_set=True)
    numbered = _numbers(paths, hints)
    if series := numbered.get("series"):
        found = sorted(set(series))
        chosen = found[hints.pick(list(map(str, found)))]
        paths = [path for path, number in zip(paths, series, strict=True) if number == chosen]
        hints = replace(hints, series=None)
        numbered = _numbers(paths, hints)
    like = hints.like and (1, 1 if "Z" in numbered else hints.like[1], *hints.like[2:])
    within = replace(
        hints,
        axes=hints.axes and "".join(axis for axis in hints.axes.upper() if axis not in numbered),
        fixed=True,
        movie=False,
        channels=hints.channels and "C" not in numbered,
        like=like,
    )
    first = open_tiff(paths[0], within if numbered else hints)
    if len(paths) == 1:
        return first
    for axis in numbered:
        if first.shape["TCZ".index(axis)] > 1:
            raise EmbryoDBError(
                f"the file names count {axis}, but {paths[0].name} has that axis too. Import the files "
                "one by one, or give --axes."
            )
    values = [sorted(set(numbered.get(axis, [0]))) for axis in "TCZ"]
    by_number = _grid_of_files(paths, numbered, values)

    @lru_cache(maxsize=64)
    def opened(path: Path) -> Image:
        image = open_tiff(path, within)
        if image.shape != first.shape or not np.can_cast(image.dtype, dtype):
            raise EmbryoDBError(f"{path} has {image}, but {paths[0].name} has {first}. Make them alike.")
        return image

    def read_box(frame: int, channel: int, box: Box) -> np.ndarray:
        key = values[0][frame if "T" in numbered else 0], values[1][channel if "C" in numbered else 0]
        inner = 0 if "T" in numbered else frame, 0 if "C" in numbered else channel
        if "Z" not in numbered:
            return opened(by_number[*key, 0]).read(*inner, box).astype(dtype, copy=False)
        planes = [opened(by_number[*key, z]).read(*inner, (slice(0, 1), *box[1:])) for z in values[2][box[0]]]
        return np.concatenate(planes, dtype=dtype)

    # Some programs save masks in the smallest type that holds them, so late frames may be wider.
    dtype = np.promote_types(first.dtype, open_tiff(by_number[max(by_number)], within).dtype)
    shape = (*(size * len(along) for size, along in zip(first.shape, values, strict=False)), *first.shape[3:])
    channels = tuple(map(str, range(shape[1]))) if "C" in numbered else first.channels
    image = replace(first, shape=shape, dtype=dtype, read=read_box, channels=channels, files=tuple(paths))
    return with_gaps(image, values[0]) if "T" in numbered else image


def _grid_of_files(
    paths: list[Path], numbered: dict[str, list[int]], values: list[list[int]]
) -> dict[tuple[int, ...], Path]:
    """Each file by its numbers along T, C and Z, of which every combination must be there."""
    keys = zip(*(numbered.get(axis, [0] * len(paths)) for axis in "TCZ"), strict=True)
    files = dict(zip(keys, paths, strict=True))
    absent = next((key for key in product(*values) if key not in files), None)
    if absent or len(files) < len(paths) or len(set(np.diff(values[2]))) > 1:
        fault = f"the file for T, C, Z = {absent} is missing" if absent else "numbers repeat or skip a plane"
        raise EmbryoDBError(f"{fault}. Give one file for each frame, channel and plane.")
    return files


def _numbers(paths: list[Path], hints: Hints) -> dict[str, list[int]]:
    """For each of the axes T, C and Z that the names count, the number in each name."""
    split = [re.split(r"(\d+)", path.stem.lower()) for path in paths]
    cure = "Keep one specimen's files in a folder, named as t000.tif or t000_c0_z00.tif."
    if odd := [path.name for path, parts in zip(paths, split, strict=True) if parts[::2] != split[0][::2]]:
        raise EmbryoDBError(f"{listing(odd, 2)} and {paths[0].name} are not of one numbered series. {cure}")
    numbered: dict[str, list[int]] = {}
    planes = hints.fixed or "T" not in (hints.axes or "T").upper() or (hints.like and hints.like[0] == 1)
    for at in range(1, len(split[0]), 2):
        numbers = [int(parts[at]) for parts in split]
        if len(set(numbers)) > 1:
            word = re.split(r"[^a-z]", split[0][at - 1].rstrip("_-= "))[-1]
            axis = AXIS_OF.get(word, "Z" if planes else "T")
            if axis in numbered:
                raise EmbryoDBError(f"two numbers vary in names such as {paths[0].name}. {cure}")
            numbered[axis] = numbers
    return numbered
