"""Track a movie: score the events, find their marginals by belief propagation, repeat, and choose a lineage.

Each round works in overlapping windows of time, which bound its memory and give each thread its share.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.special import expit, logit
from threadpoolctl import threadpool_limits

from embryodb.core.arrays import Flags, Floats, Ints
from embryodb.core.graphs import edge_keys
from embryodb.core.parallel import stream
from embryodb.core.progress import progress
from embryodb.tracking import features
from embryodb.tracking import parameters as p
from embryodb.tracking.appearance import Appearance, AppearanceTerm
from embryodb.tracking.candidates import Events, candidate_events, candidate_links, doubtful_slots
from embryodb.tracking.constraints import Constraints
from embryodb.tracking.features import Context, History
from embryodb.tracking.graph import Detections, LinkEstimate, Value, cached_property
from embryodb.tracking.ilp import choose_events
from embryodb.tracking.model import Model, Networks, built_in_model, predict
from embryodb.tracking.motion import Motion, frame_drift, initial_links, without_jumps


@dataclass(frozen=True)
class Settings:
    gap: int = 2  # the most frames in a row that a nucleus may be missing from
    shortest_cycle: float = 0  # in usual intervals
    seconds: float = 30  # for each integer program


@dataclass(frozen=True)
class Solution:
    parent: Ints
    probability: Floats  # of the link from the parent
    optimality_gap: float
    events: Events  # that the last round left in doubt
    marginals: Floats  # of the events


def release_memory() -> None:
    """Give back what threads have freed, which the C library would keep for them alone."""
    pa.system_memory_pool().release_unused()


@dataclass(frozen=True)
class Windows:
    """Their cores divide the frames between them, in a way that does not depend on the number of threads."""

    nuclei: Detections
    constraints: Constraints
    appearance: Appearance
    gap: int

    @cached_property
    def all(self) -> list["Window"]:
        nuclei, reach = self.nuclei, self.gap + 1 + p.HALO
        cores = np.cumsum(np.minimum(nuclei.counts / p.CORE_NUCLEI, 1 / p.CORE_FRAMES))
        cuts = np.searchsorted(cores, np.linspace(0, cores[-1], max(round(cores[-1]), 1), endpoint=False))
        pinned = np.flatnonzero(self.constraints.parent >= 0)
        pins = nuclei.frame[np.stack([self.constraints.parent[pinned], pinned])]
        pins, found = pins[:, pins[1] - pins[0] > 1], []
        for begin, end in pairwise([*cuts.tolist(), nuclei.frames]):
            seen = pins[:, ((pins >= begin - reach) & (pins < end + reach)).any(axis=0)]  # with both ends
            first, stop = seen.min(initial=begin - reach), seen.max(initial=end + reach - 1) + 1
            frames = max(first, 0), begin, end, min(stop, nuclei.frames)
            found.append(Window(nuclei, self.constraints, self.appearance, self.gap, *frames))
        return found

    def map(self, work: Callable[["Window"], Value]) -> list[Value]:
        """Windows keep their neighbour lists from one call to the next, unless the movie is too large for that."""
        sizes = [window.rows.stop - window.rows.start for window in self.all]
        if sum(sizes) <= p.KEPT_NUCLEI:
            return list(stream(work, self.all))
        threads = max(p.BUSY_NUCLEI // max(sizes), 1)
        results = stream(lambda window: work(replace(window)), self.all, threads)
        found = list(progress(results, "Linking windows", len(sizes)))
        release_memory()
        return found


@dataclass(frozen=True)
class Window:
    """It decides the ways into the frames of its core. Those around that give the competitors and the context."""

    movie: Detections
    movie_constraints: Constraints
    appearance: Appearance
    gap: int
    first: int
    core_first: int
    core_stop: int
    stop: int

    @cached_property
    def rows(self) -> slice:
        """Its nuclei among the movie's."""
        return slice(*self.movie.starts[[self.first, self.stop]].tolist())

    @cached_property
    def core(self) -> slice:
        """The core's nuclei among its own."""
        return slice(*(self.movie.starts[[self.core_first, self.core_stop]] - self.rows.start).tolist())

    @cached_property
    def nuclei(self) -> Detections:
        return self.movie.during(self.first, self.stop)

    @cached_property
    def scored(self) -> Flags:
        """Whether a nucleus is so near the core that its links are judged."""
        frame = self.movie.frame[self.rows]
        return (frame >= self.core_first - self.gap - 1) & (frame < self.core_stop + max(self.gap, 1))

    @cached_property
    def constraints(self) -> Constraints:
        return self.movie_constraints.within(self.rows)

    @cached_property
    def relatives(self) -> Ints:
        links = self.constraints.relatives(self.nuclei)
        return links[:, np.diff(self.nuclei.frame[links], axis=0)[0] <= self.gap + 1]

    @cached_property
    def appearance_term(self) -> AppearanceTerm | None:
        return AppearanceTerm(self.appearance[self.rows], self.nuclei.frame) if self.appearance else None

    def links(self, whole: LinkEstimate) -> LinkEstimate:
        parent = np.maximum(whole.parent[self.rows] - self.rows.start, -1, dtype=np.intp)
        return LinkEstimate(parent, whole.probability[self.rows] * (parent >= 0))

    def decided(self, links: LinkEstimate) -> tuple[Ints, Floats]:
        """The parents in the movie, and the probabilities, of the core."""
        parent = links.parent[self.core].astype(np.int32)
        return parent + (parent >= 0) * np.int32(self.rows.start), links.probability[self.core].copy()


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

    The first round scores every link, and later ones only the doubtful links and those that they compete with.
    From links to `start` with, which are nearly right, only the last rounds are run, and every link is doubted.
    """
    constraints, settings = constraints or Constraints.none(len(nuclei)), settings or Settings()
    with threadpool_limits(1):  # the products are small, and the windows take the cores
        windows = Windows(nuclei, constraints, appearance or Appearance(), settings.gap)
        links, decided, events, probability = _rounds(windows, model or built_in_model(), start)
    del windows
    release_memory()
    limits = settings.shortest_cycle, settings.seconds
    chosen, gap = choose_events(nuclei, events, probability, decided, constraints, *limits)
    pinned = constraints.parent >= 0
    parent = np.where(pinned, constraints.parent, events.parents(chosen, decided))
    marginal = np.where(decided >= 0, links.probability, events.link_probability(probability, parent))
    calibrated = expit(logit(marginal.astype(np.float32)) / p.TEMPERATURE)
    return Solution(parent, np.where(pinned, 1, calibrated), gap, events, probability)


def _rounds(
    windows: Windows, model: Model, start: LinkEstimate | None
) -> tuple[LinkEstimate, Ints, Events, Floats]:
    """The last estimate, its parents where they are sure, and the last round's other events and marginals."""
    drift, spacing = map(np.hstack, zip(*windows.map(_survey), strict=True))
    nuclei, drift = without_jumps(windows.nuclei, drift, spacing)
    windows = windows if nuclei is windows.nuclei else replace(windows, nuclei=nuclei)
    last = len(model.rounds) - 1
    if start is None:
        links, scatter = _joined(windows.map(partial(_first_estimate, drift)))
    else:
        links, scatter = windows.constraints.imposed(start), None
    for number in progress(range(last if start else 0, p.MOST_ROUNDS), "Linking"):
        history, sure = History(nuclei, links, spacing, scatter), p.SURE if number else p.SURE_AT_FIRST
        found = windows.map(partial(_round, history, model, number, np.inf if start else sure))
        before, (links, scatter) = history.links.parent, _joined(found)
        if number == p.MOST_ROUNDS - 1 or (number >= last and (links.parent != before).mean() <= p.CONVERGED):
            break
        del history
        found.clear()
    *_, undecided, parts, chances = zip(*found, strict=True)
    events = Events.joined(len(nuclei), parts, [window.rows.start for window in windows.all])
    probability = np.hstack(sum(zip(*map(Events.by_kind, parts, chances), strict=True), ()))
    return links, np.where(np.hstack(undecided), -1, links.parent), events, probability


