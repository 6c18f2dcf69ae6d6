"""Small images with known labels, and the outputs that a perfect network would give for them."""

import numpy as np
from scipy import ndimage


def balls(shape, radius, seed=0, spacing=2.6):
    """Labels of balls about a lattice. Below a spacing of 2 radii they press against each other."""
    rng, shape = np.random.default_rng(seed), np.array(shape)
    radius = np.broadcast_to(radius, len(shape))
    step = spacing * radius
    centres = (np.argwhere(np.ones((shape // step).astype(int))) + 0.5) * step
    centres += rng.uniform(-0.2, 0.2, centres.shape) * radius
    grid = np.moveaxis(np.indices(shape, np.float32), 0, -1)
    distances = np.array([np.linalg.norm((grid - centre) / radius, axis=-1) for centre in centres])
    return np.where(distances.min(axis=0) <= 1, distances.argmin(axis=0) + 1, 0).astype(np.uint16)


def photograph(labels, seed=0):
    rng = np.random.default_rng(seed)
    light = np.append(0, rng.uniform(150, 250, labels.max()))[labels]
    return (100 + rng.poisson(5 + ndimage.gaussian_filter(light, 0.8))).astype(np.uint16)


def ideal(labels, diameter, noise=0.0, seed=0):
    """The spatial head's outputs, as Z, Y, X, output. Landings scatter by `noise` pixels."""
    rng, d = np.random.default_rng(seed), labels.ndim
    centres = np.array(ndimage.center_of_mass(labels + 1.0, labels, range(labels.max() + 1)))
    toward = centres[labels] - np.moveaxis(np.indices(labels.shape), 0, -1)
    outputs = np.zeros((*labels.shape, 2 + 2 * d), np.float32)
    outputs[..., 0] = np.where(labels, 5, -5)
    outputs[..., 1] = (
        4 - 4 * np.linalg.norm(toward, axis=-1) / diameter + rng.normal(0, noise / 3, labels.shape)
    )
    outputs[..., 2 : 2 + d] = (toward + rng.normal(0, noise, toward.shape)) / (diameter / 2)
    return outputs.reshape(-1, *labels.shape[-2:], 2 + 2 * d)


def rods(rows=5, columns=3, length=30, width=8):
    """Rods that touch side by side and end to end."""
    y, x = np.indices((rows * width, columns * length))
    along = np.abs(x % length - (length - 1) / 2) - (length - width) / 2
    inside = np.hypot(along.clip(0), y % width - (width - 1) / 2) <= width / 2
    return np.pad(inside * (1 + y // width * columns + x // length), 6).astype(np.int32)
