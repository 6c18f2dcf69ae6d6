"""Match an aligned embryo to a template: assign its founders' clones, then whatever is left over."""

from dataclasses import replace

import numpy as np
import scipy  # loads its subpackages when they are first used
from scipy.spatial import KDTree

from embryodb.core.arrays import best_of, spans
from embryodb.core.graphs import assigned
from embryodb.core.lineage import Flags, Floats, Ints, climb
from embryodb.pooling import parameters as p
from embryodb.pooling.tree import Pairs, Tree
from embryodb.pooling.tree_matching import Clones, match_clones, temperature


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
