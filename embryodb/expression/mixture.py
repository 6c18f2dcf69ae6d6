"""One set of nuclei as a mixture of background and signal, fitted by EM from several starts.

A nucleus that is on lies `h` SDs above its background, where `h` has any distribution over the grid `HEIGHTS`.
A signal either stands clear of the background's noise, or is graded: a pattern that rises out of it with no edge.
Each start ends in a candidate with a cost: minus the log of its posterior probability, up to a constant.
A `Background` holds several candidates, one to a row of its arrays, so that EM fits them all at once.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Self

import numpy as np
import scipy  # loads its subpackages when they are first used

from embryodb.core.arrays import Flags, Floats, Ints
from embryodb.expression import parameters as p

TINY = 1e-300
HEIGHTS = np.array(
    [*p.DARK_HEIGHTS, *p.DIM_HEIGHTS, *p.LEAST_HEIGHT * (1 + p.HEIGHT_STEP) ** np.arange(p.HEIGHT_COUNT)]
)
DARK, BRIGHT = HEIGHTS < 0, HEIGHTS >= p.LEAST_HEIGHT
BIN = p.HEIGHT_STEP / 3  # densities are tabulated in bins of this width in asinh(z)
SCALE = np.arange(np.arcsinh(2 * HEIGHTS[0]), np.arcsinh(HEIGHTS[-1]), BIN)
MEDIAN_DEVIATION = 0.6745  # of a standard normal


def normal_density(z: Floats) -> Floats:
    return np.exp(-np.minimum(z * z, 1000) / 2) / np.sqrt(2 * np.pi)


WIDTHS = np.hypot(1, np.where(DARK, p.DARK_STEP, p.HEIGHT_STEP) * HEIGHTS)[:, None]
KERNELS = normal_density((np.sinh(SCALE) - HEIGHTS[:, None]) / WIDTHS) / WIDTHS  # each height's density of z
KERNELS[DARK] *= p.DARK_DISCOUNT


@dataclass(frozen=True)
class Reference:
    """What a control or earlier frames showed of the background, in the values' unit."""

    level: float
    noise: float
    highest: float  # that the level may be now


@dataclass(frozen=True)
class Background(ABC):
    """On a family's own scale, the mean is `centre + slope * fade(bend, depth)`, with the fade within bounds."""

    shape: Floats  # of the family
    masked: Flags  # whether exact zeros are missing values, and not the background's lowest
    pinned: Flags  # whether the level is known: zero after subtraction, or else a reference's
    grain: Floats  # the step between values: 1 for whole numbers, else 0
    centre: Floats
    sd: Floats
    slope: Floats
    bend: Floats
    low: Floats
    high: Floats

    @abstractmethod
    def transform(self, values: Floats | float) -> Floats:
        """To the family's scale."""

    @abstractmethod
    def level(self, depth: Floats) -> tuple[Floats, Floats]:
        """The background and its noise, in the values' unit."""

    @abstractmethod
    def evaluate(self, values: Floats, depth: Floats) -> tuple[Floats, Floats, Floats]:
        """Each value's height over the background in SDs, that height's derivative, and the value's density."""

    def completed(self, values: Floats, z: Floats) -> tuple[Floats, Floats | float]:
        """The expectation and variance of each value on the family's scale, had it not been censored."""
        return self.transform(values), 0.0

    def row(self, index: int) -> Self:
        return replace(self, **{one.name: getattr(self, one.name)[index, None] for one in fields(self)})

    def mean(self, depth: Floats) -> Floats:
        return self.centre + self.slope * fade(self.bend, depth).clip(self.low, self.high)

    def refit(
        self, scaled: Floats, censored: Floats | float, weight: Floats, fades: Floats, prior: Reference | None
    ) -> Self:
        """The M step: weighted least squares on the best of the `fades`, with `self.sd` as a weak prior."""
        count, rows = total(weight) + TINY, np.arange(len(weight))
        mean, middle = total(weight * scaled) / count, weight @ fades.T / count
        products = (weight * (scaled - mean)) @ fades.T
        squares = (weight @ fades.T**2 - count * middle**2).clip(0)
        best = (products**2 / (squares + p.FADE_SHRINKAGE)).argmax(1)
        product, square, middle = (one[rows, best, None] for one in (products, squares, middle))
        slope, sd = ~self.pinned * product / (square + p.FADE_SHRINKAGE), self.sd
        centre = mean - slope * middle
        if prior:
            usual = self.transform(prior.level)
            sd = self.transform(prior.level + prior.noise) - usual
            centre = np.minimum((count * centre + usual) / (count + 1), self.transform(prior.highest))
        centre, reach = np.where(self.pinned, self.centre, centre), np.sqrt(square / count)
        left = total(weight * ((scaled - centre - slope * fades[best]) ** 2 + censored))
        left *= 1 + p.FITTED_FREEDOM / (count + 1)  # few cells understate the noise of the next one
        fitted = np.hypot(np.sqrt((left + sd**2) / (count + 1)), p.FADE_ERROR * slope * reach)
        sd = np.where(self.pinned & bool(prior), sd, fitted) + p.LEAST_NOISE
        low, high = middle - p.FADE_REACH * reach, middle + p.FADE_REACH * reach
        return replace(
            self, centre=centre, sd=sd, slope=slope, bend=p.FADE_BENDS[best, None], low=low, high=high
        )


