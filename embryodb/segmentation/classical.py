"""Nuclei without a network: a local threshold at part of each one's height, and a watershed."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from embryodb.segmentation.design import Design
from embryodb.segmentation.detectors import Found
from embryodb.segmentation.grids import resized
from embryodb.segmentation.regions import basins, flooded, inner_distance

# Lengths are in diameters, and heights in the normalised range.
P = dict(smooth=0.05, level=0.35, faint=0.08, span=0.8, blur=0.08, reach=0.22, bright=0.3, noise=4, wide=3, wall=0.8)


@dataclass(frozen=True)
class Classical:
    design: Design

    def __call__(self, pixels: np.ndarray, seeds: np.ndarray | None) -> Found:
        diameter = self.design.diameter
        smooth = ndimage.gaussian_filter(pixels[0], P["smooth"] * diameter)
        above = smooth - _background(smooth, diameter)
        peak = ndimage.maximum_filter(ndimage.gaussian_filter(above, 0.1 * diameter), round(P["span"] * diameter) | 1)
        floor = max(P["faint"], P["noise"] * 1.48 * np.median(np.abs(above[above < 0.3 * peak.max()][::7])))
        depth = above - np.maximum(P["level"] * peak, floor)
        inside = np.array([ndimage.binary_fill_holes(plane) for plane in depth > 0])
        height = inner_distance(inside) / diameter + P["bright"] * above / np.maximum(peak, floor)
        height = ndimage.gaussian_filter(height, P["blur"] * diameter)
        if seeds is None:
            labels = basins(height, inside, round(P["reach"] * diameter))
        else:
            markers = np.zeros(inside.shape, np.int32)
            markers.ravel()[seeds] = 1 + np.arange(len(seeds))
            labels = flooded(height, markers, inside)
        return Found(labels, np.where(inside, np.abs(depth), depth), 1 - floor / np.maximum(above[labels > 0], floor))


def _background(smooth: np.ndarray, diameter: float) -> np.ndarray:
    """What is left when everything narrower than a few nuclei is cut away."""
    coarse = resized(smooth, tuple(int(np.ceil(4 * size / diameter)) for size in smooth.shape))
    width = 4 * P["wide"] + 1
    return resized(ndimage.grey_opening(coarse, width, mode="nearest"), smooth.shape)
