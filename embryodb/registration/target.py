"""What a target embryo looks like at one moment: the cells that may be there, where, and how they vary."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree
from scipy.special import ndtr

from embryodb.lineage import Lineage
from embryodb.lineage.model import Floats, Ints

FEWEST_CELLS = 6  # in a frame that can be matched
RARE = 0.004  # a cell less likely than this to be alive is no candidate
TIMING = 0.055  # SD of a division's time between two embryos of one stage, in cell cycles
AGO = (0, 0.15, 0.3)  # when members are sampled, in cell cycles before the moment
# Where one embryo's cell is over a stretch of time says more about another's than where it is just now.
# These are offsets in cell cycles, and their weights.
LAGS = np.array([-0.8, -0.5, -0.3, -0.15, -0.05, 0.05, 0.15, 0.3, 0.55])
LAG_WEIGHTS = np.array([0.06, 0.07, 0.1, 0.11, 0.12, 0.13, 0.15, 0.13, 0.13])


@dataclass(frozen=True)
class Member:
    """One of the embryos behind a canonical target, with its times on the target's clock."""

    lineage: Lineage
    cell: Ints  # its cell for each of the target's cells, or -1


@dataclass(frozen=True)
class Template:
    """The candidate cells of one moment, in pre-order. A mother and her daughters may both be candidates.

    Lengths are in units of the spacing of nuclei, from `centre`.
    """

    index: int  # into the target's frames
    cell: Ints
    mother: Ints  # the mother's place among the candidates, or -1
    born: Floats  # the probability of having been born
    ended: Floats  # and, if so, of having divided or gone
    presence: Floats  # the share of embryos that have the cell at all
    ancestors: Ints  # (generations, m), the mother first; a root stands for its own ancestors
    centre: Floats
    spacing: float
    mean: Floats  # (m, 3)
    room: Floats  # the local spacing
    drift: Floats  # (m, 3): the movement in one SD of timing
    wander: Floats
    settling: Floats
    deviations: Floats  # (k, m, 3): how members differ from the mean, now and shortly before
    members: int
    contacts: sparse.csr_array | None  # (m, m): 1 for candidates that would touch

    @property
    def trust(self) -> float:
        """How far the members' covariance can be relied on, from 0 to 1."""
        return self.members / (self.members + 4)

    def place_of(self, cell: Ints) -> Ints:
        """Where the target's cells are among the candidates, or -1."""
        place = np.searchsorted(self.cell, cell).clip(max=len(self.cell) - 1)
        return np.where(self.cell[place] == cell, place, -1)

    @cached_property
    def weight(self) -> Floats:
        """The probability that each candidate is there."""
        return self.born * (1 - self.ended) * self.presence