class Intensities(Background):
    """Normal on the Box-Cox scale `value ** shape`. Values that were clipped at zero are censored (Tobit)."""

    def transform(self, values: Floats | float) -> Floats:
        return _power(values, self.shape)

    @property
    def width(self) -> Floats:
        """The SD, but no less than rounding leaves."""
        size = np.maximum(np.abs(self.centre), 1) ** (1 - 1 / self.shape)
        return np.maximum(self.sd, self.grain / 2 * self.shape * size)

    def level(self, depth: Floats) -> tuple[Floats, Floats]:
        level, higher = (_power(self.mean(depth) + step, 1 / self.shape) for step in (0, self.width))
        return level, higher - level + p.LEAST_NOISE

    def evaluate(self, values: Floats, depth: Floats) -> tuple[Floats, Floats, Floats]:
        size, width = np.abs(values) + (values == 0), self.width
        powers = size**self.shape
        z = (np.sign(values) * powers - self.mean(depth)) / width
        derivative = powers / size * (self.shape / width)
        density = normal_density(z) * derivative
        if values.min() == 0:
            density[:, values == 0] = scipy.special.ndtr(z[:, values == 0])
        return z, derivative, density

    def completed(self, values: Floats, z: Floats) -> tuple[Floats, Floats | float]:
        if values.min() != 0:
            return super().completed(values, z)
        mills, width = normal_density(z) / (scipy.special.ndtr(z) + TINY), (values == 0) * self.width
        return self.transform(values) - (z + mills) * width, (1 - mills * (z + mills)).clip(0, 1) * width**2


class Counts(Background):
    """Negative binomial: Poisson, around a mean whose coefficient of variation between nuclei is `shape`."""

    def transform(self, values: Floats | float) -> Floats:
        return values * np.ones_like(self.shape)

    def level(self, depth: Floats) -> tuple[Floats, Floats]:
        mean = np.maximum(self.mean(depth), np.maximum(self.centre / 4, p.LEAST_COUNT))
        return mean, np.sqrt(mean + (self.shape * mean) ** 2)

    def evaluate(self, values: Floats, depth: Floats) -> tuple[Floats, Floats, Floats]:
        mean, noise = self.level(depth)
        unit = noise / np.cbrt(mean)  # of the power 2/3, on which counts are nearly symmetric
        z = 3 / 2 * (np.cbrt(values) ** 2 - np.cbrt(mean) ** 2) / unit
        mass = np.exp(_log_negative_binomial(values, mean, self.shape))
        return z, 1 / (unit * np.cbrt(np.maximum(values, 1))), mass


