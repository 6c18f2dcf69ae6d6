"""Choose one consistent lineage: the one that is expected to have the most slots right."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from embryodb.core.lineage import Floats, Ints
from embryodb.tracking.events import Events
from embryodb.tracking.guess import Guess
from embryodb.tracking.known import Known
from embryodb.tracking.movie import Movie
from embryodb.tracking.packing import pack

SETTLED = 0.9  # events this likely form the track segments, and are no variables
UNLIKELY = 1e-3


@dataclass(frozen=True)
class Solution:
    chosen: np.ndarray  # by event
    gap: float  # the share of the objective that the time limit may have cost


def solve(
    movie: Movie, events: Events, probability: Floats, known: Known, shortest: float | None, seconds: float
) -> Solution:
    """Solve, forbid the cell cycles that came out too short, and solve again until there are none.

    Args:
        shortest: The shortest cell cycle, in usual intervals. By default half the movie's own first decile.
        seconds: For each integer program.
    """
    event, slot = events.cover
    cover = sparse.csc_array((np.ones(len(event)), (slot, event)))
    linking = np.arange(len(events)) < events.bounds[2]
    unlinked = cover @ (probability * ~linking)
    gain = cover.sum(axis=0) * probability - unlinked @ cover
    pinned = (np.append(known.pins.parent >= 0, known.pins.successors > 0) @ cover) > 0
    gain = np.where(pinned, gain.clip(UNLIKELY), gain)
    possible = known.allows(events) & linking & (pinned | ((gain > 0) & (probability > UNLIKELY)))
    settled = possible & (probability > SETTLED)
    settled &= (cover @ settled.astype(float) > 1) @ cover == 0
    when = np.zeros(len(events), np.int32)
    when[event] = movie.step[slot % events.nuclei]

    cuts = sparse.csc_array((0, len(events)))
    while True:
        free = np.flatnonzero(possible & ((cover @ settled.astype(float)) @ cover == 0))
        limits = np.append(np.ones(cover.shape[0]), cuts.sum(axis=1) - 1)
        picked, shortfall = pack(
            gain[free], sparse.vstack([cover[:, free], cuts[:, free]]), limits, when[free], seconds
        )
        chosen = settled.copy()
        chosen[free[picked]] = True
        lineage = Guess(events.parents(chosen), np.ones(events.nuclei))
        born, life = _cycles(movie, lineage)
        if shortest is None:
            shortest = float(np.quantile(life, 0.1)) / 2 if len(life) >= 10 else 0
        more = _cuts(events, chosen, lineage, born[life < shortest - 1e-3], known)
        if not more.shape[0]:
            return Solution(chosen, shortfall / max(gain[chosen].sum(), 1))
        cuts = sparse.vstack([cuts, more], format="csc")
        settled &= cuts.sum(axis=0) == 0


def _cycles(movie: Movie, lineage: Guess) -> tuple[Ints, Floats]:
    """The first nucleus of each cell that is seen from birth to division, and its life."""
    born = np.flatnonzero(lineage.born & (lineage.successors[lineage.last] > 1))
    return born, movie.time[movie.step[lineage.last[born]] + 1] - movie.time[movie.step[born]]


def _cuts(events: Events, chosen: np.ndarray, lineage: Guess, born: Ints, known: Known) -> sparse.csr_array:
    """For each of these cells, a row of the events from its birth to its division, less those that are pinned."""
    number = np.full(events.nuclei, -1)
    number[born] = np.arange(len(born))
    event, (source, target) = events.links
    loose = chosen[event] & (known.parent[target] != source)
    cell = number[lineage.first[np.append(source[loose], target[loose])]]
    rows = sparse.csr_array(
        (np.ones((cell >= 0).sum(), bool), (cell[cell >= 0], np.tile(event[loose], 2)[cell >= 0])),
        (len(born), len(events)),
    )
    return rows[rows.sum(axis=1) > 0].astype(float)
