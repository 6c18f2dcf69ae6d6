"""Where to cut a stain that was fitted as background and signal, and whether to believe in the two."""

import numpy as np

from embryodb.core.arrays import means
from embryodb.core.lineage import Flags, Floats
from embryodb.expression.mixture import Fit, Sample
from embryodb.expression.pattern import DEPTH, PLAIN, TIME, coherence, neighbours

SURE = 9.0  # log odds against a value at the background's centre, at most
# Shares of the bright level: what a dark nucleus may pick up from its neighbours, and what is clearly signal.
SPILL, CLEAR = 0.06, 0.2
PATCHES = (3.0, 4.5)  # a background may vary in patches by the first factor, and not by the second
TOWERING = (10.0, 20.0)  # the same for the height of its brightest nuclei, in SDs
EMPTY = (0.5, 0.2)  # a valley's density over its lower peak's: where it begins to count, and is empty
SETTLED = 0.05  # a chance this near to 0 or 1 leaves no question
STRAY = 0.008  # the share of a blank's nuclei that may be dark by mistake


def score(
    values: Floats, level: Floats | float, threshold: Floats | float, steepness: float = SURE
) -> Floats:
    """A logistic function of the height above a level, which is a half at the threshold."""
    height = np.maximum(threshold - level, 1e-150)
    return 0.5 + 0.5 * np.tanh(steepness / 2 * ((values - level) / height - 1))


def weighed(chance: float, odds: float) -> float:
    return chance * odds / (chance * odds + 1 - chance)


class Split:
    """A fit with signal in it, and what its sample shows. A degree runs from 0 to 1."""

    def __init__(self, sample: Sample, blank: Fit, fit: Fit) -> None:
        self.sample, self.blank, self.fit, self.on = sample, blank, fit, fit.on > 0.5
        (level, noise, _), gain = self._background(sample.design), fit.height(sample.design)
        self.height = sample.values - level
        self.distance = np.median((self.height / noise)[self.on])
        self.reach = np.quantile(self.height / noise, 0.99)
        self.gains = np.quantile(gain[self.on], 0.02) / 2, np.quantile(gain[self.on], 0.7)

        # A valley between the two, in heights as shares of the signal's, and in log ratios to the background.
        self.valley, self.apart = _valley(self.height / gain.clip(*self.gains), self.on)
        ratio = np.log1p(np.maximum(self.height / np.maximum(level, 3 * noise), -0.8))
        self.log_valley, self.log_apart = _valley(ratio, self.on, 0.15)
        # The SD of the signal's log, and the degree to which the background lies around zero.
        self.variation = np.log((self.height / gain)[self.on].clip(0.05)).std()
        around = sample.subtracted and not self.on.all()
        self.centred = _degree(np.median((level / noise)[~self.on]), 1.8, 1) if around else 0.0

        self.patterned, self.contrast = _leftover(sample, blank)
        # The degree to which values run smoothly from each nucleus to the next.
        frames, frame = np.unique(sample.design[TIME], return_inverse=True)
        within = coherence(sample.values - means(frame, sample.values, len(frames))[frame], sample.near)
        self.graded = self.patterned * _degree(within - 0.25 * self.centred, 0.45, 0.65)

    def _background(self, design: Floats) -> tuple[Floats, Floats, Floats]:
        """Its level, and the heights of 1 and 3 SDs. It is not extrapolated beyond the nuclei that show it."""
        if not self.on.all():
            seen = np.quantile(self.sample.design[:, ~self.on], [0.01, 0.99], axis=1, keepdims=True)
            design = design.clip(*seen)
        level = self.fit.level(design)
        return level, self.fit.level(design, 1) - level + 1e-150, self.fit.level(design, 3) - level

    def scores(self, values: Floats, design: Floats) -> Floats:
        """Cut in the valley if there is one; else halfway up a graded domain; else just clear of the spill."""
        (level, noise, top), gain = self._background(design), self.fit.height(design).clip(*self.gains)
        bright = max(np.quantile(self.height, 0.99), np.median(self.height[self.on]))
        steps = np.linspace(SPILL, 0.9 * CLEAR, 13) * bright
        cut = steps[_density(self.height, steps, 0.04 * bright).argmin()]
        cut = cut + self.graded * (np.minimum(_otsu(self.sample.values) - level, 0.6 * bright) - cut)
        cut += self.apart * (self.valley * gain - cut)
        trusted = self.log_apart * max(self.apart, 1 - self.graded)
        cut += trusted * (np.expm1(self.log_valley) * np.maximum(level, 3 * noise) - cut)
        if self.centred:  # then the background is known, and even a faint signal is one
            cut = np.minimum(cut, max(CLEAR, self.graded / 2) * bright)
        steepness = float(np.clip(self.distance**2 / 2, 5, SURE)) / (1 + 0.6 * self.graded * (1 - self.apart))
        return score(values, level, level + np.maximum(cut, np.clip(gain / 2, 2 * noise, top)), steepness)

    def chance(self) -> float:
        """That the signal is real. A better fit is not enough, as no background follows its model exactly."""
        dark, even = float(np.mean(~self.on)), _degree(self.variation, 0.42, 0.32)
        # The few darkest nuclei of a skewed blank lie apart by luck, but the rest then vary widely.
        no_luck = max(_degree(int(np.sum(~self.on)), 6, 20), _degree(self.variation, 0.75, 0.55))
        # A bright offset hides contrast, but not a tail that towers over the noise, unless it only follows depth.
        depth = self.sample.design[DEPTH:PLAIN].T
        by_depth = coherence(self.sample.values, neighbours(depth, np.zeros(len(depth), int)))
        towering = 0.9 * _degree(self.reach, *TOWERING) * _degree(by_depth, 0.85, 0.7)
        unlike_any_blank = max(
            max(self.apart, self.log_apart) * no_luck,
            self.centred,
            _degree(self.contrast, *PATCHES),
            self.patterned * max(self.sample.subtracted, towering),
            (1 - self.patterned) * max(even, _degree(dark, 0.7, 0.85)),  # not mere skew
        )
        no_stray = max(dark**3 / (dark**3 + STRAY**3), self.patterned)
        return float(unlike_any_blank * no_stray * (1 + np.tanh((self.blank.cost - self.fit.cost) / 2)) / 2)


