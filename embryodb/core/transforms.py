"""Maps from one embryo onto another: Procrustes fits in space, time warps, and matches of cells."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy  # loads its subpackages when they are first used

from embryodb.core.arrays import Floats, Ints, places, sums
from embryodb.core.geometry import (
    affine,
    distinct_rotations,
    even_rotations,
    is_mirror,
    nearest_rotation,
    squares,
)

TINY = np.finfo(float).tiny


class PairMoments(NamedTuple):
    """The sufficient statistics of weighted pairs of points, for each of a stack of fits."""

    mass: Floats  # the sum of the weights
    source_centre: Floats  # (..., 3)
    target_centre: Floats
    cross: Floats  # (..., 3, 3): the sum of weight * target * source.T, about the centres
    source_scatter: Floats  # the sum of weight * |source|^2, about its centre


def pair_moments(
    source: Floats,
    target: Floats,
    weights: Floats | None = None,
    *,
    group: Ints | None = None,
    count: int = 0,
    blur: float = 0.0,
) -> PairMoments:
    """The moments of a stack of point sets, (..., n, 3), or of (n, 3) points that fall into `count` groups.

    Args:
        group: Of each pair, such as its frame index. A group with no weight has its centres at the origin.
        blur: Groups share their pairs with those about this many away, by a Gaussian filter.
    """
    weights = np.ones(source.shape[:-1]) if weights is None else weights
    # Rows of x, y, z and 1, as long rows are quick. Sums of products lose no digits about a point within the cloud.
    left = np.ones((*target.shape[:-2], 4, target.shape[-2]))
    right = np.ones((*source.shape[:-2], 5, source.shape[-2]))
    x, y = right[..., :3, :], left[..., :3, :]
    x[:], y[:] = source.mT, target.mT
    origins = [rows.sum(axis=-1) / max(rows.shape[-1], 1) for rows in (x, y)]
    x -= origins[0][..., None]
    y -= origins[1][..., None]
    left, right[..., 4, :] = weights[..., None, :] * left, squares(x.mT)
    total = (
        left @ right.mT
        if group is None
        else np.stack([sums(group, (row * right).T, count) for row in left], 1)
    )
    if blur:
        total = scipy.ndimage.gaussian_filter1d(total, blur, axis=0, mode="constant")
    mass = total[..., 3, 3:4]
    x, y = (first / np.maximum(mass, TINY) for first in (total[..., 3, :3], total[..., :3, 3]))
    return PairMoments(
        mass[..., 0],
        (x + origins[0]) * (mass > 0),
        (y + origins[1]) * (mass > 0),
        total[..., :3, :3] - (mass * y)[..., None] * x[..., None, :],
        total[..., 3, 4] - (mass * x * x).sum(axis=-1),
    )


def procrustes(moments: PairMoments, *, scale: Floats | float | None = None, mirror: bool = False) -> Floats:
    """The (..., 4, 4) similarities of least weighted squared error (Umeyama 1991).

    To draw a fit towards a rotation R, add a multiple of R to `moments.cross` first.

    Args:
        scale: By default the least-squares one. 1 gives rigid motions.
        mirror: Whether the fits reflect.
    """
    rotation = nearest_rotation(moments.cross, mirror)
    if scale is None:
        scale = (rotation * moments.cross).sum(axis=(-2, -1)) / np.maximum(moments.source_scatter, TINY)
    linear = rotation * np.asarray(scale)[..., None, None]
    return affine(linear, moments.target_centre - (linear @ moments.source_centre[..., None])[..., 0])


def search_rotations(
    score: Callable[[Floats], Floats],
    refine: Callable[[Floats], Floats],
    *,
    grid: int,
    starts: tuple[int, float],
    results: tuple[int, float],
    mirror: bool = False,
) -> tuple[Floats, Floats]:
    """Distinct local maxima of a score over all rotations, best first, and their scores.

    Args:
        score: Of each of (k, 3, 3) rotations.
        refine: Takes each of (k, 3, 3) rotations towards its local maximum.
        grid: How many evenly spread rotations are scored.
        starts: How many of those are refined, and the least angle between two, in degrees.
        results: The same for those that are returned.
        mirror: Search the rotations that also reflect.
    """
    rotations = even_rotations(grid) * (-1 if mirror else 1)
    rotations = refine(rotations[distinct_rotations(rotations, score(rotations), starts[1], starts[0])])
    scores = score(rotations)
    best = distinct_rotations(rotations, scores, results[1], results[0])
    return rotations[best], scores[best]


@dataclass(frozen=True)
class Warp:
    """A time warp: a piecewise linear, rising map that goes on at its mean rate beyond its knots."""

    time: Floats
    target: Floats

    def __call__(self, time: Floats) -> Floats:
        beyond = time - np.minimum(np.maximum(time, self.time[0]), self.time[-1])
        return np.interp(time, self.time, self.target) + beyond * self.rate

    @property
    def rate(self) -> float:
        return float((self.target[-1] - self.target[0]) / (self.time[-1] - self.time[0]))

    @property
    def inverse(self) -> "Warp":
        return Warp(self.target, self.time)


@dataclass(frozen=True)
class Matches:
    """Candidates for a specimen's cells, sorted by cell and falling probability."""

    cell: Ints
    target: Ints
    probability: Floats

    @property
    def rank(self) -> Ints:
        return places(self.cell) + 1

    def best(self, count: int) -> Ints:
        """The likeliest target of each of `count` cells, or -1."""
        found = np.full(count, -1)
        found[self.cell[self.rank == 1]] = self.target[self.rank == 1]
        return found


@dataclass(frozen=True)
class Correspondence:
    """The map from a specimen onto a canonical one."""

    matrices: Floats  # for each of its frames
    matches: Matches
    warp: Warp | None  # None for a fixed specimen

    @property
    def mirrored(self) -> bool:
        return is_mirror(self.matrices[0])
