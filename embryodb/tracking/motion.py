"""The motion model: the scale of z, drift of the stage, flow of the tissue and noise, fitted to a movie's own links."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from embryodb.core.arrays import Floats, Ints
from embryodb.core.geometry import squares
from embryodb.tracking import parameters as p
from embryodb.tracking.graph import Detections, LinkEstimate, at, cached_property, length, nearest


class Motion:
    """A nucleus's `flow` is fitted to its neighbours alone: its own link must not vouch for itself."""

    def __init__(self, nuclei: Detections, links: LinkEstimate, scatter: Floats | None = None) -> None:
        """`scatter` is that of the whole movie, where the nuclei are a window of it."""
        self.nuclei, self._scatter, frame = nuclei, scatter, nuclei.frame.astype(np.float32)
        span, self._goes_on = links.child_mean(frame) - frame, links.child_count > 0
        moved = (links.child_mean(nuclei.position) - nuclei.position) * self._goes_on
        self.velocity = moved / np.maximum(span, 1)
        self.weight = links.onward_probability * (span == 1) / np.maximum(links.child_count, 1).astype("f4")
        affine = _affine_flow(nuclei, self.velocity, self.weight)
        local = self.velocity - affine
        speed = length(local) / nuclei.spacing
        usual = nuclei.moving_average(speed, self.weight, *p.SPEED_WINDOW) + p.NOISE_FLOOR
        self._robust_weight = self.weight / (1 + np.square(speed / (p.CAUCHY_SCALE * usual)))
        self.flow = affine + nuclei.neighbour_mean(local, self._robust_weight, 0, p.FLOW_PRIOR)

    def displacement(self, source: Ints, span: Ints) -> Floats:
        """What is expected of some nuclei, each over its own number of frames, as the flow carries it along."""
        found, some, carrier = self.flow.take(source, axis=1), np.arange(len(source)), source
        for step in range(1, min(span.max(initial=0), p.LONGEST_ADVECTION)):
            further = np.flatnonzero(span[some] > step)
            some, carrier = some[further], self.nuclei.closest[1][carrier[further]]
            for total, flow in zip(found, at(self.flow, carrier), strict=True):
                total[some] += flow
        return found

    def origin(self, target: Ints, span: int) -> Floats:
        """Where the flow has brought some nuclei from, in so many frames."""
        found = self.nuclei.position.take(target, axis=1)
        for _ in range(span):
            target = self.nuclei.closest[-1][target]
            found -= at(self.flow, target)
        return found

    @cached_property
    def residual(self) -> Floats:
        """Each nucleus's next move, less the flow, in spacings."""
        return (self.velocity - self.flow) * (self._goes_on / self.nuclei.spacing)

    def scatter(self, rows: slice = slice(None)) -> Floats:
        """The robustly weighted sums of squares and products of some residuals and of 1, as (4, 4)."""
        residual = self.residual[:, rows]
        extended = np.vstack([residual, np.ones(residual.shape[1])])
        return (extended * self._robust_weight[rows]) @ extended.T

    @cached_property
    def whitening(self) -> Floats:
        """Shrinks the directions in which positions are least certain, such as the optical axis."""
        scatter = self.scatter() if self._scatter is None else self._scatter
        covariance = (3 - self.nuclei.flat) * scatter[:3, :3] / (np.trace(scatter[:3, :3]) + p.TINIER)
        share = (1 - p.LEAST_ISOTROPY) * scatter[3, 3] / (scatter[3, 3] + p.ISOTROPY_PRIOR)
        variances, axes = np.linalg.eigh(share * covariance + (1 - share) * np.eye(3))
        return (axes / np.sqrt(variances) @ axes.T).astype(np.float32)

    @cached_property
    def noise(self) -> Floats:
        """The usual length of a whitened residual around each nucleus."""
        nuclei, weight = self.nuclei, self.weight
        own = np.log(length(self.whitening @ self.residual) + p.NOISE_FLOOR)
        usual = (
            nuclei.moving_average(own, weight, *p.NOISE_WINDOW) if weight.any() else np.log(p.DEFAULT_NOISE)
        )
        return np.exp(nuclei.neighbour_mean(own, weight, usual, p.NOISE_PRIOR)) * nuclei.spacing


