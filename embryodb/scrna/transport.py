"""Entropic unbalanced optimal transport onto a smooth field of expression.

Two steps alternate. The field at a site is the mean embedding that the plan brings to its neighbours. The plan is the
transport that maximises, with r the reliability of the sequenced cells and c the smoothness of the markers,

    markers:   MARKER_WEIGHT * markers^MARKER_COUNT_POWER / (1 - r) * cos(site's markers, profile's markers)
    field:     + FIELD_WEIGHT * c / (1 - r) * cos(field, profile's embedding)
    prior:     + DEPTH_POWER * log(depth) - (site's time - profile's age)^2 / (2 AGE_ERROR^2)
    mass:      - MASS_WEIGHT * c / (1 - r) * KL(mass used of each profile, its mass)
    entropy:   - KL(plan, independent masses)

The neighbourhoods narrow as it goes. This has local optima, in which the embryo is flipped or folded, so a coarse
problem is solved from several starts. Those that agree are one arrangement, which is then refined at full size.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from embryodb.core.arrays import Floats, Ints
from embryodb.scrna import parameters as p
from embryodb.scrna.matrices import (
    LEAST_LOGIT,
    TINY,
    Neighbours,
    averaging,
    group_means,
    k_means,
    neighbours,
    squared_distances,
    standardised,
    unit_rows,
)
from embryodb.scrna.selection import fit_selection
from embryodb.scrna.sites import principal_coordinates, regions, smoother

Attempt = tuple[Floats, float]  # a coarse plan and its score


@dataclass(frozen=True)
class Problem:
    """Transport between sites and profiles."""

    distance: Floats  # squared, between sites
    near: Neighbours
    site_mass: Floats
    site_markers: Floats
    site_prior: Floats  # `site_prior @ profile_prior.T` is the term for age and depth
    profile_mass: Floats
    profile_markers: Floats
    marker_reliability: Floats  # in the profiles
    profile_prior: Floats  # its first column is the age
    embedding: Floats
    diffusion: Floats
    reliability: float
    smoothness: float
    balanced: bool  # whether the profiles' masses are held exactly

    def marker_factors(self, weights: Floats) -> tuple[Floats, Floats]:
        """Two matrices, `a @ b.T` of which is how well sites and profiles agree: a cosine, in the mean site."""
        imaged = self.site_markers * weights
        imaged /= np.sqrt(self.site_mass @ np.square(imaged).sum(axis=1)) + TINY
        sequenced = standardised(self.profile_markers, self.profile_mass) * np.sqrt(self.marker_reliability)
        return imaged, unit_rows(sequenced * weights)

    def strengths(self, search: bool) -> tuple[float, float, float]:
        """The weights of markers and field, and the rigidity of the masses.

        The search takes no account of noise, which its groups of profiles average out. It holds the masses, or the
        field would collapse onto a few.
        """
        if search:
            return p.SEARCH_MARKER_WEIGHT, p.SEARCH_FIELD_WEIGHT * self.smoothness, 1
        precision = 1 / (1 - self.reliability)
        signal = self.smoothness * precision
        rigidity = 1 if self.balanced else 1 - 1 / (1 + p.MASS_WEIGHT * signal)
        sharpness = p.MARKER_WEIGHT * self.site_markers.shape[1] ** p.MARKER_COUNT_POWER * precision
        return sharpness, p.FIELD_WEIGHT * signal, rigidity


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
    search: bool,
) -> tuple[Floats, float]:
    """The plan after one step with each smoother, and the mean of its terms for markers, age and field.

    Args:
        markers: The weight of each.
        features: Of the profiles, in which the field is.
        brought: The features at each site, to start from.
    """
    a, b = problem.site_mass, problem.profile_mass
    sharpness, pull, rigidity = problem.strengths(search)
    imaged, sequenced = problem.marker_factors(markers)
    fixed = np.hstack([sharpness * imaged, problem.site_prior, np.ones_like(a)[:, None]])
    right = np.hstack([unit_rows(features), sequenced, problem.profile_prior, b[:, None]])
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
        ages = full.profile_prior[:, :1]
        self.group = k_means(np.hstack([full.embedding, ages]), p.COARSE_SIZE, random)
        self.pose(full)
        small = self.small
        counts = [
            max(2, int(share * len(small.distance)))
            for share in np.geomspace(*p.REGION_SHARES, p.COARSE_STEPS)
        ]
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
        averaged = ("profile_markers", "profile_prior", "embedding", "diffusion")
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
            site_prior=sites @ full.site_prior,
        )

    def selection(self, stained: Floats, markers: Floats, forced: bool) -> tuple[Floats, float]:
        """`fit_selection` for each profile, from the markers whose weight is not 0.

        Noisy counts fit better without the cells whose markers dropped out, so shedding costs them more.
        """
        full, small, used = self.full, self.small, markers > 0
        signal = full.reliability / (1 - full.reliability)
        cost = min(p.SHEDDING_COST / signal, p.FORCED_SHEDDING_COST if forced else 1)
        if cost == 1:
            return np.ones_like(full.profile_mass), 0
        levels = self.means @ standardised(full.profile_markers[:, used], full.profile_mass)
        levels *= p.MARKER_SLOPE * signal**0.5
        kept, gain = fit_selection(
            stained[:, used], full.site_mass, levels, small.diffusion, small.profile_mass, cost
        )
        return kept[self.group], gain

    def keeping(self, share: Floats) -> "FieldSolver":
        """A solver whose profiles have this share of their mass."""
        solver, mass = copy(self), (share / share.max()).clip(p.LEAST_WEIGHT) * self.full.profile_mass
        solver.pose(replace(self.full, profile_mass=mass / mass.sum()))
        return solver

    def solve(self, markers: Floats) -> Iterator[tuple[float, Floats]]:
        """Each arrangement that fits, with its probability, as sites by profiles; each row sums to 1."""
        attempts = self._search(markers)
        best = max(attempts, key=lambda attempt: attempt[1])[0] @ self.small.diffusion
        attempts += [self._attempt(markers, best[mirror]) for mirror in self._mirrors()]
        for probability, plan, _ in _arrangements(attempts, self.small):
            yield probability, self._refine(self.full, markers, plan, self.fine)

    def sketch(self, markers: Floats) -> Floats:
        """Sites by groups of profiles, with less effort. Fewer markers need more starts."""
        starts = self._starts(p.STARTS // 2 // int(np.count_nonzero(markers)) or 1)
        attempts = [self._attempt(markers, start) for start in starts]
        plan = np.sum([chance * plan for chance, plan, _ in _arrangements(attempts, self.small)], axis=0)
        return self._refine(self.halfway, markers, plan, self.fine[-1:])

    def _search(self, markers: Floats) -> list[Attempt]:
        """Random starts until they agree. If they do not, good attempts are erased beyond a plane and regrown."""
        attempts = []
        for start in self._starts(p.STARTS):
            attempts.append(self._attempt(markers, start))
            if _arrangements(attempts, self.small)[0][2] >= max(p.CONFIRMATIONS, len(attempts) / 2):
                return attempts
        for number in range(p.STARTS):
            plan, _ = sorted(attempts, key=lambda attempt: -attempt[1])[number % p.PARENTS]
            along = self.axes @ self.random.normal(size=self.axes.shape[1])
            kept = along[:, None] > self.random.choice(along)
            attempts.append(self._attempt(markers, plan @ self.small.diffusion * kept))
        return attempts

    def _refine(
        self, problem: Problem, markers: Floats, plan: Floats, steps: list[sparse.csr_array]
    ) -> Floats:
        brought = (plan @ self.small.embedding)[self.region]
        return alternate(problem, markers, problem.embedding, brought, steps, search=False)[0]

    def _starts(self, count: int) -> Iterator[Floats]:
        """A flat field, and then random gradients of the slowest diffusion coordinates."""
        diffusion = self.small.diffusion
        spread = diffusion.std(axis=0) * (np.arange(diffusion.shape[1]) < p.START_COMPONENTS)
        for number in range(count):
            slopes = self.random.normal(size=(self.axes.shape[1], len(spread))) * (number > 0)
            yield (self.axes @ slopes * spread).astype(np.float32)

    def _mirrors(self) -> list[Ints]:
        """For each of the embryo's axes, the region that lies opposite each one."""
        flips = 1 - 2 * np.eye(self.axes.shape[1])
        return [squared_distances(self.axes * flip, self.axes).argmin(axis=1) for flip in flips]

    def _attempt(self, markers: Floats, start: Floats) -> Attempt:
        """One coarse plan, and its score in both the diffusion coordinates and the embedding."""
        small = self.small
        plan, score = alternate(small, markers, small.diffusion, start, self.coarse, search=True)
        _, detail = alternate(
            small, markers, small.embedding, plan @ small.embedding, self.coarse[-1:], search=True
        )
        return plan, score + detail


