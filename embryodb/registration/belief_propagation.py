"""Soft matches of nuclei to candidate cells, by belief propagation (Williams and Lau 2014).

Nucleus `i` may be the candidate `near[i, k]`, whose position is predicted with Student's t errors.
"""

from dataclasses import dataclass
from functools import cached_property
from math import gamma, pi

import numpy as np
from numba import njit
from scipy import sparse
from scipy.spatial import KDTree

from embryodb.core.lineage import Floats, Ints
from embryodb.registration.parameters import CANDIDATES, LEAST_PROBABILITY, STUDENT_FREEDOM, STUDENT_SCALE

EXPONENT = (STUDENT_FREEDOM + 3) / 2
PEAK = gamma(EXPONENT) / gamma(STUDENT_FREEDOM / 2) / (STUDENT_SCALE * pi) ** 1.5
MANY_CELLS, SHORTLIST = 2000, 32  # among so many cells, candidates are chosen from the nearest few
EPSILON = 1e-12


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
        scale = (self.peak * prior) ** (-1 / EXPONENT)
        many = len(expected) > MANY_CELLS
        pool = KDTree(expected).query(points, SHORTLIST)[1] if many else np.zeros((0, 0), int)
        near = np.empty((len(points), min(CANDIDATES, len(expected))), int)
        likeliest(points, pool, expected, self.precision * scale[:, None, None], STUDENT_SCALE * scale, near)
        return near

    def density(self, points: Floats, near: Ints, expected: Floats, scale: Floats) -> tuple[Floats, Floats]:
        """The density of each nucleus under its candidates times their `scale`, and the squared distances."""
        squared = mahalanobis(points, near, expected, self.precision)
        return (self.peak * scale).take(near) * (1 + squared / STUDENT_SCALE) ** -EXPONENT, squared


def consistent(probabilities: sparse.csr_array, subtree_end: Ints) -> Ints:
    """Take matches from the likeliest down, where neither the nucleus nor any of the cell's line is taken."""
    pairs = probabilities.tocoo()
    order = np.argsort(-pairs.data, kind="stable")[: np.count_nonzero(pairs.data >= LEAST_PROBABILITY)]
    chosen, taken = np.full(probabilities.shape[0], -1), np.zeros(len(subtree_end), bool)
    for nucleus, cell in zip(pairs.row[order].tolist(), pairs.col[order].tolist(), strict=True):
        if chosen[nucleus] < 0 and not taken[clone := slice(cell, subtree_end[cell])].any():
            chosen[nucleus], taken[clone] = cell, True
    return chosen


@njit(cache=True, error_model="numpy")
def invert(blocks: Floats) -> tuple[Floats, Floats]:
    """The inverse and the determinant of each 3 x 3 block."""
    inverse, determinant = np.empty(blocks.shape), np.empty(len(blocks))
    for j in range(len(blocks)):
        total = 0.0
        for a in range(3):
            for b in range(3):
                c, d, e, f = (b + 1) % 3, (b + 2) % 3, (a + 1) % 3, (a + 2) % 3
                inverse[j, a, b] = blocks[j, c, e] * blocks[j, d, f] - blocks[j, c, f] * blocks[j, d, e]
            total += blocks[j, 0, a] * inverse[j, a, 0]
        determinant[j] = total
        for a in range(3):
            for b in range(3):
                inverse[j, a, b] /= total
    return inverse, determinant


@njit(cache=True, fastmath=True)
def likeliest(points: Floats, pool: Ints, mean: Floats, precision: Floats, floor: Floats, near: Ints) -> None:
    """Fill `near` with each nucleus's candidates of least `floor` plus squared distance, best first.

    They are chosen from the nucleus's row of `pool` or, if that has no rows, from all.
    """
    last, size = near.shape[1] - 1, pool.shape[1] if len(pool) else len(mean)
    terms = np.empty((10, len(mean)), np.float32)
    for j in range(len(mean)):
        terms[0, j], terms[1, j], terms[2, j], terms[3, j] = mean[j, 0], mean[j, 1], mean[j, 2], floor[j]
        for term, (a, b) in enumerate(((0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2))):
            terms[4 + term, j] = precision[j, a, b] * (1 if a == b else 2)
    t = np.empty((10, size), np.float32) if len(pool) else terms
    cost, least = np.empty(size, np.float32), np.empty(last + 1, np.float32)
    for i in range(len(points)):
        for k in range(size if len(pool) else 0):
            for term in range(10):
                t[term, k] = terms[term, pool[i, k]]
        u, v, w = np.float32(points[i, 0]), np.float32(points[i, 1]), np.float32(points[i, 2])
        for k in range(size):
            x, y, z = u - t[0, k], v - t[1, k], w - t[2, k]
            cost[k] = t[3, k] + x * (x * t[4, k] + y * t[7, k] + z * t[8, k])
            cost[k] += y * (y * t[5, k] + z * t[9, k]) + z * z * t[6, k]
        least[:], near[i] = np.finfo(np.float32).max, 0
        for k in range(size):
            if cost[k] < least[last]:
                place = last
                while place and least[place - 1] > cost[k]:
                    least[place], near[i, place] = least[place - 1], near[i, place - 1]
                    place -= 1
                least[place], near[i, place] = cost[k], pool[i, k] if len(pool) else k