def _affine_flow(nuclei: Detections, velocity: Floats, weight: Floats) -> Floats:
    """Each frame's shift, rotation and growth, by ridge regression."""
    counts = nuclei.counts.astype(np.float32)
    offset = nuclei.position - (nuclei.frame_sums(nuclei.position) / counts).repeat(nuclei.counts, axis=1)
    radius = np.sqrt(nuclei.frame_sums(np.square(offset)).sum(axis=0) / counts) + p.TINY
    basis = np.vstack([offset / radius.repeat(nuclei.counts), np.ones_like(weight)])
    normal, moments = (nuclei.frame_sums(one[:, None] * (weight * basis)).T for one in (basis, velocity))
    fitted = np.linalg.solve(normal + np.diag(p.AFFINE_RIDGE), moments).astype(np.float32)
    return np.einsum("akn,kn->an", fitted.T.repeat(nuclei.counts, axis=2), basis)


def initial_links(nuclei: Detections, drift: Floats | None = None) -> LinkEstimate:
    """Link nearest neighbours, once each frame's `drift` and then the flow of such links are taken out."""
    flow = (frame_drift(nuclei) if drift is None else drift).repeat(nuclei.counts, axis=1)
    source = nuclei.closest[-1].copy()
    for _ in range(p.FLOW_FITS):
        flow = Motion(nuclei, _nearest_links(nuclei, flow, source)).flow
    return _nearest_links(nuclei, flow, source)


def _nearest_links(nuclei: Detections, flow: Floats, source: Ints) -> LinkEstimate:
    """Of the nuclei that have one nearest `source`, the nearest is linked. That is sought anew where it is unclear."""
    carried, apart = flow.take(source, axis=1), nuclei.neighbour_distance[0] * nuclei.spacing
    origin = nuclei.position - carried
    first, second = length(origin - nuclei.position.take(source, axis=1)), apart[source]
    unclear = np.flatnonzero((first > p.CLEAR * second) & (source >= 0) & carried.any(axis=0))
    distance, index = nearest(nuclei.tree, origin.take(unclear, 1), nuclei.frame[unclear] - 1, 2)
    source[unclear], (first[unclear], second[unclear]) = index[0], distance
    claimants = np.argsort(-first)
    winner = np.empty(len(nuclei) + 1, np.intp)
    winner[source[claimants]] = claimants
    linked = (source >= 0) & (winner[source] == np.arange(len(nuclei)))
    ambiguity = np.minimum(first / (np.minimum(second, 3 * nuclei.spacing) + p.TINIER), 1)
    return LinkEstimate(np.where(linked, source, -1), linked * (1 - p.AMBIGUITY_PENALTY * ambiguity**2))


def correct_drift(nuclei: Detections) -> Detections:
    return without_jumps(nuclei, frame_drift(nuclei), nuclei.spacing)[0]


def without_jumps(nuclei: Detections, drift: Floats, spacing: Floats) -> tuple[Detections, Floats]:
    """Take out the shifts of whole frames that exceed half a spacing. The rest of the drift is left to the flow."""
    jumps = drift * (length(drift) > nuclei.frame_sums(spacing) / nuclei.counts / 2)
    return nuclei.shifted(jumps - jumps.cumsum(axis=1)) if jumps.any() else nuclei, drift - jumps


