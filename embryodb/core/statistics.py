"""Standard estimators that several stages use."""

import numpy as np
import scipy  # loads its subpackages when they are first used

from embryodb.core.lineage import Flags, Floats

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
