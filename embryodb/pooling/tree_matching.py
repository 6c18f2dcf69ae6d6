"""Match the tree of an aligned embryo to a template's, by dynamic programming over pairs of cells.

    best(u, v) = path(u, v) + names(u, v) + max of
        0                                                         if either does not divide,
        axis - timing + best(u1, v1) + best(u2, v2)               over the two pairings of their daughters,
        best(u, v1) - error_cost, or best(u1, v) - error_cost     if a division was missed, or is false.

A pair hands its displacement and its pace down to its daughters, so a clone that has moved, or is fast or slow, pays
for that once. Pairs are made from the roots down by beam search, so their number grows with the number of cells
and not with its square. Pairs are the last axis of each array, where NumPy is fastest.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit

from embryodb.core.geometry import cosines, squares
from embryodb.core.lineage import Flags, Floats, Ints
from embryodb.pooling import parameters as p
from embryodb.pooling.tree import Pairs, Tree

PHASES = np.array(
    [[0.1], [0.5], [0.9]]
)  # of the time that two cells share, at which their paths are compared
STOP, BOTH, ONLY_V, ONLY_U = range(4)  # how a pair goes on: which of its two cells divide


def path_score(squared_distance: Floats) -> Floats:
    """gain - k log(1 + d²/s²): the log odds of a Student t density, as cells and trackers stray."""
    return p.MATCH_GAIN - p.DISTANCE_TAIL * np.log1p(squared_distance / p.USUAL_DISTANCE**2)


def axis_score(cosine: Floats) -> Floats:
    """log 2k + k (cos - 1): the log odds of a von Mises-Fisher density against a uniform one."""
    return np.log(2 * p.AXIS_CONCENTRATION) + p.AXIS_CONCENTRATION * (cosine - 1)


def timing_cost(log_ratio: Floats, pace: Floats) -> Floats:
    """log(1 + r²/s²), where r is the log ratio of two cycles, less the clone's pace if that is nearer."""
    return np.log1p(np.minimum(log_ratio**2, (log_ratio - pace) ** 2) / p.USUAL_CYCLE_RATIO**2)


def inherited(square: Floats, usual_share: float, phenotype: float) -> Floats:
    """The share of a deviation that daughters keep: the usual share of a small one, and all of a large one."""
    return 1 - (1 - usual_share) / (1 + (square / phenotype**2) ** 2)


def temperature(value: Floats) -> Floats:
    """The lead that is worth odds of e. A clone's cells err together, so a large one needs more."""
    return np.sqrt(1 + np.abs(value) / p.MATCH_GAIN)


@dataclass
class _Level:
    """Pairs of an embryo's cell u and a template's cell v, the same number of steps from their root pair."""

    u: Ints
    v: Ints
    since: Floats  # (2, pairs): the last division that they have in common, in u's time and in v's
    pace: Floats  # the log of the factor by which u's cycles are expected to be longer
    offset: Floats  # (3, pairs): from v to where u is expected
    merit: Floats  # the rank in the beam: how close the ancestors were, the nearest counting most
    misnamed: Flags  # the mothers' names disagree
    is_root: bool = False
    value: Floats = field(init=False)
    moves: list[Ints] = field(init=False)  # the pairs that go on: both dividing, only v, only u
    bonus: Floats = field(init=False)  # (2, both dividing): for the straight and the crossed pairing
    best: Floats = field(init=False)  # (7, pairs): stop; straight, crossed; v's daughters; u's daughters

    def first_below(self) -> Ints:
        """For each way to go on and pair, where the pairs that it leads to begin in the next level."""
        found, first = np.empty((4, len(self.u)), int), 0
        for kind, movers, width in zip((BOTH, ONLY_V, ONLY_U), self.moves, (4, 2, 2), strict=True):
            found[kind, movers] = first + width * np.arange(len(movers))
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
    zeros, born = np.zeros(len(u)), np.minimum(template.birth, template.end - template.cycle)[v]
    own = np.where(template.parent[v] < 0, born, np.minimum(born, tree.birth[u]))  # no later than it is seen
    levels = [
        _Level(u, v, np.array([own, born]), zeros, np.zeros((3, len(u))), zeros, zeros > 0, is_root=True)
    ]
    error_cost = min(tree.error_cost, template.error_cost)
    while len((below := _expand(tree, template, levels[-1], error_cost)).u):
        levels.append(below)
    values: Floats = np.zeros(0)
    for level in reversed(levels):
        values = _collect(level, values, error_cost)
    return _trace(tree, template, levels, error_cost)


