"""What a target embryo looks like in one frame: the cells that may be there, where, and how they vary."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree
from scipy.special import ndtr

from embryodb.core.arrays import Floats, Ints
from embryodb.core.lineage import Lineage
from embryodb.core.neighbours import SPACING_NEIGHBOURS, local_spacing
from embryodb.registration import parameters as tuned
from embryodb.registration.summary import Summary, affinely_aligned


@dataclass(frozen=True, eq=False)
class Template:
    """The candidate cells of one frame, in pre-order. A mother and her daughters may both be candidates.

    Positions are measured from `centre`, in units of `spacing`. A stack of factors (k, m, 3) stands for the
    covariance that is the sum of their outer products.
    """

    index: int  # into the target's frames
    component: int | None  # of the summary's mixture; None for all members alike
    cell: Ints
    mother: Ints  # the mother's place among the candidates, or -1
    subtree_end: Ints  # the place after its last descendant
    born: Floats  # the probability of having been born
    ended: Floats  # and, if so, of having divided or gone
    presence: Floats  # the share of embryos that have the cell at all
    ancestors: Ints  # (generations, m), the mother first; a root stands for its own ancestors
    centre: Floats
    spacing: float
    mean: Floats  # (m, 3)
    local_spacing: Floats
    factors: dict[str, Floats]  # stacks, by the names that the covariance's terms use
    members: float  # how many were filmed at this stage, each by its weight
    contacts: sparse.csr_array | None  # (m, m): 1 for candidates that would touch

    @cached_property
    def weight(self) -> Floats:
        """The probability that each candidate is there."""
        return self.born * (1 - self.ended) * self.presence

    @property
    def reliability(self) -> float:
        """How far the members' covariance can be relied on, from 0 to 1."""
        return self.members / (self.members + tuned.HALF_RELIABLE)

    def place_of(self, cell: Ints) -> Ints:
        """Where the target's cells are among the candidates, or -1."""
        place = np.searchsorted(self.cell, cell).clip(max=len(self.cell) - 1)
        return np.where(self.cell[place] == cell, place, -1)


