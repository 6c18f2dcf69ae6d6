"""The result of pooling, live or fixed: a canonical embryo, and how each specimen maps onto it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from embryodb.core.arrays import Floats, Ints, means, nearest, spans, sums_by_key
from embryodb.core.forest import levels_of
from embryodb.core.geometry import moved, scale_of, squares
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Contacts, Lineage
from embryodb.core.statistics import cauchy_weights
from embryodb.core.transforms import Correspondence, Matches, Warp
from embryodb.pooling import parameters as p
from embryodb.pooling.consensus import Placed, could_show, member_times
from embryodb.pooling.pose_search import Alignment, fit_motion
from embryodb.pooling.repair import Repaired
from embryodb.pooling.tree import Pairs, Tree

CELL_VOLUME = "cell_volume"  # the feature that holds whole cells' volumes, where `volume` is the nuclei's


@dataclass(frozen=True)
class Observation:
    """What one specimen shows of the canonical nuclei, in canonical space."""

    rows: Ints  # of the canonical lineage, each once
    position: Floats
    volumes: Floats | None  # (rows, 2): of the nucleus and of the cell; NaN where unknown
    contacts: Contacts | None  # by canonical row


@dataclass(frozen=True)
class Member(Correspondence):
    """A specimen that fits, and what it says of each canonical cell. Times are canonical."""

    observation: Observation
    has: np.ndarray
    could_show: np.ndarray  # whether to lack the cell is evidence
    birth: Floats  # NaN where the division is not seen
    division: Floats
    lifetime: Floats  # (2, cells): from its birth or first sight to its division or last
    whole: tuple[float, float]  # the times for which it shows the whole embryo
    by_path: Matches  # what paths and descent say, with given names as hints only


@dataclass(frozen=True)
class Pooled:
    lineage: Lineage
    covariance: Floats  # (nuclei, 3, 3); NaN with fewer than two embryos
    n_embryos: Ints  # of each nucleus
    members: dict[str, Member]  # those averaged
    compared: dict[str, Member]  # those only matched
    refused: dict[str, str]  # with the reason
    notes: dict[str, list[str]]  # on members whose units seem wrong
    temperature_c: float | None = None
    start_time: float | None = None


def observation_of(
    lineage: Lineage,
    source: Ints,
    rows: Ints,
    position: Floats,
    scale: float,
    contacts: Contacts | None = None,
) -> Observation:
    """The canonical `rows`, as a specimen's rows `source` show them. `contacts` are still to be scaled."""
    whole = lineage.features.get(CELL_VOLUME)
    sizes = [
        lineage.volume,
        None if whole is None else whole.cast(pa.float64()).to_numpy(zero_copy_only=False),
    ]
    volumes = None
    if any(size is not None for size in sizes):
        columns = [np.full(len(rows), np.nan) if size is None else size[source] for size in sizes]
        volumes = (np.column_stack(columns) * scale**3).astype(np.float32)
    scaled = contacts and Contacts(contacts.rows, contacts.area * scale**2)
    return Observation(rows.astype(np.int32), position.astype(np.float32), volumes, scaled)


def averaged(skeleton: Lineage, observations: Sequence[Observation]) -> tuple[Lineage, Floats, Ints]:
    """A lineage with its embryos' mean positions, volumes and contacts; the covariance; the embryos counted."""
    count = len(skeleton)
    seen, first, second = np.zeros(count, int), np.zeros((3, count)), np.zeros((3, 3, count))
    sizes, sized = np.zeros((2, 2, count))

    def spread(rows: Ints, values: Floats) -> Floats:
        """A row for each column of the values, with 0 for the nuclei that are not among `rows`."""
        return np.array([np.bincount(rows, column, count) for column in values.T])

    for one in observations:
        offset = spread(one.rows, one.position - skeleton.position.take(one.rows, 0))
        seen[one.rows] += 1
        first += offset
        second += offset[:, None] * offset
        if one.volumes is not None:
            sizes += spread(one.rows, np.nan_to_num(one.volumes))
            sized += spread(one.rows, np.isfinite(one.volumes))
    offset = (first / np.maximum(seen, 1)).T
    freedom = np.where(seen > 1, seen - 1, np.nan)[:, None, None]
    covariance = (second.T - first.T[:, :, None] * offset[:, None]) / freedom
    covariance[:, range(3), range(3)] = covariance[:, range(3), range(3)].clip(0)
    nuclear, whole = sizes / np.where(sized > 0, sized, np.nan)
    lineage = replace(
        skeleton,
        position=skeleton.position + offset,
        volume=nuclear if sized[0].any() else None,
        features={CELL_VOLUME: pa.array(whole, from_pandas=True)} if sized[1].any() else {},
        contacts=_usual_contacts(count, [one.contacts for one in observations if one.contacts]),
    )
    return lineage, covariance, seen


