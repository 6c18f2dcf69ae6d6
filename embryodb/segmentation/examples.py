"""Training examples: labelled images as people bring them, the design that they ask for, and augmented crops."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numba
import numpy as np
from scipy import ndimage

from embryodb.core.errors import EmbryoDBError
from embryodb.measure.regions import Regions, measure_labels, whole_labels
from embryodb.segmentation import parameters as p
from embryodb.segmentation.model import MOST_ZOOM, SHARED, Design
from embryodb.segmentation.object_size import diameters, snapped

HELD_OUT = 0.15
THINNEST = 0.4  # of the usual diameter; rods are zoomed until the thin ones are this wide
THIN, LONG, SMALL = 0.1, 0.95, 0.02  # the quantiles of width, length and size that count as such
CROP_LENGTHS = 1.5  # a crop's side, in long objects
ROD = 2.5  # length over width
CROP_SIDES = {2: (64, 128), 3: (32, 64)}


@dataclass(frozen=True)
class Annotated:
    pixels: np.ndarray  # C, Z, Y, X
    labels: np.ndarray  # Z, Y, X; see `one_layer`
    voxel_size: tuple[float, ...] | None = None


def one_layer(layers: np.ndarray) -> np.ndarray:
    """Number the objects of label images (layer, Z, Y, X) from 1. Where they overlap is SHARED."""
    labels, count = np.zeros(layers.shape[1:], np.int32), 0
    for layer in layers:
        inside = layer != 0
        values, index = np.unique(whole_labels(layer[inside]), return_inverse=True)
        labels[inside] = np.where(labels[inside] == 0, count + 1 + index, SHARED)
        count += len(values)
    return labels


def around_axes(labels: np.ndarray, width: float, spacing: Sequence[float] | None) -> np.ndarray:
    """Masks from medial axes: each pixel within half a width goes to the nearest."""
    distance, nearest = ndimage.distance_transform_edt(labels <= 0, spacing, return_indices=True)
    return np.where(distance <= width / 2, labels[tuple(nearest)], 0) if labels.max() > 0 else labels


def are_rods(images: Sequence[Annotated]) -> bool:
    """Whether objects are so long, as seen from above, that offsets to their centres are slow to learn."""
    found = [measure_labels(one.labels.clip(0)).axes(2) for one in images]
    major, minor = np.concatenate(found).T
    return bool(np.count_nonzero(major > ROD * minor) > len(major) / 2)


def held_out(images: Sequence[Annotated], seed: int) -> tuple[list[Annotated], list[Annotated]]:
    """The images to train on, and those to validate on. Of a few, the end of each is cut off instead."""
    filled = [at for at, one in enumerate(images) if one.labels.max() > 0]
    if len(filled) >= 5:
        held = set(np.random.default_rng(seed).permutation(filled)[: round(HELD_OUT * len(filled))].tolist())
        return [one for at, one in enumerate(images) if at not in held], [images[at] for at in sorted(held)]
    training, validation = [], []
    for one in images:
        centres = measure_labels(one.labels.clip(0)).position[:, ::-1]
        if len(centres) >= 12:
            axis = int(centres.std(axis=0).argmax())
            cut = [int(np.quantile(centres[:, axis], 1 - HELD_OUT)) or 1]
            pixels, labels = np.split(one.pixels, cut, 1 + axis), np.split(one.labels, cut, axis)
            if all(part.shape[0] > 1 for part in labels) == (len(one.labels) > 1):
                one, end = (
                    Annotated(a.copy(), b.copy(), one.voxel_size) for a, b in zip(pixels, labels, strict=True)
                )
                validation.append(end)
        training.append(one)
    return training, validation


def fitted(
    design: Design, images: Sequence[Annotated]
) -> tuple[Design, list[np.ndarray], tuple[int, int, int]]:
    """The design with its zoom and smallest object, each image's zoom, and a crop that holds long objects."""
    calibrated, flat = all(one.voxel_size for one in images), len(images[0].labels) == 1
    steps = np.array([one.voxel_size if calibrated else (1, 1, 1) for one in images], float)
    steps[:, 0] = steps[:, 1 if flat else 0]
    sizes = np.concatenate([diameters(one.labels) * step for one, step in zip(images, steps, strict=True)])
    if not len(sizes):
        raise EmbryoDBError("The masks hold no object. Give each object its own value, and the background 0.")
    deep, across, _ = np.median(sizes, axis=0)
    usual = np.median(steps, axis=0)
    zoom = design.diameter / np.array([across if flat else deep, across, across]) * usual

    def measured(zoom: np.ndarray) -> list[Regions]:
        scales = zoom * steps / usual
        scales[:, 0] = 1 if flat else scales[:, 0]
        return [measure_labels(one.labels.clip(0), (), z) for one, z in zip(images, scales, strict=True)]

    thinnest = np.quantile(np.concatenate([one.axes(3 - flat)[:, -1] for one in measured(zoom)]), THIN)
    zoom = snapped(zoom * np.clip(THINNEST * design.diameter / max(thinnest, 1), 1, 2)).clip(max=MOST_ZOOM)
    zooms, found = list(zoom * steps / usual), measured(zoom)
    d = design.dimensions
    longest = np.quantile(np.concatenate([one.axes(3 - flat)[:, 0] for one in found]), LONG)
    side = int(np.ceil(np.clip(CROP_LENGTHS * longest, *CROP_SIDES[d]) / design.multiple)) * design.multiple
    deepest = max(len(one.labels) * z[0] for one, z in zip(images, zooms, strict=True))
    depth = 1 if d == 2 else min(side, int(np.ceil(deepest / design.multiple)) * design.multiple)
    small = np.quantile(np.concatenate([one.volume for one in found]), SMALL) ** (d / (3 - flat)) / 2
    design = replace(
        design,
        zoom=tuple(zoom.tolist()),
        voxel_size=tuple(usual.tolist()) if calibrated else None,
        smallest=float(np.clip(small, 4, design.diameter**d / 20)),
    )
    return design, zooms, (depth, side, side)


