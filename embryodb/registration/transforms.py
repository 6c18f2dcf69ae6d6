"""Similarity, affine and free-form transforms: fitted to point pairs, applied both ways and stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy import linalg, ndimage, sparse

from embryodb.core.arrays import Floats, Ints
from embryodb.core.errors import EmbryoDBError
from embryodb.core.geometry import is_mirror
from embryodb.core.transforms import pair_moments, procrustes

STEEPEST = 0.8  # a displacement whose slope stays below 1 cannot fold space, and inverts by iteration
POINTS_PER_BOX = 8
MOST_BOXES = 500
MOST_KNOTS = 4000  # a fit holds a square matrix of this side
WIDENING = 1.05  # a step by which a spacing grows until its knots are few enough
STIFFNESS, STIFFENING = 0.1, 4  # the usual cost of bending, and its factor for as long as space folds
TENSION = 0.05  # the cost of a slope, as a share of that of a bend
DEGENERATE = 1e6  # the condition number of a linear map that has lost a dimension
DIFFERENCE = 1e-4  # knot spacings: the step of a numerical derivative
INVERSE_STEPS, INVERSE_TOLERANCE = 200, 1e-9  # the tolerance is in knot spacings
REFIT_SAMPLES, REFIT_STIFFNESS = 2, 1e-4  # points between two knots that a turned spline is to follow closely
SPLINE_COLUMNS = ("spline_origin", "spline_spacing", "spline_shape", "spline")


@dataclass(frozen=True)
class Spline:
    """A cubic B-spline displacement (Rueckert et al. 1999). Its knots are at `origin + spacing * index`.

    It is defined between the second and the last but one knot of each axis. A point outside that box is
    displaced like the nearest point of the box.
    """

    origin: Floats
    spacing: Floats
    coefficients: Floats  # (nx, ny, nz, 3)

    def displacement(self, points: Floats) -> Floats:
        at = np.clip((points - self.origin) / self.spacing, 1, np.array(self.coefficients.shape[:3]) - 2)
        parts = np.moveaxis(self.coefficients, -1, 0)
        return np.column_stack([ndimage.map_coordinates(part, at.T, prefilter=False) for part in parts])

    def steepest(self) -> float:
        """The most that the displacement changes over a unit of length, sampled thrice between knots."""
        slopes = []
        for axis, step in enumerate(self.spacing):
            values = self.coefficients
            for along, knots in enumerate(values.shape[:3]):
                at = np.linspace(1, knots - 2, 3 * knots - 8)[:, None] - np.arange(knots)
                slope = (_cubic(at + DIFFERENCE) - _cubic(at - DIFFERENCE)) / (2 * DIFFERENCE * step)
                basis = slope if along == axis else _cubic(at)
                values = np.moveaxis(np.tensordot(basis, values, (1, along)), 0, along)
            slopes.append(values.reshape(-1, 3))
        jacobian = np.stack(slopes, axis=-1)
        size = np.einsum("ijk,ijk->i", jacobian, jacobian)
        return float(np.linalg.norm(jacobian[3 * size >= size.max()], 2, axis=(1, 2)).max())


@dataclass(frozen=True)
class Transform:
    """From a specimen's space to a target's: an affine map, then a displacement in the target's space."""

    matrix: Floats = field(default_factory=lambda: np.eye(4))  # acts on the column (x, y, z, 1)
    spline: Spline | None = None

    @property
    def mirrored(self) -> bool:
        return is_mirror(self.matrix)

    def apply(self, points: Floats) -> Floats:
        """Carry (n, 3) points into the target's space."""
        moved = points @ self.matrix[:3, :3].T + self.matrix[:3, 3]
        return moved + self.spline.displacement(moved) if self.spline else moved

    def apply_inverse(self, points: Floats) -> Floats:
        """Carry (n, 3) points back from the target's space."""
        back = np.array(points, np.float64)
        if self.spline:
            moving = np.arange(len(back))
            for _ in range(INVERSE_STEPS):
                better = points[moving] - self.spline.displacement(back[moving])
                change = np.abs(better - back[moving]).max(axis=1)
                back[moving] = better
                if not len(moving := moving[change > INVERSE_TOLERANCE * self.spline.spacing.min()]):
                    break
            else:
                raise EmbryoDBError(
                    "This transform folds space and has no inverse. Register the specimen again."
                )
        return Transform(np.linalg.inv(self.matrix)).apply(back)

    def to_row(self) -> dict[str, Any]:
        """The transform's own columns of the `transforms` table, as lists. Arrays are flattened by rows."""
        row = {"matrix": self.matrix.ravel().tolist(), **dict.fromkeys(SPLINE_COLUMNS)}
        if spline := self.spline:
            shape = np.array(spline.coefficients.shape[:3])
            parts = spline.origin, spline.spacing, shape, spline.coefficients
            row |= {name: part.ravel().tolist() for name, part in zip(SPLINE_COLUMNS, parts, strict=True)}
        return row

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Transform":
        matrix = np.array(row["matrix"], np.float64).reshape(4, 4)
        if row.get("spline") is None:
            return cls(matrix)
        origin, spacing, shape, values = (np.array(row[name]) for name in SPLINE_COLUMNS)
        return cls(matrix, Spline(origin, spacing, values.reshape(*shape, 3)))


