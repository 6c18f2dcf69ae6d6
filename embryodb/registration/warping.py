"""Carry an image through a transform, and refine one so that two images correlate better (Rueckert et al. 1999)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy import ndimage

from embryodb.core.arrays import Floats
from embryodb.core.errors import EmbryoDBError
from embryodb.core.geometry import scale_of
from embryodb.core.image import Box, Image
from embryodb.registration.transforms import Transform, fit_bspline

ROUNDING = 1.01  # a level this much coarser than the grid is as fine
TILE = (32, 128, 128)
NODES_PER_KNOT = 8  # the transform is inverted on a grid this much finer than its spline, and interpolated
WORKING_VOXELS = 400_000
SAMPLES = 6000
BOXES = 100  # of control points, over the target's image
ITERATIONS, GRADIENT_TOLERANCE = 25, 1e-12
BACKGROUND_WEIGHT = 0.1  # of the mean intensity, so that some samples fall between the nuclei
LARGEST_STEP = 0.4  # knot spacings that a control point may move; below this, space cannot fold
REFIT_SPACING = 0.75  # knot spacings: the stored spline is finer, as it represents the inverse


def on_grid(image: Image, shape: Sequence[int], spacing: Floats, offset: Floats) -> Image:
    """The frames and channels of `image` on another grid, given as Z, Y, X. `warp` gives it pixels."""
    return replace(
        image,
        shape=(*image.shape[:2], *map(int, shape)),
        voxel_size=tuple(spacing.tolist()),
        origin=tuple(offset.tolist()),
        factor=(1.0, 1.0, 1.0),
        inset=(0.0, 0.0, 0.0),
        files=(),
    )


def warp(levels: Sequence[Image], transforms: Mapping[int, Transform], grid: Image) -> Image:
    """Linear interpolation of the coarsest level that is fine enough. A frame with no transform is empty."""
    step = grid.spacing[grid.flat :].min() / scale_of(next(iter(transforms.values())).matrix)
    source = [levels[0], *(level for level in levels if level.spacing[1:].max() <= ROUNDING * step)][-1]

    def read(frame: int, channel: int, box: Box) -> np.ndarray:
        out = np.zeros([along.stop - along.start for along in box], grid.dtype)
        starts = product(*(range(0, size, span) for size, span in zip(out.shape, TILE, strict=True)))
        for start in starts if frame in transforms else ():
            tile = out[tuple(slice(at, at + span) for at, span in zip(start, TILE, strict=True))]
            corner = np.add(start, [along.start for along in box])
            voxels = _source_voxels(source, transforms[frame], grid, corner, tile.shape)
            _sample(source, frame, channel, voxels, tile)
        return out

    return replace(grid, read=read)


def _source_voxels(
    source: Image, transform: Transform, grid: Image, corner: np.ndarray, shape: Sequence[int]
) -> Floats:
    """Where each voxel of a tile lies in the source, as (3, *shape) indices."""
    apart = transform.spline.spacing.min() / NODES_PER_KNOT if transform.spline else np.inf
    counts = np.minimum(np.multiply(shape, grid.spacing) // apart + 2, shape).astype(int)
    nodes = [np.linspace(0, size - 1, count) for size, count in zip(shape, counts, strict=True)]
    points = (np.stack(np.meshgrid(*nodes, indexing="ij"), -1) + corner) * grid.spacing + grid.offset
    back = transform.apply_inverse(points.reshape(-1, 3)[:, ::-1])[:, ::-1]
    voxels = ((back - source.offset) / source.spacing).T.reshape(3, *counts)
    for size, along in zip(shape, nodes, strict=True):
        weights = np.array([np.interp(np.arange(size), along, row) for row in np.eye(len(along))])
        voxels = np.tensordot(voxels, weights, (1, 0))
    return voxels


def _sample(source: Image, frame: int, channel: int, voxels: Floats, out: np.ndarray) -> None:
    size = np.array(source.shape[2:])
    inside = ((voxels >= -0.5) & (voxels <= size[:, None, None, None] - 0.5)).all(axis=0)
    if not inside.any():
        return
    wanted = voxels[:, inside]
    low, high = wanted.min(axis=1).clip(0).astype(int), np.minimum(wanted.max(axis=1).astype(int) + 2, size)
    pixels = source.read(frame, channel, tuple(map(slice, low.tolist(), high.tolist())))
    exact = pixels.astype(np.float32) if pixels.dtype == np.float16 else pixels
    out[inside] = ndimage.map_coordinates(exact, wanted - low[:, None], order=1, mode="nearest")


@dataclass(frozen=True)
class View:
    """One channel of one frame."""

    levels: Sequence[Image]
    frame: int
    channel: int

    def on(self, grid: Image, transform: Transform) -> np.ndarray:
        warped = warp(self.levels, {self.frame: transform}, grid).volume(self.frame, self.channel)
        pixels = np.nan_to_num(warped.astype(np.float32))
        # What lies outside the image reads as 0, and should look like background, not like an edge.
        return ndimage.gaussian_filter(
            np.maximum(pixels - np.median(pixels[pixels != 0] if pixels.any() else 0), 0), 1
        )


@dataclass(frozen=True)
class Refined:
    transform: Transform
    before: float  # the correlation of the two images
    after: float


def refine(moving: View, fixed: View, transform: Transform, seed: int = 0) -> Refined:
    """Keep the affine part and fit the spline anew. If that is no better, the transform stays as it was."""
    target = fixed.levels[0]
    extent = (np.array(target.shape[2:]) * target.spacing)[target.flat :]
    spacing = np.maximum(target.spacing, (extent.prod() / WORKING_VOXELS) ** (1 / len(extent)))
    shape = np.maximum(np.array(target.shape[2:]) * target.spacing // spacing, 1)
    grid = on_grid(target, shape.tolist(), spacing, target.offset)
    goal, start = fixed.on(grid, Transform()), moving.on(grid, transform)
    if not (goal.any() and start.any()):
        raise EmbryoDBError("The two images do not overlap, or one is blank, so there is nothing to refine.")

    knots = float((extent.prod() / BOXES) ** (1 / len(extent)))
    rng = np.random.default_rng(seed)
    weight = goal.ravel().astype(float) + BACKGROUND_WEIGHT * goal.mean()
    voxels = np.column_stack(
        np.unravel_index(rng.choice(goal.size, SAMPLES, p=weight / weight.sum()), goal.shape)
    )
    points = (voxels * spacing + grid.offset)[:, ::-1]
    found = _free_form(goal, start, grid, knots, points, seed)
    better = fit_bspline(
        transform.apply_inverse(found), points, affine=transform, spacing=REFIT_SPACING * knots
    )

    before, after = (
        float(np.corrcoef(goal.ravel(), one.ravel())[0, 1]) for one in (start, moving.on(grid, better))
    )
    return Refined(better, before, after) if after > before else Refined(transform, before, before)


def _free_form(
    goal: np.ndarray, start: np.ndarray, grid: Image, knots: float, points: Floats, seed: int
) -> Floats:
    """Where each of these points of `goal` lies in `start`."""
    try:
        import SimpleITK as sitk
    except ImportError:
        raise EmbryoDBError("--refine needs SimpleITK. Run: pip install 'embryodb[refine]'") from None

    dimensions = 3 - grid.flat

    def placed(pixels: np.ndarray) -> "sitk.Image":
        image = sitk.GetImageFromArray(pixels[0] if grid.flat else pixels)
        image.SetSpacing(grid.spacing[::-1][:dimensions].tolist())
        image.SetOrigin(grid.offset[::-1][:dimensions].tolist())
        return image

    fixed, moving = placed(goal), placed(start)
    mesh = np.ceil(np.multiply(fixed.GetSize(), fixed.GetSpacing()) / knots - 0.5).clip(1)
    spline = sitk.BSplineTransformInitializer(fixed, mesh.astype(int).tolist())
    near = ndimage.maximum_filter(goal > goal.mean(), 3)
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsCorrelation()
    method.SetMetricFixedMask(placed(near.astype(np.uint8)))
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(min(SAMPLES / np.count_nonzero(near), 1), seed + 1)  # 0 is the clock
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsLBFGSB(
        GRADIENT_TOLERANCE, ITERATIONS, lowerBound=-LARGEST_STEP * knots, upperBound=LARGEST_STEP * knots
    )
    method.SetInitialTransform(spline, inPlace=True)
    method.Execute(fixed, moving)
    found = points.copy()
    found[:, :dimensions] = [spline.TransformPoint(point) for point in points[:, :dimensions].tolist()]
    return found
