"""Match an aligned embryo to a template: place its founders' clones, then whatever is left over."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from embryodb.core.arrays import best_of
from embryodb.core.graphs import assigned
from embryodb.core.lineage import Flags, Floats, Ints
from embryodb.pooling.clones import OUTLASTS, Clones, match_clones, sureness
from embryodb.pooling.tree import Pairs, Tree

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
                rival_probability=pairs.rival_probability * sure,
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
    return sureness(value, runner_up[u])
