"""A two-state hidden Markov model on a forest of nuclei: forward-backward, Viterbi, sampling and Baum-Welch.

A node's `step` indexes `matrices`, the 2 by 2 transitions from its parent's state to its own; at a root both
rows are the prior. With two states, one ratio of on to off is a whole message.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from numba import njit

from embryodb.core.arrays import Floats, Ints
from embryodb.core.forest import Forest
from embryodb.core.lineage import Lineage
from embryodb.expression import parameters as p
from embryodb.expression.evidence import Source

CERTAIN = 40.0  # log odds that nothing else outweighs
BOUND = 1e60  # on a ratio, which many children or a long certain chain would overflow


@dataclass(frozen=True)
class Posterior:
    probability: Floats  # that each node is on
    slope: Floats  # P(on | parent on) - P(on | parent off)
    pairs: Floats  # if asked for: each step's expected edges, by the parent's and the child's state


@dataclass(frozen=True)
class Tree(Forest):
    """Nodes in time, parents first. Edges between the same two frames share a step, and so a transition."""

    frame_index: Ints  # each node's index in `times`
    times: Floats
    step: Ints
    step_from: Ints  # -1 for the steps that lead to roots
    step_to: Ints
    cycle: float  # the time scale of the lineage: a typical cell cycle, or a quarter of the movie if less

    @classmethod
    def of(cls, lineage: Lineage) -> Self:
        """One node for each row."""
        cycle = min(float(np.ptp(lineage.times)) / 4, float(lineage.cycle_length(np.median(lineage.time))))
        return cls._link(lineage.predecessor, lineage.frame_index, lineage.times, cycle or 1.0)

    @classmethod
    def _link(cls, parent: Ints, frame_index: Ints, times: Floats, cycle: float) -> Self:
        before = np.where(parent < 0, -1, frame_index[parent]).astype(np.int64)
        coded = pa.array(before * len(times) + frame_index).dictionary_encode()
        step_from, step_to = np.divmod(coded.dictionary.to_numpy(), len(times))
        return cls(
            parent.astype(np.int32), frame_index, times, coded.indices.to_numpy(), step_from, step_to, cycle
        )

    @property
    def frame_lengths(self) -> Floats:
        """The time that each frame stands for."""
        return np.gradient(self.times) if len(self.times) > 1 else np.full(1, self.cycle)

    def coarsen(self, frames: Ints) -> tuple[Self, Ints]:
        """A tree of only the roots, tips, divisions and these frames, and the next such node of each old one."""
        kept = np.isin(np.arange(len(self.times)), frames)[self.frame_index] | (self.parent < 0)
        branches = np.flatnonzero(self.parent != np.arange(-1, len(self) - 1))
        kept[branches - 1] = kept[self.parent[branches]] = kept[-1] = True
        rows = np.flatnonzero(kept)
        lengths = np.diff(rows, prepend=-1)
        node = np.repeat(np.arange(len(rows)), lengths)
        above = self.parent[rows - lengths + 1]
        return self._link(
            np.where(above < 0, -1, node[above]), self.frame_index[rows], self.times, self.cycle
        ), node

    def posterior(self, matrices: Floats, ratio: Floats, *, pairs: bool = False) -> Posterior:
        """Given each step's transition matrix, and each node's likelihood ratio of on to off."""
        gathered, on = self._gathered(matrices, ratio, best=False), np.empty(len(self))
        counts = np.zeros((len(matrices) * pairs, 2, 2))
        _distribute(self.parent, self.step, matrices, gathered, on, counts)
        return Posterior(on, gathered, counts)

    def viterbi(self, matrices: Floats, ratio: Floats) -> Ints:
        """The likeliest states of all nodes together."""
        return self._states(matrices, self._gathered(matrices, ratio, best=True), np.ones(len(self)))

    def sample(self, matrices: Floats, ratio: Floats, random: np.random.Generator) -> Ints:
        """States drawn from the posterior."""
        bar = np.exp(random.logistic(size=len(self)))
        return self._states(matrices, self._gathered(matrices, ratio, best=False), bar)

    def _gathered(self, matrices: Floats, ratio: Floats, best: bool) -> Floats:
        gathered = ratio.astype(np.float64)
        _gather(self.parent, self.step, matrices, gathered, best)
        return gathered

    def _states(self, matrices: Floats, gathered: Floats, bar: Floats) -> Ints:
        state = np.empty(len(self), np.int8)
        _choose(self.parent, self.step, matrices, gathered, bar, state)
        return state


def ratio_of(log_ratio: np.ndarray) -> Floats:
    return np.exp(np.clip(log_ratio, -CERTAIN, CERTAIN))


@njit(cache=True, error_model="numpy")
def _gather(parent: Ints, step: Ints, matrices: Floats, ratio: Floats, best: bool) -> None:
    """Multiply each node's likelihood ratio by its subtree's: over all histories, or of the `best` ones."""
    off = on = 1.0  # along a chain the message stays a pair, so that no step waits for a division
    for node in range(len(parent) - 1, -1, -1):
        at = np.uint64(node)
        on *= min(max(ratio[at], 1 / BOUND), BOUND)
        ratio[at] = on / off
        k = np.uint64(step[at])
        a, b = matrices[k, 0, 0] * off, matrices[k, 0, 1] * on
        c, d = matrices[k, 1, 0] * off, matrices[k, 1, 1] * on
        off, on = (max(a, b), max(c, d)) if best else (a + b, c + d)
        if parent[at] != node - 1 or not 1 / BOUND < on + off < BOUND:
            if parent[at] >= 0:
                ratio[parent[at]] *= on / off
            off = on = 1.0


@njit(cache=True, error_model="numpy")
def _distribute(parent: Ints, step: Ints, matrices: Floats, ratio: Floats, on: Floats, pairs: Floats) -> None:
    """From gathered ratios, fill in P(on), and replace each ratio by P(on | parent on) - P(on | parent off).

    Expected pairs of states are added to `pairs`, unless it is empty.
    """
    above = 0.0
    for node in range(len(parent)):
        at = np.uint64(node)
        if parent[at] != node - 1:
            above = on[parent[at]] if parent[at] >= 0 else 0.0
        k = np.uint64(step[at])
        rise, stay = matrices[k, 0, 1] * ratio[at], matrices[k, 1, 1] * ratio[at]
        rise, stay = rise / (rise + matrices[k, 0, 0]), stay / (stay + matrices[k, 1, 0])
        if len(pairs):
            pairs[k, 0, 0] += (1 - above) * (1 - rise)
            pairs[k, 0, 1] += (1 - above) * rise
            pairs[k, 1, 0] += above * (1 - stay)
            pairs[k, 1, 1] += above * stay
        ratio[at] = stay - rise
        above = on[at] = rise + above * (stay - rise)


@njit(cache=True, error_model="numpy")
def _choose(parent: Ints, step: Ints, matrices: Floats, ratio: Floats, bar: Floats, state: Ints) -> None:
    """From gathered ratios, turn each node on where its odds, given its parent's state, pass `bar`."""
    for node in range(len(parent)):
        above = state[parent[node]] if parent[node] >= 0 else np.int8(0)
        k = step[node]
        state[node] = matrices[k, above, 1] * ratio[node] > matrices[k, above, 0] * bar[node]


