"""The motion model: drift of the stage, flow of the tissue and noise, fitted to a movie's own confident links."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse

from embryodb.core.lineage import Floats, Ints
from embryodb.core.neighbours import FrameTree
from embryodb.tracking import parameters as p
from embryodb.tracking.graph import Detections, LinkEstimate, at, length, nearest, sums


class Motion:
    """A nucleus's `flow` is fitted to its neighbours alone: its own link must not vouch for itself."""

    def __init__(self, nuclei: Detections, links: LinkEstimate) -> None:
        self.nuclei, self.links = nuclei, links
        span = links.child_mean(nuclei.frame.astype(np.float32)) - nuclei.frame
        moved = (links.child_mean(nuclei.position) - nuclei.position) * (links.child_count > 0)
        self.velocity = moved / np.maximum(span, 1, dtype="f4")
        self.weight = (links.onward_probability * (span == 1) / np.maximum(links.child_count, 1)).astype("f4")
        affine = _affine_flow(nuclei, self.velocity, self.weight)
        local = self.velocity - affine
        speed = length(local) / nuclei.spacing
        usual = nuclei.moving_average(speed, self.weight, *p.SPEED_WINDOW) + p.NOISE_FLOOR
        robust_weight = self.weight / (1 + np.square(speed / (p.CAUCHY_SCALE * usual)))
        self.flow = affine + nuclei.neighbour_mean(local, robust_weight, 0, p.FLOW_PRIOR)
        self._advected, self._carrier = [np.zeros_like(self.flow), self.flow], np.arange(len(nuclei))

    def advected(self, frames: int) -> Floats:
        """The expected displacement of every nucleus over so many frames."""
        while len(self._advected) <= frames:
            self._carrier = np.where(self._carrier < 0, -1, self._nearest_next[self._carrier])
            self._advected.append(self._advected[-1] + at(self.flow, self._carrier))
        return self._advected[frames]

    @cached_property
    def _nearest_next(self) -> Ints:
        nuclei, found = self.nuclei, self.links.next.copy()
        loose = np.flatnonzero((found < 0) | (nuclei.frame[found] != nuclei.frame + 1))
        expected = (nuclei.position + self.flow)[:, loose]
        found[loose] = nearest(nuclei.tree, expected, nuclei.frame[loose] + 1, 1)[1][0]
        return found

    def displacement(self, source: Ints, span: Ints) -> Floats:
        """`advected` for some nuclei, each over its own number of frames."""
        found = self.flow.take(source, axis=1)
        for frames in np.flatnonzero(np.bincount(span[span > 1])).tolist():
            some = np.flatnonzero(span == frames)
            found[:, some] = self.advected(min(frames, p.LONGEST_ADVECTION)).take(source[some], axis=1)
        return found

    @cached_property
    def residual(self) -> Floats:
        """Each nucleus's next move, less the flow."""
        return (self.velocity - self.flow) * (self.links.child_count > 0)

    @cached_property
    def whitening(self) -> Floats:
        """Shrinks the directions in which positions are least certain, such as the optical axis."""
        residual = self.residual / self.nuclei.spacing
        scale = p.CAUCHY_SCALE * np.mean(length(residual)) + p.NOISE_FLOOR
        weight = self.weight / (1 + np.square(length(residual) / scale))
        covariance = (residual * weight) @ residual.T
        covariance = (2 if self.nuclei.flat else 3) * covariance / (np.trace(covariance) + p.TINIER)
        share = (1 - p.LEAST_ISOTROPY) * (weight.sum() / (weight.sum() + p.ISOTROPY_PRIOR))
        variances, axes = np.linalg.eigh(share * covariance + (1 - share) * np.eye(3))
        return (axes / np.sqrt(variances) @ axes.T).astype(np.float32)

    @cached_property
    def noise(self) -> Floats:
        """The usual length of a whitened residual around each nucleus."""
        nuclei, weight = self.nuclei, self.weight
        own = np.log(length(self.whitening @ self.residual) / nuclei.spacing + p.NOISE_FLOOR)
        usual = (
            nuclei.moving_average(own, weight, *p.NOISE_WINDOW) if weight.any() else np.log(p.DEFAULT_NOISE)
        )
        return np.exp(nuclei.neighbour_mean(own, weight, usual, p.NOISE_PRIOR)) * nuclei.spacing


def _affine_flow(nuclei: Detections, velocity: Floats, weight: Floats) -> Floats:
    """Each frame's shift, rotation and growth, by ridge regression."""
    frame, frames = nuclei.frame, nuclei.frames
    offset = nuclei.position - (sums(frame, nuclei.position, frames) / nuclei.counts).take(frame, axis=1)
    radius = np.sqrt(sums(frame, np.square(offset).sum(axis=0), frames) / nuclei.counts) + p.TINY
    basis, starts = (
        np.vstack([offset / radius[frame], np.ones(len(nuclei))]),
        nuclei.counts.cumsum() - nuclei.counts,
    )
    normal, moments = (
        np.stack([np.add.reduceat(values * (weight * one), starts, axis=1) for one in basis]).transpose(
            2, 0, 1
        )
        for values in (basis, velocity)
    )
    fitted = np.linalg.solve(normal + np.diag(p.AFFINE_RIDGE), moments)
    return np.asarray(
        sum(fitted[:, k].T.take(frame, axis=1) * one for k, one in enumerate(basis)), np.float32
    )