def _usual_contacts(count: int, each: Sequence[Contacts]) -> Contacts | None:
    """The contacts of at least half of the embryos that show both cells touching something."""
    if not each:
        return None
    keys, areas = [], []
    for one in each:  # after a missed division two of an embryo's contacts may be one here
        key, first = np.unique(np.sort(one.rows, axis=1) @ [count, 1], return_index=True)
        keys.append(key)
        areas.append(one.area[first])
    pairs, pair, votes = np.unique(np.concatenate(keys), return_inverse=True, return_counts=True)
    rows = np.column_stack(np.divmod(pairs, count))
    voters = sum((np.bincount(one.rows.ravel(), minlength=count) > 0)[rows].all(axis=1) * 1 for one in each)
    usual = (2 * votes >= voters) & (rows[:, 0] != rows[:, 1])
    return Contacts(rows[usual], means(pair, np.concatenate(areas), len(pairs))[usual])


def displacement(lineage: Lineage, member: Member) -> Floats:
    """For each canonical cell, the mean squared distance of a specimen's cell from it; NaN if not seen."""
    seen = member.observation
    return means(
        lineage.cell[seen.rows],
        squares(seen.position - lineage.position.take(seen.rows, 0)),
        len(lineage.cells),
    )


def tally(lineage: Lineage, rows: Ints, targets: Ints, probability: Floats) -> Matches:
    """Matches of cells from those of nuclei: a cell's probability is the mean over its nuclei."""
    width = targets.max(initial=0) + 1
    known = targets >= 0
    key = lineage.cell[rows[known]] * width + targets[known]
    runs = np.flatnonzero(np.diff(key, prepend=-1))  # far fewer to sort
    keys, total = sums_by_key(key[runs], np.add.reduceat(probability[known], runs))
    cell, target = np.divmod(keys, width)
    mean = total / np.diff(lineage.cells.start)[cell]
    order = np.lexsort((-mean, cell))
    order = order[(mean[order] >= p.LEAST_LISTED) | (np.diff(cell[order], prepend=-1) != 0)]
    return Matches(cell[order], target[order], np.minimum(mean[order], 1))


def skeleton_of(template: Tree, step: float) -> tuple[Lineage, Ints]:
    """The template in frames `step` apart, with sisters in order of x, and each template cell's number."""
    origin, parent = template.birth.min(), template.parent
    first = np.where(parent < 0, np.rint((template.birth - origin) / step), 0).astype(int)
    stop = np.floor((template.end - origin) / step + 0.5 * (template.child_count == 0)).astype(int) + 1
    for depth, cells in enumerate(levels_of(parent)):  # every cell gets a frame, however short its life
        first[cells] = stop[parent[cells]] if depth else first[cells]
        stop[cells] = np.maximum(stop[cells], first[cells] + 1)
    order = np.argsort(template.path[:, 0, 0], kind="stable")
    which, frame = spans(first[order], stop[order])
    cell = order[which]
    last_row = np.full(len(template) + 1, -1)
    last_row[cell] = np.arange(len(cell))
    lineage = build_lineage(
        frame=frame,
        position=template.at(cell, origin + step * frame),
        parent=np.where(frame > first[cell], np.arange(len(cell)) - 1, last_row[parent[cell]]),
        dies=template.dies[cell],
        frame_times={number: origin + step * number for number in range(stop.max())},
    )
    number = np.empty(len(template), int)
    number[cell[lineage.nucleus]] = lineage.cell
    return lineage, number


