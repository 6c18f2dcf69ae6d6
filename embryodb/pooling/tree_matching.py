"""Score whole clones against each other, by dynamic programming over pairs of cells.

best(u, v) is the score of u against v, plus the better of the two ways to pair their daughters. Where a
division was missed on either side, one cell may instead go on against a daughter of the other. Pairs are
made from the roots down, and only the few nearest for each cell are followed, so their number grows with
the number of cells and not with its square.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit

from embryodb.core.arrays import best_of, ranks
from embryodb.core.geometry import cosines, squares
from embryodb.core.graphs import assigned
from embryodb.core.lineage import Flags, Floats, Ints
from embryodb.pooling.tree import Pairs, Tree

# Lengths are in neighbour spacings, times in cell cycles, and scores roughly in nats.
GAIN = 3.0  # of two cells on the same path
USUAL_DISTANCE = 0.55
FARTHEST = 2.0  # pairs further apart than this are not followed
FOLLOWED = 5  # nor more than this many for one cell
USUAL_DELAY = 0.12
OUTLASTS = 0.2  # a cell that goes on this long after the other divides may hide a division
MISSED_DIVISION = 3.0
OTHER_NAME = 2.0  # paid where given names first disagree; the descendants' names follow from that mistake
DIRECTION = 2.0  # for sisters that part the same way
INHERITED = 0.7  # the part of a mother's displacement that is expected of her daughters
_PHASES = np.array([0.1, 0.5, 0.9])
STOP, BOTH, ONLY_V, ONLY_U = range(4)  # how a pair goes on: which of its two cells divide


def choice_probability(value: Floats, other: Floats) -> Floats:
    """The probability of the first of two options. A clone's cells err together, so a large one needs more lead."""
    return expit((value - other) / np.sqrt(1 + np.abs(value) / GAIN))


@dataclass
class _Level:
    """Pairs that are the same number of steps from their root pair."""

    u: Ints
    v: Ints
    shift: Floats  # added to u's times, so that the last common division is simultaneous
    offset: Floats  # from v's mother to u's, where they ended
    trend: Floats  # how close the ancestors were, the nearest counting most
    misnamed: Flags  # the mothers' names disagree
    is_root: bool = False
    value: Floats = field(init=False)
    moves: list[Ints] = field(init=False)  # the pairs that go on: both dividing, only v, only u
    bonus: Floats = field(init=False)  # (both dividing, 2): for the straight and the crossed pairing
    best: Floats = field(init=False)  # (pairs, 7): stop; straight, crossed; v's daughters; u's daughters

    def first_below(self) -> Ints:
        """For each pair and way to go on, where the pairs that it leads to begin in the next level."""
        found, first = np.zeros((len(self.u), 4), int), 0
        for kind, movers, width in zip((BOTH, ONLY_V, ONLY_U), self.moves, (4, 2, 2), strict=True):
            found[movers, kind] = first + width * np.arange(len(movers))
            first += width * len(movers)
        return found


@dataclass(frozen=True)
class Clones:
    """The best way to match the clone of each root pair."""

    value: Floats  # by root pair
    pairs: Pairs
    root: Ints  # of each of `pairs`, ascending
    claim: Floats  # (pairs, 2): the time for which it holds its target; pieces' claims must not overlap


def match_clones(tree: Tree, template: Tree, u: Ints, v: Ints) -> Clones:
    """Match the clones of cells `u` of an aligned embryo with those of cells `v` of a template."""
    zeros = np.zeros(len(u))
    levels = [_Level(u, v, zeros, np.zeros((len(u), 3)), zeros, zeros.astype(bool), is_root=True)]
    while len((below := _expand(tree, template, levels[-1])).u):
        levels.append(below)
    values: Floats = np.zeros(0)
    for level in reversed(levels):
        values = _collect(level, values)
    return _trace(tree, template, levels)


