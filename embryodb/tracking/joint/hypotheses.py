"""Segmentation hypotheses: the overlapping candidates of a whole movie, and the events that might link them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from embryodb.core.arrays import best_of, ranks
from embryodb.core.graphs import equal_pairs, unique_edges
from embryodb.core.lineage import Flags, Floats, Ints
from embryodb.core.point_cloud import FrameTree
from embryodb.segmentation.candidates import Candidates
from embryodb.tracking import parameters as p
from embryodb.tracking.appearance import Ellipsoids
from embryodb.tracking.candidates import Events
from embryodb.tracking.graph import Detections
from embryodb.tracking.motion import Motion, initial_links


@dataclass(frozen=True)
class Hypotheses:
    """Candidates in order of time, each a fragment or a union of touching ones."""

    frame: Ints  # an index of the frames that have masks
    time: Floats
    shapes: Ellipsoids
    contact: Floats
    membership: sparse.csr_array  # candidates by fragments, which are in order of frame and label

    @classmethod
    def of(cls, frames: Sequence[Candidates], times: Floats, spacing: Floats, flat: bool) -> Self:
        """From the candidates of frames that have some. `spacing` is the size of a voxel, as x, y, z."""
        voxels, position, covariance, contact = (
            np.concatenate([getattr(one, name) for one in frames])
            for name in ("voxels", "position", "covariance", "contact")
        )
        frame = np.repeat(np.arange(len(frames)), list(map(len, frames)))
        moments = (
            voxels * spacing[: 3 - flat].prod(),
            position * spacing,
            covariance * np.outer(spacing, spacing),
        )
        membership = sparse.csr_array(sparse.block_diag(list(map(_membership, frames))))
        return cls(frame, times[frame], Ellipsoids.of_voxels(*moments, spacing, flat), contact, membership)

    def __len__(self) -> int:
        return len(self.frame)

    @cached_property
    def fragment_count(self) -> Ints:
        return np.diff(self.membership.indptr)

    def detections(self, which: Flags | slice = slice(None)) -> Detections:
        position = np.pad(self.shapes.position, ((0, 0), (0, 3 - self.shapes.position.shape[1])))
        return Detections.of(self.time[which], position[which], self.shapes.volume[which])

    def overlapping(self, some: Flags) -> Flags:
        """Whether each candidate shares a fragment with one of these, or is one."""
        return self.membership @ (some @ self.membership) > 0

    def independent_set(self, priority: np.ndarray) -> Flags:
        """Candidates that do not overlap, taken greedily."""
        chosen, waiting = np.zeros(len(self), bool), np.ones(len(self), bool)
        rank = np.argsort(np.argsort(-priority, kind="stable"))
        while waiting.any():
            chosen |= waiting & (self.best_competitor(-rank, waiting) < -rank)
            waiting &= ~self.overlapping(chosen)
        return chosen

    def best_competitor(self, values: np.ndarray, among: Flags) -> Floats:
        """For each candidate, the highest value `among` the others that share a fragment with it, or -infinity."""
        fragment, own = (
            self.membership.indices,
            np.repeat(np.where(among, values, -np.inf), self.fragment_count),
        )
        first, second = np.full((2, self.membership.shape[1]), -np.inf)
        np.maximum.at(first, fragment, own)
        leads = own == first[fragment]
        leads &= np.bincount(fragment, leads)[fragment] == 1
        np.maximum.at(second, fragment[~leads], own[~leads])
        return np.maximum.reduceat(
            np.where(leads, second[fragment], first[fragment]), self.membership.indptr[:-1]
        )


def _membership(frame: Candidates) -> sparse.csr_array:
    column = np.unique(np.concatenate(frame.members), return_inverse=True)[1]
    return sparse.csr_array((np.ones(len(column)), column, np.cumsum([0, *map(len, frame.members)])))


def match_truth(frame: Candidates, labels: np.ndarray, truth: np.ndarray) -> tuple[Ints, Floats]:
    """The true label of each candidate that is its best match, and their intersection over union; else 0."""
    both, membership = (labels > 0) & (truth > 0), _membership(frame)
    names, sizes = np.unique(truth[truth > 0], return_counts=True)
    own = np.searchsorted([members[0] for members in frame.members[: membership.shape[1]]], labels[both])
    entries = own, np.searchsorted(names, truth[both])
    overlap = (
        membership @ sparse.csr_array((np.ones(len(own)), entries), (membership.shape[1], len(names)))
    ).tocoo()
    iou = overlap.data / (frame.voxels[overlap.row] + sizes[overlap.col] - overlap.data)
    best = best_of(overlap.col, iou)
    best = best[iou[best] > p.MATCH_IOU]
    found, quality = np.zeros(len(frame), np.int64), np.zeros(len(frame))
    found[overlap.row[best]], quality[overlap.row[best]] = names[overlap.col[best]], iou[best]
    return found, quality


class Neighbourhoods:
    """The flow and the usual size around each candidate, from those of most `priority` that do not overlap."""

    def __init__(self, hypotheses: Hypotheses, priority: np.ndarray) -> None:
        taken = hypotheses.independent_set(priority)
        self.hypotheses, shapes = hypotheses, hypotheses.shapes[np.flatnonzero(taken)]
        nuclei = hypotheses.detections(taken)
        motion = Motion(nuclei, links := initial_links(nuclei))
        was, now = shapes[links.parent[links.linked]], shapes[links.linked]
        changes = np.abs(np.log(now.volume / was.volume)), was.shape_distance(now)
        self.variability = [
            np.log(np.median(np.append(one, p.DEFAULT_CHANGE)) + p.CHANGE_FLOOR) for one in changes
        ]
        tree = FrameTree(shapes.position, nuclei.frame)
        nearest = tree.nearest(hypotheses.shapes.position, hypotheses.frame, 1)[1][:, 0]
        self.flow = (nuclei.unit * motion.flow[:, nearest].T)[:, : shapes.position.shape[1]]
        self.noise, everyone = nuclei.unit * motion.noise[nearest], np.ones(len(nuclei), np.float32)
        self.size, self.elongation = (
            nuclei.neighbour_mean(one, everyone, nuclei.moving_average(one, everyone, 2, 2), 3)[nearest]
            for one in (nuclei.size, shapes.elongation)
        )

    def candidate_events(self, odds: Floats) -> Events:
        """The cheapest few moves and divisions of each candidate whose log odds are not too low."""
        shapes, membership = self.hypotheses.shapes, self.hypotheses.membership
        kept, penalty = np.flatnonzero(odds > p.LEAST_HYPOTHESIS_ODDS), np.logaddexp(0, -odds)
        position, frame = shapes.position[kept], self.hypotheses.frame[kept]
        expected, own = position + self.flow[kept], np.arange(len(kept)).repeat(p.HYPOTHESIS_NEIGHBOURS)
        later = FrameTree(position, frame).nearest(expected, frame + 1, p.HYPOTHESIS_NEIGHBOURS)[1]
        earlier = FrameTree(expected, frame + 1).nearest(position, frame, p.HYPOTHESIS_NEIGHBOURS)[1]
        links = kept[unique_edges(np.hstack([[own, later.ravel()], [earlier.ravel(), own]]))]

        share = shapes.volume[links[1]] / shapes.volume[links[0]]
        reach = np.linalg.norm(self.residual(links[0], shapes[links[1]]), axis=1) / shapes.radius[links[0]]
        halves = links[:, (share > p.DAUGHTER_SHARE) & (share < 1) & (reach < p.DAUGHTER_REACH)]
        one, other = equal_pairs(halves[0])
        triples = np.vstack([halves[:, one], halves[1, other]])
        triples = triples[:, (membership[triples[1]] * membership[triples[2]]).sum(axis=1) == 0]
        moves = links[:, self._cheapest(links[0], shapes[links[1]], penalty[links[1]])]
        daughters = shapes[triples[1]] + shapes[triples[2]]
        divisions = triples[:, self._cheapest(triples[0], daughters, penalty[triples[1:]].sum(axis=0))]
        return Events.linking(len(self.hypotheses), moves, divisions)

    def residual(self, source: Ints, target: Ellipsoids) -> Floats:
        return target.position - self.hypotheses.shapes.position[source] - self.flow[source]

    def _cheapest(self, source: Ints, target: Ellipsoids, negative_log_probability: Floats) -> Ints:
        """cost = |residual| / radius + |log volume ratio| - DETECTION_WEIGHT log P(target)"""
        origin = self.hypotheses.shapes[source]
        distance = np.linalg.norm(self.residual(source, target), axis=1) / origin.radius
        growth = np.abs(np.log(target.volume / origin.volume))
        cost = distance + growth + p.DETECTION_WEIGHT * negative_log_probability
        return np.flatnonzero(ranks(source, -cost) < p.HYPOTHESIS_EVENTS)
