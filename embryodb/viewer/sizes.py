"""How large to draw a nucleus that has no mesh."""

import numpy as np

from embryodb.core.geometry import radius_of, spacing_of
from embryodb.core.lineage import Floats, Ints, Lineage

CROWDING = 0.46  # a radius over the distance to the nearest neighbour


def drawn_radii(lineage: Lineage, rows: Ints) -> Floats:
    """For the rows of one frame: the radius of each volume, or else one at which neighbours nearly touch."""
    points = np.unique(lineage.position[rows], axis=0)
    if len(points) > 1:
        gap = spacing_of(points)
    else:
        gap = np.ptp(lineage.position[:: len(lineage) // 1000 + 1], axis=0).max() / 4 if len(rows) else 0
    usual = np.full(len(rows), CROWDING * gap or 1.0)
    if lineage.volume is None:
        return usual
    radius = radius_of(lineage.volume[rows], lineage.is_flat)
    return np.where(radius > 0, radius, usual)
