"""The tracking graph: detections are its nodes, and a link estimate its edges.

Vectors are stored as (3, n), which makes them quick to gather.
"""

import functools
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
from scipy import sparse

from embryodb.core.arrays import Flags, Floats, Ints
from embryodb.core.forest import child_counts, climb, end_children
from embryodb.core.neighbours import FrameTree, local_spacing
from embryodb.core.point_cloud import PointCloud
from embryodb.tracking import parameters as p

Value = TypeVar("Value")


class cached_property(functools.cached_property[Value]):
    """Without the lock of Python 3.11, by which threads wait for each other's instances."""

    lock = property(lambda _: nullcontext(), lambda *_: None)


def dot(a: Floats, b: Floats) -> Floats:
    return np.einsum("k...,k...->...", a, b)


def length(vectors: Floats) -> Floats:
    return np.sqrt(dot(vectors, vectors))


def asinh(values: Floats) -> Floats:
    """Five times as quick as numpy's."""
    return np.copysign(np.log(np.abs(values) + np.sqrt(values * values + 1)), values)


def at(values: Floats, index: Ints) -> Floats:
    """The values at these indices of the last axis, and 0 at -1."""
    return values.take(index, axis=-1) * (index >= 0)


def median(values: Floats, prior: float) -> float:
    """With three pseudo-observations of a prior."""
    return float(np.median(np.append(values, np.full(3, prior, np.float32))))


def nearest(tree: FrameTree, position: Floats, frame: Ints, count: int) -> tuple[Floats, Ints]:
    """`FrameTree.nearest` for (3, n) positions, as (count, n)."""
    distance, index = tree.nearest(position.T, frame, count)
    return distance.T, np.ascontiguousarray(index.T)


@dataclass(frozen=True)
class Detections:
    """The nuclei of all frames as one point cloud, sorted by frame, with the neighbourhood of each."""

    cloud: PointCloud  # centred, and scaled to lie within -1 and 1
    frame: Ints  # an index of the frames that have nuclei, of which there are at least two
    times: Floats  # of those frames, in usual intervals
    unit: float  # what a length of 1 is in the source
    box: Floats  # the whole movie's least and greatest position, as (2, 3, 1)
    overlap: sparse.csr_array | None = None  # of packed masks, from `motion.mask_overlaps`

    @classmethod
    def of(cls, time: Floats, position: Floats, volume: Floats | None = None) -> Self:
        """From nuclei in order of time, with positions as (n, 3) in any unit."""
        begins, scaled = np.append(True, time[1:] != time[:-1]), np.empty((3, len(time)), np.float32)
        for axis, values in enumerate(position.T):
            scaled[axis] = values - values.mean() if np.ptp(values) else 0
        scaled /= (unit := float(np.abs(scaled).max()) or 1)
        sizes = None if volume is None else volume.astype(np.float32)
        cloud = PointCloud(scaled.T, np.broadcast_to(-1, len(time)), np.broadcast_to(1, len(time)), sizes)
        intervals = ((time[begins] - time[0]) / np.median(np.diff(time[begins]))).astype(np.float32)
        return cls(cloud, begins.cumsum(dtype=np.int32) - 1, intervals, unit, _box(scaled))

    def during(self, first: int, stop: int) -> Self:
        """The nuclei of some frames."""
        rows, cloud = slice(*self.starts[[first, stop]]), self.cloud
        volume = None if cloud.volume is None else cloud.volume[rows]
        return replace(
            self,
            cloud=PointCloud(cloud.position[rows], cloud.label[rows], cloud.probability[rows], volume),
            frame=self.frame[rows].astype(np.intp) - first,
            times=self.times[first:stop],
            overlap=None if self.overlap is None else self.overlap[rows, rows],
        )

    def shifted(self, shift: Floats) -> Self:
        """With each frame moved by a vector."""
        position = self.position + shift.repeat(self.counts, axis=1)
        return replace(self, cloud=replace(self.cloud, position=position.T), box=_box(position))

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def frames(self) -> int:
        return len(self.times)

    @cached_property
    def position(self) -> Floats:
        return np.ascontiguousarray(self.cloud.position.T)

    @cached_property
    def sized(self) -> Flags:
        return np.zeros(len(self), bool) if self.cloud.volume is None else self.cloud.volume > 0

    @cached_property
    def size(self) -> Floats:
        """The logarithm of the volume, or 0 if that is unknown."""
        size = np.zeros(len(self), np.float32)
        return size if self.cloud.volume is None else np.log(self.cloud.volume, size, where=self.sized)

    @cached_property
    def relative_size(self) -> Floats:
        """Against the neighbours' mean volume, which a speck among them hardly changes."""
        volume = np.exp((self.size - median(self.size[self.sized], 0)) * self.sized)
        usual = self.neighbour_mean(volume, self.sized, volume, p.VOLUME_PRIOR)
        return np.log(volume / usual).clip(-2) * self.sized

    @cached_property
    def flat(self) -> bool:
        return bool((self.box[0] == self.box[1]).any())

    @cached_property
    def starts(self) -> Ints:
        """Where each frame's nuclei begin, and the last one's end."""
        return np.searchsorted(self.frame, np.arange(self.frames + 1, dtype=self.frame.dtype))

    @cached_property
    def counts(self) -> Ints:
        return np.diff(self.starts)

    def frame_sums(self, values: Floats) -> Floats:
        """Of the last axis."""
        return np.add.reduceat(values, self.starts[:-1], axis=-1)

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

    @cached_property
    def outward(self) -> Floats:
        """From the centroid of a nucleus's neighbours to it, in spacings: long at the edge of the tissue."""
        offset = (self.position[:, None] - self.position.take(self.neighbours, 1)) * (self.neighbours >= 0)
        return offset.mean(axis=1) / self.spacing

    @cached_property
    def border_distance(self) -> Floats:
        """The distance to the border of a flat field of view, in spacings."""
        inside = np.minimum(self.position - self.box[0], self.box[1] - self.position)
        nearest = inside.min(axis=0, initial=np.inf, where=self.box[1] > self.box[0])
        return (nearest / self.spacing).clip(max=p.NEAR_LIMIT) * self.flat

    @cached_property
    def closest(self) -> dict[int, Ints]:
        """Each nucleus's nearest in the next frame (1) and in the previous (-1), or -1."""
        distance, later = (one[0] for one in nearest(self.tree, self.position, self.frame + 1, 1))
        # Within half the way to a nucleus's nearest neighbour, no other can be nearer.
        earlier, near = np.full(len(self), -1), np.flatnonzero(2 * distance < self._knn[0][0])
        earlier[later[near]] = near
        rest = np.flatnonzero(earlier < 0)
        earlier[rest] = nearest(self.tree, self.position[:, rest], self.frame[rest] - 1, 1)[1][0]
        return {1: later, -1: earlier}

    @cached_property
    def isolation(self) -> dict[int, Floats]:
        """The distances to that nucleus, and to the centroid of the nearest six of it and its neighbours."""
        found = {}
        for step, closest in self.closest.items():
            around = np.vstack([closest, self.neighbours.take(closest, axis=1)])
            offset = self.position.take(around, axis=1) - self.position[:, None]
            square = np.where((around < 0) | (closest < 0), np.inf, dot(offset, offset))
            near = (square <= np.sort(square.T)[:, 5]) & (square < np.inf)
            centroid = np.einsum("akn,kn->an", offset, near.astype(np.float32)) / 6
            found[step] = (np.array([np.sqrt(square[0]), length(centroid)]) / self.spacing).clip(max=2)
        return found

    @cached_property
    def coverage(self) -> Floats:
        """The shares of each mask that overlap those of the previous and the next frame, or 0 without `overlap`."""
        if self.overlap is None:
            return np.zeros((2, len(self)), np.float32)
        volume = np.exp(self.size)
        return np.stack([volume @ self.overlap / volume, self.overlap.sum(axis=1)]).clip(max=p.OVERLAP_LIMIT)

    def neighbour_mean(
        self, values: Floats, weight: Floats | Flags, prior: Floats | float, prior_weight: float
    ) -> Floats:
        """The weighted mean of each nucleus's neighbours' values, shrunk towards a prior."""
        weights = self.affinity * weight.take(self.neighbours)
        total = np.einsum("...kn,kn->...n", values.take(self.neighbours, -1), weights)
        return ((total + prior_weight * prior) / (weights.sum(axis=0) + prior_weight)).astype(np.float32)

    def moving_average(self, values: Floats, weight: Floats, decay: float, prior_weight: float) -> Floats:
        """`smoothed`, of the nuclei's values and for each nucleus."""
        sums = self.frame_sums(values * weight), self.frame_sums(weight)
        return smoothed(*sums, decay, prior_weight).repeat(self.counts)


