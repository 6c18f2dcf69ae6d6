"""Grow nuclei towards their neighbours, to take in signal that lies in the cytoplasm."""

from dataclasses import replace

import numpy as np

from embryodb.core.image import Box, Image
from embryodb.core.lineage import Floats, Ints
from embryodb.measure.blockwise import measure_frames, typical_radius, widened
from embryodb.measure.regions import Regions

STEPS_IN_REACH = 3  # growth is worked out on a grid about this fine
FRAMES_TO_CHOOSE = 3  # how many frames show where a gene's signal lies


def grown_means(
    image: Image, masks: Image, found: list[Regions], channels: list[int], *, choose: bool
) -> tuple[Floats, np.ndarray]:
    """Means over nuclei that are grown by a typical radius, and for each channel whether to use them.

    If none is to be used, they are NaN in all but a few frames.
    """
    reach = typical_radius(image, found)
    steps = _steps(image.spacing, reach)
    margin = np.ceil(reach / image.spacing).astype(int) + steps

    def read(frame: int, channel: int, box: Box) -> np.ndarray:
        before = margin + ([along.start for along in box] - margin) % steps
        wide, inner = widened(box, image, before, margin)
        return grow(masks.read(frame, 0, wide), image.spacing, reach)[inner]

    def means(frames: list[int]) -> dict[int, Floats]:
        measured = measure_frames(image, replace(masks, read=read), frames, channels)
        return {frame: one.mean for frame, one in zip(frames, measured, strict=True)}

    filled = [frame for frame, one in enumerate(found) if len(one)]
    sample = filled[:: -len(filled) // FRAMES_TO_CHOOSE]
    grown = means(sample)
    spread = sum(
        np.nanvar(grown[frame], axis=0) - np.nanvar(found[frame].mean[:, channels], axis=0)
        for frame in sample
    )
    wider = np.greater(spread, 0) | (not choose)
    if wider.any():
        grown |= means([frame for frame in filled if frame not in grown])
    unknown = (np.full((len(one), len(channels)), np.nan) for one in found)
    return np.concatenate([grown.get(frame, blank) for frame, blank in enumerate(unknown)]), wider


def grow(labels: np.ndarray, spacing: Floats, reach: float) -> np.ndarray:
    """Give the background within `reach` of a label to the nearest one."""
    from scipy import ndimage

    steps = _steps(spacing, reach)
    coarse = labels
    for axis, (size, step) in enumerate(zip(labels.shape, steps, strict=True)):
        coarse = coarse.take(np.arange(0, size, step) + step // 2, axis, mode="clip")
    if not coarse.any():
        return labels
    sampling = spacing * steps
    nearest = ndimage.distance_transform_edt(
        coarse == 0, sampling, return_distances=False, return_indices=True
    )
    owner = np.empty_like(coarse)
    rows, columns = np.indices(coarse.shape[1:])
    for plane, (z, y, x) in enumerate(nearest.swapaxes(0, 1)):  # scipy's own distances take much memory
        away = zip((z - plane, y - rows, x - columns), sampling, strict=True)
        squared = sum((voxels * size) ** 2 for voxels, size in away)
        owner[plane] = np.where(squared <= reach**2, coarse[z, y, x], 0)
    for axis in (2, 1, 0):
        owner = owner.repeat(steps[axis], axis)
    return np.where(labels != 0, labels, owner[tuple(map(slice, labels.shape))])


def _steps(spacing: Floats, reach: float) -> Ints:
    """The grid on which `grow` works, in voxels. A block should start on it."""
    return np.rint(reach / STEPS_IN_REACH / spacing).clip(1).astype(int)
