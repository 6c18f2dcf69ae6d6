"""The networks' inputs for each candidate event under a link estimate, which depend on no unit, pose or frame rate.

Whatever describes a nucleus's past leaves out its links to the future, and the other way round, so that
a link is judged by the rest of the lineage and never by itself.
"""

from collections.abc import Callable

import numpy as np

from embryodb.core.arrays import Flags, Floats, Ints
from embryodb.core.lineage import cycle_length
from embryodb.tracking import parameters as p
from embryodb.tracking.graph import (
    Detections,
    LinkEstimate,
    asinh,
    at,
    dot,
    length,
    median,
    nearest,
    smoothed,
)
from embryodb.tracking.motion import Motion


class History:
    """What a link estimate says of the whole movie, and of its cells' lives, which no window of time can see."""

    def __init__(
        self, nuclei: Detections, links: LinkEstimate, spacing: Floats, scatter: Floats | None = None
    ) -> None:
        self.nuclei, self.links, self.scatter = nuclei, links, scatter
        self.log_cycle, self.rates = self._log_cycle(), self._rates()

        # Growth and its noise are by frame, as both change with the interval and with how many cells come and go.
        seen = np.flatnonzero(nuclei.sized & (links.next >= 0))
        seen = seen[nuclei.sized[links.next[seen]]]
        change, frame = nuclei.size[links.next[seen]] - nuclei.size[seen], nuclei.frame[seen]
        usual, counts = median(change, 0), np.bincount(frame, minlength=nuclei.frames)
        limit = 4 * median(np.abs(change - usual), p.DEFAULT_SIZE_NOISE)
        total = np.bincount(frame, change.clip(usual - limit, usual + limit), nuclei.frames)
        self.growth = smoothed(total, counts, *p.GROWTH_WINDOW)
        total = np.bincount(frame, np.abs(change - self.growth[frame]).clip(max=limit), nuclei.frames)
        self.size_noise = smoothed(total, counts, *p.GROWTH_WINDOW) + p.SIZE_NOISE_FLOOR

        # The logarithms of the distance between new sisters, in spacings, and of the volume that they gain.
        one = np.flatnonzero(links.sister >= 0)
        other, mother, size = links.sister[one], links.parent[one], nuclei.size
        apart = length(nuclei.position[:, one] - nuclei.position[:, other]) / spacing[mother]
        gain = np.logaddexp(size[one], size[other]) - size[mother] - self.growth[nuclei.frame[mother]]
        self.usual_apart = median(np.log(apart + p.DISTANCE_FLOOR), p.DEFAULT_LOG_SISTER_DISTANCE)
        self.usual_gain = median(gain[nuclei.sized[one] & nuclei.sized[other] & nuclei.sized[mother]], 0)

    def time(self, nucleus: Ints | slice) -> Floats:
        return self.nuclei.times.take(self.nuclei.frame[nucleus])

    def life(self, nucleus: Ints) -> Floats:
        return self.time(self.links.last[nucleus]) - self.time(self.links.first[nucleus]) + 1

    def divides(self, nucleus: Ints) -> Flags:
        """Whether the life of a nucleus's cell ends in a division."""
        return self.links.child_count[self.links.last[nucleus]] > 1

    def _log_cycle(self) -> Floats | None:
        """The logarithm of the usual cell cycle in each frame, if any cycle is complete."""
        links, first = self.links, np.flatnonzero(self.links.previous < 0)
        life, parent, birth = self.life(first), links.parent[first], self.time(first) - 1 / 2
        whole = links.newborn[first] & self.divides(first) & (life > 1)
        if not whole.any():
            return None
        mother = np.where(parent < 0, -1, np.searchsorted(first, links.first[parent]))
        return np.log(cycle_length(mother, birth, birth + life * whole, self.nuclei.times), dtype=np.float32)

    def _rates(self) -> Floats:
        """How often each kind of event happens in the movie and around each frame, and how full that is, as rows."""
        links, frame, counts = self.links, self.nuclei.frame, self.nuclei.counts
        starts, ends = (links.parent < 0) & (frame > 0), (links.child_count == 0) & (frame < frame[-1])
        skips = (links.parent >= 0) & (frame - frame[links.parent] > 1)
        kinds = starts & ~ends, ends & ~starts, starts & ends, skips, links.child_count > 1
        events = [np.bincount(frame[one], minlength=len(counts)) for one in kinds]
        appears, vanishes, _, _, divides = events
        population = np.log(counts + 10)

        def log_rate(event: Ints, window: tuple[float, float], floor: float) -> Floats:
            return np.log(smoothed(event, counts, *window) + floor)

        return stacked(
            len(counts),
            *(np.log(event.sum() / len(frame) + p.MOVIE_RATE_FLOOR) for event in events),
            *(log_rate(event, p.BREAK_RATE_WINDOW, p.SLOW_RATE_FLOOR) for event in (appears, vanishes)),
            log_rate(divides, p.DIVISION_RATE_WINDOW, p.SLOW_RATE_FLOOR),
            *(log_rate(event, p.FAST_RATE_WINDOW, p.FAST_RATE_FLOOR) for event in (vanishes, divides)),
            asinh(10 * np.diff(population, append=population[-1])),
            np.log(np.minimum(counts, 200)),
        ).T


