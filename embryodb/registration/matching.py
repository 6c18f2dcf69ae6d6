"""Soft matches of nuclei to candidate cells, whose positions are predicted with Student's t errors."""

from dataclasses import dataclass
from functools import cached_property
from math import gamma, pi

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from embryodb.core.lineage import Floats, Ints
from embryodb.registration.kernels import invert, likeliest, mahalanobis

CANDIDATES = 12  # for each nucleus
LEAST = 0.02  # the probability of the least candidate that is kept
TAIL, WIDTH = 7, 5.5  # the degrees of freedom, and the squared scale
PEAK = gamma((TAIL + 3) / 2) / gamma(TAIL / 2) / (WIDTH * pi) ** 1.5


@dataclass(frozen=True)
class Matching:
    near: Ints  # (n, k): each nucleus's candidates, as places in a template
    pair: Floats  # (n, k): their probabilities
    squared: Floats  # (n, k): their squared Mahalanobis distances
    alive: Floats  # (m,): the probability that each candidate is alive
    log_z: float  # the log of the sum of all matchings' odds

    @cached_property
    def grip(self) -> Floats:
        """How hard each pair pulls, if it is right. A far one is let go."""
        return (TAIL + 3) / (WIDTH + self.squared)

    def by_cell(self, values: Floats) -> Floats:
        return np.asarray(np.bincount(self.near.ravel(), values.ravel(), len(self.alive)), float)

    def matrix(self) -> sparse.csr_array:
        """The probabilities, as nuclei by candidates."""
        starts = np.arange(0, self.near.size + 1, self.near.shape[1])
        shape = len(self.near), len(self.alive)
        return sparse.csr_array((self.pair.flatten(), self.near.flatten(), starts), shape)


class Spread:
    """The uncertainty of each candidate's predicted position, from (m, 3, 3) covariances."""

    def __init__(self, covariance: Floats):
        self.covariance = covariance
        self.precision, determinant = invert(covariance)
        self.peak = PEAK / np.sqrt(determinant)

    def candidates(self, points: Floats, expected: Floats, prior: Floats) -> Ints:
        """The likeliest cells for each nucleus. These are not the nearest, as spreads differ."""
        handicap = (self.peak * prior) ** (-2 / (TAIL + 3))
        pool = KDTree(expected).query(points, 32)[1] if len(expected) > 2000 else np.zeros((0, 0), int)
        near = np.empty((len(points), min(CANDIDATES, len(expected))), int)
        likeliest(points, pool, expected, self.precision * handicap[:, None, None], WIDTH * handicap, near)
        return near

    def density(self, points: Floats, near: Ints, expected: Floats, scale: Floats) -> tuple[Floats, Floats]:
        """The density of each nucleus under its candidates times their `scale`, and the squared distances."""
        squared = mahalanobis(points, near, expected, self.precision)
        closeness = WIDTH / (WIDTH + squared)
        return (self.peak * scale).take(near) * closeness ** ((TAIL + 3) / 2), squared


def consistent(chances: sparse.csr_array, subtree_end: Ints) -> Ints:
    """Take matches from the likeliest down, where neither the nucleus nor any of the cell's line is taken."""
    pairs = chances.tocoo()
    order = np.argsort(-pairs.data, kind="stable")[: np.count_nonzero(pairs.data >= LEAST)]
    chosen, taken = np.full(chances.shape[0], -1), np.zeros(len(subtree_end), bool)
    for nucleus, cell in zip(pairs.row[order].tolist(), pairs.col[order].tolist(), strict=True):
        if chosen[nucleus] < 0 and not taken[clone := slice(cell, subtree_end[cell])].any():
            chosen[nucleus], taken[clone] = cell, True
    return chosen
