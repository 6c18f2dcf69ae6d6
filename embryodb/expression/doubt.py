"""Stains that can be read in two ways, and what the gene's other stains and controls say of them.

The nuclei in question share one score: the chance that they are on. They are all on or all off, so a hundred of
them are no surer than one. Each reading is therefore taken through the model alone, and the results are averaged.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from embryodb.core.lineage import Flags, Floats, Lineage
from embryodb.expression.evidence import Measurement, Source
from embryodb.expression.replicates import judge
from embryodb.expression.split import SETTLED, score, weighed

DECISIVE = 50.0  # the odds that a replicate or a subtracted background adds
# How much the backgrounds of a gene's stains may differ, as SDs of the log, and how far signal may lie above them.
SPREADS, CONTRASTS = np.array([0.15, 0.5, 1.5]), np.log([2, 3, 5, 8, 12, 20, 40])
ABOVE_CONTROL = 1.25  # signal is at least this many times a control's median


@dataclass(frozen=True)
class Question:
    nuclei: Flags
    chance: float


@dataclass(frozen=True)
class Readings:
    likeliest: list[Source]
    others: list[tuple[float, list[Source]]]  # each with its chance; one stage's questions go the other way
    open: dict[str, float]  # the specimens that stay in doubt, and the chance that their nuclei are on


def question_of(scores: Floats) -> Question | None:
    """The nuclei that share a middling score, if more do than luck explains."""
    levels, counts = np.unique(scores[(scores > SETTLED) & (scores < 1 - SETTLED)], return_counts=True)
    if counts.max(initial=0) < max(3, 0.02 * np.isfinite(scores).sum()):
        return None
    chance = float(levels[counts.argmax()])
    return Question(scores == chance, chance)


def weigh(target: Lineage, cycle: float, measured: Sequence[Measurement], control: Floats) -> Readings:
    """The ways to read a gene's measurements. `control` holds the values of its blank stains, if any."""
    measured = [_against(control, one) for one in measured] if len(control) else measured
    asked = {at: question for at, one in enumerate(measured) if (question := question_of(one.score))}
    plain = [one.source() for one in measured]
    if not asked:
        return Readings(plain, [], {})

    def read(on: dict[int, bool]) -> list[Source]:
        return [
            measured[at].source(np.where(asked[at].nuclei, on[at], measured[at].score))
            if at in on
            else source
            for at, source in enumerate(plain)
        ]

    clear = [one for at, one in enumerate(measured) if at not in asked]
    if_off, if_on = (judge(target, read(dict.fromkeys(asked, on)), cycle) for on in (False, True))
    for at, question in asked.items():
        agrees = (if_on[at].status == "confirmed") - (if_off[at].status == "confirmed")
        odds = DECISIVE**agrees * _by_brightness(measured[at], question, clear)
        asked[at] = replace(question, chance=weighed(question.chance, odds))

    likeliest, others = {at: question.chance > 0.5 for at, question in asked.items()}, []
    for stage in dict.fromkeys(if_off[at].stage for at in asked):  # the surest replicate speaks for all
        group = [at for at in asked if if_off[at].stage == stage]
        chance = max((asked[at].chance for at in group), key=lambda one: abs(one - 0.5))
        likeliest |= dict.fromkeys(group, chance > 0.5)
        others.append((min(chance, 1 - chance), group))
    others = [(chance, group) for chance, group in others if chance > SETTLED]
    return Readings(
        read(likeliest),
        [(chance, read(likeliest | {at: not likeliest[at] for at in group})) for chance, group in others],
        {measured[at].specimen: asked[at].chance for _, group in others for at in group},
    )


def _against(control: Floats, measurement: Measurement) -> Measurement:
    """A doubtful stain, with all but its surely bright nuclei scored by how far they outshine a control."""
    if not (question := question_of(measurement.score)):
        return measurement
    middle, top = np.quantile(control, [0.5, 0.99])
    above = score(measurement.value, middle, max(2 * top - middle, ABOVE_CONTROL * middle))
    return replace(
        measurement, score=np.where(measurement.score <= question.chance, above, measurement.score)
    )


def _by_brightness(doubtful: Measurement, question: Question, clear: Sequence[Measurement]) -> float:
    """The odds that the nuclei in question are on, from the backgrounds of the stains that leave no doubt.

    Brightness counts only as far as those backgrounds are alike.
    """
    dark = [values for one in clear if len(values := one.value[one.score < SETTLED]) >= 3]
    if not dark:
        return 1.0
    if all(np.mean(values < 0) > 0.2 for values in dark) and np.nanmin(doubtful.value) > 0:
        return DECISIVE  # their backgrounds were subtracted, and a blank would lie around zero too
    tops = np.array([np.quantile(values, 0.9) for values in (*dark, doubtful.value[question.nuclei])])
    if (tops <= 0).any():
        return 1.0
    logs = np.log(tops) - np.append(0, CONTRASTS)[:, None] * (np.arange(len(tops)) == len(dark))
    fit = -len(tops) * logs.var(1)[:, None] / (2 * SPREADS**2) - len(dark) * np.log(SPREADS)
    likelihood = np.exp(fit - fit.max()).sum(1) + 1e-9
    # A gene that other stains show in few cells is seldom on in most.
    shown = np.mean([np.nanmean(one.score) for one in clear])
    widely = min(1, (shown + 0.1) / (question.nuclei.sum() / np.isfinite(doubtful.score).sum()))
    return float(widely * likelihood[1:].mean() / likelihood[0])
