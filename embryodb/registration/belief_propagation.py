"""Soft matches of nuclei to candidate cells, by belief propagation (Williams and Lau 2014).

Nucleus `i` may be the candidate `near[i, k]`, whose position is predicted with Student's t errors.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from math import gamma, log, pi
from typing import Any

import numpy as np
from numba import njit
from scipy import sparse
from scipy.spatial import KDTree

from embryodb.core.arrays import Floats, Ints
from embryodb.core.parallel import cores
from embryodb.registration.parameters import CANDIDATES, LEAST_PROBABILITY, STUDENT_FREEDOM, STUDENT_SCALE

EXPONENT = (STUDENT_FREEDOM + 3) / 2
PEAK = gamma(EXPONENT) / gamma(STUDENT_FREEDOM / 2) / (STUDENT_SCALE * pi) ** 1.5
MANY_CELLS, SHORTLIST = 2000, 24  # among so many cells, candidates are chosen from the nearest few
EPSILON = 1e-12
UPPER = np.triu_indices(3)

# Compiling takes time for each line, and far more for allocation. So kernels are loops that fill their arguments.
compiled: Callable[..., Any] = partial(
    njit, cache=True, nogil=True, fastmath=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False
)


@dataclass(frozen=True)
class Matching:
    near: Ints  # (n, k): each nucleus's candidates, as places in a template
    pair: Floats  # (n, k): their probabilities
    squared: Floats  # (n, k): their squared Mahalanobis distances
    alive: Floats  # (m,): the probability that each candidate is alive
    log_z: float  # the log of the sum of all matchings' odds

    @cached_property
    def robust_weight(self) -> Floats:
        """Of each pair, if it is right: Student's t lets a far one go."""
        return 2 * EXPONENT / (STUDENT_SCALE + self.squared)

    def by_cell(self, values: Floats) -> Floats:
        return np.asarray(np.bincount(self.near.ravel(), values.ravel(), len(self.alive)), float)

    def matrix(self) -> sparse.csr_array:
        """The probabilities, as nuclei by candidates."""
        starts = np.arange(0, self.near.size + 1, self.near.shape[1])
        shape = len(self.near), len(self.alive)
        return sparse.csr_array((self.pair.flatten(), self.near.flatten(), starts), shape)


class Predictive:
    """The distribution of each candidate about its predicted position, from (m, 3, 3) covariances."""

    def __init__(self, covariance: Floats):
        self.covariance = covariance
        self.precision, determinant = invert(covariance)
        self.peak = PEAK / np.sqrt(determinant)

    def candidates(self, points: Floats, expected: Floats, prior: Floats) -> Ints:
        """The likeliest cells for each nucleus. These are not the nearest, as covariances differ."""
        # The density falls with a quadratic in position, whose coefficients are each cell's.
        pull = np.einsum("mab,mb->ma", self.precision, expected)
        square = self.precision[:, *UPPER] * (2 - np.eye(3))[UPPER]
        terms = np.column_stack([square, -2 * pull, np.vecdot(pull, expected) + STUDENT_SCALE])
        terms *= (self.peak * prior)[:, None] ** (-1 / EXPONENT)
        powers = np.column_stack([points[:, UPPER[0]] * points[:, UPPER[1]], points, np.ones(len(points))])
        if len(expected) <= MANY_CELLS:
            return _least(powers @ terms.T)
        pool = KDTree(expected, balanced_tree=False).query(points, SHORTLIST, workers=cores())[1]
        return np.take_along_axis(pool, _least(np.einsum("nkt,nt->nk", terms.take(pool, 0), powers)), 1)

    def density(self, points: Floats, near: Ints, expected: Floats, scale: Floats) -> tuple[Floats, Floats]:
        """The density of each nucleus under its candidates times their `scale`, and the squared distances."""
        density, squared = np.empty((2, *near.shape))
        _student(points, near, expected, self.precision, self.peak * scale, density, squared)
        return density, squared


def _least(cost: Floats) -> Ints:
    """The columns of each row's least few costs, in order. The last bits of a cost carry its column."""
    keys = cost.astype(np.float32).view(np.int32)  # positive floats sort like their bits
    width = cost.shape[1]
    count, last_bits = min(CANDIDATES, width), 2 ** width.bit_length() - 1
    keys &= ~last_bits
    keys |= np.arange(width, dtype=np.int32)
    keys.partition(count - 1)
    return (np.sort(keys[:, :count]) & last_bits).astype(int)


def consistent(probabilities: sparse.csr_array, subtree_end: Ints) -> Ints:
    """Take matches from the likeliest down, where neither the nucleus nor any of the cell's line is taken."""
    pairs = probabilities.tocoo()
    order = np.argsort(-pairs.data, kind="stable")[: np.count_nonzero(pairs.data >= LEAST_PROBABILITY)]
    chosen, taken = np.full(probabilities.shape[0], -1), bytearray(len(subtree_end))
    for nucleus, cell in zip(pairs.row[order].tolist(), pairs.col[order].tolist(), strict=True):
        if chosen[nucleus] < 0 and taken.find(1, cell, subtree_end[cell]) < 0:
            chosen[nucleus], taken[cell : subtree_end[cell]] = cell, b"\1" * (subtree_end[cell] - cell)
    return chosen


