"""Entropic fused Gromov-Wasserstein transport, as in novoSpaRc (Nitzan et al. 2019), on POT."""

from collections.abc import Iterator

import numpy as np
import ot
from scipy.sparse.csgraph import shortest_path

from embryodb.core.lineage import Floats, Ints
from embryodb.scrna.arrays import averaging, neighbours, squared_distances
from embryodb.scrna.problem import Outline, Problem

NEIGHBOURS = 5
STRUCTURE = 0.5  # the weight of the geometry against the markers
ENTROPY = 5e-3


class GromovSolver:
    def __init__(self, full: Problem, outline: Outline, random: np.random.Generator) -> None:
        self.full, self.outline = full, outline

    def solve(self, markers: Ints) -> Iterator[tuple[float, Floats]]:
        """One arrangement, as sites by profiles; each row sums to 1."""
        yield 1.0, _plan(self.full, markers)

    def sketch(self, markers: Ints) -> Floats:
        """Sites by the outline's groups, with less effort."""
        return _plan(self.outline.problem, markers)[self.outline.region]


def _plan(problem: Problem, markers: Ints) -> Floats:
    states, ratios = problem.factors(markers)
    cost = -(states @ ratios.T).astype(float)
    a, b = (mass / mass.sum(dtype=float) for mass in (problem.site_mass, problem.profile_mass))
    plan = ot.gromov.entropic_fused_gromov_wasserstein(
        (cost - cost.min()) / (np.ptp(cost) or 1),
        _hops(problem.distance),
        _hops(squared_distances(problem.components, problem.components)),
        a,
        b,
        alpha=STRUCTURE,
        epsilon=ENTROPY,
        symmetric=True,
        max_iter=20,
        tol=1e-6,
        warmstart=True,
        numItermax=100,
        warn=False,
    )
    return (plan / plan.sum(axis=1, keepdims=True)).astype(np.float32)


def _hops(distance: Floats) -> Floats:
    """Path lengths in the graph of nearest neighbours, scaled to at most 1."""
    near, _ = neighbours(distance, NEIGHBOURS)
    hops = shortest_path(averaging(near, np.ones(near.shape), len(near)), directed=False, unweighted=True)
    return np.minimum(hops / hops[np.isfinite(hops)].max(), 1)
