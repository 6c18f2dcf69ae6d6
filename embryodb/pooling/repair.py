"""Repair one embryo's tracks from its own motion, before it is compared with others.

From one frame to the next a nucleus moves much less than the distance to its neighbours, and the middle
of two new sisters is where their mother was. The repairs serve the match only: the specimen stays as it is.
"""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from scipy.ndimage import uniform_filter1d

from embryodb.core.arrays import Flags, Floats, Ints, best_of, filled, means, spans, sums
from embryodb.core.forest import child_counts, end_children
from embryodb.core.geometry import affine, moved, squares
from embryodb.core.graphs import greedy
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Lineage
from embryodb.core.neighbours import SPACING_NEIGHBOURS, SPACING_SAMPLE, FrameTree, local_spacing
from embryodb.core.statistics import cauchy_weights
from embryodb.core.transforms import pair_moments, procrustes
from embryodb.pooling import parameters as p


@dataclass(frozen=True)
class Repaired:
    """A lineage with repaired links that neither drifts nor turns. `lineage.nucleus` is the original's row."""

    lineage: Lineage
    stabilisation: Floats  # for each of `lineage.frames`, from the original's space
    errors: int  # links that were changed, and tracks that still start from nothing


def repair(lineage: Lineage) -> Repaired:
    """Undo swapped links, close gaps, restore divisions and drop false detections."""
    frames = np.unique(lineage.frame)
    index = np.searchsorted(frames, lineage.frame)
    steady = _stabilisation(lineage.position, index, lineage.predecessor, len(frames))
    tracks = _Links(moved(steady, lineage.position, index), index, lineage.predecessor.copy())
    tracks.cut_spurs()
    given = tracks.parent.copy()
    leaps = tracks.cut_leaps()
    tracks.undo_swaps(p.FALSE_ALARMS * len(lineage.cells))
    tracks.close_gaps(surely=True)
    tracks.close_gaps(surely=False)
    tracks.restore_divisions()
    tracks.restore_leaps(leaps, given)
    errors = np.count_nonzero((tracks.parent != lineage.predecessor) | (tracks.parent < 0) & (index > 0))
    times = lineage.times[np.searchsorted(lineage.frames, frames)]

    def built(rows: Ints) -> Lineage:
        number = np.full(len(lineage) + 1, -1)
        number[rows] = np.arange(len(rows))
        return build_lineage(
            frame=lineage.frame[rows],
            position=tracks.position.take(rows, 0),
            parent=number[tracks.parent[rows]],
            ids=rows,
            dies=lineage.cells.fate[lineage.cell[rows]] == "death" if "death" in lineage.cells.fate else None,
            frame_times=dict(zip(frames.tolist(), times.tolist(), strict=True)),
        )

    whole = built(np.arange(len(lineage)))
    false = _false_cells(whole)
    if false.any() and not false.all():
        whole = built(whole.nucleus[~false[whole.cell]])
    return Repaired(whole, steady, int(errors))


def _stabilisation(position: Floats, index: Ints, parent: Ints, count: int) -> Floats:
    """For each frame, the rigid motion that undoes the embryo's drift and turning, composed along the links."""
    rows = np.flatnonzero((parent >= 0) & (index[parent] == index - 1))
    late, early, step = position.take(rows, 0), position.take(parent[rows], 0), index[rows]
    weight: Floats = np.ones(len(rows))
    for _ in range(2):
        moments = pair_moments(late, early, weight, group=step, count=count)
        # A few nuclei do not fix a rotation, so each step is drawn towards none.
        pull = 2 * np.trace(moments.cross, axis1=1, axis2=2).clip(0) / (moments.mass + p.TINY) ** 2 + p.TINY
        steps = procrustes(moments._replace(cross=moments.cross + pull[:, None, None] * np.eye(3)), scale=1)
        if len(rows):
            weight = cauchy_weights(squares(moved(steps, late, step) - early), p.CAUCHY_SCALE)
    steps[0] = affine(np.eye(3), -position[index == 0].mean(axis=0))
    return np.array(list(accumulate(steps, np.matmul)))


