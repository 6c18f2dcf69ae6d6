"""What a tentative lineage says about each nucleus, in numbers that depend on no unit, pose or frame rate.

Whatever describes a nucleus's past leaves out its links to the future, and the other way round, so that
a link is judged by the rest of the lineage and never by itself.
"""

from functools import cached_property

import numpy as np

from embryodb.core.lineage import Floats, Ints
from embryodb.tracking.guess import Guess, at
from embryodb.tracking.motion import Motion
from embryodb.tracking.movie import Movie, dot, length

SURE = 0.98


class Context:
    def __init__(self, movie: Movie, guess: Guess) -> None:
        self.movie, self.guess, self.motion = movie, guess, Motion(movie, guess)
        self.now = movie.time[movie.step]
        self.age = self.now - self.now[guess.first] + 1
        self.left = self.now[guess.last] - self.now + 1
        self.life = self.age + self.left - 1
        self.from_birth, self.to_division = guess.born[guess.first], guess.successors[guess.last] > 1

        # Whether the move into a nucleus, or out of it, is beyond doubt so far.
        self.steady = (
            (guess.before >= 0) & (guess.confidence > SURE) & (movie.step[guess.parent] == movie.step - 1)
        )
        self.leads = (guess.after >= 0) & self.steady[guess.after]

        # The strays into and out of each nucleus, whitened, and those one step further off.
        source, linked = guess.parent[guess.linked], guess.linked
        span = movie.step[linked] - movie.step[source]
        moved = movie.position[:, linked] - movie.position[:, source] - self.motion.carried(source, span)
        self.came = np.zeros_like(movie.position)
        self.came[:, linked] = self.motion.whitening @ moved / span
        self.goes = guess.onward(self.came)
        self.came_earlier, self.goes_later = at(self.came, guess.before), at(self.goes, guess.after)

        # Growth and its noise are by step, as both change with the interval and with how many cells come and go.
        self.sized = np.isfinite(movie.size)
        self.size = np.nan_to_num(movie.size)
        growing = (guess.after >= 0) & self.sized & self.sized[guess.after]
        grows = (self.size[guess.after] - self.size) * growing
        usual = _typical(grows, growing, 0.0)
        wild = 4 * _typical(np.abs(grows - usual), growing, 0.1)
        self.growth = movie.lately(grows.clip(usual - wild, usual + wild), growing, 0.2, 20)[movie.step]
        self.grows = (grows - self.growth) * growing
        self.grew = at(self.grows, guess.before)
        self.size_noise = movie.lately(np.abs(self.grows).clip(max=wild), growing, 0.2, 20)[movie.step] + 0.01

    def extra_growth(self, source: Ints, target: Ints, steps: Ints | int) -> tuple[np.ndarray, Floats]:
        """Whether both ends of each link have a size, and its change beyond what is usual in so many steps."""
        sized = self.sized[source] & self.sized[target]
        return sized, (self.size[target] - self.size[source] - steps * self.growth[source]) * sized

    def size_surprise(self, change: Floats, source: Ints) -> Floats:
        """A change in size against the noise of its step, on a log scale."""
        return np.log(np.abs(change) / self.size_noise[source] + 0.5)

    @cached_property
    def relative_size(self) -> Floats:
        """Against the neighbours' mean volume, which a speck among them hardly changes."""
        usual = _typical(self.size, self.sized, 0.0)
        volume = np.exp((self.size - usual) * self.sized)
        return np.log(volume / self.movie.around(volume, self.sized, volume, pull=0.01)).clip(-2) * self.sized

    @cached_property
    def swelling(self) -> Floats:
        """How much more than usual each nucleus's neighbours grow in their next step."""
        weight = self.motion.weight * (self.guess.after >= 0)
        return self.movie.around(
            self.grows, weight, self.movie.lately(self.grows, weight, 0.3)[self.movie.step], 2
        )

    @cached_property
    def cycle(self) -> Floats:
        """The logarithm of the usual cell cycle around each step, or NaN if no cell is seen from end to end."""
        whole = self.from_birth & self.to_division & (self.life > 1)
        if not whole.any():
            return np.full(len(self.movie), np.nan, np.float32)
        reach = max(float(np.median(self.life[whole])) / 4, 1)
        return self.movie.lately(np.log(self.life), whole / self.life, reach)[self.movie.step]

    @cached_property
    def usual_division(self) -> tuple[float, float]:
        """The logarithms of the distance between new sisters, in spacings, and of the volume that they gain."""
        movie, one = self.movie, np.flatnonzero(self.guess.sister >= 0)
        other, mother = self.guess.sister[one], self.guess.parent[one]
        apart = length(movie.position[:, one] - movie.position[:, other]) / movie.spacing[mother]
        gain = np.logaddexp(self.size[one], self.size[other]) - self.size[mother] - self.growth[mother]
        sized = self.sized[one] & self.sized[other] & self.sized[mother]
        return _typical(np.log(apart + 0.05), apart >= 0, -0.2), _typical(gain, sized, 0.0)

    @cached_property
    def setting(self) -> Floats:
        """What the movie is like around a nucleus, and how often each kind of event happens in it."""
        movie, guess = self.movie, self.guess
        opening, closing = movie.step == 0, movie.step == movie.steps - 1
        starts, ends = (guess.parent < 0) & ~opening, (guess.successors == 0) & ~closing
        skips = (guess.parent >= 0) & (movie.step - movie.step[guess.parent] > 1)
        everyone = np.ones(len(movie), np.float32)
        events = (starts & ~ends, ends & ~starts, starts & ends, skips, guess.successors > 1)
        return stacked(
            len(movie),
            *(np.log(happens.mean() + 3e-4) for happens in events),
            *(np.log(movie.lately(happens, everyone, 1.5, 20) + 2e-3)[movie.step] for happens in events[:2]),
            np.log(movie.lately(events[-1], everyone, 3, 20) + 2e-3)[movie.step],
            *(
                np.log(movie.lately(happens, everyone, 0.3, 40) + 5e-3)[movie.step]
                for happens in (events[1], events[-1])
            ),
            np.arcsinh(10 * np.diff(np.log(movie.counts + 10), append=np.log(movie.counts[-1] + 10)))[
                movie.step
            ],
            np.log(np.minimum(movie.counts, 200))[movie.step],
            np.log(self.motion.noise / movie.spacing),
            np.log(self.size_noise) * self.sized,
            self.sized,
            movie.flat,
            movie.overlap is not None,
        )

    @cached_property
    def past(self) -> Floats:
        movie, guess = self.movie, self.guess
        mother = np.where(self.from_birth, guess.parent[guess.first], -1)
        sister = guess.sister[guess.first]
        mother_known = (mother >= 0) & self.from_birth[mother]
        sister_known = (sister >= 0) & self.to_division[sister]
        age = np.log(self.age)
        return stacked(
            len(movie),
            guess.confidence,
            at(guess.confidence, guess.parent),
            guess.born,
            self.from_birth,
            movie.step[guess.first] == 0,
            guess.confidence[guess.first],
            age.clip(max=4),
            1 / self.age,
            np.nan_to_num(age - self.cycle).clip(-2, 1),
            np.isnan(self.cycle),
            mother_known,
            mother_known * (age - np.log(self.life[mother])).clip(-1.5, 1.5),
            sister_known,
            sister_known * np.arcsinh(10 * (age - np.log(self.life[sister]))),
            *movie.beyond[2:],
            movie.covered[1],
            dot(movie.outward, self.motion.flow) / movie.spacing,
            self.swelling,
            *self._along(guess.before, guess.first, self.came, self.grew),
        )

    @cached_property
    def future(self) -> Floats:
        movie, guess = self.movie, self.guess
        left = np.log(self.left)
        return stacked(
            len(movie),
            guess.onward_confidence,
            guess.onward(guess.onward_confidence),
            guess.successors > 1,
            self.to_division,
            movie.step[guess.last] == movie.steps - 1,
            guess.onward_confidence[guess.last],
            left.clip(max=4),
            1 / self.left,
            np.nan_to_num(left - self.cycle).clip(-2, 1),
            *movie.beyond[:2],
            movie.covered[0],
            *self._along(guess.after, guess.last, self.goes, self.grows),
        )

    def _along(self, onward: Ints, end: Ints, stray: Floats, growth: Floats) -> list[Floats]:
        """A nucleus's surroundings, and how they, its speed and its size change along its cell one way."""
        movie = self.movie
        speed, index = length(stray), np.arange(len(movie))
        total, seen = np.zeros_like(speed), np.ones_like(speed)
        size, sizes = np.zeros_like(speed), np.full_like(speed, 1e-6)
        relative = self.relative_size
        for far in range(4):
            size, sizes = size + 0.6**far * at(relative, index), sizes + 0.6**far * (index >= 0)
            total, seen = total + at(speed, index), seen + (at(speed, index) > 0)
            index = np.where(index < 0, -1, onward[index])
        room = np.log(movie.room)
        return [
            np.log(speed / self.motion.noise + 0.3),
            np.log((total / self.motion.noise + 1) / seen),
            *room,
            *((room - room[:, onward]) * (onward >= 0)),
            length(movie.outward),
            movie.margin,
            relative,
            size / sizes,
            np.arcsinh(growth / self.size_noise),
            (self.size - self.size[end]).clip(-2, 2) * (self.sized & self.sized[end]),
        ]


def _typical(values: Floats, known: np.ndarray, otherwise: float) -> float:
    """The median, which a few values of `otherwise` steady."""
    return float(np.median(np.append(values[known], [otherwise] * 3)))


def stacked(count: int, *rows: np.ndarray | float) -> Floats:
    """Features as (count, features), so that one nucleus's are gathered in one piece."""
    found = np.empty((len(rows), count), np.float32)
    for row, values in zip(found, rows, strict=True):
        row[:] = values
    return np.ascontiguousarray(found.T)