def _expand(tree: Tree, template: Tree, level: _Level) -> _Level:
    """Score a level's pairs, and make the pairs that they lead to."""
    u, v, shift = level.u, level.v, level.shift
    cycle = template.cycle[v]
    start = np.maximum(tree.birth[u] + shift, template.birth[v])
    delay = (tree.end[u] + shift - template.end[v]) / cycle
    length = template.end[v] + np.minimum(delay, 0) * cycle - start
    time = start[:, None] + np.maximum(length, 0)[:, None] * _PHASES
    apart = tree.at(u[:, None], time - shift[:, None]) - template.at(v[:, None], time)
    unit = template.spacing(time[:, 1:2]) ** 2
    square = squares(apart - INHERITED * level.offset[:, None]) / unit
    both_named = (tree.name[u] >= 0) & (template.name[v] >= 0)
    named = both_named & (tree.name[u] == template.name[v])
    misnamed = both_named & ~named
    weight = np.clip(2 * length / cycle, 0.3, 1)
    closeness = GAIN - 2 * np.log1p(square / USUAL_DISTANCE**2)  # a heavy tail: cells and trackers stray
    level.value = weight * closeness.mean(axis=1) - OTHER_NAME * (misnamed & ~level.misnamed)

    trend = closeness.mean(axis=1) + GAIN * named + 0.5 * level.trend
    near = ((square.min(axis=1) < FARTHEST**2) | named | level.is_root) & (ranks(u, trend) < FOLLOWED)
    u_divides, v_divides = near & (tree.child_count[u] > 1), near & (template.child_count[v] > 1)
    both = np.flatnonzero(u_divides & v_divides & ((np.abs(delay) < 1) | named))
    only_v = np.flatnonzero(v_divides & (delay > OUTLASTS))
    only_u = np.flatnonzero(u_divides & v_divides & (delay < -OUTLASTS))
    level.moves = [both, only_v, only_u]

    ours, theirs = tree.daughters[u[both]], template.daughters[v[both]]
    cosine = cosines(tree.division_axis[u[both]], template.division_axis[v[both]])
    late = np.log1p((delay[both] / USUAL_DELAY) ** 2)
    level.bonus = DIRECTION * cosine[:, None] * [1, -1] - late[:, None]
    together = template.end[v[both]] - tree.end[u[both]]
    source = np.concatenate([both.repeat(4), only_v.repeat(2), only_u.repeat(2)])
    return _Level(
        np.concatenate([ours[:, [0, 1, 0, 1]], u[only_v].repeat(2), tree.daughters[u[only_u]]], axis=None),
        np.concatenate(
            [theirs[:, [0, 1, 1, 0]], template.daughters[v[only_v]], v[only_u].repeat(2)], axis=None
        ),
        np.concatenate([together.repeat(4), shift[only_v].repeat(2), shift[only_u].repeat(2)]),
        apart[source, -1],
        trend[source],
        misnamed[source],
    )


def _collect(level: _Level, below: Floats) -> Floats:
    """Add the best that each pair leads to. A daughter that fits badly is left for another place."""
    both, only_v, only_u = level.moves
    paired, single = np.split(below, [4 * len(both)])
    single = single.reshape(-1, 2) - MISSED_DIVISION
    level.best = np.full((len(level.u), 7), -np.inf)
    level.best[:, 0], level.best[both, 0] = 0, -2 * GAIN - MISSED_DIVISION
    level.best[both, 1:3] = np.maximum(paired, -GAIN).reshape(-1, 2, 2).sum(axis=2) + level.bonus
    level.best[only_v, 3:5], level.best[only_u, 5:7] = single[: len(only_v)], single[len(only_v) :]
    level.value += level.best.max(axis=1)
    return level.value


