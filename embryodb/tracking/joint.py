"""Joint segmentation and tracking, after Schiegg et al. (2015): join fragments, and cut masks that hold two objects.

Detection and transition classifiers take turns: a candidate gains if it has a good past and future, and a
transition if its ends are good candidates. One integer program then picks both, under exclusion constraints.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
from scipy import sparse
from scipy.special import expit

from embryodb.core.arrays import Flags, Floats, Ints, best_of, ranks
from embryodb.core.forest import child_counts
from embryodb.core.graphs import edge_keys, equal_pairs, unique_edges
from embryodb.core.image import Box, Image
from embryodb.core.neighbours import FrameTree
from embryodb.core.parallel import in_threads
from embryodb.measure.regions import measure_labels
from embryodb.segmentation.candidates import Candidates, candidates
from embryodb.tracking import parameters as p
from embryodb.tracking.appearance import Ellipsoids
from embryodb.tracking.candidates import Events
from embryodb.tracking.features import stacked
from embryodb.tracking.graph import Detections
from embryodb.tracking.ilp import solve_packing
from embryodb.tracking.model import Networks, forward
from embryodb.tracking.motion import Motion, initial_links

if TYPE_CHECKING:
    from embryodb.tracking.training import OptimiserSettings

# The cascade of classifiers, as kind and turn. The first sees one frame at a time.
CASCADE = [
    ("candidates", 0),
    *((kind, turn) for turn in (1, 2, 3) for kind in ("moves", "divisions", "candidates")),
]
LOWEST = -p.HYPOTHESIS_ODDS_LIMIT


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


class Scores:
    """The log odds so far of a movie's `candidates`, and of the `moves` and `divisions` between them."""

    def __init__(self, hypotheses: Hypotheses) -> None:
        self.hypotheses, self.around = hypotheses, Neighbourhoods(hypotheses, -hypotheses.fragment_count)
        self.events = Events.linking(len(hypotheses), np.zeros((2, 0), int), np.zeros((3, 0), int))
        self.odds = {"candidates": np.zeros(len(hypotheses)), "moves": np.zeros(0), "divisions": np.zeros(0)}

    def features(self, kind: str) -> Floats:
        return {"candidates": self._candidates, "moves": self._moves, "divisions": self._divisions}[kind]()

    def update(self, kind: str, turn: int, odds: Floats) -> None:
        self.odds[kind] = odds.clip(LOWEST, -LOWEST)
        if kind == "candidates" and turn < 2:
            self.around = Neighbourhoods(self.hypotheses, odds)
            self.events = self.around.candidate_events(odds)
            self.odds["moves"] = np.full(self.events.moves.shape[1], LOWEST)
            self.odds["divisions"] = np.full(self.events.divisions.shape[1], LOWEST)

    def labels(self, kind: str, match: Ints, parent: Ints) -> Flags:
        """Which are true, given the true object that each candidate is, or -1, and each true object's parent."""
        if kind == "candidates":
            return match >= 0
        source, *targets = match[self.events.moves if kind == "moves" else self.events.divisions]
        linked = np.all([(target >= 0) & (parent[target] == source) for target in targets], axis=0)
        return linked & (source >= 0) & (child_counts(parent)[source] == len(targets))

    def _candidates(self) -> Floats:
        hypotheses, shapes, own = self.hypotheses, self.hypotheses.shapes, self.odds["candidates"]
        (source, target), (mother, *daughters) = self.events.moves, self.events.divisions
        best = np.full((4, len(hypotheses)), LOWEST)  # as a source, a target, a mother and a daughter
        for role, ends in enumerate(([source], [target], [mother], daughters)):
            for end in ends:
                np.maximum.at(best[role], end, self.odds["moves" if role < 2 else "divisions"].astype(float))
        onward, back = np.maximum(best[:2], best[2:])
        size = np.log(shapes.volume)
        concavity = np.log(np.linalg.det(shapes.covariance)) / 2 - size
        looks = [
            size - self.around.size,
            shapes.elongation - self.around.elongation,
            concavity - np.median(concavity),
        ]
        compared = own, onward, back, hypotheses.contact, -np.abs(looks[0]), -looks[2]
        competitors = [one for values in compared for one in self._competitors(values)]
        kinds = hypotheses.fragment_count > 1, hypotheses.fragment_count > 2, shapes.position.shape[1] == 2
        edges = hypotheses.frame == 0, hypotheses.frame == hypotheses.frame[-1]
        return stacked(
            len(own), *looks, shapes.elongation, hypotheses.contact, *kinds, *edges, own, *best, *competitors
        )

    def _competitors(self, values: Floats) -> list[Floats]:
        """The highest value of the overlapping candidates that have more fragments than each, and of the rest."""
        count = self.hypotheses.fragment_count
        sizes = np.unique(count)[:, None]
        best = np.array([self.hypotheses.best_competitor(values, alike) for alike in count == sizes])
        return [best.max(axis=0, where=which, initial=LOWEST) for which in (sizes > count, sizes <= count)]

    def _moves(self) -> Floats:
        source, target = self.events.moves
        fit = self._transition(source, self.hypotheses.shapes[target])
        return stacked(len(source), *fit, self.odds["candidates"][target], self.hypotheses.contact[target])

    def _divisions(self) -> Floats:
        mother, *daughters = self.events.divisions
        whole, a, b = (self.hypotheses.shapes[one] for one in self.events.divisions)
        axis = b.position - a.position
        return stacked(
            len(mother),
            *self._transition(mother, a + b),
            *np.sort(self.odds["candidates"][np.array(daughters)], axis=0),
            np.abs(np.log(a.volume / b.volume)),
            np.linalg.norm(axis, axis=1) / whole.radius,
            whole.transverseness(axis),
            a.shape_distance(b),
        )

    def _transition(self, source: Ints, target: Ellipsoids) -> list[Floats]:
        origin, residual = self.hypotheses.shapes[source], self.around.residual(source, target)
        distance, growth = np.linalg.norm(residual, axis=1), np.log(target.volume / origin.volume)
        odds = self.odds["candidates"][source]
        usual_growth = float(np.median(np.append(growth[(odds > 0) & (distance < origin.radius / 2)], 0)))
        return [
            odds,
            np.log(distance / origin.radius + p.DISTANCE_FLOOR),
            np.log(distance / self.around.noise[source] + p.RESIDUAL_FLOOR),
            np.log(origin.mahalanobis(residual) + p.MAHALANOBIS_FLOOR),
            growth.clip(-2, 2),
            np.log(np.abs(growth - usual_growth) + p.SHAPE_FLOOR),
            np.log(origin.shape_distance(target) + p.SHAPE_FLOOR),
            target.elongation - origin.elongation,
            origin.elongation,
            np.log(origin.volume) - self.around.size[source],
            self.hypotheses.contact[source],
            *(np.full(len(source), one) for one in (origin.position.shape[1] == 2, *self.around.variability)),
        ]


