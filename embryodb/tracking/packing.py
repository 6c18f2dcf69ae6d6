"""Solve a large integer program in pieces, so that its time grows no faster than its size."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from embryodb.core.ilp import choose_with_gap
from embryodb.core.lineage import Floats, Ints

WINDOW = 3000  # the most variables that are settled at a time
OVERLAP = 1000  # and the later ones that are solved along with them


def pack(
    gain: Floats, matrix: sparse.sparray, limits: Floats, when: Ints, seconds: float
) -> tuple[np.ndarray, float]:
    """The most gainful choice with `matrix @ choice <= limits`, and how much gain the time limit may have cost.

    Independent components are solved apart, and one that is very large in overlapping windows of `when`.
    A variable with a negative entry must be no later than the others of that row.
    """
    rows = sparse.csr_array(matrix)
    binding = rows.maximum(0).sum(axis=1) > limits
    columns, limits = rows[binding].tocsc(), limits[binding]
    bound = np.diff(columns.indptr) > 0
    chosen, shortfall = ~bound & (gain > 0), 0.0
    part = connected_components(abs(columns).T @ abs(columns), directed=False)[1]
    queue = np.lexsort((when, part))
    queue = queue[bound[queue]]
    while len(queue):
        kept = seen = len(queue)
        if len(queue) > WINDOW:
            whole = int(np.searchsorted(part[queue[:WINDOW]], part[queue[WINDOW]]))
            kept, seen = (whole, whole) if whole else (WINDOW, WINDOW + OVERLAP)
        window = columns[:, queue[:seen]].tocsr()
        used = np.diff(window.indptr) > 0
        picked, gap = choose_with_gap(-gain[queue[:seen]], window[used], -np.inf, limits[used], seconds)
        picked[kept:] = False
        chosen[queue[:seen][picked]] = True
        limits, queue, shortfall = limits - window @ picked.astype(float), queue[kept:], shortfall + gap
    return chosen, shortfall
