"""What the places of a stain's values say: whether they form a pattern, and whether a background could."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from embryodb.lineage.model import Floats, Ints

SPAN = 3.5  # from one end of a specimen to the other, in SDs
# The most that a background varies, as factors from end to end.
UNEVEN = 2.0  # from place to place, beyond its trend
ACROSS = 2.5  # across the field, in any smooth way
TILTED = 12.0  # across the field, if exponentially: a faded stain may have been rotated
BENT = 0.08  # how far a fade strays from a smooth curve, as an SD of the log, at most
FEWEST = 30  # nuclei in which a region can be told from luck


@dataclass(frozen=True)
class Pattern:
    near: Ints  # each nucleus's nearest neighbours
    present: bool  # they are alike, beyond a trend in space and time; noise is not
    regional: bool  # whole regions differ as no background does


def design_of(position: Floats, frame: ArrayLike, sample: Ints | slice = slice(None)) -> Floats:
    """Rows of 1 and of x, y, z and frame, standardised on the sample."""
    design = np.ones((5, len(position)))
    for row, column in enumerate((*position.T, np.asarray(frame)), 1):
        design[row] = np.clip((column - column[sample].mean()) / (column[sample].std() + 1e-9), -3, 3)
    return design


def neighbours(position: Floats, time: Floats) -> Ints:
    """Each nucleus's three nearest, in space and standardised time."""
    place = np.column_stack([(position - position.mean(0)) / (position.std(0).max() or 1), time])
    distance = (place**2).sum(1) - 2 * place @ place.T
    np.fill_diagonal(distance, np.inf)
    return np.argpartition(distance, min(3, len(place) - 1))[:, :3]


def is_patterned(values: Floats, design: Floats, near: Ints) -> bool:
    ranks = np.argsort(np.argsort(values)) * 1.0
    return _shared(ranks - _fitted(ranks, design), near, 3) > 0


def is_regional(values: Floats, position: Floats) -> bool:
    """Whether one frame's values are too uneven for a background, too steep, or bent as no fade is."""
    dark, light = np.quantile(values, [0.01, 0.9])
    if len(values) < FEWEST or light <= max(0, -3 * dark):  # subtraction leaves noise on both sides of zero
        return False
    design = design_of(position, np.zeros(len(values)))
    logs = np.log(np.maximum(values - min(0, 1.5 * dark), light / 100))
    slopes = np.linalg.lstsq(design.T, logs)[0]
    trend, rest = slopes[1:4] @ design[1:4], logs - slopes @ design
    chance = 20 * rest.var() / len(rest)  # the most variance that a few terms explain by luck
    across = SPAN * np.sqrt(max(0, (slopes[1:3] @ design[1:3]).var() - chance))
    sideways = across > np.log(ACROSS)
    if not sideways:  # a fade with depth may speed up or slow down, but does not turn back
        curve, most = design[3] ** 2 - _fitted(design[3] ** 2, design), abs(slopes[3]) / SPAN
        rest -= np.clip(rest @ curve / (curve @ curve + 1e-9), -most, most) * curve
    bend = _fitted(rest, np.vander(trend / (trend.std() + 1e-9), 5).T).var()
    return bool(
        _shared(rest, neighbours(position, design[-1]), 4.5) > (np.log(UNEVEN) / 4) ** 2
        or across > np.log(TILTED)
        or (SPAN * trend.std() > np.log(UNEVEN) and bend > max(chance, (BENT / (1 + sideways)) ** 2))
    )


def _fitted(values: Floats, design: Floats) -> Floats:
    return np.linalg.lstsq(design.T, values)[0] @ design


def _shared(rest: Floats, near: Ints, sure: float) -> float:
    """The variance that neighbours share, or 0 if that is within `sure` standard errors of none."""
    covariance = float(rest @ rest[near].mean(1)) / len(rest)
    return covariance if covariance > sure * rest.var() * np.sqrt(2 / 3 / len(rest)) else 0.0
