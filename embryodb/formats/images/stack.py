"""Turn an array of any order of axes into an `Image`, with the user's hints where its file names none."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Box, Image
from embryodb.core.text import counted
from embryodb.formats.files import reading
from embryodb.formats.units import micrometres, minutes

SHORT_AXIS = 6  # an unnamed axis that is longer than this is not taken for channels


class SeveralImages(Exception):
    """Ends a reader that was only asked what a file holds. Its argument has the name of each series."""


@dataclass(frozen=True)
class Hints:
    axes: str | None = None  # such as "TZYX"; overrides the file
    series: int | None = None  # which of a file's images, from 0
    fixed: bool = False  # there is one frame
    movie: bool = False  # there are several
    channels: bool = False  # a channel was asked for
    listing: bool = False  # raise `SeveralImages` where there is a choice
    like: tuple[int, ...] | None = None  # for masks: their image's shape as T, Z, Y, X

    def pick(self, names: Sequence[str], own: Sequence[int] | None = None) -> int:
        """The index of the chosen one among a file's images. `own` are those whose pixels the file itself holds."""
        own = range(len(names)) if own is None else own
        if self.series is None and len(own) == 1:
            return own[0]
        if self.listing:
            raise SeveralImages({index: names[index] for index in own})
        if self.series is None or not 0 <= self.series < len(names):
            choices = ", ".join(f"{index} ({name})" for index, name in enumerate(names[:20]))
            raise EmbryoDBError(
                f"it holds {counted(len(names), 'image')}. Choose one with --series: {choices}."
            )
        return self.series

    def choose(
        self, scenes: Sequence[tuple[str, Mapping[str, int]]], own: Sequence[int] | None = None
    ) -> tuple[int, dict[str, int]]:
        """`pick` among named scenes that have axes of these sizes which count images: a scene, and an index on each."""
        choices: list[tuple[int, dict[str, int]]] = []
        for number, (_, sizes) in enumerate(scenes):
            long = {axis: range(size) for axis, size in sizes.items() if size > 1}
            choices += [(number, dict(zip(long, at, strict=True))) for at in product(*long.values())]
        names = [
            "_".join([scenes[number][0]] * (len(scenes) > 1) + [f"{axis}{at}" for axis, at in index.items()])
            for number, index in choices
        ]
        held = [at for at, (number, _) in enumerate(choices) if own is None or number in own]
        return choices[self.pick(names, held)]

    def name_axes(self, stated: str, shape: Sequence[int]) -> tuple[str, bool]:
        """Letters of TCZYX for the axes that are longer than 1, and whether they are a guess.

        In `stated`, S stands for colour samples, and any letter outside TCZYX for an unnamed axis.
        """
        sizes = [size for size in shape if size > 1]
        if self.axes is not None:
            given = self.axes.upper()
            given = _of_long_axes(given, shape) if len(given) == len(shape) else given
            if not len(given) == len(set(given) & set("TCZYX")) == len(sizes):
                raise EmbryoDBError(
                    f"--axes {self.axes} does not fit its shape, {tuple(sizes)}. Give a different one of the "
                    "letters T, C, Z, Y and X for each axis."
                )
            return given, False
        letters = _of_long_axes(stated, shape)
        if self.like and [size for size in self.like if size > 1] == sizes:
            fitting = _of_long_axes("TZYX", self.like)
            return letters if sorted(letters) == sorted(fitting) else fitting, False
        if "C" not in letters:
            channels_last = letters.endswith("QYX") and sizes[-1] <= 4
            letters = letters[:-3] + "YXC" if channels_last else letters.replace("S", "C", 1)
        return self._guess(list(letters), sizes), not set(letters) <= set("TCZYX")

    def _guess(self, letters: list[str], sizes: list[int]) -> str:
        """A short axis is channels, if any are needed. The rest are T and then Z; a lone one is Z."""
        unnamed = [at for at, letter in enumerate(letters) if letter not in "TCZYX"]
        free = [letter for letter in ("Z" if self.fixed else "TZ") if letter not in letters]
        after_time = unnamed[1:] if len(unnamed) == 3 else unnamed
        short = [at for at in after_time if sizes[at] <= SHORT_AXIS and "C" not in letters]
        if short and (self.channels or len(unnamed) > len(free)):
            unnamed.remove(channel := min(short, key=sizes.__getitem__))
            letters[channel], short = "C", []
        frames_first = self.like or (self.movie and short == unnamed[:1])
        if len(unnamed) > len(free) or (len(unnamed) == 2 and short and not frames_first):
            raise EmbryoDBError(
                f"its shape is {tuple(sizes)}, and it does not say which axis is which. Name them from T, C, "
                "Z, Y and X, as in --axes CZYX."
            )
        for at, letter in zip(unnamed, free if self.movie else free[-len(unnamed) :], strict=False):
            letters[at] = letter
        return "".join(letters)


def _of_long_axes(letters: str, shape: Sequence[int]) -> str:
    return "".join(letter for letter, size in zip(letters, shape, strict=True) if size > 1)


Take = Callable[[tuple[slice, ...]], np.ndarray]

MOST_FRAMES = 10**6
MOST_CHANNELS = 1000
MOST_VOXELS = 10**15


def length(value: str | float | None, unit: str | None) -> float | None:
    """A voxel's size in micrometres, if it is stated."""
    size = float(value or 0) * (micrometres(unit) or 0)
    return size if 0 < size < math.inf else None


