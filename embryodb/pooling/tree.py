"""A lineage resampled for matching, at fixed phases of each cell's life, and pairs of two such trees' cells."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from embryodb.core.arrays import Flags, Floats, Ints, best_of, filled
from embryodb.core.forest import Forest, climb
from embryodb.core.lineage import Lineage, cells_alive, cycle_length
from embryodb.core.neighbours import spacing
from embryodb.pooling import parameters as p

SAMPLES = p.PATH_SAMPLES
PHASES = (np.arange(SAMPLES) + 0.5) / SAMPLES


@dataclass(frozen=True)
class Tree(Forest):
    """Cells in any order. A division falls between the mother's last frame and the daughters' first."""

    birth: Floats  # a root's is when it is first seen
    end: Floats  # its division, or when it is last seen
    path: Floats  # (cells, SAMPLES, 3): its places at `PHASES` of the time between
    name: Ints  # a number for its given name, or -1
    dies: Flags  # its source says so
    error_cost: float = p.LEAST_ERROR_COST  # of supposing that a link is wrong or a division missed
    name_weight: float = 0.0  # of each name that a match follows; without it, names are hints

    @property
    def span(self) -> Floats:
        """The first and last time."""
        return np.array([self.birth.min(), self.end.max()])

    @cached_property
    def times(self) -> Floats:
        """The time of each place of `path`."""
        return phases(self.birth, self.end)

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
        """The usual length of a cell cycle in the life of each cell."""
        return cycle_length(self.parent, self.birth, self.end, (self.birth + self.end) / 2)

    @cached_property
    def _spacings(self) -> tuple[Floats, Floats]:
        times = np.linspace(*self.whole, p.SPACING_TIMES + 1)[:-1]
        found = np.array([spacing(self.at(self.alive(time), time)) for time in times])
        return times, np.minimum.accumulate(filled(times, times, found))

    def measured(self) -> Self:
        """With its units worked out, so that each copy in another process need not do so."""
        self.spacing(self.cycle)
        return self

    def spacing(self, time: Floats) -> Floats:
        """The usual distance between neighbours."""
        return np.interp(time, *self._spacings)

    @cached_property
    def whole(self) -> tuple[float, float]:
        """The time for which it shows the whole embryo: until it ends, or its cell count falls but by death."""
        times = np.sort(self.end)
        count = cells_alive(self.birth, self.end[~self.dies], times, "left")
        return float(self.birth.min()), float(times[count >= p.WHOLE_SHARE * count.max()][-1])

    def count(self, time: Floats) -> Ints:
        """The number of cells just after some times."""
        return cells_alive(self.birth, self.end, time)

    def alive(self, time: float) -> Ints:
        return np.flatnonzero(
            (self.birth <= time) & ((time < self.end) | (time == self.end) & (self.child_count == 0))
        )

    def at(self, cell: Ints, time: Floats | float) -> Floats:
        """Where cells are; before or after its life a cell is where it began or ended."""
        index = (time - self.birth[cell]) * (SAMPLES / (self.end - self.birth + p.TINY))[cell] - 0.5
        index = np.minimum(np.maximum(index, 0), SAMPLES - 1 - p.TINY)
        below = index.astype(int)
        # An axis at a time: NumPy's loops are slow over a last axis of three.
        axes, row = np.ascontiguousarray(self.path.reshape(-1, 3).T), cell * SAMPLES + below
        first, found = axes.take(row, axis=1), axes.take(row + 1, axis=1)
        found -= first
        found *= index - below
        found += first
        return found.transpose(*range(1, found.ndim), 0)

    def until(self, time: float) -> Self:
        """With every life cut off at a time. No cell may be born later."""
        end = np.minimum(self.end, time)
        path = self.at(np.arange(len(self))[:, None], phases(self.birth, end))
        return replace(self, end=end, path=path, dies=self.dies & (self.end <= time))

    def founders(self, time: float) -> Ints:
        """Each cell's ancestor that lived at a time, or its root if that is later."""
        return climb(np.where(self.birth <= time, -1, self.parent))[0]


def phases(start: Floats, stop: Floats) -> Floats:
    return start[:, None] + (stop - start)[:, None] * PHASES


def tree_of(lineage: Lineage, name: Ints, errors: int = 0) -> Tree:
    """The tree of a lineage in which so many tracking errors were found.

    Args:
        name: A number for the name of each nucleus. A cell takes the one that it bears longest.
    """
    cells, (birth, end) = lineage.cells, lineage.lifetimes
    runs = np.flatnonzero((np.diff(lineage.cell, prepend=-1) != 0) | (np.diff(name, prepend=-2) != 0))
    longest = runs[best_of(lineage.cell[runs], np.diff(runs, append=len(name)) * (name[runs] >= 0))]
    path = lineage.interpolate(lineage.position, np.arange(len(cells))[:, None], phases(birth, end))
    cost = p.LEAST_ERROR_COST + max(np.log(p.MANY_ERRORS * len(cells) / (errors + 1)), 0)
    return Tree(cells.parent, birth, end, path, name[longest], cells.fate == "death", cost)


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

    def unmatched(self, tree: Tree, template: Tree) -> tuple[Flags, Flags]:
        """The cells that have no pair, and those of them that come of a division that the template lacks."""
        unmatched, at_leaf = np.ones(len(tree), bool), np.zeros(len(tree), bool)
        unmatched[self.cell], at_leaf[self.cell[template.child_count[self.target] == 0]] = False, True
        return unmatched, unmatched & at_leaf[climb(np.where(unmatched, tree.parent, -1))[0]]

    def shared(self, other: Self) -> float:
        """The share of these pairs that are among the others."""
        common = np.isin(self.cell << 32 | self.target, other.cell << 32 | other.target)
        return float(common.sum() / max(len(self), 1))

    def windows(self, tree: Tree, template: Tree) -> tuple[Floats, Floats, Floats, Floats]:
        """The stretch of each cell's life, and that of its target's, that correspond: from, to, from, to.

        Both trees must be on one clock. Divisions correspond even if they are not simultaneous.
        """
        births = np.array([tree.birth[self.cell], template.birth[self.target]])
        ends = np.array([tree.end[self.cell], template.end[self.target]])
        start = np.where(self.starts, births, np.minimum(births.max(axis=0), ends))
        stop = np.maximum(np.where(self.ends, ends, ends.min(axis=0)), start)
        return start[0], stop[0], start[1], stop[1]