def classify(hypotheses: Hypotheses, networks: Networks, stages: int = len(CASCADE)) -> Scores:
    scores = Scores(hypotheses)
    for kind, turn in CASCADE[:stages]:
        scores.update(kind, turn, forward(networks[f"{kind}{turn}"], scores.features(kind))[:, 0])
    return scores


def train_cascade(
    movies: Sequence[tuple[Hypotheses, Ints, Ints]], start: Networks, settings: "OptimiserSettings"
) -> Networks:
    """Train the classifiers in turn. Each movie comes with the arguments of `Scores.labels`. Needs torch."""
    from embryodb.tracking.training import train_classifier

    scores, networks = [Scores(movie[0]) for movie in movies], dict(start)
    for kind, turn in CASCADE:
        labels = [one.labels(kind, *movie[1:])[:, None] for one, movie in zip(scores, movies, strict=True)]
        samples = [
            (one.features(kind), true, np.ones(true.shape)) for one, true in zip(scores, labels, strict=True)
        ]
        networks |= train_classifier(name := f"{kind}{turn}", samples, p.JOINT_LAYERS, networks, settings)
        for one, (inputs, _, _) in zip(scores, samples, strict=True):
            one.update(kind, turn, forward(networks[name], inputs)[:, 0])
    return networks


def choose_candidates(scores: Scores, locked: Flags, seconds: float) -> tuple[Ints, float]:
    """The candidates that are one object each and hold every fragment, and the relative optimality gap.

    gain = sum over candidates of fragments * P(candidate) + LINK_WEIGHT sum over events of (P(event) - LINK_COST)

    Args:
        locked: For each candidate, whether it must stay as it is. Only those of one fragment are heeded.
    """
    hypotheses, events, membership = scores.hypotheses, scores.events, scores.hypotheses.membership
    probability, single = expit(scores.odds["candidates"]), hypotheses.fragment_count == 1
    possible = probability > p.UNLIKELY_HYPOTHESIS
    offered = single | (possible & (membership @ locked[single] == 0))
    contested = membership @ ((offered & possible) @ membership > 1) > 0
    fixed = offered & (probability > p.LIKELY_HYPOTHESIS) & ~contested
    offered &= ~hypotheses.overlapping(fixed)
    event, slot = events.cover
    cover = sparse.csc_array((np.ones(len(event)), (slot, event)))[:, : events.bounds[2]]
    detection_gain = hypotheses.fragment_count * probability
    link_gain = p.LINK_WEIGHT * (
        expit(np.append(scores.odds["moves"], scores.odds["divisions"])) - p.LINK_COST
    )
    cells = np.flatnonzero(offered)
    links = np.flatnonzero((link_gain > 0) & (np.tile(~offered & ~fixed, 2) @ cover == 0))

    # A fragment is in one chosen candidate, and only such a one has a way in and a way out.
    used = sparse.eye_array(len(hypotheses), format="csc")[:, cells]
    matrix = sparse.block_array(
        [[membership[cells].T, None], [-sparse.vstack([used, used]), cover[:, links]]]
    )
    limits = np.concatenate([np.ones(membership.shape[1]), fixed, fixed])
    arrival = hypotheses.frame[np.append(events.moves[1], events.divisions[1])]
    time = np.append(2 * hypotheses.frame[cells], 2 * arrival[links] + 1)
    chosen, gap = solve_packing(
        np.append(detection_gain[cells], link_gain[links]), matrix, limits, time, seconds
    )
    fixed[cells[chosen[: len(cells)]]] = True
    fixed |= single & ~hypotheses.overlapping(fixed)
    return np.flatnonzero(fixed), gap / max(detection_gain[fixed].sum(), 1)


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