def member_of(
    lineage: Lineage,
    repaired: Repaired,
    alignment: Alignment,
    by_path: Pairs,
    template: Tree,
    canonical: Lineage,
    number: Ints,
) -> Member:
    """Carry an alignment over to the embryo's own nuclei and the canonical ones.

    Args:
        by_path: Its pairs, if names are no more than hints.
        number: The canonical cell of each template cell.
    """
    tracks, pairs, warp = repaired.lineage, alignment.pairs, alignment.warp
    placed, cell, time = Placed(alignment.placed(), pairs), number[pairs.target], warp(tracks.time)

    def matches(pairs: Pairs) -> Matches:
        rows, pair = _pairs_of_rows(tracks, time, pairs.cell, pairs.windows(placed.tree, template)[0])
        targets = np.append(number, -1)[np.r_[pairs.target[pair], pairs.alternative[pair]]]
        probability = np.r_[pairs.probability[pair], pairs.alternative_probability[pair]]
        return tally(lineage, np.tile(tracks.nucleus[rows], 2), targets, alignment.probability * probability)

    start, stop, first, last = pairs.windows(placed.tree, template)
    rows, pair = _pairs_of_rows(tracks, time, pairs.cell, start)
    share = np.clip((time[rows] - start[pair]) / (stop - start + p.TINY)[pair], 0, 1)
    goal = template.at(pairs.target[pair], first[pair] + share * (last - first)[pair])
    weight = cauchy_weights(squares(placed.tree.at(tracks.cell[rows], time[rows]) - goal), p.CAUCHY_SCALE)
    index, count = tracks.frame_index, len(tracks.frames)
    motion = fit_motion(tracks.position.take(rows, 0), goal, index[rows], count, weight, alignment.mirrored)
    position = moved(motion, tracks.position, index)

    seen, own_cell, when = _shown(placed, template, canonical, cell)
    followed = tracks.interpolate(np.c_[position, np.arange(len(tracks))], own_cell, warp.inverse(when))
    source = tracks.nucleus[np.rint(followed[:, 3]).astype(int)]
    label = np.full(len(lineage), -1)
    label[tracks.nucleus[rows]] = cell[pair]
    contacts = lineage.contacts and _contacts(lineage, lineage.contacts, label, warp, canonical)

    birth, division = np.full((2, len(template)), np.nan)
    birth[cell[pairs.starts]] = placed.tree.birth[pairs.cell[pairs.starts]]
    division[cell[pairs.ends]] = placed.tree.end[pairs.cell[pairs.ends]]
    lifetime = np.array([birth, division])
    np.fmin.at(lifetime[0], cell[pair], time[rows])
    np.fmax.at(lifetime[1], cell[pair], time[rows])
    found = matches(pairs)
    return Member(
        matrices=(motion @ repaired.stabilisation)[nearest(tracks.frames, lineage.frames)],
        matches=found,
        warp=warp,
        observation=observation_of(lineage, source, seen, followed[:, :3], scale_of(motion[0]), contacts),
        has=np.bincount(cell, minlength=len(template)) > 0,
        could_show=could_show(template, placed.tree)[np.argsort(number)],
        birth=birth,
        division=division,
        lifetime=lifetime,
        whole=placed.tree.whole,
        by_path=found if by_path is pairs else matches(by_path),
    )


def _shown(member: Placed, template: Tree, canonical: Lineage, cell: Ints) -> tuple[Ints, Ints, Floats]:
    """The canonical rows that an embryo shows, each with the embryo's cell and the time at which it does.

    `cell` is the canonical cell of each of its pairs.
    """
    pair, rows = spans(canonical.cells.start[cell], canonical.cells.start[cell + 1])
    target = member.pairs.target[pair]
    due = np.clip(canonical.time[rows], template.birth[target], template.end[target])
    when, filmed = member_times(member, template, pair, due)
    rows, once = np.unique(rows[filmed], return_index=True)
    return rows, member.pairs.cell[pair[filmed][once]], when[filmed][once]


def _pairs_of_rows(tracks: Lineage, time: Floats, cell: Ints, start: Floats) -> tuple[Ints, Ints]:
    """The rows of the matched cells, each with the last of its cell's pairs to have begun, or else the first."""
    order = np.lexsort((start, cell))
    cell = cell[order]
    begins = np.where(np.diff(cell, prepend=-1) != 0, time.min(), start[order].clip(time.min(), time.max()))
    span = 2 * np.ptp(time) + 1
    found = np.searchsorted(cell * span + begins, tracks.cell * span + time, "right") - 1
    rows = np.flatnonzero(cell[found] == tracks.cell)
    return rows, order[found[rows]]


def _contacts(lineage: Lineage, contacts: Contacts, label: Ints, warp: Warp, canonical: Lineage) -> Contacts:
    """An embryo's contacts by canonical row: for each canonical frame, those of its own nearest frame."""
    index = lineage.frame_index[contacts.rows[:, 0]]
    order = np.argsort(index, kind="stable")
    own = warp.inverse(canonical.times)
    slack = np.median(np.diff(lineage.times)) / 2
    frames = np.flatnonzero((own >= lineage.times[0] - slack) & (own <= lineage.times[-1] + slack))
    closest = nearest(lineage.times, own[frames])
    which, contact = spans(*np.searchsorted(index[order], [closest, closest + 1]))
    cells, contact = label[contacts.rows[order[contact]]], order[contact]
    first = canonical.cells.first_row[cells]
    rows = first + frames[which, None] - canonical.frame[first]
    alive = ((cells >= 0) & (rows >= first) & (rows <= canonical.cells.last_row[cells])).all(axis=1)
    return Contacts(rows[alive], contacts.area[contact[alive]])
