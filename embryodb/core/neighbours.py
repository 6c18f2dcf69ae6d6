"""Nearest neighbours, and the spacing that is every stage's unit of length."""

import numpy as np
import scipy  # loads its subpackages when they are first used

from embryodb.core.arrays import Floats, Ints
from embryodb.core.parallel import cores

# Neighbours over which spacing is averaged. The nearest alone is often a newborn sister or a false detection.
SPACING_NEIGHBOURS = 3
SPACING_SAMPLE = 500  # points that settle a median
THREADED_QUERY = 50_000  # points from which a query is worth every core


def nearest_neighbours(points: Floats, count: int, of: Ints | slice = slice(None)) -> tuple[Floats, Ints]:
    """The distances and indices, (points, count), of the nearest others; inf and -1 where there are too few."""
    distance, index = scipy.spatial.KDTree(points).query(points[of], range(2, count + 2))
    return distance, np.where(index < len(points), index, -1)


class FrameTree:
    """A k-d tree for each frame, queried for all at once: one tree, with the frames far apart on an extra axis."""

    def __init__(self, points: Floats, frame: Ints) -> None:
        self._apart = 16 * float(np.abs(points).max()) + 1
        self._tree = scipy.spatial.KDTree(
            self._lifted(points, frame), 16, compact_nodes=False, balanced_tree=False
        )

    def _lifted(self, points: Floats, frame: Ints) -> Floats:
        return np.column_stack([points, frame * self._apart])

    def nearest(self, points: Floats, frame: Ints, count: int) -> tuple[Floats, Ints]:
        """The distances and indices, (points, count), of the nearest in each point's frame; else inf and -1."""
        distance, index = self._tree.query(
            self._lifted(points, frame),
            range(1, count + 1),
            distance_upper_bound=self._apart * 7 / 8,
            workers=cores() if len(points) > THREADED_QUERY else 1,
        )
        return distance, np.where(np.isfinite(distance), index, -1)


def local_spacing(distance: Floats) -> Floats:
    """Each point's mean distance to its three nearest neighbours, from their sorted distances; NaN if none."""
    near = distance[:, :SPACING_NEIGHBOURS]
    seen = np.isfinite(near) & (near > 0)
    with np.errstate(invalid="ignore"):
        return np.where(seen, near, 0).sum(axis=1) / seen.sum(axis=1)


def spacing(points: Floats) -> float:
    """The median `local_spacing` of a cloud; NaN if it has no two points apart."""
    if len(points) < 2:
        return np.nan
    sample = slice(None, None, len(points) // SPACING_SAMPLE + 1)
    local = local_spacing(nearest_neighbours(points, SPACING_NEIGHBOURS, sample)[0])
    return np.nan if np.isnan(local).all() else float(np.nanmedian(local))
