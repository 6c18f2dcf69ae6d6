"""Rigid motions that change over time, as stacks of 4 by 4 matrices."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from scipy.ndimage import gaussian_filter1d

from embryodb.core.arrays import sums
from embryodb.core.geometry import affine, is_mirror, moved, nearest_rotation, scale_of, squares
from embryodb.core.lineage import Floats, Ints
from embryodb.core.transforms import Warp
from embryodb.pooling.time import fit_warp
from embryodb.pooling.tree import Pairs, Tree, phases
from embryodb.pooling.tree_matching import match


def cauchy_weights(squared_error: Floats, reach: float = 3.0) -> Floats:
    """Cauchy weights, which are a half for an error `reach` times the median one."""
    return 1 / (1 + squared_error / (reach**2 * np.median(squared_error) + 1e-30))


def principal_pose(points: Floats, scale: float, mirrored: bool) -> Floats:
    """The similarity that centres points and lays their longest axis along x and their shortest along z."""
    centred = points - points.mean(axis=0)
    axes = np.linalg.eigh(centred.T @ centred)[1].T[::-1]
    axes = axes * np.where(((centred @ axes.T) ** 3).sum(axis=0) < 0, -1, 1)[:, None]
    axes[2] *= np.sign(np.linalg.det(axes)) * (-1 if mirrored else 1)
    return affine(scale * axes, -scale * axes @ points.mean(axis=0))


def fit_motion(
    source: Floats,
    target: Floats,
    moment: Ints,
    count: int,
    *,
    weight: Floats | None = None,
    mirrored: bool = False,
    blur: float = 1.0,
) -> Floats:
    """A similarity for each of `count` moments, all of one scale, by least squares.

    Moments share their points with those about `blur` away. One with few points leans on the fit to all.
    """
    weight = np.ones(len(source)) if weight is None else weight
    x, y = (np.column_stack([points, np.ones(len(points))]) for points in (source, target))
    moments = sums(moment, (weight[:, None] * y)[:, :, None] * x[:, None], count)
    seen = np.flatnonzero(moments[:, 3, 3] > 0)
    moments = gaussian_filter1d(moments[seen], blur, axis=0, mode="constant")
    mass = moments[:, 3, 3:]
    from_centre, to_centre = moments[:, 3, :3] / mass, moments[:, :3, 3] / mass
    cross = moments[:, :3, :3] - mass[:, None] * to_centre[:, :, None] * from_centre[:, None]
    near = gaussian_filter1d(cross, blur + len(seen) / 8, axis=0, mode="constant")
    rotation = nearest_rotation(cross + 0.01 * near, mirrored)
    index = np.minimum(np.searchsorted(seen, np.arange(count)), len(seen) - 1)
    spread = weight @ squares(source - from_centre[index[moment]])
    scale = np.sqrt(weight @ squares(target - to_centre[index[moment]]) / spread) if spread > 0 else 1.0
    linear = (scale or 1.0) * rotation
    return affine(linear, to_centre - np.einsum("nij,nj->ni", linear, from_centre))[index]


def stabilisation(position: Floats, moment: Ints, parent: Ints, count: int) -> Floats:
    """For each frame, the motion that undoes the embryo's drift and turning since the first one.

    It is composed of the rigid fits between consecutive frames, along the links.
    """
    rows = np.flatnonzero((parent >= 0) & (moment[parent] == moment - 1))
    late, early, step = position[rows], position[parent[rows]], moment[rows]
    weight: Floats = np.ones(len(rows))
    for _ in range(2):
        mass = np.bincount(step, weight, count)[:, None] + 1e-12
        from_centre, to_centre = (sums(step, weight[:, None] * ends, count) / mass for ends in (late, early))
        x, y = late - from_centre[step], early - to_centre[step]
        cross = sums(step, (weight[:, None] * y)[:, :, None] * x[:, None], count)
        # A few nuclei do not fix a rotation, so each step is drawn towards none.
        pull = np.trace(cross, axis1=1, axis2=2).clip(0) * 2 / mass[:, 0] ** 2 + 1e-30
        rotation = nearest_rotation(cross + pull[:, None, None] * np.eye(3))
        error = squares(np.einsum("nij,nj->ni", rotation[step], x) - y)
        weight = cauchy_weights(error) if len(rows) else weight
    steps = affine(rotation, to_centre - np.einsum("nij,nj->ni", rotation, from_centre))
    steps[0] = affine(np.eye(3), -position[moment == 0].mean(axis=0))
    return np.array(list(accumulate(steps, np.matmul)))


MOMENTS = 32  # at which the pose is fitted
BENDS = 6  # moments at which the smooth deformation is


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
    sure: float = 1.0  # that it is not one of the other poses that fit nearly as well

    def placed(self, path: Floats | None = None) -> Tree:
        """The embryo in the template's time and space."""
        path = self.rigid if path is None else path
        return replace(self.tree, birth=self.warp(self.tree.birth), end=self.warp(self.tree.end), path=path)


