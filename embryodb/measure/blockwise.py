"""Measurements of whole frames, made a block at a time."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import TypeVar

import numpy as np

from embryodb.core.geometry import radius_of
from embryodb.core.image import Box, Image, in_threads
from embryodb.core.lineage import Ints
from embryodb.measure.regions import Regions, Sums, block_sums, to_regions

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
    return wide, tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, wide, strict=True))


def typical_radius(image: Image, found: list[Regions]) -> float:
    volume = float(np.median(np.concatenate([one.volume for one in found])))
    return float(radius_of(volume / image.spacing[0] if image.flat else volume, image.flat))
