"""Nuclei without a network: a local threshold at part of each one's height, and a watershed."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from embryodb.segmentation.design import Design
from embryodb.segmentation.detectors import Detection
from embryodb.segmentation.parameters import (
    BACKGROUND_SLOPE,
    BACKGROUND_WIDTH,
    BLUR_CORRECTION,
    BRIGHTEST,
    CLASSICAL_CONFIDENCE,
    CLASSICAL_SMALLEST,
    EDGE_LEVEL,
    FAINTEST,
    NOISE_MULTIPLE,
    NOISE_QUANTILE,
    PEAK_BLURS,
    PEAK_WINDOW,
    SEPARATION,
    SMOOTHING,
)
from embryodb.segmentation.segmenter import resized
from embryodb.segmentation.watershed import basins, flooded, inner_distance

WITHIN_PLANES = np.pad(ndimage.generate_binary_structure(2, 1)[None], [(1, 1), (0, 0), (0, 0)])


@dataclass(frozen=True)
class Classical:
    dimensions: int

    @property
    def design(self) -> Design:
        return Design(
            self.dimensions, smallest=CLASSICAL_SMALLEST[self.dimensions], confidence=CLASSICAL_CONFIDENCE
        )

    def __call__(self, pixels: np.ndarray, seeds: np.ndarray | None) -> Detection:
        diameter = self.design.diameter
        smooth = ndimage.gaussian_filter(
            _despeckled(np.minimum(pixels[0], BRIGHTEST)), SMOOTHING[self.dimensions]
        )
        background, uneven = _background(smooth, diameter)
        above = smooth - background
        peak, broad = (
            ndimage.maximum_filter(
                ndimage.gaussian_filter(above, blur * diameter), round(PEAK_WINDOW * diameter) | 1
            )
            for blur in PEAK_BLURS
        )
        floor = uneven + max(
            FAINTEST, NOISE_MULTIPLE * float(np.quantile(above.ravel()[::7], NOISE_QUANTILE))
        )
        depth = above - np.maximum(EDGE_LEVEL * peak + BLUR_CORRECTION * (peak - broad), floor)
        gaps, count = ndimage.label(depth <= 0, WITHIN_PLANES)
        dark = np.zeros(count + 1, bool)  # a gap with no dark pixel is a nucleolus
        dark[gaps[above < -depth]] = True
        inside = ~dark[gaps]
        height = ndimage.gaussian_filter(inner_distance(inside), PEAK_BLURS[0] * diameter)
        reach = round(SEPARATION * diameter)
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
    coarse = ndimage.grey_opening(coarse, 2 * BACKGROUND_WIDTH + 1, mode="nearest")
    rise = ndimage.morphological_gradient(coarse, 2 * BACKGROUND_WIDTH + 1, mode="nearest")
    return resized(coarse, smooth.shape), resized(BACKGROUND_SLOPE * rise, smooth.shape)
