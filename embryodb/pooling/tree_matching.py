"""Match the tree of an aligned embryo to a template's, by dynamic programming over pairs of cells.

    best(u, v) = path(u, v) + names(u, v) + max of
        0                                                         if either does not divide,
        axis - timing + best(u1, v1) + best(u2, v2)               over the two pairings of their daughters,
        best(u, v1) - error_cost, or best(u1, v) - error_cost     if a division was missed, or is false.

A pair hands its displacement and its pace down to its daughters, so a clone that has moved, or is fast or slow, pays
for that once. Pairs are made from the roots down by beam search, so their number grows with the number of cells
and not with its square. Pairs are the last axis of each array, where NumPy is fastest.

`match` then assigns the clones: those of the founders first, and then whatever is left over.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import scipy  # loads its subpackages when they are first used
from scipy.spatial import KDTree
from scipy.special import expit

from embryodb.core.arrays import Flags, Floats, Ints, best_of, spans
from embryodb.core.forest import climb
from embryodb.core.geometry import cosines, squares
from embryodb.core.graphs import assigned
from embryodb.pooling import parameters as p
from embryodb.pooling.tree import Pairs, Tree

PHASES = np.array([[0.1], [0.5], [0.9]])  # of the time that two cells share: where paths are compared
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


def match(tree: Tree, template: Tree) -> tuple[Pairs, float]:
    """The pairs and their total score. The tree must be in the template's space and time."""
    found = _Matching(tree, template)
    done = (tree.end < found.begins - found.slack) & ~found.is_founder
    # Each pass tries some cells as the roots of clones: first the earliest, then the daughters of those tried.
    cells = np.flatnonzero(~done & ((tree.parent < 0) | (tree.birth < found.begins + found.slack)))
    while len(cells):
        found.place(cells, ~found.whole)
        # The founders that look normal anchor the embryo. The rest share out what is left, however far or late.
        if len(rest := cells[found.is_founder[cells] & ~found.matched[cells]]):
            found.place(rest, found.vacant(), rest=True)
        done[cells] = True
        done |= found.matched
        cells = np.flatnonzero(~done & done[tree.parent] & (tree.parent >= 0))
    return Pairs.joined(*found.parts), found.score


