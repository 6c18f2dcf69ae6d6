"""Give unnamed clouds of one stage a common labelling, from which an average embryo can be made.

One cloud lends the first labels. Batches of clouds are then registered in turn onto the average of the
others, never onto one that holds their own earlier matches, so that a mistake cannot confirm itself.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from threadpoolctl import threadpool_limits

from embryodb.core.arrays import Floats, sums
from embryodb.core.geometry import moved
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Lineage
from embryodb.core.point_cloud import PointCloud, check_cloud
from embryodb.core.progress import progress
from embryodb.registration import parameters as tuned
from embryodb.registration.identification import Models, Registration, identify
from embryodb.registration.summary import Member, summarise
from embryodb.registration.template import Target


class Placed(NamedTuple):
    cloud: PointCloud  # labelled, and in the common space after the affine map
    bent: Floats  # its positions after the spline too


def common_labels(clouds: Sequence[Floats], *, seed: int = 0) -> list[PointCloud]:
    """Label the nuclei of (n, 3) clouds so that one label is one cell. A cloud unlike the others gets none."""
    count = len(clouds)
    for number, cloud in enumerate(clouds):
        check_cloud(cloud, f"Specimen {number + 1} of {count}")
    with threadpool_limits(1):
        placed, mean = _start(clouds, seed)
        if count > 2:
            turns = [turn % count for turn in range(min(tuned.PASSES * count, tuned.TURNS))]
            size = min(count // 4 or 1, tuned.LARGEST_BATCH)
            for first in progress(range(0, len(turns), size), "Finding common labels"):
                placed = _registered(clouds, turns[first : first + size], placed, mean, seed)
                placed, mean = _relabelled(placed, mean)
            for first in progress(range(min(count, tuned.FOLDS)), "Labelling"):
                placed = _registered(clouds, range(first, count, tuned.FOLDS), placed, mean, seed)
    return [
        replace(placed[number].cloud, position=cloud)
        if number in placed
        else PointCloud(cloud, np.full(len(cloud), -1), np.zeros(len(cloud)))
        for number, cloud in enumerate(clouds)
    ]


def _start(clouds: Sequence[Floats], seed: int) -> tuple[dict[int, Placed], Floats]:
    """A cloud of typical size that most of a few others fit, and those placed on it."""
    counts = np.array([len(cloud) for cloud in clouds])
    unusual = np.abs(counts - np.quantile(counts, tuned.TYPICAL_SIZE))
    few = np.argsort(unusual, kind="stable")[: tuned.FOLDS].tolist()
    trials = []
    for number in few:
        cloud = clouds[number]
        own = {number: Placed(PointCloud.of(cloud, np.arange(len(cloud))), cloud)}
        placed = _registered(clouds, [other for other in few if other != number], own, cloud, seed)
        trials.append((placed, cloud))
        if len(placed) > len(few) / 2:
            break
    return max(trials, key=lambda trial: len(trial[0]))


def _registered(
    clouds: Sequence[Floats], batch: Sequence[int], placed: dict[int, Placed], mean: Floats, seed: int
) -> dict[int, Placed]:
    """The placed clouds, after a batch has been registered anew onto the average of the others."""
    others, members = {number: one for number, one in placed.items() if number not in batch}, []
    if not others:
        return placed
    for cloud, _ in others.values():
        rows, cell = np.flatnonzero(cloud.probability >= tuned.SHAPING), np.full(len(mean), -1)
        cell[cloud.label[rows]] = rows
        members.append(Member(_one_frame(cloud.position), cell))
    models = Models(Target(average := _one_frame(mean), summarise(average, members)))
    for number in batch:
        found = identify(PointCloud.of(points := clouds[number]), models, seed=seed)
        if isinstance(found, Registration):
            cloud = PointCloud(moved(found.transform.matrix, points), found.cell, found.probability)
            others[number] = Placed(cloud, found.transform.apply(points))
    return others


def _one_frame(position: Floats) -> Lineage:
    return build_lineage(frame=np.zeros(len(position)), position=position)


def _relabelled(placed: dict[int, Placed], mean: Floats) -> tuple[dict[int, Placed], Floats]:
    """Drop the labels that few clouds have, and make new ones where many have a nucleus left over."""
    ends = np.cumsum([len(one.cloud) for one in placed.values()])
    label, probability, position = (
        np.concatenate([getattr(one.cloud, field) for one in placed.values()])
        for field in ("label", "probability", "position")
    )
    bent = np.concatenate([one.bent for one in placed.values()])
    owner = np.searchsorted(ends, np.arange(len(label)), side="right")
    label[probability < tuned.SHAPING] = -1
    common = np.bincount(label + 1, minlength=len(mean) + 1) >= tuned.COMMON * len(placed)
    label[~common[label + 1]] = -1

    spare, count = np.flatnonzero(label < 0), len(mean)
    reach = KDTree(mean).query(bent[spare], [2, 3])[0].mean(axis=1)
    groups = KDTree(bent[spare]).query_ball_point(bent[spare], reach)
    for centre in sorted(range(len(spare)), key=lambda centre: -len(groups[centre])):
        rows = spare[groups[centre]]
        rows = rows[label[rows] < 0]
        rows = rows[np.argsort(np.linalg.norm(bent[rows] - bent[spare[centre]], axis=1), kind="stable")]
        rows = rows[np.unique(owner[rows], return_index=True)[1]]
        if len(rows) >= max(2, tuned.COMMON * len(placed)):
            label[rows], probability[rows], count = count, 0.5, count + 1

    known = label >= 0
    kept, label[known] = np.unique(label[known], return_inverse=True)
    weight = probability * known
    total = sums(label[known], (weight[:, None] * position)[known], len(kept))
    parts = zip(placed.items(), np.split(label, ends[:-1]), np.split(weight, ends[:-1]), strict=True)
    relabelled = {
        number: Placed(replace(one.cloud, label=own, probability=sure), one.bent)
        for (number, one), own, sure in parts
    }
    return relabelled, total / np.bincount(label[known], weight[known])[:, None]