def _expand(tree: Tree, template: Tree, level: _Level, error_cost: float) -> _Level:
    """Score a level's pairs, and make the pairs that they lead to."""
    u, v, (u_since, v_since), slowness = level.u, level.v, level.since, np.exp(level.pace)
    cycle = template.cycle[v]
    birth, end = (v_since + (time[u] - u_since) / slowness for time in (tree.birth, tree.end))
    start, delay = np.maximum(birth, template.birth[v]), (end - template.end[v]) / cycle
    length = np.maximum(np.minimum(end, template.end[v]) - start, 0)
    time = start + length * PHASES
    apart = np.moveaxis(tree.at(u, u_since + (time - v_since) * slowness) - template.at(v, time), -1, 0)
    unit = template.spacing(time[1]) ** 2
    square = squares((apart - level.offset[:, None]).T).T / unit
    path = path_score(square).mean(axis=0)
    both_named = (tree.name[u] >= 0) & (template.name[v] >= 0)
    named = both_named & (tree.name[u] == template.name[v])
    misnamed = both_named & ~named
    # A hint is paid for once, as the names of a misnamed cell's descendants follow from hers.
    names = tree.name_weight * named - p.NAME_HINT * (misnamed & ~level.misnamed)
    level.value = np.clip(2 * length / cycle, p.LEAST_OVERLAP_WEIGHT, 1) * path + names

    merit = path + (p.MATCH_GAIN + tree.name_weight) * named + p.BEAM_MEMORY * level.merit
    near = (square.min(axis=0) < p.BEAM_REACH**2) | named | level.is_root
    followed = level.is_root | (_ranks(u, merit) < np.where(near, p.BEAM_WIDTH, p.LEAST_BEAM_WIDTH))
    u_divides, v_divides = tree.child_count[u] > 1, template.child_count[v] > 1
    both = np.flatnonzero(followed & u_divides & v_divides)
    only_v = np.flatnonzero(followed & near & v_divides & (delay > p.OUTLASTS))
    only_u = np.flatnonzero(followed & near & u_divides & v_divides & (delay < -p.OUTLASTS))
    level.moves = [both, only_v, only_u]

    ours, theirs = u[both], v[both]
    ends = np.array([tree.end[ours], template.end[theirs]])
    log_ratio = np.log(np.divide(*np.maximum(ends - level.since.take(both, 1), p.GLIMPSE * cycle[both])))
    cosine = cosines(tree.division_axis.take(ours, 0), template.division_axis.take(theirs, 0))
    level.bonus = axis_score(np.array([cosine, -cosine])) - timing_cost(log_ratio, level.pace[both])
    pace = log_ratio * inherited(log_ratio**2, 0, p.RETIMED) * (not level.is_root)  # whose birth is not seen
    pace = pace.clip(-np.log(p.GREATEST_PACE), np.log(p.GREATEST_PACE))
    parted = tree.path[:, -1].take(ours, 0) - template.path[:, -1].take(theirs, 0)

    ours, theirs = tree.daughters.take(ours, 0), template.daughters.take(theirs, 0)
    single = np.concatenate([only_v, only_u])
    moved, offset = np.concatenate([both, single]), np.hstack([parted.T, apart[:, -1].take(single, 1)])
    offset *= inherited(squares(offset.T) / unit[moved], p.INHERITED_OFFSET, p.DISPLACED)
    copies = np.repeat([4, 2], [len(both), len(single)])
    return _Level(
        np.concatenate([ours[:, [0, 1, 0, 1]], u[only_v].repeat(2), tree.daughters[u[only_u]]], axis=None),
        np.concatenate(
            [theirs[:, [0, 1, 1, 0]], template.daughters[v[only_v]], v[only_u].repeat(2)], axis=None
        ),
        np.hstack([ends, level.since.take(single, 1)]).repeat(copies, axis=1),
        np.concatenate([pace, level.pace[single]]).repeat(copies),
        offset.repeat(copies, axis=1),
        np.concatenate([(merit[both] + level.bonus).T, merit[single] - error_cost], axis=None).repeat(2),
        misnamed[moved].repeat(copies),
    )