def fit_similarity(
    source: Floats, target: Floats, weights: Floats | None = None, *, scale: bool = True, mirror: bool = False
) -> Transform:
    """The rotation, shift and, if `scale`, enlargement of least weighted squared error.

    The rotation is proper, unless `mirror` asks for a mirror image.
    """
    weights = _checked(source, target, weights)
    return Transform(
        procrustes(pair_moments(source, target, weights), scale=None if scale else 1, mirror=mirror)
    )


def fit_affine(source: Floats, target: Floats, weights: Floats | None = None) -> Transform:
    """The affine map of least weighted squared error, which may be `mirrored`.

    Across a direction in which the points are flat it follows the similarity, and so stays invertible.
    """
    weights = _checked(source, target, weights)
    similar = fit_similarity(source, target, weights)
    centre, root = np.average(source, axis=0, weights=weights), np.sqrt(weights)[:, None]
    extra = np.linalg.lstsq(
        root * (source - centre), root * (target - similar.apply(source)), 1 / DEGENERATE
    )[0].T
    matrix = similar.matrix.copy()
    matrix[:3] += np.column_stack([extra, -extra @ centre])
    return similar if np.linalg.cond(matrix[:3, :3]) > DEGENERATE else Transform(matrix)


def fit_bspline(
    source: Floats,
    target: Floats,
    weights: Floats | None = None,
    *,
    affine: Transform | None = None,
    spacing: float | None = None,
    stiffness: float = STIFFNESS,
) -> Transform:
    """An affine map, and a smooth displacement for what it leaves. The result is always invertible.

    Args:
        source: (n, 3) points.
        target: Where each should go.
        weights: How much each pair counts.
        affine: The affine part, by default the best one.
        spacing: Between knots, in the target's units. By default a box of knots holds about eight points.
        stiffness: The cost of bending, against a pair's squared error. It is raised if space would fold.
    """
    weights = _checked(source, target, weights)
    matrix = (affine or fit_affine(source, target, weights)).matrix
    source, target, weights = (values[weights > 0] for values in (source, target, weights))
    moved = Transform(matrix).apply(source)
    extent = np.ptp(moved, axis=0)
    spacing = spacing or _spacing(extent, min(len(moved) / POINTS_PER_BOX, MOST_BOXES))
    shape = _knots(extent, spacing)
    if shape.prod(dtype=float) > MOST_KNOTS:
        raise EmbryoDBError(f"A spacing of {spacing:g} needs more than {MOST_KNOTS} knots. Make it wider.")
    origin = moved.min(axis=0) + (extent - (shape - 1) * spacing) / 2

    at = (moved - origin) / spacing
    knots = np.clip(at.astype(int), 1, shape - 3)[:, None] + np.indices((4, 4, 4)).reshape(3, -1).T - 1
    values = _cubic(at[:, None] - knots).prod(axis=-1).ravel()
    columns = np.ravel_multi_index(knots.reshape(-1, 3).T, shape)
    basis = sparse.csr_array((values, columns, np.arange(len(at) + 1) * 64), (len(at), shape.prod()))
    weighted = basis.T * (weights * weights.sum() / (weights @ weights))
    normal = (weighted @ basis).toarray()
    pull = weighted @ (target - moved)
    bending = _bending(*shape).toarray()
    while True:
        coefficients = linalg.cho_solve(linalg.cho_factor(normal + stiffness * bending), pull)
        spline = Spline(origin, np.full(3, spacing), coefficients.reshape(*shape, 3))
        if spline.steepest() < STEEPEST:
            return Transform(matrix, spline)
        stiffness *= STIFFENING


