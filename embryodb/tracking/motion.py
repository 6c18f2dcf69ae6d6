"""How the tissue moves, and how far nuclei stray from that, fitted to a movie's own confident links."""

from functools import cached_property

import numpy as np

from embryodb.core.lineage import Floats, Ints
from embryodb.tracking.drift import drift
from embryodb.tracking.guess import Guess, at
from embryodb.tracking.movie import Finder, Movie, length, sums

STILLEST = 0.01  # spacings; no nucleus is held to a narrower path


class Motion:
    def __init__(self, movie: Movie, guess: Guess) -> None:
        self.movie, self.guess = movie, guess
        span = guess.onward(movie.step.astype(np.float32)) - movie.step
        moves = guess.successors > 0
        self.velocity = (
            (guess.onward(movie.position) - movie.position) * moves / np.maximum(span, 1, dtype="f4")
        )
        self.weight = (guess.onward_confidence * (span == 1) / np.maximum(guess.successors, 1)).astype("f4")
        # Where each nucleus should go, by its neighbours alone: its own link must not vouch for itself.
        whole = _affine_flow(movie, self.velocity, self.weight)
        local = self.velocity - whole
        usual = movie.lately(length(local) / movie.spacing, self.weight, 0.5)[movie.step] + STILLEST
        calm = self.weight / (1 + np.square(length(local) / movie.spacing / (3 * usual)))
        self.flow = whole + movie.around(local, calm, 0.0, pull=0.7)
        self._reach = [np.zeros_like(self.flow), self.flow]

    def ahead(self, steps: int) -> Floats:
        """The expected displacement of each nucleus over so many steps."""
        while len(self._reach) <= steps:
            gone = self._reach[-1]
            self._reach.append(gone + at(self.flow, self._carrier(len(self._reach) - 1)))
        return self._reach[steps]

    def _carrier(self, steps: int) -> Ints:
        found = self._nearest_next
        for _ in range(steps - 1):
            found = np.where(found < 0, -1, self._nearest_next[found])
        return found

    @cached_property
    def _nearest_next(self) -> Ints:
        movie, found = self.movie, self.guess.after.copy()
        loose = np.flatnonzero((found < 0) | (movie.step[found] != movie.step + 1))
        found[loose] = movie.finder.nearest((movie.position + self.flow)[:, loose], movie.step[loose] + 1, 1)[
            1
        ][0]
        return found

    def carried(self, source: Ints, steps: Ints) -> Floats:
        """The expected displacement of these nuclei. Over very long gaps, the flow is followed only so far."""
        found = self.flow.take(source, axis=1)
        for count in np.unique(steps[steps > 1]):
            found[:, steps == count] = self.ahead(min(count, 8))[:, source[steps == count]]
        return found

    @cached_property
    def stray(self) -> Floats:
        """Each nucleus's next move, less the flow."""
        return (self.velocity - self.flow) * (self.guess.successors > 0)

    @cached_property
    def whitening(self) -> Floats:
        """Shrinks the directions in which positions are least certain, such as the optical axis."""
        stray = self.stray / self.movie.spacing
        weight = self.weight / (1 + np.square(length(stray) / (3 * np.mean(length(stray)) + STILLEST)))
        covariance = (stray * weight) @ stray.T
        dimensions = 2 if self.movie.flat else 3
        covariance = dimensions * covariance / (np.trace(covariance) + 1e-12)
        trust = weight.sum() / (weight.sum() + 20)
        variances, axes = np.linalg.eigh(0.98 * trust * covariance + (1 - 0.98 * trust) * np.eye(3))
        return (axes / np.sqrt(variances) @ axes.T).astype(np.float32)

    @cached_property
    def noise(self) -> Floats:
        """The usual length of a whitened stray around each nucleus."""
        movie = self.movie
        far = np.log(length(self.whitening @ self.stray) / movie.spacing + STILLEST)
        usual = movie.lately(far, self.weight, 0.4)[movie.step] if self.weight.any() else np.log(0.3)
        return np.exp(movie.around(far, self.weight, usual, pull=3)) * movie.spacing


def _affine_flow(movie: Movie, velocity: Floats, weight: Floats) -> Floats:
    """Each step's drift, turn and growth, shrunk to nothing where there are few nuclei."""
    step, steps = movie.step, movie.steps
    offset = movie.position - (sums(step, movie.position, steps) / movie.counts)[:, step]
    radius = np.sqrt(sums(step, np.square(offset).sum(axis=0), steps) / movie.counts) + 1e-9
    basis = np.vstack([offset / radius[step], np.ones(len(movie))])
    normal = np.stack([sums(step, basis * (weight * one), steps) for one in basis]).transpose(2, 0, 1)
    pulled = np.stack([sums(step, velocity * (weight * one), steps) for one in basis]).transpose(2, 0, 1)
    fitted = np.linalg.solve(normal + np.diag([2, 2, 2, 1]), pulled)
    return np.asarray(sum(fitted[:, k].T[:, step] * one for k, one in enumerate(basis)), np.float32)


def first_guess(movie: Movie) -> Guess:
    """Link nuclei that are each other's nearest, once drift and then the flow of such links are taken out."""
    guess = _mutual(movie, drift(movie)[:, movie.step])
    for _ in range(2):
        guess = _mutual(movie, Motion(movie, guess).flow)
    return guess


def _mutual(movie: Movie, flow: Floats) -> Guess:
    expected = movie.position + flow
    ahead = movie.finder.nearest(expected, movie.step + 1, 1)[1][0]
    distance, behind = Finder(expected, movie.step + 1).nearest(movie.position, movie.step, 2)
    mutual = (behind[0] >= 0) & (ahead[behind[0]] == np.arange(len(movie)))
    near, next_near = np.minimum(distance, 3 * movie.spacing)
    confidence = mutual * (1 - 0.9 * np.square(near / (next_near + 1e-12)))
    return Guess(np.where(mutual, behind[0], -1), confidence.astype(np.float32))
