"""Time warps between embryos, and canonical time: the mean of their clocks, at one temperature."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from embryodb.core.arrays import Floats, Ints, places
from embryodb.core.lineage import cells_alive
from embryodb.core.statistics import cauchy_weights
from embryodb.core.transforms import Warp
from embryodb.pooling import parameters as p
from embryodb.pooling.consensus import inliers
from embryodb.pooling.tree import Tree

Method = Literal["divisions", "temperature", "count"]


def fit_warp(time: Floats, target: Floats, start: Warp) -> Warp:
    """A smooth, robust warp through corresponding times. Away from them it keeps the pace of `start`."""
    knots = np.linspace(start.time[0], start.time[-1], p.WARP_KNOTS)
    fitted, step = start(knots), knots[1] - knots[0]
    if len(time) < 3:
        return Warp(knots, fitted)
    # Both clocks are noisy, so a fit of one on the other would come out too flat. This one is halfway.
    halfway = np.clip((time + start.inverse(target)) / 2, knots[0], knots[-1])
    basis, ahead = np.maximum(1 - np.abs(halfway[:, None] - knots) / step, 0), target - start(time)
    bend, slope = np.diff(np.eye(p.WARP_KNOTS), 2, axis=0), np.diff(np.eye(p.WARP_KNOTS), axis=0)
    stiff, even = p.WARP_STIFFNESS * bend.T @ bend, start.rate * step
    weight: Floats = np.ones(len(time))
    for _ in range(3):
        weighted = basis.T * weight
        change = np.linalg.solve(
            weighted @ basis + stiff + slope.T @ slope, weighted @ ahead - stiff @ fitted
        )
        weight = cauchy_weights((basis @ change - ahead) ** 2, p.CAUCHY_SCALE, (p.SIMULTANEOUS * even) ** 2)
    rising = np.r_[0, np.maximum(np.diff(fitted + change), p.LEAST_WARP_RATE * even).cumsum()]
    return Warp(knots, rising - np.mean(rising - fitted - change))


def growth(tree: Tree) -> tuple[Floats, Ints]:
    """The times of the divisions, and the most cells that there have been after each."""
    times = np.sort(tree.end[tree.child_count > 1])
    before = cells_alive(tree.birth, tree.end, times, "left")
    return times, np.maximum.accumulate(before + places(times) + 1)


def warp_by_count(tree: Tree, template: Tree) -> Warp | None:
    """A first warp, between times of equal cell count; None if the two have no count in common."""
    (times, counts), (targets, theirs) = growth(tree), growth(template)
    if not len(times) or not len(targets):
        return Warp(tree.span, template.span)
    shared = (counts >= theirs[0]) & (counts <= theirs[-1]) & (np.diff(counts, prepend=0) > 0)
    return warp_through(times[shared], targets[np.searchsorted(theirs, counts[shared])], tree.span)


def warp_through(times: Floats, targets: Floats, span: Floats) -> Warp | None:
    """A first warp through corresponding times, if there are any."""
    if not len(times):
        return None
    rate = targets.std() / times.std() if np.ptp(targets) and np.ptp(times) else 1.0
    return fit_warp(times, targets, Warp(span, targets.mean() + rate * (span - times.mean())))


@dataclass(frozen=True)
class Timing:
    """What is known of one embryo's clock."""

    calibrated: bool = False  # its times are minutes
    from_fertilisation: bool = False
    temperature_c: float | None = None


@dataclass(frozen=True)
class Clock:
    warp: Warp  # from the template's time to canonical time
    setters: list[int]  # the embryos whose clocks it is the mean of
    outliers: list[int]  # those whose clocks would have counted, but are far from the others
    factor: Floats  # for every embryo, canonical minutes in one of its own, as far as temperature says
    temperature_c: float | None
    from_fertilisation: bool