def ordinal_log_odds(tally: Floats) -> float:
    """That a tally of 0, 1, 2, ... is of ordered scores, and not of a blank's counts.

    Scores have any frequencies, and counts are negative binomial. Either may instead be even over their range, which
    leaves the prior odds.
    """
    gammaln, marks, prior = scipy.special.gammaln, tally[1:], p.SCORE_EVENNESS
    scores = scipy.special.betaln(tally[0] + p.ZERO_SCORE_WEIGHT, marks.sum() + 1) + np.log(
        p.ZERO_SCORE_WEIGHT
    )
    scores += (gammaln(marks + prior) - gammaln(prior)).sum()
    scores -= gammaln((marks + prior).sum()) - gammaln(prior * len(marks))
    scores -= p.SCORE_STEP_COST * max(len(marks) - p.USUAL_SCORE, 0)
    means, variation = np.geomspace(p.LEAST_COUNT, p.MOST_COUNTS, 100), np.array(p.COUNT_VARIATIONS)
    counts = _log_negative_binomial(np.arange(len(tally)), means[:, None], variation[:, None, None]) @ tally
    even = np.log(p.EVEN_ODDS) - tally.sum() * np.log(len(tally))
    if_scores, if_blank = np.logaddexp([scores, scipy.special.logsumexp(counts, b=1 / counts.size)], even)
    return float(scipy.special.logit(p.UBIQUITOUS) + if_scores - if_blank)


def fade(bend: Floats, depth: Floats) -> Floats:
    """Monotone curves of standardised depth: exponentials that pass through 0 and span about 4."""
    return 2 * np.expm1(bend * depth) / np.sinh(2 * bend)


def total(values: Floats | Flags) -> Floats:
    return values.sum(1, keepdims=True)


def _log_negative_binomial(count: np.ndarray, mean: Floats, variation: Floats) -> Floats:
    gammaln, size = scipy.special.gammaln, variation**-2
    ways = gammaln(count + size) - gammaln(size) - gammaln(count + 1)
    return ways - size * np.log1p(mean / size) - count * np.log1p(size / mean)


def _power(values: Floats | float, power: Floats) -> Floats:
    return np.sign(values) * np.abs(values) ** power


@dataclass(frozen=True)
class Sample:
    """The nuclei that a fit looks at."""

    values: Floats
    depth: Floats  # standardised
    near: Ints | None  # each one's neighbours in its frame
    weight: float  # of each, in cells: a cell is like itself a frame later
    whole: bool  # whether all values are whole numbers

    @property
    def independent(self) -> float:
        """How many they count for when candidates are compared, as no model is exact."""
        return min(self.weight * len(self.values), p.MOST_INDEPENDENT)

    @property
    def zeros_apart(self) -> bool:
        """Whether there are zeros that may not be measurements. Counts run down to theirs."""
        return bool(self.values.min() == 0 < self.values.max() and not (self.whole and 1 in self.values))


@dataclass(frozen=True)
class Candidate:
    background: Background
    heights: Floats  # the weight of each of HEIGHTS
    graded: bool  # whether the dim ones are the flanks of a pattern, and so no evidence of being off
    dimming: float  # of the signal's log, per SD of depth
    cost: float
    cost_if_signal: float  # if what it takes for background is signal too

    def score(self, values: Floats, depth: Floats) -> Floats:
        """The probability that each nucleus is on, from even odds."""
        z, derivative, density = (one[0] for one in self.background.evaluate(values, depth))
        gain, weights = np.exp(self.dimming * depth), self.heights
        at = np.arcsinh(z * gain)
        on = (
            np.interp(at, SCALE, weights[BRIGHT] @ KERNELS[BRIGHT] / weights[BRIGHT].sum())
            * gain
            * (values != 0)
        )
        against = DARK if self.graded else ~BRIGHT
        off = density / derivative + np.interp(at, SCALE, p.DIM_AS_OFF * weights[against] @ KERNELS[against])
        score = on / (on + off + _outlier(z.clip(max=HEIGHTS[-1])) + TINY)
        return np.where(self.background.masked[0] & (values == 0), 1 / 2, score)


