"""Align an embryo: with a template, by matching and refitting time and space in turn, or with anatomical axes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import gaussian_filter1d

from embryodb.core.arrays import means
from embryodb.core.geometry import affine, is_mirror, moved, nearest_rotation, scale_of, squares
from embryodb.core.lineage import Floats, Ints, Lineage
from embryodb.core.point_cloud import FLAT
from embryodb.core.transforms import Warp, pair_moments, procrustes
from embryodb.pooling import parameters as p
from embryodb.pooling.assignment import match
from embryodb.pooling.time import fit_warp
from embryodb.pooling.tree import Pairs, Tree, phases


@dataclass(frozen=True)
class Alignment:
    """How an embryo maps onto a template."""

    tree: Tree  # in its own time and space
    warp: Warp
    rigid: Floats  # `tree.path`, turned, scaled and shifted
    deformed: Floats  # and smoothly deformed, which serves matching only
    mirrored: bool
    scale: float
    pairs: Pairs
    score: float = 0.0
    probability: float = 1.0  # that it is not one of the other poses that fit nearly as well

    def placed(self, path: Floats | None = None) -> Tree:
        """The embryo in the template's time and space."""
        path = self.rigid if path is None else path
        return replace(self.tree, birth=self.warp(self.tree.birth), end=self.warp(self.tree.end), path=path)


def posed(tree: Tree, warp: Warp, matrix: Floats) -> Alignment:
    """An alignment without pairs."""
    path = moved(matrix, tree.path)
    return Alignment(tree, warp, path, path, is_mirror(matrix), scale_of(matrix), Pairs.none())


def improve(alignment: Alignment, template: Tree, rounds: int = 1) -> Alignment:
    """Match and refit, until the score stops rising or the pairs stay."""
    for _ in range(rounds):
        pairs, score = match(alignment.placed(alignment.deformed), template)
        settled = alignment.score and (
            score < p.LEAST_IMPROVEMENT * alignment.score or pairs.shared(alignment.pairs) > p.SAME_PAIRS
        )
        alignment = refit(replace(alignment, pairs=pairs, score=score), template)
        if settled:
            break
    return alignment


def refit(alignment: Alignment, template: Tree) -> Alignment:
    """Fit the warp to the matched divisions, and the pose and deformation to the matched paths."""
    tree, pairs = alignment.tree, alignment.pairs
    if not len(pairs):
        return alignment
    divides = pairs.take(pairs.ends)
    warp = fit_warp(tree.end[divides.cell], template.end[divides.target], alignment.warp)
    alignment = replace(alignment, warp=warp)
    time, source, target, weight = _landmarks(alignment, template)
    first, span = time.min(), np.ptp(time) + p.TINY
    times = phases(warp(tree.birth), warp(tree.end)).ravel()
    share, path_share = (np.clip((when - first) / span, 0, 1) for when in (time, times))
    index, path_index = (np.rint(one * (p.POSE_TIMES - 1)).astype(int) for one in (share, path_share))
    motion = fit_motion(source, target, index, p.POSE_TIMES, weight, alignment.mirrored)
    rigid = moved(motion, tree.path.reshape(-1, 3), path_index)
    deformation = _fit_deformation(moved(motion, source, index), target, share, weight)
    deformed: Floats = rigid + deformation(rigid, path_share)
    slope = np.linalg.lstsq(rigid - rigid.mean(axis=0), deformed - rigid, FLAT)[0]
    if np.linalg.det(np.eye(3) + slope) < p.LEAST_VOLUME:  # it would flatten the embryo, or mirror it unseen
        deformed = rigid
    rigid, deformed = rigid.reshape(tree.path.shape), deformed.reshape(tree.path.shape)
    return replace(alignment, rigid=rigid, deformed=deformed, scale=scale_of(motion[0]))


def fit_motion(
    source: Floats, target: Floats, index: Ints, count: int, weight: Floats, mirrored: bool
) -> Floats:
    """A similarity for each of `count` times, all of one scale, by least squares.

    Each time shares its points with its neighbours, and one with few points leans on the fit to all.
    """
    seen = np.flatnonzero(np.bincount(index))
    nearest = np.minimum(np.searchsorted(seen, np.arange(count)), len(seen) - 1)
    group = nearest[index]
    moments = pair_moments(source, target, weight, group=group, count=len(seen), blur=1)
    near = gaussian_filter1d(moments.cross, 1 + len(seen) / 8, axis=0, mode="constant")
    sides = (source, moments.source_centre), (target, moments.target_centre)
    spread, wanted = (weight @ squares(points - centre.take(group, 0)) for points, centre in sides)
    scale = np.sqrt(wanted / spread) if spread > 0 else 1.0
    moments = moments._replace(cross=moments.cross + p.ROTATION_SHARING * near)
    return procrustes(moments, scale=scale or 1.0, mirror=mirrored)[nearest]


def cauchy_weights(squared_residual: Floats, scale: float = p.CAUCHY_SCALE) -> Floats:
    """Robust weights, which are a half for a residual `scale` times the median one."""
    return 1 / (1 + squared_residual / (scale**2 * np.median(squared_residual) + p.TINY**3))