def duration(value: str | float | None, unit: str | None) -> float | None:
    """A time step in minutes, if it is stated."""
    step = float(value or 0) * (minutes(unit) or 0)
    return step if 0 < step < math.inf else None


def as_image(
    source: str | Path,
    take: Take,
    shape: Sequence[int],
    axes: str,
    dtype: np.dtype,
    hints: Hints,
    *,
    voxel_size: Sequence[float | None] = (None, None, None),
    scale: Sequence[float] = (1, 1, 1),
    origin: Sequence[float] = (0, 0, 0),
    interval: float | None = None,
    times: Sequence[float] = (),
    channels: Sequence[str | None] = (),
    files: Sequence[Path] = (),
    notes: Mapping[str, int] | None = None,
) -> Image:
    """An image of what a file states.

    Args:
        source: The file, for messages.
        take: Gives the pixels for one slice on each axis of `shape`.
        axes: A letter for each axis of `shape`; see `Hints.name_axes`.
        scale: The voxel size as a bare number, which counts if no unit is known and its sides differ.
        interval: Minutes between frames.
        times: Minutes of each frame; used in place of `interval` if they are all there and ascend.
    """
    long_axes = {letter for letter, size in zip(axes, shape, strict=True) if size > 1}
    if {"C", "S"} <= long_axes and hints.axes is None:
        channels = [f"{name} {sample}" for name in channels for sample in range(shape[axes.index("S")])]
        take, shape = _colours_as_channels(take, shape, axes.index("C"), axes.index("S"))
    named, guessed = hints.name_axes(axes, shape)
    long = [at for at, size in enumerate(shape) if size > 1]
    where = dict(zip(named, long, strict=True))
    sizes = tuple(int(shape[where[letter]]) if letter in where else 1 for letter in "TCZYX")
    if dtype.kind not in "biuf" or not math.prod(shape):
        raise EmbryoDBError(f"it holds {math.prod(shape)} values of type {dtype}, which is no image.")
    if sizes[0] > MOST_FRAMES or sizes[1] > MOST_CHANNELS or math.prod(sizes) > MOST_VOXELS:
        raise EmbryoDBError(f"a shape of {sizes} as T, C, Z, Y, X is too large. Check the file, and --axes.")
    order = [where[letter] for letter in "TCZYX" if letter in where]
    order += [at for at in range(len(shape)) if at not in long]
    stored = np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("=")

    def read(frame: int, channel: int, box: Box) -> np.ndarray:
        index = [slice(0, 1)] * len(shape)
        wanted = (slice(frame, frame + 1), slice(channel, channel + 1), *box)
        for letter, along in zip("TCZYX", wanted, strict=True):
            if letter in where:
                index[where[letter]] = along
        with reading(source, "an image"):
            pixels = np.asarray(take(tuple(index))).transpose(order)
            return np.ascontiguousarray(pixels, stored).reshape([along.stop - along.start for along in box])

    timed = len(times) == sizes[0] > 1 and bool((np.diff(times) > 0).all())
    steps = np.subtract(times, times[0]) if timed else np.arange(sizes[0]) * (interval or 1.0)
    names = channels if len(channels) == sizes[1] else [None] * sizes[1]
    flat = sizes[2] == 1
    unitless = not any(voxel_size) and len({*scale[flat:]}) > 1 and all(0 < one < math.inf for one in scale)
    voxel_size = list(map(float, scale)) if unitless else voxel_size
    placed = None not in voxel_size[flat:]
    assumed = {
        f"images with unnamed axes were read as {named}; see --axes": guessed,
        "images have a scale without a unit, which was taken as micrometres; see --voxel-size": unitless,
    }
    return Image(
        shape=sizes,
        dtype=stored,
        read=read,
        channels=tuple(name or str(index) for index, name in enumerate(names)),
        times=tuple(steps.tolist()),
        timed=timed or interval is not None,
        voxel_size=(None if flat else voxel_size[0], *voxel_size[1:]),
        origin=tuple(np.where([placed and not flat, placed, placed], origin, 0.0).tolist()),
        files=tuple(files) or ((source,) if isinstance(source, Path) else ()),
        notes=Counter(notes) + Counter(assumed),
    )


def _colours_as_channels(
    take: Take, shape: Sequence[int], channel: int, sample: int
) -> tuple[Take, list[int]]:
    """Each colour of each channel becomes a channel. Images are read one channel at a time."""
    merged = list(shape)
    merged[channel], merged[sample] = shape[channel] * shape[sample], 1

    def take_colour(index: tuple[slice, ...]) -> np.ndarray:
        stated = list(index)
        for axis, at in zip((channel, sample), divmod(index[channel].start, shape[sample]), strict=True):
            stated[axis] = slice(at, at + 1)
        return take(tuple(stated))

    return take_colour, merged


def with_gaps(image: Image, numbers: Sequence[int]) -> Image:
    """Time frames by their numbers. Where those mostly rise by one step, a larger one is a gap.

    Other numbers, such as clock times, give only the order.
    """
    if len(numbers) < 2:
        return image
    steps = np.diff(numbers) / np.diff(numbers).min()
    notes = {"movies have uneven frame numbers, which gave only the order of frames": 1}
    if (steps == 1).mean() >= 0.5 and not (steps % 1).any():
        notes = {"frames that the numbers skip are gaps in time": int(steps.sum()) - len(steps)}
    else:
        steps[:] = 1
    times = (0.0, *np.cumsum(steps).tolist())
    return replace(
        image, times=times, timed=False, numbers=tuple(numbers), notes=image.notes + Counter(notes)
    )
