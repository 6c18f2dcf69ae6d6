"""Vectors, rotations and the sizes of things in space. A 4 by 4 matrix acts on the column (x, y, z, 1)."""

from functools import cache

import numpy as np
import scipy  # loads its subpackages when they are first used

from embryodb.core.arrays import Floats, Ints

WAVES = 24  # that make up a smooth field


def squares(vectors: Floats) -> Floats:
    """Squared lengths along the last axis."""
    return np.einsum("...i,...i->...", vectors, vectors)


def cosines(one: Floats, other: Floats) -> Floats:
    """Between vectors along the last axis; 0 where one has no length."""
    lengths = np.sqrt(squares(one) * squares(other))
    return np.einsum("...i,...i->...", one, other) / np.where(lengths > 0, lengths, 1)


def radius_of(volume: Floats | float, flat: bool = False) -> Floats:
    """The radius of a ball of this volume or, if `flat`, of a disc of this area."""
    return np.sqrt(volume / np.pi) if flat else np.cbrt(3 * volume / (4 * np.pi))


def centre_and_root(points: Floats, share: Floats, floor: Floats | float = 0.0) -> tuple[Floats, Floats]:
    """The weighted centre of (..., n, 3) points, and the symmetric square root of their covariance.

    Args:
        share: (..., n) weights that sum to 1.
        floor: A variance that is added in each direction, so that a flat cloud's root has an inverse.
    """
    centre = share[..., None, :] @ points
    values, axes = np.linalg.eigh((points - centre).mT * share[..., None, :] @ (points - centre))
    return centre[..., 0, :], axes * np.sqrt(values.clip(0) + floor)[..., None, :] @ axes.mT


def affine(linear: Floats, shift: Floats) -> Floats:
    """The matrices of (..., 3, 3) linear maps, each followed by its shift."""
    matrices = np.zeros((*linear.shape[:-2], 4, 4))
    matrices[..., :3, :3], matrices[..., :3, 3], matrices[..., 3, 3] = linear, shift, 1
    return matrices


def moved(matrices: Floats, points: Floats, which: Ints | None = None) -> Floats:
    """Each point under its own matrix, or all under one, or each of (n, 3) under the one that `which` gives it."""
    if which is None:
        return np.einsum("...ij,...j->...i", matrices[..., :3, :3], points) + matrices[..., :3, 3]
    found, axes = np.empty(points.shape), np.ascontiguousarray(points.T)
    for axis in range(3):  # several times as fast as to give each point a matrix
        row = matrices[:, axis].T.take(which, axis=1)
        found[:, axis] = np.einsum("an,an->n", row[:3], axes) + row[3]
    return found


def scale_of(matrix: Floats) -> float:
    """By how much a matrix enlarges lengths, on average."""
    return float(np.cbrt(abs(np.linalg.det(matrix))))


def is_mirror(matrix: Floats) -> bool:
    return bool(np.linalg.det(matrix) < 0)


def nearest_rotation(matrices: Floats, mirrored: bool = False) -> Floats:
    """The rotation nearest each 3 by 3 matrix; with `mirrored`, the nearest that also reflects."""
    left, _, right = np.linalg.svd(matrices)
    left[..., 2] *= (np.sign(np.linalg.det(left @ right)) * (-1 if mirrored else 1))[..., None]
    return left @ right


@cache
def even_rotations(count: int) -> Floats:
    """Rotations spread evenly, on Alexa's super-Fibonacci spiral."""
    step = np.arange(count) + 0.5
    inner, outer = np.sqrt(step / count), np.sqrt(1 - step / count)
    one, two = 2 * np.pi * step / np.sqrt(2), 2 * np.pi * step / 1.533751168755204
    quaternions = inner * np.sin(one), inner * np.cos(one), outer * np.sin(two), outer * np.cos(two)
    return scipy.spatial.transform.Rotation.from_quat(np.column_stack(quaternions)).as_matrix()


def even_directions(count: int) -> Floats:
    """Unit vectors spread evenly, on a Fibonacci spiral."""
    step = np.arange(count) + 0.5
    height, angle = 1 - 2 * step / count, np.pi * (3 - np.sqrt(5)) * np.arange(count)
    across = np.sqrt(1 - height**2)
    return np.column_stack([across * np.cos(angle), across * np.sin(angle), height])


def distinct_rotations(rotations: Floats, merit: Floats, degrees: float, most: int) -> Ints:
    """The indices of the best rotations, best first, leaving out those within an angle of a better one."""
    kept: list[int] = []
    flat, left = rotations.reshape(-1, 9).T.copy(), merit.astype(float)
    trace = 1 + 2 * np.cos(np.radians(degrees))
    while len(kept) < most and left[best := int(left.argmax())] > -np.inf:
        kept.append(best)
        left[flat[:, best] @ flat >= trace] = left[best] = -np.inf
    return np.array(kept, int)


def smooth_field(points: Floats, reach: float, rng: np.random.Generator) -> Floats:
    """A random vector at each point, of mean square length 1, alike at points closer than `reach`."""
    frequency = rng.normal(size=(points.shape[1], WAVES)) / reach
    phase = rng.uniform(0, 2 * np.pi, WAVES)
    return np.cos(points @ frequency + phase) @ rng.normal(size=(WAVES, 3)) * np.sqrt(2 / (3 * WAVES))


def principal_pose(points: Floats, scale: float, mirrored: bool) -> Floats:
    """The similarity that centres points and lays their longest axis along x and their shortest along z."""
    centred = points - points.mean(axis=0)
    axes = np.linalg.eigh(centred.T @ centred)[1].T[::-1]
    axes = axes * np.where(((centred @ axes.T) ** 3).sum(axis=0) < 0, -1, 1)[:, None]
    axes[2] *= np.sign(np.linalg.det(axes)) * (-1 if mirrored else 1)
    return affine(scale * axes, -scale * axes @ points.mean(axis=0))
