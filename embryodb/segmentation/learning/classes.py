"""The targets of the class heads: background, inner, outer and tip, and where objects nearly meet."""

import numba
import numpy as np

from embryodb.segmentation.design import BACKGROUND, INNER, OUTER, SHARED, TIP
from embryodb.segmentation.embeddings import means_by

RIM = 2.0  # the width of the outer class, in pixels
SIGMA = 2.5  # of the separation weight of Ronneberger et al. (2015)
ELONGATED = 1.6  # the least length of an object with tips, in widths


def pixel_classes(labels: np.ndarray, tips: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's class, and a Gaussian of the sum of its distances to the two nearest objects."""
    edge, two = _distances(labels, 4 if len(labels) == 1 else 2)
    classes = np.where(labels == 0, BACKGROUND, np.where((edge <= RIM) | (labels == SHARED), OUTER, INNER))
    if tips and labels.max() > 0:
        classes[labels > 0] = np.where(_at_tip(labels), TIP, classes[labels > 0])
    return classes, np.exp(-(two**2) / (2 * SIGMA**2))


def _at_tip(labels: np.ndarray) -> np.ndarray:
    """For each labelled pixel, whether it is within half a width of an end that the crop did not cut."""
    points, own = np.argwhere(labels > 0), labels[labels > 0]
    ends, distances = [means_by(own, points)], []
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
