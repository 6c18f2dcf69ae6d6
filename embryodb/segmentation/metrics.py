"""How well two sets of labels agree."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9)


def overlaps(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each two labels that overlap, and their intersection over union."""
    sizes = [np.bincount(labels[labels > 0], minlength=1) for labels in (first, second)]
    both = (first > 0) & (second > 0)
    ones = np.ones(np.count_nonzero(both))
    shared = sparse.csr_array((ones, (first[both], second[both])), tuple(map(len, sizes))).tocoo()
    a, b = shared.coords
    return a, b, shared.data / (sizes[0][a] + sizes[1][b] - shared.data)


def tally(truth: np.ndarray, found: np.ndarray, thresholds: Sequence[float] = THRESHOLDS) -> np.ndarray:
    """The hits, and the errors (false and missed objects), at each threshold of IoU from 0.5 up."""
    a, b, iou = overlaps(truth, found)
    hits = np.array([min(len(set(a[iou >= least])), len(set(b[iou >= least]))) for least in thresholds])
    objects = sum(np.count_nonzero(np.bincount(labels[labels > 0])) for labels in (truth, found))
    return np.array([hits, objects - 2 * hits])


def accuracy(truth: np.ndarray, found: np.ndarray, thresholds: Sequence[float] = THRESHOLDS) -> np.ndarray:
    """TP / (TP + FP + FN) at each threshold; 1 if both are empty."""
    hits, errors = tally(truth, found, thresholds)
    return 1 - errors / np.maximum(hits + errors, 1)