def frame_drift(nuclei: Detections) -> Floats:
    """Each frame's shift: none, unless its centroid's or the commonest lays it much closer to the next frame."""
    starts, size, shift = nuclei.starts, p.DRIFT_SAMPLE, np.zeros((3, nuclei.frames), np.float32)
    samples = starts[:-2, None] + np.arange(size) * nuclei.counts[:-1, None] // size
    unshifted = np.minimum(nuclei.isolation[1][0, samples], 1).mean(axis=1)
    for frame in np.flatnonzero(unshifted > p.DRIFT_SUSPECTED):
        now, then = (nuclei.position[:, starts[one] : starts[one + 1]] for one in (frame, frame + 1))
        sample, spacing = nuclei.position[:, samples[frame]], nuclei.spacing[samples[frame]]
        # A Hough transform: each sampled nucleus votes for its shift to every nucleus of the next frame.
        votes = (then[:, None] - nuclei.position[:, np.unique(samples[frame]), None]).reshape(3, -1)
        bins = np.floor(votes / (p.DRIFT_BIN * np.median(spacing))).astype(np.int64)
        keys = (bins[0] << 40) + (bins[1] << 20) + bins[2]
        distinct, count = np.unique(keys, return_counts=True)
        enough = min(now.shape[1], then.shape[1]) >= p.FEWEST_VOTERS
        commonest = votes[:, keys == distinct[count.argmax()]].mean(axis=1) * enough
        choices = np.column_stack([then.mean(axis=1) - now.mean(axis=1), commonest])
        moved = (sample[:, None] + choices[:, :, None]).reshape(3, -1)
        distance = nearest(nuclei.tree, moved, np.full(2 * size, frame + 1), 1)[0].reshape(2, size)
        distance = np.minimum(distance / spacing, 1).mean(axis=1)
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
    starts, later, rows = nuclei.starts, masks(0), []
    for frame in range(nuclei.frames - 1):
        now, later = later, masks(frame + 1)
        inside = np.nonzero(now)
        source = now[inside].astype(int) - 1
        reached = np.ravel_multi_index(tuple(inside + shift[:, source] + 1), np.add(now.shape, 2), "clip")
        target, source = np.pad(later, 1).ravel()[reached].astype(int) - 1, source - starts[frame]
        share, hit = 1 / np.bincount(source)[source], target >= 0
        rows.append(sparse.csr_array((share[hit], (source[hit], target[hit])), (counts[frame], len(nuclei))))
    return sparse.vstack([*rows, sparse.csr_array((counts[-1], len(nuclei)))], "csr", np.float32)


def estimate_anisotropy(time: Floats, position: Floats) -> float:
    """For positions in voxels, in order of time: the factor for z of least cost, or 1 if the voxels are about cubes.

    cost = mean(nearest / second nearest in the frame before) - mean(nearest / sixth nearest in the same frame)

    At the right scale links are clearest, and nuclei keep the most even distances. Alone, the first term would flatten
    a tissue that moves fast, and the second would inflate the noise of a single layer.
    """
    factors, cost = np.array(p.ANISOTROPIES), np.zeros(len(p.ANISOTROPIES))
    for now in np.unique(time[np.linspace(0, len(time) - 1, p.ANISOTROPY_FRAMES + 1).astype(int)[1:]]):
        first, stop = np.searchsorted(time, now), np.searchsorted(time, now, "right")
        before, after = position[np.searchsorted(time, time[first - 1]) : first], position[first:stop]
        if min(len(before), len(after)) < p.FEWEST_VOTERS or not np.ptp(before, axis=0).all():
            continue

        def around(points: Floats, count: int, centre: Floats = before[0, :2]) -> Floats:
            return points[np.argsort(squares(points[:, :2] - centre))[:count]]

        shifts = 0, before.mean(axis=0) - after.mean(axis=0)  # the stage may have jumped
        after = np.array([around(after + shift, p.ANISOTROPY_SAMPLE) for shift in shifts])
        before = around(before, 3 * p.ANISOTROPY_SAMPLE)
        for trial, scale in enumerate((1, 1, factor) for factor in factors):
            tree = KDTree(before * scale)
            links, gaps = tree.query(after * scale, 2)[0], tree.query(tree.data[: after.shape[1]], [2, 7])[0]
            unclear, even = (one[..., 0] / (one[..., 1] + p.TINY) for one in (links, gaps))
            cost[trial] += unclear.mean(axis=1).min() - even.mean()
    return float(best) if (best := factors[cost.argmin()]) > p.LEAST_ANISOTROPY else 1