class GromovSolver(FieldSolver):
    """Entropic fused Gromov-Wasserstein transport between neighbour graphs, as in novoSpaRc."""

    def solve(self, markers: Floats) -> Iterator[tuple[float, Floats]]:
        yield 1.0, _gromov(self.full, markers)

    def sketch(self, markers: Floats) -> Floats:
        return _gromov(self.small, markers)[self.region]


def _gromov(problem: Problem, markers: Floats) -> Floats:
    """Peyré et al.'s (2016) iteration: each step is the entropic transport of the loss's gradient."""
    a, b = problem.site_mass, problem.profile_mass
    imaged, sequenced = problem.marker_factors(markers)
    agreement = imaged @ sequenced.T
    fixed = (1 - p.GROMOV_STRUCTURE) / p.GROMOV_ENTROPY * agreement / (np.ptp(agreement) or 1)
    fixed += problem.site_prior @ problem.profile_prior.T + np.log(b)
    sites, profiles = _hops(problem.distance), _hops(squared_distances(problem.embedding, problem.embedding))
    plan, potential = np.tile(b, (len(a), 1)), np.zeros_like(b)
    for _ in range(p.GROMOV_STEPS):
        structure = 4 * p.GROMOV_STRUCTURE / p.GROMOV_ENTROPY * (sites * a) @ plan @ profiles
        u, kernel, v = sinkhorn(fixed + structure + potential, a, b, 1, potential, p.GROMOV_STEPS)
        plan = u[:, None] * kernel * v
    return plan


