"""Features of each nucleus under a link estimate, which depend on no unit, pose or frame rate.

Whatever describes a nucleus's past leaves out its links to the future, and the other way round, so that
a link is judged by the rest of the lineage and never by itself.
"""

from functools import cached_property

import numpy as np

from embryodb.core.lineage import Flags, Floats, Ints, cycle_length
from embryodb.tracking import parameters as p
from embryodb.tracking.graph import Detections, LinkEstimate, at, dot, length
from embryodb.tracking.motion import Motion


class Context:
    def __init__(self, nuclei: Detections, links: LinkEstimate) -> None:
        self.nuclei, self.links, self.motion = nuclei, links, Motion(nuclei, links)
        self.time = nuclei.times[nuclei.frame]
        self.age = self.time - self.time[links.first] + 1
        self.remaining = self.time[links.last] - self.time + 1
        self.life = self.age + self.remaining - 1
        self.from_birth, self.to_division = links.newborn[links.first], links.child_count[links.last] > 1

        # Whether the move into a nucleus, or out of it, is confident.
        self.span = nuclei.frame - nuclei.frame[links.parent]
        self.settled_in = (links.previous >= 0) & (links.probability > p.CONFIDENT) & (self.span == 1)
        self.settled_out = (links.next >= 0) & self.settled_in[links.next]

        # The whitened residuals of the moves into and out of each nucleus, and those one frame further off.
        source, target, span = links.parent[links.linked], links.linked, self.span[links.linked]
        moved = nuclei.position.take(target, axis=1) - nuclei.position.take(source, axis=1)
        self.incoming = np.zeros_like(nuclei.position)
        self.incoming[:, target] = (
            self.motion.whitening @ (moved - self.motion.displacement(source, span)) / span
        )
        self.outgoing = links.child_mean(self.incoming)
        self.earlier, self.later = at(self.incoming, links.previous), at(self.outgoing, links.next)

        # Growth and its noise are by frame, as both change with the interval and with how many cells come and go.
        self.sized, self.size = np.isfinite(nuclei.size), np.nan_to_num(nuclei.size)
        seen = (links.next >= 0) & self.sized & self.sized[links.next]
        change = (self.size[links.next] - self.size) * seen
        usual = _median(change[seen], 0)
        limit = 4 * _median(np.abs(change - usual)[seen], p.DEFAULT_SIZE_NOISE)
        self.growth = nuclei.moving_average(change.clip(usual - limit, usual + limit), seen, *p.GROWTH_WINDOW)
        self.growth_out = (change - self.growth) * seen
        self.growth_in = at(self.growth_out, links.previous)
        deviation = np.abs(self.growth_out).clip(max=limit)
        self.size_noise = nuclei.moving_average(deviation, seen, *p.GROWTH_WINDOW) + p.SIZE_NOISE_FLOOR

    def excess_growth(self, source: Ints, target: Ints, span: Ints | int) -> tuple[Flags, Floats]:
        """Whether both ends of each link have a size, and its change beyond what is usual in so many frames."""
        sized = self.sized[source] & self.sized[target]
        return sized, (self.size[target] - self.size[source] - span * self.growth[source]) * sized

    def size_surprise(self, change: Floats, source: Ints) -> Floats:
        """A change in size against the noise of its frame, on a log scale."""
        return np.log(np.abs(change) / self.size_noise[source] + p.SURPRISE_FLOOR)

    def phase(self, duration: Floats, nucleus: Ints | slice = slice(None)) -> Floats:
        """The log ratio of a duration to the usual cell cycle, or 0 if that is unknown."""
        return np.nan_to_num(np.log(duration) - self.log_cycle[nucleus]).clip(*p.PHASE_RANGE)

    @cached_property
    def relative_size(self) -> Floats:
        """Against the neighbours' mean volume, which a speck among them hardly changes."""
        volume = np.exp((self.size - _median(self.size[self.sized], 0)) * self.sized)
        usual = self.nuclei.neighbour_mean(volume, self.sized, volume, p.VOLUME_PRIOR)
        return np.log(volume / usual).clip(-2) * self.sized

    @cached_property
    def neighbour_growth(self) -> Floats:
        """How much more than usual each nucleus's neighbours grow by the next frame."""
        weight = self.motion.weight * (self.links.next >= 0)
        usual = self.nuclei.moving_average(self.growth_out, weight, *p.NEIGHBOUR_GROWTH_WINDOW)
        return self.nuclei.neighbour_mean(self.growth_out, weight, usual, p.GROWTH_PRIOR)

    @cached_property
    def log_cycle(self) -> Floats:
        """The logarithm of the usual cell cycle at each nucleus's time, or NaN if no cycle is complete."""
        whole = self.from_birth & self.to_division & (self.life > 1)
        if not whole.any():
            return np.full(len(self.nuclei), np.nan, np.float32)
        links, first = self.links, np.flatnonzero(self.links.previous < 0)
        mother = np.where(
            links.parent[first] < 0, -1, np.searchsorted(first, links.first[links.parent[first]])
        )
        birth = self.time[first] - 1 / 2
        usual = cycle_length(mother, birth, birth + (self.life * whole)[first], self.nuclei.times)
        return np.log(usual, dtype=np.float32)[self.nuclei.frame]

    @cached_property
    def usual_division(self) -> tuple[float, float]:
        """The logarithms of the distance between new sisters, in spacings, and of the volume that they gain."""
        nuclei, one = self.nuclei, np.flatnonzero(self.links.sister >= 0)
        other, mother = self.links.sister[one], self.links.parent[one]
        apart = length(nuclei.position[:, one] - nuclei.position[:, other]) / nuclei.spacing[mother]
        gain = np.logaddexp(self.size[one], self.size[other]) - self.size[mother] - self.growth[mother]
        sized = self.sized[one] & self.sized[other] & self.sized[mother]
        return _median(np.log(apart + p.DISTANCE_FLOOR), p.DEFAULT_LOG_SISTER_DISTANCE), _median(
            gain[sized], 0
        )

    @cached_property
    def general(self) -> Floats:
        """What the movie is like around a nucleus, and how often each kind of event happens in it."""
        nuclei, links, everyone = self.nuclei, self.links, np.ones(len(self.nuclei), np.float32)
        starts = (links.parent < 0) & (nuclei.frame > 0)
        ends = (links.child_count == 0) & (nuclei.frame < nuclei.frames - 1)
        appears, vanishes, divides = starts & ~ends, ends & ~starts, links.child_count > 1
        events = appears, vanishes, starts & ends, (links.parent >= 0) & (self.span > 1), divides
        population = np.log(nuclei.counts + 10)

        def log_rate(event: Flags, window: tuple[float, float], floor: float) -> Floats:
            return np.log(nuclei.moving_average(event, everyone, *window) + floor)

        return stacked(
            len(nuclei),
            *(np.log(event.mean() + p.MOVIE_RATE_FLOOR) for event in events),
            *(log_rate(event, p.BREAK_RATE_WINDOW, p.SLOW_RATE_FLOOR) for event in (appears, vanishes)),
            log_rate(divides, p.DIVISION_RATE_WINDOW, p.SLOW_RATE_FLOOR),
            *(log_rate(event, p.FAST_RATE_WINDOW, p.FAST_RATE_FLOOR) for event in (vanishes, divides)),
            np.arcsinh(10 * np.diff(population, append=population[-1]))[nuclei.frame],
            np.log(np.minimum(nuclei.counts, 200))[nuclei.frame],
            np.log(self.motion.noise / nuclei.spacing),
            np.log(self.size_noise) * self.sized,
            self.sized,
            nuclei.flat,
            nuclei.overlap is not None,
        )

    @cached_property
    def past(self) -> Floats:
        nuclei, links, age = self.nuclei, self.links, np.log(self.age)
        mother, sister = np.where(self.from_birth, links.parent[links.first], -1), links.sister[links.first]
        mother_timed = (mother >= 0) & self.from_birth[mother]
        sister_timed = (sister >= 0) & self.to_division[sister]
        return stacked(
            len(nuclei),
            links.probability,
            at(links.probability, links.parent),
            links.newborn,
            self.from_birth,
            nuclei.frame[links.first] == 0,
            links.probability[links.first],
            age.clip(max=p.LOG_AGE_LIMIT),
            1 / self.age,
            self.phase(self.age),
            np.isnan(self.log_cycle),
            mother_timed,
            mother_timed * (age - np.log(self.life[mother])).clip(*p.LOG_RATIO_RANGE),
            sister_timed,
            sister_timed * np.arcsinh(10 * (age - np.log(self.life[sister]))),
            *nuclei.isolation[2:],
            nuclei.coverage[1],
            dot(nuclei.outward, self.motion.flow) / nuclei.spacing,
            self.neighbour_growth,
            *self._along_track(links.previous, links.first, self.incoming, self.growth_in),
        )

    @cached_property
    def future(self) -> Floats:
        nuclei, links = self.nuclei, self.links
        return stacked(
            len(nuclei),
            links.onward_probability,
            links.child_mean(links.onward_probability),
            links.child_count > 1,
            self.to_division,
            nuclei.frame[links.last] == nuclei.frames - 1,
            links.onward_probability[links.last],
            np.log(self.remaining).clip(max=p.LOG_AGE_LIMIT),
            1 / self.remaining,
            self.phase(self.remaining),
            *nuclei.isolation[:2],
            nuclei.coverage[0],
            *self._along_track(links.next, links.last, self.outgoing, self.growth_out),
        )

    def _along_track(self, onward: Ints, end: Ints, residual: Floats, growth: Floats) -> list[Floats]:
        """A nucleus's surroundings, and how they, its speed and its size change along its cell in one direction."""
        nuclei, speed, index = self.nuclei, length(residual), np.arange(len(self.nuclei))
        total, seen, size, weight = (
            np.zeros_like(speed),
            np.ones_like(speed),
            *np.zeros((2, len(speed)), "f4"),
        )
        for lag in range(4):
            size += p.HISTORY_DECAY**lag * at(self.relative_size, index)
            weight += p.HISTORY_DECAY**lag * (index >= 0)
            total, seen = total + (there := at(speed, index)), seen + (there > 0)
            index = np.where(index < 0, -1, onward[index])
        distance = np.log(nuclei.neighbour_distance)
        return [
            np.log(speed / self.motion.noise + p.RESIDUAL_FLOOR),
            np.log((total / self.motion.noise + 1) / seen),
            *distance,
            *((distance - distance.take(onward, axis=1)) * (onward >= 0)),
            length(nuclei.outward),
            nuclei.border_distance,
            self.relative_size,
            size / weight,
            np.arcsinh(growth / self.size_noise),
            (self.size - self.size[end]).clip(-2, 2) * (self.sized & self.sized[end]),
        ]


def _median(values: Floats, prior: float) -> float:
    """The median, with three pseudo-observations of a prior."""
    return float(np.median(np.append(values, [float(prior)] * 3)))


def stacked(count: int, *rows: np.ndarray | float) -> Floats:
    """Features as (count, features), so that one nucleus's are gathered in one piece."""
    found = np.empty((len(rows), count), np.float32)
    for row, values in zip(found, rows, strict=True):
        row[:] = values
    return np.ascontiguousarray(found.T)
