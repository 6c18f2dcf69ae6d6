"""The overlapping candidates of a whole movie, and the moves and divisions that might join them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from embryodb.core.arrays import best_of, ranks
from embryodb.core.lineage import Floats, Ints
from embryodb.segmentation.candidates import Candidates
from embryodb.tracking.events import Events, distinct, pairs_of
from embryodb.tracking.motion import Motion, first_guess
from embryodb.tracking.movie import Finder, make_movie
from embryodb.tracking.shapes import Shapes

NEAREST = 14  # candidates that each may go to, or come from
TRIED = 5  # moves, and divisions, that are kept for each
HOPELESS = -6.0
DOUBT = 0.15  # what a unit of log odds against a candidate weighs, in radii of misfit


@dataclass(frozen=True)
class Fragments:
    """Candidates in order of time, each a fragment or a union of touching ones. Use `gather`."""

    step: Ints
    time: Floats
    shapes: Shapes
    contact: Floats
    holds: (
        sparse.csr_array
    )  # a row for each candidate and a column for each fragment, in order of step and label

    def __len__(self) -> int:
        return len(self.step)

    @cached_property
    def members(self) -> Ints:
        return np.diff(self.holds.indptr)

    @cached_property
    def position(self) -> Floats:
        """As (3, n)."""
        return np.pad(self.shapes.position.T, ((0, 3 - self.shapes.position.shape[1]), (0, 0)))

    def tiling(self, appeal: np.ndarray) -> np.ndarray:
        """Candidates that do not overlap, taken greedily."""
        chosen, waiting = np.zeros(len(self), bool), np.ones(len(self), bool)
        rank = np.argsort(np.argsort(-appeal, kind="stable"))
        while waiting.any():
            chosen |= waiting & (self.best_rival(-rank, waiting) < -rank)
            waiting &= self.holds @ (chosen @ self.holds) == 0
        return chosen

    def best_rival(self, values: np.ndarray, among: np.ndarray) -> Floats:
        """For each candidate, the highest value `among` the others that share a fragment with it, or -infinity."""
        fragment, own = self.holds.indices, np.repeat(np.where(among, values, -np.inf), self.members)
        first, second = np.full((2, self.holds.shape[1]), -np.inf)
        np.maximum.at(first, fragment, own)
        leads = own == first[fragment]
        leads &= np.bincount(fragment, leads)[fragment] == 1
        np.maximum.at(second, fragment[~leads], own[~leads])
        return np.maximum.reduceat(np.where(leads, second[fragment], first[fragment]), self.holds.indptr[:-1])


def gather(frames: Sequence[Candidates], times: Floats, spacing: Floats, flat: bool) -> Fragments:
    """From the candidates of frames that have some. `spacing` is the size of a voxel, as x, y, z."""
    voxels, position, covariance, contact = (
        np.concatenate([getattr(one, name) for one in frames])
        for name in ("voxels", "position", "covariance", "contact")
    )
    step = np.repeat(np.arange(len(frames)), list(map(len, frames)))
    volume = voxels * spacing[: 3 - flat].prod()
    shapes = Shapes.of_voxels(
        volume, position * spacing, covariance * np.outer(spacing, spacing), spacing, flat
    )
    return Fragments(
        step, times[step], shapes, contact, sparse.csr_array(sparse.block_diag(list(map(_holds, frames))))
    )


def _holds(frame: Candidates) -> sparse.csr_array:
    column = np.unique(np.concatenate(frame.members), return_inverse=True)[1]
    return sparse.csr_array((np.ones(len(column)), column, np.cumsum([0, *map(len, frame.members)])))


def match_truth(frame: Candidates, labels: np.ndarray, truth: np.ndarray) -> tuple[Ints, Floats]:
    """The true label of each candidate that is its best fit, and their intersection over union; 0 up to a half."""
    both = (labels > 0) & (truth > 0)
    names, sizes = np.unique(truth[truth > 0], return_counts=True)
    holds = _holds(frame)
    own = np.searchsorted([members[0] for members in frame.members[: holds.shape[1]]], labels[both])
    shared = sparse.csr_array(
        (np.ones(len(own)), (own, np.searchsorted(names, truth[both]))), (holds.shape[1], len(names))
    )
    overlap = (holds @ shared).tocoo()
    fit = overlap.data / (frame.voxels[overlap.row] + sizes[overlap.col] - overlap.data)
    best = best_of(overlap.col, fit)
    best = best[fit[best] > 0.5]
    found, quality = np.zeros(len(frame), np.int64), np.zeros(len(frame))
    found[overlap.row[best]], quality[overlap.row[best]] = names[overlap.col[best]], fit[best]
    return found, quality


class Surroundings:
    """The flow and the usual size around each candidate, by a tiling of them."""

    def __init__(self, fragments: Fragments, tiling: np.ndarray) -> None:
        self.fragments, shapes = fragments, fragments.shapes[np.flatnonzero(tiling)]
        position = fragments.position[:, tiling]
        movie = make_movie(fragments.time[tiling], position.T, shapes.volume)
        motion = Motion(movie, guess := first_guess(movie))
        was, now = shapes[guess.parent[guess.linked]], shapes[guess.linked]
        changes = np.abs(np.log(now.volume / was.volume)), was.unlikeness(now)
        self.fickleness = [
            np.log(np.median(np.append(one, 0.1)) + 0.02) for one in changes
        ]  # of volume and form
        nearest = Finder(position, movie.step).nearest(fragments.position, fragments.step, 1)[1][0]
        self.flow = (movie.unit * motion.flow[:, nearest].T)[:, : shapes.position.shape[1]]
        self.noise = movie.unit * motion.noise[nearest]
        everyone = np.ones(len(movie), np.float32)
        self.size, self.elongation = (
            movie.around(one, everyone, movie.lately(one, everyone, 2)[movie.step], 3)[nearest]
            for one in (movie.size, shapes.elongation)
        )

    def events(self, odds: Floats) -> Events:
        """The best-fitting few moves and divisions of each candidate whose log odds leave it some hope."""
        hopeful, doubt = np.flatnonzero(odds > HOPELESS), DOUBT * np.logaddexp(0, -odds)
        fragments, shapes = self.fragments, self.fragments.shapes
        place, step = fragments.position[:, hopeful], fragments.step[hopeful]
        expected = place + np.pad(self.flow[hopeful].T, ((0, 3 - self.flow.shape[1]), (0, 0)))
        later = Finder(place, step).nearest(expected, step + 1, NEAREST)[1]
        earlier = Finder(expected, step + 1).nearest(place, step, NEAREST)[1]
        own = np.broadcast_to(np.arange(len(hopeful)), later.shape)
        links = np.hstack([np.stack([own, later]).reshape(2, -1), np.stack([earlier, own]).reshape(2, -1)])
        links = hopeful[distinct(links[:, links.min(axis=0) >= 0])]

        share = shapes.volume[links[1]] / shapes.volume[links[0]]
        reach = np.linalg.norm(self.stray(links[0], shapes[links[1]]), axis=1) / shapes.radius[links[0]]
        halves = links[:, (share > 0.2) & (share < 1) & (reach < 3)]
        one, other = pairs_of(halves[0])
        triples = np.vstack([halves[:, one], halves[1, other]])
        triples = triples[:, (fragments.holds[triples[1]] * fragments.holds[triples[2]]).sum(axis=1) == 0]
        moves = links[:, self._best(links[0], shapes[links[1]], doubt[links[1]])]
        divisions = triples[
            :, self._best(triples[0], shapes[triples[1]] + shapes[triples[2]], doubt[triples[1:]].sum(axis=0))
        ]
        return Events(len(fragments), moves, divisions, np.zeros(0, np.int64))

    def stray(self, source: Ints, reached: Shapes) -> Floats:
        return reached.position - self.fragments.shapes.position[source] - self.flow[source]

    def _best(self, source: Ints, reached: Shapes, doubt: Floats) -> Ints:
        left = self.fragments.shapes[source]
        cost = np.linalg.norm(self.stray(source, reached), axis=1) / left.radius + doubt
        return np.flatnonzero(ranks(source, -cost - np.abs(np.log(reached.volume / left.volume))) < TRIED)
