"""The imaged side: how far apart cells are in space and in the lineage, and smoothing over neighbours."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from embryodb.core.lineage import Floats, Ints, Lineage
from embryodb.scrna.arrays import (
    Neighbours,
    averaging,
    correlation,
    group_means,
    neighbours,
    squared_distances,
)

LINEAGE_WEIGHTS = (0.0, 0.25, 0.5, 0.75)
CLOSE = 6  # the neighbours that touch a cell, roughly
MOST_NEIGHBOURS = 90


@dataclass(frozen=True)
class Embryo:
    """The cells of one moment."""

    position: Floats
    ancestry: sparse.csr_array | None = None  # cells by lineage cells: 1 for itself and each ancestor

    @classmethod
    def at(cls, lineage: Lineage, rows: Ints) -> "Embryo":
        position = lineage.position[rows] - lineage.position[rows].mean(axis=0)
        who, cell = np.arange(len(rows)), lineage.cell[rows]
        pairs = []
        while len(cell):
            pairs.append((who, cell))
            cell = lineage.cells.parent[cell]
            who, cell = who[cell >= 0], cell[cell >= 0]
        who, cell = np.hstack(pairs)
        ancestry = sparse.csr_array((np.ones(len(who), np.float32), (who, cell)))
        return cls(position, ancestry if len(np.unique(cell)) < len(cell) else None)

    def in_space(self, rows: Ints, columns: Ints) -> Floats:
        """Squared distances."""
        return squared_distances(*(self.position[side].astype(np.float32) for side in (rows, columns)))

    def in_lineage(self, rows: Ints, columns: Ints) -> Floats:
        """Squared numbers of divisions between cells. Cells of separate trees are equally far apart."""
        assert self.ancestry is not None
        depth = self.ancestry.sum(axis=1)
        shared = (self.ancestry[rows] @ self.ancestry[columns].T).toarray()
        return np.where(shared > 0, depth[rows, None] + depth[columns] - 2 * shared, 2 * depth.max()) ** 2


@dataclass(frozen=True)
class Geometry:
    """A blend of both distances among some cells, the sites, each in units of its reach to close cells."""

    embryo: Embryo
    sites: Ints
    lineage_weight: float
    scales: tuple[float, float]  # of space and lineage, in the blend
    between: Floats  # squared distances among the sites
    near: Neighbours
    coherence: float  # the share of the markers' variance that close cells explain

    def to_sites(self, rows: Ints) -> Floats:
        """Squared distances from any cells to the sites."""
        found = self.embryo.in_space(rows, self.sites) * self.scales[0]
        if self.lineage_weight:
            found += self.embryo.in_lineage(rows, self.sites) * self.scales[1]
        return found


def fit_geometry(embryo: Embryo, sites: Ints, stained: Floats, lineage_weight: float | None) -> Geometry:
    """Unless it is given, take the weight of lineage with which close cells best predict the markers."""
    space, tree, weights = embryo.in_space(sites, sites), np.zeros((1, 1), np.float32), [0.0]
    if embryo.ancestry is not None and lineage_weight != 0:
        tree = embryo.in_lineage(sites, sites)
        weights = list(LINEAGE_WEIGHTS) if lineage_weight is None else [lineage_weight]
    known = stained[sites]
    filled = np.where(np.isnan(known), np.nanmean(stained, axis=0), known)

    def blend(weight: float) -> Geometry:
        scales = (1 - weight) / _reach(space), weight / _reach(tree)
        between = space * scales[0] + tree * scales[1] if weight else space * scales[0]
        near = neighbours(between, MOST_NEIGHBOURS)
        coherence = np.mean(correlation(smoother(near, CLOSE) @ filled, known).clip(0) ** 2)
        return Geometry(embryo, sites, weight, scales, between, near, float(coherence))

    return max(map(blend, weights), key=lambda fit: fit.coherence)


def _reach(distance: Floats) -> float:
    rank = min(10, len(distance) - 1)
    return float(np.partition(distance[:: len(distance) // 200 + 1], rank, axis=1)[:, rank].mean()) or 1.0


def smoother(near: Neighbours, count: int, mass: Floats | None = None) -> sparse.csr_array:
    """Gaussian means over `neighbours`, as wide as the distance to the `count`-th of them."""
    columns, distance = near[0][:, : 3 * count], near[1][:, : 3 * count]
    width = distance[:, min(count, distance.shape[1]) - 1, None] + 1e-9
    weights = np.exp(-distance / width) * (1 if mass is None else mass[columns])
    return averaging(columns, weights, len(columns))


def principal_coordinates(distance: Floats) -> Floats:
    """Places along the three longest axes, of mean square length 1, from squared distances alone."""
    centred = distance - distance.mean(axis=0)
    extent, axes = np.linalg.eigh(centred.mean(axis=1, keepdims=True) - centred)
    axes = axes[:, -3:] * np.sqrt(extent[-3:].clip(0))
    return axes / np.sqrt((axes**2).sum(axis=1).mean() + 1e-12)


def regions(distance: Floats, count: int, random: np.random.Generator) -> Ints:
    """Each site's region, of at most `count`: k-means where only squared distances are known."""
    if len(distance) <= count:
        return np.arange(len(distance))
    to_centres = distance[random.choice(len(distance), count, replace=False)]
    for _ in range(5):
        region = np.unique(to_centres.argmin(axis=0), return_inverse=True)[1]
        means = group_means(region)
        to_centres = means @ distance
        to_centres -= (means * to_centres).sum(axis=1)[:, None] / 2
    return region
