"""Smooth random displacements, under which neighbours move together."""

import numpy as np

from embryodb.lineage.model import Floats

WAVES = 24


def smooth_field(points: Floats, reach: float, rng: np.random.Generator) -> Floats:
    """A random vector at each point, of mean square length 1, alike at points closer than `reach`."""
    frequency = rng.normal(size=(points.shape[1], WAVES)) / reach
    phase = rng.uniform(0, 2 * np.pi, WAVES)
    return np.cos(points @ frequency + phase) @ rng.normal(size=(WAVES, 3)) * np.sqrt(2 / (3 * WAVES))
