"""Nuclei without a network: a local threshold at part of each one's height, and a watershed."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from embryodb.segmentation.design import Design
from embryodb.segmentation.detectors import Found
from embryodb.segmentation.grids import resized
from embryodb.segmentation.regions import basins, flooded, inner_distance

LEVEL = 0.25  # of the brightest place nearby, at which a nucleus ends
NARROW = 0.5  # of what blurring takes off a peak is added, as blur makes small nuclei too wide
FAINTEST = 0.08  # in the normalised range
BRIGHTEST = 4
NOISE = 4.5  # times the lowest tenth of all heights, which is background even in a crowd
UNEVEN = 0.5  # of the background's own rise nearby, which a nucleus must exceed too
BRIGHTNESS = 0.3  # how much it counts, beside shape, in parting nuclei
PLATEAU = 0.015  # a dip this shallow parts nothing
SMOOTHING = {2: 1.1, 3: 0.8}  # in pixels
# In diameters:
NEARBY = 0.8
SEPARATION = 0.22  # the least distance between two centres
BACKGROUND = 3  # anything wider

WITHIN_PLANES = np.pad(ndimage.generate_binary_structure(2, 1)[None], [(1, 1), (0, 0), (0, 0)])


@dataclass(frozen=True)
class Classical:
    dimensions: int

    @property
    def design(self) -> Design:
        return Design(self.dimensions, smallest=25 if self.dimensions == 2 else 35, confidence=0.25)

    def __call__(self, pixels: np.ndarray, seeds: np.ndarray | None) -> Found:
        diameter = self.design.diameter
        smooth = ndimage.gaussian_filter(
            _despeckled(np.minimum(pixels[0], BRIGHTEST)), SMOOTHING[self.dimensions]
        )
        background, uneven = _background(smooth, diameter)
        above = smooth - background
        peak, broad = (
            ndimage.maximum_filter(
                ndimage.gaussian_filter(above, blur * diameter), round(NEARBY * diameter) | 1
            )
            for blur in (0.1, 0.2)
        )
        floor = uneven + max(FAINTEST, NOISE * float(np.quantile(above.ravel()[::7], 0.1)))
        depth = above - np.maximum(LEVEL * peak + NARROW * (peak - broad), floor)
        gaps, count = ndimage.label(depth <= 0, WITHIN_PLANES)
        dark = np.zeros(count + 1, bool)  # a gap with no dark pixel is a nucleolus
        dark[gaps[above < -depth]] = True
        inside = ~dark[gaps]
        height = inner_distance(inside) / diameter + BRIGHTNESS * above / np.maximum(peak, floor)
        height = ndimage.gaussian_filter(height, 0.1 * diameter)
        reach = round(SEPARATION * diameter)
        deep = reach if len(inside) > diameter else len(inside)  # a thin volume holds one layer
        labels = basins(height, inside, (deep, reach, reach), PLATEAU)
        if seeds is not None:
            markers = np.zeros(inside.shape, np.int32)
            markers.ravel()[seeds] = 1 + np.arange(len(seeds))
            labels = flooded(height, markers, inside & np.isin(labels, labels.ravel()[seeds]))
        score = (1 - floor / np.maximum(above, floor))[labels > 0]
        return Found(labels, np.where(inside, np.abs(depth), depth), score)


def _despeckled(pixels: np.ndarray) -> np.ndarray:
    """The median of three along Y and then X, which removes hot pixels and single photons."""
    for _ in range(2):
        wide = np.pad(pixels, [(0, 0), (1, 1), (0, 0)], "reflect")
        before, after = wide[:, :-2], wide[:, 2:]
        pixels = np.clip(pixels, np.minimum(before, after), np.maximum(before, after)).mT
    return pixels


def _background(smooth: np.ndarray, diameter: float) -> tuple[np.ndarray, np.ndarray]:
    """What is left when everything narrower than a few nuclei is cut away, and an allowance for its slope."""
    coarse, step = smooth, round(diameter / 2)
    for axis, size in enumerate(smooth.shape):
        coarse = np.minimum.reduceat(coarse, np.arange(0, size, step), axis)
    coarse = ndimage.grey_opening(coarse, 2 * BACKGROUND + 1, mode="nearest")
    rise = ndimage.morphological_gradient(coarse, 2 * BACKGROUND + 1, mode="nearest")
    return resized(coarse, smooth.shape), resized(UNEVEN * rise, smooth.shape)
