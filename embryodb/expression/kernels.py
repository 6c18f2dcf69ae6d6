"""Compiled passes over a forest whose parents come before their children.

A node's `step` indexes `matrices`, the 2 by 2 transitions from its parent's state to its own; at a root both
rows are the prior. With two states, one ratio of on to off is a whole message.
"""

import numpy as np
from numba import njit

from embryodb.core.lineage import Floats, Ints

BOUND = 1e60  # on a ratio, which many children or a long certain chain would overflow


@njit(cache=True, error_model="numpy")
def gather(parent: Ints, step: Ints, matrices: Floats, ratio: Floats, best: bool) -> None:
    """Multiply each node's likelihood ratio by its subtree's: over all histories, or of the `best` ones."""
    off = on = 1.0  # along a chain the message stays a pair, so that no step waits for a division
    for node in range(len(parent) - 1, -1, -1):
        at = np.uint64(node)
        on *= min(max(ratio[at], 1 / BOUND), BOUND)
        ratio[at] = on / off
        k = np.uint64(step[at])
        a, b = matrices[k, 0, 0] * off, matrices[k, 0, 1] * on
        c, d = matrices[k, 1, 0] * off, matrices[k, 1, 1] * on
        off, on = (max(a, b), max(c, d)) if best else (a + b, c + d)
        if parent[at] != node - 1 or not 1 / BOUND < on + off < BOUND:
            if parent[at] >= 0:
                ratio[parent[at]] *= on / off
            off = on = 1.0


@njit(cache=True, error_model="numpy")
def spread(parent: Ints, step: Ints, matrices: Floats, ratio: Floats, on: Floats, pairs: Floats) -> None:
    """From gathered ratios, fill in P(on), and replace each ratio by P(on | parent on) - P(on | parent off).

    Expected pairs of states are added to `pairs`, unless it is empty.
    """
    above = 0.0
    for node in range(len(parent)):
        at = np.uint64(node)
        if parent[at] != node - 1:
            above = on[parent[at]] if parent[at] >= 0 else 0.0
        k = np.uint64(step[at])
        rise, stay = matrices[k, 0, 1] * ratio[at], matrices[k, 1, 1] * ratio[at]
        rise, stay = rise / (rise + matrices[k, 0, 0]), stay / (stay + matrices[k, 1, 0])
        if len(pairs):
            pairs[k, 0, 0] += (1 - above) * (1 - rise)
            pairs[k, 0, 1] += (1 - above) * rise
            pairs[k, 1, 0] += above * (1 - stay)
            pairs[k, 1, 1] += above * stay
        ratio[at] = stay - rise
        above = on[at] = rise + above * (stay - rise)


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
