"""Array algorithms on forests given as a parent index for each node, with -1 at roots."""

import numpy as np

from embryodb.lineage.model import Ints


def climb(parent: Ints) -> tuple[Ints, Ints]:
    """Each node's root and its distance from it, by pointer doubling. The forest must have no cycle."""
    top = np.where(parent < 0, np.arange(len(parent)), parent)
    depth = (parent >= 0).astype(np.int32)
    while (step := depth.take(top)).any():
        depth += step
        top = top.take(top)
    return top, depth


def preorder(parent: Ints, depth: Ints) -> tuple[Ints, Ints]:
    """Each node's pre-order number and the size of its subtree. Siblings keep their order."""
    by_level = np.lexsort((parent, depth))
    levels = np.split(by_level, np.flatnonzero(np.diff(depth[by_level])) + 1)
    size = np.ones(len(parent), np.int64)
    for level in reversed(levels[1:]):
        np.add.at(size, parent[level], size[level])
    before = np.cumsum(size[by_level]) - size[by_level]
    eldest = np.diff(parent[by_level], prepend=-2) != 0
    number = np.empty_like(size)
    number[by_level] = before - np.maximum.accumulate(np.where(eldest, before, 0))
    for level in levels[1:]:
        number[level] += number[parent[level]] + 1
    return number, size
