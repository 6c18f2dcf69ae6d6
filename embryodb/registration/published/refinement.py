"""Tighten a pose by closest points, then by one-to-one assignment."""

from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from embryodb.core.graphs import assigned
from embryodb.core.lineage import Floats, Ints
from embryodb.registration.published.clouds import Cloud
from embryodb.registration.transforms import Transform, fit_affine, fit_bspline, fit_similarity

Fit = Callable[[Floats, Floats, Floats], Transform]

CANDIDATES = 12
REACH = 2.5  # in spacings: no nucleus is matched further away


def fit_unmirrored(source: Floats, target: Floats, weights: Floats) -> Transform:
    affine = fit_affine(source, target, weights)
    return fit_similarity(source, target, weights) if affine.mirrored else affine


def fit_free_form(source: Floats, target: Floats, weights: Floats) -> Transform:
    return fit_bspline(source, target, weights, affine=fit_unmirrored(source, target, weights))


FITS: dict[str, Fit] = {"similarity": fit_similarity, "affine": fit_unmirrored, "bspline": fit_free_form}


def icp(moving: Cloud, fixed: Cloud, pose: Transform, fit: Fit, rounds: int = 30) -> Transform:
    """Iterative closest point (Besl and McKay 1992). Pairs run both ways, or the cloud would shrink."""
    before = None
    for _ in range(rounds):
        moved = pose.apply(moving.points)
        (there, ahead), (back, behind) = fixed.tree.query(moved), KDTree(moved).query(fixed.points)
        ours, theirs = np.r_[np.arange(len(moving)), behind], np.r_[ahead, np.arange(len(fixed))]
        if before is not None and np.mean(ahead != before) < 0.005:
            break
        before = ahead
        pose = fit(moving.points[ours], fixed.points[theirs], trust(np.r_[there, back], fixed))
    return pose


def trust(distance: Floats, fixed: Cloud) -> Floats:
    """Cauchy weights, under which pairs far beyond the usual distance count for little."""
    usual = np.clip(2 * np.median(distance), 0.01 * fixed.spacing, fixed.spacing)
    return 1 / (1 + (distance / usual) ** 2)


def assign(candidates: Ints, cost: Floats) -> Ints:
    """The one-to-one choice of least cost among each row's candidates. A row left out, as -1, costs 1."""
    row, column = np.indices(candidates.shape)[0].ravel(), candidates.ravel()
    kept, chosen = assigned(1 - cost.ravel(), row, column), np.full(len(candidates), -1)
    chosen[row[kept]] = column[kept]
    return chosen


def pair_up(moved: Floats, fixed: Cloud) -> tuple[Ints, Floats]:
    """Each point's partner, or -1, by least total squared distance; and its distance from that partner."""
    distance, near = fixed.tree.query(moved, min(CANDIDATES, len(fixed)))
    target = assign(near, (distance / (REACH * fixed.spacing)) ** 2)
    return target, np.where(target < 0, np.inf, np.linalg.norm(moved - fixed.points[target], axis=1))


def rematch(moving: Cloud, fixed: Cloud, pose: Transform, fit: Fit, rounds: int = 8) -> Transform:
    """Alternate assignment and fitting."""
    before = None
    for _ in range(rounds):
        target, distance = pair_up(pose.apply(moving.points), fixed)
        if (target >= 0).sum() < 4 or (before is not None and np.mean(target != before) < 0.005):
            break
        before = target
        pose = fit(moving.points, fixed.points[target], trust(distance, fixed))
    return pose


def misfit(distance: Floats, fixed: Cloud) -> float:
    """From 0 to 1: the mean squared distance between partners, in spacings, each at most 1."""
    return float(np.mean(np.minimum(distance / fixed.spacing, 1) ** 2))