class _Matching:
    """The clones that have been placed so far."""

    def __init__(self, tree: Tree, template: Tree) -> None:
        self.tree, self.template = tree, template
        self.begins, first = template.birth.min(), tree.birth.min()
        self.slack = p.OUTLASTS * template.cycle[template.birth.argmin()]
        cycle = template.cycle[np.abs(template.birth - first).argmin()]
        early = (tree.parent < 0) & (tree.birth <= first + p.FOUNDER_START * cycle)  # unlike orphans
        # A phenotype bends the warp, so the stage at which the movie starts is set right by its cell count.
        times = first + cycle * np.linspace(-p.STAGE_ERROR, p.STAGE_ERROR, p.WARP_KNOTS + 1)
        times = times.clip(*template.whole)
        misfit = np.abs(template.count(times) - early.sum())
        self.stage = times[np.lexsort((np.abs(times - first), misfit))[0]]
        # They are founders only if the template has that stage.
        fewest = template.count(self.begins + self.slack)
        self.is_founder = early & (first >= self.begins - self.slack or fewest <= early.sum())
        if 2 * early.sum() <= fewest:  # a generation older, whatever the warp says
            births = np.sort(tree.birth)
            self.begins = max(self.begins, births[np.argmax(2 * tree.count(births) > fewest)])
            self.is_founder[:] = False
        self.matched = np.zeros(len(tree), bool)
        self.last = np.full(len(tree) + 1, -1)  # the template cell with which each cell divides
        # The template cells that are taken for all their lives, those taken for a part, and the times of the parts.
        self.whole, self.part = np.zeros((2, len(template)), bool)
        self.claims: dict[int, list[list[float]]] = {}
        self.parts, self.score = [Pairs.none()], 0.0

    def vacant(self) -> Flags:
        """The template cells in whose clones nothing is taken."""
        taken = np.zeros(len(self.template), bool)
        cells: Ints = np.flatnonzero(self.whole | self.part)
        while len(cells := cells[~taken[cells] & (cells >= 0)]):
            taken[cells] = True
            cells = self.template.parent[cells]
        return ~taken

    def place(self, cells: Ints, free: Flags, rest: bool = False) -> None:
        """Try cells as the roots of clones, on the free template cells."""
        tree, template = self.tree, self.template
        u, v = self._candidates(cells, free, rest)
        if not len(u):
            return
        clones, mother = match_clones(tree, template, u, v), self.last[tree.parent[u]]
        # A daughter that fits nowhere else is still her mother's daughter, however far she has strayed.
        heir = (mother >= 0) & (mother == template.parent[v])
        # To give her another mother is to suppose a tracking error.
        adopted = (
            (tree.birth[u] >= self.begins + self.slack) & (tree.parent[u] >= 0) & (template.parent[v] >= 0)
        )
        value = clones.value - adopted * (min(tree.error_cost, template.error_cost) - p.LEAST_ERROR_COST)
        expected = heir | (template.called(tree.name[u]) == v)
        value = np.where(expected, np.maximum(clones.value, 0) + p.HEIR_BONUS, value)
        if (founder := self.is_founder[u]).any():
            normal = expected | (clones.value > 0) & (rest or self._looks_normal(clones, u, value))
            value = np.where(
                founder, normal * (value + _cover(tree, template, clones, u, v, self.stage)), value
            )
        value[_outbid(tree, template, u, v, value)] = 0
        kept = self._claim(clones, _order(template, u, v, value, founder))
        pairs, root = clones.pairs.take(kept), clones.root[kept]
        is_root = np.diff(root, prepend=-1) != 0
        chance = _root_probability(clones, u, v, value, kept, root[is_root])
        self.parts.append(
            replace(
                pairs,
                starts=pairs.starts | is_root & heir[root],
                probability=pairs.probability * chance,
                alternative_probability=pairs.alternative_probability * chance,
            )
        )
        self.score += float(clones.value[root[is_root]].sum())
        self.last[pairs.cell[pairs.ends]] = pairs.target[pairs.ends]

    def _looks_normal(self, clones: Clones, u: Ints, value: Floats) -> Flags:
        """The options whose cells fit about as well as the median founder's do, its own missed divisions aside."""
        size, largest, founder = np.bincount(clones.root), np.zeros(len(self.tree)), self.is_founder[u]
        np.maximum.at(largest, u, size)
        size = np.where(largest[u] < p.LARGE_CLONE, size, largest[u])
        missed = np.bincount(clones.root, clones.pairs.cell == u[clones.root]) - 1
        usual = max(np.median((clones.value / size)[founder][best_of(u[founder], value[founder])]), 0)
        return clones.value + missed * self.tree.error_cost > p.NORMAL_FIT * usual * (size - 1)

    def _candidates(self, cells: Ints, free: Flags, rest: bool) -> tuple[Ints, Ints]:
        """For each cell, the free template cells near its start, its mother's match's daughters, and its namesake.

        A founder may be early or late, so it also tries the mothers and daughters of the nearest.
        """
        tree, template = self.tree, self.template
        parent, daughters = np.append(template.parent, -1), np.vstack([template.daughters, [-1, -1]])
        near = _nearest(tree, template, cells, free, p.FOUNDER_DELAY if rest else p.OUTLASTS)
        if rest:  # the first cells of the vacant clones
            vacant = free & ~np.append(free, False)[template.parent]
            near = np.c_[_nearest(tree, template, cells, vacant, p.FOUNDER_DELAY), near]
        nearest = np.where(self.is_founder[cells, None], near[:, : p.ROOT_KIN], -1)
        kin = parent[nearest], daughters[nearest].reshape(len(cells), -1)
        expected = daughters[self.last[tree.parent[cells]]], template.called(tree.name[cells])
        v = np.column_stack([near, *kin, *expected])
        return np.divmod(np.unique((cells[:, None] * len(template) + v)[(v >= 0) & free[v]]), len(template))

    def _claim(self, clones: Clones, order: Ints) -> Ints:
        """Take clones in order, as far as their cells and targets are free, and give the pairs taken."""
        bounds = np.searchsorted(clones.root, np.arange(len(clones.value) + 1)).tolist()
        cell, target, claim = clones.pairs.cell, clones.pairs.target, clones.claim
        always, kept = np.isinf(claim[:, 0]) & np.isinf(claim[:, 1]), np.zeros(len(cell), bool)
        for root in order.tolist():
            first, stop = bounds[root : root + 2]
            if self.matched[cell[first]] or self.whole[target[first]]:
                continue
            free = ~self.matched[cell[first:stop]] & ~self.whole[target[first:stop]]
            for index in np.flatnonzero(free & self.part[target[first:stop]]):
                start, end = claim[first + index]
                free[index] = all(
                    end <= low or high <= start for low, high in self.claims[target[first + index]]
                )
            if not free[0] or 2 * free.sum() < len(free):  # its value came from cells that others have
                continue
            taken = first + np.flatnonzero(free)
            kept[taken] = self.matched[cell[taken]] = self.whole[target[taken[always[taken]]]] = True
            taken = taken[~always[taken]]
            self.part[target[taken]] = True
            for part, times in zip(target[taken].tolist(), claim[taken].tolist(), strict=True):
                self.claims.setdefault(part, []).append(times)
        return np.flatnonzero(kept)


