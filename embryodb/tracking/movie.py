"""Nuclei over time, and who is near whom. Vectors are stored as (3, n), which makes them quick to gather."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from embryodb.core import arrays
from embryodb.core.lineage import Floats, Ints

NEIGHBOURS = 8


def length(vectors: Floats) -> Floats:
    return np.sqrt(dot(vectors, vectors))


def dot(a: Floats, b: Floats) -> Floats:
    return np.einsum("k...,k...->...", a, b)


def sums(group: Ints, values: Floats, groups: int) -> Floats:
    """The sums of the last axis, by group."""
    return np.ascontiguousarray(arrays.sums(group, values.T, groups).T)


class Finder:
    """Finds the nearest points within a step, for all steps at once."""

    def __init__(self, position: Floats, step: Ints) -> None:
        self._apart = 16 * float(np.abs(position).max()) + 1
        self._tree = KDTree(self._lifted(position, step), balanced_tree=False)

    def _lifted(self, position: Floats, step: Ints) -> Floats:
        return np.column_stack([position.T, step * self._apart])

    def nearest(self, position: Floats, step: Ints, count: int) -> tuple[Floats, Ints]:
        """Distances and indices as (count, n), with infinity and -1 where the step has too few points."""
        distance, index = self._tree.query(
            self._lifted(position, step), range(1, count + 1), distance_upper_bound=0.9 * self._apart
        )
        return distance.T, np.where(np.isfinite(distance), index, -1).T.astype(np.int32, order="C")


@dataclass(frozen=True)
class Movie:
    """Nuclei sorted by step. A step is a frame that has nuclei; there are at least two. Use `make_movie`."""

    step: Ints
    time: Floats  # of each step, in usual intervals
    position: Floats
    size: Floats  # the logarithm of the volume, or NaN
    unit: float  # what a length of 1 is in the source
    overlap: sparse.csr_array | None = None  # of packed masks, from `overlaps`

    def __len__(self) -> int:
        return len(self.step)

    @property
    def steps(self) -> int:
        return len(self.time)

    @cached_property
    def flat(self) -> bool:
        return not np.ptp(self.position, axis=1).all()

    @cached_property
    def counts(self) -> Ints:
        return np.bincount(self.step, minlength=self.steps)

    @cached_property
    def finder(self) -> Finder:
        return Finder(self.position, self.step)

    @cached_property
    def _around(self) -> tuple[Floats, Ints]:
        distance, index = self.finder.nearest(self.position, self.step, NEIGHBOURS + 1)
        return distance[1:].astype(np.float32, order="C"), index[1:]

    @property
    def neighbours(self) -> Ints:
        """(NEIGHBOURS, n), nearest first, or -1."""
        return self._around[1]

    @cached_property
    def spacing(self) -> Floats:
        """The usual distance between neighbours around each nucleus: the unit of every length."""
        near = self._around[0][:3]
        seen = np.isfinite(near) & (near > 0)
        own = np.where(seen, near, 0).sum(axis=0) / np.maximum(seen.sum(axis=0), 1)
        known = own > 0
        own[~known] = np.quantile(own[known], 0.99) if known.any() else np.ptp(self.position) or 1
        there = self.neighbours >= 0
        return ((own + (own[self.neighbours] * there).sum(axis=0)) / (1 + there.sum(axis=0))).astype(
            np.float32
        )

    @cached_property
    def room(self) -> Floats:
        """The distances to the two nearest neighbours, in spacings."""
        return (self._around[0][:2] / self.spacing).clip(0.05, 3)

    @cached_property
    def closeness(self) -> Floats:
        """How much each neighbour has to say about a nucleus."""
        return np.exp(-0.5 * np.square(self._around[0] / self.spacing))

    @cached_property
    def outward(self) -> Floats:
        """From the middle of a nucleus's neighbours to it, in spacings: long at the edge of the tissue."""
        away = (self.position[:, None] - self.position[:, self.neighbours]) * (self.neighbours >= 0)
        return away.mean(axis=1) / self.spacing

    @cached_property
    def margin(self) -> Floats:
        """The distance to the border of the field of view, in spacings."""
        spread = self.position[np.ptp(self.position, axis=1) > 0]
        inside = np.minimum(spread - spread.min(axis=1)[:, None], spread.max(axis=1)[:, None] - spread)
        return (inside.min(axis=0, initial=np.inf) / self.spacing).clip(max=1.5) * self.flat

    @cached_property
    def beyond(self) -> Floats:
        """How far each nucleus lies from the nearest of the step before, and outside the nearest few; then after."""
        found = []
        for step in (self.step - 1, self.step + 1):
            distance, index = self.finder.nearest(self.position, step, 6)
            away = ((self.position[:, None] - self.position[:, index]) * (index >= 0)).mean(axis=1)
            found += [distance[0], length(away)]
        return (np.array(found) / self.spacing).clip(max=2).astype(np.float32)

    @cached_property
    def covered(self) -> Floats:
        """The shares of each mask that overlap those of the step before and after, or 0 without `overlap`."""
        if self.overlap is None:
            return np.zeros((2, len(self)), np.float32)
        volume = np.exp(self.size)
        return np.stack([volume @ self.overlap / volume, self.overlap.sum(axis=1)]).clip(max=1.5)

    def around(self, values: Floats, weight: Floats, otherwise: Floats | float, pull: float) -> Floats:
        """The weighted mean of each nucleus's neighbours' values, pulled to `otherwise` where they weigh little."""
        say = self.closeness * weight[self.neighbours]
        total = sum(
            values.take(one, axis=-1) * share for one, share in zip(self.neighbours, say, strict=True)
        )
        return ((total + pull * otherwise) / (say.sum(axis=0) + pull)).astype(np.float32)

    def lately(self, values: np.ndarray, weight: np.ndarray, reach: float, pull: float = 2) -> Floats:
        """The weighted mean of values in the steps around each step, pulled to that of the whole movie."""
        total, mass = sums(self.step, np.stack([values * weight, weight]), self.steps)
        half = min(int(4 * reach), self.steps)
        window = np.exp(-np.abs(np.arange(-half, half + 1)) / reach)
        near_total, near_mass = (np.convolve(one, window)[half : half + self.steps] for one in (total, mass))
        overall = total.sum() / max(mass.sum(), 1e-9)
        return ((near_total + pull * overall) / (near_mass + pull)).astype(np.float32)


