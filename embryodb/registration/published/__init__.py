"""Published methods that match two clouds of nuclei: propose poses, refine each, and match one to one.

Only the learned ones load torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from embryodb.core.arrays import Floats, Ints
from embryodb.core.errors import EmbryoDBError
from embryodb.core.geometry import moved
from embryodb.core.options import require_torch
from embryodb.core.point_cloud import PointCloud
from embryodb.registration.published.icp import (
    FITS,
    Fit,
    assign,
    axis_poses,
    icp,
    misfit,
    normalised,
    pair_up,
    ransac,
    rematch,
    resolution,
)
from embryodb.registration.published.shape_context import giants, likely_partners
from embryodb.registration.transforms import Spline, Transform, fit_similarity

METHODS = ("shape-context", "icp", "dgmc", "dgmc-ransac")
SEARCHED = 1200  # nuclei used to find the pose
POSES = 4  # the most that are reported
SAME_POSE = 0.3  # RMS distance between two placings of a cloud, or two landmarks, in radii
SAME_POSE_RESOLUTIONS = 1.5  # the same in resolutions, if less: a thin worm moves little when it rolls
HOPEFUL = 1.15  # times the best misfit, up to which a pose of a large cloud is finished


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
    ours, theirs = normalised(moving), normalised(fixed, "target")
    few, others = ours.thinned(SEARCHED, rng), theirs.thinned(SEARCHED, rng)
    if landmarks is not None and not len(landmarks[0]):
        landmarks = None
    originals = PointCloud.of(moving), PointCloud.of(fixed)
    marks = landmarks and (
        moved(originals[0].normalisation, landmarks[0]),
        moved(originals[1].normalisation, landmarks[1]),
    )

    if method == "icp":
        poses = axis_poses(ours, theirs)
    elif method == "shape-context":
        partners = likely_partners(few, others, _reference_points(ours, theirs, marks, volumes))
        poses = [
            p
            for partner in partners
            for p in ransac(few.position, others.position[partner], resolution(others), rng)
        ]
    else:
        if model is None:
            raise EmbryoDBError(f"The method {method} needs --model. Make one with `embryodb train match`.")
        require_torch("Learned matching")
        from embryodb.registration.published.dgmc import load_network

        candidates, probability = load_network(model).candidates(ours, theirs, contacts, seed)
        if method == "dgmc":
            return _in_own_units(_as_chosen(ours, theirs, candidates, probability, transform), *originals)
        poses = ransac(ours.position, theirs.position[candidates[:, 0]], resolution(others), rng)
    if marks and len(marks[0]) > 1:  # the centroids are one more pair
        poses.append(fit_similarity(*(np.vstack([points, np.zeros(3)]) for points in marks)))

    linear = FITS["similarity" if transform == "similarity" else "affine"]
    poses = _distinct(poses or axis_poses(ours, theirs), few)
    poses = [icp(few, others, icp(few, others, pose, fit_similarity, 10), linear) for pose in poses]
    if marks:
        astray = np.array([_rms(pose.apply(marks[0]) - marks[1]) for pose in poses])
        poses = [poses[index] for index in np.flatnonzero(astray <= astray.min() + SAME_POSE)]
    poses.sort(key=lambda pose: misfit(pair_up(pose.apply(few.position), others)[1], others))
    poses = _distinct(poses, few)[:POSES]
    if max(len(ours), len(theirs)) > SEARCHED:
        poses = _hopeful(ours, theirs, poses, linear)
    best, *rivals = sorted(
        (_in_own_units(_finish(ours, theirs, pose, transform), *originals) for pose in poses),
        key=attrgetter("misfit"),
    )
    return replace(best, rivals=rivals)


def stage_by_count(count: int, counts: ArrayLike) -> int:
    """The index of the frame whose number of nuclei is nearest to `count`; the middle one of several.

    Frames after the fullest are left out: there tracks were given up or cells died, and counts mislead.
    """
    counts = np.asarray(counts, float)
    gap = np.abs(counts[: len(counts) - counts[::-1].argmax()] - count)
    nearest = np.flatnonzero(gap == gap.min())
    return int(nearest[len(nearest) // 2])


def _reference_points(
    moving: PointCloud,
    fixed: PointCloud,
    marks: tuple[Floats, Floats] | None,
    volumes: tuple[Floats, Floats] | None,
) -> list[tuple[Floats, Floats]]:
    """Pairs of places at which to aim shape contexts. The largest nucleus may be any of the other's giants."""
    if marks:
        outermost = np.linalg.norm(marks[0], axis=1).argmax()
        return [(marks[0][outermost], marks[1][outermost])]
    if not volumes:
        return []
    return [
        (moving.position[a], fixed.position[b]) for a in giants(volumes[0])[:1] for b in giants(volumes[1])
    ]


def _distinct(poses: list[Transform], cloud: PointCloud) -> list[Transform]:
    kept: list[Transform] = []
    apart = min(SAME_POSE, SAME_POSE_RESOLUTIONS * resolution(cloud))
    for pose in poses:
        if all(_rms(pose.apply(cloud.position) - other.apply(cloud.position)) > apart for other in kept):
            kept.append(pose)
    return kept


def _hopeful(moving: PointCloud, fixed: PointCloud, poses: list[Transform], fit: Fit) -> list[Transform]:
    """The poses that fit the whole clouds nearly as well as the best. Assigning under the others is slow."""
    poses = [icp(moving, fixed, pose, fit, 10) for pose in poses]
    misfits = np.array([misfit(fixed.tree.query(pose.apply(moving.position))[0], fixed) for pose in poses])
    return [poses[index] for index in np.flatnonzero(misfits <= HOPEFUL * misfits.min())]


def _finish(moving: PointCloud, fixed: PointCloud, pose: Transform, transform: str) -> Matched:
    linear = FITS["similarity" if transform == "similarity" else "affine"]
    pose = rematch(moving, fixed, icp(moving, fixed, pose, linear), linear)
    target, distance = pair_up(pose.apply(moving.position), fixed)
    if transform == "bspline":
        pose = rematch(moving, fixed, pose, FITS[transform])
        target = pair_up(pose.apply(moving.position), fixed)[0]
    return Matched(target, pose, misfit(distance, fixed))


def _as_chosen(
    moving: PointCloud, fixed: PointCloud, candidates: Ints, probability: Floats, transform: str
) -> Matched:
    """The network's own matches, with the transform that they imply."""
    target = assign(candidates, 1 - probability)
    pairs = (
        moving.position,
        fixed.position[target],
        (probability * (candidates == target[:, None])).sum(axis=1),
    )
    pose = FITS[transform](*pairs)
    distance = np.linalg.norm(Transform(pose.matrix).apply(moving.position) - pairs[1], axis=1)
    distance[target < 0] = np.inf
    return Matched(target, pose, misfit(distance, fixed))


def _in_own_units(matched: Matched, moving: PointCloud, fixed: PointCloud) -> Matched:
    spline, unit = matched.transform.spline, fixed.radius
    if spline:
        spline = Spline(
            spline.origin * unit + fixed.centre, spline.spacing * unit, spline.coefficients * unit
        )
    matrix = np.linalg.inv(fixed.normalisation) @ matched.transform.matrix @ moving.normalisation
    return replace(matched, transform=Transform(matrix, spline))


def _rms(vectors: Floats) -> float:
    return float(np.sqrt(np.mean(np.sum(vectors**2, axis=1))))
