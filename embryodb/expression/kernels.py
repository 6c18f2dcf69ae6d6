"""Compiled passes over a forest whose parents come before their children.

A node's `step` indexes `matrices`, the 2 by 2 transitions from its parent's state to its own; at a root both
rows are the prior. With two states, one ratio of on to off is a whole message.
"""

import numpy as np
from numba import njit

from embryodb.lineage.model import Floats, Ints

BOUND = 1e100  # on a ratio, which many children or a long certain chain would overflow


@njit(cache=True, error_model="numpy")
def gather(parent: Ints, step: Ints, matrices: Floats, ratio: Floats, best: bool) -> None:
    """Multiply each node's likelihood ratio by its subtree's: over all histories, or of the `best` ones."""
    for node in range(len(parent) - 1, -1, -1):
        own = ratio[node] = min(max(ratio[node], 1 / BOUND), BOUND)
        if parent[node] >= 0:
            k = step[node]
            a, b, c, d = (
                matrices[k, 0, 0],
                matrices[k, 0, 1] * own,
                matrices[k, 1, 0],
                matrices[k, 1, 1] * own,
            )
            message = max(c, d) / max(a, b) if best else (c + d) / (a + b)
            ratio[parent[node]] *= message


@njit(cache=True, error_model="numpy")
def spread(
    parent: Ints, step: Ints, matrices: Floats, ratio: Floats, on: Floats, slope: Floats, pairs: Floats
) -> None:
    """From gathered ratios, fill P(on) and P(on | parent on) - P(on | parent off), and count state pairs."""
    for node in range(len(parent)):
        k = step[node]
        rise, stay = matrices[k, 0, 1] * ratio[node], matrices[k, 1, 1] * ratio[node]
        rise, stay = rise / (rise + matrices[k, 0, 0]), stay / (stay + matrices[k, 1, 0])
        above = on[parent[node]] if parent[node] >= 0 else 0.0
        slope[node] = stay - rise
        on[node] = rise + above * (stay - rise)
        pairs[k, 0, 0] += (1 - above) * (1 - rise)
        pairs[k, 0, 1] += (1 - above) * rise
        pairs[k, 1, 0] += above * (1 - stay)
        pairs[k, 1, 1] += above * stay


@njit(cache=True, error_model="numpy")
def choose(parent: Ints, step: Ints, matrices: Floats, ratio: Floats, bar: Floats, state: Ints) -> None:
    """From gathered ratios, turn each node on where its odds, given its parent's state, pass `bar`."""
    for node in range(len(parent)):
        above = state[parent[node]] if parent[node] >= 0 else np.int8(0)
        k = step[node]
        state[node] = matrices[k, above, 1] * ratio[node] > matrices[k, above, 0] * bar[node]


@njit(cache=True, error_model="numpy")
def accumulate(parent: Ints, values: Floats) -> None:
    """Replace each value by the sum from the root to its node."""
    for node in range(len(parent)):
        if parent[node] >= 0:
            values[node] += values[parent[node]]


@njit(cache=True, error_model="numpy")
def reach(parent: Ints, step: Ints, memory: Floats, values: Floats) -> None:
    """Give each node the greatest value in its tree, each scaled by the `memory` of the steps between."""
    for node in range(len(parent) - 1, -1, -1):
        if parent[node] >= 0:
            values[parent[node]] = max(values[parent[node]], values[node] * memory[step[node]])
    for node in range(len(parent)):
        if parent[node] >= 0:
            values[node] = max(values[node], values[parent[node]] * memory[step[node]])