def make_movie(time: Floats, position: Floats, volume: Floats | None = None) -> Movie:
    """From nuclei in order of time, with positions as (n, 3) in any unit."""
    times, step = np.unique(time, return_inverse=True)
    centred = position - position.mean(axis=0)
    unit = float(np.abs(centred).max()) or 1
    centred = np.where(np.ptp(position, axis=0) > 0, centred / unit, 0)
    known = np.full(len(step), np.nan) if volume is None else np.where(volume > 0, volume, np.nan)
    return Movie(
        step.astype(np.int32),
        ((times - times[0]) / np.median(np.diff(times))).astype(np.float32),
        np.ascontiguousarray(centred.T, np.float32),
        np.log(known).astype(np.float32),
        unit,
    )


def depth_factor(time: Floats, position: Floats) -> float:
    """For positions in voxels: what z must be scaled by for neighbours to lie as far off in it as across.

    It is 1 for flat data, and where the voxels are about cubes.
    """
    cloud = position[time == time[len(time) * 3 // 4]]
    if len(cloud) < 20 or not np.ptp(cloud, axis=0).all():
        return 1.0
    factor = 1.0
    for _ in range(12):
        scaled = cloud * (1, 1, factor)
        x, y, z = np.square(scaled[KDTree(scaled).query(scaled[:500], 7)[1]] - scaled[:500, None]).sum(
            axis=(0, 1)
        )
        factor = min(factor * np.sqrt((x + y) / 2 / max(z, 1e-9 * x, 1e-30)), 20)
    return float(factor) if factor > 2 else 1.0
