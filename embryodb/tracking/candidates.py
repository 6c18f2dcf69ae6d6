"""Candidate links and events, and tracking as an exact cover.

Each nucleus has two slots, a way in and a way out, and a lineage is a choice of events that fills each slot once.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from embryodb.core.arrays import ranks
from embryodb.core.graphs import edge_keys, equal_pairs, unique_edges
from embryodb.core.lineage import Flags, Floats, Ints
from embryodb.core.neighbours import FrameTree
from embryodb.tracking import features
from embryodb.tracking import parameters as p
from embryodb.tracking.context import Context
from embryodb.tracking.graph import LinkEstimate, nearest
from embryodb.tracking.model import Networks, predict


@dataclass(frozen=True)
class Events:
    """Numbered in this order: moves, divisions, every nucleus's start, every one's end, and false detections."""

    nuclei: int
    moves: Ints  # rows of source and target
    divisions: Ints  # rows of the mother, the daughter with the lower index and the other
    false: Ints  # nuclei that may be false detections, and so have no link either way

    @cached_property
    def bounds(self) -> Ints:
        """Where each kind's numbers begin, and the last one's end."""
        linking = self.moves.shape[1], self.divisions.shape[1]
        return np.cumsum([0, *linking, self.nuclei, self.nuclei, len(self.false)])

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @cached_property
    def cover(self) -> tuple[Ints, Ints]:
        """Pairs of an event and a slot that it fills. Nucleus `i` has the way in `i` and the way out `nuclei + i`."""
        move, division, start, end, false = map(np.arange, self.bounds[:-1], self.bounds[1:])
        event, out = [move, move, division, division, division, start, end, false, false], self.nuclei
        slot = [self.moves[0] + out, self.moves[1], self.divisions[0] + out, *self.divisions[1:]]
        slot += [np.arange(2 * out), self.false, self.false + out]
        return np.concatenate(event), np.concatenate(slot)

    @cached_property
    def links(self) -> tuple[Ints, Ints]:
        """Each link that an event makes: the events, and rows of source and target."""
        move, division = map(np.arange, self.bounds[:2], self.bounds[1:3])
        links = np.hstack([self.moves, self.divisions[:2], self.divisions[::2]])
        return np.concatenate([move, division, division]), links

    def parents(self, chosen: Flags) -> Ints:
        event, (source, target) = self.links
        parent = np.full(self.nuclei, -1)
        parent[target[chosen[event]]] = source[chosen[event]]
        return parent

    def link_probability(self, probability: Floats, parent: Ints) -> Floats:
        """The probability of each nucleus's link from this parent, whichever event makes it."""
        event, (source, target) = self.links
        return np.bincount(target, probability[event] * (parent[target] == source), self.nuclei).clip(max=1)

    def estimate(self, probability: Floats) -> LinkEstimate:
        """Give each nucleus its likeliest parent, where that is about as likely as not."""
        event, links = self.links
        likely = probability[event] > p.NEGLIGIBLE
        key, link = np.unique(edge_keys(links[:, likely]), return_inverse=True)
        total = np.bincount(link, probability[event[likely]])
        order = np.flatnonzero(total > p.LINK_THRESHOLD)
        order = order[np.argsort(total[order])]
        source, target = np.divmod(key[order], 1 << 32)
        parent, marginal = np.full(self.nuclei, -1), np.zeros(self.nuclei, np.float32)
        parent[target], marginal[target] = source, total[order].clip(max=1)
        return LinkEstimate(parent, marginal)

    def indicator(self, links: LinkEstimate) -> Flags:
        """Which events make up these links."""
        starts, ends, parent = links.parent < 0, links.child_count == 0, links.parent
        (source, target), (mother, *daughters) = self.moves, self.divisions
        false = np.zeros(self.nuclei, bool)
        false[self.false] = (starts & ends)[self.false]
        moves = (parent[target] == source) & (links.child_count[source] == 1)
        divisions = (parent[daughters[0]] == mother) & (parent[daughters[1]] == mother)
        return np.concatenate([moves, divisions, starts & ~false, ends & ~false, false[self.false]])

    def including(self, links: LinkEstimate) -> "Events":
        """With the moves and divisions of these links too."""
        if not len(links.linked):
            return self
        moved, born = (
            np.flatnonzero(links.previous >= 0),
            np.flatnonzero(links.sister > np.arange(self.nuclei)),
        )
        divisions = np.hstack([self.divisions, [links.parent[born], born, links.sister[born]]])
        moves = unique_edges(np.hstack([self.moves, [links.parent[moved], moved]]))
        return Events(self.nuclei, moves, np.unique(divisions, axis=1), self.false)


def candidate_links(context: Context, gap: int) -> Ints:
    """Sorted rows of source and target: the nearest few to where the flow leads, and more where unsettled.

    Args:
        gap: The most frames in a row that a nucleus may be missing from.
    """
    nuclei, links, frame = context.nuclei, context.links, context.nuclei.frame
    found = [np.stack([links.parent[links.linked], links.linked])]
    for span in range(1, min(gap + 2, nuclei.frames)):
        expected = nuclei.position + context.motion.advected(span)
        arrivals = FrameTree(expected.T, frame + span)
        adjacent = (False, p.UNSETTLED_NEIGHBOURS), (True, p.SETTLED_NEIGHBOURS)
        for settled, count in adjacent if span == 1 else ((False, max(6 - span, 2)),):
            source = np.flatnonzero((frame < nuclei.frames - span) & (context.settled_out == settled))
            target = np.flatnonzero((frame >= span) & (context.settled_in == settled))
            later = nearest(nuclei.tree, expected[:, source], frame[source] + span, count)[1]
            earlier = nearest(arrivals, nuclei.position[:, target], frame[target], count)[1]
            for ends in ((source, later), (earlier, target)):
                found.append(np.stack(np.broadcast_arrays(*ends)).reshape(2, -1))
    return unique_edges(np.hstack(found))


def candidate_events(context: Context, links: Ints, networks: Networks, kept: Flags | None = None) -> Events:
    """Prune the links by their log odds as a move and as one to a daughter. Those to be `kept` survive that."""
    columns = [*links, *features.competition(context, links)]
    odds, frame = (
        predict(networks["links"], partial(features.of_links, context), columns),
        context.nuclei.frame,
    )
    if kept is not None:
        odds[kept] = odds[kept].clip(p.RELATIVE_ODDS)
    daughters = np.flatnonzero(odds[:, 1] > p.LEAST_LINK_ODDS)
    daughters = daughters[ranks(links[0, daughters], odds[daughters, 1]) < p.MOST_DAUGHTERS]
    pairs = daughters[equal_pairs(links[0, daughters])]
    one, other = pairs[:, np.minimum(odds[pairs, 1], 0).sum(axis=0) > p.LEAST_DIVISION_ODDS]
    return Events(
        len(frame),
        moves=links[:, odds[:, 0] > p.LEAST_LINK_ODDS],
        divisions=np.vstack([links[:, one], links[1, other]]),
        false=np.flatnonzero((frame > 0) & (frame < frame[-1]) & ~(context.settled_in & context.settled_out)),
    )
