"""Find the stage and the pose: many starts get a cheap fit, and only the best get a full one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from embryodb.registration.clues import Nuclei
from embryodb.registration.fitting import Fit, Model
from embryodb.registration.poses import landmark_pose, starting_poses
from embryodb.registration.target import Target
from embryodb.registration.variation import variation

STARTS = 6  # of each handedness
KEPT = 8  # rough fits that are carried on
RIVALS = 4  # the most that get a full fit
JOLTS, PATIENCE = 16, 5
STAGE_STEP = 0.16  # between the frames that are tried first, in cell cycles
MIRROR_ODDS = np.log(1 / 6)  # before looking


class Models:
    """A target's models, built when first needed and shared between specimens."""

    def __init__(self, target: Target):
        self.target = target
        self.rough, self.full = cache(self._rough), lru_cache(2)(self._full)

    def _rough(self, index: int) -> Model:
        template = self.target.template(index)
        return Model(template, variation(template, anchors=40).leading(40))

    def _full(self, index: int) -> Model:
        template = self.rough(index).template
        return Model(template, variation(template, int(np.clip(3e6 / len(template.cell), 50, 600))))


@dataclass(frozen=True)
class Explanations:
    fits: list[Fit]  # distinct poses, the likeliest first
    weights: np.ndarray  # their probabilities, if one of them is right
    contrast: float  # by how much the best pose's gain exceeds that of a wrong one
    lead: float  # and its log evidence that of the third best; the second may be its mirror twin


def search(
    nuclei: Nuclei, models: Models, hands: Iterable[int], stage: float | None, rng: np.random.Generator
) -> Explanations:
    """The poses and stages that explain a cloud.

    Args:
        hands: 1 for the cloud as it is, -1 for its mirror image.
        stage: Its declared time on the target's clock.
    """
    target, root = models.target, np.sqrt(len(nuclei))

    def score(fit: Fit) -> float:
        late = 0 if stage is None else target.lineage.times[fit.template.index] - stage
        late /= 0.25 * target.cycle(fit.template.index) if stage else 1
        return fit.evidence - root / 2 * np.log1p(late**2) + 2 * root * fit.landmarks_met

    def distinct(fits: Iterable[Fit]) -> list[Fit]:
        kept: list[Fit] = []
        for fit in sorted(fits, key=score, reverse=True):
            if not any(_alike(fit, other) for other in kept):
                kept.append(fit)
        return kept

    blurs = np.linspace(0.5, 0, max(4, round(len(nuclei) ** 0.5 / 6)))
    fits = distinct(fit.run(blurs) for fit in _starts(nuclei, models, hands, stage))
    control = fits[max(len(fits) // 2, min(KEPT, len(fits) - 1))]
    fits = [*fits[:3], *(fit for fit in fits[3:KEPT] if score(fit) > score(fits[0]) - 6 * root)]
    fits = distinct(fit.run([0, 0, 0]) for fit in dict.fromkeys((*fits, control)))
    contrast, lead = fits[0].gain - control.gain, fits[0].evidence - fits[:3][-1].evidence
    # Evidence is noisier than the model believes, and the more so the more of it there is.
    heat = max(root / 2, 0.06 * len(nuclei) * max(contrast, fits[0].gain))

    def weights(fits: list[Fit]) -> np.ndarray:
        odds = np.array([(score(fit) - score(fits[0])) / heat + MIRROR_ODDS * fit.mirrored for fit in fits])
        return np.exp(odds - odds.max()) / np.exp(odds - odds.max()).sum()

    def likely(fits: list[Fit], least: float) -> list[Fit]:
        share = weights(fits)
        return [fits[place] for place in np.argsort(-share, kind="stable") if share[place] > least]

    fits = distinct(_loosened(_best_stage(fit, models, score), rng) for fit in likely(fits, 0.003))
    fits = likely(fits, 0.01)
    rest = weights(fits)[RIVALS:].sum()
    cooling = (0.2, 0) if fits[0].gain > 0.8 else (0.4, 0.25, 0.1, 0)  # a clear fit needs little
    fits = [fit.moved_to(models.full(fit.template.index)).run(cooling, settle=3) for fit in fits[:RIVALS]]
    fits = likely(distinct(fits), 0)
    return Explanations(fits, weights(fits) * (1 - rest), contrast, lead)


def _starts(nuclei: Nuclei, models: Models, hands: Iterable[int], stage: float | None) -> list[Fit]:
    rough = [models.rough(index) for index in _stages(len(nuclei), models.target, stage)]
    fits = []
    for hand in hands:
        found = [
            (score, model, pose)
            for model in rough
            for score, pose in starting_poses(nuclei.position, model.template, hand, STARTS)
        ]
        # The best are often one pose at several stages; the rest make sure of other poses.
        found.sort(key=lambda start: -start[0])
        chosen = found[:2] + [start for start in found[2:] if start[1] is found[0][1]][: STARTS - 1]
        fits += [Fit(model, nuclei, pose) for _, model, pose in chosen]
        marked = ((model, landmark_pose(nuclei, model.template, hand)) for model in rough)
        fits += [Fit(model, nuclei, pose) for model, pose in marked if pose is not None]
    return fits


def _stages(count: int, target: Target, stage: float | None) -> list[int]:
    """A few frames, spread over those with about as many cells, and the declared one."""
    times, usable = target.lineage.times, target.usable
    ratio = np.log(target.counts[usable] / count)
    off = np.maximum(ratio - 0.25, -0.08 - ratio).clip(0)
    fitting = usable[off <= off.min() + 1e-9]
    many = np.clip(
        round(np.ptp(times[fitting]) / STAGE_STEP / target.cycle(fitting[len(fitting) // 2])), 1, 8
    )
    wanted = np.quantile(times[fitting], (np.arange(many) + 0.5) / many)
    found = {int(fitting[np.abs(times[fitting] - time).argmin()]) for time in wanted}
    return sorted(found if stage is None else found | {target.nearest(stage)})


def _best_stage(fit: Fit, models: Models, score: Callable[[Fit], float]) -> Fit:
    """Walk through the target's frames while the fit improves, in ever smaller steps."""
    target, tried = models.target, {fit.template.index}
    for share in (1 / 2, 1 / 4):
        for _ in range(8):
            index = fit.template.index
            beside = target.beside(index, share * STAGE_STEP * target.cycle(index))
            moved = [fit.moved_to(models.rough(index)).run([0.2, 0, 0]) for index in sorted(beside - tried)]
            tried |= beside
            if (best := max([fit, *moved], key=score)) is fit:
                break
            fit = best
    return fit


def _loosened(fit: Fit, rng: np.random.Generator) -> Fit:
    """Jolt a fit and keep what is better, since a sheet of cells can lock in one row out of place."""
    idle = 0
    for _ in range(JOLTS):
        jolted = fit.moved_to(fit.model).jolted(rng).run([0.3, 0.2, 0, 0], settle=1)
        idle = 0 if jolted.evidence > fit.evidence + 2 else idle + 1
        fit = max(fit, jolted, key=lambda one: one.evidence)
        if idle >= (1 if fit.gain > 1.3 else PATIENCE):
            break
    return fit


def _alike(one: Fit, other: Fit) -> bool:
    first, second = (fit.points * fit.template.spacing for fit in (one, other))
    apart = np.median(np.linalg.norm(first - second, axis=1)) / one.template.spacing
    return one.mirrored == other.mirrored and bool(apart < np.clip(0.2 * len(first) ** (1 / 3), 0.6, 1.2))
