"""A selection model, which finds populations that were sequenced but that the specimen lacks.

Each site is a draw from the profiles. A profile's chance of being in the specimen at all is logistic in its diffusion
coordinates, so a population comes or goes as a whole. Each marker is then on with a chance that is logistic in the
profile's level. Since each marker's threshold is fitted, only their combinations can show that something is missing.
Geometry has no say: it would stretch the specimen over the unmatched cells.
"""

from collections.abc import Callable

import numpy as np

from embryodb.core.arrays import Floats
from embryodb.scrna import parameters as p
from embryodb.scrna.matrices import LEAST_LOGIT, logistic


def fit_selection(
    stained: Floats, site_mass: Floats, levels: Floats, diffusion: Floats, mass: Floats, cost: float
) -> tuple[Floats, float]:
    """Each profile's chance of being in the specimen, and the penalised log likelihood that this gains for a site.

    Args:
        stained: Sites by markers, from 0 to 1; NaN where unknown.
        levels: Profiles by markers, in log odds of being on, but for each marker's threshold.
        cost: Of losing mass, in nats for each nat lost. Dropping cells that no site could be gains just 1.
    """
    states = np.nan_to_num(np.hstack([stained, 1 - stained])).astype(np.float32, order="C")
    _, first, same = np.unique(states.view(f"V{states[0].nbytes}"), return_index=True, return_inverse=True)
    states, frequency = states[first], np.bincount(same.ravel(), site_mass).astype(np.float32)
    count, features = levels.shape[1], np.column_stack([diffusion, np.ones_like(mass)])
    ridge = np.append(np.full(diffusion.shape[1], p.SELECTION_RIDGE / len(stained)), 0)

    def objective(fitted: Floats) -> tuple[float, Floats]:
        """And its gradient, in the markers' thresholds and then, if there are any, the selection's slopes."""
        thresholds, slopes = np.split(fitted, [count])
        kept = logistic(features @ slopes) if len(slopes) else np.ones_like(mass)
        prior, odds = mass * kept / (mass @ kept), levels - thresholds
        off = -np.logaddexp(0, odds)
        logs = states @ np.hstack([odds + off, off]).T
        peak = logs.max(axis=1)
        likelihood = np.exp(np.maximum(logs - peak[:, None], LEAST_LOGIT))
        total = likelihood @ prior
        on, rest = np.hsplit(prior[:, None] * (likelihood.T @ (states * (frequency / total)[:, None])), 2)
        value, gradient = frequency @ (np.log(total) + peak), (rest - (on + rest) * np.exp(off)).sum(axis=0)
        if not len(slopes):
            return value, gradient
        used = prior * (frequency / total @ likelihood)
        along = ((used - (1 - cost) * prior) * (1 - kept)) @ features - ridge * slopes
        value += cost * np.log(mass @ kept) - ridge @ slopes**2 / 2
        return value, np.append(gradient, along)

    plain, thresholds = _maximised(objective, np.zeros(count))
    selected, fitted = _maximised(objective, np.append(thresholds, np.eye(len(ridge))[-1]))
    return logistic(features @ fitted[count:]), selected - plain


def _maximised(objective: Callable[[Floats], tuple[float, Floats]], start: Floats) -> tuple[float, Floats]:
    """The greatest value found and its place, by Rprop: a step grows while its gradient keeps its sign."""
    place, visited = start.astype(np.float32), []
    step, before = np.full_like(place, 0.2), np.zeros_like(place)
    for _ in range(p.SELECTION_STEPS):
        value, gradient = objective(place)
        visited.append((float(value), place))
        turn = gradient * before
        step = np.minimum(step * np.select([turn > 0, turn < 0], [1.3, 0.5], 1), 1)
        before = np.where(turn < 0, 0, gradient)
        place = (place + step * np.sign(before)).astype(np.float32)
    return max(visited, key=lambda one: one[0])
