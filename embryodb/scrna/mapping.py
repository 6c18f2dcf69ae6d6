"""From counts, positions and markers to a sparse coupling, with its accuracy on markers left out."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from embryodb.core.geometry import squares
from embryodb.core.lineage import Floats, Ints
from embryodb.scrna.arrays import averaging, blocks, correlation, smallest, squared_distances
from embryodb.scrna.balance import balance
from embryodb.scrna.field import FieldSolver
from embryodb.scrna.geometry import CLOSE, Embryo, Geometry, fit_geometry, smoother
from embryodb.scrna.markers import Levels
from embryodb.scrna.problem import outline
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
    resemblance: Floats  # per cell, 0 to 1: near 0 where no sequenced cells have its markers
    certainty: (
        Floats  # per cell, 0 to 1: near 0 where another arrangement fits too, and gives it other values
    )
    accuracy: Floats  # per marker: Pearson's r between it and its imputation without it; NaN if it is alone

    @property
    def support(self) -> Floats:
        return self.resemblance * self.certainty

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
    sides = balance(stained, geometry, Levels(levels, profiles), profiles, unbalanced)
    problem, markers = sides.problem, np.arange(len(marker_columns))

    blur = _blur(geometry, profiles.reliability)
    with threadpool_limits(1):  # these products are small, and threads would mostly wait
        small = outline(problem, random)
        solver = _solver(method)(problem, small, random)
        plan, certainty = _averaged(solver.solve(markers), profiles.components)
        accuracy = np.full(len(markers), np.nan)
        for fold in range(min(len(markers), MOST_FOLDS) if len(markers) > 1 else 0):
            out = markers[fold::MOST_FOLDS]
            predicted = solver.sketch(np.delete(markers, out)) @ (small.means @ levels[:, out])
            accuracy[out] = correlation(blur(predicted), stained[sites][:, out])

    plan, resemblance = blur(plan), sides.resemblance
    if len(sites) == len(stained):
        coupling = _strongest(plan)
    else:
        lend = _nearest_sites(geometry, np.nan_to_num(stained).astype(np.float32))
        coupling = sparse.vstack([_strongest(lend[rows] @ plan) for rows in blocks(*lend.shape)], "csr")
        resemblance, certainty = (lend @ resemblance).clip(0, 1), (lend @ certainty).clip(0, 1)
    return Mapping(coupling, profiles, geometry, sides.unbalanced, resemblance, certainty, accuracy)


def _averaged(arrangements: Iterable[tuple[float, Floats]], components: Floats) -> tuple[Floats, Floats]:
    """The mean plan, and for each site how far the arrangements agree on its expression."""
    mean: Floats = np.zeros((1, 1), np.float32)
    beliefs, fields = [], []
    for belief, plan in arrangements:
        mean = mean + belief * plan
        beliefs.append(belief)
        fields.append(plan @ components)
    between = beliefs @ squares(fields - np.tensordot(beliefs, fields, 1))
    across_sites = beliefs @ np.var(fields, axis=1).sum(axis=1)
    return mean, np.clip(1 - 2 * between / (across_sites + 1e-12), 0, 1)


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
