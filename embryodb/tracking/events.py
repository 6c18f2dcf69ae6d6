"""Tracking as an exact cover.

Each nucleus has two slots, a way in and a way out, and a lineage is a choice of events that fills each slot once.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from embryodb.core.lineage import Floats, Ints
from embryodb.tracking.guess import Guess


@dataclass(frozen=True)
class Events:
    """Events are numbered in this order: moves, divisions, every nucleus's start, every one's end, the lone."""

    nuclei: int
    moves: Ints  # rows of source and target
    divisions: Ints  # rows of the mother, the daughter with the lower index and the other
    lone: Ints  # nuclei that may be false, and so have no link either way

    @cached_property
    def bounds(self) -> Ints:
        """Where each kind's numbers begin, and the last one's end."""
        return np.cumsum(
            [0, self.moves.shape[1], self.divisions.shape[1], self.nuclei, self.nuclei, len(self.lone)]
        )

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @cached_property
    def cover(self) -> tuple[Ints, Ints]:
        """Pairs of an event and a slot that it fills. Nucleus `i` has the way in `i` and the way out `nuclei + i`."""
        move, division, start, end, lone = map(np.arange, self.bounds[:-1], self.bounds[1:])
        count = self.nuclei
        event = [move, move, division, division, division, start, end, lone, lone]
        slot = [self.moves[0] + count, self.moves[1], self.divisions[0] + count, *self.divisions[1:]]
        return np.concatenate(event), np.concatenate(
            [*slot, np.arange(2 * count), self.lone, self.lone + count]
        )

    @cached_property
    def links(self) -> tuple[Ints, Ints]:
        """Each link that an event makes: the events, and rows of source and target."""
        move, division = map(np.arange, self.bounds[:2], self.bounds[1:3])
        links = np.hstack([self.moves, self.divisions[:2], self.divisions[::2]])
        return np.concatenate([move, division, division]), links

    def parents(self, chosen: np.ndarray) -> Ints:
        event, (source, target) = self.links
        parent = np.full(self.nuclei, -1)
        parent[target[chosen[event]]] = source[chosen[event]]
        return parent

    def support(self, probability: Floats, parent: Ints) -> Floats:
        """The probability of each nucleus's link from this parent, whichever event makes it."""
        event, (source, target) = self.links
        return np.bincount(target, probability[event] * (parent[target] == source), self.nuclei).clip(max=1)

    def guess(self, probability: Floats) -> Guess:
        """Give each nucleus its likeliest parent, where that is about as likely as not."""
        event, links = self.links
        likely = probability[event] > 0.02
        key, link = np.unique(keys(links[:, likely]), return_inverse=True)
        total = np.bincount(link, probability[event[likely]])
        order = np.flatnonzero(total > 0.4)
        order = order[np.argsort(total[order])]
        source, target = np.divmod(key[order], 1 << 32)
        parent, confidence = np.full(self.nuclei, -1), np.zeros(self.nuclei, np.float32)
        parent[target], confidence[target] = source, total[order].clip(max=1)
        return Guess(parent, confidence)

    def happen(self, truth: Guess) -> np.ndarray:
        """Which events make up this lineage."""
        parent, successors = truth.parent, truth.successors
        (source, target), (mother, *daughters) = self.moves, self.divisions
        alone = np.zeros(self.nuclei, bool)
        alone[self.lone] = ((parent < 0) & (successors == 0))[self.lone]
        moves = (parent[target] == source) & (successors[source] == 1)
        divisions = (parent[daughters[0]] == mother) & (parent[daughters[1]] == mother)
        return np.concatenate(
            [moves, divisions, (parent < 0) & ~alone, (successors == 0) & ~alone, alone[self.lone]]
        )

    def including(self, known: Guess) -> "Events":
        """With the moves and divisions of these links too."""
        if not len(known.linked):
            return self
        moved, born = np.flatnonzero(known.before >= 0), np.flatnonzero(known.sister > np.arange(self.nuclei))
        divisions = np.hstack([self.divisions, [known.parent[born], born, known.sister[born]]])
        moves = distinct(np.hstack([self.moves, [known.parent[moved], moved]]))
        return Events(self.nuclei, moves, np.unique(divisions, axis=1), self.lone)


def keys(links: Ints) -> Ints:
    """One number for each link, in the order of source and then target."""
    return (links[0].astype(np.int64) << 32) + links[1]


def distinct(links: Ints) -> Ints:
    ordered = np.sort(keys(links))
    return np.stack(np.divmod(ordered[np.diff(ordered, prepend=-1) > 0], 1 << 32))


def pairs_of(values: Ints) -> Ints:
    """Every two places of a sorted array that hold the same value, as two rows."""
    found = [np.zeros((2, 0), np.int64)]
    first = np.arange(len(values))
    while len(first := first[first + len(found) < len(values)]):
        first = first[values[first] == values[first + len(found)]]
        found.append(np.stack([first, first + len(found)]))
    return np.hstack(found)
