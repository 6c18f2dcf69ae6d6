"""What the page slices: one level of a specimen's image, in 8 bits."""

from collections.abc import Sequence

import numpy as np

from embryodb.core.image import Image
from embryodb.viewer.meshes import level_within

VOXELS = 2**23  # of one channel of one frame
COARSEST = 8  # the largest step between greys, of 255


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
    volume = np.nan_to_num(volume.astype(np.float32), posinf=0, neginf=0)
    flat, stride = volume.ravel(), volume.size // 100_000 | 1
    low, high = np.percentile(flat[::stride], [1, 99.9])
    gain = 255 / (high - low or 1)
    noise = gain * np.median(np.abs(flat[::stride] - np.roll(flat, 1)[::stride]))
    step = np.clip(np.floor(noise), 1, COARSEST)
    return (np.rint((volume - low) * (gain / step)) * step).clip(0, 255).astype(np.uint8)
