"""Measure every object of a label image in one pass.

Rows of the image are cut into runs of one label. A run's moments have a closed form, so a voxel
costs one comparison, and inside an object one addition for each channel. Sums of blocks add up, so an
image of any size is measured a block at a time.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from embryodb.core.arrays import Floats, Ints, sums_by_key
from embryodb.core.errors import EmbryoDBError
from embryodb.core.geometry import radius_of
from embryodb.core.image import Box, Image, within
from embryodb.core.parallel import in_threads

PAIRS = np.triu_indices(3)
MOMENTS = 10  # the count, three first moments and six second moments
CACHED_VOXELS = 2**20  # a slab of this size is measured within the processor's cache

Sums = tuple[Ints, Floats]  # ascending labels, and a row for each moment and then each channel


@dataclass(frozen=True)
class Regions:
    """The objects of one frame, by ascending label, in the units of the voxel size."""

    label: Ints
    voxels: Ints
    volume: Floats  # an area in a flat image whose z step is 1
    position: Floats  # (n, 3) centroids as x, y, z
    covariance: Floats  # (n, 3, 3) of the voxel centres, as x, y, z
    mean: Floats  # (n, channels)

    def __len__(self) -> int:
        return len(self.label)

    def axes(self, dimensions: int) -> Floats:
        """Full axis lengths, longest first, of the ellipse (2) or ellipsoid (3) with the same moments."""
        variances = np.linalg.eigvalsh(self.covariance[:, :dimensions, :dimensions])[:, ::-1]
        return 2 * np.sqrt((dimensions + 2) * variances.clip(0))


def measure_labels(
    labels: np.ndarray,
    channels: Sequence[np.ndarray] = (),
    voxel_size: ArrayLike = (1, 1, 1),
    origin: ArrayLike = (0, 0, 0),
) -> Regions:
    """Centroid, volume, shape and mean intensities of each label other than 0.

    Args:
        labels: Whole numbers, as ZYX or YX.
        channels: Images of the same shape.
        voxel_size: As Z, Y, X, also for a flat image.
        origin: The position of the first voxel's centre, as Z, Y, X.
    """
    return to_regions([block_sums(labels, channels)], voxel_size, origin)


def block_sums(
    labels: np.ndarray, channels: Sequence[np.ndarray] = (), corner: Sequence[int] = (0, 0, 0)
) -> Sums:
    """The sums of a block whose first voxel has the index `corner`, to be added up by `to_regions`."""
    height, width = labels.shape[-2:]
    rows = [np.reshape(image, (-1, width)) for image in (labels, *channels)]
    step = max(CACHED_VOXELS // width, 1)
    slabs = []
    for first in range(0, len(rows[0]), step):
        values, *intensities = (image[first : first + step].ravel() for image in rows)
        label, start, length = _runs(values, width)
        heads = np.flatnonzero(np.concatenate((label[:1], label[1:] != label[:-1])))
        row = start // width
        plane = (row + first) // height
        terms = np.empty((MOMENTS, len(start)))
        terms[0] = length
        centre = [
            start - row * width + (terms[0] + (2 * corner[2] - 1)) / 2,
            row - plane * height + float(first + corner[1]),
            plane + float(corner[0]),
        ]
        np.multiply(centre, terms[0], out=terms[1:4])
        for moment, (a, b) in enumerate(zip(*PAIRS, strict=True), 4):
            np.multiply(terms[1 + a], centre[b], out=terms[moment])
        terms[4] += terms[0] * (terms[0] ** 2 - 1) / 12
        totals = [np.add.reduceat(terms, heads, axis=1)]
        if channels:
            before = np.cumsum(length) - length
            inside = np.repeat(start - before, length)
            inside += np.arange(len(inside))
            gathered = (image.take(inside, mode="clip") for image in intensities)
            totals += [np.add.reduceat(voxels, before[heads], dtype=np.float64) for voxels in gathered]
        slabs.append((label[heads], np.vstack(totals)))
    return _added(slabs)


def _runs(values: np.ndarray, width: int) -> tuple[Ints, Ints, Ints]:
    """The label, start and length of each run within a row of `width` values, by ascending label."""
    begins = np.empty(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=begins[1:-1])
    begins[:-1:width] |= values[::width] != 0
    begins[0] = begins[-1] = True
    packed = np.packbits(begins)  # most are false, and this passes over eight at a time
    busy = np.flatnonzero(packed != 0)
    bits = np.flatnonzero(np.unpackbits(packed[busy]).view(bool))
    starts = (busy[bits >> 3] << 3) + (bits & 7)
    kept = np.flatnonzero(values[starts[:-1]] != 0)
    label = whole_labels(values[starts[kept]])
    order = np.argsort(label.astype(np.min_scalar_type(label.max(initial=0))), kind="stable")  # a radix sort
    kept = kept[order]
    return label[order], starts[kept], starts[kept + 1] - starts[kept]


def to_regions(
    blocks: Iterable[Sums], voxel_size: ArrayLike = (1, 1, 1), origin: ArrayLike = (0, 0, 0)
) -> Regions:
    """The objects of a frame, from the sums of all its blocks."""
    label, totals = _added(list(blocks))
    count, size = totals[0], np.array(voxel_size, float)[::-1]
    means = (totals / count).T
    centre = means[:, 1:4]
    second = np.empty((len(label), 3, 3))
    second[:, PAIRS[0], PAIRS[1]] = second[:, PAIRS[1], PAIRS[0]] = means[:, 4:MOMENTS]
    return Regions(
        label=label,
        voxels=count.astype(np.int64),
        volume=count * size.prod(),
        position=centre * size + np.array(origin, float)[::-1],
        covariance=(second - centre[:, :, None] * centre[:, None, :]) * np.outer(size, size),
        mean=means[:, MOMENTS:],
    )


def whole_labels(values: np.ndarray) -> Ints:
    """Label values as int64, refusing those that cannot be labels."""
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int64)
    if len(wrong := values[(whole != values) | (whole < 0)]):
        raise EmbryoDBError(
            f"The masks hold the value {wrong[0]}, but labels are whole numbers from 1, with 0 as "
            "background. Give a label image, not intensities or probabilities."
        )
    return whole


def _added(parts: Sequence[Sums]) -> Sums:
    if len(parts) == 1:
        return parts[0]
    labels, totals = zip(*parts, strict=True)
    found, added = sums_by_key(np.concatenate(labels), np.hstack(totals).T)
    return found, added.T


Result = TypeVar("Result")


def by_frame(grid: Image, frames: Sequence[int], work: Callable[[int, Box], Result]) -> list[list[Result]]:
    boxes = list(grid.boxes())
    done = in_threads(lambda task: work(*task), product(frames, boxes), "Measuring")
    return [done[start : start + len(boxes)] for start in range(0, len(done), len(boxes))]


def measure_frames(
    image: Image, masks: Image, frames: Sequence[int], channels: Sequence[int]
) -> list[Regions]:
    def sums(frame: int, box: Box) -> Sums:
        labels = masks.read(frame, 0, box)
        pixels = [image.read(frame, channel, box) for channel in channels]
        return block_sums(labels, pixels, [along.start for along in box])

    return [to_regions(blocks, image.spacing, image.offset) for blocks in by_frame(image, frames, sums)]


def widened(box: Box, image: Image, before: Ints, after: Ints) -> tuple[Box, Box]:
    """A box with margins, and where the box lies in that."""
    wide = tuple(
        slice(max(along.start - int(low), 0), min(along.stop + int(high), size))
        for along, low, high, size in zip(box, before, after, image.shape[2:], strict=True)
    )
    return wide, within(box, wide)


def typical_radius(image: Image, found: list[Regions]) -> float:
    volume = float(np.median(np.concatenate([one.volume for one in found])))
    return float(radius_of(volume / image.spacing[0] if image.flat else volume, image.flat))
