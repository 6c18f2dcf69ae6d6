"""From the template, which has a few places for each cell, to a specimen with a nucleus in every frame."""

import numpy as np

from embryodb.core.arrays import nearest, spans
from embryodb.core.correspondence import Warp
from embryodb.core.forest import levels_of
from embryodb.core.geometry import moved, scale_of, squares
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Contacts, Floats, Ints, Lineage
from embryodb.pooling.align import Alignment
from embryodb.pooling.canonical import Member, sighting_of, tally
from embryodb.pooling.consensus import Placed, could_show, member_times
from embryodb.pooling.mend import Mended
from embryodb.pooling.motion import fit_motion, trust
from embryodb.pooling.tree import Tree, follow


def skeleton_of(template: Tree, step: float) -> tuple[Lineage, Ints]:
    """The template in frames `step` apart, with sisters in order of x, and each template cell's number."""
    origin, parent = template.birth.min(), template.parent
    first = np.where(parent < 0, np.rint((template.birth - origin) / step), 0).astype(int)
    stop = np.floor((template.end - origin) / step + 0.5 * (template.brood == 0)).astype(int) + 1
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
        frame_times={number: origin + step * number for number in range(stop.max())},
    )
    number = np.empty(len(template), int)
    number[cell[lineage.nucleus]] = lineage.cell
    return lineage, number


def member_of(
    mended: Mended, alignment: Alignment, template: Tree, canonical: Lineage, number: Ints
) -> Member:
    """Carry an alignment over to the embryo's own nuclei and the canonical ones.

    `number` is the canonical cell of each template cell.
    """
    lineage, tracks, pairs, warp = mended.original, mended.lineage, alignment.pairs, alignment.warp
    placed, cell = Placed(alignment.placed(), pairs), number[pairs.target]
    start, stop, first, last = pairs.windows(placed.tree, template)
    time = warp(tracks.time)
    pair = _pair_of_rows(tracks, time, pairs.cell, start)
    rows = np.flatnonzero(pair >= 0)
    pair = pair[rows]

    share = np.clip((time[rows] - start[pair]) / (stop - start + 1e-9)[pair], 0, 1)
    goal = template.at(pairs.target[pair], first[pair] + share * (last - first)[pair])
    motion, position = _onto(tracks, rows, goal, alignment.mirrored)

    seen, own_cell, when = _shown(placed, template, canonical, cell)
    followed = follow(
        tracks, np.column_stack([position, np.arange(len(tracks))]), own_cell, warp.inverse(when)
    )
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
    rival = np.append(number, -1)[pairs.rival]
    return Member(
        matrices=(motion @ mended.steadying)[nearest(tracks.frames, lineage.frames)],
        matches=tally(
            lineage,
            np.tile(tracks.nucleus[rows], 2),
            np.concatenate([cell[pair], rival[pair]]),
            alignment.sure * np.concatenate([pairs.probability[pair], pairs.rival_probability[pair]]),
        ),
        warp=warp,
        sighting=sighting_of(lineage, source, seen, followed[:, :3], scale_of(motion[0]), contacts),
        has=np.bincount(cell, minlength=len(template)) > 0,
        could_show=could_show(template, placed.tree)[np.argsort(number)],
        birth=birth,
        division=division,
        lifetime=lifetime,
        whole=placed.tree.whole,
    )


def _onto(tracks: Lineage, rows: Ints, goal: Floats, mirrored: bool) -> tuple[Floats, Floats]:
    """The similarity of each frame that takes some rows nearest their goals, and where it takes all rows."""
    moment = np.searchsorted(tracks.frames, tracks.frame)
    weight: Floats = np.ones(len(rows))
    source, count = tracks.position[rows], len(tracks.frames)
    for _ in range(2):  # the second fit all but ignores cells that stray
        motion = fit_motion(source, goal, moment[rows], count, weight=weight, mirrored=mirrored)
        position = moved(motion[moment], tracks.position)
        weight = trust(squares(position[rows] - goal))
    return motion, position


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


def _pair_of_rows(tracks: Lineage, time: Floats, cell: Ints, start: Floats) -> Ints:
    """For each nucleus, the last of its cell's pairs to have begun, or else the first; -1 if there is none."""
    order = np.lexsort((start, cell))
    cell = cell[order]
    begins = np.where(np.diff(cell, prepend=-1) != 0, time.min(), start[order].clip(time.min(), time.max()))
    span = 2 * np.ptp(time) + 1
    found = np.searchsorted(cell * span + begins, tracks.cell * span + time, "right") - 1
    return np.where(cell[found] == tracks.cell, order[found], -1)


def _contacts(lineage: Lineage, contacts: Contacts, label: Ints, warp: Warp, canonical: Lineage) -> Contacts:
    """An embryo's contacts by canonical row: for each canonical frame, those of its own nearest frame."""
    moment = np.searchsorted(lineage.frames, lineage.frame[contacts.rows[:, 0]])
    order = np.argsort(moment, kind="stable")
    own = warp.inverse(canonical.times)
    slack = np.median(np.diff(lineage.times)) / 2
    frames = np.flatnonzero((own >= lineage.times[0] - slack) & (own <= lineage.times[-1] + slack))
    closest = nearest(lineage.times, own[frames])
    which, contact = spans(*np.searchsorted(moment[order], [closest, closest + 1]))
    cells, contact = label[contacts.rows[order[contact]]], order[contact]
    first = canonical.cells.first_row[cells]
    rows = first + frames[which, None] - canonical.frame[first]
    alive = ((cells >= 0) & (rows >= first) & (rows <= canonical.cells.last_row[cells])).all(axis=1)
    return Contacts(rows[alive], contacts.area[contact[alive]])
