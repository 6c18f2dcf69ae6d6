"""Objects as ellipsoids with their second moments, and how well two of them agree."""

from dataclasses import dataclass

import numpy as np

from embryodb.core.lineage import Floats, Ints


@dataclass(frozen=True)
class Shapes:
    volume: Floats
    position: Floats  # (n, dimensions)
    covariance: Floats  # (n, dimensions, dimensions), with that of a voxel, so that none is singular

    @classmethod
    def of_voxels(
        cls, volume: Floats, position: Floats, covariance: Floats, spacing: Floats, flat: bool
    ) -> "Shapes":
        """From the moments of voxel centres, in three dimensions. `spacing` is as x, y, z."""
        kept = slice(2 if flat else 3)
        return cls(volume, position[:, kept], (covariance + np.diag(spacing**2 / 12))[:, kept, kept])

    def __getitem__(self, index: Ints) -> "Shapes":
        return Shapes(self.volume[index], self.position[index], self.covariance[index])

    def __add__(self, other: "Shapes") -> "Shapes":
        """Each with its counterpart, as one object."""
        volume = self.volume + other.volume
        share, apart = (other.volume / volume)[:, None], other.position - self.position
        between = (share * (1 - share) * apart)[:, :, None] * apart[:, None]
        within = self.covariance + share[:, :, None] * (other.covariance - self.covariance)
        return Shapes(volume, self.position + share * apart, within + between)

    def moved(self, shift: Floats) -> "Shapes":
        return Shapes(self.volume, self.position + shift, self.covariance)

    @property
    def radius(self) -> Floats:
        """The root mean square distance from the centre."""
        return np.sqrt(np.trace(self.covariance, axis1=1, axis2=2))

    @property
    def form(self) -> Floats:
        """The covariance at unit volume."""
        return self.covariance / np.linalg.det(self.covariance)[:, None, None] ** (1 / self.position.shape[1])

    @property
    def elongation(self) -> Floats:
        variances = np.linalg.eigvalsh(self.covariance)
        return np.log(variances[:, -1] / variances[:, 0]) / 2

    def unlikeness(self, other: "Shapes") -> Floats:
        """How far two forms differ, in proportions and direction: the root of a Bhattacharyya distance."""
        return np.sqrt(np.log(np.linalg.det((self.form + other.form) / 2)).clip(0) / 2)

    def distance(self, offset: Floats) -> Floats:
        """The Mahalanobis length of one vector for each object."""
        return np.sqrt(
            np.einsum("ij,ij->i", offset, np.linalg.solve(self.covariance, offset[:, :, None])[:, :, 0])
        )

    def across(self, offset: Floats) -> Floats:
        """How much a direction goes across an object rather than along it, as a logarithm."""
        unit = np.linalg.det(self.covariance) ** (0.5 / offset.shape[1])
        return np.log(
            (self.distance(offset) * unit + 1e-3 * unit) / (np.linalg.norm(offset, axis=1) + 1e-3 * unit)
        )
