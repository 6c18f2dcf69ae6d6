"""An embryo reduced to what matching needs: each cell's mother, lifetime and a few places."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from embryodb.core.arrays import best_of, filled
from embryodb.core.forest import child_counts, climb, end_children
from embryodb.core.geometry import spacing_of
from embryodb.core.lineage import Flags, Floats, Ints, Lineage

NEIGHBOUR = 3  # to which spacing is measured: the nearest is often a newborn sister, or a false detection
SAMPLES = 6
PHASES = (np.arange(SAMPLES) + 0.5) / SAMPLES


@dataclass(frozen=True)
class Tree:
    """Cells in any order. A division falls between the mother's last frame and the daughters' first."""

    parent: Ints
    birth: Floats  # a root's is when it is first seen
    end: Floats  # its division, or when it is last seen
    path: Floats  # (cells, SAMPLES, 3): its places at `PHASES` of the time between
    name: Ints  # a number for its given name, or -1

    def __len__(self) -> int:
        return len(self.parent)

    @property
    def span(self) -> Floats:
        """The first and last time."""
        return np.array([self.birth.min(), self.end.max()])

    @cached_property
    def times(self) -> Floats:
        """The time of each place of `path`."""
        return phases(self.birth, self.end)

    @cached_property
    def child_count(self) -> Ints:
        """The number of daughters."""
        return child_counts(self.parent)

    @cached_property
    def daughters(self) -> Ints:
        """(cells, 2): the first and last daughter, or -1."""
        return end_children(self.parent)

    @cached_property
    def division_axis(self) -> Floats:
        """From each cell's first daughter to its last, soon after their birth."""
        early = self.path[:, 0] + self.path[:, 1]
        return early[self.daughters[:, 1]] - early[self.daughters[:, 0]]

    @cached_property
    def by_name(self) -> Ints:
        """The longest-lived cell with each name, or -1. Look names up with `called`."""
        found = np.full(self.name.max() + 2, -1)
        best = best_of(self.name, self.end - self.birth)
        found[self.name[best]] = best
        return np.append(found[:-1], -1)

    def called(self, name: Ints) -> Ints:
        return self.by_name[np.minimum(name, len(self.by_name) - 1)]

    @cached_property
    def cycle(self) -> Floats:
        """The usual length of a cell cycle at the time of each cell. It is the unit of time in matching."""
        whole = np.flatnonzero((self.parent >= 0) & (self.child_count > 0))
        if len(whole) < 8:
            return np.full(len(self), (self.end - self.birth).max() or 1.0)
        parts = np.array_split(whole[np.argsort(self.birth[whole])], min(8, len(whole) // 8))
        lengths = [np.median(self.end[part] - self.birth[part]) for part in parts]
        return np.interp(self.birth, [np.median(self.birth[part]) for part in parts], lengths)

    @cached_property
    def _spacings(self) -> tuple[Floats, Floats]:
        times = np.linspace(self.birth.min(), np.quantile(self.end, 0.9), 10)
        found = np.array([spacing_of(self.at(self.alive(time), time), NEIGHBOUR) for time in times])
        return times, np.minimum.accumulate(filled(times, times, found))

    def spacing(self, time: Floats) -> Floats:
        """The usual distance between neighbours. It is the unit of length in matching."""
        return np.interp(time, *self._spacings)

    @cached_property
    def whole(self) -> tuple[float, float]:
        """The time for which it shows the whole embryo: until it ends, or a fifth of its tracks have."""
        times = np.sort(self.end)
        count = np.searchsorted(np.sort(self.birth), times) - np.searchsorted(times, times)
        return float(self.birth.min()), float(times[count >= 0.8 * count.max()][-1])

    def alive(self, time: float) -> Ints:
        return np.flatnonzero(
            (self.birth <= time) & ((time < self.end) | (time == self.end) & (self.child_count == 0))
        )

    def at(self, cell: Ints, time: Floats | float) -> Floats:
        """Where cells are; before or after its life a cell is where it began or ended."""
        index = (time - self.birth[cell]) * (SAMPLES / (self.end[cell] - self.birth[cell] + 1e-9)) - 0.5
        index = np.clip(index, 0, SAMPLES - 1.000001)
        below = index.astype(int)
        flat, row = self.path.reshape(-1, 3), cell * SAMPLES + below
        first = flat.take(row, axis=0)
        return first + (index - below)[..., None] * (flat.take(row + 1, axis=0) - first)

    def founders(self, time: float) -> Ints:
        """Each cell's ancestor that lived at a time, or its root if that is later."""
        return climb(np.where(self.birth <= time, -1, self.parent))[0]


def phases(start: Floats, stop: Floats) -> Floats:
    return start[:, None] + (stop - start)[:, None] * PHASES


def tree_of(lineage: Lineage, name: Ints) -> Tree:
    """`name` has a number for the name of each nucleus; a cell takes its commonest."""
    cells, time = lineage.cells, lineage.time
    birth, end = time[cells.first_row], time[cells.last_row]
    born = np.flatnonzero(cells.parent >= 0)
    following = lineage.times[np.minimum(np.searchsorted(lineage.times, end) + 1, len(lineage.times) - 1)]
    end = np.where(cells.fate == "division", (end + following) / 2, end)
    birth[born] = end[cells.parent[born]]
    runs = np.flatnonzero((np.diff(lineage.cell, prepend=-1) != 0) | (np.diff(name, prepend=-2) != 0))
    longest = runs[best_of(lineage.cell[runs], np.diff(runs, append=len(name)) * (name[runs] >= 0))]
    path = follow(lineage, lineage.position, np.arange(len(cells))[:, None], phases(birth, end))
    return Tree(cells.parent, birth, end, path, name[longest])


def follow(lineage: Lineage, values: Floats, cell: Ints, time: Floats) -> Floats:
    """Interpolate (rows, k) values along cells' tracks, holding them before and after."""
    first, last = lineage.cells.first_row[cell], lineage.cells.last_row[cell]
    span = 2 * np.ptp(lineage.times) + 1
    key = np.clip(time, lineage.time[first], lineage.time[last]) + span * cell
    row = np.clip(np.interp(key, lineage.time + span * lineage.cell, np.arange(len(lineage))), first, last)
    below = row.astype(int)
    return values[below] + (row - below)[..., None] * (values[np.minimum(below + 1, last)] - values[below])


@dataclass(frozen=True)
class Pairs:
    """Cells of an embryo with the cells of a template that they are.

    A cell is in several pairs if its track runs through a missed division, and pieces share a template cell.
    """

    cell: Ints
    target: Ints
    starts: Flags  # the two births are the same division
    ends: Flags  # the two end in the same division
    probability: Floats
    alternative: Ints  # the template cell that it is if the sisters are the other way round, or -1
    alternative_probability: Floats

    def __len__(self) -> int:
        return len(self.cell)

    def take(self, which: Ints | Flags) -> Self:
        return type(self)(*(getattr(self, field.name)[which] for field in fields(self)))

    @classmethod
    def joined(cls, *parts: Self) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    @classmethod
    def none(cls) -> Self:
        return cls(*(np.zeros(0, kind) for kind in (int, int, bool, bool, float, int, float)))

    @classmethod
    def certain(cls, tree: Tree, cell: Ints, target: Ints) -> Self:
        """Cells with the template cells that were made from them."""
        starts, ends, count = tree.parent[cell] >= 0, tree.child_count[cell] > 0, len(cell)
        return cls(cell, target, starts, ends, np.ones(count), np.full(count, -1), np.zeros(count))

    @classmethod
    def between(cls, tree: Tree, template: Tree, target: Ints) -> Self:
        """From each cell's target, or -1, taking it that their divisions correspond."""
        pairs = cls.certain(tree, np.flatnonzero(target >= 0), target[target >= 0])
        starts, ends = template.parent[pairs.target] >= 0, template.child_count[pairs.target] > 0
        return replace(pairs, starts=pairs.starts & starts, ends=pairs.ends & ends)

    def windows(self, tree: Tree, template: Tree) -> tuple[Floats, Floats, Floats, Floats]:
        """The stretch of each cell's life, and that of its target's, that correspond: from, to, from, to.

        Both trees must be on one clock. Divisions correspond even if they are not simultaneous.
        """
        births = np.array([tree.birth[self.cell], template.birth[self.target]])
        ends = np.array([tree.end[self.cell], template.end[self.target]])
        start = np.where(self.starts, births, np.minimum(births.max(axis=0), ends))
        stop = np.maximum(np.where(self.ends, ends, ends.min(axis=0)), start)
        return start[0], stop[0], start[1], stop[1]
