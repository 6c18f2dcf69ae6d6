"""A tentative lineage, and what it says of each nucleus's past and future."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from embryodb.core.forest import child_counts, climb
from embryodb.core.lineage import Floats, Ints
from embryodb.tracking.movie import sums


@dataclass(frozen=True)
class Guess:
    parent: Ints  # or -1
    confidence: Floats  # of the link from the parent, or 0

    @cached_property
    def linked(self) -> Ints:
        return np.flatnonzero(self.parent >= 0)

    @cached_property
    def successors(self) -> Ints:
        """How many each nucleus has."""
        return child_counts(self.parent)

    @cached_property
    def born(self) -> np.ndarray:
        """Whether a nucleus is the first of a daughter."""
        return (self.parent >= 0) & (self.successors[self.parent] > 1)

    @cached_property
    def before(self) -> Ints:
        """The previous nucleus of the same cell, or -1."""
        return np.where(self.born, -1, self.parent)

    @cached_property
    def after(self) -> Ints:
        """The next nucleus of the same cell, or -1."""
        found = np.full(len(self.parent), -1)
        found[self.before[self.before >= 0]] = np.flatnonzero(self.before >= 0)
        return found

    @cached_property
    def first(self) -> Ints:
        """The first nucleus of each nucleus's cell."""
        return climb(self.before)[0]

    @cached_property
    def last(self) -> Ints:
        found = np.empty(len(self.parent), np.int64)
        ends = np.flatnonzero(self.after < 0)
        found[self.first[ends]] = ends
        return found[self.first]

    @cached_property
    def sister(self) -> Ints:
        """For the first nucleus of one of two daughters, that of the other; else -1."""
        twins = np.flatnonzero(self.born & (self.successors[self.parent] == 2))
        pairs = twins[np.argsort(self.parent[twins], kind="stable")].reshape(-1, 2)
        found = np.full(len(self.parent), -1)
        found[pairs] = pairs[:, ::-1]
        return found

    @cached_property
    def onward_confidence(self) -> Floats:
        return self.onward(self.confidence)

    def onward(self, values: Floats) -> Floats:
        """The mean of the values of each nucleus's successors, or 0."""
        total = sums(self.parent[self.linked], values[..., self.linked], len(self.parent))
        return (total / np.maximum(self.successors, 1)).astype(np.float32)


def at(values: Floats, index: Ints) -> Floats:
    """The values at these indices of the last axis, and 0 at -1."""
    return values.take(index, axis=-1) * (index >= 0)
