"""Fate transformations: clones that have taken on the timing, expression and movement of another.

Two clones are compared descendant by descendant, with sisters paired in the order of their names.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from embryodb.comparison import parameters as tuned
from embryodb.comparison.cohort import Cohort
from embryodb.core.arrays import Flags, Floats, Ints
from embryodb.core.geometry import squares
from embryodb.core.statistics import first_known, mean, median

Profile = tuple[str, Floats]  # a key of FATE_EVIDENCE, and (embryos, cells) values

FLAT = 1e-6  # of the greatest variance, below which an embryo has no depth along an axis
# The priors, for each half of a clone.
_OTHER, _PARTIAL = np.log(tuned.FATE_OTHER_CHANGE) / 2, np.sqrt(tuned.FATE_PARTIAL)


@dataclass(frozen=True)
class FateChange:
    name: str
    resembles: str
    probability: float
    evidence: dict[str, float]  # by kind of profile: log10 of the Bayes factor against its own fate


def movement_profiles(position: Floats, parent: Ints, control: Flags) -> list[Profile]:
    """How far each cell lies from her mother, and how much deeper: what does not depend on where a clone is."""
    usual = mean(position[control])
    centre = mean(usual)
    covariance = np.nan_to_num(mean((usual - centre)[:, None] * (usual - centre)[..., None]))
    radius = np.sqrt(
        ((position - centre) @ np.linalg.pinv(covariance, FLAT) * (position - centre)).sum(axis=2).clip(0)
    )
    rootless = np.where(parent < 0, np.nan, 0)
    step = np.sqrt(squares(position - position[:, parent]))
    return [("movement", step + rootless), ("movement", radius - radius[:, parent] + rootless)]


def fate_changes(cohort: Cohort, profiles: Sequence[Profile], treated: Flags) -> list[FateChange]:
    """The probable transformations, in the order of the tree."""
    members = _descendants(cohort)
    sides = members[:, 1:3]
    means = [_Means.of(kind, values, treated) for kind, values in profiles]
    means = [one for one in means if one.noise > 0 and one.spread > 0]
    if not means:
        return []
    measured = np.isfinite([one.treated + one.control for one in means]).sum(axis=0) > 0
    fewest = measured[members].sum(axis=1)[sides].min(axis=1) * (sides.min(axis=1) >= 0)
    clones, found = np.flatnonzero(fewest >= tuned.FEWEST_FATE_CELLS), []
    for clone in clones.tolist():
        others, prior = _candidates(cohort, clone, clones)
        if not len(others):
            continue
        halves = {kind: np.zeros((2, len(others))) for kind, _ in profiles}
        for one in means:
            halves[one.kind] += [
                one.log_bayes_factors(members[half], members[sides[others]][:, side])
                for side, half in enumerate(sides[clone])
            ]
        # Where only one daughter's clone has changed, the transformation is hers. So the weaker one counts twice.
        weaker = np.argmin(sum(halves.values()), axis=0), np.arange(len(others))
        evidence = {kind: 2 * log[weaker] for kind, log in halves.items()}
        odds = np.log(prior) + special.logit(tuned.FATE_PRIOR) + sum(evidence.values())
        probability = special.softmax(np.append(odds, 0))[:-1]
        found += [
            FateChange(
                cohort.names[clone],
                cohort.names[others[best]],
                float(probability[best]),
                {kind: float(log[best] / np.log(10)) for kind, log in evidence.items()},
            )
            for best in np.argsort(-probability, kind="stable")
            if probability[best] >= tuned.LEAST_FATE_PROBABILITY
        ]
    return found


def _descendants(cohort: Cohort) -> Ints:
    """For each cell, itself, its daughters, theirs and so on, in fixed places; -1 where there is none."""
    daughters = np.vstack([cohort.daughters, [-1, -1]])
    daughters[daughters[:, 0] == daughters[:, 1], 1] = -1
    generations = [np.arange(len(cohort))[:, None]]
    for _ in range(tuned.FATE_GENERATIONS - 1):
        generations.append(daughters[generations[-1]].reshape(len(cohort), -1))
    return np.hstack(generations)


def _candidates(cohort: Cohort, clone: int, clones: Ints) -> tuple[Ints, Floats]:
    """The separate clones within a generation of this one, and their prior. Near kin share most of their state."""
    generation, end = cohort.generation, cohort.subtree_end
    nested = ((clones <= clone) & (clone < end[clones])) | ((clone <= clones) & (clones < end[clone]))
    others = clones[~nested & (abs(generation[clones] - generation[clone]) <= 1)]
    ancestors = np.flatnonzero(end[:clone] > clone)
    shared = ((ancestors <= others[:, None]) & (others[:, None] < end[ancestors])).sum(axis=1)
    prior = tuned.FATE_KINSHIP ** (generation[others] - 2.0 * shared)
    prior *= np.where(generation[others] == generation[clone], 1, tuned.FATE_HETEROCHRONY)
    return others, prior / prior.sum()


@dataclass(frozen=True)
class _Means:
    """A profile's group medians for each cell, followed by a NaN for the cell -1."""

    kind: str
    treated: Floats
    control: Floats
    noise: float  # the variance of their difference by chance
    spread: float  # that between cells

    @classmethod
    def of(cls, kind: str, values: Floats, treated: Flags) -> "_Means":
        groups = values[treated], values[~treated]
        centres = [median(group) for group in groups]
        counts = [np.isfinite(group).sum(axis=0) for group in groups]
        both = np.isfinite(centres[0] + centres[1])
        squared = sum(
            np.nansum((group - centre)[:, both] ** 2) for group, centre in zip(groups, centres, strict=True)
        )
        df = (counts[0] + counts[1] - 2)[both].sum()
        noise = squared / df * mean(1 / counts[0][both] + 1 / counts[1][both]) if df else np.nan
        spread = mean((centres[1] - mean(centres[1])) ** 2)
        return cls(
            kind, np.append(centres[0], np.nan), np.append(centres[1], np.nan), float(noise), float(spread)
        )

    def log_bayes_factors(self, own: Ints, others: Ints) -> Floats:
        """Of each other clone's pattern against the clone's own, over the cells that all three have.

        The other clone may look as in the controls or, if it kept its fate, as in the treated embryos.
        A gene or a movement can be lost without a change of fate, which leaves the pattern of most clones.
        """
        observed, patterns = self.treated[own], self.control[others]
        known = np.isfinite(observed + self.control[own] + patterns)
        generation = np.log2(np.arange(len(own)) + 1).astype(int)
        size = (known @ (generation[:, None] == generation).astype(float)).clip(1)
        weight = known / np.sqrt(size)  # the cells of a generation vary together

        def fit(pattern: Floats) -> Floats:
            return self._log_likelihood(np.where(known, observed - pattern, 0), weight)

        def distance(one: Floats, other: Floats) -> Floats:
            return (weight * np.where(known, one - other, 0) ** 2).sum(axis=1)

        usual, beside = self.control[own], first_known(self.treated[others], patterns)
        kept_its_fate = distance(beside, patterns) < tuned.FATE_KEPT * distance(usual, patterns)
        ends = patterns, np.where(kept_its_fate[:, None], beside, patterns)
        fits = [fit(usual + degree * (end - usual)) for end in ends for degree in tuned.FATE_DEGREES]
        model = np.logaddexp.reduce(fits) - np.log(len(fits))
        lost = -np.inf if self.kind == "timing" else _OTHER + fit(median(patterns))
        factor = np.logaddexp(model, lost) - np.logaddexp(fit(usual), lost)
        return np.logaddexp(np.log1p(-_PARTIAL) + factor, np.log(_PARTIAL))

    def _log_likelihood(self, residual: Floats, weight: Floats) -> Floats:
        """Of residuals of uncertain size, with or without a shift that all share, up to a constant."""
        total = weight.sum(axis=1)
        count = tuned.FATE_EVIDENCE[self.kind] * total
        floor = self.noise + tuned.FATE_TOLERANCE * self.spread
        shift, square = ((weight * residual**power).sum(axis=1) / total.clip(1) for power in (1, 2))
        # A shift uses up one observation, of which this half of the clone has half.
        paid = count.clip(max=1 / 2)

        def student(square: Floats, count: Floats) -> Floats:
            return -count / 2 * np.log1p(square / floor)

        occam = paid / 2 * np.log(floor / (2 * count.clip(1 / 2) * (floor + self.spread + square)))
        return np.logaddexp(student(square, count), _OTHER + occam + student(square - shift**2, count - paid))
