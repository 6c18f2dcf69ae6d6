"""Nuclei without a network: a local threshold at part of each one's height, and a watershed."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from embryodb.segmentation import parameters as p
from embryodb.segmentation.detectors import Detection
from embryodb.segmentation.model import Design
from embryodb.segmentation.segmenter import resized
from embryodb.segmentation.watershed import basins, flooded, inner_distance

WITHIN_PLANES = np.pad(ndimage.generate_binary_structure(2, 1)[None], [(1, 1), (0, 0), (0, 0)])


@dataclass(frozen=True)
class Classical:
    """Nuclei without a network: a local threshold at part of each one's height, and a watershed."""

    dimensions: int

    @property
    def design(self) -> Design:
        return Design(
            self.dimensions, smallest=p.CLASSICAL_SMALLEST[self.dimensions], confidence=p.CLASSICAL_CONFIDENCE
        )

    def __call__(self, pixels: np.ndarray, seeds: np.ndarray | None) -> Detection:
        diameter = self.design.diameter
        smooth = ndimage.gaussian_filter(
            _despeckled(np.minimum(pixels[0], p.BRIGHTEST)), p.SMOOTHING[self.dimensions]
        )
        background, uneven = _background(smooth, diameter)
        above = smooth - background
        peak, broad = (
            ndimage.maximum_filter(
                ndimage.gaussian_filter(above, blur * diameter), round(p.PEAK_WINDOW * diameter) | 1
            )
            for blur in p.PEAK_BLURS
        )
        floor = uneven + max(
            p.FAINTEST, p.NOISE_MULTIPLE * float(np.quantile(above.ravel()[::7], p.NOISE_QUANTILE))
        )
        depth = above - np.maximum(p.EDGE_LEVEL * peak + p.BLUR_CORRECTION * (peak - broad), floor)
        gaps, count = ndimage.label(depth <= 0, WITHIN_PLANES)
        dark = np.zeros(count + 1, bool)  # a gap with no dark pixel is a nucleolus
        dark[gaps[above < -depth]] = True
        inside = ~dark[gaps]
        height = ndimage.gaussian_filter(inner_distance(inside), p.PEAK_BLURS[0] * diameter)
        reach = round(p.SEPARATION * diameter)
        deep = reach if len(inside) > diameter else len(inside)  # a thin volume holds one layer
        labels = basins(height, inside, (deep, reach, reach))
        if seeds is not None:
            markers = np.zeros(inside.shape, np.int32)
            markers.ravel()[seeds] = 1 + np.arange(len(seeds))
            labels = flooded(height, markers, inside & np.isin(labels, labels.ravel()[seeds]))
        score = (1 - floor / np.maximum(above, floor))[labels > 0]
        return Detection.of(labels, np.where(inside, np.abs(depth), depth), score)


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
    coarse = ndimage.grey_opening(coarse, 2 * p.BACKGROUND_WIDTH + 1, mode="nearest")
    rise = ndimage.morphological_gradient(coarse, 2 * p.BACKGROUND_WIDTH + 1, mode="nearest")
    return resized(coarse, smooth.shape), resized(p.BACKGROUND_SLOPE * rise, smooth.shape)
