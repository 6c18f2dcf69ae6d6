"""Volumes from a network that sees planes."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from embryodb.core.graphs import components
from embryodb.segmentation.scoring import overlaps

REACH = 2  # planes; a link may skip one in which the object was missed
SKIP_COST = 0.9
END_COST = 0.7


def from_three_axes(
    predict: Callable[[np.ndarray], np.ndarray], pixels: np.ndarray, spatial: bool
) -> np.ndarray:
    """Average the outputs for the planes across each axis. Two of the three see each offset and bandwidth."""
    merged = None
    for across in range(3):
        outputs = np.moveaxis(predict(np.ascontiguousarray(np.moveaxis(pixels, 1 + across, 1))), 0, across)
        if merged is None:
            merged = np.zeros((*pixels.shape[1:], outputs.shape[-1] + 2 * spatial), np.float32)
        common = 2 if spatial else outputs.shape[-1]
        merged[..., :common] += outputs[..., :common] / 3
        if spatial:
            columns = [first + axis for first in (2, 5) for axis in range(3) if axis != across]
            merged[..., columns] += outputs[..., 2:] / 2
    assert merged is not None
    return merged


def linked(planes: np.ndarray) -> np.ndarray:
    """Join the objects of each plane, whose labels differ from those of all others, by an integer program.

    A link costs 1 - IoU, and an object's first and last section each cost by their width, up to the median.
    """
    from embryodb.core.ilp import choose

    found = [
        (*overlaps(planes[z], planes[z + step]), z, step)
        for step in range(1, REACH + 1)
        for z in range(len(planes) - step)
    ]
    areas = np.bincount(planes[planes > 0])
    if not found or not areas.any():
        return planes
    below, above, iou = (np.concatenate([one[at] for one in found]) for at in range(3))
    z, step = np.repeat([one[3:] for one in found], [len(one[0]) for one in found], axis=0).T
    ends = END_COST * np.sqrt(np.minimum(areas / np.median(areas[areas > 0]), 1))
    costs = 1 - iou + SKIP_COST * (step - 1) - ends[below] - ends[above]
    useful = np.flatnonzero(costs < 0)
    rows, columns = np.append(below[useful], len(areas) + above[useful]), np.tile(np.arange(len(useful)), 2)
    once = sparse.csr_array((np.ones(len(rows)), (rows, columns)), (2 * len(areas), len(useful)))
    links = useful[choose(costs[useful], once[once.sum(axis=1) > 1], -np.inf, 1)]
    labels = components(len(areas), below[links], above[links])[planes]
    for at in np.unique(z[links][step[links] > 1]) + 1:
        missed = (labels[at] == 0) & (labels[at - 1] == labels[at + 1])
        labels[at][missed] = labels[at - 1][missed]
    return labels
