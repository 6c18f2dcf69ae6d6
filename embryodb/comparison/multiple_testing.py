"""False discovery rates, for a flat family of tests and for cells within clades."""

import numpy as np

from embryodb.comparison import parameters
from embryodb.core.lineage import Floats, Ints


def benjamini_hochberg(p: Floats, weight: Floats | None = None) -> Floats:
    """Adjusted p-values, optionally weighted (Genovese et al. 2006), and never below p. NaN stays NaN."""
    q, tested = np.full(len(p), np.nan), np.flatnonzero(np.isfinite(p))
    if len(tested):
        scaled = p[tested] if weight is None else p[tested] * weight[tested].mean() / weight[tested]
        order = np.argsort(-scaled, kind="stable")
        q[tested[order]] = np.minimum.accumulate(scaled[order] * len(order) / np.arange(len(order), 0, -1))
    return np.clip(q, p, 1)


def simes(p: Floats) -> float:
    """The p-value of the hypothesis that all of these hold."""
    return float(np.fmin.reduce(benjamini_hochberg(p), initial=np.nan))


def strongest_clade(parent: Ints, clade_p: Floats, size: Floats) -> Ints:
    """For each cell of a forest in pre-order, the clade around it with the least p for its size, or -1."""
    merit = np.append(np.nan_to_num(clade_p / size.clip(1), nan=np.inf), np.inf).tolist()
    best = [-1] * (len(parent) + 1)
    for cell, mother in enumerate(parent.tolist()):
        best[cell] = cell if merit[cell] < merit[best[mother]] else best[mother]
    return np.array(best[:-1], int)


def stagewise_q(p: Floats, weight: Floats, clade: Ints, clade_q: Floats) -> Floats:
    """Cells' adjusted p-values, where a part of the error rate goes to screening their clades first.

    A cell is a discovery among all cells, or else among those of a clade that is itself a discovery.
    """
    screened, share = np.full(len(p), np.nan), parameters.SCREENING_SHARE
    for top in np.flatnonzero(clade_q < share):
        inside = np.flatnonzero(clade == top)
        screened[inside] = np.maximum(
            benjamini_hochberg(p[inside], weight[inside]) / (1 - share), clade_q[top] / share
        )
    return np.fmin(benjamini_hochberg(p, weight) / (1 - share), screened).clip(max=1)
