"""What people have said about links, as limits on the events that tracking may choose."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from embryodb.core.forest import child_counts
from embryodb.core.lineage import Ints
from embryodb.tracking.events import Events, keys
from embryodb.tracking.guess import Guess


@dataclass(frozen=True)
class Known:
    parent: Ints  # pinned, or -1
    forbidden: Ints  # rows of source and target
    dies: np.ndarray  # whether a nucleus is known to have no successor

    @classmethod
    def nothing(cls, nuclei: int) -> "Known":
        return cls(np.full(nuclei, -1), np.zeros((2, 0), np.int64), np.zeros(nuclei, bool))

    @cached_property
    def _crowded(self) -> np.ndarray:
        """Whether each nucleus has more pinned successors than an event can hold. Such links bypass the events."""
        return child_counts(self.parent) > 2

    @cached_property
    def pins(self) -> Guess:
        return Guess(
            np.where(self._crowded[self.parent], -1, self.parent), np.ones(len(self.parent), np.float32)
        )

    def allows(self, events: Events) -> np.ndarray:
        """Whether each event agrees with all that is known."""
        event, links = events.links
        (source, target), pins = links, self.pins
        pinned = pins.parent[target] == source
        closed = (self.parent[target] >= 0) | self.dies[source] | self._crowded[source]
        wrong = ~pinned & (closed | np.isin(keys(links), keys(self.forbidden)))
        covering, slot = events.cover
        owed = np.bincount(covering, np.append(pins.parent >= 0, pins.successors)[slot])
        made = np.bincount(event, pinned, len(events))  # each pin is owed twice, once at either end
        return (np.bincount(event, wrong, len(events)) == 0) & (2 * made == owed)

    def imposed(self, guess: Guess) -> Guess:
        pinned = self.parent >= 0
        return Guess(np.where(pinned, self.parent, guess.parent), np.where(pinned, 1, guess.confidence))
