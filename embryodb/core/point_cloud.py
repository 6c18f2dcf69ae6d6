"""The nuclei of one frame, as a point cloud."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import scipy  # loads its subpackages when they are first used

from embryodb.core.arrays import Floats, Ints
from embryodb.core.errors import EmbryoDBError
from embryodb.core.geometry import affine, moved, scale_of
from embryodb.core.lineage import Lineage

FEWEST, MOST = 8, 200_000  # nuclei that can be registered
FLAT = 1e-3  # an extent below this share of the next larger one is rounding error
THIN = 1e-4  # the same between the two largest, as a long animal is far from a line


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
