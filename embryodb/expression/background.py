"""Measured values of one gene in one specimen, as a background plus a signal that is never negative.

A movie is fitted in windows of frames, each with the one before as evidence about its background. A control is
evidence of the same kind, for the first.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # loads its subpackages when they are first used
from numpy.typing import ArrayLike

from embryodb.core.arrays import Flags, Floats, Ints
from embryodb.core.neighbours import FrameTree
from embryodb.expression import parameters as p
from embryodb.expression.mixture import Reference, Sample, coherence, fit, ordinal_log_odds


@dataclass(frozen=True)
class Scores:
    """Arrays with an entry for each nucleus, and NaN where it has no value."""

    value: Floats
    background: Floats
    above: Floats  # the probability that it lies above that background, from even odds
    ubiquity: float  # the probability that the background is signal too, so that every `positive` value is on

    def score(self, ubiquity: float | None = None) -> Floats:
        """The probability that each nucleus is on, from even odds."""
        chance = self.ubiquity if ubiquity is None else ubiquity
        return self.above + chance * (positive(self.value) - self.above) if chance else self.above.copy()

    def signal(self, ubiquity: float | None = None) -> Floats:
        """The values less their background."""
        return self.value - self.background * ((self.ubiquity if ubiquity is None else ubiquity) <= 1 / 2)


@dataclass(frozen=True)
class Control:
    """What blank specimens show."""

    reference: Reference
    top: float  # of their range, autofluorescence included

    @classmethod
    def of(cls, values: Floats, position: Floats) -> "Control":
        found = _fit_window(values, np.nan_to_num(position), np.zeros(len(values), int), None)
        return cls(found.reference, float(np.quantile(values, p.CONTROL_TOP)))


@dataclass(frozen=True)
class _Window:
    above: Floats
    background: Floats
    reference: Reference
    log_odds: float  # that the background is signal


def score_values(
    values: ArrayLike,
    position: Floats,
    frame: ArrayLike,
    enrichment: Floats | None = None,
    control: Control | None = None,
) -> Scores:
    """Score intensities, counts or ordered scores, in any unit. Two levels alone are taken as off and on.

    Args:
        values: NaN where there is none.
        position: NaN if the specimen has none. Depth is z.
        enrichment: Each nucleus's mean over that of its surroundings, where an image gave it, or NaN.
    """
    value, frame, position = np.asarray(values, np.float64), np.asarray(frame), np.nan_to_num(position)
    rows = np.flatnonzero(~np.isnan(value))
    rows = rows[np.argsort(frame[rows], kind="stable")]
    low, high = value[rows].min(), value[rows].max()
    above, background = np.full((2, len(value)), np.nan)
    may_be_calls = control is None or control.top == 0 or control.top == control.reference.level
    pair = len(rows) == 2 and low < high and (low, high) != (0, 1)  # two nuclei always differ
    if may_be_calls and not pair and not ((value > low) & (value < high)).any():
        above[rows], background[rows] = (value[rows] == high) & (high > low or high == 1), low * (high != 1)
        return Scores(value, background, above, 0.0)

    windows, found = _windows(rows, frame), list[_Window]()
    for at in windows:
        prior = found[-1].reference if found else control.reference if control else None
        found.append(_fit_window(value[at], position[at], frame[at], prior))
    for index in reversed(range(len(found) - 1)):  # a gene that was everywhere at first shows by going out
        at, later = windows[index], found[index + 1].reference
        if found[index].reference.level > p.MOST_BLEACHING * max(later.level, 0) + 2 * later.noise:
            found[index] = _fit_window(value[at], position[at], frame[at], later)
    for at, window in zip(windows, found, strict=True):
        above[at], background[at] = window.above, window.background

    log_odds = -np.inf if control else max(min(window.log_odds for window in found), np.log(p.LEAST_UBIQUITY))
    if may_be_calls and low >= 0 and high <= p.HIGHEST_SCORE and not (value[rows] % 1).any():
        log_odds = _ordinal_log_odds(value[rows], position[rows], frame[rows])
    elif control:
        above *= _beyond_control(value, background, control)
    elif enrichment is not None and scipy.special.expit(log_odds) > p.SETTLED:
        ratios = enrichment[(above < 1 / 2) & (enrichment > 0)]  # signal lies in nuclei or around them
        log_odds += (
            np.interp(np.median(ratios), [*p.SURROUNDINGS], [*p.SURROUNDINGS.values()]) if len(ratios) else 0
        )
    return Scores(value, background, above, float(scipy.special.expit(log_odds)))


def positive(value: Floats) -> Flags:
    """Whether each value is clear of zero. The negative ones show how wide the noise is, and how common."""
    negative, others = value[value < 0], value[value > 0]
    if not len(negative) or not len(others):
        return value > 0
    noise = min(p.NOISE_COUNT * len(negative), len(others)) - 1
    return value > min(-p.NOISE_REACH * np.median(negative), np.partition(others, noise)[noise])


def _windows(rows: Ints, frame: Ints) -> list[Ints]:
    """Runs of frames that grow with the nuclei seen so far, so that where a movie ends changes only the last."""
    ordered, ends = frame[rows], [0]
    while ends[-1] < len(rows):
        wanted = min(ends[-1] + max(p.WINDOW_NUCLEI, int(p.WINDOW_GROWTH * ends[-1])), len(rows))
        ends.append(int(np.searchsorted(ordered, ordered[wanted - 1], "right")))
    return np.split(rows, ends[1:-1])


def _sample(values: Floats, position: Floats, frame: Ints, neighbours: bool) -> tuple[Sample, Floats]:
    """Some of the nuclei, and the standardised depth of all."""
    chosen = np.sort(np.random.default_rng(0).permutation(len(values))[: p.SAMPLE])
    depth = position[:, 2] - position[:, 2].mean()
    depth, near = (depth / (depth.std() or 1)).clip(-p.DEPTH_RANGE, p.DEPTH_RANGE), None
    if neighbours and position.any():
        near = _neighbours(position[chosen], frame[chosen], 3)
        near = None if (near < 0).mean() > p.SETTLED else near
    cells = max(np.unique(frame, return_counts=True)[1].max(), p.FEWEST_INDEPENDENT)
    weight = min(cells / len(chosen), 1)
    return Sample(values[chosen], depth[chosen], near, weight, not (values % 1).any()), depth


def _fit_window(values: Floats, position: Floats, frame: Ints, prior: Reference | None) -> _Window:
    """Average the candidates by their posterior probabilities."""
    sample, depth = _sample(values, position, frame, prior is None)
    candidates = fit(sample, prior)
    costs = np.array([one.cost for one in candidates])
    weights = np.exp(costs.min() - costs)
    likely = np.flatnonzero(weights >= p.NEGLIGIBLE)
    level, noise = (one[0] for one in candidates[costs.argmin()].background.level(depth))
    lowered = values - (-level).clip(0, p.MOST_LIFT * noise) * (values.min() < 0)
    above = np.average([candidates[at].score(lowered, depth) for at in likely], 0, weights[likely])
    if values.min() >= 0 and position.any() and above.max() > 1 / 2:  # subtraction removes spill too
        above *= _beyond_spill(values - level, noise, position, frame)
    usual, sd = float(np.median(level)), float(np.median(noise))
    light = max(usual, 0)
    highest = (
        light + np.clip(p.GROWTH_SDS * sd, p.LEAST_GROWTH * light, p.MOST_GROWTH * light) + p.DRIFT_SDS * sd
    )
    as_signal = scipy.special.logsumexp([costs.min() - one.cost_if_signal for one in candidates])
    reference = Reference(usual, sd, min(highest, prior.highest) if prior else highest)
    return _Window(above, level, reference, float(as_signal - np.log(weights.sum())))


def _ordinal_log_odds(values: Floats, position: Floats, frame: Ints) -> float:
    """That small whole numbers are scores, of which only 0 is off. Genes form patterns, and a blank's counts do not."""
    sample, _ = _sample(values, position, frame, True)
    tally = np.bincount(values.astype(int), minlength=3) * min(1, 2 * sample.independent / len(values))
    alike = coherence(sample.values[None], np.ones((1, len(sample.values))), sample.near)[0]
    return ordinal_log_odds(tally) + p.SCORE_PATTERN_ODDS * alike


