"""The tracking graph: detections are its nodes, and a link estimate its edges.

Vectors are stored as (3, n), which makes them quick to gather.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from embryodb.core import arrays
from embryodb.core.forest import child_counts, climb, end_children
from embryodb.core.lineage import Flags, Floats, Ints
from embryodb.core.neighbours import FrameTree, local_spacing, nearest_neighbours
from embryodb.core.point_cloud import PointCloud
from embryodb.tracking import parameters as p


def dot(a: Floats, b: Floats) -> Floats:
    return np.einsum("k...,k...->...", a, b)


def length(vectors: Floats) -> Floats:
    return np.sqrt(dot(vectors, vectors))


def sums(group: Ints, values: Floats, groups: int) -> Floats:
    """The sums of the last axis, by group."""
    return np.ascontiguousarray(arrays.sums(group, values.T, groups).T)


def at(values: Floats, index: Ints) -> Floats:
    """The values at these indices of the last axis, and 0 at -1."""
    return values.take(index, axis=-1) * (index >= 0)


def nearest(tree: FrameTree, position: Floats, frame: Ints, count: int) -> tuple[Floats, Ints]:
    """`FrameTree.nearest` for (3, n) positions, as (count, n)."""
    distance, index = tree.nearest(position.T, frame, count)
    return distance.T, index.T.astype(np.int32, order="C")


@dataclass(frozen=True)
class Detections:
    """The nuclei of all frames as one point cloud, sorted by frame, with the neighbourhood of each."""

    cloud: PointCloud  # centred, and scaled to lie within -1 and 1
    frame: Ints  # an index of the frames that have nuclei, of which there are at least two
    times: Floats  # of those frames, in usual intervals
    unit: float  # what a length of 1 is in the source
    overlap: sparse.csr_array | None = None  # of packed masks, from `motion.mask_overlaps`

    @classmethod
    def of(cls, time: Floats, position: Floats, volume: Floats | None = None) -> Self:
        """From nuclei in order of time, with positions as (n, 3) in any unit."""
        times, frame = np.unique(time, return_inverse=True)
        centred = position - position.mean(axis=0)
        unit = float(np.abs(centred).max()) or 1
        scaled = np.asfortranarray(np.where(np.ptp(position, axis=0) > 0, centred / unit, 0), np.float32)
        cloud = PointCloud(scaled, np.broadcast_to(-1, len(frame)), np.broadcast_to(1, len(frame)), volume)
        intervals = (times - times[0]) / np.median(np.diff(times))
        return cls(cloud, frame.astype(np.int32), intervals.astype(np.float32), unit)

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def frames(self) -> int:
        return len(self.times)

    @cached_property
    def position(self) -> Floats:
        return np.ascontiguousarray(self.cloud.position.T)

    @cached_property
    def size(self) -> Floats:
        """The logarithm of the volume, or NaN."""
        volume = np.zeros(len(self)) if self.cloud.volume is None else self.cloud.volume
        return np.log(np.where(volume > 0, volume, np.nan)).astype(np.float32)

    @cached_property
    def flat(self) -> bool:
        return not np.ptp(self.position, axis=1).all()

    @cached_property
    def counts(self) -> Ints:
        return np.bincount(self.frame, minlength=self.frames)

    @cached_property
    def tree(self) -> FrameTree:
        return FrameTree(self.cloud.position, self.frame)

    @cached_property
    def _knn(self) -> tuple[Floats, Ints]:
        distance, index = nearest(self.tree, self.position, self.frame, p.NEIGHBOURS + 1)
        return distance[1:].astype(np.float32, order="C"), index[1:]

    @property
    def neighbours(self) -> Ints:
        """(NEIGHBOURS, n), nearest first, or -1."""
        return self._knn[1]

    @cached_property
    def spacing(self) -> Floats:
        """The mean `local_spacing` of each nucleus and its neighbours: the unit of every length."""
        own, there = local_spacing(self._knn[0].T), self.neighbours >= 0
        alone = np.isnan(own)
        own[alone] = np.ptp(self.position) or 1 if alone.all() else np.nanquantile(own, p.ISOLATED_QUANTILE)
        return ((own + at(own, self.neighbours).sum(axis=0)) / (1 + there.sum(axis=0))).astype(np.float32)

    @cached_property
    def neighbour_distance(self) -> Floats:
        """The distances to the two nearest neighbours, in spacings."""
        return (self._knn[0][:2] / self.spacing).clip(*p.DISTANCE_RANGE)

    @cached_property
    def affinity(self) -> Floats:
        """The Gaussian weight of each neighbour."""
        return np.exp(-np.square(self._knn[0] / self.spacing) / 2)

    def _offset_from(self, others: Ints) -> Floats:
        return ((self.position[:, None] - self.position.take(others, axis=1)) * (others >= 0)).mean(axis=1)

    @cached_property
    def outward(self) -> Floats:
        """From the centroid of a nucleus's neighbours to it, in spacings: long at the edge of the tissue."""
        return self._offset_from(self.neighbours) / self.spacing

    @cached_property
    def border_distance(self) -> Floats:
        """The distance to the border of a flat field of view, in spacings."""
        spread = self.position[np.ptp(self.position, axis=1) > 0]
        inside = np.minimum(spread - spread.min(axis=1)[:, None], spread.max(axis=1)[:, None] - spread)
        return (inside.min(axis=0, initial=np.inf) / self.spacing).clip(max=p.NEAR_LIMIT) * self.flat

    @cached_property
    def isolation(self) -> Floats:
        """The distance to the previous frame's nearest nucleus and to the centroid of its six; then the next's."""
        found = []
        for frame in (self.frame - 1, self.frame + 1):
            distance, index = nearest(self.tree, self.position, frame, 6)
            found += [distance[0], length(self._offset_from(index))]
        return (np.array(found) / self.spacing).clip(max=2).astype(np.float32)

    @cached_property
    def coverage(self) -> Floats:
        """The shares of each mask that overlap those of the previous and the next frame, or 0 without `overlap`."""
        if self.overlap is None:
            return np.zeros((2, len(self)), np.float32)
        volume = np.exp(self.size)
        return np.stack([volume @ self.overlap / volume, self.overlap.sum(axis=1)]).clip(max=p.OVERLAP_LIMIT)

    def neighbour_mean(
        self, values: Floats, weight: Floats, prior: Floats | float, prior_weight: float
    ) -> Floats:
        """The weighted mean of each nucleus's neighbours' values, shrunk towards a prior."""
        weights = self.affinity * weight.take(self.neighbours)
        total = sum(values.take(one, -1) * share for one, share in zip(self.neighbours, weights, strict=True))
        return ((total + prior_weight * prior) / (weights.sum(axis=0) + prior_weight)).astype(np.float32)

    def moving_average(
        self, values: np.ndarray, weight: np.ndarray, decay: float, prior_weight: float
    ) -> Floats:
        """The weighted mean of the values in the frames around each nucleus's, shrunk towards the movie's."""
        total, mass = sums(self.frame, np.stack([values * weight, weight]), self.frames)
        half = min(int(4 * decay), self.frames)
        window = np.exp(-np.abs(np.arange(-half, half + 1)) / decay)
        near_total, near_mass = (np.convolve(one, window)[half : half + self.frames] for one in (total, mass))
        prior = total.sum() / max(mass.sum(), p.TINY)
        return ((near_total + prior_weight * prior) / (near_mass + prior_weight)).astype(np.float32)[
            self.frame
        ]