def invert(blocks: Floats) -> tuple[Floats, Floats]:
    """The inverse and the determinant of each 3 x 3 block."""
    inverse = np.empty(blocks.shape)
    _adjugate(blocks, inverse)
    determinant = np.vecdot(blocks[:, 0], inverse[:, :, 0])
    return inverse / determinant[:, None, None], determinant


@compiled
def _adjugate(blocks: Floats, found: Floats) -> None:
    for j in range(len(blocks)):
        for a in range(3):
            for b in range(3):
                c, d, e, f = (b + 1) % 3, (b + 2) % 3, (a + 1) % 3, (a + 2) % 3
                found[j, a, b] = blocks[j, c, e] * blocks[j, d, f] - blocks[j, c, f] * blocks[j, d, e]


@compiled
def _student(
    points: Floats,
    near: Ints,
    mean: Floats,
    precision: Floats,
    peak: Floats,
    density: Floats,
    squared: Floats,
) -> None:
    for i in range(len(near)):
        for k in range(near.shape[1]):
            j, total = near[i, k], 0.0
            for a in range(3):
                for b in range(3):
                    total += (points[i, a] - mean[j, a]) * precision[j, a, b] * (points[i, b] - mean[j, b])
            squared[i, k] = total
            density[i, k] = peak[j] / (1 + total / STUDENT_SCALE) ** EXPONENT


def summed_offsets(points: Floats, near: Ints, mean: Floats, weight: Floats) -> Floats:
    """For each candidate, the weighted sum of the offsets of nuclei from it."""
    values = weight, *(weight * axis[:, None] for axis in points.T)
    mass, *totals = (np.bincount(near.ravel(), each.ravel(), len(mean)) for each in values)
    return np.column_stack(totals) - mass[:, None] * mean


def propagate(
    odds: Floats, near: Ints, mother: Ints, born: Floats, ended: Floats, missed: Floats, rounds: int
) -> tuple[Floats, Floats, float]:
    """Belief propagation over matchings in which a cell and its descendant are never both there.

    Args:
        odds: The likelihood of each pair, over that of the nucleus being spurious.
        mother, born, ended: As in `Template`.
        missed: The probability that a living cell has no nucleus.

    Returns:
        The probability of each pair, that of each cell being alive, and Bethe's log partition function.
    """
    pair, by_cell = np.minimum(odds, 1) / 4, np.empty((5, len(mother)))
    log_z = _pass_messages(
        odds, near, mother, born, ended, missed, rounds, pair, np.empty(near.shape), *by_cell
    )
    return pair, by_cell[0], log_z


@compiled
def _pass_messages(
    odds: Floats, near: Ints, mother: Ints, born: Floats, ended: Floats, missed: Floats, rounds: int,
    to_nucleus: Floats, to_cell: Floats, alive: Floats, alone: Floats, below: Floats, whole: Floats, onward: Floats,
) -> float:  # fmt: skip
    """`to_nucleus` holds the first messages, and in the end the probabilities."""
    count, width = near.shape
    cells, log_z = len(mother), 0.0
    for turn in range(rounds):
        for j in range(cells):
            alone[j] = missed[j]
            below[j] = 1.0
        for i in range(count):
            total = 1.0
            for k in range(width):
                total += to_nucleus[i, k]
            for k in range(width):
                message = 1 / max(total - to_nucleus[i, k], 1.0)
                to_cell[i, k] = message
                alone[near[i, k]] += odds[i, k] * message
        for j in range(cells - 1, -1, -1):
            whole[j] = (1 - ended[j]) * alone[j] + ended[j] * below[j]
            if mother[j] >= 0:
                below[mother[j]] *= whole[j]
        for j in range(cells):
            above, own = mother[j], whole[j]
            tree = 1 - born[j] + born[j] * own
            reached = onward[above] if above >= 0 else born[j] * own / tree
            share = reached * (1 - ended[j]) / own
            alive[j] = share * alone[j]
            onward[j] = max(reached - alive[j], 0.0)
            alone[j] = share
            if above < 0 and turn == rounds - 1:
                log_z += log(tree)
        for i in range(count):
            for k in range(width):
                share = alone[near[i, k]] * odds[i, k]
                to_nucleus[i, k] = share / max(1 - share * to_cell[i, k], EPSILON)
    for i in range(count):
        total, overlap = 1.0, 1.0
        for k in range(width):
            total += to_nucleus[i, k]
            overlap *= 1 + to_nucleus[i, k] * to_cell[i, k]
        log_z += log(total / overlap)
        for k in range(width):
            to_nucleus[i, k] /= total
    return log_z
