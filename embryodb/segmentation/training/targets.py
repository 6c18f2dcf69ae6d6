"""Training targets from labels: pixel classes with their weights, and samples of each object's pixels."""

import numba
import numpy as np
from scipy import ndimage
from skimage.morphology import skeletonize

from embryodb.core.arrays import means
from embryodb.segmentation.design import BACKGROUND, INNER, OUTER, SHARED, TIP

RIM = 2.0  # the width of the outer class, in pixels
DECISIVE = 5.0  # the added weight of a pixel right between two objects, or on an axis
SIGMA = 2.5  # of the separation weight of Ronneberger et al. (2015)
ELONGATED = 1.6  # the least length of an object with tips, in widths


def targets(crops: np.ndarray, full: bool) -> tuple[np.ndarray, np.ndarray]:
    """The class and the weight of each pixel of a batch (crop, Z, Y, X). The weights balance the classes.

    Args:
        full: Mark tips, and add weight to the pixels that decide how many objects there are: between
            neighbours, and along each object's axis, which is inner even where the object narrows.
    """
    edge, two = np.stack([_distances(crop, 4 if len(crop) == 1 else 2) for crop in crops], axis=1)
    rim = (edge <= RIM) | (crops == SHARED)
    classes = np.where(crops == 0, BACKGROUND, np.where(rim, OUTER, INNER))
    if not full:
        return classes, _balance(classes)[classes]
    axes = np.stack([_axes(one) for one in (crops > 0) & (edge > 1)])
    classes[axes] = INNER
    for labels, marked in zip(crops, classes, strict=True):
        if labels.max() > 0:
            marked[labels > 0] = np.where(_at_tip(labels), TIP, marked[labels > 0])
    # Both sides of an outline weigh the same, or objects would come out too wide.
    weights = _balance(classes)[np.where(rim & (crops == 0), OUTER, classes)]
    return classes, weights + DECISIVE * np.maximum(np.exp(-(two**2) / (2 * SIGMA**2)), axes)


def _balance(classes: np.ndarray) -> np.ndarray:
    return np.clip(np.bincount(classes.ravel(), minlength=TIP + 1) / classes.size, 0.01, 1) ** -0.5


def _axes(inside: np.ndarray) -> np.ndarray:
    """The skeleton, widened so that its pixels share faces."""
    skeleton = skeletonize(inside[0])[None] if len(inside) == 1 else skeletonize(inside)
    return ndimage.binary_dilation(skeleton) & inside


def _at_tip(labels: np.ndarray) -> np.ndarray:
    """For each labelled pixel, whether it is within half a width of an end that the crop did not cut."""
    points, own = np.argwhere(labels > 0), labels[labels > 0]
    ends, distances = [means(own, points, own.max() + 1)], []
    for _ in range(3):  # the farthest from the centre is one end, and the farthest from that the other
        distances.append(np.linalg.norm(points - ends[-1][own], axis=1))
        longest, end = np.zeros(len(ends[0])), np.zeros_like(ends[0])
        np.maximum.at(longest, own, distances[-1])
        farthest = distances[-1] == longest[own]
        end[own[farthest]] = points[farthest]
        ends.append(end)
    flat = len(labels) == 1
    width = (np.bincount(own) / (longest + 1)) ** (1 if flat else 0.5)
    tip = np.zeros(len(own), bool)
    for end, distance in zip(ends[1:3], distances[1:], strict=True):
        whole = ((end > 0) & (end < np.array(labels.shape) - 1))[:, flat:].all(axis=1)
        tip |= (whole & (longest > ELONGATED * width))[own] & (distance < 0.6 * width[own])
    return tip


@numba.njit(cache=True, nogil=True)
def _distances(labels: np.ndarray, reach: int) -> tuple[np.ndarray, np.ndarray]:
    """To the nearest pixel of another label, and to the two nearest objects together, within a window."""
    edge, two = np.empty(labels.shape, np.float32), np.empty(labels.shape, np.float32)
    for z, y, x in np.ndindex(labels.shape):
        other = first = second = 10**4
        nearest = 0
        for i in range(max(z - reach, 0), min(z + reach + 1, labels.shape[0])):
            for j in range(max(y - reach, 0), min(y + reach + 1, labels.shape[1])):
                for k in range(max(x - reach, 0), min(x + reach + 1, labels.shape[2])):
                    label, squared = labels[i, j, k], (i - z) ** 2 + (j - y) ** 2 + (k - x) ** 2
                    if label != labels[z, y, x]:
                        other = min(other, squared)
                    if label == 0:
                        continue
                    if label == nearest:
                        first = min(first, squared)
                    elif squared < first:
                        nearest, first, second = label, squared, first
                    else:
                        second = min(second, squared)
        edge[z, y, x], two[z, y, x] = np.sqrt(other), np.sqrt(first) + np.sqrt(second)
    return edge, two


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


@numba.njit(forceinline=True)
def _assign(point: np.ndarray, z: int, y: int, x: int) -> None:
    """Assigning to a whole row takes numba seconds to compile."""
    point[0], point[1], point[2] = z, y, x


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
            _assign(points[ends[labels[z, y, x]]], z, y, x)
            ends[labels[z, y, x]] += 1
    present = np.flatnonzero(sizes)
    samples, medoids = np.full((len(present), 2 * SAMPLES, 3), -1), np.empty((len(present), 3), np.int64)
    for row, label in enumerate(present):
        own = points[ends[label] - sizes[label] : ends[label]]
        z, y, x = medoid(own)
        _assign(medoids[row], z, y, x)
        radius = 1 + (np.sqrt(len(own) / np.pi) if depth == 1 else (len(own) / 4.19) ** (1 / 3))
        for at in range(SAMPLES):
            z, y, x = own[int((at + np.random.random()) * len(own) / SAMPLES)]
            _assign(samples[row, at], z, y, x)
            reach = radius * (3.0 if at % 4 == 0 else 1.0)
            for _ in range(20):
                start = own[np.random.randint(len(own))]
                i = start[0] + round(np.random.uniform(-reach, reach)) * (depth > 1)
                j = start[1] + round(np.random.uniform(-reach, reach))
                k = start[2] + round(np.random.uniform(-reach, reach))
                within = 0 <= i < depth and 0 <= j < height and 0 <= k < width
                if within and labels[i, j, k] != label and labels[i, j, k] != SHARED:
                    _assign(samples[row, SAMPLES + at], i, j, k)
                    break
    return samples, medoids, sizes[present]