class Target:
    """A live, fixed or canonical embryo to register onto."""

    def __init__(self, lineage: Lineage, members: Sequence[Member] = (), presence: Floats | None = None):
        self.lineage, self.members = lineage, members
        cells, time = lineage.cells, lineage.time
        self.presence = np.ones(len(cells)) if presence is None else presence
        index = np.searchsorted(lineage.frames, lineage.frame)
        self.counts = np.bincount(index, self.presence[lineage.cell], len(lineage.frames))
        self.usable = np.flatnonzero(self.counts >= min(FEWEST_CELLS, self.counts.max()))
        edges = np.r_[-np.inf, (lineage.times[1:] + lineage.times[:-1]) / 2, np.inf]
        edges[: index.min() + 1], edges[index.max() + 1 :] = -np.inf, np.inf
        self._end = edges[index[cells.last_row] + 1]
        self._birth = np.where(cells.parent < 0, edges[index[cells.first_row]], self._end[cells.parent])
        whole = (cells.parent >= 0) & (cells.fate == "division")
        self._cycles = time[cells.last_row[whole]], (self._end - self._birth)[whole]
        self._step = float(np.median(np.diff(lineage.times))) if len(lineage.times) > 1 else 1.0
        self._readers = [_Reader(each) for each in (lineage, *(member.lineage for member in members))]

    def cycle(self, index: int) -> float:
        """The typical length of the cell cycles that end near a frame: the unit of developmental time."""
        ends, lengths = self._cycles
        if len(ends) < 4:
            return 10 * self._step
        nearest = np.argsort(np.abs(ends - self.lineage.times[index]), kind="stable")
        return float(np.median(lengths[nearest[: max(4, int(self.counts[index] / 2))]]))

    def nearest(self, time: float) -> int:
        """The index of the usable frame nearest to a time."""
        return int(self.usable[np.abs(self.lineage.times[self.usable] - time).argmin()])

    def beside(self, index: int, step: float) -> set[int]:
        """The usable frames about a step of time before and after one, or else the next ones."""
        away = self.lineage.times[self.usable] - self.lineage.times[index]
        sides = (
            self.usable[side][np.abs(np.abs(away[side]) - step).argsort()[:1]]
            for side in (away < 0, away > 0)
        )
        return set(np.concatenate(list(sides)).tolist())

    def places(self, cell: Ints, index: int) -> Floats:
        """Where cells are in a frame or, if not alive then, at the nearest moment of their lives."""
        return self.lineage.position[self.rows(cell, index)]

    def rows(self, cell: Ints, index: int) -> Ints:
        """The nuclei that `places` reads."""
        return self._readers[0].rows(cell, self.lineage.times[index])

    def template(self, index: int) -> Template:
        """The candidates at the frame `lineage.frames[index]`."""
        cells, now, cycle = self.lineage.cells, self.lineage.times[index], self.cycle(index)
        spread = max(TIMING * cycle, self._step / 2) * (1 if self.members else 1.4)
        born, ended = (_passed((now - moment) / spread) for moment in (self._birth, self._end))
        # A track that starts or stops without a division is there or not: only divisions vary in time.
        born = np.where(cells.parent < 0, self._birth < now, born)
        ended = np.where(cells.fate == "loss", self._end < now, ended)
        cell = np.flatnonzero((born > RARE) & (ended < 1 - RARE))
        place = np.full(len(cells) + 1, -1)
        place[cell] = np.arange(len(cell))
        ancestors = [cell]
        for _ in range(4):
            above = cells.parent[ancestors[-1]]
            ancestors.append(np.where(above < 0, ancestors[-1], above))
        weight = (born - ended)[cell].clip(1e-3)

        own = self._readers[0]
        mean = own.at(cell, now)
        wander = np.array([_aligned(own.along(cell, now + lag * cycle), mean, weight) for lag in LAGS]) - mean
        settling = np.tensordot(LAG_WEIGHTS, wander, 1)
        drift = (own.at(cell, now + spread) - own.at(cell, now - spread)) / 2
        now_and_before = [
            self._members_at(cell, now - ago * cycle, weight) for ago in AGO[: len(self.usable)]
        ]
        if len(now_and_before[0][1]):
            mean = now_and_before[0][0]
        mean = mean + settling * 0.85 / max(len(now_and_before[0][1]), 1) ** 0.7
        likely = weight >= min(0.5, np.median(weight))
        reach = KDTree(mean[likely]).query(mean, [2, 3, 4])[0].mean(axis=1)
        spacing = float(np.median(reach)) / 1.15
        centre = np.average(mean, axis=0, weights=weight)
        return Template(
            index=index,
            cell=cell,
            mother=place[cells.parent[cell]],
            born=born[cell],
            ended=np.minimum(ended[cell] / born[cell], 1 - RARE),
            presence=self.presence[cell],
            ancestors=np.array(ancestors[1:]),
            centre=centre,
            spacing=spacing,
            mean=(mean - centre) / spacing,
            room=np.clip(reach / np.median(reach), 0.5, 3),
            drift=drift / spacing,
            wander=(wander - settling) * np.sqrt(LAG_WEIGHTS)[:, None, None] / spacing,
            settling=settling / spacing,
            deviations=np.concatenate([found for _, found in now_and_before]) / spacing,
            members=len(now_and_before[0][1]),
            contacts=self._contacts(index, cell),
        )

    def contact_rows(self, index: int) -> Ints:
        """The pairs of nuclei whose cells touch in a frame."""
        rows = self.lineage.contacts.rows if self.lineage.contacts else np.zeros((0, 2), int)
        return rows[self.lineage.frame[rows[:, 0]] == self.lineage.frames[index]]

    def _contacts(self, index: int, cell: Ints) -> sparse.csr_array | None:
        """The contacts of a frame, passed on to the mothers and daughters of the cells in it."""
        lineage, parent = self.lineage, self.lineage.cells.parent
        ends = lineage.cell[self.contact_rows(index)].T
        if not ends.size:
            return None
        shape, child = (len(parent),) * 2, np.flatnonzero(parent >= 0)
        touching = sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), shape)
        down = sparse.csr_array((np.ones(len(child)), (child, parent[child])), shape)
        kin = (sparse.eye_array(len(parent)) + down + down.T).tocsr()[cell]
        return (kin @ (touching + touching.T) @ kin.T + down[cell] @ down[cell].T).sign()

    def _members_at(self, cell: Ints, time: float, weight: Floats) -> tuple[Floats, Floats]:
        """The mean position of cells in the members filmed at a time, and each one's deviation from it."""
        guide = self._readers[0].at(cell, time)
        aligned = []
        for member, reader in zip(self.members, self._readers[1:], strict=True):
            has = member.cell[cell] >= 0
            filmed = reader.first - 2 * self._step <= time <= reader.last + 2 * self._step
            if filmed and has.sum() >= 8 and weight[has].sum() > weight.sum() / 2:
                aligned.append(np.full(guide.shape, np.nan))
                aligned[-1][has] = _aligned(reader.at(member.cell[cell[has]], time), guide[has], weight[has])
        if len(aligned) < 2:
            return guide, np.zeros((0, *guide.shape))
        found = np.array(aligned)
        known = np.isfinite(found)
        count = known.sum(axis=0)
        mean = np.where(count > 0, np.nansum(found, axis=0) / count.clip(1), guide)
        return mean, np.where(known, found - mean, 0) * np.sqrt(len(found) / (count - 1).clip(1))


