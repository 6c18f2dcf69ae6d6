"""Repair one embryo's tracks from its own motion, before it is compared with others.

From one frame to the next a nucleus moves much less than the distance to its neighbours, and the middle
of two new sisters is where their mother was. The repairs serve the match only: the specimen stays as it is.
"""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.spatial import KDTree

from embryodb.core.arrays import best_of, filled, means, spans, sums
from embryodb.core.forest import child_counts, end_children
from embryodb.core.geometry import moved, spacing_of, squares
from embryodb.core.graphs import greedy
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Floats, Ints, Lineage
from embryodb.pooling.alignment import stabilisation
from embryodb.pooling.tree import NEIGHBOUR

LONGEST_GAP = 4  # frames; across a longer one, the match to the other embryos finds a track's place


@dataclass(frozen=True)
class Repaired:
    """A lineage with repaired links that neither drifts nor turns. `lineage.nucleus` is the row in `original`."""

    original: Lineage
    lineage: Lineage
    stabilisation: Floats  # for each of `lineage.frames`, from the original's space


def repair(lineage: Lineage) -> Repaired:
    """Undo swapped links, close gaps, restore divisions and drop false detections."""
    frames, moment = np.unique(lineage.frame, return_inverse=True)
    steady = stabilisation(lineage.position, moment, lineage.predecessor, len(frames))
    tracks = _Tracks(moved(steady[moment], lineage.position), moment, lineage.predecessor.copy())
    tracks.cut()
    tracks.unswap()
    tracks.join(surely=True)
    tracks.join(surely=False)
    tracks.branch()
    times = lineage.times[np.searchsorted(lineage.frames, frames)]

    def built(rows: Ints) -> Lineage:
        index = np.full(len(lineage) + 1, -1)
        index[rows] = np.arange(len(rows))
        return build_lineage(
            frame=lineage.frame[rows],
            position=tracks.position[rows],
            parent=index[tracks.parent[rows]],
            ids=rows,
            dies=lineage.cells.fate[lineage.cell[rows]] == "death" if "death" in lineage.cells.fate else None,
            frame_times=dict(zip(frames.tolist(), times.tolist(), strict=True)),
        )

    whole = built(np.arange(len(lineage)))
    false = _false_cells(whole)
    if false.any() and not false.all():
        whole = built(whole.nucleus[~false[whole.cell]])
    return Repaired(lineage, whole, steady)


def _false_cells(lineage: Lineage) -> np.ndarray:
    """Brief tracks that lead nowhere: on their own, or as the only such daughter of a cell."""
    cells, length = lineage.cells, np.diff(lineage.cells.start)
    divides = cells.fate == "division"
    longest = max(1, 0.1 * np.median(length[divides])) if divides.any() else 1
    brief = (length <= longest) & ((cells.fate == "loss") | ((cells.fate == "end") & (cells.parent < 0)))
    lasting = np.bincount(cells.parent[~brief] + 1, minlength=len(cells) + 1)
    return brief & (lasting[cells.parent + 1] > 0)