class _Memo:
    """Features of nuclei, as rows, that are found when a nucleus's are first asked for."""

    def __init__(self, nuclei: int) -> None:
        self._known, self._values = np.zeros(nuclei, bool), np.zeros((0, nuclei))

    def __call__(self, find: Callable[[Ints], Floats], nucleus: Ints) -> Floats:
        if len(missing := nucleus[~self._known[nucleus]]) or not len(self._values):
            found = find(missing)
            if not len(self._values):
                self._values = np.empty((len(found), len(self._known)), found.dtype)
            for known, new in zip((self._known, *self._values), (True, *found), strict=True):
                known[missing] = new
        return self._values.take(nucleus, axis=1)


class Context:
    """The nuclei are a whole movie, or a window of the one in `history` that begins with its nucleus `offset`."""

    def __init__(
        self, nuclei: Detections, links: LinkEstimate, history: History | None = None, offset: int = 0
    ) -> None:
        self.history = history = history or History(nuclei, links, nuclei.spacing)
        self.nuclei, self.links, self.motion = nuclei, links, Motion(nuclei, links, history.scatter)
        whole, rows = history.links, slice(offset, offset + len(nuclei))
        self._offset, self._past, self._future = offset, _Memo(len(nuclei)), _Memo(len(nuclei))
        self._frame, self.time = history.nuclei.frame[rows], history.time(rows)
        self.age = self.time - history.time(whole.first[rows]) + 1
        self.remaining = history.time(whole.last[rows]) - self.time + 1
        self.from_birth = whole.newborn[whole.first[rows]]

        # Whether the move into a nucleus, or out of it, is confident.
        span = np.where(links.parent < 0, 0, nuclei.frame - nuclei.frame[links.parent])
        self.moved_in = (links.previous >= 0) & (span == 1)
        self.settled_in = self.moved_in & (links.probability > p.CONFIDENT)
        self.settled_out = (links.next >= 0) & self.settled_in[links.next]

        # The whitened residuals of the moves into and out of each nucleus.
        expected = nuclei.position.take(links.parent, axis=1) + self.motion.displacement(links.parent, span)
        rate = (span > 0) / np.maximum(span, 1).astype(np.float32)
        self.incoming = self.motion.whitening @ (nuclei.position - expected) * rate
        self.outgoing = links.child_mean(self.incoming)

        # How much more than usual a nucleus grows by the next frame, has grown, and its neighbours grow.
        self.growth, self.size_noise = history.growth[self._frame], history.size_noise[self._frame]
        self.growth_out = self.growth_in = self.neighbour_growth = np.zeros(len(nuclei), np.float32)
        if nuclei.sized.any():
            self.growth_out = self.excess_growth(np.arange(len(nuclei)), links.next, 1)[1] * (links.next >= 0)
            self.growth_in = at(self.growth_out, links.previous)
            weight = self.motion.weight * (links.next >= 0)
            usual = nuclei.moving_average(self.growth_out, weight, *p.NEIGHBOUR_GROWTH_WINDOW)
            self.neighbour_growth = nuclei.neighbour_mean(self.growth_out, weight, usual, p.GROWTH_PRIOR)

    def excess_growth(self, source: Ints, target: Ints, span: Floats | int) -> tuple[Flags, Floats]:
        """Whether both ends of each link have a size, and its change beyond what is usual in so many frames."""
        sized, size = self.nuclei.sized[source] & self.nuclei.sized[target], self.nuclei.size
        return sized, (size[target] - size[source] - span * self.growth[source]) * sized

    def size_surprise(self, change: Floats, source: Ints) -> Floats:
        """A change in size against the noise of its frame, on a log scale."""
        return np.log(np.abs(change) / self.size_noise[source] + p.SURPRISE_FLOOR)

    def phase(self, duration: Floats, nucleus: Ints) -> Floats | float:
        """The log ratio of a duration to the usual cell cycle, or 0 if that is unknown."""
        if self.history.log_cycle is None:
            return 0
        return (np.log(duration) - self.history.log_cycle.take(self._frame[nucleus])).clip(*p.PHASE_RANGE)

    def birth_axis(self, nucleus: Ints) -> Floats:
        """From the first nucleus of a cell to its sister, or 0."""
        links, position = self.history.links, self.history.nuclei.position
        first = links.first[nucleus + self._offset]
        return (position.take(links.sister[first], 1) - position.take(first, 1)) * (links.sister[first] >= 0)

    def general(self, nucleus: Ints) -> list[Floats | Flags | bool]:
        """What the movie is like around some nuclei, as rows of features."""
        nuclei, sized = self.nuclei, self.nuclei.sized[nucleus]
        return [
            *self.history.rates.take(self._frame[nucleus], axis=1),
            np.log(self.motion.noise[nucleus] / nuclei.spacing[nucleus]),
            np.log(self.size_noise[nucleus]) * sized,
            sized,
            nuclei.flat,
            nuclei.overlap is not None,
        ]

    def past(self, nucleus: Ints) -> Floats:
        return self._past(self._find_past, nucleus)

    def future(self, nucleus: Ints) -> Floats:
        return self._future(self._find_future, nucleus)

    def _find_past(self, some: Ints) -> Floats:
        nuclei, links, history, whole = self.nuclei, self.links, self.history, self.history.links
        first, age = whole.first[some + self._offset], self.age[some]
        mother, sister, log_age = whole.parent[first], whole.sister[first], np.log(age)
        mother_timed = self.from_birth[some] & whole.newborn[whole.first[mother]]
        sister_timed = (sister >= 0) & history.divides(sister)
        outflow = dot(nuclei.outward.take(some, axis=1), self.motion.flow.take(some, axis=1))
        return stacked(
            len(some),
            links.probability[some],
            at(links.probability, links.parent[some]),
            links.newborn[some],
            self.from_birth[some],
            history.nuclei.frame[first] == 0,
            whole.probability[first],
            log_age.clip(max=p.LOG_AGE_LIMIT),
            1 / age,
            self.phase(age, some),
            history.log_cycle is None,
            mother_timed,
            mother_timed * (log_age - np.log(history.life(mother))).clip(*p.LOG_RATIO_RANGE),
            sister_timed,
            sister_timed * asinh(10 * (log_age - np.log(history.life(sister)))),
            *nuclei.isolation[1].take(some, axis=1),
            nuclei.coverage[1][some],
            (outflow / nuclei.spacing[some]).clip(-p.NEAR_LIMIT, p.NEAR_LIMIT),
            self.neighbour_growth[some],
            *self._along_track(some, links.previous, first, self.incoming, self.growth_in),
        ).T

    def _find_future(self, some: Ints) -> Floats:
        nuclei, links, whole, remaining = self.nuclei, self.links, self.history.links, self.remaining[some]
        last = whole.last[some + self._offset]
        return stacked(
            len(some),
            links.onward_probability[some],
            at(links.onward_probability, links.children.take(some, axis=1)).mean(axis=0),
            links.child_count[some] > 1,
            whole.child_count[last] > 1,
            self.history.nuclei.frame[last] == self.history.nuclei.frames - 1,
            at(whole.probability, whole.children.take(last, axis=1)).mean(axis=0),
            np.log(remaining).clip(max=p.LOG_AGE_LIMIT),
            1 / remaining,
            self.phase(remaining, some),
            *nuclei.isolation[-1].take(some, axis=1),
            nuclei.coverage[0][some],
            *self._along_track(some, links.next, last, self.outgoing, self.growth_out),
        ).T

    def _along_track(
        self, some: Ints, onward: Ints, end: Ints, residual: Floats, growth: Floats
    ) -> list[Floats]:
        """A nucleus's surroundings, and how they, its speed and its size change along its cell in one direction."""
        nuclei, whole, noise, track = self.nuclei, self.history.nuclei, self.motion.noise[some], [some]
        for _ in range(3):
            track.append(np.where(track[-1] < 0, -1, onward[track[-1]]))
        lagged, decay = np.array(track), p.HISTORY_DECAY ** np.arange(4, dtype=np.float32)
        speed, size = length(at(residual, lagged)), at(nuclei.relative_size, lagged)
        distance, beyond = (np.log(nuclei.neighbour_distance.take(one, axis=1)) for one in track[:2])
        return [
            np.log(speed[0] / noise + p.RESIDUAL_FLOOR),
            np.log((speed.sum(axis=0) / noise + 1) / (1 + (speed > 0).sum(axis=0, dtype=np.float32))),
            *distance,
            *((distance - beyond) * (track[1] >= 0)),
            length(nuclei.outward.take(some, axis=1)),
            nuclei.border_distance[some],
            size[0],
            decay @ size / (decay @ (lagged >= 0)),
            asinh(growth[some] / self.size_noise[some]),
            (nuclei.size[some] - whole.size[end]).clip(-2, 2) * (nuclei.sized[some] & whole.sized[end]),
        ]