def _hops(distance: Floats) -> Floats:
    """Path lengths in the graph of nearest neighbours, scaled to at most 1."""
    from scipy.sparse.csgraph import shortest_path  # slow to load

    near, _ = neighbours(distance, p.GROMOV_NEIGHBOURS)
    hops = shortest_path(averaging(near, np.ones(near.shape), len(near)), directed=False, unweighted=True)
    return np.minimum(hops / hops[np.isfinite(hops)].max(), 1).astype(np.float32)


def _arrangements(attempts: list[Attempt], problem: Problem) -> list[tuple[float, Floats, int]]:
    """The attempts in sets that agree, best first: each set's probability, mean plan and size.

    The noisier the counts, the less the scores tell attempts apart. Unlikely sets are dropped.
    """
    plans, scores = (np.array(part, np.float32) for part in zip(*attempts, strict=True))
    scale = p.RIVALRY * (1 - problem.reliability) ** 0.5 * abs(scores.max()) + TINY
    odds, fields = np.exp((scores - scores.max()) / scale), plans @ problem.embedding
    flat = unit_rows((fields - fields.mean(axis=1, keepdims=True)).reshape(len(fields), -1))
    left, sets = np.argsort(-odds), list[Ints]()
    while len(left) and len(sets) < p.MOST_ARRANGEMENTS and odds[left[0]] > p.LEAST_ODDS:
        alike = (flat[left] @ flat[left[0]] > p.ALIKE) | (left == left[0])
        sets.append(left[alike])
        left = left[~alike]
    total = sum(odds[own[0]] for own in sets)
    return [
        (float(odds[own[0]] / total), np.tensordot(odds[own] / odds[own].sum(), plans[own], 1), len(own))
        for own in sets
    ]
