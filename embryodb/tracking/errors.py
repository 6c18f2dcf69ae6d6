"""Find the likely errors of a lineage, whoever tracked it, and list them for proofreading.

The tracker scores every event once more in the light of the given links. A network then turns those marginals, for a
link and for the links around it, into the probability that a nucleus has the wrong parent, or wrongly one or none.
"""

import heapq
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from scipy.special import expit, logit

from embryodb.core.graphs import edge_keys, keyed_edges
from embryodb.core.lineage import Floats, Ints
from embryodb.tracking import features
from embryodb.tracking import parameters as p
from embryodb.tracking.candidates import doubtful_slots
from embryodb.tracking.constraints import Constraints
from embryodb.tracking.context import Context, stacked
from embryodb.tracking.graph import Detections, LinkEstimate, at
from embryodb.tracking.inference import Settings, marginals, scored_events
from embryodb.tracking.model import Network, built_in_model, predict
from embryodb.tracking.motion import correct_drift

BUILT_IN = Path(__file__).with_name("errors.safetensors")


@dataclass(frozen=True)
class LinkErrors:
    """About the way into each nucleus."""

    error: Floats  # the probability that it is wrong
    alternative: Ints  # the likeliest parent other than its own, or -1


class Evidence:
    """What the tracker makes of given links."""

    def __init__(self, nuclei: Detections, links: LinkEstimate) -> None:
        self.context, count = Context(correct_drift(nuclei), links), len(nuclei)
        free, networks = Constraints.none(count), built_in_model().rounds[-1]
        doubtful = doubtful_slots(self.context, np.inf)
        events, score = scored_events(self.context, networks, free, Settings.gap, free.forbidden, doubtful)
        probability = marginals(events, score)
        event, pairs = events.links
        keys, link = np.unique(edge_keys(pairs), return_inverse=True)
        (source, target), total = keyed_edges(keys), np.bincount(link, probability[event])
        own = source == links.parent[target]
        linked = np.bincount(target, total, count)
        self.right = np.where(links.parent < 0, 1 - linked, np.bincount(target, total * own, count))
        order = np.flatnonzero(~own)[np.argsort(total[~own])]
        self.alternative, rival = np.full(count, -1), np.zeros(count)
        self.alternative[target[order]], rival[target[order]] = source[order], total[order]
        spurious = np.zeros(count)
        spurious[events.false] = probability[events.bounds[4] :]
        ends = probability[events.bounds[3] : events.bounds[4]]
        self.summary = _summary(self, _log_odds(1 - self.right), *map(_log_odds, (rival, spurious, ends)))

    def features(self, nucleus: Ints) -> Floats:
        parent = self.context.links.parent[nucleus]
        source = np.where(parent < 0, self.alternative[nucleus], parent)
        lone = source < 0
        move = features.of_moves(self.context, np.where(lone, 0, source), np.where(lone, -1, nucleus))
        return np.hstack([self.summary[nucleus], move * ~lone[:, None]])


def _log_odds(probability: Floats) -> Floats:
    """From 0, for an event that does not happen."""
    return logit(probability.clip(expit(-p.ODDS_LIMIT), expit(p.ODDS_LIMIT))) + p.ODDS_LIMIT


def _summary(evidence: Evidence, wrong: Floats, rival: Floats, spurious: Floats, ends: Floats) -> Floats:
    """The log odds at a nucleus and at those that are linked to it, near it, or compete with it."""
    links, nuclei, other = evidence.context.links, evidence.context.nuclei, evidence.alternative
    onward, near = links.child_mean(wrong), at(wrong, nuclei.neighbours)
    related = (
        links.parent,
        links.sister,
        links.next,
        links.first,
        other,
        np.where(other < 0, -1, links.next[other]),
    )
    return stacked(
        len(nuclei),
        links.parent < 0,
        links.newborn,
        links.child_count == 0,
        at(links.child_count == 0, other),
        (nuclei.frame[other] - np.where(links.parent < 0, nuclei.frame, nuclei.frame[links.parent]))
        * (other >= 0),
        *(wrong, rival, spurious, ends, onward, links.child_mean(onward), near[0], near.max(axis=0)),
        nuclei.moving_average(expit(wrong - p.ODDS_LIMIT), np.ones(len(nuclei)), *p.BREAK_RATE_WINDOW),
        *(at(values, index) for index in related for values in (wrong, rival, spurious, ends)),
    )


@cache
def built_in_network() -> Network:
    return [values for _, values in sorted(load_file(BUILT_IN).items())]


def error_probabilities(
    nuclei: Detections, links: LinkEstimate, network: Network | None = None
) -> LinkErrors:
    evidence = Evidence(nuclei, links)
    odds = predict(network or built_in_network(), evidence.features, [np.arange(len(nuclei))])[:, 0]
    return LinkErrors(np.where(nuclei.frame > 0, expit(odds), 0), evidence.alternative)


def worst_first(parent: Ints, link_errors: LinkErrors, count: int) -> tuple[Ints, Floats]:
    """At most so many nuclei to look at, and the errors that each is expected to show and no earlier one did.

    A nucleus shows its links both ways, and the other links of its parent, or of the likeliest if it has none. So it
    shows both errors of a swap. They are chosen greedily, as in maximum coverage.
    """
    pool = np.flatnonzero(link_errors.error >= p.LEAST_ERROR)
    pool = pool[np.argsort(-link_errors.error[pool], kind="stable")[: p.POOL_FACTOR * count]]
    left = dict(zip(pool.tolist(), link_errors.error[pool].tolist(), strict=True))
    onward: dict[int, list[tuple[int, float]]] = defaultdict(list)  # the errors that a source's links show
    for nucleus in left:
        onward[parent[nucleus]].append((nucleus, 1.0))
        onward[link_errors.alternative[nucleus]].append((nucleus, p.ALTERNATIVE_SHARE))
    onward[-1] = []

    def shown(nucleus: int) -> dict[int, float]:
        source = parent[nucleus] if parent[nucleus] >= 0 else link_errors.alternative[nucleus]
        return dict([*onward[source], *onward[nucleus], (nucleus, 1.0)])

    def loss(nucleus: int) -> float:
        """No other counts for more than its own link, so that a row is at the error and not beside it."""
        own = link_errors.error[nucleus]
        return -sum(min(left[other], own) * share for other, share in shown(nucleus).items())

    queue = sorted((loss(nucleus), nucleus) for nucleus in left)
    listed: dict[int, float] = {}
    while queue and len(listed) < count and -queue[0][0] >= p.LEAST_ERROR:
        before, nucleus = heapq.heappop(queue)
        if (now := loss(nucleus)) > before:
            heapq.heappush(queue, (now, nucleus))
            continue
        listed[nucleus] = -now
        for other, share in shown(nucleus).items():
            left[other] *= 1 - share
    return np.array(list(listed), np.int64), np.array(list(listed.values()))