class Target:
    """A live, fixed or canonical embryo to register onto. Frames are given by their index in `lineage.frames`.

    Args:
        summary: Of its members, if it has any.
        presence: Each cell's share of embryos.
    """

    def __init__(self, lineage: Lineage, summary: Summary | None = None, presence: Floats | None = None):
        self.lineage, self.summary = lineage, summary
        self.presence = np.ones(len(lineage.cells)) if presence is None else presence.clip(tuned.RAREST, 1)
        self.counts = np.bincount(lineage.frame_index, self.presence[lineage.cell], len(lineage.times))
        self.cycle = lineage.cycle_length(lineage.times)
        # Where tracking fades out, frames would pass for those of a younger embryo.
        reached = np.maximum.accumulate(np.minimum(self.counts, np.r_[0, self.counts[:-1]]))
        least = np.maximum(tuned.FADED * reached, min(tuned.FEWEST_CELLS, self.counts.max()))
        self.usable = np.flatnonzero(self.counts >= least)

    def nearest(self, time: float) -> int:
        """The usable frame nearest to a time."""
        return int(self.usable[np.abs(self.lineage.times[self.usable] - time).argmin()])

    def beside(self, index: int, cycles: float) -> set[int]:
        """The usable frames about so many cell cycles before and after one, or else the next ones."""
        away = self.lineage.times[self.usable] - self.lineage.times[index]
        miss = np.abs(np.abs(away) - cycles * self.cycle[index])
        return {int(self.usable[side][miss[side].argmin()]) for side in (away < 0, away > 0) if side.any()}

    def components(self, index: int) -> list[int | None]:
        """None, for all members alike, and the mixture's components if several were filmed at a frame."""
        if self.summary is None:
            return [None]
        sizes = self.summary.sizes[np.abs(self.summary.times - self.lineage.times[index]).argmin()]
        return [None, *np.flatnonzero(sizes).tolist()] if np.count_nonzero(sizes) > 1 else [None]

    def rows(self, cell: Ints, index: int) -> Ints:
        """The nuclei of cells in a frame or, if they are not alive then, the nearest in time."""
        return self.lineage.rows_at_time(cell, self.lineage.times[index])

    def places(self, cell: Ints, index: int) -> Floats:
        return self.lineage.position[self.rows(cell, index)]

    def contact_rows(self, index: int) -> Ints:
        """The pairs of nuclei whose cells touch in a frame."""
        rows = self.lineage.contacts.rows if self.lineage.contacts else np.zeros((0, 2), int)
        return rows[self.lineage.frame_index[rows[:, 0]] == index]

    def template(self, index: int, component: int | None = None) -> Template:
        lineage, cells = self.lineage, self.lineage.cells
        now, cycle = lineage.times[index], self.cycle[index]
        born, ended = self._lives(index)
        cell = np.flatnonzero((born > tuned.RARE) & (ended < 1 - tuned.RARE))
        born, ended = born[cell], np.minimum(ended[cell] / born[cell], 1 - tuned.RARE)
        weight = born * (1 - ended)
        place = np.full(len(cells) + 1, -1)
        place[cell] = np.arange(len(cell))
        ancestors = [cell]
        for _ in range(tuned.KIN_GENERATIONS):
            above = cells.parent[ancestors[-1]]
            ancestors.append(np.where(above < 0, ancestors[-1], above))

        here = self.places(cell, index)
        offset, members, factors = self._from_members(cell, index, component)
        if len(self.usable) > 1:
            paths = self._followed(*np.meshgrid(cell, now + np.array(tuned.LAGS) * cycle))
            movement = affinely_aligned(paths, here, weight) - here
            smoothing = movement.mean(axis=0)
            offset = offset + tuned.SMOOTHING * smoothing / max(members, 1)
            later, earlier = (self._at(cell, now + side * tuned.VELOCITY_LAG * cycle) for side in (1, -1))
            factors |= {
                "velocity": (later - earlier)[None] / 2,
                "movement": (movement - smoothing) / np.sqrt(len(movement)),
            }

        mean = here + offset
        likely = mean[weight >= min(0.5, np.median(weight))]
        local = local_spacing(KDTree(likely).query(mean, range(2, SPACING_NEIGHBOURS + 2))[0])
        spacing, centre = float(np.nanmedian(local)), np.average(mean, axis=0, weights=weight)
        return Template(
            index=index,
            component=component,
            cell=cell,
            mother=place[cells.parent[cell]],
            subtree_end=np.searchsorted(cell, cells.subtree_end[cell]),
            born=born,
            ended=ended,
            presence=self.presence[cell],
            ancestors=np.array(ancestors[1:]),
            centre=centre,
            spacing=spacing,
            mean=(mean - centre) / spacing,
            local_spacing=np.clip(np.nan_to_num(local / spacing), *tuned.LOCAL_SPACING_RANGE),
            factors={name: stack / spacing for name, stack in factors.items()},
            members=members,
            contacts=self._contacts(index, cell),
        )

    @cached_property
    def _ends(self) -> tuple[Floats, Floats]:
        """When each cell is due to divide or to be gone, and the SD of that."""
        lineage, end = self.lineage, self.lineage.lifetimes[1]
        step = float(np.median(np.diff(lineage.times))) if len(lineage.times) > 1 else 1.0
        sd = self.summary.timing if self.summary else tuned.TIMING_ALONE * lineage.cycle_length(end)
        return end + step / 2 * (lineage.cells.fate == "death"), np.maximum(sd, step / 2)

    def _lives(self, index: int) -> tuple[Floats, Floats]:
        """For each cell, the probability that it has been born by a frame, and that it has ended."""
        lineage, cells, (birth, end) = self.lineage, self.lineage.cells, self.lineage.lifetimes
        now, (due, sd) = lineage.times[index], self._ends
        lead = (now - due) / sd
        share, wider = tuned.TIMING_TAIL
        passed = (1 - share) * ndtr(lead) + share * ndtr(lead / wider)
        # A track that starts or is lost is there or not: only divisions and deaths vary in time.
        ended = np.where(lineage.censored[1], end < now, passed)
        return np.where(cells.parent < 0, birth <= now, ended[cells.parent]), ended

    def _from_members(
        self, cell: Ints, index: int, component: int | None
    ) -> tuple[Floats, float, dict[str, Floats]]:
        """A component's offset from the canonical positions, the number of members, and their factors."""
        summary, now = self.summary, self.lineage.times[index]
        if summary is None:
            return np.zeros((len(cell), 3)), 0, {}
        stages = np.argsort(np.abs(summary.times - now), kind="stable")[: tuned.STAGES_BLENDED]
        if not (sizes := summary.sizes[stages[0]]).any():
            return np.zeros((len(cell), 3)), 0, {}
        below, part = divmod(np.interp(now, summary.times, np.arange(len(summary.times))), 1)
        before, after = (summary.means[summary.rows(cell, int(below) + step)] for step in (0, 1))
        means = ((1 - part) * before + part * after).swapaxes(0, 1)
        own = component is None or np.arange(len(sizes)) == component
        # The other components' members count too, but all together only like a few more of its own.
        for_mean, weight = (
            np.where(own, np.ones(len(sizes)), min(prior / sizes.sum(), 1))
            for prior in (tuned.MEAN_PRIOR, tuned.COVARIANCE_PRIOR)
        )
        offset = np.average(means, axis=0, weights=for_mean * sizes)
        stages = stages[summary.sizes[stages].any(axis=1)]
        share = (weight * (sizes - 1).clip(0))[summary.component] / len(stages)
        within = [summary.factors[summary.rows(cell, stage)] * np.sqrt(share)[:, None] for stage in stages]
        between = (means - offset) * np.sqrt(weight * sizes)[:, None, None]
        stack = np.concatenate([*(each.swapaxes(0, 1) for each in within), between])
        members = float(weight @ sizes)
        return offset, members, {"members": stack / np.sqrt(max(members - 1, 1))}

    def _at(self, cell: Ints, time: Floats | float) -> Floats:
        return self.lineage.position[self.lineage.rows_at_time(cell, time)]

    def _followed(self, cell: Ints, time: Floats) -> Floats:
        """Where cells are at times. An unborn one moves with its mother, a divided one with its daughters."""
        lineage, cells = self.lineage, self.lineage.cells
        found, mother = self._at(cell, time), cells.parent[cell]
        early = (lineage.time[cells.first_row[cell]] > time) & (mother >= 0)
        found[early] += self._at(mother[early], time[early]) - lineage.position[cells.last_row[mother[early]]]
        late = (lineage.time[cells.last_row[cell]] < time) & (cells.subtree_end[cell] > cell + 1)
        first = cell[late] + 1
        second = cells.subtree_end[first]
        second = np.where(second < cells.subtree_end[cell[late]], second, first)
        found[late] = (self._at(first, time[late]) + self._at(second, time[late])) / 2
        return found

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
