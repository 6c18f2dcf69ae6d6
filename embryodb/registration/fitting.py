"""From one pose, infer the deformation and the matching together, by expectation propagation.

Each cell's position is predicted from all the other cells' matches and never from its own, so that the
deformation cannot explain away a wrong match.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gamma, pi
from typing import Self

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from embryodb.lineage.model import Floats, Ints
from embryodb.registration.clues import Clues, Nuclei
from embryodb.registration.deformation import Deformation
from embryodb.registration.kernels import invert, likeliest, mahalanobis, propagate, pulls
from embryodb.registration.poses import strain
from embryodb.registration.template import Template
from embryodb.registration.variation import AFFINE, Variation, affine_modes

P = dict(k=12, rounds=12, aff=0.08, floor=0.4, damp=0.7, strength=30.0, many=32, lo=0.1, jolt=2.0, stray=0.8)
TAIL, WIDTH = 7, 5.5  # residuals follow Student's t, with these degrees of freedom and this squared scale
PEAK = gamma((TAIL + 3) / 2) / gamma(TAIL / 2) / (WIDTH * pi) ** 1.5


class Model:
    """A template with its variation, ready to fit."""

    def __init__(self, template: Template, variation: Variation):
        self.template, self.own = template, variation.own
        extent = np.sqrt(np.average(template.mean**2, axis=0, weights=template.weight).sum() / 3)
        self.slack = P["aff"] * np.tile([1, 1, 1, extent], 3)
        affine = (affine_modes(template.mean) * self.slack).astype(np.float32)
        self.modes = np.concatenate([affine, variation.modes], axis=2)
        self.volume = 1.5 * float(template.weight @ template.room**3)


@dataclass(frozen=True)
class Quality:
    """What is learnt about the specimen along the way."""

    noise: float = 1.0  # multiplies each cell's own variance
    bend: float = 1.0  # multiplies the variance of the joint modes
    missing: float = 0.05  # the share of cells without a nucleus
    spurious: float = 0.03  # the share of nuclei without a cell


@dataclass(frozen=True)
class Matching:
    """Probabilities for each nucleus's candidates, which are places in a template."""

    near: Ints  # (n, k)
    pair: Floats  # (n, k)
    squared: Floats  # (n, k): Mahalanobis distances
    alive: Floats  # (m,)
    log_z: float

    @property
    def trust(self) -> Floats:
        """How much Student's t lets each pair pull."""
        return (TAIL + 3) / (WIDTH + self.squared)

    def by_cell(self, values: Floats) -> Floats:
        return np.bincount(self.near.ravel(), values.ravel(), len(self.alive))

    def matrix(self) -> sparse.csr_array:
        starts = np.arange(0, self.near.size + 1, self.near.shape[1])
        shape = len(self.near), len(self.alive)
        return sparse.csr_array((self.pair.flatten(), self.near.flatten(), starts), shape)


