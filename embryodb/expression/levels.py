"""How much of a gene each nucleus has: the mean over replicates, smoothed and interpolated on the tree.

On the scale asinh(level / knee) a level diffuses along the lineage, fast where the gene is on and hardly where it is
off. Its posterior is that of a Kalman smoother on a tree.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numba import njit

from embryodb.core.arrays import Floats, Ints, sums
from embryodb.core.lineage import Lineage
from embryodb.expression import parameters as p
from embryodb.expression.evidence import Source
from embryodb.expression.hmm import Tree
from embryodb.expression.states import Fit, confidence, seen_between

TINY = 1e-12
NORMAL_QUANTILE = 1.645  # of the absolute value of a standard normal, at `COVERAGE`


@dataclass(frozen=True)
class Levels:
    """At some rows of a lineage, among them each cell's first and last."""

    rows: Ints
    level: Floats
    se: Floats  # of that mean
    spread: Floats  # the SD between embryos
    n_embryos: Ints


@dataclass(frozen=True)
class _Observations:
    """Of replicates: an entry for each source and row of the target."""

    source: Ints
    row: Ints
    shared: Ints  # the same number where replicates measure the same thing
    weight: Floats  # the probability that the row was measured
    value: Floats
    variance: Floats  # over the nuclei that it may be


def infer_levels(
    target: Lineage, tree: Tree, sources: Sequence[Source], fit: Fit, on: Floats
) -> Levels | None:
    """From the sources that `fit` uses, and each nucleus's probability of being on. None if none has values."""
    stages: dict[float | None, list[Source]] = {}
    for source, replicate in zip(sources, fit.replicates, strict=True):
        if replicate.used and np.isfinite(source.candidates.signal).any():
            stages.setdefault(replicate.stage, []).append(source)
    if not stages:
        return None
    groups = _equal_brightness(target, stages, on, fit.model.trust)
    row, weight, value, variance = (
        np.concatenate([getattr(group, name) for group in groups])
        for name in ("row", "weight", "value", "variance")
    )
    dark = np.abs(value[on[row] < 1 / 2])
    noise = float(np.quantile(dark, p.COVERAGE)) / NORMAL_QUANTILE if len(dark) else 0.0
    knee = max(p.KNEE * float(np.quantile(value, p.BRIGHT)), noise, TINY)

    kept = np.zeros(len(target), bool)
    kept[row] = kept[target.cells.first_row] = kept[target.cells.last_row] = True
    rows, node = np.flatnonzero(kept), np.cumsum(kept) - 1
    parent = np.where(tree.parent[rows] < 0, -1, node[tree.parent[rows]])
    mass = np.bincount(node[row], weight, len(rows))
    mean, scatter = (
        np.bincount(node[row], weight * one, len(rows)) / (mass + TINY) for one in (value, variance)
    )
    scaled, slope = np.arcsinh(mean / knee), np.hypot(mean, knee)
    centre = float(np.average(scaled, weights=mass))
    population = float(np.average((scaled - centre) ** 2, weights=mass)) + TINY
    error = (scatter + noise**2) / slope**2 + (1 - mass).clip(0) * population + TINY
    lapse = (target.time[rows] - target.time[rows[parent]]) / tree.cycle
    active = np.maximum(on[rows], on[rows[parent]])
    step = np.where(parent < 0, 1 / TINY, lapse * (p.OFF_DIFFUSION + p.ON_DIFFUSION * active))
    prior = (parent < 0) / (population + p.ON_DIFFUSION)
    precision, smoothed = mass / error + prior, mass / error * scaled + prior * centre
    smooth(parent, step, precision, smoothed)

    # Nothing shows how early a level was reached, so it fades towards the past as the states do.
    belief = confidence(tree, seen_between(tree, fit)[0], np.inf)[tree.frame_index[rows]]
    reached = knee * np.sinh(smoothed).clip(0)
    level = belief * reached
    se = np.hypot(np.hypot(reached, knee) / np.sqrt(precision), (1 - belief) * reached / 2)
    share, factor = _spread(target, groups, noise)
    cell = target.cell[rows]
    spread = np.hypot(noise, share * level) * factor[cell]
    embryos = sum(_embryos(target, one, rows) for group in stages.values() for one in group)
    behind = np.maximum(embryos, np.mean([len(group) for group in stages.values()]) * (embryos == 0))
    return Levels(rows, level, np.sqrt(se**2 + spread**2 / behind), spread, np.asarray(embryos))


@njit(cache=True, error_model="numpy")
def smooth(parent: Ints, step: Floats, precision: Floats, mean: Floats) -> None:
    """Brownian motion on a forest, where `step` is the variance from a node's parent to it.

    Each node's own evidence comes as a precision, and that times a mean. They are replaced by the posterior's
    precision and mean.
    """
    for node in range(len(parent) - 1, -1, -1):
        if parent[node] >= 0:
            kept = 1 / (1 + step[node] * precision[node])
            precision[parent[node]] += kept * precision[node]
            mean[parent[node]] += kept * mean[node]
    for node in range(len(parent)):
        if parent[node] < 0:
            mean[node] /= precision[node]
        else:
            kept = 1 / (1 + step[node] * precision[node])
            mean[node] = kept * (mean[parent[node]] + step[node] * mean[node])
            precision[node] = 1 / (kept * step[node] + kept**2 / precision[parent[node]])