class _Tracks:
    """Nuclei and their links, which the methods change."""

    def __init__(self, position: Floats, moment: Ints, parent: Ints) -> None:
        self.position, self.moment, self.parent = position, moment, parent
        count = int(moment.max()) + 1
        sampled = np.unique(np.linspace(0, count - 1, 12).astype(int))
        spacings = np.array([spacing_of(position[moment == at], NEIGHBOUR) for at in sampled])
        spacing = filled(np.arange(count), sampled, spacings)
        rows = np.flatnonzero(parent >= 0)
        length = np.sqrt(squares(position[rows] - position[parent[rows]]))
        steps = means(moment[rows], np.minimum(length, spacing[moment[rows]]), count)
        step = uniform_filter1d(filled(np.arange(count), np.arange(count), steps), 5)
        self.spacing, self.step = spacing[moment], np.maximum(step, 0.02 * spacing)[moment]
        self._apart = 4 * np.ptp(position) + 1
        self._index = KDTree(np.column_stack([position, moment * self._apart]), balanced_tree=False)

    @property
    def successors(self) -> Ints:
        return child_counts(self.parent)

    @property
    def successor(self) -> Ints:
        """One successor of each nucleus, or -1."""
        return end_children(self.parent)[:, 1]

    def earlier(self, rows: Ints, frames: int, nearest: int = 4) -> tuple[Ints, Ints, Ints]:
        """The nearest few nuclei in each of the frames before: (row, earlier row, frames between)."""
        row, gap = np.repeat(rows, frames), np.tile(np.arange(1, frames + 1), len(rows))
        places = np.column_stack([self.position[row], (self.moment[row] - gap) * self._apart])
        found = self._index.query(places, nearest, distance_upper_bound=self._apart / 2)[1]
        which, rank = np.nonzero(found < len(self.parent))
        return row[which], found[which, rank], gap[which]

    def cut(self) -> None:
        """Remove links that leap over several neighbours in one frame, or to a daughter seen only once."""
        farthest = np.maximum(2 * self.spacing, 6 * self.step)
        leap = squares(self.position - self.position[self.parent]) > farthest**2
        count = self.successors
        spur = (count == 0) & (count[self.parent] > 1) & (self.moment < self.moment.max())
        self.parent[spur | leap & (self.moment - self.moment[self.parent] == 1)] = -1

    def unswap(self) -> None:
        """Exchange two links, or move one to a track's end, where that removes a jump."""
        position, parent, count = self.position, self.parent, self.successors
        linked = np.flatnonzero(parent >= 0)
        share = 1 / np.maximum(count, 1)[:, None]
        jump = sums(parent[linked], position[linked] - position[parent[linked]], len(parent)) * share
        error = squares(jump)
        suspects = linked[error[parent[linked]] > (2 * self.step[linked]) ** 2]
        one, new, _ = self.earlier(suspects, 1)
        one, new, other = np.tile(one, 2), np.tile(new, 2), end_children(parent)[new].T.ravel()
        old, change = parent[one], position[other] - position[one]
        before = error[old] + error[new]
        swapped = squares(jump[old] + change * share[old]) + squares(jump[new] - change * share[new])
        after = np.where(other < 0, 3 * squares(position[one] - position[new]), swapped)
        lengths = [
            squares(position[a] - position[b])
            for a, b in ((one, old), (other, new), (one, new), (other, old))
        ]
        shorter = (other < 0) | (lengths[2] + lengths[3] < lengths[0] + lengths[1])
        better = shorter & (after < 0.4 * before) & (self.moment[old] == self.moment[new])
        kept = np.flatnonzero(better)[greedy((after - before)[better], old[better], new[better])]
        parent[one[kept]] = new[kept]
        kept = kept[other[kept] >= 0]
        parent[other[kept]] = old[kept]

    def join(self, surely: bool) -> None:
        """Link starts to ends: first the very near ones, then, lone nuclei aside, the fairly near."""
        open_ended = self.successors == 0
        usable = surely | ~open_ended | (self.parent >= 0)
        start, end, gap = self.earlier(np.flatnonzero((self.parent < 0) & usable), LONGEST_GAP)
        distance = np.sqrt(squares(self.position[start] - self.position[end]))
        reach, spacing = 2 * self.step[start] * np.sqrt(gap), self.spacing[start]
        limit = np.minimum(reach, 0.4 * spacing) if surely else np.minimum(0.5 * spacing + reach / 2, spacing)
        near = open_ended[end] & usable[end] & (distance < limit)
        start, end = start[near], end[near]
        kept = greedy(distance[near] + 2 * self.step[start] * gap[near], start, ~end)
        self.parent[start[kept]] = end[kept]

    def branch(self) -> None:
        """Make a track that starts from nothing the sister of one that leaves the same place the other way."""
        count, successor, position = self.successors, self.successor, self.position
        start, mother, gap = self.earlier(np.flatnonzero((self.parent < 0) & (count > 0)), LONGEST_GAP, 10)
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
        for _ in range(LONGEST_GAP):
            level = np.where(
                (self.moment[level] < self.moment[start]) & (count[level] == 1), successor[level], level
            )
        one, other = position[start] - position[mother], position[level] - position[mother]
        step = self.step[start]
        error, leap, apart = (np.sqrt(squares(vector)) for vector in ((one + other) / 2, other, one - other))
        near = np.flatnonzero(error < np.minimum(0.25 * apart + step, 0.7 * self.spacing[start]))
        # A division also explains the leap in the sister's track.
        cost = error - 0.8 * np.minimum(leap, apart / 2) + 0.6 * step * gap
        # Where another track would do nearly as well, the other embryos are the better judge.
        likeliest, runner_up = np.zeros(len(count), int), np.full(len(count), np.inf)
        best = best_of(start, -cost)
        likeliest[start[best]] = level[best]
        alternative = level != likeliest[start]
        np.minimum.at(runner_up, start[alternative], cost[alternative])
        near = near[cost[near] + 0.15 * self.spacing[start[near]] < runner_up[start[near]]]
        kept = near[greedy(cost[near], start[near], sister[near], ~mother[near])]
        self.parent[start[kept]] = self.parent[sister[kept]] = mother[kept]
