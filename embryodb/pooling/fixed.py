"""Pool fixed specimens of one stage by generalised Procrustes analysis, on their names or else their shapes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.spatial import KDTree

from embryodb.core.arrays import Floats, Ints, means, sums
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.geometry import affine, is_mirror, moved, principal_pose, scale_of, squares
from embryodb.core.graphs import assigned
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Contacts, Lineage
from embryodb.core.point_cloud import PointCloud, check_cloud
from embryodb.core.transforms import pair_moments, procrustes
from embryodb.pooling import parameters as p
from embryodb.pooling.canonical import Member, Pooled, averaged, observation_of, tally
from embryodb.pooling.consensus import credible, mean_size
from embryodb.pooling.names import completed, elect, numbered
from embryodb.registration.transforms import fit_bspline


@dataclass
class _Posed:
    """A labelled cloud, and its pose on the mean."""

    cloud: PointCloud
    complete: bool = True  # whether a label that it lacks is a cell that it lacks
    matrix: Floats = field(default_factory=lambda: np.eye(4))

    @property
    def label(self) -> Ints:
        """Of the labelled nuclei."""
        return self.cloud.label[self.cloud.labelled]

    @property
    def position(self) -> Floats:
        """Of the labelled nuclei, in the mean's space."""
        return moved(self.matrix, self.cloud.position[self.cloud.labelled])

    def fit(self, mean: Floats, mirror: bool) -> bool:
        """Take the pose nearest the mean, and say whether it fits."""
        rows = self.cloud.labelled[np.isfinite(mean[self.label, 0])]
        source, target = self.cloud.position[rows], mean[self.cloud.label[rows]]
        if len(rows) < p.FEWEST_SHARED or not (np.ptp(source, axis=0).any() and np.ptp(target, axis=0).any()):
            return False
        centre, spread = target.mean(axis=0), target.var(axis=0).sum()
        poses = [procrustes(pair_moments(source, target), mirror=flip) for flip in (False, True)]
        errors = [np.cov(moved(pose, source) - target, rowvar=False, bias=True) for pose in poses]
        # The volume of the errors shows the chirality of a long, thin animal too, where their sum would not.
        proper, mirrored = (np.linalg.det(error / spread + p.LEAST_VARIANCE * np.eye(3)) for error in errors)
        best = int(mirror and mirrored < p.MIRROR_VOLUME * proper and len(rows) >= 2 * p.FEWEST_SHARED)
        # Least squares would shrink a specimen that fits badly, and so the mean, round after round.
        growth = np.sqrt(spread / (moved(poses[best], source).var(axis=0).sum() or spread))
        self.matrix = affine(growth * np.eye(3), centre * (1 - growth)) @ poses[best]
        return bool(np.trace(errors[best]) <= p.WORST_FIT * spread)


def pool_fixed(lineages: Mapping[str, Lineage], mirror: bool = True, compare: Collection[str] = ()) -> Pooled:
    """The canonical specimen of those `lineages` that are not in `compare`, and every one's map onto it."""
    numbers, words = numbered([lineage.cells.given_name for lineage in lineages.values()])
    names = dict(zip(lineages, numbers, strict=True))
    own = [name for name in lineages if name not in compare]
    fitting, mean = _superimposed(lineages, names, own, mirror)
    members = {name: fitting[name] for name in own if name in fitting}

    stated = [name for name in members if lineages[name].space == "stated"]
    sizes = {name: 1 / scale_of(members[name].matrix) for name in stated or members}
    size, notes = mean_size(sizes, np.sqrt(np.nanvar(mean, axis=0).sum()))
    position = _settle(fitting.values(), members.values(), mean, size)
    votes = [(one.cloud.label, names[name], one.cloud.probability) for name, one in members.items()]
    given = words[elect(len(position), *map(np.concatenate, zip(*votes, strict=True)))]
    skeleton = build_lineage(
        frame=np.zeros(len(position)), position=position, names=given, space="stated" if stated else "unknown"
    )
    made = completed(skeleton.cells.parent, given, reserved=words)
    skeleton = replace(skeleton, cells=replace(skeleton.cells, name=made))
    fitted = {name: _member(lineages[name], one, len(given)) for name, one in fitting.items()}
    reason = "Its nuclei do not lie like the others'. Is it another species or stage, or are its names wrong?"
    return Pooled(
        *averaged(skeleton, [fitted[name].observation for name in members]),
        members={name: fitted[name] for name in members},
        compared={name: member for name, member in fitted.items() if name not in members},
        refused={name: reason for name in lineages if name not in fitted},
        notes={name: [note] for name, note in notes.items()},
    )


