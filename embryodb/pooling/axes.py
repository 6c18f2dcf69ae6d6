"""The anatomical axes of a canonical embryo."""

import numpy as np

from embryodb.core.arrays import Floats, Ints, means
from embryodb.core.geometry import affine, nearest_rotation
from embryodb.core.lineage import Lineage
from embryodb.core.transforms import pair_moments
from embryodb.pooling import parameters as p


def anatomical_axes(lineage: Lineage, cells: Ints, sides: Floats) -> Floats:
    """For each frame, the (4, 4) rigid map onto axes about the embryo's centre in which `cells` lie towards `sides`.

    The embryo's turning between frames is taken out first. The markers then give the rotation that is left (Wahba's
    problem); along each side, those nearest in time count most, which corrects any drift. With markers on all three
    axes the map may mirror.
    """
    frame, count = lineage.frame_index, len(lineage.frames)
    centre = np.nan_to_num(means(frame, lineage.position, count))
    position = lineage.position - centre[frame]
    still = _without_turning(lineage, position)
    places = means(lineage.cell, np.einsum("nij,nj->ni", still[frame], position), len(lineage.cells))[cells]
    middle = np.mean(lineage.lifetimes, axis=0)[cells]
    weight = 1 / (1 + ((lineage.times[:, None] - middle) / lineage.cycle_length(middle)) ** 2) ** 2
    weight *= np.where(sides[:, 0], p.MAIN_AXIS_WEIGHT, 1) / (weight @ (sides @ sides.T > 0))
    cross = np.einsum("fk,ki,kj->fij", weight, sides, places)
    mirrored = bool(sides.any(axis=0).all() and np.median(np.linalg.det(cross)) < 0)
    rotation = nearest_rotation(cross, mirrored) @ still
    return affine(rotation, -np.einsum("fij,fj->fi", rotation, centre))


def _without_turning(lineage: Lineage, position: Floats) -> Floats:
    """Each frame's rotation onto the first, from the Procrustes fits of successive frames' linked nuclei."""
    later = np.flatnonzero(lineage.predecessor >= 0)
    frame, count = lineage.frame_index, len(lineage.frames)
    later = later[frame[later] == frame[lineage.predecessor[later]] + 1]
    moments = pair_moments(
        position[later], position[lineage.predecessor[later]], group=frame[later], count=count
    )
    # One or two cells leave a rotation open, and a trace of the identity then settles it.
    slight = np.sqrt(np.finfo(float).eps) * moments.source_scatter + np.finfo(float).tiny
    rotations = nearest_rotation(moments.cross + slight[:, None, None] * np.eye(3))
    for index in range(1, count):
        rotations[index] = rotations[index - 1] @ rotations[index]
    return rotations
