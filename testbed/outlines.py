"""Masks of a whole movie, in which each nucleus has an irregular outline that changes slowly."""

import numpy as np

from embryodb.core.geometry import radius_of
from embryodb.core.lineage import Lineage

LOBES = 16  # waves over the sphere, from which the outlines are made


def film_nuclei(
    lineage: Lineage,
    seed: int = 0,
    *,
    voxel: float = 1.0,
    swell: float = 1.8,
    lumpiness: float = 0.2,
    memory: float = 0.9,
    flicker: float = 0.08,
) -> np.ndarray:
    """Labels as T, Z, Y, X, from a lineage with volumes. A nucleus's label is its row plus one.

    Args:
        voxel: The side of one.
        swell: A mask's radius, over that of the lineage's volume. Where two meet, they share a border.
        lumpiness: The SD of the logarithm of the radius, over directions.
        memory: The correlation of an outline with that of the same cell in the frame before.
        flicker: The SD of the logarithm of a mask's volume, drawn anew in each frame.
    """
    rng = np.random.default_rng([seed, 15])
    waves, phase = rng.normal(0, 1.5, (3, LOBES)), rng.uniform(0, 2 * np.pi, LOBES)
    lobes = rng.normal(size=(len(lineage), LOBES))
    for row in (np.flatnonzero(np.diff(lineage.cell) == 0) + 1).tolist():
        lobes[row] = memory * lobes[row - 1] + np.sqrt(1 - memory**2) * lobes[row]
    lobes *= lumpiness * np.sqrt(2 / LOBES)
    volume = np.asarray(lineage.volume) * rng.lognormal(0, flicker, len(lineage))
    radii, centres = swell * radius_of(volume, flat=False) / voxel, lineage.position[:, ::-1] / voxel
    reach = np.exp(2 * lumpiness) * radii[:, None]
    centres = centres - (centres - reach).min(axis=0)
    low, high = (centres - reach).astype(int), (centres + reach).astype(int) + 1
    labels = np.zeros((len(lineage.frames), *high.max(axis=0)), np.uint32)
    nearest = np.ones(labels.shape, np.float32)
    for row, step in enumerate(np.searchsorted(lineage.frames, lineage.frame)):
        box = tuple(map(slice, low[row], high[row]))
        offset = np.moveaxis(np.mgrid[box], 0, -1) - centres[row]
        far = np.linalg.norm(offset, axis=-1)
        angle = (offset / (far[..., None] + 1e-9) @ waves + phase).astype(np.float32)
        far /= radii[row] * np.exp(np.cos(angle) @ lobes[row])
        labels[step][box][far < nearest[step][box]] = row + 1
        nearest[step][box] = np.minimum(nearest[step][box], far)
    return labels