def _superimposed(
    lineages: Mapping[str, Lineage], names: Mapping[str, Ints], own: list[str], mirror: bool
) -> tuple[dict[str, _Posed], Floats]:
    """The specimens that fit, labelled and posed alike, and the mean position of each label in those `own`."""
    clouds = {
        name: _named(lineages[name], label)
        for name, label in names.items()
        if np.mean(label >= 0) >= p.NAMED_SHARE
    }
    if not (by_name := len(clouds.keys() & own) >= min(2, len(own))):
        ranked = sorted(own, key=lambda name: _merit(PointCloud.of(lineages[name])), reverse=True)
        labelled = _labelled({name: lineages[name] for name in ranked})
        clouds = {name: _Posed(cloud) for name, cloud in zip(ranked, labelled, strict=True)}
    count = max(one.cloud.label.max() for one in clouds.values()) + 1
    members = _generalised_procrustes({name: clouds[name] for name in own if name in clouds}, count, mirror)
    if len(members) < min(2, len(own)):
        raise EmbryoDBError(
            f"No two of {listing(own)} are alike. Pool specimens of one species and stage, and check their "
            "names and voxel sizes."
        )
    mean = _mean(members.values(), count)
    fitting = {name: one for name, one in clouds.items() if one.fit(mean, mirror)}
    if by_name and len(members) > 2:
        _correct_labels(fitting, [name for name in members if name in fitting], mean)
        mean = _mean(members.values(), count)
    for name in lineages.keys() - clouds:
        fitting[name] = _labelled_like(name, lineages[name], mean)
    fits = [name for name in lineages if name in fitting and fitting[name].fit(mean, mirror)]
    return {name: fitting[name] for name in fits}, mean


def _merit(cloud: PointCloud) -> tuple[int, int, float]:
    """Orders specimens by what they hold, not by what they are called."""
    return len(cloud.labelled), len(cloud), cloud.radius


def _mean(clouds: Collection[_Posed], count: int) -> Floats:
    """The mean position of each label; NaN for one that no cloud has."""
    label, position = map(np.concatenate, zip(*((one.label, one.position) for one in clouds), strict=True))
    return means(label, position, count)


def _generalised_procrustes(clouds: Mapping[str, _Posed], count: int, mirror: bool) -> dict[str, _Posed]:
    """The largest group of clouds that agree, each posed on their mean."""
    waiting, best = sorted(clouds, key=lambda name: _merit(clouds[name].cloud), reverse=True), list[str]()
    while len(best) < len(waiting):
        mean = _mean([clouds[waiting[0]]], count)
        group = [name for name in waiting if clouds[name].fit(mean, mirror)] or waiting[:1]
        waiting, best = [name for name in waiting if name not in group], max(best, group, key=len)
    members = {best[0]: clouds[best[0]]}
    for _ in range(p.MOST_ROUNDS - 1):
        if members:
            mean = _mean(members.values(), count)
            members = {name: one for name, one in clouds.items() if one.fit(mean, mirror)}
    return members


def _correct_labels(clouds: Mapping[str, _Posed], members: Collection[str], mean: Floats) -> None:
    """Exchange the labels of nuclei that fit each other's cells much better than their own.

    gain = name weight [the label is kept] - (freedom + 3) / 2 log(1 + Mahalanobis² / freedom)
    """
    usable = np.flatnonzero(np.isfinite(mean[:, 0]))
    deformed = {}
    for name, one in clouds.items():
        one.cloud = replace(one.cloud, label=np.where(np.isin(one.cloud.label, usable), one.cloud.label, -1))
        deformed[name] = fit_bspline(one.position, mean[one.label], stiffness=1).apply(one.position)
    label = np.concatenate([clouds[name].label for name in members])
    precision = _precisions(label, np.concatenate([deformed[name] for name in members]) - mean[label], mean)
    for name, one in clouds.items():
        own, rows = one.label, one.cloud.labelled
        near = KDTree(mean[own]).query(deformed[name], min(p.FIXED_CANDIDATES, len(own)))[1]
        each = np.arange(len(own))[:, None]
        row, other = np.divmod(np.unique(each * len(own) + np.hstack([near, each])), len(own))
        apart = deformed[name][row] - mean[own[other]]
        mahalanobis = np.einsum("ni,nij,nj->n", apart, precision[own[other]], apart)
        cost = (p.RESIDUAL_FREEDOM + 3) / 2 * np.log1p(mahalanobis / p.RESIDUAL_FREEDOM)
        gain = p.FIXED_NAME_WEIGHT * (row == other) - cost
        chosen = assigned(gain, row, other, everyone=True)
        odds = np.bincount(row, np.exp(gain - gain[chosen][row]))
        label, probability = one.cloud.label.copy(), one.cloud.probability.copy()
        label[rows] = own[other[chosen]]
        probability[rows] *= np.where(other[chosen] == row[chosen], 1, 1 / odds)
        one.cloud = replace(one.cloud, label=label, probability=probability)


