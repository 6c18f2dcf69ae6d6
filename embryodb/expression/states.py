"""From all the evidence on one gene to its states."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from embryodb.core.arrays import Floats, Ints
from embryodb.core.lineage import Lineage
from embryodb.expression import parameters as p
from embryodb.expression.evidence import Curated, Source
from embryodb.expression.hmm import (
    CERTAIN,
    Model,
    Tree,
    accumulate,
    fit_rates,
    ratio_of,
    reach,
    reporter_evidence,
)
from embryodb.expression.replicates import Replicate, compare_replicates

PRIOR, INFERRED, OBSERVED, CURATED = range(4)  # what a probability rests on, in the format's order
UNKNOWN = 0.5  # the probability, with PRIOR as its evidence, where replicates have no consensus


@dataclass(frozen=True)
class States:
    """Arrays with an entry for each row of a lineage."""

    probability: Floats
    state: Ints | None  # None: on where the probability is above a half
    evidence: Ints
    viterbi: Ints
    decay: Floats  # the sum, from the root, of -log(P(on | predecessor on) - P(on | predecessor off))


@dataclass(frozen=True)
class Fit:
    """A gene's evidence, weighed."""

    replicates: list[Replicate]
    model: Model
    log_ratio: Floats  # of each nucleus
    seen: Ints  # the rows that were observed or curated
    frames: Ints  # the frames, by index, that a coarse tree must keep
    prior: float


def fit_gene(target: Lineage, tree: Tree, sources: Sequence[Source], curated: Curated) -> Fit:
    """Compare the replicates, and fit the model to those that are used."""
    replicates = compare_replicates(target, sources, tree.cycle)
    used = [source for source, replicate in zip(sources, replicates, strict=True) if replicate.used]
    stains = [source for source in used if source.kind == "stain"]
    seen = np.concatenate([curated.rows, *(source.seen for source in used)])
    log_ratio = reporter_evidence(tree, [source for source in used if source.kind == "reporter"])
    log_ratio[curated.rows] = np.where(curated.state, 100, -100) * CERTAIN

    accepted = [replicate for replicate in replicates if replicate.used]
    stages = {replicate.stage for replicate in accepted}
    ends = [
        max(replicate.last_time for replicate in accepted if replicate.stage == stage) for stage in stages
    ]
    edges = _periods(tree, ends)
    dense = np.arange(tree.times[0], tree.times[-1], tree.cycle / 4) if log_ratio.any() else np.empty(0)
    frames = np.searchsorted(tree.times, [*dense, *edges, *(replicate.last_time for replicate in accepted)])
    model = fit_rates(tree, log_ratio, stains, edges, frames)
    for stain in stains:
        log_ratio[stain.rows] += stain.log_ratio(model.trust)
    shares = [replicate.share_on for replicate in accepted] or curated.state
    prior = np.clip(np.mean(shares), *p.PRIOR) if len(shares) else UNKNOWN
    return Fit(replicates, model, log_ratio, seen, frames, float(prior))


def _periods(tree: Tree, stages: list[float]) -> Floats:
    """Times that cut the movie at each stage, and further into periods of at most a cell cycle."""
    bounds = np.unique([tree.times[0], *stages, tree.times[-1]])
    pieces = np.ceil(np.diff(bounds) / tree.cycle).astype(int)
    cuts = np.interp(np.arange(pieces.sum() + 1), np.cumsum([0, *pieces]), bounds)
    nearest = np.unique(np.abs(tree.times - cuts[:, None]).argmin(1))
    return tree.times[np.resize(nearest, max(len(nearest), 2))]


def confidence(tree: Tree, first: float, last: float) -> Floats:
    """For each frame, how far to believe the model when the evidence lies between two times.

    Nothing has tested the learned rates outside that stretch.
    """
    beyond = np.maximum((first - tree.times) / p.BEFORE, (tree.times - last) / p.AFTER).clip(0) / tree.cycle
    return np.exp(-(beyond**2))


