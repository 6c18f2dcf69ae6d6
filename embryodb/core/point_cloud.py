"""Clouds of nuclei: nearest neighbours, the spacing that is every stage's unit of length, and one frame's cloud."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import scipy  # loads its subpackages when they are first used

from embryodb.core.errors import EmbryoDBError
from embryodb.core.geometry import affine, moved, scale_of
from embryodb.core.lineage import Floats, Ints, Lineage
from embryodb.core.parallel import cores

# Neighbours over which spacing is averaged. The nearest alone is often a newborn sister or a false detection.
SPACING_NEIGHBOURS = 3
SPACING_SAMPLE = 500  # points that settle a median
THREADED_QUERY = 50_000  # points from which a query is worth every core
FEWEST, MOST = 8, 200_000  # nuclei that can be registered
FLAT = 1e-3  # an extent below this share of the next larger one is rounding error
THIN = 1e-4  # the same between the two largest, as a long animal is far from a line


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


@dataclass(frozen=True, eq=False)
class PointCloud:
    """Points, with what else is known of each. Change a field with `dataclasses.replace`."""

    position: Floats  # (n, 3)
    label: Ints  # each point's cell, in a numbering that several clouds or a target share; -1 if unknown
    probability: Floats  # that the label is right
    volume: Floats | None = None
    contacts: Ints | None = None  # (k, 2): touching pairs

    @classmethod
    def of(cls, source: Lineage | Floats, label: Ints | None = None) -> Self:
        """The cloud of a fixed specimen or of bare positions. Labels that are given are certain."""
        label = np.full(len(source), -1) if label is None else label
        if not isinstance(source, Lineage):
            return cls(source, label, np.ones(len(label)))
        contacts = source.contacts.rows if source.contacts else None
        return cls(source.position, label, np.ones(len(label)), source.volume, contacts)

    def __len__(self) -> int:
        return len(self.position)

    @property
    def labelled(self) -> Ints:
        """The rows that have a label."""
        return np.flatnonzero(self.label >= 0)

    @cached_property
    def centre(self) -> Floats:
        return self.position.mean(axis=0)

    @cached_property
    def radius(self) -> float:
        """The root mean square distance from the centre."""
        return float(np.sqrt(self.position.var(axis=0).sum()))

    @cached_property
    def axes(self) -> Floats:
        """The principal axes as the rows of a rotation, longest first."""
        axes = np.linalg.svd(self.position - self.centre, full_matrices=False)[2]
        return axes * np.sign(np.linalg.det(axes))

    @cached_property
    def tree(self) -> "scipy.spatial.KDTree":
        return scipy.spatial.KDTree(self.position)

    @property
    def normalisation(self) -> Floats:
        """The matrix that takes the centre to the origin and the radius to 1."""
        return affine(np.eye(3) / self.radius, -self.centre / self.radius)

    def transformed(self, matrix: Floats) -> Self:
        volume = None if self.volume is None else self.volume * scale_of(matrix) ** 3
        return replace(self, position=moved(matrix, self.position), volume=volume)

    def thinned(self, most: int, rng: np.random.Generator) -> Self:
        """A random sample of the points, if there are more than `most`. A sample has no contacts."""
        if len(self) <= most:
            return self
        rows = rng.choice(len(self), most, replace=False)
        volume = None if self.volume is None else self.volume[rows]
        return type(self)(self.position[rows], self.label[rows], self.probability[rows], volume)


def check_cloud(position: Floats, what: str, ids: pa.Array | None = None) -> None:
    """Refuse nuclei that cannot fix a pose. `what` and `ids`, by default 1, 2, ..., name them in the message."""
    if not FEWEST <= len(position) <= MOST:
        fault, cure = ("few", "Use a later stage") if len(position) < FEWEST else ("many", "Crop it")
        raise EmbryoDBError(
            f"{what} has too {fault} nuclei: {len(position):,}. "
            f"Registration takes {FEWEST} to {MOST:,}. {cure}."
        )
    order = np.lexsort(position.T)
    if len(twins := np.flatnonzero((np.diff(position[order], axis=0) == 0).all(axis=1))):
        rows = np.sort(order[twins[0] : twins[0] + 2])
        first, second = rows + 1 if ids is None else ids.take(rows).to_pylist()
        raise EmbryoDBError(
            f"{what} has duplicate points: nuclei {first} and {second} are at the same position "
            f"({len(twins):,} repeated in all). Remove the repeats."
        )
    extent = np.linalg.svd(position - position.mean(axis=0), compute_uv=False)
    if extent[2] < FLAT * extent[1] or extent[1] < THIN * extent[0]:
        raise EmbryoDBError(
            f"{what} has coplanar nuclei, and registration needs three dimensions. "
            "Check the z column and the voxel size."
        )
