"""Work out a frame's intensity range and object size, from a bounded sample of it."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from embryodb.core.image import Box
from embryodb.segmentation.design import MOST_ZOOM
from embryodb.segmentation.intensity import intensity_range, normalised
from embryodb.segmentation.segmenter import Labelled, Scale, Segmenter
from embryodb.segmentation.sizes import diameters, guess_diameters

SAMPLE = 2**23  # voxels that are read
WHOLE = {2: 2**20, 3: 2**21}  # voxels of the working grid, up to which a size is tried on the whole frame
PROBE = {2: 2**18, 3: 2**20}  # and on which it is tried in a larger one
LEAST_DIAMETER = np.array([2.5, 5.0, 5.0])
TOLERATED = 1.6  # how far off its usual size an object may be shown
NEAR = 1.2  # a zoom within this factor of 1 is not worth resampling for
SETTLED = 1.35  # a trial stands if the sizes that it finds ask for a zoom within this factor of its own
TRIALS = 3
SPECK = 3.5  # pixels across, below which an object says nothing of the size of nuclei


def zoom_for(sizes: np.ndarray, usual: float) -> np.ndarray:
    """Half of the way, in logarithms, as resampling loses detail too; and further if that is not enough."""
    return usual / sizes * np.sqrt(sizes / usual).clip(1 / TOLERATED, TOLERATED)


def snapped(zoom: np.ndarray) -> np.ndarray:
    return np.where(np.abs(np.log(zoom)) < np.log(NEAR), 1.0, zoom)


def extent_within(shape: np.ndarray, budget: float) -> np.ndarray:
    """The box of about this many voxels that is as near to a cube as the shape allows."""
    extent = np.array(shape, float)
    for done, axis in enumerate(np.argsort(shape)):
        extent[axis] = min(shape[axis], budget ** (1 / (3 - done)))
        budget /= extent[axis]
    return extent


def survey(
    segmenter: Segmenter,
    read: Callable[[Box], np.ndarray],
    shape: tuple[int, ...],
    overview: Callable[[], np.ndarray],
) -> tuple[Scale, Labelled | None]:
    """A frame's scale, and its labels if trying that scale has already given them.

    Args:
        read: Gives the C, Z, Y, X of a box.
        overview: Gives a small copy of the first channel.
    """
    sample = read(_busiest(overview, shape, extent_within(np.array(shape), SAMPLE)))
    ranges, design = list(map(intensity_range, sample)), segmenter.detector.design
    size, planes = np.array(segmenter.voxel_size or (1, 1, 1)), shape[0] == 1 or segmenter.slices == "ilp"

    def scale_of(zoom: np.ndarray) -> Scale:
        zoom = np.minimum(zoom, MOST_ZOOM)
        return Scale(ranges, (1.0 if planes else float(zoom[0]), *zoom[1:].tolist()))

    if design.zoom and not segmenter.diameter:
        zoom = np.array(design.zoom)
        if segmenter.voxel_size and design.voxel_size:
            zoom *= size / design.voxel_size
        elif segmenter.voxel_size and design.dimensions == 2:
            zoom[0] = zoom[1] * size[0] / size[1]
        return scale_of(zoom), None

    def scale_for(sizes: np.ndarray) -> Scale:
        sizes = np.maximum(sizes, LEAST_DIAMETER)
        zoom = design.diameter / sizes if design.zoom else zoom_for(sizes, design.diameter)
        return scale_of(snapped(zoom))

    if segmenter.diameter and (segmenter.voxel_size or shape[0] == 1):
        return scale_for(segmenter.diameter / size), None
    deep, across, _ = guess_diameters(normalised(sample[:1], ranges[:1])[0])
    across = segmenter.diameter or (design.diameter if np.isnan(across) else across)
    deep = min(across * size[1] / size[0], shape[0]) if np.isnan(deep) else deep
    square = np.array([1, *(np.sqrt(size[1] * size[2]) / size[1:])])
    scale = scale_for(np.array([deep, across, across]) * square)
    if segmenter.diameter:
        return scale, None
    for _ in range(TRIALS):
        extent, d = np.multiply(sample.shape[1:], scale.zoom), 2 if shape[0] == 1 else 3
        extent = extent if extent.prod() <= WHOLE[d] else extent_within(extent, PROBE[d])
        probe = sample[(slice(None), *_busiest(lambda: sample[0], sample.shape[1:], extent / scale.zoom))]
        found = segmenter.label(probe, scale)
        sizes = diameters(found.labels)
        sizes = sizes[sizes[:, 1] > SPECK]
        better = scale_for(_typical(sizes) * square) if len(sizes) else scale
        if np.abs(np.log(np.divide(better.zoom, scale.zoom))).max() < np.log(SETTLED):
            return scale, found if probe.shape[1:] == shape else None
        scale = better
    return scale, None


def _typical(sizes: np.ndarray) -> np.ndarray:
    """A median in which small objects count less, as one nucleus can break into many."""
    return np.quantile(sizes, 0.5, axis=0, weights=sizes[:, 1], method="inverted_cdf")


def _busiest(overview: Callable[[], np.ndarray], shape: tuple[int, ...], extent: np.ndarray) -> Box:
    """The box of this extent in which intensity varies most."""
    extent, corner = np.rint(extent).clip(1, shape).astype(int), np.zeros(3, int)
    if (extent < shape).any():
        small = overview()
        small = small[tuple(slice(None, None, size // 64 + 1) for size in small.shape)]
        small, step = normalised(small[None])[0].clip(0, 1), np.divide(shape, small.shape)
        window = np.ceil(extent / step).astype(int)
        spread = ndimage.uniform_filter(small**2, window) - ndimage.uniform_filter(small, window) ** 2
        centre = np.unravel_index(spread.argmax(), small.shape) * step
        corner = np.clip(centre - extent / 2, 0, shape - extent).astype(int)
    return tuple(map(slice, corner.tolist(), (corner + extent).tolist()))
