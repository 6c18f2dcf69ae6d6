"""The consensus tree of embryos that are matched to a template: prune it, graft onto it, and average it.

One embryo's wrong units, or impossible cycles, are kept out of the means.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embryodb.core.arrays import Flags, Floats, Ints, best_of, means
from embryodb.core.forest import child_counts, climb, levels_of
from embryodb.core.lineage import cycle_length
from embryodb.pooling import parameters as p
from embryodb.pooling.names import elect
from embryodb.pooling.tree import SAMPLES, Pairs, Tree


@dataclass(frozen=True)
class Placed:
    """An embryo in the template's time and space."""

    tree: Tree
    pairs: Pairs


def could_show(template: Tree, tree: Tree) -> Flags:
    """The template cells that an embryo was filmed long enough to show, had it had them."""
    first, last = tree.whole
    margin = p.OVERDUE * template.cycle
    born = template.parent >= 0
    return (template.birth + margin * born <= last) & (
        template.end - margin * (template.child_count > 0) >= first
    )


def support(template: Tree, members: Sequence[Placed]) -> tuple[Ints, Ints]:
    """For each template cell, the number of embryos that have it, and of those that are seen to lack it."""
    have, lack = np.zeros((2, len(template)), int)
    for member in members:
        has = np.bincount(member.pairs.target, minlength=len(template)) > 0
        have += has
        lack += ~has & could_show(template, member.tree)
    return have, lack


def credible(have: Ints, lack: Ints) -> Flags:
    """Whether a cell is more than a tracking error: several embryos have it, or no more lack it."""
    return (have >= np.maximum(lack, 1)) | ((have >= 2) & (have >= p.LEAST_PRESENCE * (have + lack)))


def prune(template: Tree, members: Sequence[Placed]) -> tuple[Ints, list[Placed]]:
    """Drop the cells that are not credible. An only daughter becomes part of her mother."""
    have, lack = support(template, members)
    # Nobody can contradict a glimpse at the very end of one movie, but neither does it show much.
    glimpsed = (
        (have == 1) & (template.name < 0) & (template.end - template.birth < p.GLIMPSE * template.cycle)
    )
    kept = credible(have, lack) & ~(glimpsed & (template.parent >= 0) & (len(members) > 1))
    while (lacking := kept & (template.parent >= 0) & ~kept[template.parent]).any():
        kept[template.parent[lacking]] = True
    return renumbered(template.parent, kept, members)


def renumbered(parent: Ints, kept: Flags, members: Sequence[Placed]) -> tuple[Ints, list[Placed]]:
    """The forest of the kept cells, with only daughters merged into their mothers, and the pairs in it."""
    child_count = child_counts(parent, kept)
    merged = kept & (parent >= 0) & (child_count[parent] == 1)
    heads = kept & ~merged
    number = np.r_[np.where(kept, (np.cumsum(heads) - 1)[climb(np.where(merged, parent, -1))[0]], -1), -1]
    result = []
    for member in members:
        pairs = member.pairs.take(kept[member.pairs.target])
        target = number[pairs.target]
        _, first, same = np.unique(pairs.cell * len(parent) + target, return_index=True, return_inverse=True)
        alternative = np.where(number[pairs.alternative] == target, -1, number[pairs.alternative])
        pairs = replace(
            replace(pairs, target=target, alternative=alternative).take(first),
            starts=np.bincount(same, pairs.starts & ~merged[pairs.target]) > 0,
            ends=np.bincount(same, pairs.ends & (child_count[pairs.target] > 1)) > 0,
        )
        result.append(Placed(member.tree, pairs))
    return number[parent[heads]], result


def average(parent: Ints, members: Sequence[Placed]) -> Tree:
    """The mean embryo with a given forest. Each of its cells must be in some pair, or above one that is."""
    count = len(parent)
    birth, end = _lifetimes(parent, members)
    names = _elected(count, [one.pairs for one in members], [one.tree.name for one in members])
    deaths = sum(np.bincount(one.pairs.target, one.tree.dies[one.pairs.cell] - 0.5, count) for one in members)
    dies = (deaths > 0) & (child_counts(parent) == 0)
    error_cost = max(one.tree.error_cost for one in members) + np.log(len(members))
    template = Tree(parent, birth, end, np.zeros((count, SAMPLES, 3)), names, dies, error_cost)
    total = np.zeros((4, SAMPLES * count))
    for member in members:
        target = member.pairs.target
        time, seen = member_times(member, template, np.arange(len(target)), template.times.T[:, target])
        place, weight = member.tree.at(member.pairs.cell, time), np.where(seen, 1, p.TINY)
        sample = (target * SAMPLES + np.arange(SAMPLES)[:, None]).ravel()
        for row, values in zip(
            total, (*(place[..., axis] * weight for axis in range(3)), weight), strict=True
        ):
            row += np.bincount(sample, values.ravel(), len(row))
    with np.errstate(invalid="ignore"):
        path = (total[:3] / total[3]).T.copy().reshape(count, SAMPLES, 3)
    while (unseen := np.isnan(path[:, 0, 0]) & ~np.isnan(path[template.daughters[:, 0], 0, 0])).any():
        path[unseen] = path[template.daughters[unseen, 0], :1]
    return replace(template, path=path)


