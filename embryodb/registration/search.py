"""Find the stage and the pose: many starts get a cheap fit, and only the best get a full one."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
from scipy import sparse
from scipy.special import expit, softmax

from embryodb.core.lineage import Floats
from embryodb.registration.fitting import Fit
from embryodb.registration.nuclei import Nuclei
from embryodb.registration.poses import landmark_pose, starting_poses
from embryodb.registration.sampling import sampled
from embryodb.registration.target import Target
from embryodb.registration.variation import AFFINE, Model

STARTS = 6  # poses of each handedness
KEPT = 8  # the most rough fits that are carried on: four turns of a spiralian, and their mirror images
RIVALS = 4  # the most that get a full fit
STAGE_STEP = 0.16  # between the frames that are tried first, in cell cycles
MIRROR_ODDS = np.log(1 / 6)  # before looking
CLEAR = 0.8  # a fit with this much gain needs little more care


class Models:
    """A target's models by frame, built when first needed and shared between specimens."""

    def __init__(self, target: Target):
        self.target = target
        self.rough, self.full = cache(self._rough), lru_cache(2)(self._full)

    def _rough(self, index: int) -> Model:
        return Model(self.target.template(index), anchors=64, rank=80)

    def _full(self, index: int) -> Model:
        template = self.rough(index).template
        useful, affordable = np.clip(6 * template.members, 260, 600), max(3e6 / len(template.cell), 50)
        return Model(template, anchors=int(min(useful, affordable)))


@dataclass(frozen=True)
class Explanations:
    fits: list[Fit]  # distinct poses, the likeliest first
    chances: list[sparse.csr_array]  # for each, the probability of each nucleus being each of its candidates
    weights: Floats  # the poses' probabilities, if the specimen is like the target at all
    real: float  # the probability that it is


