"""Refine a transform so that two images of nuclei correlate better (Rueckert et al. 1999)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Image
from embryodb.core.lineage import Floats
from embryodb.registration.transforms import Transform, fit_bspline
from embryodb.registration.warping import on_grid, warp

WORKING_VOXELS = 400_000
SAMPLES = 6000
BOXES = 100  # of control points, over the target's image
ITERATIONS, GRADIENT_TOLERANCE = 25, 1e-12
BACKGROUND_WEIGHT = 0.1  # of the mean intensity, so that some samples fall between the nuclei
LARGEST_STEP = 0.4  # knot spacings that a control point may move; below this, space cannot fold
REFIT_SPACING = 0.75  # knot spacings: the stored spline is finer, as it represents the inverse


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
    method.SetMetricSamplingPercentage(
        min(SAMPLES / np.count_nonzero(near), 1), seed + 1
    )  # 0 means the clock
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsLBFGSB(
        GRADIENT_TOLERANCE, ITERATIONS, lowerBound=-LARGEST_STEP * knots, upperBound=LARGEST_STEP * knots
    )
    method.SetInitialTransform(spline, inPlace=True)
    method.Execute(fixed, moving)
    found = points.copy()
    found[:, :dimensions] = [spline.TransformPoint(point) for point in points[:, :dimensions].tolist()]
    return found
