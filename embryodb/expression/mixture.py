"""A stain as background alone, and as background with signal above it.

Background is normal on the scale `log(value + shift)`: skewed for a small shift, and even for a large one. It
slopes across the field, bleaches, and fades with depth along one curve. The signal's height above it is lognormal.
Several shifts and starting splits are fitted at once by EM, one to a row of each array.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from embryodb.core.lineage import Floats, Ints
from embryodb.expression.pattern import ACROSS, DEPTH, PLAIN, SPAN, TIME, coherence

SEPARATION = 3.0  # the signal's least median height, in SDs of the background
RISE, TILT = 1.5, 12.0  # the most that a background grows over a movie, and slopes across the field
ROUGH = 0.06  # how far it strays from its fitted fade, as a share of that fade
DARK = 0.2  # the share of its level below which it seldom falls
STIFFNESS = np.array([1e-9, 6, 6, 1, 2])  # slopes shrink as if this many nuclei had none

# The candidates: a shift, as a share of the bright level; the share of background that EM starts from, where 1 is
# background alone; and whether the background is held at zero, as subtraction leaves it.
_CANDIDATES = [
    *product((0.002, 0.3, 30), (0.02, 0.15, 0.5, 0.9, 1), [False]),
    (30, 0.02, True),
    (30, 0.5, True),
]
SHIFT, START, AT_ZERO = (np.array(column)[:, None] for column in zip(*_CANDIDATES, strict=True))
ALONE = START[:, 0] == 1


@dataclass(frozen=True)
class Sample:
    """The nuclei that a fit looks at."""

    values: Floats
    design: Floats
    near: Ints
    independent: int  # how many they count for: a cell is like itself a frame later
    grain: float  # the least noise: that of rounding, if the values are whole numbers
    subtracted: bool  # whether values reach zero, as raw light does not

    @property
    def bright(self) -> float:
        return float(np.quantile(np.abs(self.values), 0.99)) or 1.0


@dataclass(frozen=True)
class Fit:
    shift: float
    centre: Floats  # coefficients of the design: for the background, on its scale
    noise: Floats  # for the log of its SD
    signal: Floats  # and for the log of the signal's height
    on: Floats  # each sampled nucleus's chance of being signal
    cost: float  # minus the log of the fit's posterior probability, up to a constant

    def level(self, design: Floats, sds: float = 0) -> Floats:
        """The background in the values' unit, or so many SDs above it."""
        return np.exp(self.centre @ design + sds * np.exp(self.noise @ design[:PLAIN])) - self.shift

    def height(self, design: Floats) -> Floats:
        return np.exp(self.signal @ design[:PLAIN])