def _precisions(label: Ints, residual: Floats, mean: Floats) -> Floats:
    """Each label's inverse covariance. Large residuals are capped, and it is shrunk towards the mean one."""
    median = np.median(squares(residual)) + p.LEAST_VARIANCE * np.nanvar(mean, axis=0).sum()
    residual = residual / np.maximum(1, np.sqrt(squares(residual) / median) / p.RESIDUAL_CAP)[:, None]
    scatter = sums(label, residual[:, :, None] * residual[:, None], len(mean))
    usual = scatter.sum(axis=0) / len(label) + p.COVARIANCE_FLOOR * median * np.eye(3)
    freedom = np.bincount(label, minlength=len(mean)) - 1 + p.COVARIANCE_PRIOR
    return np.linalg.inv((scatter + p.COVARIANCE_PRIOR * usual) / freedom[:, None, None])


def _named(lineage: Lineage, name: Ints) -> _Posed:
    """A name that a specimen has twice labels neither nucleus."""
    label = np.where(np.bincount(name + 1)[name + 1] == 1, name, -1)
    return _Posed(PointCloud.of(lineage, label), complete=bool(np.mean(label >= 0) > p.COMPLETE_SHARE))


def _labelled(lineages: Mapping[str, Lineage], *models: Floats) -> list[PointCloud]:
    """Common labels for some specimens, and after them for bare positions."""
    # It loads numba, which named specimens do not need.
    from embryodb.registration.labelling import common_labels

    for name, lineage in lineages.items():
        check_cloud(lineage.position, name, lineage.source_ids)
    return common_labels([*(lineage.position for lineage in lineages.values()), *models])


def _labelled_like(name: str, lineage: Lineage, mean: Floats) -> _Posed:
    """A specimen with the labels of the mean, by its shape."""
    known = np.flatnonzero(np.isfinite(mean[:, 0]))
    cloud, model = _labelled({name: lineage}, mean[known])
    label = np.full(max(model.label.max(), cloud.label.max()) + 2, -1)
    label[model.label[model.labelled]] = known[model.labelled]
    probability = np.zeros(len(label))
    probability[model.label] = model.probability
    cloud = PointCloud(cloud.position, label[cloud.label], cloud.probability * probability[cloud.label])
    return _Posed(cloud, complete=False)


def _settle(clouds: Collection[_Posed], members: Collection[_Posed], mean: Floats, size: float) -> Floats:
    """Keep the credible labels, number them along x, and turn all to their axes. Gives their positions."""
    has = np.array([np.bincount(one.label, minlength=len(mean)) > 0 for one in members])
    kept = np.flatnonzero(credible(has.sum(axis=0), (~has[[one.complete for one in members]]).sum(axis=0)))
    flip = 2 * sum(is_mirror(one.matrix) for one in members) > len(members)
    pose = principal_pose(mean[kept], size, flip)
    position = moved(pose, mean)
    kept = kept[np.argsort(position[kept, 0], kind="stable")]
    number = np.full(len(mean) + 1, -1)
    number[kept] = np.arange(len(kept))
    for one in clouds:
        one.cloud, one.matrix = replace(one.cloud, label=number[one.cloud.label]), pose @ one.matrix
    return position[kept]


def _member(lineage: Lineage, posed: _Posed, count: int) -> Member:
    label, rows, contacts = posed.cloud.label, posed.cloud.labelled, lineage.contacts
    if contacts:
        known = (label[contacts.rows] >= 0).all(axis=1)
        contacts = Contacts(label[contacts.rows[known]], contacts.area[known])
    has, unknown = np.bincount(posed.label, minlength=count) > 0, np.full(count, np.nan)
    matches = tally(lineage, rows, posed.label, posed.cloud.probability[rows])
    return Member(
        matrices=posed.matrix[None],
        matches=matches,
        warp=None,
        observation=observation_of(
            lineage, rows, posed.label, posed.position, scale_of(posed.matrix), contacts
        ),
        has=has,
        could_show=np.full(count, posed.complete),
        birth=unknown,
        division=unknown,
        lifetime=np.where(has, np.zeros((2, 1)), np.nan),
        whole=(0, 0),
        by_path=matches,
    )