def followed_by(transform: Transform, rigid: Floats) -> Transform:
    """A spline's knots lie along the axes, so it is fitted again: as finely as before, or as `MOST_KNOTS` allows."""
    linear = Transform(rigid @ transform.matrix)
    if not (spline := transform.spline):
        return linear
    knots = np.array(spline.coefficients.shape[:3])
    steps = np.indices((knots - 3) * REFIT_SAMPLES + 1).reshape(3, -1).T / REFIT_SAMPLES + 1
    points = Transform(transform.matrix).apply_inverse(spline.origin + steps * spline.spacing)
    extent, spacing = np.ptp(linear.apply(points), axis=0), spline.spacing.min()
    while _knots(extent, spacing).prod() > MOST_KNOTS:
        spacing *= WIDENING
    target = Transform(rigid).apply(transform.apply(points))
    return fit_bspline(points, target, affine=linear, spacing=spacing, stiffness=REFIT_STIFFNESS)


def _knots(extent: Floats, spacing: float) -> Ints:
    return np.floor(extent / spacing).astype(int) + 4


def _checked(source: Floats, target: Floats, weights: Floats | None) -> Floats:
    weights = np.ones(len(source)) if weights is None else np.asarray(weights, np.float64)
    used = weights > 0
    if not all(np.isfinite(values).all() for values in (source, target, weights)) or (weights < 0).any():
        raise EmbryoDBError("A transform needs finite positions, and weights of zero or more.")
    if used.sum() < 2 or not all(np.ptp(points[used], axis=0).any() for points in (source, target)):
        raise EmbryoDBError("A transform needs at least two pairs of points, at different places.")
    return weights


def _cubic(offset: Floats) -> Floats:
    """The cubic B-spline, at offsets from its knot."""
    away = np.abs(offset)
    outer, inner = np.maximum(2 - away, 0), np.maximum(1 - away, 0)
    return (outer * outer * outer - 4 * inner * inner * inner) / 6


def _spacing(extent: Floats, boxes: float) -> float:
    """The side of cubes of which about `boxes` cover the extent, even if that is flat or thin."""
    return float(((np.cumprod(np.sort(extent)[::-1]) / boxes) ** (1 / np.arange(1, 4))).max())


@lru_cache(16)
def _bending(*shape: int) -> sparse.csr_array:
    """The quadratic form of squared second differences, with a little of the first to tame the edges."""

    def squared(*axes: int) -> sparse.csr_array:
        steps = (np.diff(np.eye(knots), axes.count(axis), axis=0) for axis, knots in enumerate(shape))
        return reduce(sparse.kron, (sparse.csr_array(step.T @ step) for step in steps))

    second = sum(len({a, b}) * squared(a, b) for a, b in combinations_with_replacement(range(3), 2))
    return (TENSION * (squared(0) + squared(1) + squared(2)) + second).tocsr()