def fit_stain(sample: Sample) -> tuple[Fit, Fit]:
    """The best fits without signal and with it."""
    values, design, plain, count = sample.values, sample.design, sample.design[:PLAIN], len(sample.values)
    shift = SHIFT * sample.bright - 1.5 * min(0, values.min())
    scaled, products = np.log(values + shift), (design[:, None] * design).reshape(-1, count).T
    on = (np.argsort(np.argsort(values)) >= np.maximum(START * count, 1).astype(int)) * 1.0
    off, noise = 1 - on, np.zeros((len(on), PLAIN))
    for _ in range(15):
        shape = np.exp(noise @ plain)
        centre = _background(scaled, design, products, off / shape**2, shift)
        middle = centre @ design
        squares = _total(off * ((scaled - middle) / shape) ** 2) + 0.04 * scaled.var(1, keepdims=True) + 1e-24
        sd = np.sqrt(squares / (_total(off) + 1e-9) + ROUGH**2 * middle.var(1, keepdims=True))
        sd = np.maximum(sd, sample.grain / np.exp(middle).mean(1, keepdims=True))
        z, level, width = (
            (scaled - middle) / (sd * shape),
            np.exp(middle) - shift,
            sd * shape * np.exp(middle),
        )

        on, logs = on * (z > 0), np.log(np.maximum(values - level, 1e-3 * width))
        normal = (on[:, None] * plain) @ plain.T + np.diag(2 * STIFFNESS)
        signal = np.linalg.solve(normal, ((on * logs) @ plain.T)[..., None])[..., 0]
        expected = np.maximum(signal @ plain, np.log(SEPARATION * width - np.minimum(level, 0)))
        spread = np.sqrt((_total(on * (logs - expected) ** 2) + 0.2) / (_total(on) + 3))

        # Neighbours foretell a state, as far as they have done so. Otherwise only fades would gain from position.
        alike, share = 0.9 * coherence(on, sample.near)[:, None], (_total(on) + 0.5) / (count + 1)
        prior = ~ALONE[:, None] * ((1 - alike) * share + alike * on[:, sample.near].mean(2))
        (core, tail), unit = _bell(z), (1 - prior) / (sd * shape * (values + shift))
        lit = prior * (z > 0) * np.add(*_bell((logs - expected) / spread)) / (spread * np.exp(logs))
        density = unit * (core + tail) + lit
        on, off = lit / density, unit * (core + 0.1 * tail) / density
        # One Newton step for the noise's dependence on time and depth.
        excess, axes = off * (np.minimum(z**2, 9) - 1), plain[TIME:].T
        noise[:, TIME:] += (excess @ axes - 50 * noise[:, TIME:]) / (3 * off @ axes**2 + 50)
        noise = noise.clip(-0.3, 0.3)
    noise[:, :1] = np.log(sd)

    cost = -sample.independent * np.log(density).mean(1)
    blank = np.where(ALONE, cost, np.inf).argmin()
    if (values < DARK * level[blank]).any():
        cost += _unlike_zero(sample, level, width, float(coherence(z[blank].clip(-3, 3), sample.near)))
    tilt = np.log(np.maximum(np.exp(centre[:, :1] + centre[:, ACROSS] @ design[ACROSS]) - shift, width))
    cost += sample.independent * np.maximum(SPAN * tilt.std(1) - np.log(TILT), 0)
    # Signal pays for its parameters, and more if it is fainter than most stains are.
    faint = (on * (np.exp(expected) < np.max([1.5 * level, -3 * level, 5 * width], 0))).sum(1) / (
        on.sum(1) + 1e-9
    )
    cost += ~ALONE * (1 + 1.5 * np.log(sample.independent) + 6 * faint)
    cost[AT_ZERO[:, 0] & (not sample.subtracted)] = np.inf

    def best(kind: np.ndarray) -> Fit:
        row = np.where(kind, cost, np.inf).argmin()
        return Fit(shift[row, 0], centre[row], noise[row], signal[row], on[row], cost[row])

    return best(ALONE), best(~ALONE)


def _unlike_zero(sample: Sample, level: Floats, width: Floats, patterned: float) -> Floats:
    """What a bright background costs where some nuclei are nearly dark. Noise has no pattern, and genes do."""
    each = 2 * patterned * np.quantile(level, 0.95, axis=1).clip(0) / sample.bright
    if np.mean(sample.values < 0) > 0.02:
        each += 0.3 * (np.quantile(level / width, 0.9, axis=1) - 3).clip(0)
    clear = (np.median(level / width, axis=1) - 2 * sample.subtracted).clip(0, 1)
    return sample.independent * each + 3 * clear * (sample.values < DARK * level).any(1)


def _background(scaled: Floats, design: Floats, products: Floats, weight: Floats, shift: Floats) -> Floats:
    """Each row's coefficients, by least squares with the one fade that fits best."""
    size, rows = len(design), np.arange(len(scaled))
    terms = np.array([[*range(DEPTH), fade] for fade in range(DEPTH, size)])
    normal = (weight @ products).reshape(-1, size, size)[:, terms[..., None], terms[:, None]] + np.diag(
        STIFFNESS
    )
    mean = _total(weight * scaled) / (_total(weight) + 1e-300)
    moments = ((weight * (scaled - mean)) @ design.T)[:, terms]
    found = np.linalg.solve(normal, moments[..., None])[..., 0]
    best = (found * moments).sum(2).argmax(1)
    found, normal = found[rows, best], normal[rows, best]
    excess = np.maximum(found[:, TIME] - np.log(RISE) / SPAN * np.abs(1 - shift / np.exp(mean))[:, 0], 0)
    found[:, TIME] -= excess
    found[:, 0] += mean[:, 0] + excess * normal[:, 0, TIME] / normal[:, 0, 0]
    centre = np.zeros((len(rows), size))
    centre[rows[:, None], terms[best]] = found
    return np.where(AT_ZERO, np.log(shift) * (np.arange(size) == 0), centre)


def _total(values: Floats) -> Floats:
    return values.sum(1, keepdims=True)


def _bell(z: Floats) -> tuple[Floats, Floats]:
    """A normal density, up to a constant, and a thin heavy tail for stray values."""
    square = z * z
    return np.exp(-0.5 * np.minimum(square, 200)), 1e-3 / (1 + square)
