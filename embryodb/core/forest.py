"""Array algorithms on forests given as a parent index for each node, with -1 at roots."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from embryodb.core.arrays import Flags, Ints


@dataclass(frozen=True)
class Forest:
    """What every tree of cells or of nuclei has."""

    parent: Ints  # -1 at a root

    def __len__(self) -> int:
        return len(self.parent)

    @cached_property
    def child_count(self) -> Ints:
        return child_counts(self.parent)

    @cached_property
    def daughters(self) -> Ints:
        """(nodes, 2): the first and last child, or -1."""
        return end_children(self.parent)


def climb(parent: Ints) -> tuple[Ints, Ints]:
    """Each node's root and its distance from it, by pointer doubling. The forest must have no cycle."""
    top = np.where(parent < 0, np.arange(len(parent)), parent)
    depth = (parent >= 0).astype(np.int32)
    while (step := depth.take(top)).any():
        depth += step
        top = top.take(top)
    return top, depth


def child_counts(parent: Ints, counted: Flags | None = None) -> Ints:
    """How many children each node has, of all or of the `counted` ones."""
    return np.bincount((parent if counted is None else parent[counted]) + 1, minlength=len(parent) + 1)[1:]


def end_children(parent: Ints) -> Ints:
    """(nodes, 2): each node's first and last child, or -1."""
    found, nodes = np.full((len(parent) + 1, 2), -1), np.arange(len(parent))
    found[parent[::-1], 0], found[parent, 1] = nodes[::-1], nodes
    return found[:-1]


def levels_of(parent: Ints) -> list[Ints]:
    """The nodes at each depth, from the roots down; ascending within a level."""
    return _by_depth(np.arange(len(parent)), climb(parent)[1])


def _by_depth(nodes: Ints, depth: Ints) -> list[Ints]:
    return np.split(nodes[np.argsort(depth[nodes], kind="stable")], np.bincount(depth).cumsum()[:-1])


def preorder(parent: Ints, depth: Ints) -> tuple[Ints, Ints]:
    """Each node's pre-order number and the size of its subtree. Siblings keep their order."""
    levels = _by_depth(np.argsort(parent, kind="stable"), depth)
    by_level = np.concatenate(levels)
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
