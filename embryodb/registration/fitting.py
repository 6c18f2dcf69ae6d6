"""From one pose, infer the deformation and the matching together, by expectation propagation.

Each cell's position is predicted from all the other cells' matches and never from its own, so that the
deformation cannot explain away a wrong match.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from embryodb.core.geometry import is_mirror
from embryodb.core.lineage import Floats, Ints
from embryodb.registration.clues import Clues
from embryodb.registration.deformation import Deformation
from embryodb.registration.kernels import invert, propagate, pulls
from embryodb.registration.matching import Matching, Spread
from embryodb.registration.nuclei import Nuclei
from embryodb.registration.poses import strain
from embryodb.registration.variation import AFFINE, Model

ROUNDS = 12  # of belief propagation, for each matching
PRIOR = 30  # how many nuclei the prior on a specimen's quality is worth


@dataclass(frozen=True)
class Quality:
    """What is learnt about the specimen along the way."""

    noise: float = 1.0  # multiplies each cell's own variance
    bend: float = 1.0  # multiplies the variance of the joint modes
    missing: float = 0.05  # the share of cells without a nucleus
    spurious: float = 0.03  # the share of nuclei without a cell


class Fit:
    """One explanation of a specimen. `pose` (4 x 3) takes row vectors into the template's units."""

    # These hold after `run`.
    matching: Matching
    deformation: Deformation
    spread: Spread
    pull: Floats  # that, with `deformation`, gave `matching`
    evidence: float  # the log probability density of the nuclei
    gain: float  # that, per nucleus, over the density of nuclei scattered through the target

    def __init__(self, model: Model, nuclei: Nuclei, pose: Floats):
        self.model, self.template, self.nuclei, self.pose = model, model.template, nuclei, pose
        self.points = nuclei.position @ pose[:3] + pose[3]
        self.quality, self.clues = Quality(), Clues(nuclei, model.template)
        count = len(model.template.cell)
        self._site: Floats = np.zeros((count, 3, 3))  # the sites for the next step
        self._pull: Floats = np.zeros((count, 3, 1))

    @property
    def mirrored(self) -> bool:
        return is_mirror(self.pose[:3])

    def run(self, blurs: Iterable[float], settle: int = 0) -> Self:
        """Take a step for each blur, an extra SD in spacings. Each is followed by `settle` cheap ones."""
        for blur in blurs:
            covariance = self.quality.noise * self.model.own + blur**2 * np.eye(3)
            if not self._site.any():  # the first matches come from the pose alone
                self.spread = Spread(covariance)
                force = self._rematch(np.zeros_like(self._pull))
                self._site, self._pull = self._sites(np.zeros_like(self._site), self._pull, force)
                continue
            solved = self.deformation = Deformation(self.model.modes, self._site, self.quality.bend)
            self.spread, self.pull = Spread(covariance + solved.doubt), self._pull
            force = self._rematch(shift := solved.shift(self.pull))
            for _ in range(settle):
                self.pull = solved.pulled(self.pull, shift, force)
                force = self._rematch(shift := solved.shift(self.pull), self.matching.near)
            self._weigh(solved.cost(self.pull, shift))
            if not blur:
                self._learn()
            site, pull = self._sites(solved.doubt, shift, force)
            self._site, self._pull = 0.3 * self._site + 0.7 * site, 0.3 * self.pull + 0.7 * pull
        return self

    def moved_to(self, model: Model, jolt: Floats | None = None, pair: Floats | None = None) -> "Fit":
        """A fit to another model, perhaps of another moment, that starts from these matches.

        `jolt` holds coefficients of the model's modes, by which that start is deformed. `pair` holds
        probabilities to use in place of the matching's.
        """
        old, new, found = self.template, model.template, self.matching
        change = (self.deformation.coefficients(self.pull)[:AFFINE] * self.model.slack).reshape(3, 4).T
        pose = np.r_[self.pose[:3], [self.pose[3] - change[3]]] @ np.linalg.inv(np.eye(3) + change[:3])
        pose[3] += (old.centre - new.centre) / old.spacing
        fit = Fit(model, self.nuclei, pose * old.spacing / new.spacing)
        place = new.place_of(old.cell)[found.near]
        pair = found.pair if pair is None else pair
        weight, place = pair * found.grip * (place >= 0), place.clip(0)
        share, sure = (
            np.bincount(place.ravel(), each.ravel(), len(new.cell)) for each in (weight, weight * pair)
        )
        offset = pulls(fit.points, place, new.mean, weight) / share.clip(1e-9)[:, None]
        if jolt is not None:
            offset += model.modes[:, :, AFFINE:] @ jolt
        precision = invert(model.own * self.quality.noise + 0.03 * np.eye(3))[0]
        fit.quality, fit._site = self.quality, precision * sure.clip(1e-6, 1)[:, None, None]
        fit._pull = fit._site @ offset[..., None]
        return fit

    def _rematch(self, shift: Floats, near: Ints | None = None) -> Floats:
        """Match nuclei to shifted cells, and return the log likelihood's gradient there."""
        template = self.template
        expected, seen = template.mean + shift[..., 0], (1 - self.quality.missing) * template.presence
        if near is None:
            near = self.clues.widen(self.spread.candidates(self.points, expected, template.weight))
        odds, squared = self.spread.density(self.points, near, expected, seen / self.clutter)
        self.clues.weigh(odds, near)
        tree = template.mother, template.born, template.ended
        pair, alive, log_z = propagate(odds, near, *tree, 1 - seen, ROUNDS)
        self.matching = Matching(near, pair, squared, alive, log_z)
        offset = pulls(self.points, near, expected, pair * self.matching.grip)
        return np.einsum("mab,mb->ma", self.spread.precision, offset)[..., None]

    @property
    def clutter(self) -> float:
        """The density of spurious nuclei."""
        return self.quality.spurious * len(self.points) / self.model.volume

    def _weigh(self, cost: float) -> None:
        count, quality = len(self.points), self.quality
        prior = PRIOR / 2 * (np.log1p(-quality.missing) - quality.spurious) - strain(self.pose[:3])
        total = self.matching.log_z - cost + prior + count * (np.log(self.clutter) - quality.spurious)
        self.evidence = float(total + count * np.linalg.slogdet(self.pose[:3])[1])
        self.gain = float(total / count - np.log(count / self.model.volume) + 1)

    def _learn(self) -> None:
        found, count = self.matching, len(self.points)
        matched, expected = found.pair.sum(), found.alive @ self.template.presence
        scatter = (found.pair * found.grip * found.squared).sum() / 3
        bending = self.deformation.coefficients(self.pull)[AFFINE:]
        # Where cells and nuclei are both left over, most have only strayed, unless members show the spread.
        paired = matched + 0.8 * (1 - self.template.trust) * max(min(count, expected) - matched, 0)
        self.quality = Quality(
            noise=np.clip((self.quality.noise * scatter + PRIOR) / (matched + PRIOR), 0.1, 6),
            bend=np.clip((bending @ bending + 10) / (self.deformation.modes_used + 10), 0.2, 30),
            missing=np.clip((expected - paired + 0.01 * PRIOR) / (expected + PRIOR), 2e-3, 0.6),
            spurious=(max(count - paired, 0) + 0.01 * PRIOR) / (count + PRIOR),
        )

    def _sites(self, doubt: Floats, shift: Floats, force: Floats) -> tuple[Floats, Floats]:
        """A cell that is torn between nuclei, or probably has none, holds the deformation less firmly."""
        found, covariance = self.matching, self.spread.covariance
        weight = found.pair * found.grip
        share, scatter = found.by_cell(weight), found.by_cell(weight * found.grip * found.squared)
        torn = (scatter - (force * (covariance @ force)).sum(axis=(1, 2))) / 3
        firm = np.maximum(share - torn, 0.4 * share).clip(1e-6, 1)
        site = invert(covariance / firm[:, None, None] - doubt)[0]
        return site, site @ (shift + doubt @ force) + force
