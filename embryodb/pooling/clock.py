"""Canonical time: the mean of the embryos' own clocks, at one temperature."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from embryodb.core.correspondence import Warp
from embryodb.core.lineage import Floats
from embryodb.pooling.tree import Tree

Method = Literal["divisions", "temperature", "count"]
USUAL_Q10 = 2.5


@dataclass(frozen=True)
class Timing:
    """What is known of one embryo's clock."""

    calibrated: bool = False  # its times are minutes
    from_fertilisation: bool = False
    temperature_c: float | None = None


@dataclass(frozen=True)
class Clock:
    gauge: Warp  # from the template's time to canonical time
    setters: list[int]  # the embryos whose clocks it is the mean of
    factor: Floats  # for every embryo, canonical minutes in one of its own, as far as temperature says
    temperature_c: float | None
    from_fertilisation: bool


def canonical_clock(
    warps: Sequence[Warp], timings: Sequence[Timing], temperature_c: float | None, q10: float | None
) -> Clock:
    """Each stretch of development takes the mean of its durations in the embryos that show it.

    Only the best-known clocks count: those in minutes with a temperature, else those in minutes, else all.
    """
    grade = np.array([timing.calibrated * (1 + (timing.temperature_c is not None)) for timing in timings])
    setters = np.flatnonzero(grade == grade.max()).tolist()
    grid = np.linspace(min(warp.target[0] for warp in warps), max(warp.target[-1] for warp in warps), 41)
    times = np.array([warps[index].inverse(grid) for index in setters])
    spans = np.array([warps[index].target[[0, -1]] for index in setters])
    filmed = np.diff(np.clip(grid, spans[:, :1], spans[:, 1:])) + 1e-9 * np.ptp(grid)
    durations = np.diff(times)

    factor = np.ones(len(warps))
    if grade.max() == 2:
        degrees = np.array([timings[index].temperature_c for index in setters], float)
        temperature_c = float(np.median(degrees)) if temperature_c is None else temperature_c
        if q10 is None and np.ptp(degrees) >= 2:
            usual = np.average(np.log(durations), axis=0, weights=filmed)
            slowness = np.average(np.log(durations) - usual, axis=1, weights=filmed)
            q10 = float(np.exp(-10 * np.polyfit(degrees, slowness, 1)[0]))
        factor[setters] = (q10 or USUAL_Q10) ** ((degrees - temperature_c) / 10)
    else:
        temperature_c = None
    scale = factor[setters, None]
    elapsed = np.r_[0, np.average(durations * scale, axis=0, weights=filmed).cumsum()]
    dated = np.array([timings[index].from_fertilisation for index in setters])
    if dated.any():
        elapsed += np.average((times * scale - elapsed)[dated, :-1], weights=filmed[dated])
    return Clock(Warp(grid, elapsed), setters, factor, temperature_c, bool(dated.any()))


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