def stacked(count: int, *rows: np.ndarray | float) -> Floats:
    """Features as (count, features), each stored in one piece."""
    found = np.empty((len(rows), count), np.float32)
    for row, values in zip(found, rows, strict=True):
        row[:] = values
    return found.T


def of_nuclei(context: Context, nucleus: Ints) -> Floats:
    return stacked(len(nucleus), *context.general(nucleus), *context.past(nucleus), *context.future(nucleus))


def competition(context: Context, links: Ints) -> Floats:
    """For each link, as rows: its residual, and how that compares with the least and all others at each end."""
    nuclei, motion, (source, target) = context.nuclei, context.motion, links
    span, spacing = nuclei.frame[target] - nuclei.frame[source], nuclei.spacing[source]
    moved = nuclei.position.take(target, axis=1) - nuclei.position.take(source, axis=1)
    residual = length(motion.whitening @ (moved - motion.displacement(source, span)))
    cost = np.log(residual / spacing + p.DISTANCE_FLOOR) + (span > 1)
    found = [
        cost,
        np.log(residual / motion.noise[source] + p.RESIDUAL_FLOOR),
        np.log(length(moved) / spacing + p.DISTANCE_FLOOR),
    ]
    weight = np.exp(-p.SOFTMIN_SHARPNESS * cost.astype(np.float64))
    for end in links:
        least = np.full(len(nuclei), np.inf, cost.dtype)
        np.minimum.at(least, end, cost)
        others = np.bincount(end, weight)[end] - weight + p.COMPETITION_FLOOR
        found += [cost - least[end], cost + np.log(others) / p.SOFTMIN_SHARPNESS]
    return np.array(found, np.float32)


