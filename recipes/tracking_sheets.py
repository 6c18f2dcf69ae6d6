"""Simulated flat tissues for the tracker to learn from, each with dynamics of its own."""

import numpy as np
from scipy.spatial import KDTree

from benchmarks.tracking_cases import Case
from embryodb.simulate import smooth_field


def sheet(rng: np.random.Generator, cells: int = 250, frames: int = 12) -> Case:
    """Packed cells that grow and divide, or shrink and leave, seen through a window. They tile a power diagram."""
    side, turnover, jostle = np.sqrt(cells), rng.uniform(0.03, 0.09), rng.uniform(0.02, 0.1)
    pixels = np.mgrid[0:side:0.17, 0:side:0.17].reshape(2, -1).T
    seen = (np.abs(pixels - side / 2) < side / 2 - 0.7).all(axis=1)
    site, area, power = rng.uniform(0, side, (cells, 2)), rng.lognormal(0, 0.2, cells), np.zeros(cells)
    growing, parent, found, count = rng.random(cells) < 0.5, np.full(cells, -1), [], 0
    for frame in range(-4, frames):
        area *= np.exp(rng.normal(np.where(growing, 1.7, -0.6) * turnover, 0.07))
        area *= cells / area.sum()
        divides = growing & (rng.random(len(area)) < turnover * 2 * (area / 1.3) ** 6 * cells / len(area))
        leaves = ~growing & (
            rng.random(len(area)) < turnover * 2 * (0.8 / area) ** 3 * (len(area) / cells) ** 3
        )
        source = np.repeat(np.arange(len(area)), 1 + divides - leaves)
        site, area, power, growing, parent = (one[source] for one in (site, area, power, growing, parent))
        first = np.flatnonzero(source[1:] == source[:-1])
        turn, share = rng.uniform(0, 2 * np.pi, len(first)), rng.normal(0.5, 0.05, len(first))
        axis = 0.35 * np.sqrt(area[first, None]) * np.column_stack([np.cos(turn), np.sin(turn)])
        for daughter, own, sign in ((first, share, 1), (first + 1, 1 - share, -1)):
            site[daughter] += sign * axis
            area[daughter] *= own
            power[daughter] = 0
            growing[daughter] = rng.random(len(first)) < 0.5
        site += jostle * (rng.standard_t(5, site.shape) + smooth_field(site, 4, rng)[:, :2])
        for _ in range(3):
            owner = KDTree(np.column_stack([site, np.sqrt(power.max() - power)])).query(
                np.pad(pixels, ((0, 0), (0, 1)))
            )[1]
            size, centre = _regions(owner, pixels, len(site))
            power = 0.9 * power + 0.3 * (area - size * cells / len(pixels))
            site = np.where(size[:, None] > 0, 0.4 * site + 0.6 * centre, site)
        size, centre = _regions(owner[seen], pixels[seen], len(site))
        shown = (size > 3) & (frame >= 0)
        found.append((np.full(shown.sum(), frame), centre[shown], parent[shown], size[shown]))
        parent, count = np.where(shown, count + np.cumsum(shown) - 1, -1), count + shown.sum()
    frame, position, parent, size = map(np.concatenate, zip(*found, strict=True))
    size = size * rng.lognormal(0, rng.uniform(0.02, 0.12), count)
    return Case(frame, np.pad(position, ((0, 0), (0, 1))), parent, size, np.arange(count))


def _regions(owner: np.ndarray, pixels: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    size = np.bincount(owner, minlength=count)
    return size, np.column_stack([np.bincount(owner, one, count) for one in pixels.T]) / size.clip(1)[:, None]