def _beyond_control(value: Floats, background: Floats, control: Control) -> Floats:
    """The probability that each value exceeds what the control has, at the specimen's own brightness."""
    level, noise = control.reference.level, control.reference.noise
    gain = background / level if level > 2 * noise else 1
    reach = (1 + p.CONTROL_MARGIN) * max(control.top - level, noise) * np.abs(gain) + p.LEAST_NOISE
    return scipy.special.expit(2 * p.STEEPNESS * ((value - background) / reach - 1))


def _beyond_spill(height: Floats, noise: Floats, position: Floats, frame: Ints) -> Floats | float:
    """The probability that each height exceeds the light of its neighbours, if the last frame shows that it spills."""

    def brightest(rows: Flags | slice) -> Floats:
        return np.append(height[rows], 0)[_neighbours(position[rows], frame[rows], p.SPILL_NEIGHBOURS)].max(1)

    last = frame == frame[-1]
    around, own, sd = brightest(last), height[last], float(np.median(noise))
    floor = np.median(own[around <= np.quantile(around, p.ALONE)]).clip(0)  # which is no spill
    around, own = around - floor, own - floor
    dark = (around > max(p.SPILL_LIGHT * sd, around.max() / 4)) & (own < p.MOST_SPILL * around)
    if dark.sum() < p.FEWEST_MEMBERS or np.quantile(own[dark], 1 / 4) < sd / 2:
        return 1.0
    share = min(p.SPILL_REACH * np.median(own[dark] / around[dark]), p.MOST_SPILL)
    light = np.maximum(brightest(slice(None)), p.FAR_SPILL * np.quantile(height, p.BRIGHT))
    return scipy.special.expit(p.STEEPNESS * (height / np.maximum(share * light, sd) - 1))


def _neighbours(position: Floats, frame: Ints, count: int) -> Ints:
    """The nearest others in each nucleus's frame, or -1."""
    return FrameTree(position, frame).nearest(position, frame, count + 1)[1][:, 1:]
