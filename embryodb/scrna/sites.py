"""The imaged side: the cells that sequenced cells may be, and smoothing over their neighbours and relatives."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from embryodb.core.arrays import Floats, Ints
from embryodb.core.lineage import Lineage
from embryodb.scrna import parameters as p
from embryodb.scrna.matrices import (
    TINY,
    Neighbours,
    averaging,
    correlation,
    group_means,
    logistic,
    neighbours,
    squared_distances,
    standardised,
)


@dataclass(frozen=True)
class Sites:
    """The cells of a stretch of the lineage. The first `present` are those of the stage itself."""

    position: Floats
    markers: Floats  # sites by markers, from 0 to 1; NaN where unknown
    present: int
    life: Floats  # (sites, 2): birth and end, in cell cycles after the stage
    ancestry: sparse.csr_array | None = None  # sites by lineage cells: 1 for itself and each ancestor
    traits: sparse.csr_array | None = None  # sites by annotations, such as a tissue or a pair of mirror cells

    def take(self, rows: Ints) -> "Sites":
        """Some sites, in ascending order."""
        ancestry, traits = (None if one is None else one[rows] for one in (self.ancestry, self.traits))
        present = int((rows < self.present).sum())
        return Sites(self.position[rows], self.markers[rows], present, self.life[rows], ancestry, traits)

    def in_space(self, others: "Sites") -> Floats:
        """Squared distances."""
        centre = others.position.mean(axis=0)
        return squared_distances(*((side.position - centre).astype(np.float32) for side in (self, others)))

    def in_lineage(self, others: "Sites") -> Floats:
        """The divisions between cells. Cells of separate trees are equally far apart."""
        assert self.ancestry is not None and others.ancestry is not None
        own, their = self.ancestry.sum(axis=1), others.ancestry.sum(axis=1)
        shared = (self.ancestry @ others.ancestry.T).toarray()
        return np.where(shared > 0, own[:, None] + their - 2 * shared, 2 * their.max())

    def mass(self, age: Floats, age_mass: Floats) -> Floats:
        """The share of the sequenced cells that each site should have, by the chance that it lives at their ages."""
        age, same = np.unique(age, return_inverse=True)
        share = np.bincount(same, age_mass)
        scale = p.AGE_ERROR * 3**0.5 / np.pi  # of the logistic distribution with that SD
        birth, end = (logistic((self.life[:, [side]] - age) / scale) @ share for side in (0, 1))
        mass = end - birth + p.LEAST_SITE_MASS * (end - birth).mean() + TINY
        return (mass / mass.sum()).astype(np.float32)


def stretch(lineage: Lineage, present: Ints, start: float, stop: float) -> Ints:
    """A row for each cell that lives between two times: the rows `present`, then the middle of each other life."""
    birth, end = lineage.lifetimes
    others = np.setdiff1d(np.flatnonzero((end > start) & (birth < stop)), lineage.cell[present])
    middle = (birth[others].clip(start) + end[others].clip(None, stop)) / 2
    return np.append(present, lineage.rows_at_time(others, middle) if start < stop else others[:0])


def sites_of(lineage: Lineage, rows: Ints, present: int, markers: Floats, start: float, stop: float) -> Sites:
    """The sites at the rows of a `stretch`."""
    who, cell = np.arange(len(rows)), lineage.cell[rows]
    time = lineage.time[rows[0]]
    life = (np.column_stack(lineage.lifetimes)[cell].clip(start, stop) - time) / lineage.cycle_length(time)
    pairs = []
    while len(cell):
        pairs.append((who, cell))
        cell = lineage.cells.parent[cell]
        who, cell = who[cell >= 0], cell[cell >= 0]
    who, cell = np.hstack(pairs)
    sites = Sites(lineage.position[rows], markers, present, life)
    if len(np.unique(cell)) == len(cell):
        return sites
    return replace(sites, ancestry=sparse.csr_array((np.ones(len(who), np.float32), (who, cell))))


@dataclass(frozen=True)
class Geometry:
    """How near sites are in a blend of space and lineage."""

    lineage_weight: float
    distance: Floats  # squared
    near: Neighbours
    around: sparse.csr_array  # takes the mean of each site's close neighbours and relatives, without itself
    smoothness: float  # from 0 to 1: how far the markers show that sites which are near are alike

    def marker_features(self, markers: Floats) -> Floats:
        """Standardised markers, with the mean of neighbours where they are unknown."""
        filled = np.where(np.isnan(markers), _local_mean(self.around, markers), markers)
        return standardised(filled, np.full(len(filled), 1 / len(filled))).astype(np.float32)

    def blurred(self, values: Floats, reliability: float, features: Floats) -> Floats:
        """Values of sites mixed with their neighbours': more where markers are smooth and counts are noisy.

        As in a bilateral filter, a neighbour counts less the more its marker `features` differ, if counts are clean.
        """
        amount = p.BLUR * self.smoothness * (1 - reliability) ** p.BLUR_POWER
        steps, pairs = int(amount / p.BLUR_STEP) + 1, self.around.tocoo()
        features = features / np.sqrt(np.square(features).sum(axis=1).mean() + TINY)
        unlike = np.square(features[pairs.row] - features[pairs.col]).sum(axis=1)
        pairs.data = pairs.data * amount / steps * np.exp(-p.EDGE * reliability**2 * unlike)
        step = pairs.tocsr() + (1 - amount / steps) * sparse.eye_array(len(features), dtype=np.float32)
        step = sparse.csr_array(step / step.sum(axis=1)[:, None], dtype=np.float32)
        for _ in range(steps):
            values = step @ values
        return values


def fit_geometry(sites: Sites, lineage_weight: float | None) -> Geometry:
    """Unless it is given, take the weights of lineage and annotations with which close cells best predict markers."""
    distance = sites.in_space(sites)
    near = neighbours(distance, p.MOST_NEIGHBOURS)
    around, weight = smoother(near, p.CLOSE), 0.0

    def explained(mean: sparse.csr_array) -> float:
        return float(np.square(correlation(_local_mean(mean, sites.markers), sites.markers).clip(0)).mean())

    if sites.ancestry is not None and lineage_weight != 0:
        tree = sites.in_lineage(sites)
        kin, divisions = neighbours(tree, p.MOST_NEIGHBOURS)
        relatives = averaging(kin, np.exp((divisions[:, :1] - divisions) / p.KINSHIP_DECAY), len(kin))
        weights = [lineage_weight] if lineage_weight else p.LINEAGE_WEIGHTS
        blends = {weight: weight * relatives + (1 - weight) * around for weight in weights}
        weight, around = max(blends.items(), key=lambda blend: explained(blend[1]))
        distance = (1 - weight) * distance / reach(distance) + weight * tree / reach(tree)
        near = neighbours(distance, p.MOST_NEIGHBOURS)
    # A reporter is inherited, so its agreement among relatives says little about the transcripts'.
    smoothness = explained(around) ** 0.5 * (1 - p.INHERITANCE * weight)
    if sites.traits is not None:
        around = max(_with_traits(around, sites.traits), key=explained)
    return Geometry(weight, distance, near, around, smoothness)


def _with_traits(around: sparse.csr_array, traits: sparse.csr_array) -> list[sparse.csr_array]:
    """A smoother blended, by several weights, with the mean of sites that share annotations. Rare ones count more."""
    shared = (traits @ sparse.diags_array(1 / (traits.sum(axis=0) + TINY)) @ traits.T).toarray()
    peers, unlike = neighbours(-shared, p.MOST_NEIGHBOURS)
    has = (unlike[:, :1] < 0).astype(np.float32)
    alike = averaging(peers, TINY - unlike, len(peers))
    return [sparse.csr_array(w * has * alike + (1 - w * has) * around) for w in p.ANNOTATION_WEIGHTS]


def _local_mean(around: sparse.csr_array, markers: Floats) -> Floats:
    """Over the sites where a marker is known; its overall mean where there is none."""
    known = ~np.isnan(markers)
    overall = np.nansum(markers, axis=0) / np.maximum(known.sum(axis=0), 1)
    return (around @ np.nan_to_num(markers) + TINY * overall) / (around @ known + TINY)


def reach(distance: Floats) -> float:
    """The usual distance to a site's `REACH`-th neighbour."""
    rank, some = min(p.REACH, distance.shape[1] - 1), distance[:: len(distance) // p.COARSE_SIZE + 1]
    return float(np.partition(some, rank, axis=1)[:, rank].mean()) or 1.0


def smoother(near: Neighbours, count: int, mass: Floats | None = None) -> sparse.csr_array:
    """Gaussian means over `neighbours`, as wide as the distance to the `count`-th of them."""
    columns, distance = near[0][:, : 3 * count], near[1][:, : 3 * count]
    width = distance[:, min(count, distance.shape[1]) - 1, None] + TINY
    weights = np.exp(-distance / width) * (1 if mass is None else mass[columns])
    return averaging(columns, weights, len(columns))


def principal_coordinates(distance: Floats) -> Floats:
    """Places along the three longest axes, of mean square length 1, from squared distances alone."""
    centred = distance - distance.mean(axis=0)
    extent, axes = np.linalg.eigh(centred.mean(axis=1, keepdims=True) - centred)
    axes = axes[:, -3:] * np.sqrt(extent[-3:].clip(0))
    return axes / np.sqrt((axes**2).sum(axis=1).mean() + TINY)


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
