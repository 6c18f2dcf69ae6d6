"""Pool fixed specimens of one stage, whose nuclei have names or a common labelling, into one frame."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

from embryodb.errors import EmbryoDBError, listing
from embryodb.lineage import Contacts, Lineage, build_lineage
from embryodb.lineage.model import Floats, Ints
from embryodb.pooling.arrays import assigned, squares, sums
from embryodb.pooling.canonical import Member, Pooled, averaged, sighting_of, tally
from embryodb.pooling.consensus import credible
from embryodb.pooling.motion import moved, scale_of, upright
from embryodb.pooling.names import completed, elect, numbered
from embryodb.registration.transforms import fit_bspline, similarity_matrices

FEWEST = 4  # nuclei in common that fix a pose
WORST_FIT = 0.4  # of a specimen's variance that the pose may leave unexplained
NAME_WEIGHT = 6.0  # in nats: how much better another cell must fit for a name to be doubted


@dataclass
class _Cloud:
    lineage: Lineage
    label: Ints  # by row; -1 for none
    probability: Floats
    matrix: Floats

    @property
    def rows(self) -> Ints:
        return np.flatnonzero(self.label >= 0)

    @property
    def position(self) -> Floats:
        return moved(self.matrix, self.lineage.position)

    def fit(self, mean: Floats, mirror: bool) -> float:
        """Take the pose nearest the mean. Gives the share of variance that is left, or NaN."""
        rows = self.rows[np.isfinite(mean[self.label[self.rows], 0])]
        source, target = self.lineage.position[rows], mean[self.label[rows]]
        if len(rows) < FEWEST or not np.ptp(source, axis=0).any():
            return np.nan
        poses = [similarity_matrices(source, target, mirror=hand) for hand in (False, True)]
        errors = [squares(moved(pose, source) - target).mean() for pose in poses]
        hand = int(mirror and errors[1] < 0.7 * errors[0])
        # Least squares would shrink a specimen that fits badly, and so the mean, round after round.
        centre, spread = target.mean(axis=0), target.var(axis=0).sum()
        growth = np.sqrt(spread / moved(poses[hand], source).var(axis=0).sum())
        self.matrix = poses[hand] * np.array([growth, growth, growth, 1])[:, None]
        self.matrix[:3, 3] += centre * (1 - growth)
        return float(errors[hand] / spread)


def pool_fixed(lineages: Mapping[str, Lineage], mirror: bool = True, compare: Collection[str] = ()) -> Pooled:
    """The canonical specimen of those `lineages` that are not in `compare`, and every one's map onto it."""
    numbers, words = numbered([lineage.cells.given_name for lineage in lineages.values()])
    names = dict(zip(lineages, numbers, strict=True))
    own = [name for name in lineages if name not in compare]
    by_name = sum(bool(np.mean(names[name] >= 0) >= 0.5) for name in own) >= min(2, len(own))
    clouds = _named_clouds(lineages, names) if by_name else _labelled_clouds(lineages)
    count = max(cloud.label.max() for cloud in clouds.values()) + 1
    mean, misfit = _procrustes(clouds, own, count, mirror)
    members = {name: clouds[name] for name in own if misfit[name] <= WORST_FIT}
    if len(members) < min(2, len(own)):
        raise EmbryoDBError(
            f"No two of {listing(own)} are alike. Pool specimens of one species and stage, and check their "
            "names and voxel sizes."
        )
    fitting = {name: cloud for name, cloud in clouds.items() if misfit[name] <= WORST_FIT}
    if by_name and len(members) > 2:
        _doubt_names(fitting, members, mean)

    have = np.bincount(np.concatenate([one.label[one.rows] for one in members.values()]), minlength=count)
    # An unnamed nucleus may be any cell, so a specimen lacks a name only as far as it has none of those.
    spare = np.mean([np.count_nonzero(one.label < 0) for one in members.values()])
    kept = np.flatnonzero(credible(have, (len(members) - have) * (spare < 0.05 * np.count_nonzero(have))))
    stated = [one for one in members.values() if one.lineage.space == "stated"]
    size = float(np.mean([1 / scale_of(one.matrix) for one in stated or members.values()]))
    flip = 2 * sum(np.linalg.det(one.matrix) < 0 for one in members.values()) > len(members)
    mean = _mean(members.values(), count)
    gauge = upright(mean[kept], size, bool(flip))
    mean = moved(gauge, mean)
    kept = kept[np.argsort(mean[kept, 0], kind="stable")]
    number = np.full(count + 1, -1)
    number[kept] = np.arange(len(kept))
    for cloud in fitting.values():
        cloud.label, cloud.matrix = number[cloud.label], gauge @ cloud.matrix

    votes = [(one.label, names[name], one.probability) for name, one in members.items()]
    given = words[elect(len(kept), *map(np.concatenate, zip(*votes, strict=True)))]
    skeleton = build_lineage(
        frame=np.zeros(len(kept)), position=mean[kept], names=given, space="stated" if stated else "unknown"
    )
    made = completed(skeleton.cells.parent, given, np.full(len(kept), None), words)
    fitted = {name: _member(cloud, len(kept)) for name, cloud in fitting.items()}
    return Pooled(
        *averaged(
            replace(skeleton, cells=replace(skeleton.cells, name=made)), [fitted[n].sighting for n in members]
        ),
        members={name: fitted[name] for name in members},
        compared={name: member for name, member in fitted.items() if name not in members},
        refused={name: _reason(misfit[name], by_name) for name in lineages if name not in fitted},
    )


def _reason(misfit: float, by_name: bool) -> str:
    if by_name and np.isnan(misfit):
        return "It shares too few names with the others. Use `register` to match it by shape."
    return "Its nuclei do not lie like the others'. Is it another species or stage?"


