"""The methods, put together from their parts: guess poses, tighten each, and match one to one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

import numpy as np

from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Floats, Ints
from embryodb.core.options import require_torch
from embryodb.registration.published.clouds import Cloud, giants
from embryodb.registration.published.poses import axis_poses, ransac
from embryodb.registration.published.refinement import FITS, Fit, assign, icp, misfit, pair_up, rematch
from embryodb.registration.published.shape_context import likely_partners
from embryodb.registration.transforms import Spline, Transform, fit_similarity

METHODS = ("shape-context", "icp", "dgmc", "dgmc-ransac")
SEARCHED = 1200  # nuclei used to find the pose
POSES = 4  # the most that are reported
SAME_POSE = 0.3  # RMS distance between two placings of a cloud, or two landmarks, in radii


@dataclass(frozen=True)
class Matched:
    target: Ints  # for each moving point a fixed one, never the same twice, or -1
    transform: Transform  # never mirrored
    misfit: float  # from 0 to 1, before any B-spline; compares poses of the same two clouds
    rivals: Sequence["Matched"] = ()  # other poses, best first


def match_clouds(
    moving: Floats,
    fixed: Floats,
    *,
    method: str = "shape-context",
    transform: str = "bspline",
    landmarks: tuple[Floats, Floats] | None = None,
    volumes: tuple[Floats, Floats] | None = None,
    contacts: tuple[Ints, Ints] | None = None,
    model: Path | None = None,
    seed: int = 0,
) -> Matched:
    """Match two clouds of nuclei in any pose and scale. Each pair of arguments is (moving, fixed).

    Args:
        moving: (n, 3) positions.
        fixed: (m, 3) positions.
        method: One of `METHODS`.
        transform: `similarity`, `affine` or `bspline`.
        landmarks: Positions known to correspond, (k, 3) each. Poses that contradict them are dropped.
        volumes: Of the nuclei. Without landmarks, far the largest are tried as landmarks.
        contacts: Pairs of touching cells, as the graphs of the learned methods.
        model: The weights of the learned methods.
        seed: Of the random trials.
    """
    for given, known, what in ((method, METHODS, "method"), (transform, FITS, "transform")):
        if given not in known:
            raise EmbryoDBError(f"There is no {what} {given!r}. Choose from {', '.join(known)}.")
    rng = np.random.default_rng(seed)
    ours, theirs = Cloud.of(moving), Cloud.of(fixed, "target")
    few, others = ours.thinned(SEARCHED, rng), theirs.thinned(SEARCHED, rng)
    if landmarks is not None and not len(landmarks[0]):
        landmarks = None
    marks = landmarks and (ours.scaled(landmarks[0]), theirs.scaled(landmarks[1]))

    if method == "icp":
        poses = axis_poses(ours, theirs)
    elif method == "shape-context":
        guesses = likely_partners(few, others, _beacons(ours, theirs, marks, volumes))
        poses = [
            p for guess in guesses for p in ransac(few.points, others.points[guess], others.spacing, rng)
        ]
    else:
        if model is None:
            raise EmbryoDBError(f"The method {method} needs --model. Make one with `embryodb train match`.")
        require_torch("Learned matching")
        from embryodb.registration.published.dgmc import load_network

        candidates, probability = load_network(model).candidates(ours, theirs, contacts, seed)
        if method == "dgmc":
            return _as_chosen(ours, theirs, candidates, probability, transform)
        poses = ransac(ours.points, theirs.points[candidates[:, 0]], others.spacing, rng)
    if marks and len(marks[0]) > 1:  # the centroids are one more pair
        poses.append(fit_similarity(*(np.vstack([points, np.zeros(3)]) for points in marks)))

    linear = FITS["similarity" if transform == "similarity" else "affine"]
    poses = _distinct(poses or axis_poses(ours, theirs), few)
    poses = [icp(few, others, icp(few, others, pose, fit_similarity, 10), linear) for pose in poses]
    if marks:
        astray = np.array([_rms(pose.apply(marks[0]) - marks[1]) for pose in poses])
        poses = [poses[index] for index in np.flatnonzero(astray <= astray.min() + SAME_POSE)]
    poses.sort(key=lambda pose: misfit(pair_up(pose.apply(few.points), others)[1], others))
    poses = _distinct(poses, few)[:POSES]
    if max(len(ours), len(theirs)) > SEARCHED:
        poses = _hopeful(ours, theirs, poses, linear)
    best, *rivals = sorted(
        (_finish(ours, theirs, pose, transform) for pose in poses), key=attrgetter("misfit")
    )
    return replace(best, rivals=rivals)


def _beacons(
    moving: Cloud, fixed: Cloud, marks: tuple[Floats, Floats] | None, volumes: tuple[Floats, Floats] | None
) -> list[tuple[Floats, Floats]]:
    """Pairs of places at which to aim shape contexts. The largest nucleus may be any of the other's giants."""
    if marks:
        outermost = np.linalg.norm(marks[0], axis=1).argmax()
        return [(marks[0][outermost], marks[1][outermost])]
    if not volumes:
        return []
    return [(moving.points[a], fixed.points[b]) for a in giants(volumes[0])[:1] for b in giants(volumes[1])]


