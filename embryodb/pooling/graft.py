"""Add to a template what its embryos have and it lacks: later and earlier stages, and missing branches.

Each place takes one embryo's branch. The next round matches the others to it, or prunes it again.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from embryodb.core.arrays import best_of
from embryodb.core.forest import child_counts, climb
from embryodb.core.lineage import Ints
from embryodb.pooling.consensus import Placed, credible, renumbered
from embryodb.pooling.tree import Pairs


def graft(parent: Ints, members: Sequence[Placed]) -> tuple[Ints, list[Placed]]:
    """The grown forest, and the pairs in it."""
    brood = child_counts(parent)
    donors = [_Donor(member, parent, brood) for member in members]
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
        if brood[site] and not credible(np.array(len(offered)), np.array(watching - len(offered))):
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

    def __init__(self, member: Placed, parent: Ints, brood: Ints) -> None:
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
        room = np.where(brood[last] == 0, loose == tree.brood, tree.brood > brood[last])
        self.offers = np.flatnonzero(~unmatched & (loose > 0) & (self.goes_on | room))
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
