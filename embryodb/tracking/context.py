"""Features of each nucleus under a link estimate, which depend on no unit, pose or frame rate.

Whatever describes a nucleus's past leaves out its links to the future, and the other way round, so that
a link is judged by the rest of the lineage and never by itself.
"""

from collections.abc import Callable

import numpy as np

from embryodb.core.lineage import Flags, Floats, Ints, cycle_length
from embryodb.tracking import parameters as p
from embryodb.tracking.graph import Detections, LinkEstimate, asinh, at, dot, length, median, smoothed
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
            dot(nuclei.outward.take(some, axis=1), self.motion.flow.take(some, axis=1))
            / nuclei.spacing[some],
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
