"""Give unnamed clouds of one stage a common labelling, from which an average embryo can be made.

One cloud lends the first labels. Batches of clouds are then registered in turn onto the average of the
others, never onto one that holds their own earlier matches, so that a mistake cannot confirm itself.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree
from threadpoolctl import threadpool_limits

from embryodb.lineage import build_lineage
from embryodb.lineage.model import Floats, Ints
from embryodb.registration.nuclei import Nuclei
from embryodb.registration.identify import Failure, Registration, identify
from embryodb.registration.search import Models
from embryodb.registration.target import Member, Target

L = dict(turns=60, batch=8, sure=0.3, rare=0.4, new=0.3, reach=1.0)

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
    with threadpool_limits(1):
        placed, mean = _start(clouds, seed)
        size = int(np.clip(len(clouds) // 4, 1, L["batch"]))
        turns = np.arange(min(5 * len(clouds), L["turns"])) % len(clouds) if len(clouds) > 2 else []
        for first in range(0, len(turns), size):
            log.info("Finding common labels (%d of %d)", first, len(turns) + len(clouds))
            placed |= _registered(clouds, turns[first : first + size], placed, mean, seed)
            placed, mean = _relabelled({number: one for number, one in placed.items() if one}, mean)
        if len(clouds) > 2:
            last = np.arange(len(clouds))
            for batch in np.array_split(last, min(len(clouds), 5)):
                placed |= _registered(clouds, batch, {n: one for n, one in placed.items() if one}, mean, seed)
    return [
        placed.get(number) or Labelled(np.full(len(cloud), -1), np.zeros(len(cloud)))
        for number, cloud in enumerate(clouds)
    ]


def _start(clouds: Sequence[Floats], seed: int) -> tuple[dict[int, _Placed], Floats]:
    """Of a few clouds of typical size, the one that the others of them fit best, with those placed on it."""
    counts = np.array([len(cloud) for cloud in clouds])
    few = np.argsort(np.abs(counts - np.quantile(counts, 0.6)), kind="stable")[:5].tolist()
    trials = []
    for number in few[: 3 if len(few) > 2 else 1]:
        cloud = clouds[number]
        found = _registered(clouds, [other for other in few if other != number], {}, cloud, seed)
        placed = {other: one for other, one in found.items() if one}
        own = _Placed(np.arange(len(cloud)), np.ones(len(cloud)), cloud, cloud)
        trials.append((sum(one.probability.sum() for one in placed.values()), placed | {number: own}, cloud))
    return max(trials, key=lambda trial: trial[0])[1:]


def _registered(
    clouds: Sequence[Floats], batch: Sequence[int], placed: dict[int, _Placed], mean: Floats, seed: int
) -> dict[int, _Placed | None]:
    members = []
    for number, one in placed.items():
        if number not in batch:
            rows, cell = np.flatnonzero(one.probability >= L["sure"]), np.full(len(mean), -1)
            cell[one.label[rows]] = rows
            members.append(Member(build_lineage(frame=np.zeros(len(one.label)), position=one.position), cell))
    models = Models(Target(build_lineage(frame=np.zeros(len(mean)), position=mean), members))
    return {
        int(number): _place(clouds[number], identify(Nuclei(clouds[number]), models, seed=seed))
        for number in batch
    }


def _place(cloud: Floats, found: Registration | Failure) -> _Placed | None:
    if isinstance(found, Failure):
        return None
    affine = replace(found.transform, spline=None)
    return _Placed(found.cell, found.probability, affine.apply(cloud), found.transform.apply(cloud))


def _relabelled(placed: dict[int, _Placed], mean: Floats) -> tuple[dict[int, _Placed], Floats]:
    """Drop the labels that few clouds have, and make new ones where many have a nucleus left over."""
    ends = np.cumsum([len(one.label) for one in placed.values()])
    label, probability, position, bent = (
        np.concatenate([getattr(one, field) for one in placed.values()])
        for field in ("label", "probability", "position", "bent")
    )
    owner = np.searchsorted(ends, np.arange(len(label)), side="right")
    label[probability < L["sure"]] = -1
    common = np.bincount(label + 1, minlength=len(mean) + 1) >= L["rare"] * len(placed)
    label[~common[label + 1]] = -1

    spare, count = np.flatnonzero(label < 0), len(mean)
    reach = L["reach"] * KDTree(mean).query(bent[spare], [2, 3])[0].mean(axis=1)
    groups = KDTree(bent[spare]).query_ball_point(bent[spare], reach)
    for centre in sorted(range(len(spare)), key=lambda centre: -len(groups[centre])):
        rows = spare[groups[centre]]
        rows = rows[label[rows] < 0]
        rows = rows[np.argsort(np.linalg.norm(bent[rows] - bent[spare[centre]], axis=1), kind="stable")]
        rows = rows[np.unique(owner[rows], return_index=True)[1]]
        if len(rows) >= max(2, L["rare"] * len(placed)):
            label[rows], probability[rows], count = count, 0.5, count + 1

    known = label >= 0
    label[known] = np.unique(label[known], return_inverse=True)[1]
    weight = probability * known
    total = np.stack([np.bincount(label[known], (weight * axis)[known]) for axis in position.T], axis=1)
    parts = zip(placed.items(), np.split(label, ends[:-1]), np.split(weight, ends[:-1]), strict=True)
    relabelled = {number: replace(one, label=own, probability=sure) for (number, one), own, sure in parts}
    return relabelled, total / np.bincount(label[known], weight[known])[:, None]