def canonical_clock(
    warps: Sequence[Warp],
    timings: Sequence[Timing],
    cycle: float,
    temperature_c: float | None,
    q10: float | None,
) -> Clock:
    """Each stretch of development takes the mean of its durations in the embryos that show it.

    Only the best-known clocks count: those in minutes with a temperature, else those in minutes, else all.

    Args:
        cycle: The length of a cell cycle in the template's time.
    """
    degrees = np.array([timing.temperature_c if timing.calibrated else None for timing in timings], float)
    calibrated = np.array([timing.calibrated for timing in timings])
    rivals = np.flatnonzero(calibrated == calibrated.max())
    above_median = (
        np.nan_to_num(degrees - np.nanmedian(degrees)) if np.isfinite(degrees).any() else np.zeros(len(warps))
    )
    cycles = cycle * (q10 or p.USUAL_Q10) ** (above_median / 10) / [warp.rate for warp in warps]
    usual = inliers(cycles[rivals], p.TYPICAL_CYCLE)
    setters, has_temperature = rivals[usual], np.isfinite(degrees[rivals[usual]])
    setters = setters[has_temperature] if has_temperature.any() else setters

    bounds = np.array([warp.target[[0, -1]] for warp in warps])
    grid = np.linspace(bounds.min(), bounds.max(), p.CLOCK_KNOTS)
    times = np.array([warps[index].inverse(grid) for index in setters])
    filmed = np.diff(np.clip(grid, bounds[setters, :1], bounds[setters, 1:])) + p.TINY * np.ptp(grid)
    durations = np.diff(times)

    factor = np.ones(len(warps))
    if has_temperature.any():
        temperature_c = float(np.median(degrees[setters])) if temperature_c is None else temperature_c
        if q10 is None and np.ptp(degrees[setters]) >= p.Q10_SPAN:
            mean = np.average(np.log(durations), axis=0, weights=filmed)
            slowness = np.average(np.log(durations) - mean, axis=1, weights=filmed)
            q10 = float(np.exp(-10 * np.polyfit(degrees[setters], slowness, 1)[0]))
        factor[setters] = (q10 or p.USUAL_Q10) ** ((degrees[setters] - temperature_c) / 10)
    else:
        temperature_c = None
    scale = factor[setters, None]
    elapsed = np.r_[0, np.average(durations * scale, axis=0, weights=filmed).cumsum()]
    dated = np.array([timings[index].from_fertilisation for index in setters])
    if dated.any():
        elapsed += np.average((times * scale - elapsed)[dated, :-1], weights=filmed[dated])
    outliers = rivals[~usual].tolist()
    return Clock(Warp(grid, elapsed), setters.tolist(), outliers, factor, temperature_c, bool(dated.any()))


def by_factor(warp: Warp, factor: float, timing: Timing, divisions: Floats) -> Warp:
    """A uniform stretch about fertilisation or, where that is not known, about the median division."""
    span = warp.time[[0, -1]]
    pivots = divisions if len(divisions) else span
    offset = 0 if timing.from_fertilisation else np.median(warp(pivots) - factor * pivots)
    return Warp(span, factor * span + offset)


def by_count(trees: Sequence[Tree], warps: Sequence[Warp], setters: Sequence[int]) -> list[Warp] | None:
    """Uniform stretches by the ratio of the cells that embryos gain in equal time from a common stage.

    None if they have no such stage, or one of them gains no cell.
    """
    stage = max(warp.target[0] for warp in warps)
    starts = np.array([warp.inverse(np.array(stage)) for warp in warps])
    length = min(tree.whole[1] - start for tree, start in zip(trees, starts, strict=True))
    gains = np.array(
        [len(tree.alive(at + length)) - len(tree.alive(at)) for tree, at in zip(trees, starts, strict=True)]
    )
    if length <= 0 or gains.min() <= 0:
        return None
    spans = [warp.time[[0, -1]] for warp in warps]
    ratios = gains / gains[setters].mean()
    return [Warp(span, stage + s * (span - at)) for span, s, at in zip(spans, ratios, starts, strict=True)]
