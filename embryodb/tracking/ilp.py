"""The integer linear program that chooses one consistent lineage, solved by component and window of time."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from embryodb.core.arrays import Flags, Floats, Ints
from embryodb.core.forest import child_counts
from embryodb.core.ilp import choose_with_gap
from embryodb.tracking import parameters as p
from embryodb.tracking.candidates import Events
from embryodb.tracking.constraints import Constraints
from embryodb.tracking.graph import Detections, LinkEstimate


def choose_events(
    nuclei: Detections,
    events: Events,
    probability: Floats,
    decided: Ints,
    constraints: Constraints,
    shortest_cycle: float,
    seconds: float,
) -> tuple[Flags, float]:
    """The moves and divisions that leave the most slots right in expectation, and the relative optimality gap.

    gain(event) = sum over its slots of (P(event) - P(the slot has no link))

    Cell cycles that come out too short are forbidden by lazy constraints, and the program is solved again.

    Args:
        decided: The parents of the nuclei whose links no event contests; else -1.
        shortest_cycle: In usual intervals.
        seconds: For each integer program.
    """
    (event, slot), pins = events.cover, constraints.pins
    slots, row = np.unique(slot, return_inverse=True)
    cover = sparse.csc_array((np.ones(len(event)), (row, event)), (len(slots), len(events)))
    linking = np.arange(len(events)) < events.bounds[2]
    right_if_chosen = cover.sum(axis=0) * probability
    right_if_unlinked = cover @ (probability * ~linking) @ cover
    gain = right_if_chosen - right_if_unlinked
    pinned = (np.append(pins.parent >= 0, pins.child_count > 0)[slots] @ cover) > 0
    gain = np.where(pinned, gain.clip(p.EXCLUDED), gain)
    possible = constraints.allows(events) & linking & (pinned | ((gain > 0) & (probability > p.EXCLUDED)))
    possible &= np.append(decided >= 0, child_counts(decided) > 0)[slots] @ cover == 0  # if windows disagree
    fixed = possible & (probability > p.FIXED)
    fixed &= (cover @ fixed.astype(float) > 1) @ cover == 0
    frame = np.zeros(len(events), np.int32)
    frame[event] = nuclei.frame[slot % events.nuclei]

    cuts = sparse.csc_array((0, len(events)))
    while True:
        free = np.flatnonzero(possible & ((cover @ fixed.astype(float)) @ cover == 0))
        limits = np.append(np.ones(cover.shape[0]), cuts.sum(axis=1) - 1)
        matrix = sparse.vstack([cover[:, free], cuts[:, free]])
        picked, gap = solve_packing(gain[free], matrix, limits, frame[free], seconds)
        chosen = fixed.copy()
        chosen[free[picked]] = True
        gap /= max(gain[chosen].sum(), 1)
        if not shortest_cycle:
            return chosen, gap
        links = LinkEstimate.certain(events.parents(chosen, decided))
        born = np.flatnonzero(links.newborn & (links.child_count[links.last] > 1))
        cycle = nuclei.times[nuclei.frame[links.last[born]] + 1] - nuclei.times[nuclei.frame[born]]
        more = _cuts(events, chosen, links, born[cycle < shortest_cycle - p.CYCLE_TOLERANCE], constraints)
        if not more.shape[0]:
            return chosen, gap
        cuts = sparse.vstack([cuts, more], format="csc")
        fixed &= cuts.sum(axis=0) == 0


def _cuts(
    events: Events, chosen: Flags, links: LinkEstimate, born: Ints, constraints: Constraints
) -> sparse.csr_array:
    """For each of these cells, a row of the events from its birth to its division, less those that are pinned."""
    number = np.full(events.nuclei, -1, np.int32)
    number[born] = np.arange(len(born))
    event, (source, target) = events.links
    loose = chosen[event] & (constraints.parent[target] != source)
    cell = number[links.first[np.append(source[loose], target[loose])]]
    entries = cell[cell >= 0], np.tile(event[loose], 2)[cell >= 0]
    rows = sparse.csr_array((np.ones(len(entries[0]), bool), entries), (len(born), len(events)))
    return rows[rows.sum(axis=1) > 0].astype(float)


def solve_packing(
    gain: Floats, matrix: sparse.sparray, limits: Floats, time: Ints, seconds: float
) -> tuple[Flags, float]:
    """The choice of most gain with `matrix @ choice <= limits`, and how much gain the time limit may have cost.

    Independent components are solved apart, and one that is very large in overlapping windows of `time`.
    A variable with a negative entry must be no later than the others of that row.
    """
    rows = sparse.csr_array(matrix)
    binding = rows.maximum(0).sum(axis=1) > limits
    columns, limits = rows[binding].tocsc(), limits[binding]
    bound = np.diff(columns.indptr) > 0
    chosen, gaps = ~bound & (gain > 0), []
    component = connected_components(abs(columns).T @ abs(columns), directed=False)[1]
    queue = np.lexsort((time, component))
    queue = queue[bound[queue]]
    while len(queue):
        kept = seen = len(queue)
        if len(queue) > p.WINDOW:
            whole = int(np.searchsorted(component[queue[: p.WINDOW]], component[queue[p.WINDOW]]))
            kept, seen = (whole, whole) if whole else (p.WINDOW, p.WINDOW + p.LOOKAHEAD)
        window = columns[:, queue[:seen]].tocsr()
        used = np.diff(window.indptr) > 0
        picked, gap = choose_with_gap(-gain[queue[:seen]], window[used], -np.inf, limits[used], seconds)
        picked[kept:] = False
        chosen[queue[:seen][picked]] = True
        limits, queue = limits - window @ picked.astype(float), queue[kept:]
        gaps.append(gap)
    return chosen, sum(gaps)