def fit(sample: Sample, prior: Reference | None = None) -> list[Candidate]:
    """The candidates of every family that the values allow."""
    counts = sample.whole and 0 <= sample.values.min() <= p.MOST_COUNTS
    families: list[type[Background]] = [Intensities, Counts] if counts else [Intensities]
    return [one for family in families for one in _fit_family(sample, prior, *_starts(family, sample, prior))]


def coherence(values: Floats, weight: Floats, near: Ints | None) -> Floats:
    """The share of each row's weighted variance that neighbours have in common, less what luck could give."""
    if near is None:
        return np.zeros(len(values))
    count, pairs = total(weight) + TINY, total(weight * weight[:, near].mean(2)) + TINY
    rest = weight * (values - total(weight * values) / count)
    found = total(rest * rest[:, near].mean(2)) / pairs / (total(rest**2) / count + TINY)
    return (found - 2 * np.sqrt(2 / near.shape[1] / pairs)).clip(0, 1)[:, 0]


def _starts(
    family: type[Background], sample: Sample, prior: Reference | None
) -> tuple[Background, Floats, Flags, Flags]:
    """The first backgrounds, and for each its nuclei, the heights that it may use and whether it is graded."""
    values, subtracted = sample.values, sample.values.min() < 0
    shapes = p.COUNT_VARIATIONS if family is Counts else p.POWERS[-1:] if subtracted else p.POWERS
    masks = sorted({False, sample.zeros_apart and family is Intensities})
    starts: list[tuple] = []  # masked, pinned, with signal, graded, level, noise, and the highest member
    shares = [(share, False) for share in (p.REFERENCE_SHARES if prior else p.START_SHARES)]
    if sample.near is not None and not subtracted:  # under subtracted values, the pinned start has dim signal
        shares += [(share, True) for share in p.GRADED_SHARES]
    for mask, (share, grades) in product(masks, shares):
        usable = np.sort(values[values > 0] if mask else values)
        chosen = usable[: 1 + int(share * (len(usable) - 1))]
        middle, few = np.median(chosen), len(chosen) < p.FEWEST_MEMBERS
        least = (np.quantile(usable, p.BRIGHT) - middle) / HEIGHTS[-1] * p.LEAST_HEIGHT + p.LEAST_NOISE
        sd = max(chosen.std(), few * p.START_NOISE * abs(middle), least)
        starts.append((mask, False, share < 1, grades, middle, sd, chosen[-1]))
    if prior:
        known = prior.level, prior.noise, prior.level + 2 * prior.noise
        starts += [(masks[-1], pin, True, False, *known) for pin in (False, True)]
    elif subtracted:
        sd = np.median(-values[values < 0]) / MEDIAN_DEVIATION
        starts.append((False, True, True, False, 0.0, sd, sd))
    columns = zip(*((shape, *start) for start in starts for shape in shapes), strict=True)
    shape, masked, pinned, mixed, graded, level, noise, top = (np.array(one)[:, None] for one in columns)
    zero = np.zeros_like(shape)
    start = family(shape, masked, pinned, zero + sample.whole, zero, zero, zero, zero + 1, zero, zero)
    start = replace(
        start, centre=start.transform(level), sd=start.transform(level + noise) - start.transform(level)
    )
    members = (values <= top) & ~(masked & (values == 0)) & ~(pinned & (values < level - 2 * noise))
    allowed = BRIGHT | DARK & subtracted | ~DARK & (graded | pinned | (family is Counts))
    return start, members * 1.0, mixed & allowed, graded[:, 0]