def _trace(tree: Tree, template: Tree, levels: list[_Level]) -> Clones:
    """Follow the best moves down from every root pair."""
    count = len(levels[0].u)
    at = root = np.arange(count)
    entry, alternative = (
        np.full(count, STOP),
        np.full(count, -1),
    )  # `entry`: the move that led here; STOP at a root
    probability, doubt = np.ones(count), np.zeros(count)
    parts, roots, claims = [], [], []
    for level, below in zip(levels, [*levels[1:], None], strict=True):
        u, v, move = level.u[at], level.v[at], level.best[at].argmax(axis=1)
        kind = (move + 1) // 2
        # A pair that was not followed may still divide together; its daughters then start afresh.
        timely = np.abs(tree.end[u] + level.shift[at] - template.end[v]) < 0.5 * template.cycle[v]
        ends = (kind == BOTH) | (kind == STOP) & timely & (tree.child_count[u] > 1) & (
            template.child_count[v] > 1
        )
        parts.append(Pairs(u, v, entry == BOTH, ends, probability, alternative, doubt))
        roots.append(root)
        is_first = np.where(entry == STOP, tree.parent[u] >= 0, entry != ONLY_U)
        is_last = np.where(kind == STOP, tree.child_count[u] > 0, kind != ONLY_U)
        claims.append(
            np.c_[np.where(is_first, -np.inf, tree.birth[u]), np.where(is_last, np.inf, tree.end[u])]
        )
        if below is None:
            break
        source = np.concatenate([np.flatnonzero(kind != STOP), np.flatnonzero(kind == BOTH)])
        second = np.arange(len(source)) >= np.count_nonzero(kind)
        mother, entry, side = at[source], kind[source], (move[source] + 1) % 2
        at = level.first_below()[mother, entry] + np.where(entry == BOTH, 2 * side + second, side)
        sure = choice_probability(level.best[mother, move[source]], level.best[mother, 2 * entry - side])
        alternative = np.where(
            entry != ONLY_U, template.daughters[level.v[mother]].sum(axis=1) - below.v[at], -1
        )
        root, probability, doubt = root[source], probability[source] * sure, probability[source] * (1 - sure)
        fits = below.value[at] > -GAIN
        at, root, entry, alternative, probability, doubt = (
            column[fits] for column in (at, root, entry, alternative, probability, doubt)
        )
    order = np.argsort(root := np.concatenate(roots), kind="stable")
    return Clones(
        levels[0].value, Pairs.joined(*parts).take(order), root[order], np.concatenate(claims)[order]
    )


EXPECTED = 5.0  # added for the cell that descent or a name points to
NEAREST = 8  # template cells that are tried for each root

Claims = dict[int, list[tuple[float, float]]]  # for template cells, the times for which they are taken


def match(tree: Tree, template: Tree) -> tuple[Pairs, float]:
    """The pairs and their total score. The tree must be in the template's space and time."""
    begins, slack = template.birth.min(), OUTLASTS * template.cycle[template.birth.argmin()]
    done = (tree.end < begins - slack) | (tree.birth > template.end.max())
    matched = np.zeros(len(tree), bool)
    last = np.full(len(tree) + 1, -1)  # the template cell with which each cell divides
    claims: Claims = {}
    parts, total = [Pairs.none()], 0.0
    # Each pass tries some cells as the roots of clones: first the earliest, then the daughters of those tried.
    tops = ~done & ((tree.parent < 0) | (tree.birth < begins + slack))
    while len(cells := np.flatnonzero(tops | ~done & done[tree.parent] & (tree.parent >= 0))):
        taken = np.zeros(len(template), bool)
        taken[[target for target, held in claims.items() if held[0] == (-np.inf, np.inf)]] = True
        u, v = _candidates(tree, template, cells, ~taken, last[tree.parent[cells]])
        done[cells], tops = True, np.zeros(len(tree), bool)
        if not len(u):
            continue
        clones = match_clones(tree, template, u, v)
        # A daughter that fits nowhere else is still her mother's daughter, however far she has strayed.
        heir = (last[tree.parent[u]] >= 0) & (last[tree.parent[u]] == template.parent[v])
        expected = heir | (template.called(tree.name[u]) == v)
        value = np.where(expected, np.maximum(clones.value, 0) + EXPECTED, clones.value)
        value[_outbid(tree, template, u, v, value)] = 0
        kept = _claim(clones, _order(u, v, value), matched, claims)
        pairs, root = clones.pairs.take(kept), clones.root[kept]
        is_root = np.diff(root, prepend=-1) != 0
        chosen = root[is_root]
        sure = _root_probability(u, value, chosen, pairs.target, v)[root]
        parts.append(
            replace(
                pairs,
                starts=pairs.starts | is_root & heir[root],
                probability=pairs.probability * sure,
                alternative_probability=pairs.alternative_probability * sure,
            )
        )
        total += float(clones.value[chosen].sum())
        last[pairs.cell[pairs.ends]] = pairs.target[pairs.ends]
        done |= matched
    return Pairs.joined(*parts), total


