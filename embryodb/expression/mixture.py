"""Background and signal as two normal populations, on the scale `asinh(value / cofactor)`.

That scale is linear near zero and logarithmic for bright values. Several cofactors and starting splits are fitted
at once by EM, one to a row of each array, beside fits of background alone. Levels and noise are linear in a
`design`, whose rows are 1 and the standardised x, y, z and frame.
"""

from dataclasses import dataclass, replace

import numpy as np

from embryodb.expression.pattern import SPAN, Pattern
from embryodb.lineage.model import Floats

INDEPENDENT = 500  # the most nuclei that count as independent: neighbours and successive frames are alike
SEPARATION = 3.0  # least distance of the signal's centre from the background's, in background SDs
WIDEST = 0.5  # the background's SD on the fitted scale, at most
ROUGHEST = 0.28  # the SD of a background on an offset, as a share of that offset, at most
LEVEL = 0.4  # the range of a level background, as a share of the bright values, at most
# One signal is two populations if it changes by such a factor from end to end, and they lie so many SDs apart.
JOINED = ((1, 6), (3, 4.5), (7, 0))
# Under a regional pattern, the most that a level changes from end to end: across the field, and with depth.
SLOPES = ((slice(1, 3), 1.5), (slice(3, 4), 5.0))

# The candidates: a cofactor, as a share of the bright level; whether the background sits on an offset or was
# subtracted; and the share of background that EM starts from, where 1 is background alone.
_SCALES = [(share, False) for share in (1 / 100, 1 / 30, 1 / 10, 1 / 3, 1.5)] + [(1e-4, True), (1.5, True)]
COFACTOR, OFFSET, START = (
    np.array(column)[:, None]
    for column in zip(
        *(
            (share, offset, start)
            for share, offset in _SCALES
            for start in (0.02, 0.12, 0.5, 0.9, 1.0)
            if start < 1 or offset or share > 0.3  # subtraction leaves noise that is even on a linear scale
        ),
        strict=True,
    )
)
ALONE = START == 1
# Slopes shrink as if this many nuclei had none. Subtraction has already evened out the light across the field.
STIFFNESS = np.where(OFFSET, [1e-9, 12, 12, 4, 4], [1e-9, 1e9, 1e9, 4, 4])


@dataclass(frozen=True)
class Mixture:
    """Arrays are coefficients of the design, on the fitted scale."""

    cofactor: float
    background: Floats
    signal: Floats
    noise: float
    fade: Floats  # of the log of the noise
    crossing: Floats  # how far above the background signal becomes the likelier
    least: float  # a threshold's least height, in SDs of the noise

    def noise_at(self, design: Floats) -> Floats:
        return np.minimum(self.noise * _shape(self.fade, design), WIDEST)

    def floor(self, design: Floats) -> Floats:
        """The background in each place, in the values' unit, at the mean time."""
        return self.cofactor * np.sinh(self.background[:4] @ design[:4])

    def signal_change(self, design: Floats) -> float:
        """The log of the factor by which the signal changes from end to end."""
        return SPAN * (self.signal[1:4] @ design[1:4]).std() / np.tanh(abs(self.signal[0]) + 1e-9)


def fit_mixtures(values: Floats, design: Floats, pattern: Pattern) -> list[tuple[float, Mixture]]:
    """The best fits without and with signal, each with its probability, less one that is far the worse.

    A pattern makes a gene likelier than noise, and a regional one rules out background alone.
    """
    fits = _fit(values, design, pattern)
    if not pattern.regional or values.min() >= 0:
        return fits
    # Values that reach below zero may be one broad population over a few dark nuclei, which a regional fit would
    # cut in two. So it stands only where a plain fit's slopes hold the signal, or join two clear populations.
    plain, bright = _fit(values, design, replace(pattern, regional=False)), np.quantile(values, 0.99)
    lost = any(not fit.crossing.any() or np.ptp(fit.floor(design)) > LEVEL * bright for _, fit in plain)
    change, apart = max(fit.signal_change(design) for _, fit in plain), 2 * fits[0][1].least
    return fits if lost or any(change >= np.log(steep) and apart >= gap for steep, gap in JOINED) else plain


