"""Fit monotone maps from one embryo's time to another's."""

import numpy as np

from embryodb.core.arrays import places
from embryodb.core.correspondence import Warp
from embryodb.core.lineage import Floats, Ints
from embryodb.pooling.tree import Tree

KNOTS = 12


def fit_warp(time: Floats, target: Floats, guess: Warp) -> Warp:
    """A smooth, robust warp through corresponding times. Away from them it keeps the pace of `guess`."""
    knots = np.linspace(guess.time[0], guess.time[-1], KNOTS)
    fitted, step = guess(knots), knots[1] - knots[0]
    if len(time) < 3:
        return Warp(knots, fitted)
    # Both clocks are noisy, so a fit of one on the other would come out too flat. This one is halfway.
    halfway = np.clip((time + guess.inverse(target)) / 2, knots[0], knots[-1])
    basis, ahead = np.maximum(1 - np.abs(halfway[:, None] - knots) / step, 0), target - guess(time)
    bend, slope = np.diff(np.eye(KNOTS), 2, axis=0), np.diff(np.eye(KNOTS), axis=0)
    stiff, even, weight = 2 * bend.T @ bend, guess.rate * step, np.ones(len(time))
    for _ in range(3):
        weighted = basis.T * weight
        change = np.linalg.solve(
            weighted @ basis + stiff + slope.T @ slope, weighted @ ahead - stiff @ fitted
        )
        error = (basis @ change - ahead) ** 2
        weight = 1 / (1 + error / (9 * np.median(error) + 1e-6 * even**2))
    rising = np.r_[0, np.maximum(np.diff(fitted + change), 0.1 * even).cumsum()]
    return Warp(knots, rising - np.mean(rising - fitted - change))


def growth(tree: Tree) -> tuple[Floats, Ints]:
    """The times of the divisions, and the most cells that there have been after each."""
    times = np.sort(tree.end[tree.brood > 1])
    before = np.searchsorted(np.sort(tree.birth), times) - np.searchsorted(np.sort(tree.end), times)
    return times, np.maximum.accumulate(before + places(times) + 1)


def warp_by_count(tree: Tree, template: Tree) -> Warp | None:
    """A first warp, between times of equal cell count; None if the two have no count in common."""
    (times, counts), (targets, theirs) = growth(tree), growth(template)
    if not len(times) or not len(targets):
        return Warp(tree.span, template.span)
    shared = (counts >= theirs[0]) & (counts <= theirs[-1]) & (np.diff(counts, prepend=0) > 0)
    return warp_through(times[shared], targets[np.searchsorted(theirs, counts[shared])], tree.span)


def warp_through(times: Floats, targets: Floats, span: Floats) -> Warp | None:
    """A first warp through corresponding times, if there are any."""
    if not len(times):
        return None
    rate = targets.std() / times.std() if np.ptp(targets) and np.ptp(times) else 1.0
    return fit_warp(times, targets, Warp(span, targets.mean() + rate * (span - times.mean())))
