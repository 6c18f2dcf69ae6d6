"""Estimate how large a frame's objects are, and so its zoom, from a bounded sample of it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from embryodb.core.image import Box, intensity_range, normalised
from embryodb.measure.regions import measure_labels
from embryodb.segmentation import parameters as p
from embryodb.segmentation.model import MOST_ZOOM
from embryodb.segmentation.segmenter import Labelled, Scale, Segmenter

MOST_PIXELS = 2**16  # that a guess looks at
LAGS = np.unique(np.round(2 ** np.arange(0, 8.1, 1 / 3))).astype(int)


def diameters(labels: np.ndarray) -> np.ndarray:
    """Each object's diameter along Z, Y and X, in voxels, with Y and X alike. Z is 1 in a flat image."""
    found = measure_labels(np.maximum(labels, 0))
    if len(labels) == 1:
        across = 2 * np.sqrt(found.voxels / np.pi)
        return np.column_stack([np.ones_like(across), across, across])
    deep = np.sqrt(20 * found.covariance[:, 2, 2]).clip(1)
    across = np.sqrt(6 * found.voxels / np.pi / deep)
    return np.column_stack([deep, across, across])


def estimate_diameters(pixels: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    """A first guess at objects' diameters along Z, Y and X, from one channel and its range.

    The squared difference between two pixels grows with their distance until that is about a diameter.
    NaN stands where it levels off at once, as noise does, or only far across the image, as uneven light does.
    """
    deep, down, along = (_variogram_range(pixels, limits, axis) for axis in range(3))
    across = np.fmin(down, along)
    if not 3 < across < p.WIDEST_OBJECT * max(pixels.shape[1:]):
        return np.full(3, np.nan)
    return np.array([deep, across, across])


def _variogram_range(pixels: np.ndarray, limits: tuple[float, float], axis: int) -> float:
    """The first distance along an axis from which differences grow more slowly than its square root."""
    lines = np.moveaxis(pixels, axis, 0)
    step = int(np.ceil((lines.size / MOST_PIXELS) ** (1 / max(sum(size > 1 for size in lines.shape[1:]), 1))))
    lags = LAGS[: np.searchsorted(LAGS, len(lines))]
    if len(lags) < 4:
        return np.nan
    lines = np.arcsinh(4 * normalised(lines[None, :, ::step, ::step], [limits]).reshape(len(lines), -1))
    growth = np.array([np.square(lines[lag:] - lines[:-lag]).mean() for lag in lags])
    noise = np.clip(2 * growth[0] - growth[1], 0, growth[0])
    curve = (growth - noise) / np.sqrt(lags)
    fallen = np.flatnonzero((curve < p.VARIOGRAM_DROP * np.maximum.accumulate(curve)) & (lags > 3))
    return p.DIAMETER_PER_RANGE * float(lags[curve[: fallen[0]].argmax()]) if len(fallen) else np.nan


SAMPLE = 2**23  # voxels that are read
WHOLE = {2: 2**20, 3: 2**21}  # voxels of the working grid, up to which a size is tried on the whole frame
PROBE = {2: 2**18, 3: 2**20}  # and on which it is tried in a larger one


def zoom_for(sizes: np.ndarray, usual: float) -> np.ndarray:
    """Half of the way, in logarithms, as resampling loses detail too; and further if that is not enough."""
    return usual / sizes * np.sqrt(sizes / usual).clip(1 / p.SIZE_TOLERANCE, p.SIZE_TOLERANCE)


def snapped(zoom: np.ndarray) -> np.ndarray:
    return np.where(np.abs(np.log(zoom)) < np.log(p.ZOOM_TOLERANCE), 1.0, zoom)


def extent_within(shape: np.ndarray, budget: float) -> np.ndarray:
    """The box of about this many voxels that is as near to a cube as the shape allows."""
    extent = np.array(shape, float)
    for done, axis in enumerate(np.argsort(shape)):
        extent[axis] = min(shape[axis], budget ** (1 / (3 - done)))
        budget /= extent[axis]
    return extent


class Size(NamedTuple):
    """The size of the objects of a frame, for those near it."""

    guess: np.ndarray  # of their diameters, from the variogram
    zoom: tuple[float, ...]  # that the trials led to


def estimate_scale(
    segmenter: Segmenter,
    read: Callable[[Box], np.ndarray],
    shape: tuple[int, ...],
    overview: Callable[[], np.ndarray],
    nearby: Size | None = None,
) -> tuple[Scale, Labelled | None, Size | None]:
    """A frame's scale, its labels if trying that scale has already given them, and the size if a trial bore it out.

    Args:
        read: Gives the C, Z, Y, X of a box.
        overview: Gives a small copy of the first channel.
        nearby: Of another frame. If the two guesses agree its zoom is tried first, or in a large frame is trusted.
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
        return scale_of(zoom), None, None

    def scale_for(sizes: np.ndarray) -> Scale:
        sizes = np.maximum(sizes, p.LEAST_DIAMETER)
        zoom = design.diameter / sizes if design.zoom else zoom_for(sizes, design.diameter)
        return scale_of(snapped(zoom))

    if segmenter.diameter and (segmenter.voxel_size or shape[0] == 1):
        return scale_for(segmenter.diameter / size), None, None
    deep, across, _ = guess = estimate_diameters(sample[0], ranges[0])
    across = segmenter.diameter or (design.diameter if np.isnan(across) else across)
    deep = min(across * size[1] / size[0], shape[0]) if np.isnan(deep) else deep
    square = np.array([1, *(np.sqrt(size[1] * size[2]) / size[1:])])
    scale = scale_for(np.array([deep, across, across]) * square)
    if segmenter.diameter:
        return scale, None, None
    d = 2 if shape[0] == 1 else 3
    if nearby and _agree(guess[3 - d :], nearby.guess[3 - d :]):
        scale = scale_of(np.array(nearby.zoom))
        if np.multiply(shape, scale.zoom).prod() > WHOLE[d]:
            return scale, None, None
    for _ in range(p.ZOOM_TRIALS):
        extent = np.multiply(sample.shape[1:], scale.zoom)
        extent = extent if extent.prod() <= WHOLE[d] else extent_within(extent, PROBE[d])
        probe = sample[(slice(None), *_busiest(lambda: sample[0], sample.shape[1:], extent / scale.zoom))]
        found = segmenter.label(probe, scale)
        sizes = diameters(found.labels)
        sizes = sizes[sizes[:, 1] > p.SPECK_DIAMETER]
        better = scale_for(_typical(sizes) * square) if len(sizes) else scale
        if _agree(better.zoom, scale.zoom):
            whole = found if probe.shape[1:] == shape else None
            return scale, whole, Size(guess, scale.zoom) if len(sizes) else None
        scale = better
    return scale, None, None


def _agree(first: ArrayLike, second: ArrayLike) -> bool:
    return bool(np.abs(np.log(np.divide(first, second))).max() < np.log(p.ZOOM_CONVERGED))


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
        window, mean = np.ceil(extent / step).astype(int), ndimage.uniform_filter
        spread = mean(small**2, window) - mean(small, window) ** 2
        centre = np.unravel_index(spread.argmax(), small.shape) * step
        corner = np.clip(centre - extent / 2, 0, shape - extent).astype(int)
    return tuple(map(slice, corner.tolist(), (corner + extent).tolist()))
