"""Exact inference of a two-state hidden Markov model on a forest of nuclei."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from embryodb.core.lineage import Floats, Ints, Lineage
from embryodb.expression import kernels

CERTAIN = 40.0  # log odds that nothing else outweighs


@dataclass(frozen=True)
class Posterior:
    probability: Floats  # that each node is on
    slope: Floats  # P(on | parent on) - P(on | parent off)
    pairs: Floats  # if asked for: each step's expected edges, by the parent's and the child's state


@dataclass(frozen=True)
class Tree:
    """Nodes in time, parents first. Edges between the same two frames share a step, and so a transition."""

    parent: Ints  # -1 at a root
    moment: Ints  # each node's index in `times`
    times: Floats
    step: Ints
    step_from: Ints  # -1 for the steps that lead to roots
    step_to: Ints
    cycle: float  # the time scale of the lineage: a typical cell cycle, or a quarter of the movie if less

    @classmethod
    def of(cls, lineage: Lineage) -> Self:
        """One node for each row."""
        cells, time = lineage.cells, lineage.time
        whole = (cells.parent >= 0) & (cells.fate == "division")
        cycles = time[cells.last_row[whole]] - time[cells.last_row[cells.parent[whole]]]
        cycle = min(float(np.ptp(lineage.times)) / 4, float(np.median(cycles)) if len(cycles) else np.inf)
        moment = np.searchsorted(lineage.frames, lineage.frame)
        return cls._link(lineage.predecessor, moment, lineage.times, cycle or 1.0)

    @classmethod
    def _link(cls, parent: Ints, moment: Ints, times: Floats, cycle: float) -> Self:
        before = np.where(parent < 0, -1, moment[parent]).astype(np.int64)
        coded = pa.array(before * len(times) + moment).dictionary_encode()
        step_from, step_to = np.divmod(coded.dictionary.to_numpy(), len(times))
        return cls(
            parent.astype(np.int32), moment, times, coded.indices.to_numpy(), step_from, step_to, cycle
        )

    def __len__(self) -> int:
        return len(self.parent)

    @property
    def frame_lengths(self) -> Floats:
        """The time that each frame stands for."""
        return np.gradient(self.times) if len(self.times) > 1 else np.full(1, self.cycle)

    def coarsen(self, moments: Ints) -> tuple[Self, Ints]:
        """A tree of only the roots, tips, divisions and these moments, and the next such node of each old one."""
        kept = np.isin(np.arange(len(self.times)), moments)[self.moment] | (self.parent < 0)
        branches = np.flatnonzero(self.parent != np.arange(-1, len(self) - 1))
        kept[branches - 1] = kept[self.parent[branches]] = kept[-1] = True
        rows = np.flatnonzero(kept)
        lengths = np.diff(rows, prepend=-1)
        node = np.repeat(np.arange(len(rows)), lengths)
        above = self.parent[rows - lengths + 1]
        return self._link(
            np.where(above < 0, -1, node[above]), self.moment[rows], self.times, self.cycle
        ), node

    def posterior(self, matrices: Floats, ratio: Floats, *, pairs: bool = False) -> Posterior:
        """Given each step's transition matrix, and each node's likelihood ratio of on to off."""
        gathered, on = self._gather(matrices, ratio, best=False), np.empty(len(self))
        counts = np.zeros((len(matrices) * pairs, 2, 2))
        kernels.spread(self.parent, self.step, matrices, gathered, on, counts)
        return Posterior(on, gathered, counts)

    def viterbi(self, matrices: Floats, ratio: Floats) -> Ints:
        """The likeliest states of all nodes together."""
        return self._choose(matrices, self._gather(matrices, ratio, best=True), np.ones(len(self)))

    def sample(self, matrices: Floats, ratio: Floats, random: np.random.Generator) -> Ints:
        """States drawn from the posterior."""
        bar = np.exp(random.logistic(size=len(self)))
        return self._choose(matrices, self._gather(matrices, ratio, best=False), bar)

    def _gather(self, matrices: Floats, ratio: Floats, best: bool) -> Floats:
        gathered = ratio.astype(np.float64)
        kernels.gather(self.parent, self.step, matrices, gathered, best)
        return gathered

    def _choose(self, matrices: Floats, gathered: Floats, bar: Floats) -> Ints:
        state = np.empty(len(self), np.int8)
        kernels.choose(self.parent, self.step, matrices, gathered, bar, state)
        return state


def ratio_of(log_ratio: np.ndarray) -> Floats:
    return np.exp(np.clip(log_ratio, -CERTAIN, CERTAIN))
