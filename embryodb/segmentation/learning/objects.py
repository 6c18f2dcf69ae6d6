"""A fixed number of pixels in and around each object, so that a loss costs the same for any crop size."""

import numba
import numpy as np

from embryodb.segmentation.design import SHARED

SAMPLES = 96  # inside each object, and as many outside
CANDIDATES = 64  # for the medoid of an object that does not hold its geometric median


@numba.njit(cache=True, nogil=True, fastmath=True)
def medoid(points: np.ndarray) -> np.ndarray:
    """The point with the least summed distance to the others, in linear time.

    That sum is convex, so the point is next to the geometric median if any is. Else it is the best of a few.
    """
    z, y, x = points[:, 0].mean(), points[:, 1].mean(), points[:, 2].mean()
    nearest, least = 0, np.inf
    for _ in range(4):  # Weiszfeld's iteration
        total = sum_z = sum_y = sum_x = 0.0
        nearest, least = 0, 1e30
        for at in range(len(points)):
            squared = (points[at, 0] - z) ** 2 + (points[at, 1] - y) ** 2 + (points[at, 2] - x) ** 2
            if squared < least:
                nearest, least = at, squared
            weight = 1 / np.sqrt(squared + 0.25)
            total += weight
            sum_z += weight * points[at, 0]
            sum_y += weight * points[at, 1]
            sum_x += weight * points[at, 2]
        z, y, x = sum_z / total, sum_y / total, sum_x / total
    if least > 1:
        least = 1e30
        for one in range(0, len(points), len(points) // CANDIDATES + 1):
            z, y, x = points[one]
            total = 0.0
            for at in range(len(points)):
                total += np.sqrt(
                    (points[at, 0] - z) ** 2 + (points[at, 1] - y) ** 2 + (points[at, 2] - x) ** 2
                )
            if total < least:
                nearest, least = one, total
    return points[nearest]


@numba.njit(cache=True, nogil=True)
def sample_objects(labels: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each object of one crop: its samples as Z, Y, X, those inside first; its medoid; and its size.

    An outer sample for which no place is found is -1.
    """
    np.random.seed(seed)
    depth, height, width = labels.shape
    sizes = np.zeros(max(labels.max(), 0) + 1, np.int64)
    for value in labels.ravel():
        if value > 0:
            sizes[value] += 1
    ends = np.cumsum(sizes) - sizes
    points = np.empty((sizes.sum(), 3), np.int64)
    for z, y, x in np.ndindex(labels.shape):
        if labels[z, y, x] > 0:
            points[ends[labels[z, y, x]]] = z, y, x
            ends[labels[z, y, x]] += 1
    present = np.flatnonzero(sizes)
    samples, medoids = np.full((len(present), 2 * SAMPLES, 3), -1), np.empty((len(present), 3), np.int64)
    for row, label in enumerate(present):
        own = points[ends[label] - sizes[label] : ends[label]]
        medoids[row] = medoid(own)
        radius = 1 + (np.sqrt(len(own) / np.pi) if depth == 1 else (len(own) / 4.19) ** (1 / 3))
        for at in range(SAMPLES):
            samples[row, at] = own[int((at + np.random.random()) * len(own) / SAMPLES)]
            reach = radius * (3.0 if at % 4 == 0 else 1.0)
            for _ in range(20):
                start = own[np.random.randint(len(own))]
                i = start[0] + round(np.random.uniform(-reach, reach)) * (depth > 1)
                j = start[1] + round(np.random.uniform(-reach, reach))
                k = start[2] + round(np.random.uniform(-reach, reach))
                within = 0 <= i < depth and 0 <= j < height and 0 <= k < width
                if within and labels[i, j, k] != label and labels[i, j, k] != SHARED:
                    samples[row, SAMPLES + at] = i, j, k
                    break
    return samples, medoids, sizes[present]