def member_times(member: Placed, template: Tree, pair: Ints, time: Floats) -> tuple[Floats, Flags]:
    """When pairs' cells are at the point of life that their targets are at `time`, and if that is filmed."""
    start, stop, first, last = (bound[pair] for bound in member.pairs.windows(member.tree, template))
    slack = p.SIMULTANEOUS * template.cycle[member.pairs.target[pair]]
    share = np.clip((time - first) / (last - first + p.TINY), 0, 1)
    return start + share * (stop - start), (first - slack <= time) & (time <= last + slack)


def _lifetimes(parent: Ints, members: Sequence[Placed]) -> tuple[Floats, Floats]:
    """A cell divides at the mean time. One that does not lasts as long as it is seen, unless it is seen to go."""
    count = len(parent)
    columns = []
    for member in members:
        tree, cell = member.tree, member.pairs.cell
        goes = (tree.child_count[cell] == 0) & (tree.end[cell] < tree.whole[1])
        columns.append((member.pairs.target, member.pairs.ends, goes, tree.birth[cell], tree.end[cell]))
    target, divides, goes, births, ends = map(np.concatenate, zip(*columns, strict=True))
    first, last = (np.nan_to_num(means(target, times, count)) for times in (births, ends))
    cycle = np.maximum(cycle_length(parent, first, last, (first + last) / 2), last - first)
    divides[divides] = typical(target[divides], ends[divides], cycle[target[divides]])
    birth, end = np.full(count, np.inf), np.full(count, -np.inf)
    np.minimum.at(birth, target, births)
    np.maximum.at(end, target, ends)
    lost = means(target, goes * 1.0, count) >= p.LOST_SHARE
    end[lost] = means(target[goes], ends[goes], count)[lost]

    levels = levels_of(parent)[1:]
    division = np.full(count, np.inf)  # failing a matched division, when a daughter is first seen
    for level in reversed(levels):
        np.minimum.at(division, parent[level], birth[level])
        birth = np.where(np.isinf(birth), division, birth)
    mean = means(target[divides], ends[divides], count)
    end = np.where(np.isinf(division), end, np.where(np.isnan(mean), division, mean))
    end = np.maximum(end, np.where(parent < 0, birth, end))
    for level in levels:
        birth[level] = end[parent[level]]
        end[level] = np.maximum(end[level], birth[level])
    return birth, end


def _elected(count: int, pairs: Sequence[Pairs], names: Sequence[Ints]) -> Ints:
    """The template cells' names, by the vote of the cells that are matched to them."""
    # A track that runs through a missed division could bear either cell's name.
    weights = [one.probability * ((np.bincount(one.cell)[one.cell] == 1) + p.LEAST_LISTED) for one in pairs]
    votes = [own[one.cell] for one, own in zip(pairs, names, strict=True)]
    return elect(count, *map(np.concatenate, ([one.target for one in pairs], votes, weights)))


def graft(parent: Ints, members: Sequence[Placed]) -> tuple[Ints, list[Placed]]:
    """Add what the embryos have and the forest lacks: later and earlier stages, and missing branches.

    Each place takes one embryo's branch. The next round matches the others to it, or prunes it again.
    """
    child_count = child_counts(parent)
    donors = [_Donor(member, parent, child_count) for member in members]
    grown = parent.tolist()
    max(donors, key=lambda donor: donor.size[donor.roots].sum()).give_roots(grown)

    offers = defaultdict(list)
    for donor in donors:
        for cell in donor.offers.tolist():
            offers[int(donor.last[cell])].append((donor, cell))
    filmed = np.array([member.tree.whole for member in members])
    later = np.full(len(parent), -1)  # the second half of each template cell that a new division cuts
    for site, offered in offers.items():
        donor, cell = max(offered, key=lambda offer: offer[0].size[offer[1]])
        time = donor.member.tree.end[cell]
        watching = np.count_nonzero((filmed[:, 0] < time) & (time < filmed[:, 1]))
        if child_count[site] and not credible(np.array(len(offered)), np.array(watching - len(offered))):
            continue
        if donor.goes_on[cell]:
            later[site] = len(grown)
            grown = [len(grown) if mother == site else mother for mother in grown] + [site]
            for other, own in offered:
                other.cut.append(own)
        donor.give_daughters(grown, cell, site)
    placed = [donor.placed(later) for donor in donors]
    return renumbered(np.array(grown), np.ones(len(grown), bool), placed)


