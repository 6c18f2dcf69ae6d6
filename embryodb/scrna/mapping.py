"""From counts, positions and markers to a sparse coupling, with its accuracy on markers left out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from embryodb.lineage.model import Floats, Ints
from embryodb.scrna.arrays import averaging, blocks, correlation, smallest, squared_distances
from embryodb.scrna.field import FieldSolver
from embryodb.scrna.geometry import CLOSE, Embryo, Geometry, fit_geometry, smoother
from embryodb.scrna.markers import chance_on, compositions_differ, evidence, unbalanced_masses
from embryodb.scrna.problem import Problem, outline
from embryodb.scrna.profiles import Profiles, make_profiles

if TYPE_CHECKING:
    from embryodb.scrna.gromov import GromovSolver

Method = Literal["field", "gromov"]

MOST_SITES = 4000  # further cells take after the nearest of these
MOST_PROFILES = 2000
MOST_PARTNERS = 96  # of one cell, in the coupling
MOST_FOLDS = 16


@dataclass(frozen=True)
class Mapping:
    coupling: sparse.csr_array  # cells by profiles; each row sums to 1
    profiles: Profiles
    geometry: Geometry
    unbalanced: bool
    support: Floats  # per cell, 0 to 1: near 0 where no sequenced cells have its markers
    accuracy: Floats  # per marker: Pearson's r between it and its imputation without it; NaN if it is alone

    def impute(self, counts: sparse.csr_array) -> Floats:
        """Cells by genes."""
        return self.coupling @ (self.profiles.means @ counts).toarray()


def map_cells(
    embryo: Embryo,
    stained: Floats,
    counts: sparse.csr_array,
    marker_columns: Ints,
    *,
    method: Method = "field",
    unbalanced: bool | None = None,
    lineage_weight: float | None = None,
    most_profiles: int = MOST_PROFILES,
    seed: int = 0,
) -> Mapping:
    """Couple sequenced cells to an embryo's cells.

    Args:
        embryo: The imaged cells.
        stained: Imaged cells by markers, from 0 to 1; NaN where unknown.
        counts: Sequenced cells by genes, as float32.
        marker_columns: Where each marker is in `counts`.
    """
    random = np.random.default_rng(seed)
    profiles = make_profiles(counts, most_profiles, random)
    levels = (profiles.means @ counts[:, marker_columns]).toarray()
    sites = np.sort(random.permutation(len(stained))[:MOST_SITES])
    geometry = fit_geometry(embryo, sites, stained, lineage_weight)
    share_on = None if unbalanced else np.nanmean(stained, axis=0)
    chance = chance_on(levels, profiles, share_on)
    if unbalanced is None:
        unbalanced = compositions_differ(stained, chance, profiles)
    states, ratios = evidence(stained, chance)
    even = np.full(len(sites), 1 / len(sites), np.float32)
    problem = Problem(
        geometry.between,
        geometry.near,
        even,
        states[sites],
        profiles.components,
        profiles.diffusion,
        profiles.mass,
        ratios,
    )
    markers = np.arange(len(marker_columns))
    left, right = problem.factors(markers)
    site_mass, profile_mass = unbalanced_masses(left @ right.T, even, profiles.mass)
    if unbalanced:
        problem = replace(problem, site_mass=site_mass, profile_mass=profile_mass)

    blur = _blur(geometry, profiles.reliability)
    with threadpool_limits(1):  # these products are small, and threads would mostly wait
        small = outline(problem, random)
        solver = _solver(method)(problem, small, random)
        plan = blur(solver.solve(markers))
        accuracy = np.full(len(markers), np.nan)
        for fold in range(min(len(markers), MOST_FOLDS) if len(markers) > 1 else 0):
            out = markers[fold::MOST_FOLDS]
            predicted = solver.sketch(np.delete(markers, out)) @ (small.means @ levels[:, out])
            accuracy[out] = correlation(blur(predicted), stained[sites][:, out])

    coupling, support = _strongest(plan), np.minimum(site_mass / np.median(site_mass), 1)
    if len(sites) < len(stained):
        lend = _nearest_sites(geometry, states[:, :, 0])
        coupling = sparse.vstack([_strongest(lend[rows] @ plan) for rows in blocks(*lend.shape)], "csr")
        support = lend @ support
    return Mapping(coupling, profiles, geometry, unbalanced, support, accuracy)


def _solver(method: Method) -> "type[FieldSolver | GromovSolver]":
    if method == "field":
        return FieldSolver
    from embryodb.scrna.gromov import GromovSolver  # POT is slow to load

    return GromovSolver


def _blur(geometry: Geometry, reliability: float) -> Callable[[Floats], Floats]:
    """Mixes each site with close ones: more where markers are smooth and where counts are noisy."""
    amount = 1.3 * geometry.coherence**2 / max(reliability, 0.1)
    steps = int(amount / 0.7) + 1
    around = smoother(geometry.near, CLOSE)
    stay = sparse.eye_array(len(geometry.sites), dtype=np.float32, format="csr")
    step = stay + amount / steps * (around - stay)

    def blur(values: Floats) -> Floats:
        for _ in range(steps):
            values = step @ values
        return values

    return blur


def _strongest(plan: Floats) -> sparse.csr_array:
    """Each row's largest entries, made to sum to 1 again."""
    columns, weights = smallest(-plan, MOST_PARTNERS)
    coupling = averaging(columns, np.where(weights < weights[:, :1] / 200, weights, 0), plan.shape[1])
    coupling.eliminate_zeros()
    return coupling


def _nearest_sites(geometry: Geometry, on: Floats) -> sparse.csr_array:
    """Cells by sites: the mean of the few sites that are nearest in place and in markers."""
    cells, sites = np.arange(len(on)), geometry.sites
    found = [
        smallest(geometry.to_sites(cells[rows]) + squared_distances(on[rows], on[sites]), 3)
        for rows in blocks(len(cells), len(sites))
    ]
    columns, distance = (np.concatenate(part) for part in zip(*found, strict=True))
    return averaging(columns, 1 / (distance + 0.02), len(sites))
