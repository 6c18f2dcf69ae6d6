"""A live, fixed or canonical embryo to register onto, which gives a template for each of its frames."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree
from scipy.special import ndtr

from embryodb.core.lineage import Floats, Ints, Lineage
from embryodb.registration.template import Template
from embryodb.registration.trajectories import Trajectories, aligned, along

FEWEST_CELLS = 6  # in a frame that can be matched
RARE = 0.004  # a cell less likely than this to be alive is no candidate
# Times are in cell cycles, so that they suit any species, temperature and frame rate.
TIMING = 0.055  # the SD of a division's time between embryos of one stage
AGO = (0, 0.15, 0.3)  # when members are sampled for their variation
# Where one embryo's cell is over a stretch of time says more about another's than where it is just now.
LAGS = np.array([-0.8, -0.5, -0.3, -0.15, -0.05, 0.05, 0.15, 0.3, 0.55])
LAG_WEIGHTS = np.array([0.06, 0.07, 0.1, 0.11, 0.12, 0.13, 0.15, 0.13, 0.13])


@dataclass(frozen=True)
class Member:
    """One of the embryos behind a canonical target, with its times on the target's clock."""

    lineage: Lineage
    cell: Ints  # its cell for each of the target's cells, or -1


class Target:
    """Frames are given by their index in `lineage.frames`. `presence` is each cell's share of embryos."""

    def __init__(self, lineage: Lineage, members: Sequence[Member] = (), presence: Floats | None = None):
        cells, times = lineage.cells, lineage.times
        self.lineage, self.members = lineage, members
        self.presence = np.ones(len(cells)) if presence is None else presence.clip(0.02, 1)
        index = np.searchsorted(lineage.frames, lineage.frame)
        self.counts = np.bincount(index, self.presence[lineage.cell], len(times))
        # Where tracking fades out, frames would pass for those of a younger embryo.
        reached = np.maximum.accumulate(np.minimum(self.counts, np.r_[0, self.counts[:-1]]))
        self.usable = np.flatnonzero(
            self.counts >= np.maximum(0.6 * reached, min(FEWEST_CELLS, self.counts.max()))
        )
        edges = np.r_[-np.inf, (times[1:] + times[:-1]) / 2, np.inf]
        edges[: index.min() + 1], edges[index.max() + 1 :] = -np.inf, np.inf
        self._end = edges[index[cells.last_row] + 1]
        self._birth = np.where(cells.parent < 0, edges[index[cells.first_row]], self._end[cells.parent])
        self._divides, self._lost = cells.fate == "division", cells.fate == "loss"
        self._step = float(np.median(np.diff(times))) if len(times) > 1 else 1.0
        self._own = Trajectories([lineage])
        if members:
            self._theirs = Trajectories([member.lineage for member in members])
            self._their_cells = np.array([member.cell for member in members])
            self._filmed = np.array([member.lineage.times[[0, -1]] for member in members])

    def cycle(self, index: int) -> float:
        """The typical length of the cell cycles that end near a frame: the unit of developmental time."""
        whole = np.flatnonzero(self._divides & (self.lineage.cells.parent >= 0))
        if len(whole) < 4:
            return 10 * self._step
        order = np.argsort(np.abs(self._end[whole] - self.lineage.times[index]), kind="stable")
        nearest = whole[order[: max(4, int(self.counts[index] / 2))]]
        return float(np.median(self._end[nearest] - self._birth[nearest]))

    def nearest(self, time: float) -> int:
        """The usable frame nearest to a time."""
        return int(self.usable[np.abs(self.lineage.times[self.usable] - time).argmin()])

    def beside(self, index: int, step: float) -> set[int]:
        """The usable frames about a step of time before and after one, or else the next ones."""
        away = self.lineage.times[self.usable] - self.lineage.times[index]
        miss = np.abs(np.abs(away) - step)
        return {int(self.usable[side][miss[side].argmin()]) for side in (away < 0, away > 0) if side.any()}

    def rows(self, cell: Ints, index: int) -> Ints:
        """The nuclei of cells in a frame or, if they are not alive then, at the nearest moment of life."""
        return self._own.rows(cell, self.lineage.times[index])[0]

    def places(self, cell: Ints, index: int) -> Floats:
        return self.lineage.position[self.rows(cell, index)]

    def contact_rows(self, index: int) -> Ints:
        """The pairs of nuclei whose cells touch in a frame."""
        rows = self.lineage.contacts.rows if self.lineage.contacts else np.zeros((0, 2), int)
        return rows[self.lineage.frame[rows[:, 0]] == self.lineage.frames[index]]

    def template(self, index: int) -> Template:
        lineage, cells = self.lineage, self.lineage.cells
        now, cycle = lineage.times[index], self.cycle(index)
        spread = max(TIMING * cycle, self._step / 2) * (1 if self.members else 1.7)
        # A track that starts or is lost is there or not: only divisions and deaths vary in time.
        born = np.where(cells.parent < 0, self._birth < now, _passed((now - self._birth) / spread))
        ended = np.where(self._lost, self._end < now, _passed((now - self._end) / spread))
        cell = np.flatnonzero((born > RARE) & (ended < 1 - RARE))
        weight = (born - ended)[cell].clip(1e-3)
        place = np.full(len(cells) + 1, -1)
        place[cell] = np.arange(len(cell))
        ancestors = [cell]
        for _ in range(4):
            above = cells.parent[ancestors[-1]]
            ancestors.append(np.where(above < 0, ancestors[-1], above))

        here = self.places(cell, index)
        wander = np.zeros((len(LAGS), *here.shape))
        if len(self.usable) > 1:
            paths = np.array([along(lineage, self._own, cell, now + lag * cycle) for lag in LAGS])
            wander = aligned(paths, here, weight) - here
        settling = np.tensordot(LAG_WEIGHTS, wander, 1)
        sampled = [self._members_at(cell, now - ago * cycle, weight) for ago in AGO[: len(self.usable)]]
        mean, members = sampled[0][0], len(sampled[0][1])
        mean = mean + 0.85 * settling / max(members, 1) ** 0.7
        deviations = np.concatenate([each for _, each in sampled])

        likely = mean[weight >= min(0.5, np.median(weight))]
        reach = KDTree(likely).query(mean, [2, 3, min(4, len(likely))])[0].mean(axis=1)
        spacing, centre = float(np.median(reach)) / 1.15, np.average(mean, axis=0, weights=weight)
        return Template(
            index=index,
            cell=cell,
            mother=place[cells.parent[cell]],
            subtree_end=np.searchsorted(cell, cells.subtree_end[cell]),
            born=born[cell],
            ended=np.minimum(ended[cell] / born[cell], 1 - RARE),
            presence=self.presence[cell],
            ancestors=np.array(ancestors[1:]),
            centre=centre,
            spacing=spacing,
            mean=(mean - centre) / spacing,
            room=np.clip(reach / np.median(reach), 0.5, 3),
            drift=(self._own.at(cell, now + spread) - self._own.at(cell, now - spread))[0] / 2 / spacing,
            settling=settling / spacing,
            wander=(wander - settling) * np.sqrt(LAG_WEIGHTS)[:, None, None] / spacing,
            deviations=deviations / np.sqrt(max(len(deviations), 1)) / spacing,
            members=members,
            contacts=self._contacts(index, cell),
        )

    def _members_at(self, cell: Ints, time: float, weight: Floats) -> tuple[Floats, Floats]:
        """The mean position of cells in the members filmed at a time, and each one's deviation from it."""
        guide = self._own.at(cell, time)[0]
        if self.members:
            own = self._their_cells[:, cell]
            has = (own >= 0) * weight
            filmed = (np.abs(time - np.clip(time, *self._filmed.T)) <= 2 * self._step) & (
                has.sum(axis=1) > weight.sum() / 2
            )
        if not self.members or filmed.sum() < 2:
            return guide, np.zeros((0, *guide.shape))
        found = aligned(self._theirs.at(own.clip(0), time)[filmed], guide, has[filmed])
        known = has[filmed, :, None] > 0
        count = known.sum(axis=0)
        mean = np.where(count > 0, (found * known).sum(axis=0) / count.clip(1), guide)
        return mean, (found - mean) * known * np.sqrt(len(found) / (count - 1).clip(1))

    def _contacts(self, index: int, cell: Ints) -> sparse.csr_array | None:
        """The contacts of a frame, passed on to the mothers and daughters of the cells in it."""
        parent, ends = self.lineage.cells.parent, self.lineage.cell[self.contact_rows(index)].T
        if not ends.size:
            return None
        shape, child = (len(parent),) * 2, np.flatnonzero(parent >= 0)
        touching = sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), shape)
        down = sparse.csr_array((np.ones(len(child)), (child, parent[child])), shape)
        kin = (sparse.eye_array(len(parent)) + down + down.T).tocsr()[cell]
        return (kin @ (touching + touching.T) @ kin.T + down[cell] @ down[cell].T).sign()


def _passed(lead: Floats) -> Floats:
    """The probability that a division due `lead` SDs ago has happened. A few are far off their time."""
    return 0.9 * ndtr(lead) + 0.1 * ndtr(lead / 2.2)