def _distinct(poses: list[Transform], cloud: Cloud) -> list[Transform]:
    kept: list[Transform] = []
    apart = min(SAME_POSE, 1.5 * cloud.spacing)  # a thin worm moves little when it rolls over
    for pose in poses:
        if all(_rms(pose.apply(cloud.points) - other.apply(cloud.points)) > apart for other in kept):
            kept.append(pose)
    return kept


def _hopeful(moving: Cloud, fixed: Cloud, poses: list[Transform], fit: Fit) -> list[Transform]:
    """The poses that fit the whole clouds nearly as well as the best. Assigning under the others is slow."""
    poses = [icp(moving, fixed, pose, fit, 10) for pose in poses]
    misfits = np.array([misfit(fixed.tree.query(pose.apply(moving.points))[0], fixed) for pose in poses])
    return [poses[index] for index in np.flatnonzero(misfits <= 1.15 * misfits.min())]


def _finish(moving: Cloud, fixed: Cloud, pose: Transform, transform: str) -> Matched:
    linear = FITS["similarity" if transform == "similarity" else "affine"]
    pose = rematch(moving, fixed, icp(moving, fixed, pose, linear), linear)
    target, distance = pair_up(pose.apply(moving.points), fixed)
    if transform == "bspline":
        pose = rematch(moving, fixed, pose, FITS[transform])
        target = pair_up(pose.apply(moving.points), fixed)[0]
    return Matched(target, _in_own_units(pose, moving, fixed), misfit(distance, fixed))


def _as_chosen(moving: Cloud, fixed: Cloud, candidates: Ints, probability: Floats, transform: str) -> Matched:
    """The network's own matches, with the transform that they imply."""
    target = assign(candidates, 1 - probability)
    pairs = moving.points, fixed.points[target], (probability * (candidates == target[:, None])).sum(axis=1)
    pose = FITS[transform](*pairs)
    distance = np.linalg.norm(Transform(pose.matrix).apply(moving.points) - pairs[1], axis=1)
    distance[target < 0] = np.inf
    return Matched(target, _in_own_units(pose, moving, fixed), misfit(distance, fixed))


def _in_own_units(pose: Transform, moving: Cloud, fixed: Cloud) -> Transform:
    spline, unit = pose.spline, fixed.radius
    return Transform(
        np.linalg.inv(fixed.matrix) @ pose.matrix @ moving.matrix,
        spline
        and Spline(spline.origin * unit + fixed.centre, spline.spacing * unit, spline.coefficients * unit),
    )


def _rms(vectors: Floats) -> float:
    return float(np.sqrt(np.mean(np.sum(vectors**2, axis=1))))
