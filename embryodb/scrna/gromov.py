"""Entropic fused Gromov-Wasserstein transport between neighbour graphs, as in novoSpaRc (Nitzan et al. 2019)."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse.csgraph import shortest_path

from embryodb.core.lineage import Floats
from embryodb.scrna import parameters as p
from embryodb.scrna.matrices import averaging, neighbours, squared_distances
from embryodb.scrna.transport import FieldSolver, Problem, sinkhorn


class GromovSolver(FieldSolver):
    def solve(self, markers: Floats) -> Iterator[tuple[float, Floats]]:
        yield 1.0, _plan(self.full, markers)

    def sketch(self, markers: Floats) -> Floats:
        return _plan(self.small, markers)[self.region]


def _plan(problem: Problem, markers: Floats) -> Floats:
    """Peyré et al.'s (2016) iteration: each step is the entropic transport of the loss's gradient."""
    a, b = problem.site_mass, problem.profile_mass
    imaged, sequenced = problem.marker_factors(markers)
    agreement = imaged @ sequenced.T
    fixed = (1 - p.GROMOV_STRUCTURE) / p.GROMOV_ENTROPY * agreement / (np.ptp(agreement) or 1)
    fixed += problem.site_age @ problem.profile_age.T + np.log(b)
    sites, profiles = _hops(problem.distance), _hops(squared_distances(problem.embedding, problem.embedding))
    plan, potential = np.tile(b, (len(a), 1)), np.zeros_like(b)
    for _ in range(p.GROMOV_STEPS):
        structure = 4 * p.GROMOV_STRUCTURE / p.GROMOV_ENTROPY * (sites * a) @ plan @ profiles
        u, kernel, v = sinkhorn(fixed + structure + potential, a, b, 1, potential, p.GROMOV_STEPS)
        plan = u[:, None] * kernel * v
    return plan


def _hops(distance: Floats) -> Floats:
    """Path lengths in the graph of nearest neighbours, scaled to at most 1."""
    near, _ = neighbours(distance, p.GROMOV_NEIGHBOURS)
    hops = shortest_path(averaging(near, np.ones(near.shape), len(near)), directed=False, unweighted=True)
    return np.minimum(hops / hops[np.isfinite(hops)].max(), 1).astype(np.float32)
