"""The likelihood of a nucleus that is off, for intensities, counts and ordered scores.

A `Background` holds several candidates, one to a row of its arrays, so that EM fits them all at once.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import scipy  # loads its subpackages when they are first used

from embryodb.core.lineage import Flags, Floats
from embryodb.expression import parameters as p

TINY = 1e-300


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
        z, derivative = (
            (np.sign(values) * powers - self.mean(depth)) / width,
            powers / size * (self.shape / width),
        )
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


def normal_density(z: Floats) -> Floats:
    return np.exp(-np.minimum(z * z, 1000) / 2) / np.sqrt(2 * np.pi)


def total(values: Floats | Flags) -> Floats:
    return values.sum(1, keepdims=True)


def _log_negative_binomial(count: np.ndarray, mean: Floats, variation: Floats) -> Floats:
    gammaln, size = scipy.special.gammaln, variation**-2
    ways = gammaln(count + size) - gammaln(size) - gammaln(count + 1)
    return ways - size * np.log1p(mean / size) - count * np.log1p(size / mean)


def _power(values: Floats | float, power: Floats) -> Floats:
    return np.sign(values) * np.abs(values) ** power
