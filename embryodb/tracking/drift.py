"""Shifts of the whole field between steps, such as jumps of the microscope's stage."""

from dataclasses import replace

import numpy as np

from embryodb.core.lineage import Floats, Ints
from embryodb.tracking.movie import Movie, length


def steadied(movie: Movie) -> Movie:
    """Without the shifts that are longer than half a spacing. The flow takes care of the rest."""
    shift = drift(movie)
    shift *= length(shift) > np.bincount(movie.step, movie.spacing) / movie.counts / 2
    if not shift.any():
        return movie
    return replace(movie, position=movie.position - (shift.cumsum(axis=1) - shift)[:, movie.step])


def drift(movie: Movie, sample: int = 48) -> Floats:
    """Each step's shift. It is none, unless another lays its nuclei much closer to those of the next step."""
    starts = np.append(0, np.cumsum(movie.counts))
    picks = (starts[:-2, None] + np.arange(sample) * movie.counts[:-1, None] // sample).astype(int)

    def misfit(steps: Ints, shifts: Floats) -> Floats:
        moved = movie.position[:, picks[steps]] + shifts[:, :, None]
        distance = movie.finder.nearest(moved.reshape(3, -1), np.repeat(steps + 1, sample), 1)[0]
        return np.minimum(distance.reshape(-1, sample) / movie.spacing[picks[steps]], 1).mean(axis=1)

    shift = np.zeros((3, movie.steps), np.float32)
    still = misfit(np.arange(movie.steps - 1), shift[:, :-1])
    for step in np.flatnonzero(still > 0.3):
        now, then = (movie.position[:, starts[at] : starts[at + 1]] for at in (step, step + 1))
        choices = np.column_stack(
            [then.mean(axis=1) - now.mean(axis=1), _commonest(now, then, movie, picks[step])]
        )
        fits = misfit(np.full(choices.shape[1], step), choices)
        if fits.min() < 0.8 * still[step]:
            shift[:, step] = choices[:, fits.argmin()]
    return shift


def _commonest(now: Floats, then: Floats, movie: Movie, picks: Ints) -> Floats:
    """The shift that most of some nuclei vote for, if each may be any nucleus of the next step."""
    votes = (then[:, None] - movie.position[:, np.unique(picks), None]).reshape(3, -1)
    boxes = np.floor(votes / (0.4 * np.median(movie.spacing[picks]))).astype(np.int64)
    _, box, count = np.unique([1 << 40, 1 << 20, 1] @ boxes, return_inverse=True, return_counts=True)
    enough = min(now.shape[1], then.shape[1]) >= 12
    return votes[:, box == count.argmax()].mean(axis=1) * enough
