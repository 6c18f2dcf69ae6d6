"""Raw intensities of one gene in one specimen to scores between 0 and 1, whatever their unit."""

import numpy as np
from numpy.typing import ArrayLike

from embryodb.expression.mixture import Mixture, fit_mixtures
from embryodb.expression.pattern import Pattern, design_of, is_patterned, is_regional, neighbours
from embryodb.lineage.model import Floats, Ints

SAMPLE = 1000  # nuclei that a fit looks at
SPILL = 0.06  # share of the bright level that a dark nucleus may pick up from its neighbours
CLEAR = 0.2  # share of the bright level that is signal, unless the noise reaches it
FEW = 20  # whole numbers that are mostly below this are counts of molecules
SURE = 9.0  # log odds against a value at the background's centre, at most


def normalise(values: ArrayLike, position: Floats, frame: ArrayLike) -> Floats:
    """The chance that each nucleus is on, from even odds, or NaN where it has no value.

    Values that are all 0 or 1 stay so, and any other two levels become 0 and 1.
    """
    raw = np.asarray(values, np.float64)
    missing = np.isnan(raw)
    measured = np.flatnonzero(~missing)
    low, high = np.nanmin(raw), np.nanmax(raw)
    if not ((raw > low) & (raw < high)).any():
        return np.where(missing, np.nan, (raw == high) & (high > low or high == 1))

    random, frame = np.random.default_rng(0), np.asarray(frame)
    sample = _some(measured, random)
    design, seen = design_of(position, frame, sample), _unclip(raw[sample], random)
    near = neighbours(position[sample], design[-1, sample])
    counts = low >= 0 and np.median(seen) < FEW and (raw[sample] % 1 == 0).all()
    # A cell is like itself a frame later, so regions are sought in one frame, in which the gene is bright.
    bright = np.quantile(frame[sample][seen >= np.quantile(seen, 0.9)], 0.5, method="higher")
    rows = _some(measured[frame[measured] == bright], random)
    regional = is_regional(raw[rows] + 1 if counts else _unclip(raw[rows], random), position[rows])
    if counts:
        raw = 10 + 2 * np.sqrt(raw + 3 / 8)  # Anscombe's transform gives counts an even noise, on an offset
        seen = raw[sample] + random.normal(0, 0.7, len(sample))
    pattern = Pattern(near, is_patterned(seen, design[:, sample], near), regional)
    fits = fit_mixtures(seen, design[:, sample], pattern)
    return np.sum([chance * _score(fit, raw, design, sample) for chance, fit in fits], axis=0).clip(0, 1)


def _some(rows: Ints, random: np.random.Generator) -> Ints:
    return random.choice(rows, SAMPLE, replace=False) if len(rows) > SAMPLE else rows


def _score(fit: Mixture, raw: Floats, design: Floats, sample: Ints) -> Floats:
    level, scaled = fit.background @ design, raw / fit.cofactor
    floor = np.sinh(level)  # the threshold stands at a height above this
    bright = np.quantile(scaled[sample] - floor[sample], 0.99)
    least = np.sinh(level + fit.least * fit.noise_at(design)) - floor
    height = np.minimum(np.sinh(level + fit.crossing @ design) - floor, CLEAR * bright)
    height = np.maximum(height, np.clip(SPILL * bright, least, 4 * least))
    log_odds = min(SURE, 2 * fit.least**2) * ((scaled - floor) / height - 1)
    return 0.5 + 0.5 * np.tanh(log_odds / 2)


def _unclip(values: Floats, random: np.random.Generator) -> Floats:
    """Redraw noise that was clipped at zero, whose ties would pass for a background without noise."""
    zeros, positive = values == 0, np.sort(values[values > 0])
    third = zeros.sum() // 3
    if values.min() < 0 or not 5 <= third < len(positive) or positive[third // 4] > 0.45 * positive[third]:
        return values  # the other values do not run on evenly down to zero
    return np.where(zeros, -np.abs(random.normal(0, 2.3 * positive[third], len(values))), values)