def initial_links(nuclei: Detections) -> LinkEstimate:
    """Link mutual nearest neighbours, once drift and then the flow of such links are taken out."""
    links = _mutual_nearest(nuclei, _drift(nuclei)[:, nuclei.frame])
    for _ in range(2):
        links = _mutual_nearest(nuclei, Motion(nuclei, links).flow)
    return links


def _mutual_nearest(nuclei: Detections, flow: Floats) -> LinkEstimate:
    expected = nuclei.position + flow
    ahead = nearest(nuclei.tree, expected, nuclei.frame + 1, 1)[1][0]
    distance, behind = nearest(FrameTree(expected.T, nuclei.frame + 1), nuclei.position, nuclei.frame, 2)
    mutual = (behind[0] >= 0) & (ahead[behind[0]] == np.arange(len(nuclei)))
    first, second = np.minimum(distance, 3 * nuclei.spacing)
    probability = mutual * (1 - p.AMBIGUITY_PENALTY * np.square(first / (second + p.TINIER)))
    return LinkEstimate(np.where(mutual, behind[0], -1), probability.astype(np.float32))


def correct_drift(nuclei: Detections) -> Detections:
    """Take out the shifts of whole frames that exceed half a spacing. The flow takes care of the rest."""
    shift = _drift(nuclei)
    shift *= length(shift) > np.bincount(nuclei.frame, nuclei.spacing) / nuclei.counts / 2
    if not shift.any():
        return nuclei
    position = nuclei.position - (shift.cumsum(axis=1) - shift)[:, nuclei.frame]
    return replace(nuclei, cloud=replace(nuclei.cloud, position=position.T))


def _drift(nuclei: Detections) -> Floats:
    """Each frame's shift: none, unless its centroid's or the commonest lays it much closer to the next frame."""
    starts, size = np.append(0, np.cumsum(nuclei.counts)), p.DRIFT_SAMPLE
    sample = (starts[:-2, None] + np.arange(size) * nuclei.counts[:-1, None] // size).astype(int)

    def mean_distance(frames: Ints, shifts: Floats) -> Floats:
        moved = nuclei.position[:, sample[frames]] + shifts[:, :, None]
        distance = nearest(nuclei.tree, moved.reshape(3, -1), np.repeat(frames + 1, size), 1)[0]
        return np.minimum(distance.reshape(-1, size) / nuclei.spacing[sample[frames]], 1).mean(axis=1)

    shift = np.zeros((3, nuclei.frames), np.float32)
    unshifted = mean_distance(np.arange(nuclei.frames - 1), shift[:, :-1])
    for frame in np.flatnonzero(unshifted > p.DRIFT_SUSPECTED):
        now, then = (nuclei.position[:, starts[one] : starts[one + 1]] for one in (frame, frame + 1))
        # A Hough transform: each sampled nucleus votes for its shift to every nucleus of the next frame.
        votes = (then[:, None] - nuclei.position[:, np.unique(sample[frame]), None]).reshape(3, -1)
        bins = np.floor(votes / (p.DRIFT_BIN * np.median(nuclei.spacing[sample[frame]]))).astype(np.int64)
        _, which, count = np.unique([1 << 40, 1 << 20, 1] @ bins, return_inverse=True, return_counts=True)
        enough = min(now.shape[1], then.shape[1]) >= p.FEWEST_VOTERS
        commonest = votes[:, which == count.argmax()].mean(axis=1) * enough
        choices = np.column_stack([then.mean(axis=1) - now.mean(axis=1), commonest])
        distance = mean_distance(np.full(2, frame), choices)
        if distance.min() < p.DRIFT_ACCEPTED * unshifted[frame]:
            shift[:, frame] = choices[:, distance.argmin()]
    return shift


def mask_overlaps(nuclei: Detections, masks: Callable[[int], np.ndarray], extent: Floats) -> sparse.csr_array:
    """The share of each mask (rows) that the flow carries onto each mask of the next frame.

    Args:
        masks: Gives a frame's masks as ZYX, where nucleus `i` has the label `i + 1`.
        extent: Of the nuclei's centres along x, y and z, in voxels of those masks.
    """
    voxels, counts = extent / np.ptp(nuclei.position, axis=1).clip(p.TINY), nuclei.counts
    shift = np.rint(Motion(nuclei, initial_links(nuclei)).flow.T * voxels).astype(int).T[::-1]
    starts, later, rows = np.append(0, np.cumsum(counts)), masks(0), []
    for frame in range(nuclei.frames - 1):
        now, later = later, masks(frame + 1)
        inside = np.nonzero(now)
        source = now[inside].astype(int) - 1
        reached = np.ravel_multi_index(tuple(inside + shift[:, source] + 1), np.add(now.shape, 2), "clip")
        target, source = np.pad(later, 1).ravel()[reached].astype(int) - 1, source - starts[frame]
        share, hit = 1 / np.bincount(source)[source], target >= 0
        rows.append(sparse.csr_array((share[hit], (source[hit], target[hit])), (counts[frame], len(nuclei))))
    return sparse.vstack([*rows, sparse.csr_array((counts[-1], len(nuclei)))], "csr", np.float32)