def _observe(target: Lineage, sources: Sequence[Source], on: Floats, trust: float) -> _Observations:
    """A stain's candidates are weighed again by how well each fits the state that the whole tree suggests."""
    columns = []
    for number, source in enumerate(sources):
        found, count = source.candidates, len(source.rows)
        weight = found.probability * np.isfinite(found.signal)
        if source.kind == "stain" and not source.own:
            (if_off, if_on), chance = source.likelihoods(trust), on[source.rows]
            fits = (chance / if_on)[found.slot] * found.score + ((1 - chance) / if_off)[found.slot] * (
                1 - found.score
            )
            weight = (
                weight * trust * fits / (source.share * found.score + (1 - source.share) * (1 - found.score))
            )
        signal = np.nan_to_num(found.signal)
        mass, first, second = (np.bincount(found.slot, weight * one, count) for one in (1, signal, signal**2))
        seen = mass > TINY
        mass, mean, row = mass[seen], first[seen] / mass[seen], source.rows[seen]
        shared = target.cell[row] if source.kind == "stain" else row
        columns.append(
            (np.full(len(row), number), row, shared, mass, mean, (second[seen] / mass - mean**2).clip(0))
        )
    return _Observations(*map(np.concatenate, zip(*columns, strict=True)))


def _consensus(group: _Observations, value: Floats) -> tuple[Floats, Floats]:
    """For each observation, the mean of those that share it, and their total weight."""
    mass = 1.0 * np.bincount(group.shared, group.weight)[group.shared]
    return np.bincount(group.shared, group.weight * value)[group.shared] / mass, mass


def _equal_brightness(
    target: Lineage, stages: dict[float | None, list[Source]], on: Floats, trust: float
) -> list[_Observations]:
    """Divide each embryo by its gain. The gains' geometric mean is 1.

    Replicates are compared where the gene is on, and stains with the reporters of their time. Between stages
    without a reporter, only backgrounds show a gain, and only where they differ widely.
    """
    backgrounds = np.array([source.background for group in stages.values() for source in group])
    logs = np.log(backgrounds) - np.log(backgrounds).mean() if (backgrounds > 0).all() else backgrounds * 0
    logs *= logs.var() / (logs.var() + p.GAIN_SPREAD**2)
    priors = dict(zip(stages, np.split(logs, np.cumsum([*map(len, stages.values())])), strict=False))
    groups, reported = [], np.full(len(target), np.nan)
    for stage in sorted(stages, key=lambda stage: stage is not None):  # reporters first
        group, prior = _observe(target, stages[stage], on, trust), priors[stage]
        gain, lit = np.exp(prior), group.weight * (on[group.row] > 1 / 2)
        for _ in range(p.GAIN_STEPS * (len(prior) > 1)):
            mean = _consensus(group, value := group.value / gain[group.source])[0]
            gain *= _ratios(group.source, lit * value, lit * mean, len(prior))
            gain *= np.exp(prior.mean() - np.log(gain).mean())
        if (both := np.isfinite(reported[group.row])).any():
            lit, value = (lit * both)[both], (group.value / gain[group.source])[both]
            gain *= _ratios(group.source[both] * 0, lit * value, lit * reported[group.row[both]], 1)
        gains = gain[group.source]
        groups.append(group := replace(group, value=group.value / gains, variance=group.variance / gains**2))
        if stage is None:
            reported[group.row] = _consensus(group, group.value)[0]
    return groups


def _ratios(source: Ints, own: Floats, usual: Floats, count: int) -> Floats:
    """Each source's total over the usual one, or 1 where either is not positive."""
    own, usual = sums(source, own, count), sums(source, usual, count)
    return np.divide(own, usual, out=np.ones(count), where=(own > 0) & (usual > 0))


def _spread(target: Lineage, groups: Sequence[_Observations], noise: float) -> tuple[float, Floats]:
    """The SD between embryos is `hypot(noise, share * level)`, times a factor for each cell. Gives those two."""
    parts = []
    for group in groups:
        mean, mass = _consensus(group, group.value)
        others = mass - group.weight
        at = (others >= p.SEEN) & (group.weight >= p.SEEN)
        squares = (group.value - mean)[at] ** 2 * mass[at] / others[at]
        parts.append((target.cell[group.row[at]], mean[at], squares, others[at]))
    cell, mean, squares, others = map(np.concatenate, zip(*parts, strict=True))
    share, lit = p.USUAL_SPREAD, mean > 2 * noise + TINY
    if lit.any():
        shares = (squares[lit] / NORMAL_QUANTILE**2 - noise**2).clip(0) / mean[lit] ** 2
        cells = len(np.unique(cell[lit]))
        share = np.average(
            [share, np.sqrt(np.quantile(shares, p.COVERAGE))], weights=[p.SPREAD_WEIGHT, cells]
        )
    count = len(target.cells)
    ratio = squares / (noise**2 + (share * mean) ** 2 + TINY)
    ratio, freedom = (
        sums(cell, one, count) / np.bincount(cell, minlength=count).clip(1) for one in (ratio, others)
    )
    return float(share), np.sqrt((p.SPREAD_WEIGHT + freedom * ratio) / (p.SPREAD_WEIGHT + freedom))


def _embryos(target: Lineage, source: Source, rows: Ints) -> Ints:
    """Whether a reporter saw each of some rows, or a stain its cell."""
    if source.kind == "stain":
        return np.bincount(target.cell[source.seen], minlength=len(target.cells)).clip(0, 1)[
            target.cell[rows]
        ]
    return np.bincount(source.seen, minlength=len(target))[rows]
