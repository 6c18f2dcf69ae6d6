"""Transport onto a smooth field of expression.

Two steps alternate. The field at a site is the mean of what the plan brings to its neighbours. The plan is the
entropic transport whose cost is a profile's Mahalanobis distance from the field, less its agreement with the
site's markers. The neighbourhoods narrow as it goes. This has local optima, in which the embryo is flipped or
folded, so the outline is solved from several starts. Those that agree are one arrangement, and the full problem
is solved from the mean of each that is likely.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from embryodb.core.geometry import cosines
from embryodb.core.lineage import Floats, Ints
from embryodb.scrna.arrays import squared_distances
from embryodb.scrna.geometry import principal_coordinates, smoother
from embryodb.scrna.problem import Outline, Problem

STARTS = 9  # and the mirror images of the best
UNANIMOUS = 4  # if this many end alike, the rest are not tried
REGION_SHARES = (0.2, 0.1, 0.05, 0.025, 0.012)  # of the embryo, over which the outline's field is averaged
SITE_COUNTS = (30, 15, 10)  # of neighbours, over which the full field is
DOUBT = 0.5  # a start that is less likely by this much, in nats per cell, counts 1/e times as much
ALIKE = 0.75  # the least cosine between two fields of one arrangement
RIVALRY = 0.15  # as DOUBT, between the best starts of two arrangements
MOST_ARRANGEMENTS = 3


@dataclass(frozen=True)
class Tuning:
    sharpness: float  # the inverse temperature of the field's cost
    floor: float  # added to the variance about the field, so that it never freezes
    marker_weight: float
    rigidity: float  # of the profiles' masses; below 1 it allows for uneven sampling
    sweeps: int  # of Sinkhorn's scaling, for each field


COARSE = Tuning(sharpness=2.0, floor=0.1, marker_weight=3.0, rigidity=1.0, sweeps=5)
FINE = Tuning(sharpness=1.5, floor=0.3, marker_weight=2.5, rigidity=0.97, sweeps=6)


class FieldSolver:
    def __init__(self, full: Problem, outline: Outline, random: np.random.Generator) -> None:
        self.full, self.outline, self.random = full, outline, random
        small = outline.problem
        counts = [max(2, int(share * len(small.distance))) for share in REGION_SHARES]
        self.coarse = [smoother(small.near, count, small.site_mass).toarray() for count in counts]
        counts = [min(count, len(full.distance) // 25 + 2) for count in SITE_COUNTS]
        self.fine = [smoother(full.near, count, full.site_mass) for count in counts]
        self.axes = principal_coordinates(small.distance)

    def solve(self, markers: Ints) -> Iterator[tuple[float, Floats]]:
        """Each arrangement that fits, with its probability, as sites by profiles; each row sums to 1."""
        small = self.outline.problem
        attempts = []
        for start in self._starts(STARTS):
            attempts.append(self._attempt(markers, start, 6))
            if len(attempts) == UNANIMOUS and np.ptp([score for _, score in attempts]) < 0.1 * RIVALRY:
                break
        best = max(attempts, key=lambda attempt: attempt[1])[0] @ small.diffusion
        attempts += [self._attempt(markers, best[mirror], 6) for mirror in self._mirrors()]
        plans, scores = map(np.array, zip(*attempts, strict=True))
        steps = [step for step in self.fine for _ in range(2)]
        for probability, own in _arrangements(scores, plans @ small.components):
            yield probability, self._refine(self.full, markers, _mean(plans[own], scores[own]), steps)

    def sketch(self, markers: Ints) -> Floats:
        """Sites by the outline's groups, with less effort."""
        starts, repeats = self._starts(max(1, 8 // len(markers))), 2 if len(markers) > 8 else 3
        attempts = [self._attempt(markers, start, repeats) for start in starts]
        plans, scores = map(np.array, zip(*attempts, strict=True))
        return self._refine(self.outline.halfway, markers, _mean(plans, scores), self.fine[-1:])

    def _refine(self, problem: Problem, markers: Ints, plan: Floats, steps: list[sparse.csr_array]) -> Floats:
        features, by_group = (np.hstack([p.diffusion, p.components]) for p in (problem, self.outline.problem))
        return _alternate(problem, markers, features, (plan @ by_group)[self.outline.region], steps, FINE)[0]

    def _starts(self, count: int) -> Iterator[Floats]:
        """A flat field, and then random gradients."""
        diffusion = self.outline.problem.diffusion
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

    def _attempt(self, markers: Ints, start: Floats, repeats: int) -> tuple[Floats, float]:
        """One plan for the outline, and its log likelihood."""
        small = self.outline.problem
        steps = [step for step in self.coarse for _ in range(repeats)]
        plan, score = _alternate(small, markers, small.diffusion, start, steps, COARSE)
        _, detail = _alternate(small, markers, small.components, plan @ small.components, steps[-1:], FINE)
        states, ratios = small.factors(markers)
        return plan, score + detail + float(small.site_mass @ (states * (plan @ ratios)).sum(axis=1))


def _softmax(values: Floats) -> Floats:
    odds = np.exp(values - np.max(values))
    return odds / odds.sum()


def _mean(plans: Floats, scores: Floats) -> Floats:
    return np.tensordot(_softmax(scores / DOUBT).astype(np.float32), plans, 1)


def _arrangements(scores: Floats, fields: Floats) -> list[tuple[float, Ints]]:
    """The attempts in sets that agree, each with the probability that its best one has. Unlikely sets are dropped."""
    flat = (fields - fields.mean(axis=1, keepdims=True)).reshape(len(fields), -1)
    left, sets = np.argsort(-scores), list[Ints]()
    while len(left) and len(sets) < MOST_ARRANGEMENTS and scores[left[0]] >= scores.max() - 1.5 * RIVALRY:
        alike = (cosines(flat[left], flat[left[0]]) > ALIKE) | (left == left[0])
        sets.append(left[alike])
        left = left[~alike]
    return list(zip(_softmax(scores[[own[0] for own in sets]] / RIVALRY).tolist(), sets, strict=True))


def _alternate(
    problem: Problem,
    markers: Ints,
    features: Floats,
    brought: Floats,
    steps: Sequence[Floats | sparse.csr_array],
    tuning: Tuning,
) -> tuple[Floats, float]:
    """The plan after one step with each smoother, and the log likelihood per cell of its field."""
    a, b = problem.site_mass, problem.profile_mass
    states, ratios = problem.factors(markers)
    sites = np.hstack([tuning.marker_weight * states, np.ones_like(a)[:, None]])
    floor = tuning.floor * np.eye(features.shape[1], dtype=np.float32)
    kernel = np.empty((len(a), len(b)), np.float32)
    potential, used = np.zeros_like(b), b
    for step in steps:
        field = step @ brought
        cross = (field.T * a) @ (brought - field / 2)
        residual = (features.T * used) @ features - cross - cross.T + floor
        pull = tuning.sharpness * features @ np.linalg.inv(residual)
        offset = potential + np.log(b) - (pull * features).sum(axis=1) / 2
        np.matmul(np.hstack([field, sites]), np.hstack([pull, ratios, offset[:, None]]).T, out=kernel)
        kernel -= kernel.max(axis=1, keepdims=True)
        np.exp(np.maximum(kernel, -35, out=kernel), out=kernel)  # subnormal numbers are slow
        v, slack = np.ones_like(b), np.exp((tuning.rigidity - 1) * potential)
        for _ in range(tuning.sweeps):
            v = slack * (b / ((a / (kernel @ v)) @ kernel)) ** tuning.rigidity
            v = v.clip(1e-12, 1e12)
        potential += np.log(v)
        u = 1 / (kernel @ v)
        brought = u[:, None] * (kernel @ (v[:, None] * features))
        used = v * ((a * u) @ kernel)
    kernel *= u[:, None]
    kernel *= v
    return kernel, -float(np.linalg.slogdet(residual)[1]) / 2