def _fit_family(
    sample: Sample, prior: Reference | None, start: Background, off: Floats, allowed: Flags, graded: Flags
) -> list[Candidate]:
    values, depth, rows = sample.values, sample.depth, np.arange(len(off))[:, None]
    used, mixed, fades = ~(start.masked & (values == 0)), allowed[:, -1:], fade(p.FADE_BENDS[:, None], depth)
    edges = np.quantile(depth, np.arange(1, p.DEPTH_LAYERS) / p.DEPTH_LAYERS)
    layers = np.eye(p.DEPTH_LAYERS)[np.searchsorted(edges, depth)]
    heights = even = (allowed | BRIGHT) / total(allowed | BRIGHT)
    cells = sample.weight
    on, completed = mixed * (used - off), Background.completed(start, values, values)
    for _ in range(p.EM_STEPS):
        background = start.refit(*completed, cells * off, fades, prior)
        z, derivative, core = background.evaluate(values, depth)
        weight = cells * on * (z > 1) * ~start.pinned
        across = depth - total(weight * depth) / (total(weight) + TINY)
        dimming = -total(weight * across * np.log(z.clip(1))) / (total(weight * across**2) + p.FADE_SHRINKAGE)
        dimming = dimming.clip(-p.MOST_DIMMING, p.MOST_DIMMING)
        gain = np.exp(dimming * depth)
        place = (np.arcsinh(z * gain) - SCALE[0]) / BIN + 1 / 2
        bins = place.clip(0, len(SCALE) - 1).astype(int) + rows * len(SCALE)
        seen = np.bincount(bins.ravel(), on.ravel(), len(off) * len(SCALE)).reshape(len(off), -1)
        members = heights * (seen / (heights @ KERNELS + TINY) @ KERNELS.T)
        heights = (cells * members + p.HEIGHT_WEIGHT * even) / (cells * total(members) + p.HEIGHT_WEIGHT)
        # The share that is on may vary with depth, or else only a fade would gain from it.
        share = mixed * (total(on) + 1 / 2) / (total(used) + 1)
        usual = p.LAYER_WEIGHT / cells
        share = (on @ layers + usual * share) / (used @ layers + usual) @ layers.T
        lit = (
            share
            * (heights @ KERNELS).take(bins)
            * gain
            * derivative
            * ((values != 0) & (place < len(SCALE)))
        )
        density = lit + (1 - share) * (core + _outlier(z) * np.where(values == 0, 1, derivative)) + TINY
        on, off = used * lit / density, used * (1 - share) * core / density
        completed = background.completed(values, z)

    # cost = misfit + complexity + implausibility, the last of the background as such.
    count, dark, free = used.sum(1), off.sum(1) + TINY, ~start.pinned[:, 0]
    zeros, weight = 1 - count / len(values), sample.independent / len(values)
    misfit = -(used * np.log(density)).mean(1) - zeros * np.log(zeros + TINY) - (1 - zeros) * np.log1p(-zeros)
    flanks = ((graded[:, None] & ~BRIGHT) * heights) @ KERNELS / (heights @ KERNELS + TINY)
    distinct = on * (1 - flanks.take(bins))
    overlap = free * (distinct * off).sum(1) / (np.minimum(distinct.sum(1), dark) + 1)
    complexity = p.MIXTURE_COST + p.HEIGHT_COST * np.log1p(weight * members).sum(1)
    complexity += ~graded * p.OVERLAP_COST * overlap
    complexity += (free | (prior is None)) * p.SHARE_COST * np.log(count / (dark + 1)).clip(0)
    mean, square = (members @ np.log(np.abs(HEIGHTS)) ** power / (members.sum(1) + TINY) for power in (1, 2))
    uneven = np.interp(np.sqrt(np.abs(square - mean**2)), p.EVEN_SIGNAL, (0, 1))
    complexity += (prior is None) * p.FEW_COST * uneven / np.maximum(cells * dark, 1)
    patchy, either, as_background = _implausibility(sample, prior, background, z, used - on, off)
    cost = sample.independent * misfit + mixed[:, 0] * complexity + patchy + either
    # A graded signal looks like patches of background, so it has the prior probability that those are denied.
    blank = np.where(mixed[:, 0], np.inf, cost).argmin()
    cost -= graded * np.log(TINY - np.expm1(-patchy[blank]))
    as_background += (zeros / p.MASKED_SHARE + np.log(p.MASKED_SHARE)).clip(0)

    no_edge = np.where(distinct.sum(1) < 1, 1, (overlap / p.NO_EDGE).clip(0, 1) ** 2)
    chance = p.TWO_LEVELS + (p.UBIQUITOUS - p.TWO_LEVELS) * no_edge
    # Signal is clear of zero, but for outliers and the zeros that counts have by chance.
    level = np.median(background.level(depth)[0], axis=1, keepdims=True)
    low = (np.where(start.masked, off, used) * (values <= start.masked * p.NEAR_ZERO * level)).sum(1)
    at_zero = p.ZERO_COST * (low / (dark + 1) - p.OUTLIER_SHARE).clip(0)
    if isinstance(start, Counts):
        at_zero = p.ZERO_COUNT_COST * np.exp(-level[:, 0])
    as_signal = np.log(1 / chance - 1) + at_zero
    columns = zip(heights, graded, dimming[:, 0], cost + as_background, cost + as_signal, strict=True)
    return [Candidate(background.row(row), *found) for row, found in enumerate(columns)]


