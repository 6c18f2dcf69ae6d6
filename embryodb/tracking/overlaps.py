"""How much of its place each packed cell hands on to each cell of the next step."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from embryodb.core.lineage import Floats
from embryodb.tracking.motion import Motion, first_guess
from embryodb.tracking.movie import Movie


def overlaps(movie: Movie, masks: Callable[[int], np.ndarray], extent: Floats) -> sparse.csr_array:
    """The share of each mask (rows) that the flow of its neighbours carries onto each mask of the next step.

    Args:
        masks: Gives a step's masks as ZYX, where nucleus `i` has the label `i + 1`.
        extent: Of the nuclei's centres along x, y and z, in voxels of those masks.
    """
    voxels = extent / np.ptp(movie.position, axis=1).clip(1e-9)
    shift = np.rint(Motion(movie, first_guess(movie)).flow.T * voxels).astype(int).T[::-1]
    starts, later, rows = np.append(0, np.cumsum(movie.counts)), masks(0), []
    for step in range(movie.steps - 1):
        now, later = later, masks(step + 1)
        inside = np.nonzero(now)
        source = now[inside].astype(int) - 1
        reached = np.ravel_multi_index(tuple(inside + shift[:, source] + 1), np.add(now.shape, 2), "clip")
        target, source = np.pad(later, 1).ravel()[reached].astype(int) - 1, source - starts[step]
        share, lands = 1 / np.bincount(source)[source], target >= 0
        rows.append(
            sparse.csr_array((share[lands], (source[lands], target[lands])), (movie.counts[step], len(movie)))
        )
    return sparse.vstack([*rows, sparse.csr_array((movie.counts[-1], len(movie)))], "csr", np.float32)
