"""The lazy image that every format is read into, and the normalisation of its intensities."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

import numpy as np

Box = tuple[slice, ...]  # Z, Y, X, each with a start and a stop inside the image

BLOCK_VOXELS = 2**24


@dataclass(frozen=True)
class Image:
    """Pixels as T, C, Z, Y, X, read on demand and from any thread. A frame's number is its index."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int, int, Box], np.ndarray]  # a frame, a channel and a box give a ZYX array
    channels: tuple[str, ...]
    times: tuple[float, ...]  # of each frame, from the first: minutes if `timed`, else frame intervals
    timed: bool = False
    voxel_size: tuple[float | None, ...] = (None, None, None)  # micrometres as Z, Y, X; None if not stated
    origin: tuple[float, ...] = (0.0, 0.0, 0.0)  # of the first voxel's centre; 0 unless calibrated
    # The two above describe the finest level. These place a coarser one, in the finest one's voxels.
    factor: tuple[float, ...] = (1.0, 1.0, 1.0)
    inset: tuple[float, ...] = (0.0, 0.0, 0.0)
    files: tuple[Path, ...] = ()  # the files and folders that hold the pixels
    numbers: tuple[int, ...] | None = None  # in the names of a folder's frames
    notes: Counter[str] = field(default_factory=Counter)  # what the reader assumed or left out, and how often

    @property
    def flat(self) -> bool:
        return bool(self.shape[2] == 1 and self.factor[0] == 1)

    @property
    def calibrated(self) -> bool:
        """Whether the size of a voxel is known along every axis that the image extends in."""
        return None not in self.voxel_size[self.flat :]

    @property
    def spacing(self) -> np.ndarray:
        """The voxel size in the units of the specimen's tables: micrometres if calibrated, else voxels."""
        return np.array([size if size and self.calibrated else 1.0 for size in self.voxel_size]) * self.factor

    @property
    def offset(self) -> np.ndarray:
        """The first voxel's centre in the same units."""
        return self.origin + self.spacing / self.factor * self.inset

    @property
    def block(self) -> tuple[int, ...]:
        """The shape of a unit of work: powers of two, and wide, since most formats store whole rows."""
        depth, _, width = (1 << (size - 1).bit_length() for size in self.shape[2:])
        depth, width = min(depth, 32), min(width, 4096)
        return depth, BLOCK_VOXELS // (depth * width), width

    def boxes(self) -> Iterator[Box]:
        """The blocks that tile one frame."""
        return product(
            *(
                [slice(start, min(start + step, size)) for start in range(0, size, step)]
                for size, step in zip(self.shape[2:], self.block, strict=True)
            )
        )

    def volume(self, frame: int = 0, channel: int = 0) -> np.ndarray:
        """One whole frame of one channel, as ZYX."""
        return self.read(frame, channel, tuple(slice(0, size) for size in self.shape[2:]))

    def until(self, frame: int | None) -> "Image":
        """The frames up to and including this one."""
        count = self.shape[0] if frame is None else min(frame + 1, self.shape[0])
        return replace(
            self,
            shape=(count, *self.shape[1:]),
            times=self.times[:count],
            numbers=self.numbers and self.numbers[:count],
        )

    def calibrate(self, voxel_size: Sequence[float] | None, frame_minutes: float | None) -> "Image":
        """With another voxel size or time step than the stated one. The origin keeps its place in voxels."""
        image = self
        if voxel_size is not None:
            origin = np.array(self.origin) / [size or 1.0 for size in self.voxel_size] * voxel_size
            image = replace(image, voxel_size=tuple(map(float, voxel_size)), origin=tuple(origin.tolist()))
        if frame_minutes is not None:
            steps = range(self.shape[0]) if self.timed else self.times
            image = replace(image, times=tuple(step * frame_minutes for step in steps), timed=True)
        return image

    def __str__(self) -> str:
        frames, channels, *space = self.shape
        size = " x ".join(map(str, space[self.flat :]))
        counts = f"{frames} frame{'s' * (frames != 1)}, {channels} channel{'s' * (channels != 1)}"
        return f"{counts}, {size} voxels of {self.dtype}"


def common(first: Box, second: Box) -> Box:
    return tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True)
    )


def within(inner: Box, outer: Box) -> Box:
    """Where one box lies in the array of another."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


LEAST_RANGE = 12  # in standard deviations of the noise, so that an empty image stays dark
MOST_PIXELS = 2**20  # that are looked at


def intensity_range(pixels: np.ndarray) -> tuple[float, float]:
    """The values of one channel, as Z, Y, X, that become 0 and 1."""
    rows = pixels.reshape(-1, pixels.shape[-1])
    rows = rows[:: (rows.size // MOST_PIXELS) | 1].astype(np.float32)
    known = rows[np.isfinite(rows)]
    if not known.size or rows.shape[1] < 3:
        return 0.0, 1.0
    low, high = np.quantile(known[:: (known.size >> 17) | 1], [0.02, 0.998])
    rows = np.nan_to_num(rows, copy=False, nan=low, posinf=low, neginf=low)
    # Where objects are rare the quantile misses them. Three bright pixels in a row are no hot pixel.
    peak = np.minimum(np.minimum(rows[:, 2:], rows[:, :-2]), rows[:, 1:-1]).max()
    steps = np.abs(rows[:, 2:] - rows[:, :-2]).ravel()[:: (rows.size >> 16) | 1]
    noise = np.median(steps) or steps.mean()
    span = max(high - low, 0.25 * (peak - low), LEAST_RANGE * noise)
    return float(low), float(low + (span or 1.0))


def normalised(pixels: np.ndarray, ranges: list[tuple[float, float]] | None = None) -> np.ndarray:
    """C, Z, Y, X as float32, by each channel's range. What is not a number becomes 0."""
    low, high = np.array(ranges or list(map(intensity_range, pixels)), np.float32).T[..., None, None, None]
    scaled = np.subtract(pixels, low, dtype=np.float32)
    scaled /= np.maximum(high - low, np.finfo(np.float32).tiny)
    return np.nan_to_num(scaled, copy=False, posinf=0, neginf=0) if pixels.dtype.kind == "f" else scaled
