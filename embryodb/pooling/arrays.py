"""Small array routines that the steps of pooling share."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.spatial import KDTree

from embryodb.lineage.model import Floats, Ints


def sums(group: Ints, values: Floats, count: int) -> Floats:
    """The sum of `values`, along their first axis, in each of `count` groups."""
    columns = values.reshape(len(values), int(np.prod(values.shape[1:]))).T
    totals = [np.bincount(group, column, count) for column in columns]
    return np.stack(totals, axis=1, dtype=float).reshape(count, *values.shape[1:])


def means(group: Ints, values: Floats, count: int) -> Floats:
    """The mean of the finite `values` in each group; NaN where there is none."""
    known = np.isfinite(values)
    with np.errstate(invalid="ignore"):
        return np.bincount(group[known], values[known], count) / np.bincount(group[known], minlength=count)


def squares(vectors: Floats) -> Floats:
    """Squared lengths along the last axis."""
    return np.einsum("...i,...i->...", vectors, vectors)


def cosines(one: Floats, other: Floats) -> Floats:
    return np.einsum("ni,ni->n", one, other) / np.sqrt(squares(one) * squares(other) + 1e-300)


def spans(start: Ints, stop: Ints) -> tuple[Ints, Ints]:
    """Every integer of each range, and the range that it is from: (which, integer)."""
    size = np.maximum(stop - start, 0)
    which = np.repeat(np.arange(len(size)), size)
    return which, np.arange(len(which)) + (start - np.cumsum(size) + size)[which]


def nearest(rising: Floats, values: Floats) -> Ints:
    """The index of the entry nearest each value."""
    return np.rint(np.interp(values, rising, np.arange(len(rising)))).astype(int)


def greedy(cost: Floats, *uses: Ints) -> Ints:
    """The candidates kept, cheapest first, when no number in `uses` may serve two. `~` makes a second kind."""
    order = np.argsort(cost, kind="stable")
    kept, used = [], set[int]()
    for index, numbers in zip(order.tolist(), np.column_stack(uses)[order].tolist(), strict=True):
        if used.isdisjoint(numbers):
            kept.append(index)
            used.update(numbers)
    return np.array(kept, int)


def assigned(gain: Floats, left: Ints, right: Ints) -> np.ndarray:
    """Which of the candidates, all different and gainful, make the one-to-one assignment of most gain."""
    if not len(gain):
        return np.zeros(0, bool)
    row, column = (np.unique(side, return_inverse=True)[1] for side in (left, right))
    spare = np.arange(row.max() + 1)  # a column of its own lets each row stay unassigned
    where = np.r_[row, spare], np.r_[column, column.max() + 1 + spare]
    gains = csr_array((np.r_[gain + 1, np.ones(len(spare))], where))
    return min_weight_full_bipartite_matching(gains, maximize=True)[1][row] == column


def ranks(group: Ints, merit: np.ndarray) -> Ints:
    """Each entry's place in its group, from 0 for the most merit."""
    order = np.lexsort((-merit, group))
    found = np.empty(len(group), int)
    found[order] = np.arange(len(group)) - np.searchsorted(group[order], group[order])
    return found


def best_of(group: Ints, merit: np.ndarray) -> Ints:
    """The index of the entry with most merit in each group."""
    return np.flatnonzero(ranks(group, merit) == 0)


def spacing_of(points: Floats) -> float:
    """The typical distance from a point to its third nearest neighbour; NaN for a single point.

    The very nearest is often a sister that was just born, or a false detection.
    """
    if len(points) < 2:
        return np.nan
    sample = points[:: len(points) // 500 + 1]
    distance = KDTree(points).query(sample, [min(4, len(points))])[0]
    return float(np.median(distance)) or np.nan


def filled(at: np.ndarray, known_at: np.ndarray, values: Floats) -> Floats:
    """Interpolate between those `values` that are not NaN; 1 if all are."""
    known = np.isfinite(values)
    return np.interp(at, known_at[known], values[known]) if known.any() else np.ones(len(at))