def _implausibility(
    sample: Sample, prior: Reference | None, background: Background, z: Floats, not_on: Floats, off: Floats
) -> tuple[Floats, Floats, Floats]:
    """The prior costs of each candidate's lowest population: of its patches, of the rest, and if it is background."""
    values, (level, noise), dark = sample.values, background.level(sample.depth), off.sum(1) + TINY
    if prior:  # which bounds the level; the noise may grow, but slowly
        growth = np.log(np.median(noise, axis=1) / prior.noise).clip(0)
        none = np.zeros(len(z))
        return none, (growth / p.NOISE_GROWTH) ** 2 / 2, none
    z = z.clip(-p.OUTLIER_WIDTH, p.OUTLIER_WIDTH)
    alike = coherence(z, not_on, sample.near)
    clear = (off * level / noise).sum(1) / dark  # SDs above zero
    patches = np.sqrt(alike * clear.clip(0, 1)) / np.maximum(clear, 1)  # their SD, as a share of the level
    patchy = ((patches * _span(z, not_on, sample.near) - p.PATCH_RANGE).clip(0) / p.PATCH_SPREAD) ** 2 / 2
    # Zeros alone as the background are the same reading as masked zeros and a ubiquitous gene.
    twice = sample.zeros_apart & ((off * (values != 0)).sum(1) < np.minimum(2, dark / 2))
    offset = (
        min(np.mean(values < 0) / p.FEW_NEGATIVE, 1) ** 2
        * np.quantile(level / noise, p.COVERAGE, axis=1).clip(0) ** 2
    )
    return patchy, np.where(twice, np.inf, 0), offset * (p.OFFSET_COST + p.PATTERNED_OFFSET_COST * alike)


def _span(values: Floats, weight: Floats, near: Ints | None) -> Floats:
    """From the darkest patch of each row to its brightest, in their SDs. A patch is a nucleus and its neighbours."""
    if near is None:
        return np.zeros(len(values))
    count = total(weight) + TINY
    rest = weight * (values - total(weight * values) / count)
    patches = rest + rest[:, near].sum(2)
    return np.ptp(patches, axis=1) / np.sqrt(total(patches**2) / count + TINY)[:, 0]


def _outlier(z: Floats) -> Floats:
    """The density of background values that no model foresees, such as debris and poor masks."""
    return p.OUTLIER_SHARE / (np.pi * p.OUTLIER_WIDTH * (1 + (z / p.OUTLIER_WIDTH) ** 2))
