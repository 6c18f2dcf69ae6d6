"""Raw intensities of one gene in one specimen to scores between 0 and 1, whatever their unit."""

import numpy as np
from numpy.typing import ArrayLike

from embryodb.core.lineage import Floats, Ints
from embryodb.expression.mixture import Sample, fit_stain
from embryodb.expression.pattern import design_of, neighbours
from embryodb.expression.split import SETTLED, Split, score, weighed

SAMPLE, FRAMES = 1000, 8  # the nuclei that a fit looks at, and the frames that they come from, at least
INDEPENDENT = 500  # the most nuclei that they count for
FINE = 200  # whole numbers with a smaller range than this show their rounding
OUTLYING = 4.5  # SDs above a background alone, from which a value is signal all the same
UBIQUITOUS = 0.35  # the chance that a stain with no dark nuclei is a gene, and not a blank
# The log odds that a nucleus's mean over its surroundings' adds. A blank's cytoplasm may outshine its nuclei too.
SURROUNDINGS = {0.4: 2.5, 0.6: 1.0, 0.75: 0.0, 0.85: 0.0, 0.93: -1.5, 1.08: -1.5, 1.25: 0.0, 1.6: 5.0}


def normalise(
    values: ArrayLike, position: Floats, frame: ArrayLike, enrichment: Floats | None = None
) -> Floats:
    """The chance that each nucleus is on, from even odds, or NaN where it has no value.

    Values that are all 0 or 1 stay so, and any other two levels become 0 and 1. Nuclei that are on under one
    reading of the stain and off under another all get the same score: the chance of the first.

    Args:
        enrichment: Each nucleus's mean over that of its surroundings, where an image gave it, or NaN.
    """
    raw, frame = np.asarray(values, np.float64), np.asarray(frame)
    low, high = np.nanmin(raw), np.nanmax(raw)
    pair = np.isfinite(raw).sum() == 2 and low < high and (low, high) != (0, 1)  # two nuclei always differ
    if not pair and not ((raw > low) & (raw < high)).any():
        return np.where(np.isnan(raw), np.nan, (raw == high) & (high > low or high == 1))

    random = np.random.default_rng(0)
    rows, independent = _choose(raw, frame, random)
    design, near = design_of(position, frame, rows), neighbours(position[rows], frame[rows])
    seen, grain = _unclip(raw[rows], random), 0.5 * (high - low < FINE and (raw[rows] % 1 == 0).all())
    spread = seen + random.normal(0, grain, len(rows))  # ties would pass for a background without noise
    sample = Sample(spread, design[:, rows], near, independent, grain, seen.min() <= -grain)
    blank, both = fit_stain(sample)

    split = Split(sample, blank, both) if (both.on > 0.5).any() else None
    if split and (chance := split.chance()) >= UBIQUITOUS:
        generous = split.scores(raw, design)
    else:  # what was fitted as background may be the gene itself, wherever it is clear of zero
        clear = (seen.min() > 0) | (blank.level(design, -2.5) > 0)
        chance, generous = UBIQUITOUS, clear * score(raw, 0, sample.bright / 4)
    if enrichment is not None and chance < 1 - SETTLED:
        chance, generous = _by_surroundings(chance, generous, enrichment)
    strict = score(raw, blank.level(design), blank.level(design, OUTLYING))
    return np.maximum(np.minimum(generous, chance), np.minimum(strict, generous if chance > 0.5 else 1))


def _by_surroundings(chance: float, generous: Floats, enrichment: Floats) -> tuple[float, Floats]:
    """Signal lies in the nuclei or around them, and background in both."""
    if not len(ratios := enrichment[(generous > 0.5) & (enrichment > 0)]):
        return chance, generous
    usual = np.median(ratios)
    odds = np.exp(np.interp(usual, list(SURROUNDINGS), list(SURROUNDINGS.values())))
    if odds > 1:  # but not for the nuclei that are like their surroundings
        generous = np.fmin(generous, score((enrichment - 1) / (usual - 1), 0, 0.3))
    return weighed(chance, odds), generous


def _choose(values: Floats, frame: Ints, random: np.random.Generator) -> tuple[Ints, int]:
    """Rows from frames that are spread over the movie, and how many independent nuclei they are worth."""
    rows = np.flatnonzero(~np.isnan(values))
    if np.mean(values[rows] == 0) < 0.02:  # a rare exact zero stands for a missing value
        rows = rows[values[rows] != 0]
    frames, counts = np.unique(frame[rows], return_counts=True)
    wanted = np.linspace(0, len(frames) - 1, max(FRAMES, int(SAMPLE / counts.mean())))
    rows = rows[np.isin(frame[rows], frames[wanted.round().astype(int)])]
    rows = random.choice(rows, SAMPLE, replace=False) if len(rows) > SAMPLE else rows
    return rows, min(len(rows), max(counts.max(), 15), INDEPENDENT)


def _unclip(values: Floats, random: np.random.Generator) -> Floats:
    """Redraw noise that was clipped at zero, whose ties would pass for a background without noise."""
    zeros, positive = values == 0, np.sort(values[values > 0])
    third = zeros.sum() // 3
    if values.min() < 0 or not 3 <= third < len(positive) or positive[third // 4] > 0.45 * positive[third]:
        return values  # the other values do not run on evenly down to zero
    return np.where(zeros, -np.abs(random.normal(0, 2.3 * positive[third], len(values))), values)