def of_links(context: Context, source: Ints, target: Ints, *competition: Floats) -> Floats:
    """The few features by which candidate links are pruned."""
    nuclei, links = context.nuclei, context.links
    sized, growth = context.excess_growth(source, target, 1)
    span, parent = nuclei.frame[target] - nuclei.frame[source], links.parent[target]
    return stacked(
        len(source),
        *competition,
        span > 1,
        span > 2,
        parent == source,
        links.sister[target] >= 0,
        (parent >= 0) & (parent == nuclei.neighbours[0][source]),
        np.log(1 + p.ERROR_FLOOR - links.probability[target].clip(max=1)),
        np.log(1 + p.ERROR_FLOOR - links.onward_probability[source].clip(max=1)),
        context.settled_in[target],
        context.settled_out[source],
        links.child_count[source].clip(max=2),
        links.parent[source] < 0,
        links.child_count[target] == 0,
        context.from_birth[source],
        np.log(context.age[source]).clip(max=p.LOG_AGE_LIMIT),
        context.phase(context.age[source], source),
        nuclei.neighbour_distance[0][target],
        growth.clip(*p.LOG_RATIO_RANGE),
        context.size_surprise(growth, source) * sized,
        *context.general(source),
    )


def of_moves(context: Context, source: Ints, target: Ints) -> Floats:
    nuclei, outgoing = context.nuclei, context.outgoing.take(target, axis=1)
    span = nuclei.frame[target] - nuclei.frame[source]
    growth = context.excess_growth(source, target, span.astype("f4"))[1]
    residual, motion = _motion_fit(context, source, nuclei.position.take(target, axis=1), span, outgoing)
    later = residual + outgoing + at(context.outgoing, context.links.next[target])
    return stacked(
        len(source),
        *motion,
        np.log(length(later) / context.motion.noise[source] + p.RESIDUAL_FLOOR),
        np.log(nuclei.spacing[target] / nuclei.spacing[source]),
        context.phase(context.age[source] + context.remaining[target], source),
        growth.clip(*p.LOG_RATIO_RANGE),
        *_size_change(context, growth, source, context.growth_out[target]),
        *_overlap(nuclei, source, target),
        *context.general(source),
        *context.past(source),
        *context.future(target),
    )


