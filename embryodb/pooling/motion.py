"""Rigid motions that change over time, as stacks of 4 by 4 matrices."""

from itertools import accumulate

import numpy as np
from scipy.ndimage import gaussian_filter1d

from embryodb.core.arrays import sums
from embryodb.core.geometry import affine, nearest_rotation, squares
from embryodb.core.lineage import Floats, Ints


def trust(squared_error: Floats, reach: float = 3.0) -> Floats:
    """Cauchy weights, which are a half for an error `reach` times the median one."""
    return 1 / (1 + squared_error / (reach**2 * np.median(squared_error) + 1e-30))


def upright(points: Floats, scale: float, mirrored: bool) -> Floats:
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


def steadying(position: Floats, moment: Ints, parent: Ints, count: int) -> Floats:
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
        weight = trust(error) if len(rows) else weight
    steps = affine(rotation, to_centre - np.einsum("nij,nj->ni", rotation, from_centre))
    steps[0] = affine(np.eye(3), -position[moment == 0].mean(axis=0))
    return np.array(list(accumulate(steps, np.matmul)))
