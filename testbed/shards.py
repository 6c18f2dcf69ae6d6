"""Corrupt true masks as a segmentation does, by cutting and by fusing them."""

import numpy as np
from scipy import ndimage

from embryodb.core.graphs import greedy
from embryodb.measure.cells import contact_areas, count_faces
from embryodb.measure.regions import measure_labels


def shatter(
    labels: np.ndarray,
    seed: int = 0,
    *,
    cut: float = 0.3,
    swell: float = 2,
    rough: float = 0,
    fuse: float = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Swell objects until near ones touch, so that a border proves nothing, and cut some into two or three.

    Args:
        labels: One frame, as YX or ZYX.
        cut: The share of objects that are cut, about across their long axis.
        swell: In voxels.
        rough: The SD of a wavy displacement of the outlines, in voxels.
        fuse: The share of objects that become one with a neighbour that they touch. These are not cut.

    Returns:
        The fragments, numbered at random, and the swollen objects with their own labels.
    """
    rng = np.random.default_rng([seed, 13])
    if rough:
        waves = ndimage.gaussian_filter(
            rng.normal(size=(labels.ndim, *labels.shape)), (0, *[2] * labels.ndim)
        )
        labels = ndimage.map_coordinates(
            labels, np.indices(labels.shape) + rough * waves / waves.std(), order=0
        )
    distance, nearest = ndimage.distance_transform_edt(labels == 0, return_indices=True)
    truth = np.where(distance <= swell, labels[tuple(nearest)], 0)
    regions, inside = measure_labels(truth), np.nonzero(truth)
    flat = slice(labels.ndim)
    covariance = regions.covariance[:, flat, flat] + np.eye(labels.ndim) / 12
    normal = np.linalg.eigh(covariance)[1][:, :, -1] + rng.normal(0, 0.25, (len(regions), labels.ndim))
    normal /= np.sqrt(np.einsum("ni,nij,nj->n", normal, covariance, normal))[:, None]
    planes = np.where(
        rng.random((2, len(regions))) < [[cut], [cut / 3]], rng.uniform(-0.9, 0.9, (2, len(regions))), np.inf
    )
    row = np.searchsorted(regions.label, truth[inside])
    along = np.einsum("ni,ni->n", np.column_stack(inside[::-1]) - regions.position[row, flat], normal[row])
    fragments = np.zeros_like(truth)
    fragments[inside] = 1 + rng.permutation(3 * len(regions))[3 * row + (along > planes[:, row]).sum(axis=0)]
    if fuse:
        pairs = contact_areas([count_faces(np.atleast_3d(truth), np.atleast_3d(truth).shape)], np.ones(3))[0]
        pairs = pairs[greedy(rng.random(len(pairs)), *pairs.T)][: rng.binomial(len(regions), fuse / 2)]
        for label, pair in enumerate(pairs, 3 * len(regions) + 1):
            fragments[np.isin(truth, pair)] = label
    return fragments, truth