def of_divisions(context: Context, mother: Ints, one: Ints, other: Ints) -> Floats:
    nuclei, motion, links, position = context.nuclei, context.motion, context.links, context.nuclei.position
    origin, spacing, noise = position.take(mother, axis=1), nuclei.spacing[mother], motion.noise[mother]

    def offset(daughter: Ints) -> Floats:
        span = nuclei.frame[daughter] - nuclei.frame[mother]
        return position.take(daughter, axis=1) - origin - motion.displacement(mother, span)

    swap = length(offset(one)) > length(offset(other))
    near, far = np.where(swap, other, one), np.where(swap, one, other)
    to_near, to_far = offset(near), offset(far)
    spans = nuclei.frame[near] - nuclei.frame[mother], nuclei.frame[far] - nuclei.frame[mother]
    span = np.minimum(*spans)
    apart = length(to_far - to_near) + p.SISTER_FLOOR * spacing
    axis = (to_far - to_near) / apart
    white_axis = motion.whitening @ axis
    middle = origin + motion.displacement(mother, span) + (to_near + to_far) / 2
    outgoing = context.outgoing.take(near, axis=1), context.outgoing.take(far, axis=1)
    residual, fit = _motion_fit(context, mother, middle, span, (outgoing[0] + outgoing[1]) / 2)

    def separation(frames: int) -> Floats:
        a, b = near, far
        for _ in range(frames):
            a, b = (np.where(links.next[end] < 0, end, links.next[end]) for end in (a, b))
        return np.log(length(position.take(a, 1) - position.take(b, 1)) / spacing + p.DISTANCE_FLOOR)

    others = nuclei.neighbours[:4].take(near, axis=1)
    between = length(position.take(others, 1) - middle[:, None])
    between = np.where((others < 0) | (others == far), np.inf, between).min(axis=0)
    last_axis = context.birth_axis(mother)
    sized = nuclei.sized[mother] & nuclei.sized[near] & nuclei.sized[far]
    gain = (np.logaddexp(nuclei.size[near], nuclei.size[far]) - nuclei.size[mother]) * sized
    share = np.exp(nuclei.size[far] - nuclei.size[mother] - gain) * sized + ~sized / 2
    gain -= context.growth[mother] * sized
    growth_out = (context.growth_out[near] + context.growth_out[far]) / 2
    return stacked(
        len(mother),
        *fit,
        *(one > 1 for one in spans),
        np.log(apart / spacing),
        np.log(apart / spacing) - context.history.usual_apart,
        *(np.log(length(one) / spacing + p.MOVE_FLOOR) for one in (to_near, to_far)),
        np.log(length(motion.whitening @ to_near) / noise + p.RESIDUAL_FLOOR),
        _cosine(to_near, to_far, spacing, length(to_near), length(to_far)),
        length(white_axis),
        *(
            asinh(dot(one, white_axis) / noise)
            for one in (residual, *outgoing, context.incoming.take(mother, 1))
        ),
        np.abs(dot(axis, nuclei.outward.take(mother, axis=1))),
        np.abs(dot(axis, last_axis / (length(last_axis) + p.TINY))),
        separation(1),
        separation(4),
        np.log((between / apart).clip(*p.DISTANCE_RANGE)),
        *(np.log(apart / (nuclei.neighbour_distance[0][one] * nuclei.spacing[one])) for one in (near, far)),
        asinh(10 * np.abs(np.log(context.remaining[near] / context.remaining[far]))),
        np.log(context.remaining[near] * context.remaining[far] / context.age[mother] ** 2).clip(-4, 4),
        gain.clip(*p.LOG_RATIO_RANGE),
        *_size_change(context, gain - context.history.usual_gain * sized, mother, growth_out),
        *_overlap(nuclei, mother, near),
        *_overlap(nuclei, mother, far),
        share,
        np.log(np.abs(share - 1 / 2) + p.ASYMMETRY_FLOOR) * sized,
        np.log(length(to_near + share * (to_far - to_near)) / noise + p.RESIDUAL_FLOOR),
        *context.general(mother),
        *context.past(mother),
        *context.future(near),
        *context.future(far),
    )