def estimate_anisotropy(time: Floats, position: Floats) -> float:
    """For positions in voxels: the factor for z that puts neighbours as far apart in depth as across.

    It is 1 for flat data, and where the voxels are about cubes.
    """
    cloud, factor = position[time == time[len(time) * 3 // 4]], 1.0
    if len(cloud) < 20 or not np.ptp(cloud, axis=0).all():
        return 1
    for _ in range(12):
        scaled = cloud * (1, 1, factor)
        offset = scaled[nearest_neighbours(scaled, 6, slice(500))[1]] - scaled[:500, None]
        x, y, z = np.square(offset).sum(axis=(0, 1))
        factor = min(factor * np.sqrt((x + y) / 2 / max(z, p.TINY * x, np.finfo(np.float32).tiny)), 20)
    return float(factor) if factor > 2 else 1


@dataclass(frozen=True)
class LinkEstimate:
    """A forest over the detections, in their order, which a `Lineage` would change in every round."""

    parent: Ints  # or -1
    probability: Floats  # of the link from the parent, or 0

    @classmethod
    def certain(cls, parent: Ints) -> Self:
        return cls(parent, np.ones(len(parent), np.float32))

    @cached_property
    def linked(self) -> Ints:
        return np.flatnonzero(self.parent >= 0)

    @cached_property
    def child_count(self) -> Ints:
        return child_counts(self.parent)

    @cached_property
    def newborn(self) -> Flags:
        """Whether a nucleus is the first of a daughter cell."""
        return (self.parent >= 0) & (self.child_count[self.parent] > 1)

    @cached_property
    def previous(self) -> Ints:
        """The previous nucleus of the same cell, or -1."""
        return np.where(self.newborn, -1, self.parent)

    @cached_property
    def next(self) -> Ints:
        return np.ascontiguousarray(end_children(self.previous)[:, 0])

    @cached_property
    def first(self) -> Ints:
        """The first nucleus of each nucleus's cell."""
        return climb(self.previous)[0]

    @cached_property
    def last(self) -> Ints:
        return climb(self.next)[0]

    @cached_property
    def sister(self) -> Ints:
        """For the first nucleus of one of two daughters, that of the other; else -1."""
        other = end_children(self.parent).sum(axis=1)[self.parent] - np.arange(len(self.parent))
        return np.where(self.newborn & (self.child_count[self.parent] == 2), other, -1)

    @cached_property
    def onward_probability(self) -> Floats:
        return self.child_mean(self.probability)

    def child_mean(self, values: Floats) -> Floats:
        """The mean of the values of each nucleus's children, or 0."""
        total = sums(self.parent[self.linked], values.take(self.linked, -1), len(self.parent))
        return (total / np.maximum(self.child_count, 1)).astype(np.float32)