def seen_between(tree: Tree, fit: Fit) -> tuple[float, float]:
    times = tree.times[tree.frame_index[fit.seen]]
    return times.min(initial=np.inf), times.max(initial=-np.inf)


def learned_states(tree: Tree, fit: Fit, curated: Curated) -> States:
    matrices, ratio = fit.model.matrices(tree), ratio_of(fit.log_ratio)
    posterior = tree.posterior(matrices, ratio)
    belief = confidence(tree, *seen_between(tree, fit))[tree.frame_index]
    probability = fit.prior + (posterior.probability - fit.prior) * belief
    evidence = _evidence(tree, matrices, fit, curated, belief)
    if not fit.replicates:  # a few curated cells are no sample, so their rates say nothing of the rest
        probability[evidence == PRIOR] = fit.prior
    states = States(probability, None, evidence, tree.viterbi(matrices, ratio), _decay(tree, posterior.slope))
    return _unknown_where_disputed(tree, fit, states)


def averaged(likeliest: States, others: Sequence[tuple[float, States]]) -> States:
    """With probabilities that allow for other readings of the stains, each of which has a chance."""
    moves = sum(chance * (other.probability - likeliest.probability) for chance, other in others)
    return (
        replace(likeliest, probability=np.clip(likeliest.probability + moves, 0, 1)) if others else likeliest
    )


def fixed_states(tree: Tree, sources: Sequence[Source], fit: Fit, curated: Curated) -> States:
    """Viterbi states with the parameters of Lalit's dissertation, which take each score as a likelihood."""
    log_ratio = np.zeros(len(tree))
    for source, replicate in zip(sources, fit.replicates, strict=True):
        if replicate.used:
            log_ratio[source.rows] += source.log_ratio(1 - 1e-9)
    log_ratio[curated.rows] = np.where(curated.state, CERTAIN, -CERTAIN)
    matrices, ratio = fixed_matrices(tree), ratio_of(log_ratio)
    posterior, viterbi = tree.posterior(matrices, ratio), tree.viterbi(matrices, ratio)
    evidence = _evidence(tree, matrices, fit, curated, 1.0)
    states = States(posterior.probability, viterbi, evidence, viterbi, _decay(tree, posterior.slope))
    return _unknown_where_disputed(tree, fit, states)


def fixed_matrices(tree: Tree) -> Floats:
    return np.where(tree.step_from[:, None, None] < 0, 1 / 2, p.FIXED_TRANSITIONS)


def _unknown_where_disputed(tree: Tree, fit: Fit, states: States) -> States:
    """At a stage whose replicates have no consensus, nothing is known but what something else saw."""
    disputed = np.zeros(len(tree.times), bool)
    for replicate in fit.replicates:
        if replicate.status == "no consensus":
            first, last = replicate.first_time - replicate.margin, replicate.last_time + replicate.margin
            disputed |= (tree.times >= first) & (tree.times <= last)
    if disputed.any():
        rows = disputed[tree.frame_index]
        rows[fit.seen] = False
        states.probability[rows], states.evidence[rows] = UNKNOWN, PRIOR
        if states.state is not None:
            states.state[rows] = 0
    return states


def _evidence(tree: Tree, matrices: Floats, fit: Fit, curated: Curated, belief: Floats | float) -> Ints:
    influence = np.zeros(len(tree))
    influence[fit.seen] = 1
    reach(tree.parent, tree.step, matrices[:, 1, 1] - matrices[:, 0, 1], influence)
    evidence = (influence * belief >= p.FAINT).astype(np.int8) * INFERRED
    evidence[fit.seen] = OBSERVED
    evidence[curated.rows] = CURATED
    return evidence


def _decay(tree: Tree, slope: Floats) -> Floats:
    decay = -np.log(slope.clip(1e-3, 1))
    accumulate(tree.parent, decay)
    return decay