def _leftover(sample: Sample, blank: Fit) -> tuple[float, float]:
    """What a background alone leaves unexplained: the degree to which it is a pattern, and its contrast."""
    light = np.log(np.maximum(blank.level(sample.design), sample.bright / 50))
    rest = (np.log(np.maximum(sample.values, sample.bright / 50)) - light).clip(-1.5, 1.5)
    alike, smoothed = coherence(rest, sample.near), (rest + rest[sample.near].sum(1)) / 4
    patches = np.ptp(np.quantile(smoothed, [0.002, 0.998])) * _degree(alike, 0, 0.3)
    absorbed = 0.2 * np.ptp(np.quantile(light, [0.02, 0.98]))  # the fade has taken up some of any pattern
    return _degree(alike, 0, 0.15), np.exp(patches + absorbed)


def _degree(value: Floats | float, none: float, full: float) -> float:
    return float(np.clip((value - none) / (full - none), 0, 1))


def _valley(heights: Floats, on: Flags, widest: float = np.inf) -> tuple[float, float]:
    """The middle of the lowest empty stretch of heights, else the emptiest, and the degree to which it is so."""
    lit = heights[on].clip(1e-9)  # weighed by their light, lest those with only spill set the scale
    steps = np.linspace(0, 1.3, 53) * np.quantile(lit, 0.5, weights=lit, method="inverted_cdf")
    density = _density(heights, steps, min(4 * steps[1], widest))
    peaks = np.minimum(np.maximum.accumulate(density), np.maximum.accumulate(density[::-1])[::-1])
    depth = (density / peaks)[:28]
    empty = np.append(depth <= max(depth.min(), EMPTY[1]), False)
    first = int(empty.argmax())
    return steps[first + (empty[first:].argmin() - 1) // 2], _degree(depth.min(), *EMPTY)


def _density(values: Floats, steps: Floats, width: float) -> Floats:
    return np.exp(-0.5 * np.minimum(np.abs(values - steps[:, None]) / width, 10) ** 2).sum(1)


def _otsu(values: Floats) -> float:
    """The cut that leaves the most variance between the two sides."""
    ordered, below = np.sort(values), np.arange(1, len(values))
    at = (np.cumsum(ordered - ordered.mean())[:-1] ** 2 / (below * below[::-1])).argmax()
    return float(ordered[at : at + 2].mean())
