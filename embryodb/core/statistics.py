"""Standard estimators that several stages use."""

from functools import reduce

import numpy as np
import scipy  # loads its subpackages when they are first used

from embryodb.core.arrays import Flags, Floats

NEWTON_STEPS = 25
NEWTON_TOLERANCE = 1e-6  # of a coefficient


def logistic_regression(
    design: Floats,
    outcome: Floats | Flags,
    precision: Floats | float,
    offset: Floats | float = 0.0,
    weights: Floats | float = 1.0,
) -> Floats:
    """The most probable coefficients of `logit p = offset + design @ coefficients`, by Newton's method.

    Args:
        precision: Of a zero-mean Gaussian prior, for each coefficient or for all.
        weights: Of each observation, as if it were repeated that often.
    """
    coefficients = np.zeros(design.shape[1])
    prior = np.diag(np.broadcast_to(precision, coefficients.shape))
    for _ in range(NEWTON_STEPS):
        p = scipy.special.expit(offset + design @ coefficients)
        curvature = design.T * (weights * p * (1 - p)) @ design + prior
        step = np.linalg.solve(curvature, design.T @ (weights * (outcome - p)) - prior @ coefficients)
        coefficients += step
        if abs(step).max() < NEWTON_TOLERANCE:
            break
    return coefficients


def median(values: Floats, axis: int = 0) -> Floats:
    """Of the values that are not NaN. It is quicker than numpy's, and silent where all are."""
    if not values.shape[axis]:
        return np.full(np.delete(values.shape, axis), np.nan)
    ranked, count = np.sort(values, axis), np.isfinite(values).sum(axis, keepdims=True)
    low, high = (np.take_along_axis(ranked, place, axis) for place in ((count - 1).clip(0) // 2, count // 2))
    return ((low + high) / 2).squeeze(axis)


def mean(values: Floats, axis: int = 0) -> Floats:
    """Of the values that are not NaN; silently NaN where all are."""
    known = np.isfinite(values)
    count = known.sum(axis)
    return np.where(known, values, 0).sum(axis) / np.where(count > 0, count, np.nan)


def first_known(*choices: Floats) -> Floats:
    """Entry by entry, the first that is not NaN."""
    return reduce(lambda found, other: np.where(np.isnan(found), other, found), choices)


def cauchy_weights(squared_residual: Floats, scale: float, floor: float = 1e-27) -> Floats:
    """Robust weights, which are a half for a residual `scale` times the median one, or the root of `floor`."""
    return 1 / (1 + squared_residual / (scale**2 * np.median(squared_residual) + floor))
