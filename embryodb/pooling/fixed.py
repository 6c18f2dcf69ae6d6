"""Pool fixed specimens of one stage into one frame, by their names or else by their shapes."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.geometry import is_mirror, moved, scale_of
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Contacts, Floats, Ints, Lineage
from embryodb.core.point_cloud import check_cloud
from embryodb.pooling.alignment import principal_pose
from embryodb.pooling.canonical import Member, Pooled, averaged, observation_of, tally
from embryodb.pooling.consensus import credible
from embryodb.pooling.names import completed, elect, numbered
from embryodb.pooling.procrustes import Cloud, doubt_names, mean_of, procrustes


def pool_fixed(lineages: Mapping[str, Lineage], mirror: bool = True, compare: Collection[str] = ()) -> Pooled:
    """The canonical specimen of those `lineages` that are not in `compare`, and every one's map onto it."""
    numbers, words = numbered([lineage.cells.given_name for lineage in lineages.values()])
    names = dict(zip(lineages, numbers, strict=True))
    own = [name for name in lineages if name not in compare]
    fitting, mean = _superimposed(lineages, names, own, mirror)
    members = {name: fitting[name] for name in own if name in fitting}

    stated = [one for one in members.values() if one.lineage.space == "stated"]
    size = float(np.mean([1 / scale_of(one.matrix) for one in stated or members.values()]))
    position = _settle(fitting.values(), members.values(), mean, size)
    votes = [(one.label, names[name], one.probability) for name, one in members.items()]
    given = words[elect(len(position), *map(np.concatenate, zip(*votes, strict=True)))]
    skeleton = build_lineage(
        frame=np.zeros(len(position)), position=position, names=given, space="stated" if stated else "unknown"
    )
    made = completed(skeleton.cells.parent, given, np.full(len(given), None), words)
    skeleton = replace(skeleton, cells=replace(skeleton.cells, name=made))
    fitted = {name: _member(cloud, len(given)) for name, cloud in fitting.items()}
    reason = "Its nuclei do not lie like the others'. Is it another species or stage, or are its names wrong?"
    return Pooled(
        *averaged(skeleton, [fitted[name].observation for name in members]),
        members={name: fitted[name] for name in members},
        compared={name: member for name, member in fitted.items() if name not in members},
        refused={name: reason for name in lineages if name not in fitted},
    )


def _superimposed(
    lineages: Mapping[str, Lineage], names: Mapping[str, Ints], own: list[str], mirror: bool
) -> tuple[dict[str, Cloud], Floats]:
    """The specimens that fit, labelled and posed alike, and the mean position of each label in those `own`."""
    named = {
        name: _named(lineages[name], label) for name, label in names.items() if np.mean(label >= 0) >= 0.5
    }
    by_name = len(named.keys() & own) >= min(2, len(own))
    clouds = named if by_name else dict(zip(lineages, _labelled(lineages), strict=True))
    count = max(cloud.label.max() for cloud in clouds.values()) + 1
    members = procrustes({name: clouds[name] for name in own if name in clouds}, count, mirror)
    if len(members) < min(2, len(own)):
        raise EmbryoDBError(
            f"No two of {listing(own)} are alike. Pool specimens of one species and stage, and check their "
            "names and voxel sizes."
        )
    mean = mean_of(members.values(), count)
    fitting = {name: cloud for name, cloud in clouds.items() if cloud.fit(mean, mirror)}
    if by_name and len(members) > 2:
        doubt_names(fitting, [name for name in members if name in fitting], mean)
        mean = mean_of(members.values(), count)
    for name in lineages.keys() - clouds:
        fitting[name] = _labelled_like(name, lineages[name], mean)
    fits = [name for name in lineages if name in fitting and fitting[name].fit(mean, mirror)]
    return {name: fitting[name] for name in fits}, mean


def _named(lineage: Lineage, name: Ints) -> Cloud:
    """A name that a specimen has twice labels neither nucleus."""
    label = np.where(np.bincount(name + 1)[name + 1] == 1, name, -1)
    return Cloud(lineage, label, np.ones(len(label)), complete=bool(np.mean(label < 0) < 0.05))


def _labelled(lineages: Mapping[str, Lineage], *models: Floats) -> list[Cloud]:
    """Common labels for some specimens, and after them for bare positions."""
    # These load numba, which named specimens do not need.
    from embryodb.registration.labelling import common_labels

    for name, lineage in lineages.items():
        check_cloud(lineage.position, name, lineage.source_ids)
    each = [*lineages.values(), *(build_lineage(frame=np.zeros(len(one)), position=one) for one in models)]
    found = common_labels([lineage.position for lineage in each])
    return [Cloud(lineage, one.label, one.probability) for lineage, one in zip(each, found, strict=True)]


def _labelled_like(name: str, lineage: Lineage, mean: Floats) -> Cloud:
    """An unnamed specimen, with the labels of the named ones' mean."""
    known = np.flatnonzero(np.isfinite(mean[:, 0]))
    cloud, model = _labelled({name: lineage}, mean[known])
    label = np.full(max(model.label.max(), cloud.label.max()) + 2, -1)
    label[model.label[model.rows]] = known[model.rows]
    sure = np.zeros(len(label))
    sure[model.label] = model.probability
    return Cloud(lineage, label[cloud.label], cloud.probability * sure[cloud.label], complete=False)


def _settle(clouds: Collection[Cloud], members: Collection[Cloud], mean: Floats, size: float) -> Floats:
    """Keep the credible labels, number them along x, and turn all to their axes. Gives their positions."""
    has = np.array([np.bincount(one.label[one.rows], minlength=len(mean)) > 0 for one in members])
    kept = np.flatnonzero(credible(has.sum(axis=0), (~has[[one.complete for one in members]]).sum(axis=0)))
    flip = 2 * sum(is_mirror(one.matrix) for one in members) > len(members)
    gauge = principal_pose(mean[kept], size, flip)
    position = moved(gauge, mean)
    kept = kept[np.argsort(position[kept, 0], kind="stable")]
    number = np.full(len(mean) + 1, -1)
    number[kept] = np.arange(len(kept))
    for cloud in clouds:
        cloud.label, cloud.matrix = number[cloud.label], gauge @ cloud.matrix
    return position[kept]


def _member(cloud: Cloud, count: int) -> Member:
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
        observation=observation_of(
            lineage, rows, label[rows], cloud.position[rows], scale_of(cloud.matrix), contacts
        ),
        has=has,
        could_show=np.full(count, cloud.complete),
        birth=unknown,
        division=unknown,
        lifetime=np.where(has, np.zeros((2, 1)), np.nan),
        whole=(0, 0),
    )
