"""Find the correspondence between live embryos: grow a template from one, and refine it against all."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from embryodb.core.transforms import Warp
from embryodb.pooling.alignment import Alignment, improve, posed
from embryodb.pooling.consensus import Placed, average, graft, prune, renumbered
from embryodb.pooling.pose_search import LEAST_AGREEMENT, search
from embryodb.pooling.tree import Pairs, Tree

log = logging.getLogger("embryodb")
MOST_ROUNDS = 5


@dataclass
class Group:
    """Embryos that agree, by name, and their mean."""

    template: Tree
    members: dict[str, Alignment]
    refused: dict[str, float] = field(default_factory=dict)  # with their agreement; NaN if no stage is shared
    settled: frozenset[str] = frozenset()  # earlier members, if the newcomers are too few to sway them

    def admit(self, trees: Mapping[str, Tree], names: Iterable[str], mirror: bool) -> None:
        """Search for each embryo's place, and take in those that agree with the template."""
        for name in names:
            found, agrees = search(trees[name], self.template, mirror)
            if found and agrees >= LEAST_AGREEMENT:
                self.members[name] = found
                self.refused.pop(name, None)
            else:
                self.refused[name] = agrees

    def rematch(self) -> None:
        """Match the members anew, except settled ones for which the template has nothing new."""
        for name, member in self.members.items():
            if name not in self.settled or len(np.unique(member.pairs.cell)) < len(member.tree):
                self.members[name] = improve(member, self.template)

    def update(self, grow_beyond: float = np.inf) -> int:
        """Make the template anew from the members' pairs, and give its number of credible cells.

        If those are more than `grow_beyond`, it also takes on the branches that it lacks.
        """
        parent, placed = prune(
            self.template, [Placed(one.placed(), one.pairs) for one in self.members.values()]
        )
        credible = len(parent)
        if credible > grow_beyond:
            parent, placed = graft(parent, placed)
        self.template = average(parent, placed)
        for (name, member), new in zip(self.members.items(), placed, strict=True):
            self.members[name] = replace(member, pairs=new.pairs)
        return credible


def gather(trees: Mapping[str, Tree], mirror: bool = True, known: Group | None = None) -> Group:
    """The largest group of embryos that agree. The order of `trees` makes no difference.

    `known` is an earlier result, whose members have a pose and need no search.
    """
    waiting = sorted(trees, key=lambda name: _merit(trees[name]), reverse=True)
    ranked, best = waiting, None
    while waiting and (best is None or len(best.members) < len(waiting)):
        group = known or _seeded(trees[waiting[0]], waiting[0])
        if known:
            group.rematch()
            group.settled = frozenset(group.members if 5 * len(group.members) >= 4 * len(trees) else ())
        _grow(group, trees, [name for name in waiting if name not in group.members], mirror)
        waiting, known = [name for name in waiting if name not in group.members], None
        best = group if best is None or len(group.members) > len(best.members) else best
    assert best is not None
    best.members = {name: best.members[name] for name in ranked if name in best.members}
    size = 0
    while size < len(best.members):  # a template that has grown may reach the stages of those left out
        size = len(best.members)
        _refine(best)
        best.admit(trees, [name for name in ranked if name not in best.members], mirror)
    return best


def _merit(tree: Tree) -> tuple[float, ...]:
    """Prefers an embryo with many divisions and whole tracks, and breaks ties by its shape alone."""
    unbroken = tree.birth[tree.founders(tree.birth.min())] == tree.birth.min()
    breaks = np.count_nonzero((tree.parent < 0) & ~unbroken) + np.count_nonzero(
        (tree.child_count == 0) & (tree.end < tree.end.max())
    )
    divisions = np.count_nonzero(unbroken & (tree.child_count > 0))
    return float(divisions - 3 * breaks), len(tree), float(tree.path.reshape(-1, 3).var(axis=0).sum())


def _seeded(tree: Tree, name: str) -> Group:
    """A group of one. Its orphans stay out of the template, until another embryo shows where they belong."""
    span = tree.span
    cells = np.arange(len(tree))
    root = tree.founders(-np.inf)
    early = tree.birth[root] <= span[0] + 0.1 * tree.cycle[root]
    parent, placed = renumbered(tree.parent, early, [Placed(tree, Pairs.certain(tree, cells, cells))])
    seed = replace(posed(tree, Warp(span, span), np.eye(4)), pairs=placed[0].pairs)
    return Group(average(parent, placed), {name: seed})


def _grow(group: Group, trees: Mapping[str, Tree], waiting: list[str], mirror: bool) -> None:
    """Admit embryos in batches that double, so that later ones meet a better template at linear cost."""
    while waiting:
        size = max(2, len(group.members))
        log.info(
            "Searching for the poses of %d embryos; %d are pooled", len(waiting[:size]), len(group.members)
        )
        before = len(group.members)
        group.admit(trees, waiting[:size], mirror)
        waiting = waiting[size:]
        if len(group.members) > before and waiting:
            group.update(grow_beyond=0)


def _refine(group: Group) -> None:
    """Match all members to their mean until it stops growing, and once more."""
    before = 0
    for left in reversed(range(MOST_ROUNDS)):
        limit = 1.002 * before if left else np.inf
        before = group.update(limit)
        log.info("Matching %d embryos to a tree of %d cells", len(group.members), len(group.template))
        group.rematch()
        if before <= limit:
            break
    group.update()
