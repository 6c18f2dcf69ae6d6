"""Random crops of labelled images, turned, stretched and degraded."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numba
import numpy as np
from scipy import ndimage

from embryodb.measure.regions import measure_labels
from embryodb.segmentation import parameters as p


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