@njit(cache=True, fastmath=True)
def mahalanobis(points: Floats, near: Ints, mean: Floats, precision: Floats) -> Floats:
    """The squared distance of each nucleus from each of its candidates, in the candidate's metric."""
    squared = np.empty(near.shape)
    for i in range(len(near)):
        for k in range(near.shape[1]):
            j, total = near[i, k], 0.0
            for a in range(3):
                for b in range(3):
                    total += (points[i, a] - mean[j, a]) * precision[j, a, b] * (points[i, b] - mean[j, b])
            squared[i, k] = total
    return squared


@njit(cache=True, fastmath=True)
def summed_offsets(points: Floats, near: Ints, mean: Floats, weight: Floats) -> Floats:
    """For each candidate, the weighted sum of the offsets of nuclei from it."""
    total = np.zeros(mean.shape)
    for i in range(len(near)):
        for k in range(near.shape[1]):
            for a in range(3):
                total[near[i, k], a] += weight[i, k] * (points[i, a] - mean[near[i, k], a])
    return total


@njit(cache=True, error_model="numpy", fastmath=True)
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
    count, cells = len(near), len(mother)
    to_cell, pair, to_nucleus = np.empty(near.shape), np.zeros(near.shape), np.empty(near.shape)
    alone, below, whole = np.empty(cells), np.empty(cells), np.empty(cells)
    alive, onward = np.empty(cells), np.empty(cells)
    total = np.empty(count)
    for i in range(count):
        for k in range(near.shape[1]):
            to_nucleus[i, k] = min(odds[i, k], 1.0) / 4
    log_z = 0.0
    for turn in range(rounds):
        for j in range(cells):
            alone[j], below[j] = missed[j], 1.0
        for i in range(count):
            total[i] = 1.0
            for k in range(near.shape[1]):
                total[i] += to_nucleus[i, k]
            for k in range(near.shape[1]):
                to_cell[i, k] = 1 / max(total[i] - to_nucleus[i, k], 1.0)
                alone[near[i, k]] += odds[i, k] * to_cell[i, k]
        for j in range(cells - 1, -1, -1):
            whole[j] = (1 - ended[j]) * alone[j] + ended[j] * below[j]
            if mother[j] >= 0:
                below[mother[j]] *= whole[j]
        log_z = 0.0
        for j in range(cells):
            tree = 1 - born[j] + born[j] * whole[j]
            reached = onward[mother[j]] if mother[j] >= 0 else born[j] * whole[j] / tree
            alive[j] = reached * (1 - ended[j]) * alone[j] / whole[j]
            onward[j] = max(reached - alive[j], 0.0)
            alone[j] = alive[j] / alone[j]
            if mother[j] < 0 and turn == rounds - 1:
                log_z += np.log(tree)
        for i in range(count):
            for k in range(near.shape[1]):
                share = alone[near[i, k]] * odds[i, k]
                to_nucleus[i, k] = share / max(1 - share * to_cell[i, k], EPSILON)
    for i in range(count):
        total[i], overlap = 1.0, 1.0
        for k in range(near.shape[1]):
            total[i] += to_nucleus[i, k]
            overlap *= 1 + to_nucleus[i, k] * to_cell[i, k]
        log_z += np.log(total[i] / overlap)
        for k in range(near.shape[1]):
            pair[i, k] = to_nucleus[i, k] / total[i]
    return pair, alive, log_z
