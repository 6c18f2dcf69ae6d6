"""Stains whose lowest population may be background or signal, and what the gene's other stains say of them.

Those nuclei are all on or all off, so a hundred of them are no surer than one. Each reading is therefore taken
through the hidden Markov model alone, and the results are averaged.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embryodb.core.lineage import Floats, Lineage
from embryodb.expression import parameters as p
from embryodb.expression.background import Scores
from embryodb.expression.evidence import Measurement, Source
from embryodb.expression.replicates import compare_replicates


@dataclass(frozen=True)
class Readings:
    likeliest: list[Source]
    others: list[tuple[float, list[Source]]]  # each with its probability; one stage's stains go the other way
    unsure: dict[str, float]  # those specimens, and the probability that their lowest population is signal


def readings_of(target: Lineage, cycle: float, measured: Sequence[Measurement]) -> Readings:
    """The ways to read a gene's measurements."""
    sure = [one.scores for one in measured if one.scores.ubiquity < p.SETTLED]
    chances = [_weighed(one.scores.ubiquity, _by_backgrounds(one.scores, sure)) for one in measured]
    sources = [one.source(chance) for one, chance in zip(measured, chances, strict=True)]
    asked = [at for at, chance in enumerate(chances) if p.SETTLED < chance < 1 - p.SETTLED]
    if not asked:
        return Readings(sources, [], {})

    def read(on: dict[int, bool]) -> list[Source]:
        return [measured[at].source(float(on[at])) if at in on else one for at, one in enumerate(sources)]

    if_off, if_on = (
        compare_replicates(target, read(dict.fromkeys(asked, on)), cycle) for on in (False, True)
    )
    for at in asked:
        agrees = (if_on[at].status == "confirmed") - (if_off[at].status == "confirmed")
        chances[at] = _weighed(chances[at], p.REPLICATE_ODDS**agrees)
    likeliest, others = dict[int, bool](), []
    for stage in dict.fromkeys(if_off[at].stage for at in asked):  # the surest replicate speaks for all
        group = [at for at in asked if if_off[at].stage == stage]
        chance = max((chances[at] for at in group), key=lambda one: abs(one - 1 / 2))
        likeliest |= dict.fromkeys(group, chance > 1 / 2)
        others.append((min(chance, 1 - chance), group))
    return Readings(
        read(likeliest),
        [(chance, read(likeliest | {at: not likeliest[at] for at in group})) for chance, group in others],
        {
            measured[at].specimen: chances[at]
            for chance, group in others
            if chance > p.SETTLED
            for at in group
        },
    )


def _weighed(chance: float, odds: float) -> float:
    return chance * odds / (chance * odds + 1 - chance)


def _lowest(scores: Scores) -> Floats:
    return scores.value[scores.above < 1 / 2]


def _by_backgrounds(asked: Scores, sure: Sequence[Scores]) -> float:
    """The odds that a stain's lowest population is signal, from the backgrounds of the stains that leave no doubt.

    Brightness counts only as far as those backgrounds are alike, and only for a stain that is ambiguous itself.
    """
    if not asked.ubiquity or not len(own := _lowest(asked)):
        return 1.0
    others = [one for one in sure if one is not asked]
    if not (dark := [values for one in others if len(values := _lowest(one)) >= p.FEWEST_MEMBERS]):
        return 1.0
    subtracted, negative = max(np.mean(values < 0) for values in dark) > p.SUBTRACTED_SHARE, np.mean(own < 0)
    if subtracted and negative < p.CENTRED_SHARE and (negative or asked.ubiquity > p.SETTLED):
        return p.SUBTRACTED_ODDS  # a blank would lie around zero too
    tops = np.array([np.quantile(values, p.COVERAGE) for values in (*dark, own)])
    if asked.ubiquity < p.SETTLED or (tops <= 0).any():
        return 1.0
    logs, spreads = (
        np.log(tops) - np.append(0, p.CONTRASTS)[:, None] * np.eye(len(tops))[-1],
        p.BACKGROUND_SPREADS,
    )
    fit = -len(tops) * logs.var(1)[:, None] / (2 * spreads**2) - len(dark) * np.log(spreads)
    likelihood = np.exp(fit - fit.max()).sum(1) + p.LEAST_NOISE
    # A gene that other stains show in few cells is seldom on in most.
    shown = np.mean([np.nanmean(one.above) for one in others])
    widely = min(1, (shown + p.SETTLED) * np.isfinite(asked.above).sum() / len(own))
    return float(widely * likelihood[1:].mean() / likelihood[0])
