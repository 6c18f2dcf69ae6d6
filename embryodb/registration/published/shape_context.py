"""3D shape contexts (Belongie et al. 2002; Lalit et al. 2020): where the other nuclei lie, seen from each."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.spatial.distance import pdist

from embryodb.core.arrays import Floats, Ints
from embryodb.core.point_cloud import PointCloud

SHELLS = np.geomspace(1 / 8, 2, 6)[1:]  # outer radii, in mean distances between two nuclei
ELEVATIONS = 6
AZIMUTHS = 12
GIANT = 2.5  # a nucleus this many times the median volume can be a landmark
MOST_GIANTS = 4
EPSILON = 1e-12


def local_frames(points: Floats, towards: Floats) -> Floats:
    """Right-handed axes at each point, as rows: z away from the centroid, and x as near `towards` as it can."""
    z = _unit(points)
    y = _unit(np.cross(z, towards))
    return np.stack([np.cross(y, z), y, z], axis=1)


def giants(volume: Floats) -> Ints:
    """The few nuclei far larger than the rest, as a spiralian's macromeres are, largest first."""
    known = np.flatnonzero(volume > 0)
    if not len(known):
        return known
    largest = known[np.argsort(-volume[known], kind="stable")[:MOST_GIANTS]]
    return largest[volume[largest] > GIANT * np.median(volume[known])]


def shape_contexts(points: Floats, towards: Floats) -> Floats:
    """Log-polar histograms of unit length, as (points, shells x elevations, azimuths)."""
    count, rings = len(points), len(SHELLS) * ELEVATIONS
    frames = local_frames(points, towards)
    x, y, z = np.moveaxis(frames @ (points.T - points[:, :, None]), 1, 0)
    across = np.sqrt(x * x + y * y)
    shell = np.searchsorted(SHELLS * pdist(points).mean(), np.sqrt(across * across + z * z))
    elevation = np.minimum(np.arctan2(across, z) * ELEVATIONS / np.pi, ELEVATIONS - 1).astype(int)
    azimuth = np.floor(np.arctan2(y, x) * AZIMUTHS / (2 * np.pi)).astype(int) % AZIMUTHS
    bins = (np.arange(count)[:, None] * rings + shell * ELEVATIONS + elevation) * AZIMUTHS + azimuth
    seen = (shell < len(SHELLS)) & ~np.eye(count, dtype=bool)
    counts = np.bincount(bins[seen], minlength=count * rings * AZIMUTHS).reshape(count, rings, AZIMUTHS)
    return (counts / np.maximum(np.linalg.norm(counts, axis=(1, 2), keepdims=True), 1)).astype(np.float32)


def likely_partners(
    moving: PointCloud, fixed: PointCloud, landmarks: Sequence[tuple[Floats, Floats]]
) -> Iterator[Ints]:
    """The most alike fixed nucleus for each moving one, once for each way of orienting the histograms.

    The x axes point to a pair of landmarks, or either way along the long axes. A round embryo has no
    long axis, so each pair of histograms is also compared at its best azimuth (Frome et al. 2004).
    """
    for here, there in landmarks:
        ours, theirs = (
            shape_contexts(cloud.position, landmark - cloud.position)
            for cloud, landmark in ((moving, here), (fixed, there))
        )
        yield _cosines(ours, theirs).argmax(axis=1)
    ours, theirs = (shape_contexts(cloud.position, cloud.axes[0]) for cloud in (moving, fixed))
    best = np.zeros((len(moving), len(fixed)), np.float32)
    for turn in range(AZIMUTHS):
        cosines = _cosines(np.roll(ours, turn, axis=2), theirs)
        if turn in (0, AZIMUTHS // 2):
            yield cosines.argmax(axis=1)
        np.maximum(best, cosines, out=best)
    yield best.argmax(axis=1)


def _cosines(ours: Floats, theirs: Floats) -> Floats:
    return ours.reshape(len(ours), -1) @ theirs.reshape(len(theirs), -1).T


def _unit(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), EPSILON)