def _aligned(points: Floats, guide: Floats, weight: Floats) -> Floats:
    """Points after the affine map that brings them closest to a guide."""
    design = np.c_[points - points.mean(axis=0), np.ones(len(points))]
    weighted = design.T * weight
    return design @ np.linalg.lstsq(weighted @ design, weighted @ guide)[0]


def _passed(lead: Floats) -> Floats:
    """The probability that a division due `lead` SDs ago has happened. A few are far off their time."""
    return 0.9 * ndtr(lead) + 0.1 * ndtr(lead / 2.2)


class _Reader:
    """Looks up where cells are at a time or, if they are not alive then, at the nearest moment of life."""

    def __init__(self, lineage: Lineage):
        self.lineage = lineage
        self.first, self.last = float(lineage.times[0]), float(lineage.times[-1])
        self._stride = len(lineage.frames)
        self._keys = lineage.cell.astype(np.int64) * self._stride + np.searchsorted(
            lineage.frames, lineage.frame
        )

    def rows(self, cell: Ints, time: float) -> Ints:
        wanted = cell.astype(np.int64) * self._stride + np.abs(self.lineage.times - time).argmin()
        return np.minimum(np.searchsorted(self._keys, wanted), self.lineage.cells.start[cell + 1] - 1)

    def at(self, cell: Ints, time: float) -> Floats:
        return self.lineage.position[self.rows(cell, time)]

    def along(self, cell: Ints, time: float) -> Floats:
        """Like `at`, but an unborn cell moves with its mother, and a divided one with its daughters."""
        cells, position = self.lineage.cells, self.lineage.position
        found, born = self.at(cell, time), self.lineage.time[cells.first_row[cell]]
        early = (born > time) & (cells.parent[cell] >= 0)
        mother = cells.parent[cell[early]]
        found[early] += self.at(mother, time) - position[cells.last_row[mother]]
        late = (self.lineage.time[cells.last_row[cell]] < time) & (cells.fate[cell] == "division")
        eldest = cell[late] + 1
        second = np.where(
            cells.subtree_end[eldest] < cells.subtree_end[cell[late]], cells.subtree_end[eldest], eldest
        )
        found[late] = (self.at(eldest, time) + self.at(second, time)) / 2
        return found