class _Donor:
    """One embryo's loose cells: those without a match, and those matched to a root that lacks its mother."""

    def __init__(self, member: Placed, parent: Ints, child_count: Ints) -> None:
        self.member = member
        tree, pairs = member.tree, member.pairs
        depth = climb(parent)[1][pairs.target]
        self.first, self.last = np.full((2, len(tree) + 1), -1)  # each cell's earliest and latest target
        for found, merit in ((self.first, -depth), (self.last, depth)):
            best = best_of(pairs.cell, merit)
            found[pairs.cell[best]] = pairs.target[best]
        first, last = self.first[:-1], self.last[:-1]
        unmatched = first < 0
        self.size = np.bincount(climb(np.where(unmatched, tree.parent, -1))[0], minlength=len(tree))

        same = ~unmatched & (first == self.last[tree.parent])
        self.loose = unmatched | (parent[first] < 0) & ~same
        loose, self.goes_on = child_counts(tree.parent, self.loose), child_counts(tree.parent, same) > 0
        vacant = np.where(
            child_count[last] == 0, loose == tree.child_count, tree.child_count > child_count[last]
        )
        self.offers = np.flatnonzero(~unmatched & (loose > 0) & (self.goes_on | vacant))
        self.roots = np.flatnonzero(unmatched & (tree.parent < 0))
        self.given: list[tuple[int, int]] = []  # its cells that became template cells, with those
        self.divided: list[int] = []  # its cells whose daughters were given
        self.cut: list[int] = []  # its cells whose division cut their target in two

    def give_roots(self, grown: list[int]) -> None:
        for root in self.roots.tolist():
            self._give(grown, [root], -1)

    def give_daughters(self, grown: list[int], cell: int, site: int) -> None:
        self.divided.append(cell)
        self._give(grown, self._loose_daughters(cell), site)

    def _loose_daughters(self, cell: int) -> list[int]:
        eldest, youngest = self.member.tree.daughters[cell]
        between = np.arange(max(eldest, 0), youngest + 1)
        return between[(self.member.tree.parent[between] == cell) & self.loose[between]].tolist()

    def _give(self, grown: list[int], cells: list[int], site: int) -> None:
        waiting = [(cell, site) for cell in cells]
        while waiting:
            cell, mother = waiting.pop()
            if (root := int(self.first[cell])) < 0:
                self.given.append((cell, len(grown)))
                waiting += [(daughter, len(grown)) for daughter in self._loose_daughters(cell)]
                grown.append(mother)
            elif grown[root] < 0 and _root_of(grown, mother) != root:
                grown[root] = mother

    def placed(self, later: Ints) -> Placed:
        """Its pairs, with the cells that it gave and the halves of the cells that were cut."""
        tree, pairs = self.member.tree, self.member.pairs
        mother = tree.parent[pairs.cell]
        divided = np.isin(pairs.cell, self.divided + self.cut) & (pairs.target == self.last[pairs.cell])
        is_cut = later[pairs.target] >= 0
        after = is_cut & np.isin(mother, self.cut) & (pairs.target == self.last[mother])
        first = replace(pairs, ends=pairs.ends & ~is_cut | divided).take(~after)
        second = replace(pairs, target=later[pairs.target], starts=after).take(is_cut & ~divided)
        given = Pairs.certain(tree, *np.array(self.given, int).reshape(-1, 2).T)
        return Placed(tree, Pairs.joined(first, second, given))


def _root_of(parent: list[int], cell: int) -> int:
    while parent[cell] >= 0:
        cell = parent[cell]
    return cell


def inliers(values: Floats, plausible: float) -> Flags:
    """Which of the embryos' sizes or durations are like most. Of equal parties, the more plausible wins."""
    least, most = np.log(p.OUTLIER_FACTORS)
    apart = np.abs(np.log(values[:, None] / values))
    medoid = np.lexsort((np.abs(np.log(values / plausible)), np.minimum(apart, most).sum(axis=1).round(6)))[0]
    return apart[medoid] <= np.clip(p.OUTLIER_DEVIATIONS * np.median(apart[medoid]), least, most)


def mean_size(sizes: Mapping[str, float], radius: float) -> tuple[float, dict[str, str]]:
    """The mean of some embryos' sizes, as multiples of a template of this radius, and a note on each outlier."""
    values = np.array([*sizes.values()])
    usual = inliers(values * radius, p.TYPICAL_RADIUS)
    mean = float(values[usual].mean())
    note = "It is {:.3g} times the size of the others, and did not count for size. Check its units."
    return mean, {
        name: note.format(sizes[name] / mean) for name, kept in zip(sizes, usual, strict=True) if not kept
    }


def typical(cell: Ints, time: Floats, cycle: Floats) -> Flags:
    """Which of the embryos' times for some cells are near enough to their median to be averaged.

    Args:
        cycle: For each time, the length of that cell's cycle.
    """
    order = np.lexsort((time, cell))
    first, stop = (np.searchsorted(cell[order], cell, side) for side in ("left", "right"))
    lower, upper = time[order][(first + stop - 1) // 2], time[order][(first + stop) // 2]
    return np.abs(time - np.clip(time, lower, upper)) <= p.OUTLYING_TIME * cycle
