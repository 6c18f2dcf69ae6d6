"""Proofreading: find the likely errors of a lineage, whoever tracked it, and solve the links around an edit again.

The tracker scores every event once more in the light of the given links. A network then turns those marginals, for a
link and for the links around it, into the probability that a nucleus has the wrong parent, or wrongly one or none.
"""

import heapq
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
from safetensors.numpy import load_file
from scipy.special import expit, logit

from embryodb.core.arrays import Flags, Floats, Ints
from embryodb.core.graphs import edge_keys, keyed_edges
from embryodb.tracking import features
from embryodb.tracking import parameters as p
from embryodb.tracking.candidates import doubtful_slots
from embryodb.tracking.constraints import Constraints
from embryodb.tracking.features import Context, stacked
from embryodb.tracking.graph import Detections, LinkEstimate, at
from embryodb.tracking.inference import Settings, find_tracks, marginals, scored_events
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
    rival_next = np.where(other < 0, -1, links.next[other])
    related = links.parent, links.sister, links.next, links.first, other, rival_next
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


def error_probabilities(nuclei: Detections, links: LinkEstimate) -> LinkErrors:
    evidence = Evidence(nuclei, links)
    odds = predict(built_in_network(), evidence.features, [np.arange(len(nuclei))])[:, 0]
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


@dataclass(frozen=True)
class Movie:
    """Nuclei in order of time, with the links that they have now."""

    time: Floats
    position: Floats
    volume: Floats | None
    parent: Ints


@dataclass(frozen=True)
class Alternative:
    """One way in which a nucleus may have come about."""

    kind: Literal["move", "division", "start", "spurious"]
    nuclei: tuple[int, ...]  # its parent, and in a division its sister
    probability: float


class Neighbourhood:
    """The nuclei near some seeds are free. The rest of the window keeps its links, and gives the context."""

    def __init__(self, movie: Movie, constraints: Constraints, seeds: Ints) -> None:
        frame = np.unique(movie.time, return_inverse=True)[1]
        self.nuclei, free = _window(frame, movie.position, seeds)
        self.index = np.full(len(frame) + 1, -1)
        self.index[self.nuclei] = np.arange(len(self.nuclei))
        links, (source, target) = movie.parent.copy(), constraints.forbidden
        links[target[links[target] == source]] = -1
        links = np.where(constraints.parent >= 0, constraints.parent, links)
        pinned, parent = constraints.parent[self.nuclei], links[self.nuclei]
        self.free = free & (pinned < 0) & ((parent < 0) | (self.index[parent] >= 0))
        kept = np.where(self.free, -1, parent)
        forbidden = self.index[constraints.forbidden]
        # A link that leaves the window must not look like a track that could go on inside it.
        leaves = np.isin(self.nuclei, links[self.index[:-1] < 0])
        local = Constraints(
            self.index[kept],
            forbidden[:, (forbidden >= 0).all(axis=0)],
            constraints.dies[self.nuclei] | leaves,
            None if constraints.family is None else constraints.family[self.nuclei],
        )
        volume = None if movie.volume is None else movie.volume[self.nuclei]
        detections = Detections.of(movie.time[self.nuclei], movie.position[self.nuclei], volume)
        now = self.index[parent]
        start = LinkEstimate(now, np.where(self.free, p.FREED, 1).astype(np.float32) * (now >= 0))
        self.solution = find_tracks(detections, constraints=local, start=start)

    def links(self) -> tuple[Ints, Ints, Floats]:
        """The free nuclei, the parent of each or -1, and its probability."""
        parent = np.append(self.nuclei, -1)[self.solution.parent[self.free]]
        probability = np.where(parent < 0, np.nan, self.solution.probability[self.free])
        return self.nuclei[self.free], parent, probability

    def alternatives(self, nucleus: int) -> list[Alternative]:
        """Likeliest first."""
        events, own, names = self.solution.events, int(self.index[nucleus]), self.nuclei.tolist()
        event, slot = events.cover
        event = event[slot == own]
        probability = self.solution.marginals[event] ** (1 / p.TEMPERATURE)
        found = []
        for one, chance in zip(event.tolist(), (probability / probability.sum()).tolist(), strict=True):
            if one < events.bounds[1]:
                found.append(Alternative("move", (names[events.moves[0, one]],), chance))
            elif one < events.bounds[2]:
                mother, *daughters = events.divisions[:, one - events.bounds[1]]
                found.append(Alternative("division", (names[mother], names[sum(daughters) - own]), chance))
            else:
                found.append(Alternative("start" if one < events.bounds[3] else "spurious", (), chance))
        found = [one for one in found if one.probability >= p.LEAST_ALTERNATIVE]
        return sorted(found, key=lambda one: -one.probability)[: p.MOST_ALTERNATIVES]


def _window(frame: Ints, position: Floats, seeds: Ints) -> tuple[Ints, Flags]:
    """The nuclei of the frames around the seeds, or the nearest of them, and which of those are free."""
    bounds = np.searchsorted(frame, np.arange(frame[-1] + 2))
    first, last, reach = frame[seeds].min(), frame[seeds].max(), p.LOCAL_FRAMES

    def span(reach: int) -> range:
        return range(max(first - reach, 0), min(last + reach, frame[-1]) + 1)

    def count(frames: range) -> int:
        return bounds[frames.stop] - bounds[frames.start]

    while len(span(reach)) <= frame[-1] and count(span(reach)) < p.LOCAL_NUCLEI:
        reach += 1
    crowded = reach == p.LOCAL_FRAMES
    most = max(p.LOCAL_NUCLEI // len(span(reach)), 4 * p.FREE_NEIGHBOURS * len(seeds)) if crowded else None
    kept, free = [], [seeds]
    for index in span(reach):
        own = np.arange(*bounds[index : index + 2])
        distance = np.linalg.norm(position[own, None] - position[seeds], axis=2)
        kept.append(own[np.argsort(distance.min(axis=1))[:most]])
        near = np.abs(frame[seeds] - index) <= p.FREE_FRAMES
        free.append(own[np.argsort(distance[:, near], axis=0)[: p.FREE_NEIGHBOURS]].ravel())
    nuclei = np.sort(np.concatenate(kept))
    return nuclei, np.isin(nuclei, np.concatenate(free))
