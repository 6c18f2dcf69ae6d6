"""Candidate links and events, and tracking as an exact cover.

Each nucleus has two slots, a way in and a way out, and a lineage is a choice of events that fills each slot once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from embryodb.core.arrays import Flags, Floats, Ints, ranks
from embryodb.core.graphs import edge_keys, equal_pairs, keyed_edges, unique_edges
from embryodb.tracking import features
from embryodb.tracking import parameters as p
from embryodb.tracking.features import Context
from embryodb.tracking.graph import LinkEstimate, cached_property, nearest
from embryodb.tracking.model import Networks, predict


@dataclass(frozen=True)
class Events:
    """Numbered in this order: moves, divisions, starts of tracks, ends of tracks, and false detections."""

    nuclei: int
    moves: Ints  # rows of source and target
    divisions: Ints  # rows of the mother, the daughter with the lower index and the other
    starts: Ints
    ends: Ints
    false: Ints  # nuclei that may be false detections, and so have no link either way

    @classmethod
    def linking(cls, nuclei: int, moves: Ints, divisions: Ints) -> "Events":
        """With the start and the end of every nucleus."""
        return cls(nuclei, moves, divisions, np.arange(nuclei), np.arange(nuclei), np.arange(0))

    @classmethod
    def joined(cls, nuclei: int, parts: Sequence["Events"], offsets: Sequence[int]) -> "Events":
        """Those of windows that begin with these nuclei: each kind from every window in turn."""
        kinds = zip(*(part.kinds for part in parts), strict=True)
        return cls(nuclei, *(np.hstack(list(map(np.add, kind, offsets))) for kind in kinds))

    @property
    def kinds(self) -> list[Ints]:
        return [self.moves, self.divisions, self.starts, self.ends, self.false]

    @cached_property
    def bounds(self) -> Ints:
        """Where each kind's numbers begin, and the last one's end."""
        return np.cumsum([0, *(kind.shape[-1] for kind in self.kinds)])

    def by_kind(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, self.bounds[1:-1])

    def __getitem__(self, kept: Flags) -> "Events":
        pairs = zip(self.by_kind(kept), self.kinds, strict=True)
        return Events(self.nuclei, *(kind.compress(some, axis=-1) for some, kind in pairs))

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @cached_property
    def cover(self) -> tuple[Ints, Ints]:
        """Pairs of an event and a slot that it fills. Nucleus `i` has the way in `i` and the way out `nuclei + i`."""
        move, division, start, end, false = map(np.arange, self.bounds[:-1], self.bounds[1:])
        event, out = [move, move, division, division, division, start, end, false, false], self.nuclei
        slot = [self.moves[0] + out, self.moves[1], self.divisions[0] + out, *self.divisions[1:]]
        slot += [self.starts, self.ends + out, self.false, self.false + out]
        return np.concatenate(event), np.concatenate(slot)

    @cached_property
    def links(self) -> tuple[Ints, Ints]:
        """Each link that an event makes: the events, and rows of source and target."""
        move, division = map(np.arange, self.bounds[:2], self.bounds[1:3])
        links = np.hstack([self.moves, self.divisions[:2], self.divisions[::2]])
        return np.concatenate([move, division, division]), links

    def parents(self, chosen: Flags, others: Ints | None = None) -> Ints:
        """By the chosen events, and else as in `others`."""
        event, (source, target) = self.links
        parent = np.full(self.nuclei, -1) if others is None else others.copy()
        parent[target[chosen[event]]] = source[chosen[event]]
        return parent

    def link_probability(self, probability: Floats, parent: Ints) -> Floats:
        """The probability of each nucleus's link from this parent, whichever event makes it."""
        event, (source, target) = self.links
        return np.bincount(target, probability[event] * (parent[target] == source), self.nuclei).clip(max=1)

    def estimate(self, probability: Floats, before: LinkEstimate) -> LinkEstimate:
        """Give each open way in its likeliest parent, where that is about as likely as not.

        A link that has changed is not sure, as the next round has yet to judge it and those beside it together.
        """
        event, links = self.links
        likely = probability[event] > p.NEGLIGIBLE
        key, link = np.unique(edge_keys(links.compress(likely, axis=1)), return_inverse=True)
        total = np.bincount(link, probability[event[likely]])
        order = np.flatnonzero(total > p.LINK_THRESHOLD)
        order = order[np.argsort(total[order])]
        source, target = keyed_edges(key[order])
        parent, marginal = before.parent.copy(), before.probability.copy()
        parent[self.starts], marginal[self.starts] = -1, 0
        ceiling = np.where(source == before.parent[target], 1, p.SURE)
        parent[target], marginal[target] = source, np.minimum(total[order], ceiling)
        return LinkEstimate(parent, marginal)

    def indicator(self, links: LinkEstimate) -> Flags:
        """Which events make up these links."""
        starts, ends, parent = links.parent < 0, links.child_count == 0, links.parent
        (source, target), (mother, *daughters) = self.moves, self.divisions
        false = np.zeros(self.nuclei, bool)
        false[self.false] = (starts & ends)[self.false]
        moves = (parent[target] == source) & (links.child_count[source] == 1)
        divisions = (parent[daughters[0]] == mother) & (parent[daughters[1]] == mother)
        unlinked = (starts & ~false)[self.starts], (ends & ~false)[self.ends], false[self.false]
        return np.concatenate([moves, divisions, *unlinked])

    def including(self, links: LinkEstimate) -> "Events":
        """With the moves and divisions of these links too."""
        if not len(links.linked):
            return self
        moved = np.flatnonzero(links.previous >= 0)
        born = np.flatnonzero(links.sister > np.arange(self.nuclei))
        divisions = np.hstack([self.divisions, [links.parent[born], born, links.sister[born]]])
        moves = unique_edges(np.hstack([self.moves, [links.parent[moved], moved]]))
        return replace(self, moves=moves, divisions=np.unique(divisions, axis=1)).within_slots()

    def within_slots(self) -> "Events":
        """Without the links from a nucleus whose way out is not among the slots."""
        out = np.bincount(self.ends, minlength=self.nuclei) > 0
        moves, divisions = (one.compress(out[one[0]], axis=1) for one in self.kinds[:2])
        return replace(self, moves=moves, divisions=divisions)


