"""Starting poses, from the shapes of two clouds alone.

With both clouds whitened, any affine map between them is close to a rotation, however the specimen was
squashed or its voxels scaled. Thousands of rotations are scored by looking up the template's density. A partial
stack is whitened like the visible part of the template, so each rotation is tried with cuts in all directions.
The best are then improved as affine maps.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from embryodb.core.arrays import Floats, Ints
from embryodb.core.geometry import affine, centre_and_root, even_directions, squares
from embryodb.core.point_cloud import PointCloud
from embryodb.core.transforms import pair_moments, procrustes, search_rotations
from embryodb.registration import parameters as tuned
from embryodb.registration.belief_propagation import MANY_CELLS, compiled
from embryodb.registration.template import Template

GRID, REACH = 48, 3.6  # voxels along each side of the density map, and its half-width in SDs
VOXELS_PER_SD = GRID / 2 / REACH
LEAST_VARIANCE = 1e-6  # of the whole, along any axis


class Start(NamedTuple):
    score: float
    pose: Floats  # 4 x 4, from the specimen into the template's units
    cut: Floats | None  # (4,): the log odds of being visible are cut @ (x, y, z, 1), in the specimen's space


class Shape:
    """A template's density in whitened space, and the moments of its parts."""

    def __init__(self, template: Template):
        self.weight = template.weight
        centre, root = _robust_root(template.mean, self.weight)
        self.unwhiten, self.white = affine(root, centre), (template.mean - centre) @ np.linalg.inv(root)
        counts = np.histogramdd(self.white, GRID, [(-REACH, REACH)] * 3, weights=self.weight)[0]
        width = max(tuned.DENSITY_WIDTH / np.cbrt(self.weight.sum()), tuned.LEAST_DENSITY_WIDTH)
        blur = gaussian_filter1d(np.eye(GRID, dtype="f"), width * VOXELS_PER_SD, mode="constant", truncate=3)
        density = counts.astype(np.float32)
        for _ in range(3):  # along each axis in turn, by one quick product
            density = (density.reshape(GRID, -1).T @ blur).reshape(density.shape)
        self.log_density = np.log(tuned.DENSITY_FLOOR + density * float(counts.sum() / (density**2).sum()))
        self.parts, self._step = cache(self._parts), tuned.ASCENT_RATE * width**2 * VOXELS_PER_SD

    def ascended(self, maps: Floats, white: Floats) -> tuple[Floats, Floats]:
        """Affine maps of whitened points after gradient ascent on the log density, and its sum for each.

        They keep their volume, or they would shrink into the densest part.
        """
        points, volume = np.c_[white, np.ones(len(white))], np.linalg.det(maps)
        values, strides = self.log_density.ravel(), GRID ** np.array([[2], [1], [0]])

        def voxels() -> Ints:
            """(maps, points)"""
            along = (maps[:, :3].reshape(-1, 4) * VOXELS_PER_SD) @ points.T + GRID / 2
            x, y, z = along.clip(1, GRID - 2).astype(int).reshape(len(maps), 3, -1).swapaxes(0, 1)
            return (x * GRID + y) * GRID + z

        for _ in range(tuned.ASCENT_STEPS):
            at = voxels()[:, None]
            rise = (values.take(at + strides) - values.take(at - strides)).reshape(-1, len(points))
            maps[:, :3] += (rise @ points).reshape(-1, 3, 4) * (self._step / 2 / len(points))
            maps[:, :3, :3] *= np.cbrt(volume / np.linalg.det(maps))[:, None, None]
        return maps, values[voxels()].sum(axis=1, dtype=float)

    def _parts(self, hidden: float) -> tuple[Floats, Floats]:
        """For cuts that hide a share of the cells: matrices that unwhiten what is left, and the planes."""
        if not hidden:
            return np.eye(4)[None], np.zeros((1, 4))
        sample = slice(None, None, len(self.white) // MANY_CELLS + 1)
        directions = even_directions(tuned.CUT_DIRECTIONS)
        white, weight = self.white[sample], self.weight[sample]
        height = directions @ white.T
        level = np.quantile(height, hidden, axis=1, weights=weight, method="inverted_cdf")
        centre, root = _robust_root(white, weight * (height >= level[:, None]))
        return affine(root, centre), np.c_[directions, -level]


def starting_poses(points: Floats, shape: Shape, mirror: bool, count: int, hidden: float = 0) -> list[Start]:
    """The most promising distinct poses, best first, if a cut hides a share of the embryo."""
    centre, root = _robust_root(points, np.ones(len(points)))
    whiten = np.linalg.inv(affine(root, centre))
    white = (points[:: -(-len(points) // tuned.POSE_SAMPLE)] - centre) @ whiten[:3, :3]
    parts, planes = shape.parts(hidden)
    # The squared norm of A R B is (A.T A) . (R B B.T R.T), and its determinant does not depend on R.
    outer = (shape.unwhiten @ parts)[:, :3, :3]
    stretch = (outer.mT @ outer).reshape(-1, 9)
    determinant = np.linalg.det(outer) * np.linalg.det(whiten)
    jacobian = tuned.JACOBIAN_SHARE * len(white) * np.log(np.linalg.det(parts) / (1 - hidden))
    score_in = partial(density_scores, white, parts[:, :3] * VOXELS_PER_SD, shape.log_density)

    def by_cut(rotations: Floats) -> Floats:
        turned = rotations @ whiten[:3, :3]
        squared_norm = (turned @ turned.mT.copy()).reshape(-1, 9) @ stretch.T
        return score_in(rotations) + jacobian - _strain(squared_norm, determinant)

    def score(rotations: Floats) -> Floats:
        return by_cut(rotations).max(axis=1)

    def refine(rotations: Floats) -> Floats:
        for degrees in tuned.REFINING_ANGLES:
            tried = _small_turns(degrees) @ rotations[:, None]
            best = score(tried.reshape(-1, 3, 3)).reshape(len(tried), -1).argmax(axis=1)
            rotations = tried[np.arange(len(tried)), best]
        return rotations

    kept = tuned.POSE_EXCESS * count, tuned.DISTINCT_ANGLE
    rotations = search_rotations(
        score, refine, grid=tuned.ROTATIONS, starts=kept, results=kept, mirror=mirror
    )[0]
    best = by_cut(rotations).argmax(axis=1)
    maps, scores = shape.ascended(parts[best] @ affine(rotations, np.zeros(3)), white)
    poses = shape.unwhiten @ maps @ whiten
    scores += jacobian[best] - strain(poses)
    found = []
    for index in np.argsort(-scores, kind="stable")[:count]:
        plane = planes[best[index]] @ np.linalg.inv(shape.unwhiten)
        cut = tuned.CUT_SLOPE * plane / np.linalg.norm(plane[:3]) @ poses[index] if hidden else None
        found.append(Start(float(scores[index]), poses[index], cut))
    return found


def landmark_pose(cloud: PointCloud, template: Template, mirror: bool) -> Floats | None:
    """The similarity that three or more landmarks give, if their cells are among the candidates."""
    place = template.place_of(cloud.label)
    if (known := place >= 0).sum() < 3:
        return None
    return procrustes(pair_moments(cloud.position[known], template.mean[place[known]]), mirror=mirror)


def strain(poses: Floats) -> Floats:
    """Minus the log prior of each pose: 0 for a similarity, and mild enough to allow wrong voxel sizes."""
    return _strain((poses[..., :3, :3] ** 2).sum(axis=(-2, -1)), np.linalg.det(poses))


def _strain(squared_norm: Floats, determinant: Floats) -> Floats:
    anisotropy = squared_norm / (3 * np.cbrt(determinant) ** 2) - 1
    return tuned.STRAIN_WEIGHT * np.log1p(anisotropy / tuned.STRAIN_SCALE)


@cache
def _small_turns(degrees: float) -> Floats:
    """None, and one each way about each axis."""
    axes = np.r_[[np.zeros(3)], np.eye(3), -np.eye(3)]
    return Rotation.from_rotvec(axes * degrees, degrees=True).as_matrix()


def _robust_root(points: Floats, weight: Floats) -> tuple[Floats, Floats]:
    """`centre_and_root` without outliers."""
    kept, floor = weight, LEAST_VARIANCE * points.var(axis=0).sum()
    for _ in range(3):
        centre, root = centre_and_root(points, kept / kept.sum(axis=-1, keepdims=True), floor)
        kept = weight * (squares((points - centre[..., None, :]) @ np.linalg.inv(root)) < tuned.OUTLYING)
    return centre, root


def density_scores(points: Floats, maps: Floats, field: Floats, rotations: Floats) -> Floats:
    """The sum of a cubic field's values at the points, after each rotation and then each (3, 4) affine map.

    The origin is the middle of the field.
    """
    linear = np.matmul(rotations.mT.reshape(-1, 3), maps[..., :3].reshape(-1, 3).T, dtype=np.float32)
    shift, scores = (maps[..., 3] + len(field) / 2).astype(np.float32), np.empty((len(rotations), len(maps)))
    axes, place = np.array(points.T, np.float32, order="C"), np.empty(len(points), np.uint32)
    _look_up(axes, linear.reshape(-1, 3, len(maps), 3), shift, field.ravel(), len(field), place, scores)
    return scores


@compiled
def _look_up(
    axes: Floats, linear: Floats, shift: Floats, values: Floats, side: int, place: Ints, scores: Floats
) -> None:
    low, high, count = np.float32(0), np.float32(side - 1), len(place)
    for r in range(len(linear)):
        for m in range(len(shift)):
            for a in range(3):
                u, v, w, origin = linear[r, 0, m, a], linear[r, 1, m, a], linear[r, 2, m, a], shift[m, a]
                stride = np.int32(side if a else 0)
                for i in range(count):
                    along = min(max(axes[0, i] * u + axes[1, i] * v + axes[2, i] * w + origin, low), high)
                    place[i] = place[i] * stride + np.int32(along)
            total = low
            for i in range(count):
                total += values[place[i]]
            scores[r, m] = total