def _named_clouds(lineages: Mapping[str, Lineage], names: Mapping[str, Ints]) -> dict[str, _Cloud]:
    """A name that a specimen has twice labels neither nucleus."""
    return {
        name: _Cloud(
            lineages[name],
            np.where(np.bincount(own + 1)[own + 1] == 1, own, -1),
            np.ones(len(own)),
            np.eye(4),
        )
        for name, own in names.items()
    }


def _labelled_clouds(lineages: Mapping[str, Lineage]) -> dict[str, _Cloud]:
    from embryodb.registration.labelling import common_labels

    found = common_labels([lineage.position for lineage in lineages.values()])
    return {
        name: _Cloud(lineage, one.label, one.probability, np.eye(4))
        for (name, lineage), one in zip(lineages.items(), found, strict=True)
    }


def _mean(clouds: Collection[_Cloud], count: int) -> Floats:
    """The mean position of each label; NaN for one that no cloud has."""
    label = np.concatenate([cloud.label[cloud.rows] for cloud in clouds])
    total = sums(label, np.concatenate([cloud.position[cloud.rows] for cloud in clouds]), count)
    have = np.bincount(label, minlength=count)
    return total / np.where(have > 0, have, np.nan)[:, None]


def _procrustes(
    clouds: Mapping[str, _Cloud], own: list[str], count: int, mirror: bool
) -> tuple[Floats, dict[str, float]]:
    """Pose all clouds on the mean of the largest group of `own` that agree: the mean, and each one's misfit."""

    def merit(name: str) -> tuple[int, float]:
        return len(clouds[name].rows), float(clouds[name].lineage.position.var(axis=0).sum())

    waiting, best = sorted(own, key=merit, reverse=True), list[str]()
    while len(best) < len(waiting):
        mean = _mean([clouds[waiting[0]]], count)
        group = [name for name in waiting if clouds[name].fit(mean, mirror) <= WORST_FIT] or waiting[:1]
        waiting, best = [name for name in waiting if name not in group], max(best, group, key=len)
    best = best[:1]
    for _ in range(4):
        mean = _mean([clouds[name] for name in best], count)
        misfit = {name: cloud.fit(mean, mirror) for name, cloud in clouds.items()}
        best = [name for name in own if misfit[name] <= WORST_FIT] or best
    return mean, misfit


def _doubt_names(clouds: Mapping[str, _Cloud], members: Mapping[str, _Cloud], mean: Floats) -> None:
    """Relabel the nuclei that fit another cell much better than the one they are named as."""
    usable = np.flatnonzero(np.isfinite(mean[:, 0]))
    bent = {}
    for name, cloud in clouds.items():
        cloud.label = np.where(np.isin(cloud.label, usable), cloud.label, -1)
        position, rows = cloud.position, cloud.rows
        bent[name] = fit_bspline(position[rows], mean[cloud.label[rows]]).apply(position)
    label = np.concatenate([cloud.label[cloud.rows] for cloud in members.values()])
    offset = np.concatenate([bent[name][cloud.rows] for name, cloud in members.items()]) - mean[label]
    typical = np.median(squares(offset)) + 1e-6 * mean[usable].var(axis=0).sum()
    # Strays are capped, and each cell's own spread is drawn towards the usual one.
    offset *= np.minimum(1, 3 * np.sqrt(typical / (squares(offset) + 1e-30)))[:, None]
    scatter = sums(label, offset[:, :, None] * offset[:, None], len(mean))
    usual = scatter.sum(axis=0) / len(label) + 0.1 * typical * np.eye(3)
    covariance = (scatter + 8 * usual) / (np.bincount(label, minlength=len(mean)) + 7)[:, None, None]
    precision, index = np.linalg.inv(covariance), KDTree(mean[usable])
    for name, cloud in clouds.items():
        rows = cloud.rows
        near = usable[index.query(bent[name][rows], min(8, len(usable)))[1]]
        keys = np.unique(rows[:, None] * len(mean) + np.column_stack([near, cloud.label[rows]]))
        row, cell = np.divmod(keys, len(mean))
        row, cell = (column[np.isin(cell, cloud.label)] for column in (row, cell))
        apart = bent[name][row] - mean[cell]
        cost = 6 * np.log1p(np.einsum("ni,nij,nj->n", apart, precision[cell], apart) / 9)
        gain = NAME_WEIGHT * (cell == cloud.label[row]) - cost
        chosen = assigned(gain - gain.min() + 100, row, cell)
        total = np.bincount(row, np.exp(gain - gain[chosen][np.searchsorted(rows, row)].clip(-500)))
        cloud.probability[rows] = np.where(cell[chosen] == cloud.label[rows], 1, 1 / total[rows])
        cloud.label[rows] = cell[chosen]


def _member(cloud: _Cloud, count: int) -> Member:
    lineage, label, rows = cloud.lineage, cloud.label, cloud.rows
    contacts = lineage.contacts
    if contacts:
        known = (label[contacts.rows] >= 0).all(axis=1)
        contacts = Contacts(label[contacts.rows[known]], contacts.area[known])
    has, unknown = np.bincount(label[rows], minlength=count) > 0, np.full(count, np.nan)
    return Member(
        matrices=cloud.matrix[None],
        matches=tally(lineage, rows, label[rows], cloud.probability[rows]),
        warp=None,
        sighting=sighting_of(
            lineage, rows, label[rows], cloud.position[rows], scale_of(cloud.matrix), contacts
        ),
        has=has,
        could_show=np.ones(count, bool),
        birth=unknown,
        division=unknown,
        lifetime=np.where(has, np.zeros((2, 1)), np.nan),
        whole=(0, 0),
    )
