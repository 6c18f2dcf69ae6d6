"""Labelled clouds of nuclei: their common pose, and labels that the others contradict."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
from scipy.spatial import KDTree

from embryodb.core import transforms
from embryodb.core.arrays import means, sums
from embryodb.core.geometry import affine, moved, squares
from embryodb.core.graphs import assigned
from embryodb.core.lineage import Floats, Ints, Lineage
from embryodb.registration.transforms import fit_bspline

FEWEST = 4  # nuclei in common that fix a pose
WORST_FIT = 0.4  # the share of a specimen's variance that its pose may leave unexplained
NAME_WEIGHT = 6.0  # in nats: how much better another cell must fit for a name to be doubted


@dataclass
class Cloud:
    lineage: Lineage
    label: Ints  # by row; -1 for none
    probability: Floats
    complete: bool = True  # whether a label that it lacks is a cell that it lacks
    matrix: Floats = field(default_factory=lambda: np.eye(4))

    @property
    def rows(self) -> Ints:
        return np.flatnonzero(self.label >= 0)

    @property
    def position(self) -> Floats:
        return moved(self.matrix, self.lineage.position)

    def fit(self, mean: Floats, mirror: bool) -> bool:
        """Take the pose nearest the mean, and say whether it fits."""
        rows = self.rows[np.isfinite(mean[self.label[self.rows], 0])]
        source, target = self.lineage.position[rows], mean[self.label[rows]]
        if len(rows) < FEWEST or not (np.ptp(source, axis=0).any() and np.ptp(target, axis=0).any()):
            return False
        centre, spread = target.mean(axis=0), target.var(axis=0).sum()
        poses = [
            transforms.procrustes(transforms.pair_moments(source, target), mirror=hand)
            for hand in (False, True)
        ]
        errors = [np.cov(moved(pose, source) - target, rowvar=False, bias=True) for pose in poses]
        # The volume of the errors shows the hand of a long, thin animal too, where their sum would not.
        proper, mirrored = (np.linalg.det(error / spread + 1e-5 * np.eye(3)) for error in errors)
        hand = int(mirror and mirrored < 0.4 * proper and len(rows) >= 2 * FEWEST)
        # Least squares would shrink a specimen that fits badly, and so the mean, round after round.
        growth = np.sqrt(spread / (moved(poses[hand], source).var(axis=0).sum() + 1e-300))
        self.matrix = affine(growth * np.eye(3), centre * (1 - growth)) @ poses[hand]
        return bool(np.trace(errors[hand]) <= WORST_FIT * spread)


def mean_of(clouds: Collection[Cloud], count: int) -> Floats:
    """The mean position of each label; NaN for one that no cloud has."""
    label = np.concatenate([cloud.label[cloud.rows] for cloud in clouds])
    return means(label, np.concatenate([cloud.position[cloud.rows] for cloud in clouds]), count)


def procrustes(clouds: Mapping[str, Cloud], count: int, mirror: bool) -> dict[str, Cloud]:
    """The largest group of clouds that agree, each posed on their mean."""

    def merit(name: str) -> tuple[int, float]:
        return len(clouds[name].rows), float(clouds[name].lineage.position.var(axis=0).sum())

    waiting, best = sorted(clouds, key=merit, reverse=True), list[str]()
    while len(best) < len(waiting):
        mean = mean_of([clouds[waiting[0]]], count)
        group = [name for name in waiting if clouds[name].fit(mean, mirror)] or waiting[:1]
        waiting, best = [name for name in waiting if name not in group], max(best, group, key=len)
    members = {best[0]: clouds[best[0]]}
    for _ in range(4):
        if members:
            mean = mean_of(members.values(), count)
            members = {name: cloud for name, cloud in clouds.items() if cloud.fit(mean, mirror)}
    return members


def doubt_names(clouds: Mapping[str, Cloud], members: Collection[str], mean: Floats) -> None:
    """Exchange the labels of nuclei that fit each other's cells much better than their own."""
    usable = np.flatnonzero(np.isfinite(mean[:, 0]))
    deformed = {}
    for name, cloud in clouds.items():
        cloud.label = np.where(np.isin(cloud.label, usable), cloud.label, -1)
        position = cloud.position[cloud.rows]
        deformed[name] = fit_bspline(position, mean[cloud.label[cloud.rows]], stiffness=1).apply(position)
    label = np.concatenate([clouds[name].label[clouds[name].rows] for name in members])
    precision = _precisions(label, np.concatenate([deformed[name] for name in members]) - mean[label], mean)
    for name, cloud in clouds.items():
        rows, own = cloud.rows, cloud.label[cloud.rows]
        near = KDTree(mean[own]).query(deformed[name], min(8, len(own)))[1]
        each = np.arange(len(own))[:, None]
        one, other = np.divmod(np.unique(each * len(own) + np.hstack([near, each])), len(own))
        apart = deformed[name][one] - mean[own[other]]
        cost = 6 * np.log1p(np.einsum("ni,nij,nj->n", apart, precision[own[other]], apart) / 9)
        gain = NAME_WEIGHT * (one == other) - cost
        chosen = assigned(gain, one, other, everyone=True)
        odds = np.bincount(one, np.exp(gain - gain[chosen][one]))
        cloud.probability[rows] *= np.where(other[chosen] == one[chosen], 1, 1 / odds)
        cloud.label[rows] = own[other[chosen]]


def _precisions(label: Ints, offset: Floats, mean: Floats) -> Floats:
    """Each label's inverse covariance. Strays are capped, and it is drawn towards the usual one."""
    typical = np.median(squares(offset)) + 1e-6 * np.nanvar(mean, axis=0).sum()
    offset = offset * np.minimum(1, 3 * np.sqrt(typical / (squares(offset) + 1e-30)))[:, None]
    scatter = sums(label, offset[:, :, None] * offset[:, None], len(mean))
    usual = scatter.sum(axis=0) / len(label) + 0.1 * typical * np.eye(3)
    return np.linalg.inv((scatter + 8 * usual) / (np.bincount(label, minlength=len(mean)) + 7)[:, None, None])