def _ranks(cell: Ints, merit: Floats) -> Ints:
    """`core.arrays.ranks` in a third of the time, by one sort that need not tell near equals apart."""
    order, found = np.argsort(cell * (np.ptp(merit) + 1) - merit), np.empty(len(cell), int)
    count = np.bincount(cell)
    found[order] = np.arange(len(cell)) - (count.cumsum() - count).repeat(count)
    return found


def _collect(level: _Level, below: Floats, error_cost: float) -> Floats:
    """Add the best that each pair leads to. At the cost of an error, a daughter is left for another place."""
    both, only_v, only_u = level.moves
    paired = np.maximum(below[: 4 * len(both)], -error_cost)
    single = below[len(paired) :].reshape(-1, 2).T - error_cost
    best = level.best = np.full((7, len(level.u)), -np.inf)
    best[0], best[0, both] = 0, -3 * error_cost
    best[1:3, both] = (paired[::2] + paired[1::2]).reshape(-1, 2).T + level.bonus
    best[3:5, only_v], best[5:7, only_u] = single[:, : len(only_v)], single[:, len(only_v) :]
    level.value += best.max(axis=0)
    return level.value


def _trace(tree: Tree, template: Tree, levels: list[_Level], error_cost: float) -> Clones:
    """Follow the best moves down from every root pair."""
    count = len(levels[0].u)
    at = root = np.arange(count)
    entry, other = np.full(count, STOP), np.full(count, -1)  # `entry`: the move that led here; STOP at a root
    probability, other_probability = np.ones(count), np.zeros(count)
    parts, roots, claims, both_daughters = [], [], [], template.daughters @ [1, 1]
    for level, below in zip(levels, [*levels[1:], None], strict=True):
        u, v, move = level.u[at], level.v[at], level.best.take(at, 1).argmax(axis=0)
        kind = (move + 1) // 2
        # A pair that was not followed may still divide together; its daughters then start afresh.
        ends = (kind == BOTH) | (kind == STOP) & (tree.child_count[u] > 1) & (template.child_count[v] > 1)
        parts.append(Pairs(u, v, entry == BOTH, ends, probability, other, other_probability))
        roots.append(root)
        is_first = np.where(entry == STOP, tree.parent[u] >= 0, entry != ONLY_U)
        is_last = np.where(kind == STOP, tree.child_count[u] > 0, kind != ONLY_U)
        claims.append([np.where(is_first, -np.inf, tree.birth[u]), np.where(is_last, np.inf, tree.end[u])])
        if below is None:
            break
        source = np.concatenate([np.flatnonzero(kind != STOP), np.flatnonzero(kind == BOTH)])
        second = np.arange(len(source)) >= np.count_nonzero(kind)
        mother, entry, side = at[source], kind[source], (move[source] + 1) % 2
        at = level.first_below()[entry, mother] + np.where(entry == BOTH, 2 * side + second, side)
        value = level.best[move[source], mother]
        chance = expit((value - level.best[2 * entry - side, mother]) / temperature(value))
        other = np.where(entry != ONLY_U, both_daughters[level.v[mother]] - below.v[at], -1)
        probability, other_probability = probability[source] * chance, probability[source] * (1 - chance)
        fits = below.value[at] > -error_cost
        at, root, entry, other, probability, other_probability = (
            column[fits] for column in (at, root[source], entry, other, probability, other_probability)
        )
    order = np.argsort(root := np.concatenate(roots), kind="stable")
    return Clones(
        levels[0].value,
        Pairs.joined(*parts).take(order),
        root[order],
        np.concatenate(claims, axis=1).take(order, 1).T,
    )