def posed(tree: Tree, warp: Warp, matrices: Floats) -> Alignment:
    """An alignment without pairs, from one matrix or one for each place of `tree.path`."""
    path, first = moved(matrices, tree.path), matrices.reshape(-1, 4, 4)[0]
    return Alignment(tree, warp, path, path, is_mirror(first), scale_of(first), Pairs.none())


def improve(alignment: Alignment, template: Tree, rounds: int = 1) -> Alignment:
    """Match and refit, until the score stops rising."""
    for _ in range(rounds):
        pairs, score = match(alignment.placed(alignment.deformed), template)
        settled = len(alignment.pairs) and score < 1.02 * alignment.score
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
    first, span = time.min(), np.ptp(time) + 1e-9
    times = alignment.placed().times.ravel()
    share, path_share = (np.clip((when - first) / span, 0, 1) for when in (time, times))
    motion = fit_motion(source, target, _moment(share), MOMENTS, weight=weight, mirrored=alignment.mirrored)
    rigid = moved(motion[_moment(path_share)], tree.path.reshape(-1, 3))
    bend = _fit_bend(moved(motion[_moment(share)], source), target, share, weight)
    deformed: Floats = rigid + bend(rigid, path_share)
    slope = np.linalg.lstsq(rigid - rigid.mean(axis=0), deformed - rigid, 1e-3)[0]
    if np.linalg.det(np.eye(3) + slope) < 0.2:  # it would flatten the embryo, or mirror it unseen
        deformed = rigid
    shape = tree.path.shape
    return replace(
        alignment, rigid=rigid.reshape(shape), deformed=deformed.reshape(shape), scale=scale_of(motion[0])
    )


def _landmarks(alignment: Alignment, template: Tree) -> tuple[Floats, Floats, Floats, Floats]:
    """A few moments of each pair: their time, the embryo's own place, the template's, and their weight."""
    pairs, own = alignment.pairs, alignment.placed(alignment.tree.path)
    start, stop, target_start, target_stop = pairs.windows(own, template)
    time, cell = phases(start, stop)[:, ::2], pairs.cell[:, None]
    target = template.at(pairs.target[:, None], phases(target_start, target_stop)[:, ::2]).reshape(-1, 3)
    error = squares(alignment.placed(alignment.deformed).at(cell, time).reshape(-1, 3) - target)
    length = np.clip((stop - start) / template.cycle[pairs.target], 0.05, 1).repeat(time.shape[1])
    return time.ravel(), own.at(cell, time).reshape(-1, 3), target, length * cauchy_weights(error, 2)


def _fit_bend(
    source: Floats, target: Floats, share: Floats, weight: Floats
) -> Callable[[Floats, Floats], Floats]:
    """A smooth displacement, as a function of place and of the share of the movie that has passed."""
    centre, radius = target.mean(axis=0), np.sqrt(target.var(axis=0).sum()) or 1.0
    terms = _terms((source - centre) / radius, share)
    weighted = terms.T * weight
    coefficients = np.linalg.solve(weighted @ terms + _stiffness(), weighted @ (target - source))
    return lambda points, when: _terms((points - centre) / radius, when) @ coefficients


def _moment(share: Floats) -> Ints:
    return np.rint(share * (MOMENTS - 1)).astype(int)


def _terms(points: Floats, share: Floats) -> Floats:
    """A quadratic in space whose coefficients are piecewise linear in time."""
    first, second = np.triu_indices(4)
    padded = np.column_stack([np.ones(len(points)), points])
    hats = np.maximum(1 - np.abs(share[:, None] * (BENDS - 1) - np.arange(BENDS)), 0)
    return (hats[:, :, None] * (padded[:, first] * padded[:, second])[:, None]).reshape(len(points), -1)


def _stiffness() -> Floats:
    """Draws the deformation towards none, and towards that of the moments before and after."""
    change = np.diff(np.eye(BENDS), axis=0)
    return np.kron(0.5 * np.eye(BENDS) + 2 * change.T @ change, np.diag([0.1, 1, 1, 1, 3, 3, 3, 3, 3, 3]))