def _motion_fit(
    context: Context, source: Ints, place: Floats, span: Ints, outgoing: Floats
) -> tuple[Floats, list[np.ndarray]]:
    """The whitened residual of a move to `place`, and how it fits the flow and the moves before and after."""
    nuclei, motion = context.nuclei, context.motion
    origin, spacing, noise = nuclei.position.take(source, 1), nuclei.spacing[source], motion.noise[source]
    moved = place - origin
    raw = moved - motion.displacement(source, span)
    residual = motion.whitening @ raw
    own, after = residual / noise, outgoing / noise
    before, earlier = (at(context.incoming, one) / noise for one in (source, context.links.previous[source]))
    back = own + before
    paths = own, own - before, own - after, back, own + after, back + after, back + earlier

    neighbours = nuclei.neighbours[: p.STRAIN_NEIGHBOURS].take(source, axis=1)
    weight = nuclei.affinity[: p.STRAIN_NEIGHBOURS].take(source, axis=1) * motion.weight.take(neighbours)
    was = nuclei.position.take(neighbours, axis=1) - origin[:, None]
    now = was + motion.velocity.take(neighbours, axis=1) * span.astype("f4") - moved[:, None]
    lengths, mass = (length(was), length(now)), weight.sum(axis=0) + p.WEIGHT_FLOOR
    strain, turn = (lengths[1] - lengths[0]) / noise, 1 - _cosine(was, now, spacing, *lengths)
    elapsed = nuclei.times[np.minimum(nuclei.frame[source] + span, nuclei.frames - 1)] - context.time[source]
    gaps, vacancy = np.flatnonzero(span > 1), np.zeros_like(noise)
    passed = origin.take(gaps, 1) + moved.take(gaps, 1) / span[gaps]
    vacancy[gaps] = nearest(nuclei.tree, passed, nuclei.frame[source[gaps]] + 1, 1)[0][0] / spacing[gaps]
    return residual, [
        vacancy.clip(max=p.NEAR_LIMIT),
        span > 1,
        span > 2,
        np.log(elapsed / span.astype("f4")).clip(-1, 1),
        *(np.log(length(one) / spacing + p.MOVE_FLOOR) for one in (moved, raw)),
        (length(raw) / spacing).clip(max=4),
        *(np.log(length(one) + p.RESIDUAL_FLOOR) for one in paths),
        *(asinh(dot(a, b)) for a, b in ((own, before), (own, after), (before, after), (own, earlier))),
        asinh(dot(raw, nuclei.outward.take(source, axis=1)) / noise),
        np.log((weight * np.abs(strain)).sum(axis=0) / mass + p.STRAIN_FLOOR),
        asinh((weight * strain).sum(axis=0) / mass),
        np.log((weight * turn).sum(axis=0) / mass + p.TURN_FLOOR),
        mass,
    ]


def _cosine(a: Floats, b: Floats, spacing: Floats, length_a: Floats, length_b: Floats) -> Floats:
    return dot(a, b) / (length_a * length_b + p.AREA_FLOOR * spacing**2)


def _size_change(context: Context, growth: Floats, source: Ints, growth_out: Floats) -> list[Floats]:
    """A change in volume, alone and with those before and after it: one bad outline comes back in the next."""
    others = 0, context.growth_in[source], growth_out, -context.neighbour_growth[source]
    return [context.size_surprise(growth + other, source) * context.nuclei.sized[source] for other in others]


def _overlap(nuclei: Detections, source: Ints, target: Ints) -> list[Floats]:
    """The overlap of two masks, as shares of each and against all else that each overlaps."""
    if nuclei.overlap is None or not len(source):
        return [np.zeros(len(source), np.float32)] * 4
    of_source = nuclei.overlap[source, target]
    of_target = (of_source * np.exp(nuclei.size[source] - nuclei.size[target])).clip(max=p.OVERLAP_LIMIT)
    ends = (of_source, nuclei.coverage[1, source]), (of_target, nuclei.coverage[0, target])
    odds = (
        np.log((own + p.OVERLAP_FLOOR) / ((total - own).clip(0) + p.OVERLAP_FLOOR)) for own, total in ends
    )
    return [3 * of_source, 3 * of_target, *odds]