def _box(position: Floats) -> Floats:
    return np.stack([position.min(axis=1), position.max(axis=1)])[:, :, None]


def smoothed(total: np.ndarray, mass: np.ndarray, decay: float, prior_weight: float) -> Floats:
    """From each frame's sums of values and weights, the mean in the frames around it, shrunk towards that of all."""
    half = min(int(4 * decay), len(total))
    window = np.exp(-np.abs(np.arange(-half, half + 1)) / decay)
    near_total, near_mass = (np.convolve(one, window)[half : half + len(total)] for one in (total, mass))
    prior = total.sum() / max(mass.sum(), p.TINY)
    return ((near_total + prior_weight * prior) / (near_mass + prior_weight)).astype(np.float32)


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
        return child_counts(self.parent).astype(self.parent.dtype, copy=False)

    @cached_property
    def children(self) -> Ints:
        """Rows of each nucleus's first and last child, or -1."""
        return np.ascontiguousarray(end_children(self.parent).T, self.parent.dtype)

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
        return np.where(self.child_count == 1, self.children[0], -1)

    @cached_property
    def first(self) -> Ints:
        """The first nucleus of each nucleus's cell."""
        return climb(self.previous)[0].astype(self.parent.dtype, copy=False)

    @cached_property
    def last(self) -> Ints:
        found, ends = np.empty_like(self.first), np.flatnonzero(self.next < 0)
        found[self.first[ends]] = ends
        return found[self.first]

    @cached_property
    def sister(self) -> Ints:
        """For the first nucleus of one of two daughters, that of the other; else -1."""
        found, (one, other) = np.full_like(self.parent, -1), self.children[:, self.child_count == 2]
        found[one], found[other] = other, one
        return found

    @cached_property
    def onward_probability(self) -> Floats:
        return self.child_mean(self.probability)

    def child_mean(self, values: Floats) -> Floats:
        """The mean of the values of each nucleus's children, or 0."""
        first, last = (values.take(one, -1) for one in self.children)
        return (first + last) * ((self.child_count > 0) * np.float32(1 / 2))
