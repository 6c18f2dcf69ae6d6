"""Give unnamed clouds of one stage a common labelling, from which an average embryo can be made.

One cloud lends the first labels. Batches of clouds are then registered in turn onto the average of the
others, never onto one that holds their own earlier matches, so that a mistake cannot confirm itself.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from scipy.spatial import KDTree
from threadpoolctl import threadpool_limits

from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Floats, Ints
from embryodb.registration.identify import Registration, identify
from embryodb.registration.nuclei import Nuclei, check_cloud
from embryodb.registration.search import Models
from embryodb.registration.target import Member, Target

PASSES, TURNS = 3, 36  # the labels are improved by so many passes over the clouds, or so many registrations
SURE = 0.3  # the least probability of a match that shapes the average
COMMON = 0.4  # the share of clouds that a label needs

log = logging.getLogger("embryodb")


@dataclass(frozen=True)
class Labelled:
    """One cloud's nuclei. A cloud that is unlike the others has no labels."""

    label: Ints  # shared by all clouds and unique in each, or -1
    probability: Floats


@dataclass(frozen=True)
class _Placed(Labelled):
    position: Floats  # in the common space, after the affine map
    bent: Floats  # and after the spline


def common_labels(clouds: Sequence[Floats], *, seed: int = 0) -> list[Labelled]:
    """Label the nuclei of (n, 3) clouds so that one label is one cell."""
    count = len(clouds)
    for number, cloud in enumerate(clouds):
        check_cloud(cloud, f"Specimen {number + 1} of {count}", pa.array(range(1, len(cloud) + 1)))
    with threadpool_limits(1):
        placed, mean = _start(clouds, seed)
        if count > 2:
            turns, size = (
                [turn % count for turn in range(min(PASSES * count, TURNS))],
                min(count // 4 or 1, 8),
            )
            for first in range(0, len(turns), size):
                log.info("Finding common labels (%d of %d)", first, len(turns) + count)
                placed = _registered(clouds, turns[first : first + size], placed, mean, seed)
                placed, mean = _relabelled(placed, mean)
            for first in range(min(count, 5)):
                placed = _registered(clouds, range(first, count, 5), placed, mean, seed)
    return [
        placed.get(number) or Labelled(np.full(len(cloud), -1), np.zeros(len(cloud)))
        for number, cloud in enumerate(clouds)
    ]


def _start(clouds: Sequence[Floats], seed: int) -> tuple[dict[int, _Placed], Floats]:
    """A cloud of typical size that most of a few others fit, and those placed on it."""
    counts = np.array([len(cloud) for cloud in clouds])
    few = np.argsort(np.abs(counts - np.quantile(counts, 0.6)), kind="stable")[:5].tolist()
    trials = []
    for number in few:
        cloud = clouds[number]
        own = {number: _Placed(np.arange(len(cloud)), np.ones(len(cloud)), cloud, cloud)}
        placed = _registered(clouds, [other for other in few if other != number], own, cloud, seed)
        trials.append((placed, cloud))
        if len(placed) > len(few) / 2:
            break
    return max(trials, key=lambda trial: len(trial[0]))


def _registered(
    clouds: Sequence[Floats], batch: Sequence[int], placed: dict[int, _Placed], mean: Floats, seed: int
) -> dict[int, _Placed]:
    """The placed clouds, after a batch has been registered anew onto the average of the others."""
    others, members = {number: one for number, one in placed.items() if number not in batch}, []
    if not others:
        return placed
    for one in others.values():
        rows, cell = np.flatnonzero(one.probability >= SURE), np.full(len(mean), -1)
        cell[one.label[rows]] = rows
        members.append(Member(build_lineage(frame=np.zeros(len(one.label)), position=one.position), cell))
    models = Models(Target(build_lineage(frame=np.zeros(len(mean)), position=mean), members))
    for number in batch:
        found = identify(Nuclei(clouds[number]), models, seed=seed)
        if isinstance(found, Registration):
            moved = (replace(found.transform, spline=None), found.transform)
            others[number] = _Placed(
                found.cell, found.probability, *(each.apply(clouds[number]) for each in moved)
            )
    return others


def _relabelled(placed: dict[int, _Placed], mean: Floats) -> tuple[dict[int, _Placed], Floats]:
    """Drop the labels that few clouds have, and make new ones where many have a nucleus left over."""
    ends = np.cumsum([len(one.label) for one in placed.values()])
    label, probability, position, bent = (
        np.concatenate([getattr(one, field) for one in placed.values()])
        for field in ("label", "probability", "position", "bent")
    )
    owner = np.searchsorted(ends, np.arange(len(label)), side="right")
    label[probability < SURE] = -1
    common = np.bincount(label + 1, minlength=len(mean) + 1) >= COMMON * len(placed)
    label[~common[label + 1]] = -1

    spare, count = np.flatnonzero(label < 0), len(mean)
    reach = KDTree(mean).query(bent[spare], [2, 3])[0].mean(axis=1)
    groups = KDTree(bent[spare]).query_ball_point(bent[spare], reach)
    for centre in sorted(range(len(spare)), key=lambda centre: -len(groups[centre])):
        rows = spare[groups[centre]]
        rows = rows[label[rows] < 0]
        rows = rows[np.argsort(np.linalg.norm(bent[rows] - bent[spare[centre]], axis=1), kind="stable")]
        rows = rows[np.unique(owner[rows], return_index=True)[1]]
        if len(rows) >= max(2, COMMON * len(placed)):
            label[rows], probability[rows], count = count, 0.5, count + 1

    known = label >= 0
    label[known] = np.unique(label[known], return_inverse=True)[1]
    weight = probability * known
    total = np.stack([np.bincount(label[known], (weight * axis)[known]) for axis in position.T], axis=1)
    parts = zip(placed.items(), np.split(label, ends[:-1]), np.split(weight, ends[:-1]), strict=True)
    relabelled = {number: replace(one, label=own, probability=sure) for (number, one), own, sure in parts}
    return relabelled, total / np.bincount(label[known], weight[known])[:, None]
