"""From all the evidence on one gene to its states."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from embryodb.commands.express.spans import States
from embryodb.core.lineage import Floats, Ints, Lineage
from embryodb.expression import kernels
from embryodb.expression.evidence import Source
from embryodb.expression.model import Model, learn, reporter_evidence
from embryodb.expression.replicates import Verdict, judge
from embryodb.expression.tree import CERTAIN, Tree, ratio_of
from embryodb.spec.tables.expression import EVIDENCE

# Cell cycles over which confidence fades outside the evidence. Cousins often switch on together, and stay on.
BEFORE, AFTER = 0.8, 2.0
PRIOR = (0.05, 0.25)  # what it fades to: the share of cells seen on, within these bounds
FAINT = 0.1  # evidence with less influence on a nucleus leaves it to the prior
DISPUTED = 0.25  # how near to 0 or 1 a probability may come where replicates disagree


@dataclass(frozen=True)
class Curated:
    rows: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    state: Ints = field(default_factory=lambda: np.empty(0, np.int8))


@dataclass(frozen=True)
class Fit:
    """A gene's evidence, weighed."""

    verdicts: list[Verdict]
    model: Model
    log_ratio: Floats  # of each nucleus
    seen: Ints  # the rows that were observed or curated
    moments: Ints  # the frames, by index, that a coarse tree must keep
    prior: float


def fit_gene(target: Lineage, tree: Tree, sources: Sequence[Source], curated: Curated) -> Fit:
    """Judge the replicates, and learn the model from those that are believed."""
    verdicts = judge(target, sources, tree.cycle)
    used = [source for source, verdict in zip(sources, verdicts, strict=True) if verdict.used]
    stains = [source for source in used if source.kind == "stain"]
    seen = np.concatenate([curated.rows, *(source.seen for source in used)])
    log_ratio = reporter_evidence(tree, [source for source in used if source.kind == "reporter"])
    log_ratio[curated.rows] = np.where(curated.state, 100, -100) * CERTAIN

    believed = [verdict for verdict in verdicts if verdict.used]
    stages = {verdict.stage for verdict in believed}
    ends = [max(verdict.last_time for verdict in believed if verdict.stage == stage) for stage in stages]
    edges = _periods(tree, ends)
    dense = np.arange(tree.times[0], tree.times[-1], tree.cycle / 4) if log_ratio.any() else np.empty(0)
    moments = np.searchsorted(tree.times, [*dense, *edges, *(verdict.last_time for verdict in believed)])
    model = learn(tree, log_ratio, stains, edges, moments)
    for stain in stains:
        log_ratio[stain.rows] += stain.log_ratio(model.trust)
    shares = [verdict.share_on for verdict in believed] or curated.state
    prior = np.clip(np.mean(shares), *PRIOR) if len(shares) else 0.5
    return Fit(verdicts, model, log_ratio, seen, moments, float(prior))


def _periods(tree: Tree, stages: list[float]) -> Floats:
    """Times that cut the movie at each stage, and further into periods of at most a cell cycle."""
    bounds = np.unique([tree.times[0], *stages, tree.times[-1]])
    pieces = np.ceil(np.diff(bounds) / tree.cycle).astype(int)
    cuts = np.interp(np.arange(pieces.sum() + 1), np.cumsum([0, *pieces]), bounds)
    frames = np.unique(np.abs(tree.times - cuts[:, None]).argmin(1))
    return tree.times[np.resize(frames, max(len(frames), 2))]


def confidence(tree: Tree, first: float, last: float) -> Floats:
    """For each frame, how far to believe the model when the evidence lies between two times.

    Nothing has tested the learned rates outside that stretch.
    """
    beyond = np.maximum((first - tree.times) / BEFORE, (tree.times - last) / AFTER).clip(0) / tree.cycle
    return np.exp(-(beyond**2))


def seen_between(tree: Tree, fit: Fit) -> tuple[float, float]:
    times = tree.times[tree.moment[fit.seen]]
    return times.min(initial=np.inf), times.max(initial=-np.inf)


def learned_states(tree: Tree, fit: Fit, curated: Curated) -> States:
    matrices, ratio = fit.model.matrices(tree), ratio_of(fit.log_ratio)
    posterior = tree.posterior(matrices, ratio)
    belief = confidence(tree, *seen_between(tree, fit))[tree.moment]
    probability = fit.prior + (posterior.probability - fit.prior) * belief
    _doubt(tree, fit, probability)
    evidence = _evidence(tree, matrices, fit, curated, belief)
    if (
        not fit.verdicts
    ):  # a few chosen cells are no sample, so rates learned from them say nothing of the rest
        probability[evidence == EVIDENCE.index("prior")] = fit.prior
    return States(probability, None, evidence, tree.viterbi(matrices, ratio), _decay(tree, posterior.slope))


def averaged(likeliest: States, others: Sequence[tuple[float, States]]) -> States:
    """With probabilities that allow for other readings of the stains, each of which has a chance."""
    moves = sum(chance * (other.probability - likeliest.probability) for chance, other in others)
    return (
        replace(likeliest, probability=np.clip(likeliest.probability + moves, 0, 1)) if others else likeliest
    )


def fixed_states(tree: Tree, sources: Sequence[Source], fit: Fit, curated: Curated) -> States:
    """Viterbi states with the parameters of Lalit's dissertation, which take each score as a likelihood."""
    log_ratio = np.zeros(len(tree))
    for source, verdict in zip(sources, fit.verdicts, strict=True):
        if verdict.used:
            log_ratio[source.rows] += source.log_ratio(1 - 1e-9)
    log_ratio[curated.rows] = np.where(curated.state, CERTAIN, -CERTAIN)
    matrices, ratio = fixed_matrices(tree), ratio_of(log_ratio)
    posterior, viterbi = tree.posterior(matrices, ratio), tree.viterbi(matrices, ratio)
    _doubt(tree, fit, posterior.probability)
    evidence = _evidence(tree, matrices, fit, curated, 1.0)
    return States(posterior.probability, viterbi, evidence, viterbi, _decay(tree, posterior.slope))


def fixed_matrices(tree: Tree) -> Floats:
    return np.where(tree.step_from[:, None, None] < 0, 0.5, [[0.8, 0.2], [0.2, 0.8]])


def _doubt(tree: Tree, fit: Fit, probability: Floats) -> None:
    """Allow no confidence at a stage whose replicates have no consensus, but where something else was seen."""
    disputed = np.zeros(len(tree.times), bool)
    for verdict in fit.verdicts:
        if verdict.status == "no consensus":
            first, last = verdict.first_time - verdict.margin, verdict.last_time + verdict.margin
            disputed |= (tree.times >= first) & (tree.times <= last)
    if disputed.any():
        rows = disputed[tree.moment]
        rows[fit.seen] = False
        probability[rows] = probability[rows].clip(DISPUTED, 1 - DISPUTED)


def _evidence(tree: Tree, matrices: Floats, fit: Fit, curated: Curated, belief: Floats | float) -> Ints:
    influence = np.zeros(len(tree))
    influence[fit.seen] = 1
    kernels.reach(tree.parent, tree.step, matrices[:, 1, 1] - matrices[:, 0, 1], influence)
    evidence = (influence * belief >= FAINT).astype(np.int8) * EVIDENCE.index("inferred")
    evidence[fit.seen] = EVIDENCE.index("observed")
    evidence[curated.rows] = EVIDENCE.index("curated")
    return evidence


def _decay(tree: Tree, slope: Floats) -> Floats:
    decay = -np.log(slope.clip(1e-3, 1))
    kernels.accumulate(tree.parent, decay)
    return decay
