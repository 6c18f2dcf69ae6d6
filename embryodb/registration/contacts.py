"""What contacts say about matches, beyond what positions have said already."""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree
from scipy.special import expit

from embryodb.core.arrays import ranks
from embryodb.registration.fitting import Fit

NEIGHBOURS = 20  # of each nucleus, that it is expected to touch or not


def contact_odds(fit: Fit) -> sparse.csr_array:
    """For pairs of nuclei, the log odds that they add to a matching in which their cells touch.

    Near nuclei mostly touch whatever cells they are, and counting that would count positions twice. So a
    logistic regression learns, from the fit, how much more often they do if their cells touch in the target.
    """
    count, theirs, ours = len(fit.points), fit.template.contacts, fit.nuclei.contacts
    if theirs is None or ours is None or not len(ours):
        return sparse.csr_array((count, count))
    points = fit.nuclei.position
    near = KDTree(points).query(points, range(2, min(NEIGHBOURS + 1, count) + 1))[1]
    ends = np.c_[np.repeat(np.arange(count), near.shape[1]), near.ravel()]
    pairs, seen = np.unique(np.sort(np.r_[ours, ends], axis=1), axis=0, return_index=True)
    touch, both = seen < len(ours), (pairs.T.ravel(), pairs.T[::-1].ravel())
    apart = np.linalg.norm(points[pairs[:, 0]] - points[pairs[:, 1]], axis=1)
    rank = np.sort(ranks(both[0], -np.tile(apart, 2)).reshape(2, -1), axis=0)
    chances = fit.matching.matrix()
    expected = ((chances @ theirs)[pairs[:, 0]] * chances[pairs[:, 1]]).sum(axis=1)
    design = np.c_[np.ones(len(pairs)), *np.log(rank + 3), np.log(apart / np.median(apart)), expected]
    weights = np.zeros(design.shape[1])
    for _ in range(10):  # Newton's method, with a mild prior
        chance, prior = expit(design @ weights), np.diag([0.01, 0.01, 0.01, 0.01, 1])
        curvature = design.T * (chance * (1 - chance)) @ design + prior
        weights += np.linalg.solve(curvature, design.T @ (touch - chance) - prior @ weights)
    base, extra = design[:, :-1] @ weights[:-1], max(weights[-1], 0)
    odds = extra * touch - np.logaddexp(0, base + extra) + np.logaddexp(0, base)
    return sparse.csr_array((np.tile(odds, 2), both), (count, count))