class Fit:
    """One explanation of a specimen. `pose` (4 x 3) takes row vectors into the template's units."""

    matching: Matching
    deformation: Deformation
    evidence: float  # the log probability density of the nuclei
    gain: float  # that, per nucleus, over the density of nuclei scattered through the target

    def __init__(self, model: Model, nuclei: Nuclei, pose: Floats):
        self.model, self.nuclei, self.pose, self.template = model, nuclei, pose, model.template
        self.points = nuclei.position @ pose[:3] + pose[3]
        self.quality, self.clues = Quality(), Clues(nuclei, model.template)
        count = len(model.template.cell)
        self.site, self.pull = np.zeros((count, 3, 3)), np.zeros((count, 3, 1))
        self.expected, self._last = model.template.mean, None

    @property
    def mirrored(self) -> bool:
        return bool(np.linalg.det(self.pose[:3]) < 0)

    @property
    def cell(self) -> Ints:
        """Each nucleus's likeliest cell, in the target's numbers."""
        near, pair = self.matching.near, self.matching.pair
        return self.template.cell[near[np.arange(len(near)), pair.argmax(axis=1)]]

    @property
    def landmarks_met(self) -> int:
        """How many landmarks the pose brings near their cells."""
        return self.clues.landmarks_met(self.points, self.template)

    def run(self, blurs: Sequence[float], settle: int = 0) -> Self:
        """Take a step for each blur, an extra SD in spacings. Each is followed by `settle` cheap ones."""
        for blur in blurs:
            started = self.site.any()
            doubt, shift = np.zeros_like(self.site), np.zeros_like(self.pull)
            if started:
                self.deformation = Deformation(self.model.modes, self.site, self.quality.bend)
                doubt, shift = self.deformation.doubt, self.deformation.shift(self.pull)
            total = doubt + self.quality.noise * self.model.own + blur**2 * np.eye(3)
            self.metric = invert(total)
            self.expected = self.template.mean + shift[..., 0]
            near = self._candidates()
            self._last, force = self.match(near, self.expected, self._last)
            for _ in range(settle if started else 0):
                self.pull = self.pulled(self.pull, shift, force[..., None])
                shift = self.deformation.shift(self.pull)
                self.expected = self.template.mean + shift[..., 0]
                self._last, force = self.match(near, self.expected, self._last)
            self.matching = self._last
            if started:
                self.solved_pull = self.pull
                self.coefficients = self.deformation.coefficients(self.pull)
                self._weigh(self.deformation.cost(self.pull, shift))
                if not blur:
                    self._learn()
            self._update_sites(total, doubt, shift, force[..., None], P["damp"] if started else 1)
        return self

    def match(self, near: Ints, expected: Floats, before: Matching | None) -> tuple[Matching, Floats]:
        """Match nuclei to cells at their expected places. Also gives the log likelihood's gradient there."""
        template, (precision, determinant) = self.template, self.metric
        squared = mahalanobis(self.points, near, expected, precision)
        seen = (1 - self.quality.missing) * template.presence
        closeness = WIDTH / (WIDTH + squared)
        odds = (PEAK * seen / self._clutter() / np.sqrt(determinant))[near] * closeness ** ((TAIL + 3) / 2)
        odds = self.clues.weigh(odds, near, before.matrix() if before and self.clues.uses_contacts else None)
        pair, alive, log_z = propagate(
            odds, near, template.mother, template.born, template.ended, 1 - seen, P["rounds"]
        )
        found = Matching(near, pair, squared, alive, log_z)
        return found, np.einsum(
            "mab,mb->ma", precision, pulls(self.points, near, expected, pair * found.trust)
        )

    def pulled(self, pull: Floats, shift: Floats, force: Floats) -> Floats:
        """New pulls for sites whose precisions stay as they were solved for."""
        wanted = self.deformation.site @ (shift + self.deformation.doubt @ force) + force
        return pull + 0.8 * (wanted - pull)

    def moved_to(self, model: Model) -> "Fit":
        """A fit to another model, perhaps of another moment, that starts from these matches."""
        old, new = self.template, model.template
        change = (self.coefficients[:AFFINE] * self.model.slack).reshape(3, 4).T
        pose = self.pose.copy()
        pose[3] -= change[3]
        pose = pose @ np.linalg.inv(np.eye(3) + change[:3])
        pose = (pose * old.spacing + np.r_[np.zeros((3, 3)), [old.centre - new.centre]]) / new.spacing
        fit = Fit(model, self.nuclei, pose)
        fit.quality = self.quality
        place = new.place_of(old.cell)[self.matching.near]
        weight, place = self.matching.pair * self.matching.trust * (place >= 0), place.clip(0)
        share, sure = (
            np.bincount(place.ravel(), w.ravel(), len(new.cell))
            for w in (weight, weight * self.matching.pair)
        )
        offset = pulls(fit.points, place, new.mean, weight) / share.clip(1e-9)[:, None]
        fit.site = (
            invert(model.own * self.quality.noise + 0.03 * np.eye(3))[0] * sure.clip(1e-6, 1)[:, None, None]
        )
        fit.pull = fit.site @ offset[..., None]
        return fit

    def jolted(self, rng: np.random.Generator) -> Self:
        """Add a random deformation to the starting point."""
        modes = self.model.modes[:, :, AFFINE:]
        self.pull = self.pull + self.site @ modes @ rng.normal(0, P["jolt"], (modes.shape[2], 1))
        return self

    def _candidates(self) -> Ints:
        """The likeliest cells for each nucleus, by each cell's own spread."""
        (precision, determinant), count = self.metric, len(self.expected)
        handicap = (np.sqrt(determinant) / self.template.weight) ** (2 / (TAIL + 3))
        pool = KDTree(self.expected).query(self.points, 32)[1] if count > 2000 else np.zeros((0, 0), int)
        near = np.empty((len(self.points), min(P["k"], count)), int)
        likeliest(
            self.points, pool, self.expected, precision * handicap[:, None, None], WIDTH * handicap, near
        )
        return self.clues.widen(near)

    def _clutter(self) -> float:
        return self.quality.spurious * len(self.points) / self.model.volume

    def _weigh(self, cost: float) -> None:
        count, quality = len(self.points), self.quality
        prior = P["strength"] / 2 * (np.log1p(-quality.missing) - quality.spurious) - strain(self.pose[:3])
        total = self.matching.log_z - cost + prior + count * (np.log(self._clutter()) - quality.spurious)
        self.evidence = total + count * np.linalg.slogdet(self.pose[:3])[1]
        self.gain = total / count - np.log(count / self.model.volume) + 1

    def _learn(self) -> None:
        found, count, prior = self.matching, len(self.points), P["strength"]
        matched, expected = found.pair.sum(), found.alive @ self.template.presence
        # Where cells and nuclei are both left over, many are each other's and have only strayed.
        matched += P["stray"] * max(min(count, expected) - matched, 0)
        scatter = (found.pair * found.trust * found.squared).sum() / 3
        size = self.coefficients[AFFINE:] @ self.coefficients[AFFINE:]
        self.quality = Quality(
            noise=np.clip((self.quality.noise * scatter + prior) / (found.pair.sum() + prior), P["lo"], 6),
            bend=np.clip((size + 10) / (self.deformation.modes_used + 10), 0.2, 30),
            missing=np.clip((expected - matched + 0.01 * prior) / (expected + prior), 2e-3, 0.6),
            spurious=(max(count - matched, 0) + 0.01 * prior) / (count + prior),
        )

    def _update_sites(self, total: Floats, doubt: Floats, shift: Floats, force: Floats, rate: float) -> None:
        """A cell that is torn between nuclei, or probably has none, holds the deformation less firmly."""
        found = self.matching
        weight = found.pair * found.trust
        share = found.by_cell(weight)
        torn = found.by_cell(weight * found.trust * found.squared) - (force * (total @ force)).sum(
            axis=(1, 2)
        )
        firm = np.maximum(share - torn / 3, P["floor"] * share).clip(1e-6, 1)
        site = invert(total / firm[:, None, None] - doubt)[0]
        pull = site @ (shift + doubt @ force) + force
        self.site, self.pull = self.site + rate * (site - self.site), self.pull + rate * (pull - self.pull)