@njit(cache=True, error_model="numpy")
def accumulate(parent: Ints, values: Floats) -> None:
    """Replace each value by the sum from the root to its node."""
    for node in range(len(parent)):
        if parent[node] >= 0:
            values[node] += values[parent[node]]


@njit(cache=True, error_model="numpy")
def reach(parent: Ints, step: Ints, memory: Floats, values: Floats) -> None:
    """Give each node the greatest value in its tree, each scaled by the `memory` of the steps between."""
    for node in range(len(parent) - 1, -1, -1):
        if parent[node] >= 0:
            values[parent[node]] = max(values[parent[node]], values[node] * memory[step[node]])
    for node in range(len(parent)):
        if parent[node] >= 0:
            values[node] = max(values[node], values[parent[node]] * memory[step[node]])


@dataclass(frozen=True)
class Model:
    """A gene that switches on and off in continuous time."""

    edges: Floats  # times that bound the periods, from the movie's start to its end
    rates: Floats  # for each period, of switching on and off
    start: float  # the probability of being on at the movie's start
    trust: float  # the share of stain matches that are as right as they claim to be

    def matrices(self, tree: Tree) -> Floats:
        """The transition matrix of each step of a tree."""
        begin, end = tree.times[np.maximum(tree.step_from, 0)], tree.times[tree.step_to]
        on = np.where(tree.step_from[:, None] < 0, self.start, [0.0, 1.0])
        for first, last, (rise, fall) in zip(self.edges, self.edges[1:], self.rates, strict=False):
            lapse = np.maximum(np.minimum(end, last) - np.maximum(begin, first), 0)
            on -= (rise / (rise + fall) - on) * np.expm1(-(rise + fall) * lapse)[:, None]
        return np.stack([1 - on, on], axis=2)


