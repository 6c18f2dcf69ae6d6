"""Compare the replicates of a gene: which to use, and how to read those that may be background or signal.

The lowest population of such a stain is all on or all off, so a hundred of its nuclei are no surer than one. Each
reading is therefore taken through the hidden Markov model alone, and the results are averaged.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embryodb.core.arrays import Floats
from embryodb.core.lineage import Lineage
from embryodb.expression import parameters as p
from embryodb.expression.background import Scores
from embryodb.expression.evidence import Measurement, Source


@dataclass(frozen=True)
class Replicate:
    """A row of `expression_sources`."""

    source: str
    kind: str
    stage: float | None
    first_time: float
    last_time: float
    margin: float
    n_cells: int
    share_on: float
    agreement: float | None
    status: str

    @property
    def used(self) -> bool:
        return self.status in ("confirmed", "unconfirmed")


def compare_replicates(target: Lineage, sources: Sequence[Source], cycle: float) -> list[Replicate]:
    """Compare stains of one stage with each other, and reporters with each other. Each has rows that it saw."""
    times = [target.time[source.seen] for source in sources]
    stages = _stages(sources, [float(np.median(time)) for time in times], p.SAME_STAGE * cycle)
    replicates = {}
    for stage in set(stages):
        members = [index for index, other in enumerate(stages) if other == stage]
        calls, levels = np.array([_by_cell(target, sources[index]) for index in members]).swapaxes(0, 1)
        agreement = np.fmax(agreements(calls), shared_variance(levels))
        for index, call, pairs, status in zip(members, calls, agreement, consensus(agreement), strict=True):
            source, time = sources[index], times[index]
            if source.own and status != "confirmed":
                status = "unconfirmed"  # no other embryo overrules what the target itself shows
            replicates[index] = Replicate(
                source=source.specimen,
                kind=source.kind,
                stage=stage,
                first_time=float(time.min() if source.kind == "reporter" else np.median(time)),
                last_time=float(time.max() if source.kind == "reporter" else np.median(time)),
                margin=p.MARGIN * cycle,
                n_cells=int(np.isfinite(call).sum()),
                share_on=float(np.nanmean(call)),
                agreement=None if np.isnan(pairs).all() else float(np.nanmedian(pairs)),
                status=status,
            )
    return [replicates[index] for index in range(len(sources))]


def _in_common(rows: Floats) -> tuple[Floats, Floats, Floats]:
    """The values with 0 for NaN, 1 where they are known, and how many each two rows share; NaN if too few."""
    seen = np.isfinite(rows) * 1.0
    shared = seen @ seen.T
    shared[(shared < p.FEWEST_SHARED) | np.eye(len(rows), dtype=bool)] = np.nan
    return np.nan_to_num(rows), seen, shared


def agreements(calls: Floats) -> Floats:
    """Cohen's kappa of each two rows of 0, 1 and NaN, tempered so that two blank stains agree."""
    on, seen, shared = _in_common(calls)
    share, both = on @ seen.T / shared, on @ on.T / shared
    differ, by_chance = share + share.T - 2 * both, share + share.T - 2 * share * share.T
    return 1 - differ / (by_chance + p.TOLERATED)


def shared_variance(levels: Floats) -> Floats:
    """The squared correlation of each two rows, less what luck could give, or NaN unless that is positive.

    Replicates of a graded gene may agree in it and not in their states, if one is the noisier.
    """
    values, seen, shared = _in_common(levels)
    mean = values @ seen.T / shared
    variance = values**2 @ seen.T / shared - mean**2
    variance[variance <= p.LEAST_NOISE * mean**2] = np.nan
    correlation = (values @ values.T / shared - mean * mean.T) / np.sqrt(variance * variance.T)
    beyond = correlation - 2 / np.sqrt(shared)
    return np.where(beyond > 0, beyond**2, np.nan)


def consensus(agreement: Floats) -> list[str]:
    """Each replicate's status. A consensus is more than half of them, joined by chains of agreement."""
    compared, joined = np.isfinite(agreement), (agreement >= p.AGREE) | np.eye(len(agreement), dtype=bool)
    for _ in range(len(agreement).bit_length()):
        joined = joined @ joined
    confirmed = 2 * (joined & compared).sum(1) >= np.maximum(compared.sum(1), 1)
    outvoted = (compared & confirmed).any(1)
    cases = [~compared.any(1), confirmed, outvoted]
    return np.select(cases, ["unconfirmed", "confirmed", "outlier"], "no consensus").tolist()


def _stages(sources: Sequence[Source], times: list[float], margin: float) -> list[float | None]:
    """A stain's declared stage; else that of the stains near it in time, or their mean time."""
    groups: list[list[int]] = []
    stains = [index for index, source in enumerate(sources) if source.kind == "stain"]
    for index in sorted(stains, key=lambda index: (sources[index].stage is None, times[index])):
        if sources[index].stage is None:
            distances = [abs(np.mean([times[other] for other in group]) - times[index]) for group in groups]
        else:
            distances = [0 if sources[group[0]].stage == sources[index].stage else np.inf for group in groups]
        if min(distances, default=np.inf) <= margin:
            groups[int(np.argmin(distances))].append(index)
        else:
            groups.append([index])
    stages: dict[int, float] = {}
    for group in groups:
        declared = sources[group[0]].stage
        mean = float(np.mean([times[index] for index in group]))
        stages |= dict.fromkeys(group, mean if declared is None else declared)
    return [stages.get(index) for index in range(len(sources))]


def _by_cell(target: Lineage, source: Source) -> tuple[Floats, Floats]:
    """For each cell of the target: 1 if the source has it mostly on and 0 if off, and its mean signal; or NaN."""
    found, count, seen = source.candidates, len(target.cells), source.mass >= p.SEEN
    cell = target.cell[source.rows]
    mass, on = (np.bincount(cell, seen * values, count) for values in (source.mass, source.on))
    mass = np.where(mass > 0, mass, np.nan)
    signal = np.bincount(cell[found.slot], seen[found.slot] * found.probability * found.signal, count)
    return np.where(mass > 0, 2 * source.share * on > mass, np.nan), signal / mass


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
    logs = np.log(tops) - np.append(0, p.CONTRASTS)[:, None] * np.eye(len(tops))[-1]
    spreads = p.BACKGROUND_SPREADS
    fit = -len(tops) * logs.var(1)[:, None] / (2 * spreads**2) - len(dark) * np.log(spreads)
    likelihood = np.exp(fit - fit.max()).sum(1) + p.LEAST_NOISE
    # A gene that other stains show in few cells is seldom on in most.
    shown = np.mean([np.nanmean(one.above) for one in others])
    widely = min(1, (shown + p.SETTLED) * np.isfinite(asked.above).sum() / len(own))
    return float(widely * likelihood[1:].mean() / likelihood[0])
