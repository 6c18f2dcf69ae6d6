"""From napari's layers to arrays that can be segmented or learned from, and back to a picture."""

from typing import Any

import numpy as np
from skimage.segmentation import find_boundaries

from embryodb.core.errors import EmbryoDBError
from embryodb.napari.layers import PALETTE
from embryodb.segmentation.arrays import as_volume
from embryodb.segmentation.learning.annotations import Annotated, one_layer

PREVIEW_SIDE = 256
MOST_FRAMES = 16
MOST_VOXELS = 2**28  # of all frames together


def frame_of(layer: Any, point: Any) -> int:
    """The index along a movie's first axis at a point of the world."""
    return round(float(layer.world_to_data(point)[0])) if layer.ndim == 4 else 0


def volume_of(layer: Any, frame: int) -> np.ndarray:
    """One frame at full size. Three axes are Z, Y and X, and a fourth before them is time."""
    data = layer.data[0] if layer.multiscale else layer.data
    if layer.ndim > 4 or getattr(layer, "rgb", False):
        raise EmbryoDBError(f"{layer.name} has several channels. Split it, and choose one.")
    if layer.ndim == 4 and not 0 <= frame < len(data):
        raise EmbryoDBError(f"{layer.name} has no frame at this time. Move the slider of time.")
    if np.prod(data.shape[-3:]) > MOST_VOXELS:
        raise EmbryoDBError(f"A frame of {layer.name} has over {MOST_VOXELS:,} voxels. Crop it.")
    return np.asarray(data[frame] if layer.ndim == 4 else data)


def voxel_size_of(layer: Any) -> tuple[float, ...] | None:
    """As Z, Y, X in micrometres, if the layer has lengths for units."""
    steps = [float(abs(step)) * unit for step, unit in zip(layer.scale[-3:], layer.units[-3:], strict=True)]
    if not all(step.check("[length]") for step in steps):
        return None
    return (1.0, *(step.m_as("um") for step in steps))[-3:]


def labelled_frames(image: Any, masks: Any) -> list[Annotated]:
    """Frames that have labels, with the image's frames at the same times. Of many, a sample."""
    grids = [
        np.r_[layer.level_shapes[0][-3:], layer.scale[-3:], layer.translate[-3:]] for layer in (image, masks)
    ]
    if image.ndim != masks.ndim or not np.allclose(*grids):
        raise EmbryoDBError(
            f"{masks.name} does not lie on the pixels of {image.name}. Choose a pair that does."
        )
    examples, size = [], voxel_size_of(image)
    for frame in np.random.default_rng(0).permutation(masks.level_shapes[0][0] if masks.ndim == 4 else 1):
        if (found := volume_of(masks, frame)).any():
            point = masks.data_to_world([frame] + [0] * (masks.ndim - 1))
            pixels = as_volume(volume_of(image, frame_of(image, point)), None)
            examples.append(Annotated(pixels, one_layer(found.reshape(pixels.shape)), size))
            if len(examples) == min(MOST_FRAMES, MOST_VOXELS // found.size):
                break
    if not examples:
        raise EmbryoDBError(f"{masks.name} is empty. Paint some objects, or draft them.")
    return examples


def side_by_side(pixels: np.ndarray, truth: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Part of the plane of CZYX with most true labels, once with those and once with the found, as RGB bytes."""
    plane = int((truth > 0).sum(axis=(1, 2)).argmax())
    objects = np.argwhere(truth[plane] > 0)
    corner = (objects[len(objects) // 2] - PREVIEW_SIDE // 2).clip(0) if len(objects) else (0, 0)
    window: Any = (plane, *(slice(start, start + PREVIEW_SIDE) for start in corner))
    low, high = np.percentile(pixels[0][window], [1, 99.8])
    grey = ((pixels[0][window] - low) / ((high - low) or 1)).clip(0, 1)[..., None].repeat(3, axis=2)
    tiles = []
    for labels in (truth[window], found[window]):
        strength = (
            np.where(find_boundaries(labels, mode="inner"), 0.9, 0.3)[..., None] * (labels > 0)[..., None]
        )
        tiles.append(grey * (1 - strength) + PALETTE[labels % len(PALETTE)] * strength)
    picture = np.hstack([tiles[0], np.ones((len(grey), 1 + grey.shape[1] // 100, 3)), tiles[1]])
    return np.ascontiguousarray(picture * 255, np.uint8)