def reporter_evidence(tree: Tree, reporters: Sequence[Source]) -> Floats:
    """Each node's log likelihood ratio. A frame counts for the time that it stands for."""
    total = np.zeros(len(tree))
    for source in reporters:
        frame_index, weight = tree.frame_index[source.rows], np.ones(len(tree.times))
        if len(measured := np.flatnonzero(np.bincount(frame_index))) > 1:
            weight[measured] = np.minimum(np.gradient(tree.times[measured]) * p.LOOKS / tree.cycle, 1)
        total[source.rows] += source.log_ratio(p.REPORTER_TRUST) * weight[frame_index]
    return total


def fit_rates(tree: Tree, reported: Floats, stains: Sequence[Source], edges: Floats, frames: Ints) -> Model:
    """Maximise the posterior of the parameters, on a coarse tree that keeps `frames` and so the evidence.

    Args:
        reported: Each node's log likelihood ratio from all but the `stains`.
        edges: The times that bound the periods, each of which has rates of its own.
    """
    coarse, node = tree.coarsen(frames)
    fixed = ratio_of(np.bincount(node, reported))
    nodes = [node[stain.rows] for stain in stains]
    usual = p.USUAL_RATES / tree.cycle
    inner = coarse.step_from >= 0
    lapse = (coarse.times[coarse.step_to] - coarse.times[coarse.step_from])[inner]
    period = np.searchsorted(edges[1:], coarse.times[coarse.step_to[inner]])
    model = Model(
        edges, np.full((len(edges) - 1, 2), p.FIRST_RATE / tree.cycle), p.USUAL_START, p.USUAL_TRUST
    )
    for _ in range(p.RATE_STEPS):
        ratio = fixed.copy()
        likelihoods = [stain.likelihoods(model.trust) for stain in stains]
        for where, (off, on) in zip(nodes, likelihoods, strict=True):
            np.multiply.at(ratio, where, on / off)
        posterior = coarse.posterior(model.matrices(coarse), ratio, pairs=True)

        switches, dwell = np.zeros((2, *model.rates.shape))
        expected = expected_paths(model.rates[period], lapse, posterior.pairs[inner])
        np.add.at(switches, period, expected[0])
        np.add.at(dwell, period, expected[1])
        roots = posterior.pairs[~inner & (coarse.step_to == 0), 0].sum(0)
        right, wrong = p.TRUST_WEIGHT * p.USUAL_TRUST, p.TRUST_WEIGHT * (1 - p.USUAL_TRUST)
        for stain, where, (off, on) in zip(stains, nodes, likelihoods, strict=True):
            if stain.own:
                continue
            chance = posterior.probability[where]
            if_off, if_on = (1 - chance) / off, chance / on
            right += model.trust * float(if_off @ stain.off + if_on @ stain.on)
            wrong += (1 - model.trust) * float((if_off + if_on) @ stain.mass)
        rates = (switches + p.RATE_WEIGHT) / (dwell + p.RATE_WEIGHT / usual)
        trust = max(right / (right + wrong), p.LEAST_TRUST)
        model, old = Model(edges, rates, (roots[1] + p.USUAL_START) / (roots.sum() + 1), trust), model
        change = np.append(model.rates / old.rates, (1 - model.trust) / (1 - old.trust))
        if np.abs(change - 1).max() < p.RATE_TOLERANCE:
            break
    return model


def expected_paths(rates: Floats, lapse: Floats, pairs: Floats) -> tuple[Floats, Floats]:
    """For each step, the expected switches out of off and on, and the time spent in each.

    `pairs` counts its edges by the states at their two ends. The transition over a time t is A + B exp(-rate t),
    so the integral of P(i to k, t) P(l to j, lapse - t), which both answers need, has a closed form.
    """
    total = rates.sum(1)[:, None, None]
    span = lapse[:, None, None]
    settled = np.repeat(rates[:, None, ::-1], 2, axis=1) / total
    passing, left = np.eye(2) - settled, np.exp(-total * span)
    mixed = -np.expm1(-total * span) / total
    weight = pairs / np.maximum(settled + passing * left, 1e-300)
    terms = [(settled, settled, span), (settled, passing, mixed), (passing, settled, mixed)]
    terms.append((passing, passing, span * left))
    integral = sum(size * first.mT @ weight @ second.mT for first, second, size in terms)
    assert isinstance(integral, np.ndarray)
    return rates * integral[:, [0, 1], [1, 0]], integral[:, [0, 1], [0, 1]]