@dataclass(frozen=True)
class Example:
    pixels: np.ndarray  # C, Z, Y, X, normalised
    labels: np.ndarray  # Z, Y, X as int32, numbered from 1 without large gaps, or SHARED
    zoom: tuple[float, float, float] = (1.0, 1.0, 1.0)  # to the network's grid
    weight: float = 1.0  # how often it is drawn

    @cached_property
    def centres(self) -> np.ndarray:
        return measure_labels(np.maximum(self.labels, 0)).position[:, ::-1]


def draw_crops(
    examples: Sequence[Example], count: int, shape: tuple[int, ...], stretch: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Pixels and labels of `count` crops, which are 0 beyond their image.

    Args:
        shape: Z, Y, X. If Z is 1, the crops of a volume are planes.
        stretch: The standard deviation of the logarithm of the zoom.
    """
    weights = np.array([example.weight for example in examples])
    pixels = np.zeros((count, len(examples[0].pixels), *shape), np.float32)
    labels = np.zeros((count, *shape), np.int32)
    for at, chosen in enumerate(rng.choice(len(examples), count, p=weights / weights.sum())):
        example, inside = examples[chosen], np.zeros(shape, bool)
        matrix, corner = _placement(example, np.array(shape), stretch, rng)
        _warp(example.pixels, example.labels, matrix, corner, pixels[at], labels[at], inside)
        for channel in pixels[at]:
            channel[:] = _degraded(channel, rng) * inside
    return pixels, labels


def _placement(
    example: Example, shape: np.ndarray, stretch: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The matrix and shift from a crop's pixels to the example's."""
    size = np.array(example.labels.shape)
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.5 else rng.integers(4) * np.pi / 2
    turn = np.array([[1, 0, 0], [0, np.cos(angle), -np.sin(angle)], [0, np.sin(angle), np.cos(angle)]])
    if shape[0] == 1 < size[0]:
        turn = np.roll(turn, rng.choice([0, 0, 1, 2]), axis=0)
    zoom = np.array(example.zoom) * np.exp(stretch * (rng.normal() + rng.normal(size=3) * p.AXIS_STRETCH))
    matrix = turn * rng.choice([-1, 1], 3) / zoom[:, None]
    half = np.abs(matrix) @ (shape - 1) / 2
    centre = rng.uniform(0, size - 1)
    if len(example.centres) and rng.random() < p.NEAR_OBJECT:
        centre = rng.choice(example.centres)
        centre = centre + matrix @ (rng.uniform(-p.CROP_JITTER, p.CROP_JITTER, 3) * (shape - 1))
    margin = np.minimum(p.CROP_INSIDE * half, (size - 1) / 2)
    return matrix, np.clip(centre, margin, size - 1 - margin) - matrix @ (shape - 1) / 2


@numba.njit(cache=True, nogil=True, fastmath=True)
def _warp(
    pixels: np.ndarray,
    labels: np.ndarray,
    matrix: np.ndarray,
    corner: np.ndarray,
    new_pixels: np.ndarray,
    new_labels: np.ndarray,
    inside: np.ndarray,
) -> None:
    depth, height, width = labels.shape
    for i, j, k in np.ndindex(new_labels.shape):
        z = corner[0] + matrix[0, 0] * i + matrix[0, 1] * j + matrix[0, 2] * k
        y = corner[1] + matrix[1, 0] * i + matrix[1, 1] * j + matrix[1, 2] * k
        x = corner[2] + matrix[2, 0] * i + matrix[2, 1] * j + matrix[2, 2] * k
        if not (-0.5 < z < depth - 0.501 and -0.5 < y < height - 0.501 and -0.5 < x < width - 0.501):
            continue
        inside[i, j, k] = True
        new_labels[i, j, k] = labels[int(z + 0.5), int(y + 0.5), int(x + 0.5)]
        z0, y0, x0 = int(z), int(y), int(x)
        z1, y1, x1 = min(z0 + 1, depth - 1), min(y0 + 1, height - 1), min(x0 + 1, width - 1)
        u, v, w = max(z - z0, 0.0), max(y - y0, 0.0), max(x - x0, 0.0)
        for c in range(len(pixels)):
            value = 0.0
            for plane, share in ((z0, 1 - u), (z1, u)):
                upper = (1 - w) * pixels[c, plane, y0, x0] + w * pixels[c, plane, y0, x1]
                lower = (1 - w) * pixels[c, plane, y1, x0] + w * pixels[c, plane, y1, x1]
                value += share * ((1 - v) * upper + v * lower)
            new_pixels[c, i, j, k] = value


def _degraded(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """As another stain, microscope and exposure might show it."""
    shape = pixels.shape
    if rng.random() < p.GAMMA_CHANCE:
        pixels = np.sign(pixels) * np.abs(pixels) ** float(np.exp(rng.normal(0, p.GAMMA_SD)))
    if rng.random() < p.TEXTURE_CHANCE:
        texture = rng.uniform(*p.TEXTURE_SD) * _field(shape, rng.uniform(*p.TEXTURE_GRAIN), rng)
        pixels = pixels * np.exp(texture)
    if rng.random() < p.BLUR_CHANCE:
        blur = rng.uniform(*p.BLUR_SD)
        widths = blur * rng.uniform(*p.BLUR_ANISOTROPY), blur, blur
        pixels = ndimage.gaussian_filter(pixels, widths, truncate=p.BLUR_REACH)
    if rng.random() < p.SHADING_CHANCE:
        pixels = pixels * np.exp(p.SHADING_SD * _field(shape, p.SHADING_GRAIN, rng))
    if rng.random() < p.HAZE_CHANCE:
        level = rng.uniform(*p.HAZE_LEVEL)
        pixels = pixels + level * (1 + p.HAZE_VARIATION * _field(shape, rng.uniform(*p.HAZE_GRAIN), rng))
    if rng.random() < p.NOISE_CHANCE:
        noise = _field(shape, max(1, rng.uniform(*p.NOISE_GRAIN)), rng) * (p.NOISE_SD * rng.random() ** 2)
        pixels = pixels + noise * np.sqrt(np.abs(pixels) + rng.uniform(*p.NOISE_OFFSET))
    return pixels * float(np.exp(rng.normal(0, p.GAIN_SD)))


def _field(shape: tuple[int, ...], grain: float, rng: np.random.Generator) -> np.ndarray:
    """Normal noise, interpolated between knots `grain` pixels apart."""
    if grain == 1:
        return rng.standard_normal(shape, np.float32)
    field = rng.standard_normal([int((size - 1) / grain) + 2 for size in shape], np.float32)
    for size in shape:
        tents = 1 - np.abs(np.arange(size) / grain - np.arange(len(field))[:, None])
        field = np.tensordot(field, tents.clip(0).astype(np.float32), (0, 0))
    return field
