"""Raw intensities of one gene in one specimen to scores between 0 and 1.

Background and signal are two normal populations on the scale `asinh(value / cofactor)`, which is linear
near zero and logarithmic for bright values. Both levels, and the noise, may drift with depth and time.
Several cofactors and starting splits are fitted at once by EM, beside fits of background alone, and the best
one sets a threshold for each nucleus. Nothing depends on the unit of the values.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from embryodb.lineage.model import Floats

SAMPLE = 1000  # nuclei that a fit looks at
INDEPENDENT = 500  # the most that count as independent: neighbours and successive frames are alike
# Cofactors as shares of the bright level: for a background that was subtracted, and for one on an offset.
SUBTRACTED = (1 / 100, 1 / 30, 1 / 10, 1 / 3, 1.5)
OFFSET = (1e-4, 1.5)
STARTS = (0.02, 0.12, 0.5, 0.9, 1.0)  # shares of background that EM starts from; 1 is background alone
SEPARATION = 3.0  # least distance of the signal's centre from the background's, in background SDs
WIDEST = 0.5  # the background's SD on the fitted scale, at most
ROUGHEST = 0.28  # the SD of a background on an offset, as a share of that offset, at most
SPILL = 0.06  # share of the bright level that a dark nucleus may pick up from its neighbours
FEW = 20  # whole numbers that are mostly below this are counts of molecules
FADE = 1.0  # the noise varies by at most this, in logs, either way
SURE = 9.0  # log odds against a value at the background's centre, at most


@dataclass(frozen=True)
class _Fit:
    """Arrays are coefficients of 1, depth and time, on the fitted scale."""

    cofactor: float
    background: Floats
    noise: float
    fade: Floats  # of the log of the noise
    crossing: Floats  # how far above the background signal becomes the likelier
    least: float  # the threshold's least height, in SDs of the noise


def normalise(values: ArrayLike, position: Floats, frame: ArrayLike) -> Floats:
    """The chance that each nucleus is on, from even odds, or NaN where it has no value.

    Values that are all 0 or 1 stay so, and any other two levels become 0 and 1.
    """
    raw = np.asarray(values, np.float64)
    missing = np.isnan(raw)
    sample = np.flatnonzero(~missing)
    low, high = np.nanmin(raw), np.nanmax(raw)
    if not ((raw > low) & (raw < high)).any():
        return np.where(missing, np.nan, (raw == high) & (high > low or high == 1))

    random = np.random.default_rng(0)
    if len(sample) > SAMPLE:
        sample = random.choice(sample, SAMPLE, replace=False)
    design = np.ones((3, len(raw)))
    for row, column in enumerate((position[:, 2], np.asarray(frame)), 1):
        design[row] = np.clip((column - column[sample].mean()) / (column[sample].std() + 1e-9), -3, 3)
    seen = _unclip(raw[sample], random)
    if low >= 0 and np.median(seen) < FEW and (raw[sample] % 1 == 0).all():
        raw = 10 + 2 * np.sqrt(raw + 3 / 8)  # Anscombe's transform gives counts an even noise, on an offset
        seen = raw[sample] + random.normal(0, 0.7, len(sample))
    fit = _fit(seen, design[:, sample], _patterned(seen, position[sample], design[:, sample]))

    level, scaled = fit.background @ design, raw / fit.cofactor
    noise = np.minimum(fit.noise * np.exp(np.clip(fit.fade @ design, -FADE, FADE)), WIDEST)
    floor = np.sinh(level)
    bright = np.quantile(scaled[sample] - floor[sample], 0.99)
    least = np.sinh(level + fit.least * noise) - floor
    height = np.minimum(np.sinh(level + fit.crossing @ design) - floor, 0.2 * bright)
    height = np.maximum(height, np.clip(SPILL * bright, least, 4 * least))
    log_odds = min(SURE, 2 * fit.least**2) * ((scaled - floor) / height - 1)
    return 0.5 + 0.5 * np.tanh(log_odds / 2)


def _fit(values: Floats, design: Floats, patterned: bool) -> _Fit:
    """Fit every candidate by EM, one to a row of each array, and keep the best."""
    count, independent = len(values), min(len(values), INDEPENDENT)
    shares = np.repeat(SUBTRACTED + OFFSET, len(STARTS))[:, None]
    cofactor = shares * (np.quantile(np.abs(values), 0.99) or 1.0)
    offset = np.arange(len(shares))[:, None] >= len(SUBTRACTED) * len(STARTS)
    start = np.resize(STARTS, shares.shape)
    alone = start == 1
    scaled = np.arcsinh(values / cofactor)
    on = (np.argsort(np.argsort(values)) >= np.maximum(start * count, 1).astype(int)) * 1.0
    fade = np.zeros((len(shares), len(design)))
    credible = np.where(values < min(0, np.quantile(values, 0.9)), 0.1, 1)  # signal is seldom negative
    for _ in range(20):
        shape = np.exp(np.clip(fade @ design, -FADE, FADE))
        low, noise = _regress(scaled, design, 1 - on, shape)
        # A subtracted background is centred near zero or below; one on an offset stays clear of zero.
        centre = np.where(offset, low[:, :1], np.minimum(low[:, :1], (1.5 if patterned else 4) * noise))
        widest = np.where(offset, np.clip(ROUGHEST * centre, 1e-9, WIDEST), WIDEST)
        noise = np.minimum(np.hypot(noise, low[:, :1] - centre), widest)
        low[:, :1] = centre
        high, spread = _regress(scaled, design, on, 1.0)
        high[:, :1] = np.maximum(high[:, :1], centre + SEPARATION * noise)
        spread = np.maximum(spread, np.minimum(noise, 0.1))
        share = np.where(alone, 0, (on.sum(1, keepdims=True) + 0.5) / (count + 1))
        off_z = (scaled - low @ design) / (noise * shape)
        off_density = (1 - share) / (noise * shape) * _bell(off_z)
        on_density = share / spread * _bell((scaled - high @ design) / spread) * (off_z > 0) * credible
        on = on_density / (off_density + on_density)
        excess = (1 - on) * (np.minimum(off_z**2, 9) - 1)
        fade[:, 1:] += (excess @ design[1:].T - 50 * fade[:, 1:]) / (3 * (1 - on) @ design[1:].T ** 2 + 50)
    fitness = independent * np.log((off_density + on_density) / np.hypot(values, cofactor)).mean(1)
    cost = ~alone * 2.2 * np.log(independent)
    cost[offset & (centre < 0.3 * scaled.std(1, keepdims=True))] = np.inf
    # One broad hump above zero may be background or a gene that is on nearly everywhere. It is the gene if
    # it has a pattern and reaches down to zero. Without a pattern, it takes a valley to call most nuclei on.
    if patterned:
        cost += ~offset * np.where(share < 0.5, 6, 3) * (np.maximum(centre, 0) / noise) ** 2
        cost[offset] += 40 * ((values < 0.03 * np.median(values)) & (values != 0)).any()
    else:
        peak, valley = (((off_z > edge) & (off_z < edge + 1.5)).sum(1) for edge in (-0.75, 1.5))
        skewed = spread * np.cosh(high[:, :1]) > 1.5 * noise * np.cosh(centre)
        cost[(share > 0.3) & skewed & (valley > 0.6 * peak)[:, None]] = np.inf
    fitness -= cost[:, 0]
    best = int(np.argmax(fitness))

    sd, gap = noise[best, 0], (high[best] - low[best]) * ~alone[best]
    way = np.linspace(0, 1, 200)
    likelier = _bell((1 - way) * gap[0] / spread[best]) * sd > _bell(way * gap[0] / sd) * spread[best]
    crossing = min(way[np.argmax(likelier)], 0.5) * gap
    least = 4.5 if alone[best] else min(3.0, gap[0] / sd / 2)
    return _Fit(cofactor[best, 0], low[best], sd, fade[best], crossing, least)


def _patterned(values: Floats, position: Floats, design: Floats) -> bool:
    """Whether near neighbours are alike, beyond the trend with depth and time. Noise is not."""
    ranks = np.argsort(np.argsort(values))
    rest = ranks - np.linalg.lstsq(design.T, ranks)[0] @ design
    place = np.column_stack([(position - position.mean(0)) / (position.std(0).max() or 1), design[2]])
    distance = (place**2).sum(1) - 2 * place @ place.T
    np.fill_diagonal(distance, np.inf)
    near = np.argpartition(distance, min(3, len(values) - 1))[:, :3]
    return bool(rest @ rest[near].sum(1) > 3 * rest.var() * np.sqrt(6 * len(values)))


def _unclip(values: Floats, random: np.random.Generator) -> Floats:
    """Redraw noise that was clipped at zero, whose ties would pass for a background without noise."""
    zeros, positive = values == 0, np.sort(values[values > 0])
    third = zeros.sum() // 3
    if values.min() < 0 or not 5 <= third < len(positive) or positive[third // 4] > 0.45 * positive[third]:
        return values  # the other values do not run on evenly down to zero
    return np.where(zeros, -np.abs(random.normal(0, 2.3 * positive[third], len(values))), values)


def _regress(scaled: Floats, design: Floats, member: Floats, shape: Floats | float) -> tuple[Floats, Floats]:
    """Each row's coefficients and SD by least squares, with slopes shrunk where few nuclei bear on them."""
    weight = member / shape**2
    normal = (weight @ (design[:, None] * design).reshape(9, -1).T).reshape(-1, 3, 3) + np.diag([1e-9, 4, 4])
    coefficients = np.linalg.solve(normal, ((weight * scaled) @ design.T)[..., None])[..., 0]
    squares = (weight * (scaled - coefficients @ design) ** 2).sum(1, keepdims=True)
    squares += 0.01 * scaled.var(1, keepdims=True) + 1e-18  # one nucleus alone is no sharp population
    return coefficients, np.sqrt(squares / (member.sum(1, keepdims=True) + 1e-9))


def _bell(z: Floats) -> Floats:
    """A normal density, up to a constant, with a thin heavy tail for stray values."""
    square = z * z
    return np.exp(-0.5 * np.minimum(square, 200)) + 1e-3 / (1 + square)
