"""Carry on from an earlier pool: its members need no search, and its made-up names stay."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from embryodb.core.arrays import nearest
from embryodb.core.correspondence import Correspondence
from embryodb.core.lineage import Ints, Lineage, Texts
from embryodb.pooling.alignment import Alignment, posed, refit
from embryodb.pooling.consensus import elected
from embryodb.pooling.groupwise import Group
from embryodb.pooling.repair import Repaired
from embryodb.pooling.tree import Pairs, Tree, tree_of


@dataclass(frozen=True)
class Earlier:
    """The canonical embryo of an earlier pool, and how those members that are pooled again map onto it."""

    lineage: Lineage
    members: Mapping[str, Correspondence]

    def group(self, trees: Mapping[str, Tree], repaired: Mapping[str, Repaired], name: Ints) -> Group:
        """The members as they were aligned. `name` has a number for each canonical cell's given name."""
        template = tree_of(self.lineage, name[self.lineage.cell])
        return Group(
            template, {one: self._resumed(one, trees[one], repaired[one], template) for one in self.members}
        )

    def made_names(self, group: Group, repaired: Mapping[str, Repaired]) -> Texts:
        """For each cell of a new template, the name that was made up for it then, or None."""
        cells, count = self.lineage.cells, len(group.template)
        made = np.append(np.where(cells.given_name == cells.name, np.array(None), cells.name), np.array(None))
        if not (again := [one for one in group.members if one in self.members]):
            return np.full(count, None)
        votes = [self._targets(one, repaired[one]) for one in again]
        return made[elected(count, [group.members[one].pairs for one in again], votes)]

    def _targets(self, member: str, repaired: Repaired) -> Ints:
        """The best match of each repaired cell, or -1."""
        matches, cells = self.members[member].matches, repaired.lineage.cells
        target = np.full(len(repaired.original.cells), -1)
        target[matches.cell[::-1]] = matches.target[::-1]
        return target[
            repaired.original.cell[repaired.lineage.nucleus[(cells.first_row + cells.last_row) // 2]]
        ]

    def _resumed(self, member: str, tree: Tree, repaired: Repaired, template: Tree) -> Alignment:
        known, tracks, target = self.members[member], repaired.lineage, self._targets(member, repaired)
        assert known.warp
        matrices = known.matrices[np.searchsorted(repaired.original.frames, tracks.frames)]
        matrices = matrices @ np.linalg.inv(repaired.stabilisation)
        start = posed(tree, known.warp, matrices[nearest(tracks.times, tree.times)])
        pairs = Pairs.between(tree, template, target)
        return refit(replace(start, pairs=pairs, sure=float(known.matches.probability.max())), template)