def _candidates(tree: Tree, template: Tree, cells: Ints, free: Flags, mother: Ints) -> tuple[Ints, Ints]:
    """For each cell, the free template cells near its start, its mother's match's daughters, and its namesake."""
    slack = OUTLASTS * template.cycle
    time = np.maximum(tree.birth[cells], template.birth.min())
    period = np.floor((time - time.min()) / np.median(slack))
    heirs = np.where(mother[:, None] >= 0, template.daughters[mother], -1)
    expected = np.column_stack([heirs, template.called(tree.name[cells])]).ravel()
    found = [np.column_stack([cells.repeat(3), expected])[expected >= 0]]
    for these in (period == each for each in np.unique(period)):
        now = float(time[these].mean())
        there = np.flatnonzero(free & (template.birth - slack <= now) & (template.end + slack >= now))
        if len(there):
            count = min(NEAREST, len(there))
            near = KDTree(template.at(there, now)).query(tree.at(cells[these], now), count)[1]
            found.append(np.column_stack([cells[these].repeat(count), there[near].ravel()]))
    u, v = np.divmod(np.unique(np.concatenate(found) @ [len(template), 1]), len(template))
    return u[free[v]], v[free[v]]


def _outbid(tree: Tree, template: Tree, u: Ints, v: Ints, value: Floats) -> Flags:
    """The options of a mother that her daughters, who are on offer too, would better and that contradict theirs.

    Where the template begins, a mother that is about to divide could pass for a cell of the next generation.
    """
    best = best_of(u, value)
    best = best[(value[best] > 0) & (tree.parent[u[best]] >= 0)]
    mother = tree.parent[u[best]]
    agrees = np.isin(u << 32 | v, mother << 32 | template.parent[v[best]])
    return ~agrees & (value < np.bincount(mother, value[best], len(tree))[u])


def _order(u: Ints, v: Ints, value: Floats) -> Ints:
    """The root pairs worth having: those of the best assignment, then the rest, each by falling value."""
    good = np.flatnonzero(value > 0)
    return good[np.lexsort((-value[good], ~assigned(value[good], u[good], v[good])))]


def _claim(clones: Clones, order: Ints, matched: Flags, claims: Claims) -> Ints:
    """Take clones in order, as far as their cells and targets are free. Updates `matched` and `claims`."""
    bounds = np.searchsorted(clones.root, np.arange(len(clones.value) + 1)).tolist()
    cell, target = clones.pairs.cell, clones.pairs.target
    kept: list[int] = []

    def is_free(one: int, other: int, start: float, stop: float) -> bool:
        return not matched[one] and all(stop <= low or high <= start for low, high in claims.get(other, ()))

    for root in order.tolist():
        first, stop = bounds[root : root + 2]
        if matched[cell[first]] or not is_free(cell[first], target[first], *clones.claim[first]):
            continue
        members = (column[first:stop].tolist() for column in (cell, target, clones.claim))
        before = len(kept)
        for index, (one, other, claim) in enumerate(zip(*members, strict=True), start=first):
            if is_free(one, other, *claim):
                kept.append(index)
                claims.setdefault(other, []).append(tuple(claim))
        matched[cell[kept[before:]]] = True
    return np.sort(np.array(kept, int))


def _root_probability(u: Ints, value: Floats, chosen: Ints, targets: Ints, v: Ints) -> Floats:
    """For each root pair, the odds of its value against the cell's other options, as a probability.

    An option that another clone took counts for less, by what that clone would lose.
    """
    holder = np.zeros(v.max() + 1)
    holder[targets[targets <= v.max()]] = np.inf
    holder[v[chosen]] = value[chosen]
    other = value - np.maximum(holder[v] - value, 0)
    other[chosen] = 0
    runner_up = np.zeros(u.max() + 1)
    np.maximum.at(runner_up, u, other)
    return choice_probability(value, runner_up[u])