def _joined(found: Sequence[Sequence[Any]]) -> tuple[LinkEstimate, Floats | None]:
    """The movie's links and scatter, from the parents, probabilities and scatter of each core."""
    parent, probability, scatter, *_ = zip(*found, strict=True)
    return LinkEstimate(np.hstack(parent), np.hstack(probability)), np.sum(scatter, axis=0)


def _survey(window: Window) -> tuple[Floats, Floats]:
    """The drift of each frame of the core, and the spacing of its nuclei."""
    frames = slice(window.core_first - window.first, window.core_stop - window.first)
    return frame_drift(window.nuclei)[:, frames], window.nuclei.spacing[window.core].copy()


def _first_estimate(drift: Floats, window: Window) -> tuple[Ints, Floats, Floats]:
    """Without the pins: the first round's networks have never seen an estimate with a division or a gap."""
    links = initial_links(window.nuclei, drift[:, window.first : window.stop])
    return *window.decided(links), Motion(window.nuclei, links).scatter(window.core)


def _round(history: History, model: Model, number: int, sure: float, window: Window) -> tuple[Any, ...]:
    """The core's links and scatter; and unless more rounds must follow, its undecided ways in, events and marginals."""
    context = Context(window.nuclei, window.links(history.links), history, window.rows.start)
    doubtful, last = doubtful_slots(context, sure) & window.scored, len(model.rounds) - 1
    slots = doubtful, doubtful[0] | doubtful[1] if number else window.scored
    networks, constraints, core = model.rounds[min(number, last)], window.constraints, window.core
    events, score = scored_events(context, networks, constraints, window.gap, window.relatives, *slots)
    probability = marginals(events, score)
    if window.appearance_term:
        probability = marginals(events, score + window.appearance_term(context.links, events, probability))
    links = constraints.imposed(events.estimate(probability, context.links))
    found = *window.decided(links), context.motion.scatter(core)
    if number < last:
        return found
    return *found, *_undecided(events, probability, core, p.DECIDED if sure < 1 else sure)


