"""Track a movie: score the events, find their marginals by belief propagation, repeat, and choose a lineage."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, logit

from embryodb.core.graphs import edge_keys, unique_edges
from embryodb.core.lineage import Floats, Ints
from embryodb.core.progress import progress
from embryodb.tracking import features
from embryodb.tracking import parameters as p
from embryodb.tracking.appearance import Appearance, AppearanceTerm
from embryodb.tracking.candidates import Events, candidate_events, candidate_links
from embryodb.tracking.constraints import Constraints
from embryodb.tracking.context import Context
from embryodb.tracking.graph import Detections, LinkEstimate
from embryodb.tracking.ilp import choose_events
from embryodb.tracking.model import Model, Networks, built_in_model, predict
from embryodb.tracking.motion import correct_drift, initial_links


@dataclass(frozen=True)
class Settings:
    gap: int = 2  # the most frames in a row that a nucleus may be missing from
    shortest_cycle: float | None = None  # in usual intervals
    seconds: float = 30  # for each integer program


@dataclass(frozen=True)
class Solution:
    parent: Ints
    probability: Floats  # of the link from the parent
    optimality_gap: float
    events: Events
    marginals: Floats  # of the events


def find_tracks(
    nuclei: Detections,
    appearance: Appearance | None = None,
    constraints: Constraints | None = None,
    model: Model | None = None,
    settings: Settings | None = None,
    start: LinkEstimate | None = None,
) -> Solution:
    """Each round scores the events in the light of the last round's links:

    score = network(features) + log_prior(constraints) + log_likelihood_ratio(appearance)

    From links to `start` with, which are nearly right, only the last rounds are run.
    """
    constraints = constraints or Constraints.none(len(nuclei))
    model, settings, nuclei = model or built_in_model(), settings or Settings(), correct_drift(nuclei)
    links, relatives = constraints.imposed(start or initial_links(nuclei)), constraints.relatives(nuclei)
    relatives = relatives[:, np.diff(nuclei.frame[relatives], axis=0)[0] <= settings.gap + 1]
    appearance_term = AppearanceTerm(appearance, nuclei.frame) if appearance else None
    for number in progress(range(len(model.rounds) - 1 if start else 0, p.MOST_ROUNDS), "Linking"):
        networks, context = model.rounds[min(number, len(model.rounds) - 1)], Context(nuclei, links)
        events, score = scored_events(context, networks, constraints, settings.gap, relatives)
        probability = marginals(events, score)
        if appearance_term:
            probability = marginals(events, score + appearance_term(links, events, probability))
        links = constraints.imposed(events.estimate(probability))
        if number >= len(model.rounds) - 1 and (links.parent != context.links.parent).mean() <= p.CONVERGED:
            break
    chosen, gap = choose_events(
        nuclei, events, probability, constraints, settings.shortest_cycle, settings.seconds
    )
    pinned = constraints.parent >= 0
    parent = np.where(pinned, constraints.parent, events.parents(chosen))
    calibrated = expit(logit(events.link_probability(probability, parent)) / p.TEMPERATURE)
    return Solution(parent, np.where(pinned, 1, calibrated), gap, events, probability)


def scored_events(
    context: Context, networks: Networks, constraints: Constraints, gap: int, relatives: Ints
) -> tuple[Events, Floats]:
    """The candidate events under a link estimate, and their scores."""
    candidates, kept = candidate_links(context, gap), None
    if relatives.size:
        candidates = unique_edges(np.hstack([candidates, relatives]))
        kept = np.isin(edge_keys(candidates), edge_keys(relatives))
    events = candidate_events(context, candidates, networks, kept).including(constraints.pins)
    score = network_scores(context, events, networks).clip(-p.SCORE_LIMIT, p.SCORE_LIMIT)
    return events, score + constraints.log_prior(events, relatives)


def network_scores(context: Context, events: Events, networks: Networks) -> Floats:
    moves = predict(networks["moves"], partial(features.of_moves, context), events.moves)
    divisions = predict(networks["divisions"], partial(features.of_divisions, context), events.divisions)
    unlinked = predict(networks["nuclei"], partial(features.of_nuclei, context), [np.arange(events.nuclei)])
    start, end, false = unlinked.T
    return np.concatenate([moves[:, 0], divisions[:, 0], start, end, false[events.false]], dtype=np.float64)


def marginals(events: Events, score: Floats) -> Floats:
    return expit(belief_propagation(score, *events.cover, 2 * events.nuclei))


def belief_propagation(
    score: Any, event: Any, slot: Any, slots: int, total: Callable[..., Any] = np.bincount, xp: Any = np
) -> Any:
    """Each event's log odds, where an exact cover weighs the exponential of its events' scores.

    Args:
        score: Of each event, in double precision.
        event: With `slot`, the pairs of an event and a slot that it fills.
        total: Sums by index, as `np.bincount` does. Training passes torch's, and torch as `xp`.
    """
    odds, message = score, xp.zeros_like(score[event])
    for sweep in range(p.SWEEPS):
        claim = xp.exp((odds[event] - message).clip(-60, 60))
        others = (total(slot, claim, slots) * (1 + p.CANCELLATION_GUARD))[slot] - claim
        damping = p.DAMPING if sweep else 0
        message = damping * message - (1 - damping) * xp.log(others)
        odds = score + total(event, message, len(score))
    return odds
