"""Mend a movie's masks: join fragments, split masks that hold two objects, and choose again among the pieces."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from embryodb.core.arrays import best_of
from embryodb.core.graphs import edge_keys, equal_pairs
from embryodb.core.image import Box, Image
from embryodb.core.lineage import Flags, Ints
from embryodb.core.parallel import in_threads
from embryodb.core.point_cloud import FrameTree
from embryodb.measure.regions import measure_labels
from embryodb.segmentation.candidates import Candidates, candidates
from embryodb.tracking import parameters as p
from embryodb.tracking.appearance import Ellipsoids
from embryodb.tracking.joint.hypotheses import Hypotheses, Neighbourhoods
from embryodb.tracking.joint.selection import CASCADE, choose_candidates, classify
from embryodb.tracking.model import Networks


@dataclass(frozen=True)
class Oversegmentation:
    """Masks as they stand, and their candidates."""

    masks: Image
    frames: Ints  # those that have masks
    candidates: list[Candidates]
    hypotheses: Hypotheses

    @classmethod
    def of(cls, masks: Image, frames: Ints) -> Self:
        def unions(frame: int) -> Candidates:
            large = np.quantile(measure_labels(labels := masks.volume(frame)).voxels, p.LARGE_FRAGMENT)
            return candidates(labels, largest=p.LARGEST_UNION * large)

        found, times = (
            in_threads(unions, frames.tolist(), "Proposing candidates"),
            np.take(masks.times, frames),
        )
        return cls(masks, frames, found, Hypotheses.of(found, times, masks.spacing[::-1], masks.flat))

    @property
    def ids(self) -> Ints:
        """Each candidate's frame and lowest label, as two rows."""
        lowest = [members[0] for frame in self.candidates for members in frame.members]
        return np.stack([self.frames[self.hypotheses.frame], lowest])

    def joined(self, chosen: Ints) -> Image:
        """The masks in which each chosen candidate has the lowest label of its fragments."""
        index, starts = self.hypotheses.frame[chosen], np.cumsum([0, *map(len, self.candidates)])

        def read(frame: int, channel: int, box: Box) -> np.ndarray:
            labels, at = self.masks.read(frame, channel, box), np.searchsorted(self.frames, frame)
            return (
                self.candidates[at].paint(labels, chosen[index == at] - starts[at])
                if labels.any()
                else labels
            )

        return replace(self.masks, read=read, files=())


def mend_masks(
    pieces: Oversegmentation, networks: Networks, locked: Ints, seconds: float, stages: int = len(CASCADE)
) -> tuple[Image, float]:
    """The new masks and the optimality gap. A union has its lowest label, and a part that was split off a new one.

    Args:
        locked: The frames and labels, as two rows, of the masks that must stay as they are.
        stages: How many of the classifiers are used.
    """
    highest, gaps = int(pieces.ids[1].max()), []
    for may_split in (True, False):
        is_locked = np.isin(edge_keys(pieces.ids), edge_keys(locked))
        scores = classify(pieces.hypotheses, networks, stages)
        chosen, gap = choose_candidates(scores, is_locked, seconds)
        masks = pieces.joined(chosen)
        gaps.append(gap)
        if not may_split or not len((merges := _find_merges(scores.around, chosen, is_locked))[0]):
            break
        pieces = Oversegmentation.of(
            _split(masks, pieces.ids[:, merges[0]], merges[1], highest), pieces.frames
        )
    return masks, max(gaps)


def _find_merges(around: Neighbourhoods, chosen: Ints, locked: Flags) -> tuple[Ints, list[Ellipsoids]]:
    """The chosen candidates that are two objects both before and after, as cells do not fuse.

    With them come their two parts, as those are seen apart nearest in time, moved to the candidate's place.
    """
    shapes = around.hypotheses.shapes[chosen]
    lags = [lag for frames in range(1, p.LONGEST_MERGE + 1) for lag in (frames, -frames)]
    pairs = np.array([_parts(around, chosen, lag) for lag in lags])
    seen = pairs[:, 0] >= 0
    merged = np.flatnonzero(seen[::2].any(axis=0) & seen[1::2].any(axis=0) & ~locked[chosen])
    one, other = (shapes[side] for side in pairs[seen[:, merged].argmax(axis=0), :, merged].T)
    shift = shapes.position[merged] - (one + other).position
    return chosen[merged], [replace(part, position=part.position + shift) for part in (one, other)]


def _parts(around: Neighbourhoods, chosen: Ints, lag: int) -> Ints:
    """For each object, as two rows: the two that come to make it up `lag` frames later, or -1."""
    shapes, frame = around.hypotheses.shapes[chosen], around.hypotheses.frame[chosen]
    expected = shapes.position + lag * around.flow[chosen]
    near = FrameTree(shapes.position, frame).nearest(expected, frame + lag, 4)[1].T
    distance = np.array([shapes[one].mahalanobis(expected - shapes.position[one]) for one in near])
    distance[near < 0] = np.inf
    surface = np.sqrt(shapes.position.shape[1] + 2)  # the Mahalanobis radius of a solid ellipsoid
    closest = near[distance.argmin(axis=0), np.arange(len(frame))]
    container = np.where(distance.min(axis=0) < p.CONTAINMENT * surface, closest, -1)

    contained = np.argsort(container, kind="stable")[(container < 0).sum() :]
    pairs = contained[equal_pairs(container[contained])]
    share = shapes.volume[pairs] / shapes.volume[container[pairs[0]]]
    error = np.abs(np.log(share.sum(axis=0)))
    fits = (error < p.VOLUME_TOLERANCE) & (share.min(axis=0) > p.LEAST_PART)
    pairs = pairs[:, fits][:, best_of(container[pairs[0, fits]], -error[fits])]
    found = np.full((2, len(frame)), -1)
    found[:, container[pairs[0]]] = pairs
    return found


def _split(masks: Image, ids: Ints, parts: list[Ellipsoids], highest: int) -> Image:
    """Give each voxel of these masks to the nearer part. A frame's second parts get the labels after `highest`."""
    dtype = np.promote_types(masks.dtype, np.min_scalar_type(highest + np.bincount(ids[0]).max()))
    dimensions = parts[0].position.shape[1]

    def read(frame: int, channel: int, box: Box) -> np.ndarray:
        labels, some = masks.read(frame, channel, box).astype(dtype), np.flatnonzero(ids[0] == frame)
        voxels = np.argwhere(np.isin(labels, ids[1, some]))
        owner = labels[tuple(voxels.T)]
        for label, which in enumerate(some[:, None], highest + 1):
            own = voxels[owner == ids[1, which]]
            points = ((own + [along.start for along in box]) * masks.spacing)[:, ::-1][:, :dimensions]
            first, second = (part[which].mahalanobis(points - part.position[which]) for part in parts)
            labels[tuple(own[second < first].T)] = label
        return labels

    return replace(masks, read=read, dtype=dtype)
