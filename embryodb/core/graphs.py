"""Connected components and matchings, in graphs given as lists of edges."""

import numpy as np
import scipy  # loads its subpackages when they are first used

from embryodb.core.arrays import Flags, Floats, Ints

GAIN_STEPS = 1e6


def components(count: int, one: Ints, other: Ints) -> Ints:
    """For each of `count` nodes, the number from 0 of the set that the edges connect it to."""
    graph = scipy.sparse.coo_array((np.ones(len(one), bool), (one, other)), shape=(count, count))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def greedy(cost: Floats, *uses: Ints) -> Ints:
    """The candidates kept, cheapest first, when no number in `uses` may serve two. `~` makes a second kind."""
    order = np.argsort(cost, kind="stable")
    kept, used = [], set[int]()
    for index, numbers in zip(order.tolist(), np.column_stack(uses)[order].tolist(), strict=True):
        if used.isdisjoint(numbers):
            kept.append(index)
            used.update(numbers)
    return np.array(kept, int)


def assigned(gain: Floats, left: Ints, right: Ints, *, everyone: bool = False) -> Flags:
    """Which of the edges, all different, make the one-to-one assignment of most gain.

    Args:
        everyone: Assign every left node, even at a loss. The edges must allow that.
    """
    if not len(gain):
        return np.zeros(0, bool)
    row, column = (np.unique(side, return_inverse=True)[1] for side in (left, right))
    gain = gain - gain.min() if everyone else gain.clip(-abs(gain.max()) or -1)
    # Whole numbers, because rounding errors can keep the solver from ending. Zero would mean no edge.
    steps, least = np.rint(gain * (GAIN_STEPS / (abs(gain).max() or 1))), GAIN_STEPS + 1
    spare = np.arange(0 if everyone else row.max() + 1)  # a column of its own lets a row stay unassigned
    where = np.r_[row, spare], np.r_[column, column.max() + 1 + spare]
    graph = scipy.sparse.csr_array((np.r_[steps, np.zeros(len(spare))] + least, where))
    return scipy.sparse.csgraph.min_weight_full_bipartite_matching(graph, maximize=True)[1][row] == column


def edge_keys(edges: Ints) -> Ints:
    """One number for each of (2, k) edges, in the order of source and then target."""
    return (edges[0].astype(np.int64) << 32) + edges[1]


def keyed_edges(keys: Ints) -> Ints:
    """The inverse of `edge_keys`."""
    return np.stack([keys >> 32, keys & 0xFFFFFFFF])


def unique_edges(edges: Ints) -> Ints:
    """The different ones of (2, k) edges, sorted, without those that have an end of -1."""
    ordered = np.sort(edge_keys(edges)[(edges[0] >= 0) & (edges[1] >= 0)])
    return keyed_edges(ordered[np.diff(ordered, prepend=-1) > 0])


def equal_pairs(values: Ints) -> Ints:
    """(2, k): every two indices of a sorted array that hold the same value."""
    found = [np.zeros((2, 0), np.int64)]
    first = np.arange(len(values))
    while len(first := first[first + len(found) < len(values)]):
        first = first[values[first] == values[first + len(found)]]
        found.append(np.stack([first, first + len(found)]))
    return np.hstack(found)