def _false_cells(lineage: Lineage) -> Flags:
    """Brief tracks that lead nowhere: on their own, or as the only such daughter of a cell."""
    cells, length = lineage.cells, np.diff(lineage.cells.start)
    divides = cells.fate == "division"
    longest = max(1, p.BRIEF_TRACK * np.median(length[divides])) if divides.any() else 1
    brief = (length <= longest) & ((cells.fate == "loss") | ((cells.fate == "end") & (cells.parent < 0)))
    lasting = np.bincount(cells.parent[~brief] + 1, minlength=len(cells) + 1)
    return brief & (lasting[cells.parent + 1] > 0)


class _Links:
    """Nuclei and their links, which the methods change."""

    def __init__(self, position: Floats, index: Ints, parent: Ints) -> None:
        self.position, self.index, self.parent = position, index, parent
        count = int(index.max()) + 1
        self._tree = FrameTree(position, index)
        sampled = np.linspace(0, count - 1, p.SPACING_TIMES).astype(int)
        rows = np.flatnonzero(np.isin(index, sampled))
        rows = rows[:: 1 + len(rows) // (p.SPACING_TIMES * SPACING_SAMPLE)]
        local = local_spacing(
            self._tree.nearest(position[rows], index[rows], SPACING_NEIGHBOURS + 1)[0][:, 1:]
        )
        rows, local = rows[np.isfinite(local)], local[np.isfinite(local)]
        sampled = np.unique(index[rows])
        usual = filled(
            np.arange(count), sampled, np.array([np.median(local[index[rows] == at]) for at in sampled])
        )
        rows = np.flatnonzero(parent >= 0)
        length = np.sqrt(squares(self.links)[rows])
        steps = means(index[rows], np.minimum(length, usual[index[rows]]), count)
        step = uniform_filter1d(filled(np.arange(count), np.arange(count), steps), p.STEP_WINDOW)
        self.spacing, self.step = usual[index], np.maximum(step, p.LEAST_STEP * usual)[index]

    @property
    def links(self) -> Floats:
        """To each nucleus from its predecessor, if it has one."""
        return self.position - self.position.take(self.parent, 0)

    @property
    def successors(self) -> Ints:
        return child_counts(self.parent)

    @property
    def successor(self) -> Ints:
        """One successor of each nucleus, or -1."""
        return end_children(self.parent)[:, 1]

    def earlier(self, rows: Ints, frames: int, nearest: int = p.LINK_CANDIDATES) -> tuple[Ints, Ints, Ints]:
        """The nearest few nuclei in each of the frames before: (row, earlier row, frames between)."""
        row, gap = np.repeat(rows, frames), np.tile(np.arange(1, frames + 1), len(rows))
        found = self._tree.nearest(self.position[row], self.index[row] - gap, nearest)[1]
        which, rank = np.nonzero(found >= 0)
        return row[which], found[which, rank], gap[which]

    def cut_spurs(self) -> None:
        """Remove links to a daughter that is seen only once."""
        count = self.successors
        self.parent[(count == 0) & (count[self.parent] > 1) & (self.index < self.index.max())] = -1

    def cut_leaps(self) -> Ints:
        """Remove links that leap over several neighbours in one frame, and give their later rows."""
        farthest = np.maximum(p.LEAP_SPACINGS * self.spacing, p.LEAP_STEPS * self.step)
        leap = squares(self.links) > farthest**2
        leap &= (self.parent >= 0) & (self.index - self.index[self.parent] == 1)
        self.parent[leap] = -1
        return np.flatnonzero(leap)

    def restore_leaps(self, rows: Ints, original: Ints) -> None:
        """A leap was real if no other link has been found for either of its ends."""
        rows = rows[self.parent[rows] < 0]
        rows = rows[(self.successors < child_counts(original))[original[rows]]]
        self.parent[rows] = original[rows]

    def undo_swaps(self, false_alarms: float) -> None:
        """Exchange two links, or move one to a track's end, where that removes a jump.

        Where there are no more suspects than unusual motion would explain, only the clear ones count.
        """
        position, parent, count = self.position, self.parent, self.successors
        linked = np.flatnonzero(parent >= 0)
        share = 1 / np.maximum(count, 1)[:, None]
        jump = sums(parent[linked], self.links.take(linked, 0), len(parent)) * share
        error = squares(jump)
        suspects = linked[error[parent[linked]] > (p.JUMP_STEPS * self.step[linked]) ** 2]
        one, new, _ = self.earlier(suspects, 1)
        one, new, other = np.tile(one, 2), np.tile(new, 2), end_children(parent)[new].T.ravel()
        old, change = parent[one], position[other] - position[one]
        before = error[old] + error[new]
        swapped = squares(jump[old] + change * share[old]) + squares(jump[new] - change * share[new])
        after = np.where(other < 0, p.RELINK_COST * squares(position[one] - position[new]), swapped)
        lengths = [
            squares(position[a] - position[b])
            for a, b in ((one, old), (other, new), (one, new), (other, old))
        ]
        shorter = (other < 0) | (lengths[2] + lengths[3] < lengths[0] + lengths[1])
        better = shorter & (after < p.SWAP_GAIN * before) & (self.index[old] == self.index[new])
        kept = np.flatnonzero(better)[greedy((after - before)[better], old[better], new[better])]
        if len(kept) < false_alarms:
            kept = kept[after[kept] < p.CLEAR_SWAP_GAIN * before[kept]]
        parent[one[kept]] = new[kept]
        kept = kept[other[kept] >= 0]
        parent[other[kept]] = old[kept]

    def close_gaps(self, surely: bool) -> None:
        """Link starts to ends: first the very near ones, then, lone nuclei aside, the fairly near."""
        open_ended = self.successors == 0
        usable = surely | ~open_ended | (self.parent >= 0)
        start, end, gap = self.earlier(np.flatnonzero((self.parent < 0) & usable), p.LONGEST_GAP)
        distance = np.sqrt(squares(self.position[start] - self.position[end]))
        reach, apart = p.GAP_STEPS * self.step[start] * np.sqrt(gap), self.spacing[start]
        if surely:
            limit = np.minimum(reach, p.SURE_GAP * apart)
        else:
            limit = np.minimum(p.LIKELY_GAP * apart + reach / 2, p.WIDEST_GAP * apart)
        near = open_ended[end] & usable[end] & (distance < limit)
        start, end = start[near], end[near]
        kept = greedy(distance[near] + p.GAP_STEPS * self.step[start] * gap[near], start, ~end)
        self.parent[start[kept]] = end[kept]

    def restore_divisions(self) -> None:
        """Make a track that starts from nothing the sister of one that leaves the same place the other way."""
        count, successor, position = self.successors, self.successor, self.position
        orphans = np.flatnonzero((self.parent < 0) & (count > 0))
        start, mother, gap = self.earlier(orphans, p.LONGEST_GAP, p.MOTHER_CANDIDATES)
        # The sister goes on from the mother or, if the mother's track has ended, is an orphan too.
        linked = np.flatnonzero(count[mother] == 1)
        ended = np.flatnonzero((count[mother] == 0) & (self.parent[mother] >= 0))
        ended = ended[np.argsort(mother[ended], kind="stable")]
        which, twin = spans(np.searchsorted(mother[ended], mother[ended]), np.arange(len(ended)))
        sister = np.concatenate([successor[mother[linked]], start[ended[twin]]])
        start, mother, gap = (
            column[np.concatenate([linked, ended[which]])] for column in (start, mother, gap)
        )
        level = sister
        for _ in range(p.LONGEST_GAP):
            level = np.where(
                (self.index[level] < self.index[start]) & (count[level] == 1), successor[level], level
            )
        one, other = position[start] - position[mother], position[level] - position[mother]
        step = self.step[start]
        error, leap, apart = (np.sqrt(squares(vector)) for vector in ((one + other) / 2, other, one - other))
        near = np.flatnonzero(
            error < np.minimum(p.MIDPOINT_SHARE * apart + step, p.FARTHEST_MIDPOINT * self.spacing[start])
        )
        # A division also explains the leap in the sister's track.
        cost = error - p.LEAP_CREDIT * np.minimum(leap, apart / 2) + p.DIVISION_GAP_STEPS * step * gap
        # Where another track would do nearly as well, the other embryos are the better judge.
        likeliest, runner_up = np.zeros(len(count), int), np.full(len(count), np.inf)
        best = best_of(start, -cost)
        likeliest[start[best]] = level[best]
        alternative = level != likeliest[start]
        np.minimum.at(runner_up, start[alternative], cost[alternative])
        near = near[cost[near] + p.MOTHER_LEAD * self.spacing[start[near]] < runner_up[start[near]]]
        kept = near[greedy(cost[near], start[near], sister[near], ~mother[near])]
        self.parent[start[kept]] = self.parent[sister[kept]] = mother[kept]