@dataclass(frozen=True)
class Search:
    """`stage` is the specimen's declared time on the target's clock."""

    nuclei: Nuclei
    models: Models
    stage: float | None
    rng: np.random.Generator

    def explain(self, hands: Iterable[int]) -> Explanations | None:
        """The poses and stages that fit, if any. A hand is 1 for the cloud as it is, and -1 mirrored."""
        root = np.sqrt(len(self.nuclei))
        blurs = np.linspace(0.5, 0, int(np.clip(root / 6, 4, 10)))
        fits = self._distinct(fit.run(blurs) for hand in hands for fit in self._starts(hand))
        control, bar = fits[max(len(fits) // 2, min(KEPT, len(fits) - 1))], self._score(fits[0]) - 6 * root
        fits = [*fits[:3], *(fit for fit in fits[3:KEPT] if self._score(fit) > bar), control]
        fits = self._distinct(fit.run([0, 0], settle=1) for fit in dict.fromkeys(fits))
        contrast, lead = fits[0].gain - control.gain, fits[0].evidence - fits[:3][-1].evidence
        if _realness(len(self.nuclei), np.inf, contrast, lead) < 0.5:
            return None

        # Evidence is noisier than the model believes, and the more so the more of it there is.
        heat = max(root / 2, 0.06 * len(self.nuclei) * max(contrast, fits[0].gain))
        fits = self._likely(fits, heat, 0.003)[0]
        fits = self._distinct(self._loosened(self._staged(fit), len(fits) > 1) for fit in fits)
        fits, weights = self._likely(fits, heat, 0.01)
        chances = dict(sampled(self._full(fit), self.rng) for fit in fits[:RIVALS])
        fits, shares = self._likely(self._distinct(chances), heat, 0)
        shares *= 1 - weights[RIVALS:].sum()
        real = _realness(len(self.nuclei), fits[0].gain, contrast, lead)
        return Explanations(fits, [chances[fit] for fit in fits], shares, real) if real >= 0.5 else None

    def _score(self, fit: Fit) -> float:
        """The log evidence, with the declared stage and the landmarks as priors."""
        target, index, late = self.models.target, fit.template.index, 0.0
        if self.stage is not None:
            late = (target.lineage.times[index] - self.stage) / (0.25 * target.cycle(index))
        priors = 2 * fit.clues.landmarks_met(fit.points) - np.log1p(late**2) / 2
        return float(fit.evidence + np.sqrt(len(self.nuclei)) * priors)

    def _distinct(self, fits: Iterable[Fit]) -> list[Fit]:
        """The best fit of each pose, best first."""
        kept: list[Fit] = []
        for fit in sorted(fits, key=self._score, reverse=True):
            if not any(_alike(fit, other) for other in kept):
                kept.append(fit)
        return kept

    def _likely(self, fits: list[Fit], heat: float, least: float) -> tuple[list[Fit], Floats]:
        odds, mirrored = (
            np.array([self._score(fit) / heat for fit in fits]),
            np.array([fit.mirrored for fit in fits]),
        )
        # A bilateral embryo fits well both ways, and its mirror image often somewhat better by chance.
        if good := [own for own, fit in zip(odds, fits, strict=True) if not fit.mirrored and fit.gain > 0.6]:
            odds[mirrored] -= np.clip(odds.max() - max(good), 0, 3.5)
        weights = softmax(odds + MIRROR_ODDS * mirrored)
        order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights > least)]
        return [fits[place] for place in order], weights[order]

    def _starts(self, hand: int) -> list[Fit]:
        rough = [self.models.rough(index) for index in self._stages()]
        found = [
            (score, model, pose)
            for model in rough
            for score, pose in starting_poses(self.nuclei.position, model.template, hand, STARTS)
        ]
        found.sort(key=lambda start: -start[0])
        # The best are often one pose at several stages, so the rest are other poses at the best stage.
        chosen = found[:2] + [start for start in found[2:] if start[1] is found[0][1]][: STARTS - 1]
        if self.stage is not None:
            declared = self.models.rough(self.models.target.nearest(self.stage))
            chosen.append(next(start for start in found if start[1] is declared))
        starts: list[tuple[Model, Floats | None]] = [(model, pose) for _, model, pose in chosen]
        starts += [(model, landmark_pose(self.nuclei, model.template, hand)) for model in rough]
        return [Fit(model, self.nuclei, pose) for model, pose in starts if pose is not None]

    def _stages(self) -> list[int]:
        """A few frames, spread over those with about as many cells, and the declared one."""
        target = self.models.target
        ratio = np.log(target.counts[target.usable] / len(self.nuclei))
        off = np.maximum(ratio - 0.25, -0.08 - ratio).clip(0)
        fitting = target.usable[off <= off.min() + 1e-9]
        times = target.lineage.times[fitting]
        many = np.clip(round(np.ptp(times) / STAGE_STEP / target.cycle(fitting[len(fitting) // 2])), 1, 8)
        wanted = np.quantile(times, (np.arange(many) + 0.5) / many, method="nearest").tolist()
        return sorted({target.nearest(time) for time in (*wanted, self.stage) if time is not None})

    def _staged(self, fit: Fit) -> Fit:
        """Walk through the target's frames while the fit improves, in ever smaller steps."""
        target, tried = self.models.target, {fit.template.index}
        for step in (STAGE_STEP / 2, STAGE_STEP / 4):
            for _ in range(8):
                here = fit.template.index
                if not (beside := target.beside(here, step * target.cycle(here)) - tried):
                    break
                tried |= beside
                # The fit in hand takes the same steps as its neighbours, or they would win by those alone.
                moved = (fit.moved_to(self.models.rough(index)) for index in (here, *sorted(beside)))
                fit = max((one.run([0.2, 0], settle=1) for one in moved), key=self._score)
        return fit

    def _loosened(self, fit: Fit, rivalled: bool) -> Fit:
        """Jolt a fit and keep what is better, since a sheet of cells can lock in one row out of place."""
        idle, patience = 0, 8 if rivalled else 2 if fit.gain > CLEAR else 4
        for _ in range(3 * patience):
            jolt = self.rng.normal(0, 2.5, fit.model.modes.shape[2] - AFFINE)
            jolted = fit.moved_to(fit.model, jolt).run([0.3, 0.2, 0, 0], settle=1)
            idle = 0 if jolted.evidence > fit.evidence + 2 else idle + 1
            fit = max(fit, jolted, key=self._score)
            if idle == patience:
                break
        return fit

    def _full(self, fit: Fit) -> Fit:
        cooling = (0.2, 0) if fit.gain > CLEAR else (0.35, 0.15, 0)
        return fit.moved_to(self.models.full(fit.template.index)).run(cooling, 3)


def _realness(count: int, gain: float, contrast: float, lead: float) -> float:
    """The probability that a specimen and the target are alike at all.

    An unrelated cloud can have some gain, above all if it is small or has the same outline, but then it fits
    about as well in several poses. So does a symmetric embryo, but far better in those than in the rest.

    Args:
        contrast: By how much the best pose's gain exceeds that of a wrong one.
        lead: And its log evidence that of the third best; the second may be its mirror twin.
    """
    root = np.sqrt(count)
    stands_out = max(lead / root - 2 + 1.3 * min(gain, 0.3), (contrast - 0.8) * root)
    luck = max(19 - count / 5.5, 0)  # some affine map fits any dozen points
    leeway = np.interp(count, (30, 100), (0.22, 0.4))  # an abnormal embryo fits no better than that
    return float(expit(3 * min(stands_out, ((gain + leeway) * count - luck) / root)))


def _alike(one: Fit, other: Fit) -> bool:
    first, second = (fit.points * fit.template.spacing for fit in (one, other))
    apart = np.median(np.linalg.norm(first - second, axis=1)) / one.template.spacing
    return one.mirrored == other.mirrored and bool(apart < np.clip(0.2 * len(first) ** (1 / 3), 0.6, 1.2))
