"""A gene that switches on and off in continuous time, and its rates by EM (Baum-Welch)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embryodb.core.lineage import Floats, Ints
from embryodb.expression import parameters as p
from embryodb.expression.evidence import Source
from embryodb.expression.hmm import Tree, ratio_of


@dataclass(frozen=True)
class Model:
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