def principal_pose(points: Floats, scale: float, mirrored: bool) -> Floats:
    """The similarity that centres points and lays their longest axis along x and their shortest along z."""
    centred = points - points.mean(axis=0)
    axes = np.linalg.eigh(centred.T @ centred)[1].T[::-1]
    axes = axes * np.where(((centred @ axes.T) ** 3).sum(axis=0) < 0, -1, 1)[:, None]
    axes[2] *= np.sign(np.linalg.det(axes)) * (-1 if mirrored else 1)
    return affine(scale * axes, -scale * axes @ points.mean(axis=0))


def _landmarks(alignment: Alignment, template: Tree) -> tuple[Floats, Floats, Floats, Floats]:
    """A few phases of each pair: their time, the embryo's own position, the template's, and their weight."""
    pairs, own = alignment.pairs, alignment.placed(alignment.tree.path)
    start, stop, target_start, target_stop = pairs.windows(own, template)
    time, cell = phases(start, stop)[:, ::2], pairs.cell[:, None]
    target = template.at(pairs.target[:, None], phases(target_start, target_stop)[:, ::2]).reshape(-1, 3)
    residual = squares(replace(own, path=alignment.deformed).at(cell, time).reshape(-1, 3) - target)
    length = np.clip((stop - start) / template.cycle[pairs.target], p.LEAST_LANDMARK_WEIGHT, 1)
    weight = length.repeat(time.shape[1]) * cauchy_weights(residual, p.LANDMARK_CAUCHY_SCALE)
    return time.ravel(), own.at(cell, time).reshape(-1, 3), target, weight


def _fit_deformation(
    source: Floats, target: Floats, share: Floats, weight: Floats
) -> Callable[[Floats, Floats], Floats]:
    """A displacement that is quadratic in position, and piecewise linear in the share of the movie that has passed."""
    centre, radius = target.mean(axis=0), np.sqrt(target.var(axis=0).sum()) or 1.0
    first, second = np.triu_indices(4)
    knots = np.arange(p.DEFORMATION_TIMES)

    def basis(points: Floats, when: Floats) -> Floats:
        padded = np.vstack([np.ones(len(points)), (points.T - centre[:, None]) / radius])
        hats = np.maximum(1 - np.abs(when * knots[-1] - knots[:, None]), 0)
        return (hats[:, None] * (padded[first] * padded[second])).reshape(-1, len(points))

    change = np.diff(np.eye(len(knots)), axis=0)
    in_time = p.DEFORMATION_RIDGE * np.eye(len(knots)) + p.DEFORMATION_SMOOTHNESS * change.T @ change
    stiffness = np.kron(in_time, np.diag(np.take(p.DEGREE_STIFFNESS, np.sign(first) + np.sign(second))))
    terms = basis(source, share)
    weighted = terms * weight
    coefficients = np.linalg.solve(weighted @ terms.T + stiffness, weighted @ (target - source))
    return lambda points, when: basis(points, when).T @ coefficients


def anatomical_axes(lineage: Lineage, cells: Ints, sides: Floats) -> Floats:
    """For each frame, the (4, 4) rigid map onto axes about the embryo's centre in which `cells` lie towards `sides`.

    The embryo's turning between frames is taken out first. The markers then give the rotation that is left (Wahba's
    problem); along each side, those nearest in time count most, which corrects any drift. With markers on all three
    axes the map may mirror.
    """
    frame, count = lineage.frame_index, len(lineage.frames)
    centre = np.nan_to_num(means(frame, lineage.position, count))
    position = lineage.position - centre[frame]
    still = _without_turning(lineage, position)
    places = means(lineage.cell, np.einsum("nij,nj->ni", still[frame], position), len(lineage.cells))[cells]
    middle = np.mean(lineage.lifetimes, axis=0)[cells]
    weight = 1 / (1 + ((lineage.times[:, None] - middle) / lineage.cycle_length(middle)) ** 2) ** 2
    weight *= np.where(sides[:, 0], p.MAIN_AXIS_WEIGHT, 1) / (weight @ (sides @ sides.T > 0))
    cross = np.einsum("fk,ki,kj->fij", weight, sides, places)
    mirrored = bool(sides.any(axis=0).all() and np.median(np.linalg.det(cross)) < 0)
    rotation = nearest_rotation(cross, mirrored) @ still
    return affine(rotation, -np.einsum("fij,fj->fi", rotation, centre))


def _without_turning(lineage: Lineage, position: Floats) -> Floats:
    """Each frame's rotation onto the first, from the Procrustes fits of successive frames' linked nuclei."""
    later = np.flatnonzero(lineage.predecessor >= 0)
    frame, count = lineage.frame_index, len(lineage.frames)
    later = later[frame[later] == frame[lineage.predecessor[later]] + 1]
    moments = pair_moments(
        position[later], position[lineage.predecessor[later]], group=frame[later], count=count
    )
    # One or two cells leave a rotation open, and a trace of the identity then settles it.
    slight = np.sqrt(np.finfo(float).eps) * moments.source_scatter + np.finfo(float).tiny
    rotations = nearest_rotation(moments.cross + slight[:, None, None] * np.eye(3))
    for index in range(1, count):
        rotations[index] = rotations[index - 1] @ rotations[index]
    return rotations
