"""The links that are worth a look, and then the events that are worth a score."""

import numpy as np

from embryodb.core.arrays import ranks
from embryodb.core.lineage import Floats, Ints
from embryodb.tracking.context import Context
from embryodb.tracking.events import Events, distinct, pairs_of
from embryodb.tracking.movie import Finder

FAINTEST = -9.0  # the log odds below which a link is dropped
FAINTEST_PAIR = -14.0
MOST_DAUGHTERS = 5  # that are tried for one mother


def propose_links(context: Context, gap: int) -> Ints:
    """Pairs of source and target as (2, n), sorted: the nearest few to where the flow leads, more where in doubt.

    Args:
        gap: The most steps in a row that a nucleus may be missing from.
    """
    movie, guess, motion = context.movie, context.guess, context.motion
    steady, leads = context.steady, context.leads
    found = [np.stack([guess.parent[guess.linked], guess.linked])]
    for span in range(1, min(gap + 2, movie.steps)):
        expected = movie.position + motion.ahead(span)
        sources, targets = movie.step < movie.steps - span, movie.step >= span
        behind = Finder(expected, movie.step + span)
        for settled, count in ((False, 7), (True, 3)) if span == 1 else ((False, max(6 - span, 2)),):
            source, target = (
                np.flatnonzero(sources & (leads == settled)),
                np.flatnonzero(targets & (steady == settled)),
            )
            later = movie.finder.nearest(expected[:, source], movie.step[source] + span, count)[1]
            earlier = behind.nearest(movie.position[:, target], movie.step[target], count)[1]
            found.append(np.stack(np.broadcast_arrays(source, later)).reshape(2, -1))
            found.append(np.stack(np.broadcast_arrays(earlier, target)).reshape(2, -1))
    links = np.hstack(found)
    return distinct(links[:, links.min(axis=0) >= 0])


def propose_events(context: Context, links: Ints, odds: Floats) -> Events:
    """Keep what a quick look leaves possible, given each link's log odds as a move and as one to a daughter."""
    movie = context.movie
    hopeful = np.flatnonzero(odds[:, 1] > FAINTEST)
    hopeful = hopeful[ranks(links[0, hopeful], odds[hopeful, 1]) < MOST_DAUGHTERS]
    pairs = hopeful[pairs_of(links[0, hopeful])]
    one, other = pairs[:, np.minimum(odds[pairs, 1], 0).sum(axis=0) > FAINTEST_PAIR]
    inner = (movie.step > 0) & (movie.step < movie.steps - 1)
    return Events(
        len(movie),
        moves=links[:, odds[:, 0] > FAINTEST],
        divisions=np.vstack([links[:, one], links[1, other]]),
        lone=np.flatnonzero(inner & ~(context.steady & context.leads)),
    )
