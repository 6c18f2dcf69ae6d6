"""Masks that hold two objects for a few frames. Cells do not fuse, so two that become one and part again were two."""

from dataclasses import dataclass

import numpy as np

from embryodb.core.arrays import best_of
from embryodb.core.lineage import Floats, Ints
from embryodb.tracking.events import pairs_of
from embryodb.tracking.fragments import Surroundings
from embryodb.tracking.movie import Finder
from embryodb.tracking.shapes import Shapes

LONGEST = 3  # frames in a row
SLIGHTEST = 0.08  # the least share of the smaller of the two
MISFIT = 0.5  # the most by which the logarithm of their volume may differ from that of the whole


@dataclass(frozen=True)
class Fusions:
    candidate: Ints
    parts: tuple[Shapes, Shapes]  # as they are seen apart nearest in time, moved to the candidate's place

    def is_second(self, which: int, points: Floats) -> np.ndarray:
        """Whether each point of one fusion belongs to its second part."""
        first, second = (one[np.array([which])] for one in self.parts)
        return second.distance(points - second.position) < first.distance(points - first.position)


def find_fusions(around: Surroundings, chosen: Ints, fixed: np.ndarray) -> Fusions:
    """Among the `chosen` candidates, which tile the movie, less those that are `fixed`."""
    shapes = around.fragments.shapes[chosen]
    ways = [way for steps in range(1, LONGEST + 1) for way in (steps, -steps)]
    pairs = np.array([_pairs(around, chosen, way) for way in ways])
    seen = pairs[:, 0] >= 0
    fused = np.flatnonzero(seen[::2].any(axis=0) & seen[1::2].any(axis=0) & ~fixed[chosen])
    one, other = (shapes[side] for side in pairs[seen[:, fused].argmax(axis=0), :, fused].T)
    shift = shapes.position[fused] - (one + other).position
    return Fusions(chosen[fused], (one.moved(shift), other.moved(shift)))


def _pairs(around: Surroundings, chosen: Ints, way: int) -> Ints:
    """For each object, as two rows: the two that come to make it up in so many steps, or -1."""
    fragments = around.fragments
    shapes, step = fragments.shapes[chosen], fragments.step[chosen]
    expected = shapes.position + way * around.flow[chosen]
    near = Finder(shapes.position.T, step).nearest(expected.T, step + way, 4)[1]
    depth = np.array([shapes[one].distance(expected - shapes.position[one]) for one in near])
    depth[near < 0] = np.inf
    outline = np.sqrt(shapes.position.shape[1] + 2)  # the Mahalanobis radius of a solid ellipsoid
    host = np.where(depth.min(axis=0) < 1.2 * outline, near[depth.argmin(axis=0), np.arange(len(step))], -1)

    guests = np.argsort(host, kind="stable")[(host < 0).sum() :]
    pairs = guests[pairs_of(host[guests])]
    share = shapes.volume[pairs] / shapes.volume[host[pairs[0]]]
    misfit = np.abs(np.log(share.sum(axis=0)))
    fits = (misfit < MISFIT) & (share.min(axis=0) > SLIGHTEST)
    pairs = pairs[:, fits][:, best_of(host[pairs[0, fits]], -misfit[fits])]
    found = np.full((2, len(step)), -1)
    found[:, host[pairs[0]]] = pairs
    return found