def doubtful_slots(context: Context, sure: float) -> Flags:
    """Rows for the ways in and out: whether a link is possible, and there is no move that is more than `sure`."""
    links, frame = context.links, context.nuclei.frame
    entered = context.moved_in & (links.probability > np.float32(sure))
    left = entered[links.next] & (links.next >= 0)
    return np.stack([~entered & (frame > 0), ~left & (frame < frame[-1])])


def _with_links(slots: Flags | bool, links: LinkEstimate, more: Ints) -> Flags:
    """These slots, those of some more links, and those that the estimate links to any of them."""
    into, out = np.full((2, len(links.parent)), slots)
    out[more[0]] = into[more[1]] = True
    out[links.parent[into & (links.parent >= 0)]] = True
    return np.stack([into | (out[links.parent] & (links.parent >= 0)), out])


def candidate_links(
    context: Context, gap: int, doubtful: Flags, opened: Flags | bool = True, *more: Ints
) -> Ints:
    """Sorted rows of source and target: for each doubtful slot, the nearest few to where the flow leads.

    The estimate's links are among them where they compete with those, or have a nucleus that is `opened`.

    Args:
        gap: The most frames in a row that a nucleus may be missing from.
        more: Links that are candidates however far they lead.
    """
    nuclei, links, motion, frame = context.nuclei, context.links, context.motion, context.nuclei.frame
    settled, found = np.stack([context.settled_in, context.settled_out]), []
    loose = doubtful & ~settled
    searches = [(1, doubtful & settled, p.SETTLED_NEIGHBOURS), (1, loose, p.UNSETTLED_NEIGHBOURS)]
    searches += [(span, loose, max(6 - span, 2)) for span in range(2, gap + 2)]
    for span, (into, out), count in searches:
        source = np.flatnonzero(out & (frame <= frame[-1] - span))
        target = np.flatnonzero(into & (frame >= span))
        expected = nuclei.position.take(source, 1) + motion.displacement(source, np.full(len(source), span))
        later = nearest(nuclei.tree, expected, frame[source] + span, count)[1]
        earlier = nearest(nuclei.tree, motion.origin(target, span), frame[target] - span, count)[1]
        found += [[np.tile(source, count), later.ravel()], [earlier.ravel(), np.tile(target, count)]]
    near = np.hstack([*found, *more])
    near = near.compress((near >= 0).all(axis=0), axis=1)
    target = np.flatnonzero(_with_links(opened, links, near)[0])
    return unique_edges(np.hstack([near, [links.parent[target], target]]))


def candidate_events(
    context: Context, links: Ints, networks: Networks, opened: Flags | bool = True, kept: Flags | None = None
) -> Events:
    """Prune the links by their log odds as a move and as one to a daughter. Those to be `kept` survive that.

    The events fill the slots of the nuclei that are `opened`, and those that a new link contests.
    """
    columns, frame = [*links, *features.competition(context, links)], context.nuclei.frame
    odds = predict(networks["links"], partial(features.of_links, context), columns)
    if kept is not None:
        odds[kept] = odds[kept].clip(p.RELATIVE_ODDS)
    daughters = np.flatnonzero(odds[:, 1] > p.LEAST_LINK_ODDS)
    daughters = daughters[ranks(links[0, daughters], odds[daughters, 1]) < p.MOST_DAUGHTERS]
    pairs = daughters[equal_pairs(links[0, daughters])]
    one, other = pairs[:, np.minimum(odds[pairs, 1], 0).sum(axis=0) > p.LEAST_DIVISION_ODDS]
    moves = links.compress(odds[:, 0] > p.LEAST_LINK_ODDS, axis=1)
    divisions = np.vstack([links[:, one], links[1, other]])
    made = np.hstack([moves, divisions[:2], divisions[::2]])
    into, out = _with_links(opened, context.links, made.compress(context.links.parent[made[1]] != made[0], 1))
    false = into & out & (frame > 0) & (frame < frame[-1]) & ~(context.settled_in & context.settled_out)
    return Events(len(frame), moves, divisions, *map(np.flatnonzero, (into, out, false))).within_slots()
