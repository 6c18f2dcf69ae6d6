"""Entropic unbalanced optimal transport onto a smooth field of expression.

Two steps alternate. The field at a site is the mean embedding that the plan brings to its neighbours. The plan is the
transport that maximises, with r the reliability of the sequenced cells,

    markers:   MARKER_WEIGHT / (1 - r) * <site's markers, profile's markers>
    field:     + Weights.field * r / (1 - r) * smoothness * cos(field, profile's embedding)
    age:       - (site's time - profile's age)^2 / (2 AGE_ERROR^2)
    mass:      - Weights.mass * r / (1 - r) * KL(mass used of each profile, its mass)
    entropy:   - KL(plan, independent masses)

The neighbourhoods narrow as it goes. This has local optima, in which the embryo is flipped or folded, so a coarse
problem is solved from several starts. Those that agree are one arrangement, which is then refined at full size.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from embryodb.core.lineage import Flags, Floats, Ints
from embryodb.scrna import parameters as p
from embryodb.scrna.matrices import (
    TINY,
    Neighbours,
    group_means,
    k_means,
    neighbours,
    squared_distances,
    unit_rows,
)
from embryodb.scrna.sites import principal_coordinates, regions, smoother

LEAST_LOGIT = -35  # below a row's greatest; subnormal numbers are slow


@dataclass(frozen=True)
class Problem:
    """Transport between sites and profiles."""

    distance: Floats  # squared, between sites
    near: Neighbours
    site_mass: Floats
    site_markers: Floats
    site_age: Floats  # `site_age @ profile_age.T` is the term for age
    profile_mass: Floats
    profile_markers: Floats
    profile_age: Floats
    embedding: Floats
    diffusion: Floats
    reliability: float
    smoothness: float  # from 0 to 1: how far the markers show that neighbours are alike
    balanced: bool  # whether the profiles' masses are held exactly

    def marker_factors(self, weights: Floats) -> tuple[Floats, Floats]:
        """Two matrices, `a @ b.T` of which is how well sites and profiles agree: a cosine, in the mean site."""
        imaged = self.site_markers * weights
        imaged /= np.sqrt(self.site_mass @ np.square(imaged).sum(axis=1)) + TINY
        centred = self.profile_markers - self.profile_mass @ self.profile_markers
        return imaged, unit_rows(centred * weights)


def sinkhorn(
    logits: Floats, a: Floats, b: Floats, rigidity: float, potential: Floats, sweeps: int
) -> tuple[Floats, Floats, Floats]:
    """The scaling algorithm of Chizat et al. (2018), with exact row masses `a` and loose column masses `b`.

    Args:
        logits: With `log(b) + potential` added. They are overwritten.
        rigidity: From 0, which frees the columns' masses, to 1, which holds them.
        potential: Of the columns, from an earlier call. It is updated.

    Returns:
        `u`, `kernel` and `v`, whose product `u[:, None] * kernel * v` is the plan with rows that sum to 1.
    """
    logits -= logits.max(axis=1, keepdims=True)
    kernel = np.exp(np.maximum(logits, LEAST_LOGIT, out=logits), out=logits)
    v, slack = np.ones_like(b), np.exp((rigidity - 1) * potential)
    for _ in range(sweeps):
        v = (slack * (b / ((a / (kernel @ v)) @ kernel)) ** rigidity).clip(TINY, 1 / TINY)
    potential += np.log(v)
    return 1 / (kernel @ v), kernel, v


def alternate(
    problem: Problem,
    markers: Floats,
    features: Floats,
    brought: Floats,
    steps: Sequence[Floats | sparse.csr_array],
    weights: p.Weights,
) -> tuple[Floats, float]:
    """The plan after one step with each smoother, and the mean of its terms for markers, age and field.

    Args:
        markers: The weight of each.
        features: Of the profiles, in which the field is.
        brought: The features at each site, to start from.
    """
    a, b, noise = problem.site_mass, problem.profile_mass, 1 - problem.reliability
    signal = problem.reliability / noise
    rigidity = 1 if problem.balanced else 1 - 1 / (1 + weights.mass * signal)
    pull = weights.field * signal * problem.smoothness
    imaged, sequenced = problem.marker_factors(markers)
    fixed = np.hstack([p.MARKER_WEIGHT / noise * imaged, problem.site_age, np.ones_like(a)[:, None]])
    right = np.hstack([unit_rows(features), sequenced, problem.profile_age, b[:, None]])
    logits, potential = np.empty((len(a), len(b)), np.float32), np.zeros_like(b)
    for step in steps:
        field = step @ brought
        left = np.hstack([pull * unit_rows(field - a @ field), fixed])
        right[:, -1] = np.log(b) + potential
        u, plan, v = sinkhorn(np.matmul(left, right.T, out=logits), a, b, rigidity, potential, p.SWEEPS)
        brought = u[:, None] * (plan @ (v[:, None] * features))
    plan *= u[:, None]
    plan *= v
    return plan, float(a @ (left[:, :-1] * (plan @ right[:, :-1])).sum(axis=1))


class FieldSolver:
    """Solves a problem coarsely, between regions of the embryo and groups of profiles, and then in full."""

    def __init__(self, full: Problem, random: np.random.Generator) -> None:
        self.random = random
        self.region = regions(full.distance, p.COARSE_SIZE, random)
        ages = full.profile_age[:, :1]
        self.group = k_means(np.hstack([full.embedding, ages]), p.COARSE_SIZE, random)
        self.pose(full)
        small = self.small
        counts = [max(2, int(share * len(small.distance))) for share in p.REGION_SHARES]
        self.coarse = [smoother(small.near, count, small.site_mass).toarray() for count in counts]
        counts = [min(count, len(full.distance) // 8 + 2) for count in p.SITE_COUNTS]
        self.fine = [smoother(full.near, count, full.site_mass) for count in counts]
        self.axes = principal_coordinates(small.distance)

    def pose(self, full: Problem) -> None:
        """Take a problem, with its forms between sites and groups (`halfway`) and regions and groups (`small`)."""
        sites = group_means(self.region, full.site_mass)
        self.full, self.means = full, group_means(self.group, full.profile_mass)
        between = sites @ (sites @ full.distance).T
        distance = np.maximum(between - (between.diagonal() + between.diagonal()[:, None]) / 2, 0)
        averaged = ("profile_markers", "profile_age", "embedding", "diffusion")
        self.halfway = replace(
            full,
            profile_mass=np.bincount(self.group, full.profile_mass).astype(np.float32),
            **{name: self.means @ getattr(full, name) for name in averaged},
        )
        self.small = replace(
            self.halfway,
            distance=distance,
            near=neighbours(distance, len(distance)),
            site_mass=np.bincount(self.region, full.site_mass).astype(np.float32),
            site_markers=sites @ full.site_markers,
            site_age=sites @ full.site_age,
        )

    def shedding_gain(self, markers: Floats) -> float:
        """How far loose masses raise the mean cosine of the markers.

        Some gain is had even where both sides have the same cells.
        Noisy counts gain by leaving out the cells whose markers dropped out, so their gain counts for less.
        """
        small, agreement = self.small, []
        imaged, sequenced = small.marker_factors(markers)
        for weights in (p.SEARCH, p.LOOSE):
            attempts = [self._attempt(markers, start, 3, weights) for start in self._starts(3)]
            plan = max(attempts, key=lambda attempt: attempt[1])[0]
            agreement.append(float(small.site_mass @ (imaged * (plan @ sequenced)).sum(axis=1)))
        return (agreement[1] - agreement[0]) * min(small.reliability / p.CLEAN, 1) ** 2

    def without_surplus(self, markers: Floats) -> "FieldSolver":
        """A solver whose profiles have only the mass that these markers find a place for."""
        solver, mass = copy(self), self.matched_share(markers > 0) * self.full.profile_mass
        solver.pose(replace(self.full, profile_mass=mass / mass.sum()))
        return solver

    def matched_share(self, markers: Flags) -> Floats:
        """The share of each profile's mass that the specimen has a place for.

        The sites' markers are a mixture of the profiles', whose weights are fitted by expectation maximisation with
        smoothing (Silverman et al. 1990): a population is shed as a whole. The profiles' markers are standardised
        over the mass that is left, as the sites' are over the tissues that are there. The field has no say, since it
        would stretch the specimen over the surplus.
        """
        small = self.small
        a, b = small.site_mass, small.profile_mass
        similar = neighbours(squared_distances(small.embedding, small.embedding), p.MOST_NEIGHBOURS)
        smooth = np.linalg.matrix_power(smoother(similar, p.CLOSE, b).toarray(), p.MIXTURE_HOPS)
        imaged, share = _standardised(small.site_markers[:, markers], a), np.ones_like(b)
        for _ in range(p.MIXTURE_ROUNDS):
            misfit = squared_distances(imaged, _standardised(small.profile_markers[:, markers], share * b))
            logits = small.site_age @ small.profile_age.T - misfit / (
                2 * p.MIXTURE_VARIANCE * imaged.shape[1]
            )
            likelihood = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), LEAST_LOGIT))
            share *= smooth @ (a / (likelihood @ (share * b)) @ likelihood)
            share = ((share / np.median(share)) ** p.MIXTURE_FREEDOM).clip(p.LEAST_WEIGHT, 1)
        return share[self.group]

    def solve(self, markers: Floats) -> Iterator[tuple[float, Floats]]:
        """Each arrangement that fits, with its probability, as sites by profiles; each row sums to 1."""
        attempts = []
        for start in self._starts(p.STARTS):
            attempts.append(self._attempt(markers, start, 6))
            if len(attempts) == p.UNANIMOUS and _odds(attempts).min() > p.ALIKE:
                break
        best = max(attempts, key=lambda attempt: attempt[1])[0] @ self.small.diffusion
        attempts += [self._attempt(markers, best[mirror], 6) for mirror in self._mirrors()]
        plans, odds = np.array([plan for plan, _ in attempts]), _odds(attempts)
        steps = [step for step in self.fine for _ in range(2)]
        for probability, own in _arrangements(odds, plans @ self.small.embedding):
            yield probability, self._refine(self.full, markers, plans[own], odds[own], steps)

    def sketch(self, markers: Floats) -> Floats:
        """Sites by groups of profiles, with less effort."""
        count = int(np.count_nonzero(markers))
        attempts = [
            self._attempt(markers, start, 2 if count > 8 else 3) for start in self._starts(8 // count or 1)
        ]
        plans = np.array([plan for plan, _ in attempts])
        return self._refine(self.halfway, markers, plans, _odds(attempts), self.fine[-1:])

    def _refine(
        self, problem: Problem, markers: Floats, plans: Floats, odds: Floats, steps: list[sparse.csr_array]
    ) -> Floats:
        brought = (np.tensordot(odds / odds.sum(), plans, 1) @ self.small.embedding)[self.region]
        return alternate(problem, markers, problem.embedding, brought, steps, p.REFINEMENT)[0]

    def _starts(self, count: int) -> Iterator[Floats]:
        """A flat field, and then random gradients of the slowest diffusion coordinates."""
        diffusion = self.small.diffusion
        slowest = diffusion[:, :4].std(axis=0)
        for number in range(count):
            start = np.zeros((len(self.axes), diffusion.shape[1]), np.float32)
            if number:
                slopes = self.random.normal(size=(self.axes.shape[1], len(slowest)))
                start[:, :4] = self.axes @ slopes * slowest
            yield start

    def _mirrors(self) -> list[Ints]:
        """For each of the embryo's axes, the region that lies opposite each one."""
        flips = 1 - 2 * np.eye(self.axes.shape[1])
        return [squared_distances(self.axes * flip, self.axes).argmin(axis=1) for flip in flips]

    def _attempt(
        self, markers: Floats, start: Floats, repeats: int, weights: p.Weights | None = None
    ) -> tuple[Floats, float]:
        """One coarse plan, and its score in both the diffusion coordinates and the embedding."""
        small, weights = self.small, weights or p.SEARCH
        steps = [step for step in self.coarse for _ in range(repeats)]
        plan, score = alternate(small, markers, small.diffusion, start, steps, weights)
        _, detail = alternate(small, markers, small.embedding, plan @ small.embedding, steps[-1:], weights)
        return plan, score + detail


def _standardised(values: Floats, mass: Floats) -> Floats:
    centred = values - mass @ values / mass.sum()
    return centred / (np.sqrt(mass @ np.square(centred) / mass.sum()) + TINY)


def _odds(attempts: list[tuple[Floats, float]]) -> Floats:
    """Of each attempt, against the best."""
    scores = np.array([score for _, score in attempts], np.float32)
    return np.exp((scores - scores.max()) / (p.RIVALRY * abs(scores.max()) + TINY))


def _arrangements(odds: Floats, fields: Floats) -> list[tuple[float, Ints]]:
    """The attempts in sets that agree, each with the probability of its best one. Unlikely sets are dropped."""
    flat = unit_rows((fields - fields.mean(axis=1, keepdims=True)).reshape(len(fields), -1))
    left, sets = np.argsort(-odds), list[Ints]()
    while len(left) and len(sets) < p.MOST_ARRANGEMENTS and odds[left[0]] > p.LEAST_ODDS:
        alike = (flat[left] @ flat[left[0]] > p.ALIKE) | (left == left[0])
        sets.append(left[alike])
        left = left[~alike]
    best = odds[[own[0] for own in sets]]
    return list(zip((best / best.sum()).tolist(), sets, strict=True))