def _nearest(tree: Tree, template: Tree, cells: Ints, among: Flags, delay: float) -> Ints:
    """For each cell, the template cells nearest its start, of those that live within some cycles of it; or -1."""
    slack = delay * template.cycle
    time = np.maximum(tree.birth[cells], template.birth.min())
    period = np.floor((time - time.min()) / np.median(slack))
    near = np.full((len(cells), p.ROOT_CANDIDATES), -1)
    for these in (period == each for each in np.unique(period)):
        now = float(time[these].mean())
        there = np.flatnonzero(among & (template.birth - slack <= now) & (template.end + slack >= now))
        if len(there):
            index = KDTree(template.at(there, now)).query(tree.at(cells[these], now), p.ROOT_CANDIDATES)[1]
            near[these] = np.append(there, -1)[index]
    return near


def _outbid(tree: Tree, template: Tree, u: Ints, v: Ints, value: Floats) -> Flags:
    """The options of a mother that her daughters, who are on offer too, would better and that contradict theirs.

    Where the template begins, a mother that is about to divide could pass for a cell of the next generation.
    """
    best = best_of(u, value)
    best = best[(value[best] > 0) & (tree.parent[u[best]] >= 0)]
    mother = tree.parent[u[best]]
    agrees = np.isin(u << 32 | v, mother << 32 | template.parent[v[best]])
    return ~agrees & (value < np.bincount(mother, value[best], len(tree))[u])


def _order(template: Tree, u: Ints, v: Ints, value: Floats, founder: Flags) -> Ints:
    """The root pairs worth having: those of the best assignment, then the rest, each by falling value."""
    founders, others = (np.flatnonzero((value > 0) & (founder == kind)) for kind in (True, False))
    best = np.zeros(len(u))
    best[others] = assigned(value[others], u[others], v[others])
    if len(founders):
        best[founders] = _assign_founders(template, u[founders], v[founders], value[founders])
    good = np.flatnonzero(value > 0)
    return good[np.lexsort((-value[good], -best[good].round(1)))]


def _cover(tree: Tree, template: Tree, clones: Clones, u: Ints, v: Ints, first: float) -> Floats:
    """The gain for the part of the embryo that each option accounts for, since all of it should have a founder.

    The part is 1 for a cell of the movie's start, 2 for her ancestors, and halves with each generation after her.
    """
    own, last = clones.pairs.cell == u[clones.root], v.copy()
    last[clones.root[own]] = clones.pairs.target[own]  # another cell, if its track runs through a division
    later = climb(np.where(template.birth > first, template.parent, -1))[1]
    part = np.where(template.end[last] < first, 2, 1 / 2 ** later[v])
    return part * p.COVER_WEIGHT * (tree.error_cost - p.LEAST_ERROR_COST)


def _assign_founders(template: Tree, u: Ints, v: Ints, value: Floats) -> Floats:
    """The linear relaxation of the best assignment in which no founder's target descends from another's."""
    # One limit for each founder, and one for each target, which counts the options that take it or an ancestor.
    founders, targets = np.unique(u, return_inverse=True)[1], np.unique(v)
    lines = [targets]
    while (lines[-1] >= 0).any():
        lines.append(np.where(lines[-1] < 0, -1, template.parent[lines[-1]]))
    order = np.argsort(v)
    entry, index = spans(
        *(np.searchsorted(v[order], np.concatenate(lines), side) for side in ("left", "right"))
    )
    row, option = np.r_[entry % len(targets), len(targets) + founders], np.r_[order[index], np.arange(len(u))]
    best = np.bincount(best_of(u, value), minlength=len(u))
    if np.bincount(row, best[option]).max() <= 1:
        return best.astype(float)
    limits = scipy.sparse.csr_array((np.ones(len(row)), (row, option)))
    return scipy.optimize.linprog(-value, limits, np.ones(limits.shape[0]), method="highs-ds").x


def _root_probability(clones: Clones, u: Ints, v: Ints, value: Floats, kept: Ints, chosen: Ints) -> Floats:
    """For each pair that is kept, the share of its root's options that have it too, weighted by their odds.

    An option that another clone took counts for less, by what that clone would lose.
    """
    cell, target = clones.pairs.cell, clones.pairs.target
    holder, own = np.zeros(target.max() + 1), np.zeros(u.max() + 1)
    holder[target[kept]] = np.inf
    holder[v[chosen]] = own[u[chosen]] = value[chosen]
    shared = np.isin(u << 32 | v, (u[clones.root] << 32 | target)[kept])  # its own clone has that target
    lead = own[u] - value + np.where(shared, 0, np.maximum(holder[v] - value, 0))
    odds = np.exp(-np.maximum(lead, 0) / temperature(own[u]))
    total = np.bincount(u, odds) + np.exp(-own / temperature(own))  # the last is to match nothing
    key = (np.unique(u, return_inverse=True)[1][clones.root] * (cell.max() + 1) + cell) * len(holder) + target
    same = np.unique(key, return_inverse=True)[1]
    return np.minimum(np.bincount(same, odds[clones.root])[same[kept]] / total[u[clones.root[kept]]], 1)
