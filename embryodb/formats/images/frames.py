"""A folder of TIFF files that are numbered by frame, and perhaps by channel, plane or specimen too."""

import re
from dataclasses import replace
from functools import lru_cache
from itertools import product
from pathlib import Path

import numpy as np

from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.image import Box, Image
from embryodb.formats.images.hints import Hints
from embryodb.formats.images.registry import tiffs_in
from embryodb.formats.images.stack import with_gaps
from embryodb.formats.images.tiff import names_other_files, open_tiff

# The word before a number says what it counts. Any other word means frames.
COUNTS = {
    "C": "c ch cm chn channel w",
    "Z": "z p pl plane slice",
    "T": "t tp tl tm time frame",
    "series": "s pos position xy series scene well view angle tile field fov site emb embryo sample specimen",
}
AXIS_OF = {word: axis for axis, words in COUNTS.items() for word in words.split()}


def read(folder: Path, hints: Hints) -> Image:
    paths = tiffs_in(folder)
    if names_other_files(paths):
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
    planes = (
        hints.fixed or (hints.axes and "T" not in hints.axes.upper()) or (hints.like and hints.like[0] == 1)
    )
    for at in range(1, len(split[0]), 2):
        numbers = [int(parts[at]) for parts in split]
        if len(set(numbers)) > 1:
            word = re.split(r"[^a-z]", split[0][at - 1].rstrip("_-= "))[-1]
            axis = AXIS_OF.get(word, "Z" if planes else "T")
            if axis in numbered:
                raise EmbryoDBError(f"two numbers vary in names such as {paths[0].name}. {cure}")
            numbered[axis] = numbers
    return numbered
