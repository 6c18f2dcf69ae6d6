"""What the page slices: one level of a specimen's image in 8 bits, and tiles of its planes at full resolution."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from embryodb.core.arrays import Ints
from embryodb.core.image import Image
from embryodb.viewer.meshes import level_within

VOXELS = 2**23  # of one channel of one frame
COARSEST = 8  # the largest step between greys, of 255
TILE = 256  # voxels along a side; as in page/tiles.js
CONTRAST = (1, 99.9)  # the percentiles that are black and white


def sliced_level(levels: Sequence[Image]) -> Image:
    return level_within(levels, VOXELS)


def grid_of(image: Image) -> dict[str, object]:
    """With each axis as x, y, z."""
    return {
        "shape": list(image.shape[:1:-1]),
        "spacing": image.spacing[::-1].tolist(),
        "offset": image.offset[::-1].tolist(),
        "channels": image.channels,
    }


def greys(volume: np.ndarray) -> np.ndarray:
    """Stretched to bytes between two far percentiles, in steps no finer than the noise, which does not compress."""
    volume = _finite(volume)
    flat, stride = volume.ravel(), volume.size // 100_000 | 1
    low, high = np.percentile(flat[::stride], CONTRAST)
    gain = 255 / (high - low or 1)
    noise = gain * np.median(np.abs(flat[::stride] - np.roll(flat, 1)[::stride]))
    step = np.clip(np.floor(noise), 1, COARSEST)
    return (np.rint((volume - low) * (gain / step)) * step).clip(0, 255).astype(np.uint8)


class Tiles:
    def __init__(self, levels: Sequence[Image], masks: Image | None) -> None:
        self.image, self._coarse = levels[0], level_within(levels, VOXELS // 8)
        self.masks = masks if masks and masks.shape[2:] == self.image.shape[2:] else None
        self._range = lru_cache(64)(self._contrast)

    def _contrast(self, frame: int, channel: int) -> list[float]:
        """From the middle of the frame, if it has no level that is small enough."""
        box = tuple(
            slice(max(size // 2 - TILE, 0), min(size // 2 + TILE, size)) for size in self._coarse.shape[2:]
        )
        return np.percentile(_finite(self._coarse.read(frame, channel, box)), CONTRAST).tolist()

    def read(
        self, frame: int, labels: Ints | None, channel: int, axis: int, plane: int, across: int, down: int
    ) -> dict[str, object] | None:
        """The voxels' values, and for each the place in the frame of the nucleus that owns it, from 1.

        Args:
            labels: Of the frame's nuclei.
            axis: 0, 1 or 2 for a plane of one x, y or z. The other two, in this order, run across and down.
        """
        starts, shape = [across * TILE, down * TILE], self.image.shape[:1:-1]
        starts.insert(axis, plane)
        if axis > 2 or channel >= self.image.shape[1] or any(np.greater_equal(starts, shape)):
            return None
        stops = np.minimum(np.add(starts, np.where(np.arange(3) == axis, 1, TILE)), shape)
        box = tuple(map(slice, starts, stops.tolist()))[::-1]
        pixels = _finite(self.image.read(frame, channel, box)).squeeze(2 - axis)
        tile = {"width": pixels.shape[1], "pixels": pixels, "range": self._range(frame, channel)}
        if self.masks and labels is not None and len(labels):
            mask, order = self.masks.read(frame, 0, box).ravel(), np.argsort(labels)
            at = order[np.searchsorted(labels, mask, sorter=order).clip(max=len(labels) - 1)]
            tile["owner"] = (at + 1) * ((labels[at] == mask) & (mask > 0))
        return tile


def _finite(voxels: np.ndarray) -> np.ndarray:
    return np.nan_to_num(voxels.astype(np.float32), posinf=0, neginf=0)
