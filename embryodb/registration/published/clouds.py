"""Clouds of nuclei in common units, and what can be read from one alone: axes, landmarks and stage."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from embryodb.core.errors import EmbryoDBError
from embryodb.core.geometry import spacing_of
from embryodb.core.lineage import Floats, Ints

FEWEST = 8
GIANT = 2.5  # a nucleus this many times the median volume can be a landmark
MOST_GIANTS = 4


@dataclass(frozen=True)
class Cloud:
    """Points with their centroid at the origin and an RMS radius of 1."""

    points: Floats
    centre: Floats
    radius: float

    @classmethod
    def of(cls, points: Floats, what: str = "specimen") -> "Cloud":
        if len(points) < FEWEST:
            raise EmbryoDBError(f"The {what} has {len(points)} nuclei. Matching needs at least {FEWEST}.")
        centre = points.mean(axis=0)
        extents = np.linalg.svd(points - centre, compute_uv=False)
        if extents[2] <= 1e-4 * extents[0]:
            raise EmbryoDBError(f"The {what}'s nuclei lie in one plane. Check that its z was imported.")
        radius = float(np.linalg.norm(extents) / np.sqrt(len(points)))
        cloud = cls((points - centre) / radius, centre, radius)
        if np.isnan(cloud.spacing):
            raise EmbryoDBError(f"Most of the {what}'s nuclei are duplicates. Keep one row for each.")
        return cloud

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(self.points)

    @cached_property
    def spacing(self) -> float:
        """The median distance to the nearest neighbour."""
        return spacing_of(self.points)

    @cached_property
    def axes(self) -> Floats:
        """The principal axes as the rows of a rotation, longest first."""
        axes = np.linalg.svd(self.points, full_matrices=False)[2]
        return axes * np.sign(np.linalg.det(axes))

    @cached_property
    def matrix(self) -> Floats:
        """The 4x4 map from the original's units to these."""
        return np.vstack([np.column_stack([np.eye(3), -self.centre]) / self.radius, [0, 0, 0, 1]])

    def scaled(self, points: Floats) -> Floats:
        """Other points of the same specimen, in these units."""
        return (points - self.centre) / self.radius

    def thinned(self, most: int, rng: np.random.Generator) -> "Cloud":
        if len(self) <= most:
            return self
        return Cloud(rng.choice(self.points, most, replace=False), self.centre, self.radius)


def local_frames(points: Floats, towards: Floats) -> Floats:
    """Right-handed axes at each point, as rows: z away from the centroid, and x as near `towards` as it can."""
    z = _unit(points)
    y = _unit(np.cross(z, towards))
    return np.stack([np.cross(y, z), y, z], axis=1)


def giants(volume: Floats) -> Ints:
    """The few nuclei far larger than the rest, as a spiralian's macromeres are, largest first."""
    known = np.flatnonzero(volume > 0)
    if not len(known):
        return known
    largest = known[np.argsort(-volume[known], kind="stable")[:MOST_GIANTS]]
    return largest[volume[largest] > GIANT * np.median(volume[known])]


def stage_by_count(count: int, counts: ArrayLike) -> int:
    """The index of the frame whose number of nuclei is nearest to `count`; the middle one of several.

    Frames after the fullest are left out: there tracks were given up or cells died, and counts mislead.
    """
    counts = np.asarray(counts, float)
    gap = np.abs(counts[: len(counts) - counts[::-1].argmax()] - count)
    nearest = np.flatnonzero(gap == gap.min())
    return int(nearest[len(nearest) // 2])


def _unit(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
