"""Constraints on the events that tracking may choose: pinned and forbidden links, deaths and families."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from embryodb.core.arrays import Flags, Floats, Ints
from embryodb.core.forest import child_counts
from embryodb.core.graphs import edge_keys, unique_edges
from embryodb.core.neighbours import FrameTree
from embryodb.tracking import parameters as p
from embryodb.tracking.candidates import Events
from embryodb.tracking.graph import Detections, LinkEstimate, cached_property, nearest


@dataclass(frozen=True)
class Constraints:
    parent: Ints  # pinned, or -1
    forbidden: Ints  # rows of source and target
    dies: Flags  # whether a nucleus has no child
    # The tree that the source puts each nucleus in, or -1. Only a pin links two nuclei that differ in it.
    family: Ints | None = None

    @classmethod
    def none(cls, nuclei: int) -> Self:
        return cls(np.full(nuclei, -1, np.int32), np.zeros((2, 0), np.int64), np.zeros(nuclei, bool))

    def within(self, rows: slice) -> "Constraints":
        """Those among some consecutive nuclei."""
        inside = ((self.forbidden >= rows.start) & (self.forbidden < rows.stop)).all(axis=0)
        return Constraints(
            np.maximum(self.parent[rows] - rows.start, -1),
            self.forbidden[:, inside] - rows.start,
            self.dies[rows],
            None if self.family is None else self.family[rows],
        )

    @cached_property
    def _multipolar(self) -> Flags:
        """Whether each nucleus has more pinned children than an event can hold. Such links bypass the events."""
        return child_counts(self.parent) > 2

    @cached_property
    def pins(self) -> LinkEstimate:
        return LinkEstimate.certain(np.where(self._multipolar[self.parent], -1, self.parent))

    def allows(self, events: Events) -> Flags:
        """Whether each event meets every constraint."""
        event, links = events.links
        (source, target), pins = links, self.pins
        pinned = pins.parent[target] == source
        barred = (self.parent[target] >= 0) | self.dies[source] | self._multipolar[source]
        barred |= np.isin(edge_keys(links), edge_keys(self.forbidden))
        if self.family is not None:
            barred |= self.family[source] != self.family[target]
        covering, slot = events.cover
        required = np.bincount(covering, np.append(pins.parent >= 0, pins.child_count.astype("i1"))[slot])
        made = np.bincount(event, pinned, len(events))  # each pin is required twice, once at either end
        return (np.bincount(event, barred & ~pinned, len(events)) == 0) & (2 * made == required)

    def imposed(self, links: LinkEstimate) -> LinkEstimate:
        pinned = self.parent >= 0
        parent = np.where(pinned, self.parent, links.parent)
        return LinkEstimate(parent, np.where(pinned, 1, links.probability))

    def relatives(self, nuclei: Detections) -> Ints:
        """Links to each unpinned nucleus from the nearest few of its family, in the family's previous frame."""
        if self.family is None:
            return np.zeros((2, 0), np.int64)
        group = np.unique(edge_keys(np.stack([self.family, nuclei.frame])), return_inverse=True)[1]
        target = np.flatnonzero((self.family >= 0) & (self.parent < 0))
        tree = FrameTree(nuclei.cloud.position, group)
        source = nearest(tree, nuclei.position[:, target], group[target] - 1, p.RELATIVES)[1]
        source[self.family[source] != self.family[target]] = -1
        return unique_edges(np.stack(np.broadcast_arrays(source, target)).reshape(2, -1))

    def log_prior(self, events: Events, relatives: Ints) -> Floats:
        """Minus infinity for an event that is not allowed, and a penalty for leaving a nucleus out of its family."""
        event, slot = events.cover
        orphans = np.bincount(event, np.isin(slot, relatives[1]) & (event >= events.bounds[2]))
        return np.where(self.allows(events), -p.ORPHAN_PENALTY * orphans, -np.inf)
