"""Poses by RANSAC or principal axes, refined by iterative closest point and then by one-to-one assignment.

Clouds are `normalised`, so lengths are in radii.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from embryodb.core.arrays import Floats, Ints
from embryodb.core.errors import EmbryoDBError
from embryodb.core.geometry import affine
from embryodb.core.graphs import assigned
from embryodb.core.neighbours import SPACING_SAMPLE
from embryodb.core.point_cloud import FEWEST, THIN, PointCloud
from embryodb.core.transforms import pair_moments, procrustes
from embryodb.registration.transforms import Transform, fit_affine, fit_bspline, fit_similarity

Fit = Callable[[Floats, Floats, Floats], Transform]

TRIALS = 4000  # triangles that RANSAC draws
SCORED = 400  # of those, the ones whose two sides are most alike
SCORED_PAIRS = 1000
CONSENSUSES = 4
SIDE_SLACK, LEAST_SIDE = 1e-3, 1e-9  # radii, which keep degenerate triangles from looking alike
CANDIDATES = 12  # partners of a nucleus in an assignment
REACH = 2.5  # resolutions: no nucleus is matched further away
CONVERGED = 0.005  # the share of partners that may still change
LEAST_SCALE = 0.01  # resolutions, of the Cauchy weights


def normalised(points: Floats, what: str = "specimen") -> PointCloud:
    """The cloud with its centroid at the origin and an RMS radius of 1."""
    if len(points) < FEWEST:
        raise EmbryoDBError(f"The {what} has {len(points)} nuclei. Matching needs at least {FEWEST}.")
    given = PointCloud.of(points)
    extents = np.linalg.svd(points - given.centre, compute_uv=False)
    if extents[2] <= THIN * extents[0]:
        raise EmbryoDBError(f"The {what}'s nuclei lie in one plane. Check that its z was imported.")
    if not resolution(cloud := given.transformed(given.normalisation)):
        raise EmbryoDBError(f"Most of the {what}'s nuclei are duplicates. Keep one row for each.")
    return cloud


@lru_cache(4)
def resolution(cloud: PointCloud) -> float:
    """The median distance to the nearest neighbour: the unit of these methods, and of trained networks."""
    sample = cloud.position[:: len(cloud) // SPACING_SAMPLE + 1]
    return float(np.median(cloud.tree.query(sample, [2])[0]))


def ransac(source: Floats, target: Floats, tolerance: float, rng: np.random.Generator) -> list[Transform]:
    """Similarities that many pairs agree with (Fischler and Bolles 1981), each from pairs not yet explained.

    Both sides are normalised, so true triangles have about the same size.
    """
    triples = rng.integers(len(source), size=(TRIALS, 3))
    ours, theirs = (
        np.linalg.norm(points[triples] - points[np.roll(triples, 1, axis=1)], axis=2)
        for points in (source, target)
    )
    unlike = ((np.abs(ours - theirs) + SIDE_SLACK) / (np.minimum(ours, theirs) + LEAST_SIDE)).max(axis=1)
    triples = triples[np.argsort(unlike)[:SCORED]]
    matrices = procrustes(pair_moments(source[triples], target[triples]))
    voters = rng.permutation(len(source))[:SCORED_PAIRS]
    source, target = source[voters], target[voters]
    error = matrices[:, :3, :3] @ source.T + matrices[:, :3, 3:] - target.T
    squared = np.einsum("tap,tap->tp", error, error) / tolerance**2
    agrees = squared < 1
    poses = []
    for _ in range(CONSENSUSES):
        best = agrees.sum(axis=1).argmax()
        inliers = agrees[best]
        if len(np.unique(target[inliers], axis=0)) < 3:
            break
        poses.append(fit_similarity(source[inliers], target[inliers]))
        agrees = agrees & (squared[best] > 4)
    return poses


def axis_poses(moving: PointCloud, fixed: PointCloud) -> list[Transform]:
    """The 24 rotations that lay principal axes on principal axes."""
    rotations = fixed.axes.T @ Rotation.create_group("O").as_matrix() @ moving.axes
    return [Transform(matrix) for matrix in affine(rotations, np.zeros(3))]


def fit_unmirrored(source: Floats, target: Floats, weights: Floats) -> Transform:
    fitted = fit_affine(source, target, weights)
    return fit_similarity(source, target, weights) if fitted.mirrored else fitted


def fit_free_form(source: Floats, target: Floats, weights: Floats) -> Transform:
    return fit_bspline(source, target, weights, affine=fit_unmirrored(source, target, weights))


FITS: dict[str, Fit] = {"similarity": fit_similarity, "affine": fit_unmirrored, "bspline": fit_free_form}


def icp(moving: PointCloud, fixed: PointCloud, pose: Transform, fit: Fit, rounds: int = 30) -> Transform:
    """Iterative closest point (Besl and McKay 1992). Pairs run both ways, or the cloud would shrink."""
    before = None
    for _ in range(rounds):
        moved = pose.apply(moving.position)
        (there, ahead), (back, behind) = fixed.tree.query(moved), KDTree(moved).query(fixed.position)
        ours, theirs = np.r_[np.arange(len(moving)), behind], np.r_[ahead, np.arange(len(fixed))]
        if before is not None and np.mean(ahead != before) < CONVERGED:
            break
        before = ahead
        pose = fit(moving.position[ours], fixed.position[theirs], cauchy_weights(np.r_[there, back], fixed))
    return pose


def cauchy_weights(distance: Floats, fixed: PointCloud) -> Floats:
    """Robust weights, under which pairs far beyond the usual distance count for little."""
    usual = np.clip(2 * np.median(distance), LEAST_SCALE * resolution(fixed), resolution(fixed))
    return 1 / (1 + (distance / usual) ** 2)


def assign(candidates: Ints, cost: Floats) -> Ints:
    """The one-to-one choice of least cost among each row's candidates. A row left out, as -1, costs 1."""
    row, column = np.indices(candidates.shape)[0].ravel(), candidates.ravel()
    kept, chosen = assigned(1 - cost.ravel(), row, column), np.full(len(candidates), -1)
    chosen[row[kept]] = column[kept]
    return chosen


def pair_up(moved: Floats, fixed: PointCloud) -> tuple[Ints, Floats]:
    """Each point's partner, or -1, by least total squared distance; and its distance from that partner."""
    distance, near = fixed.tree.query(moved, min(CANDIDATES, len(fixed)))
    target = assign(near, (distance / (REACH * resolution(fixed))) ** 2)
    return target, np.where(target < 0, np.inf, np.linalg.norm(moved - fixed.position[target], axis=1))


def rematch(moving: PointCloud, fixed: PointCloud, pose: Transform, fit: Fit, rounds: int = 8) -> Transform:
    """Alternate assignment and fitting."""
    before = None
    for _ in range(rounds):
        target, distance = pair_up(pose.apply(moving.position), fixed)
        if (target >= 0).sum() < 4 or (before is not None and np.mean(target != before) < CONVERGED):
            break
        before = target
        pose = fit(moving.position, fixed.position[target], cauchy_weights(distance, fixed))
    return pose


def misfit(distance: Floats, fixed: PointCloud) -> float:
    """From 0 to 1: the mean squared distance between partners, in resolutions, each at most 1."""
    return float(np.mean(np.minimum(distance / resolution(fixed), 1) ** 2))