def _undecided(
    events: Events, probability: Floats, core: slice, limit: float
) -> tuple[Flags, Events, Floats]:
    """The core's ways in that no move above the limit decides, and its events that may yet be chosen."""
    (event, slot), slots = events.cover, 2 * events.nuclei
    decided = (probability > limit) & (np.arange(len(events)) < events.bounds[1])
    decided[event[np.bincount(slot, decided[event], slots)[slot] > 1]] = False  # if messages did not settle
    taken = np.bincount(slot, decided[event], slots) > 0
    owner = np.hstack([events.moves[1], events.divisions[1], *events.kinds[2:]])
    kept = (owner >= core.start) & (owner < core.stop) & (probability > p.IMPOSSIBLE)
    kept[event[taken[slot]]] = False
    undecided = (np.bincount(events.starts, minlength=events.nuclei) > 0) & ~taken[: events.nuclei]
    return undecided[core], events[kept], probability[kept]


def scored_events(
    context: Context,
    networks: Networks,
    constraints: Constraints,
    gap: int,
    relatives: Ints,
    doubtful: Flags,
    opened: Flags | bool = True,
) -> tuple[Events, Floats]:
    """The candidate events under a link estimate, and their scores."""
    near = relatives[:, np.broadcast_to(opened, len(context.nuclei))[relatives].any(axis=0)]
    candidates = candidate_links(context, gap, doubtful, opened, near)
    kept = np.isin(edge_keys(candidates), edge_keys(relatives)) if relatives.size else None
    events = candidate_events(context, candidates, networks, opened, kept).including(constraints.pins)
    score = network_scores(context, events, networks).clip(-p.SCORE_LIMIT, p.SCORE_LIMIT)
    return events, score + constraints.log_prior(events, relatives)


def network_scores(context: Context, events: Events, networks: Networks) -> Floats:
    involved = np.flatnonzero(np.bincount(np.hstack([events.starts, events.ends])))
    unlinked = np.empty((events.nuclei, 3), np.float32)
    unlinked[involved] = predict(networks["nuclei"], partial(features.of_nuclei, context), [involved])
    moves = predict(networks["moves"], partial(features.of_moves, context), events.moves)
    divisions = predict(networks["divisions"], partial(features.of_divisions, context), events.divisions)
    rest = (column[kind] for column, kind in zip(unlinked.T, events.kinds[2:], strict=True))
    return np.concatenate([moves[:, 0], divisions[:, 0], *rest], dtype=np.float64)


def marginals(events: Events, score: Floats) -> Floats:
    event, slot = events.cover
    number = np.cumsum(np.bincount(slot, minlength=1) > 0)
    return expit(belief_propagation(score, event, number[slot] - 1, number[-1]))


def belief_propagation(
    score: Any, event: Any, slot: Any, slots: int, total: Callable[..., Any] = np.bincount, xp: Any = np
) -> Any:
    """Each event's log odds, where an exact cover weighs the exponential of its events' scores.

    Args:
        score: Of each event, in double precision.
        event: With `slot`, the pairs of an event and a slot that it fills.
        total: Sums by index, as `np.bincount` does. Training passes torch's, and torch as `xp`.
    """
    alone = total(event, xp.ones_like(score[event]), len(score))[event] == 1
    # An event of one slot always makes the same claim on it, so it needs no message until the end.
    single, its_slot, event, slot = event[alone], slot[alone], event[~alone], slot[~alone]
    constant = total(its_slot, xp.exp(score[single].clip(-60, 60)), slots)[slot]
    odds, message = score, xp.zeros_like(constant)
    for sweep in range(p.SWEEPS):
        claim = xp.exp((odds[event] - message).clip(-60, 60))
        claims, damping = total(slot, claim, slots), p.DAMPING if sweep else 0
        others = (claims * (1 + p.CANCELLATION_GUARD))[slot] - claim + constant
        message = damping * message - (1 - damping) * xp.log(others)
        odds = score + total(event, message, len(score))
    return odds - total(single, xp.log(claims[its_slot] + p.LEAST_CLAIM), len(score))