def _fit(values: Floats, design: Floats, pattern: Pattern) -> list[tuple[float, Mixture]]:
    count, independent = len(values), min(len(values), INDEPENDENT)
    cofactor = COFACTOR * (np.quantile(np.abs(values), 0.99) or 1.0)
    scaled = np.arcsinh(values / cofactor)
    on = (np.argsort(np.argsort(values)) >= np.maximum(START * count, 1).astype(int)) * 1.0
    fade = np.zeros(STIFFNESS.shape)
    credible = np.where(values < np.minimum(0, np.quantile(values, 0.9)), 0.1, 1)  # signal is seldom negative
    highest = 1.5 if pattern.present and not pattern.regional else 4
    for _ in range(20):
        shape = _shape(fade, design)
        low, noise = _regress(scaled, design, 1 - on, shape, pattern.regional)
        # A subtracted background is centred near zero or below; one on an offset stays clear of zero.
        centre = np.where(OFFSET, low[:, :1], np.minimum(low[:, :1], highest * noise))
        widest = np.where(OFFSET, np.clip(ROUGHEST * centre, 1e-9, WIDEST), WIDEST)
        noise = np.minimum(np.hypot(noise, low[:, :1] - centre), widest)
        low[:, :1] = centre
        high, spread = _regress(scaled, design, on, 1.0, pattern.regional)
        high[:, :1] = np.maximum(high[:, :1], centre + SEPARATION * noise)
        spread = np.maximum(spread, np.minimum(noise, 0.1))
        share = np.where(ALONE, 0, (on.sum(1, keepdims=True) + 0.5) / (count + 1))
        prior = share
        if pattern.regional:  # neighbours foretell a state; otherwise only slopes would gain from position
            prior = ~ALONE * (0.1 * share + 0.9 * on[:, pattern.near].mean(2))
        off_z = (scaled - low @ design) / (noise * shape)
        off_density = (1 - prior) / (noise * shape) * _bell(off_z)
        on_density = prior / spread * _bell((scaled - high @ design) / spread) * (off_z > 0) * credible
        on = on_density / (off_density + on_density)
        # One Newton step for the noise's dependence on depth and time.
        excess, axes = (1 - on) * (np.minimum(off_z**2, 9) - 1), design[3:].T
        fade[:, 3:] += (excess @ axes - 50 * fade[:, 3:]) / (3 * (1 - on) @ axes**2 + 50)

    misfit = -np.log((off_density + on_density) / np.hypot(values, cofactor)).mean(1, keepdims=True)
    cost = independent * misfit + ~ALONE * max(2.2 * np.log(independent), 9)
    cost[OFFSET & (centre < 0.3 * scaled.std(1, keepdims=True))] = np.inf
    # One broad hump above zero may be background or a gene that is on nearly everywhere. It is the gene if
    # it has a pattern and reaches down to zero. Without a pattern, it takes a valley to call most nuclei on.
    if pattern.regional:
        cost[ALONE] = np.inf
        cost[~OFFSET] += 1000 * (values.min() > 0)  # nothing was subtracted
    elif pattern.present:
        cost += ~OFFSET * np.where(share < 0.5, 6, 3) * (np.maximum(centre, 0) / noise) ** 2
        lowest = values[values != 0].min()  # an exact zero may stand for a missing value
        cost[OFFSET] += 120 if lowest < 0 else 50 if lowest < 0.03 * np.median(values) else 0
    else:
        peak, valley = (((off_z > edge) & (off_z < edge + 1.5)).sum(1) for edge in (-0.75, 1.5))
        skewed = spread * np.cosh(high[:, :1]) > 1.5 * noise * np.cosh(centre)
        cost[(share > 0.3) & skewed & (valley > 0.6 * peak)[:, None]] = np.inf

    def mixture(row: int) -> Mixture:
        sd, gap, way = noise[row, 0], (high[row] - low[row]) * ~ALONE[row], np.linspace(0, 1, 200)
        likelier = _bell((1 - way) * gap[0] / spread[row]) * sd > _bell(way * gap[0] / sd) * spread[row]
        crossing = min(way[np.argmax(likelier)], 0.5) * gap
        least = 4.5 if ALONE[row] else np.clip(gap[0] / sd / 2, 2 * pattern.regional, 3)
        return Mixture(cofactor[row, 0], low[row], high[row], sd, fade[row], crossing, least)

    odds = np.exp(cost.min() - cost)
    rivals = [int(np.argmax(odds * kind)) for kind in (ALONE, ~ALONE) if (odds * kind).max() > 0.02]
    return [(odds[row, 0] / odds[rivals].sum(), mixture(row)) for row in rivals]


def _regress(
    scaled: Floats, design: Floats, member: Floats, shape: Floats | float, bounded: bool
) -> tuple[Floats, Floats]:
    """Each row's coefficients and SD, by least squares, with slopes cut back to `SLOPES` if `bounded`."""
    weight, size = member / shape**2, len(design)
    normal = (weight @ (design[:, None] * design).reshape(size**2, -1).T).reshape(-1, size, size)
    normal += STIFFNESS[..., None] * np.eye(size)
    coefficients = np.linalg.solve(normal, ((weight * scaled) @ design.T)[..., None])[..., 0]
    if bounded:
        for axes, factor in SLOPES:
            change = SPAN * (coefficients[:, axes] @ design[axes]).std(1, keepdims=True)
            most = np.log(factor) * np.tanh(np.abs(coefficients[:, :1]))  # the factor, on the fitted scale
            excess = coefficients[:, axes] * np.maximum(0, 1 - most / (change + 1e-12))
            coefficients[:, axes] -= excess
            coefficients[:, 0] += (normal[:, 0, axes] * excess).sum(1) / normal[:, 0, 0]
    squares = (weight * (scaled - coefficients @ design) ** 2).sum(1, keepdims=True)
    squares += 0.01 * scaled.var(1, keepdims=True) + 1e-18  # one nucleus alone is no sharp population
    return coefficients, np.sqrt(squares / (member.sum(1, keepdims=True) + 1e-9))


def _shape(fade: Floats, design: Floats) -> Floats:
    return np.exp(np.clip(fade @ design, -1, 1))


def _bell(z: Floats) -> Floats:
    """A normal density, up to a constant, with a thin heavy tail for stray values."""
    square = z * z
    return np.exp(-0.5 * np.minimum(square, 200)) + 1e-3 / (1 + square)
