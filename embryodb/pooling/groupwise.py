"""Groupwise alignment of live embryos: grow a template from one, and refine it against all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from embryodb.core.lineage import Ints
from embryodb.core.parallel import in_processes
from embryodb.core.transforms import Warp
from embryodb.pooling import parameters as p
from embryodb.pooling.alignment import Alignment, improve, posed
from embryodb.pooling.consensus import Placed, average, graft, prune, renumbered
from embryodb.pooling.pose_search import search
from embryodb.pooling.tree import Pairs, Tree


@dataclass
class Group:
    """Embryos that agree, by name, and their mean."""

    template: Tree
    members: dict[str, Alignment]
    refused: dict[str, float] = field(default_factory=dict)  # with their agreement; NaN if no stage is shared
    processes: int = 1  # the most that share the work
    mature: bool = False  # whether the template is the mean of many
    settled: set[str] = field(default_factory=set)  # the members that were last matched to such a one

    def admit(self, trees: Mapping[str, Tree], names: Sequence[str], mirror: bool) -> None:
        """Search for each embryo's place, and take in those that agree with the template."""
        calls = [(trees[name], self.template.measured(), mirror) for name in names]
        results = in_processes(search, calls, "Searching for poses", self.processes)
        for name, (found, agrees, _) in zip(names, results, strict=True):
            if found and agrees >= p.LEAST_AGREEMENT:
                self._take({name: found})
                self.refused.pop(name, None)
            else:
                self.refused[name] = agrees

    def rematch(self) -> None:
        """Match those that met a young template or have cells for which it may now have a place."""
        due = {
            name: one
            for name, one in self.members.items()
            if name not in self.settled or np.not_equal(*one.pairs.unmatched(one.tree, self.template)).any()
        }
        calls = [(one, self.template.measured()) for one in due.values()]
        matched = in_processes(improve, calls, "Matching embryos", self.processes)
        self._take(dict(zip(due, matched, strict=True)))

    def _take(self, matched: Mapping[str, Alignment]) -> None:
        self.members |= matched
        self.settled |= set(matched if self.mature else ())

    def update(self, grow_beyond: float = np.inf) -> int:
        """Make the template anew from the members' pairs, and give its number of credible cells.

        If those are more than `grow_beyond`, it also takes on the branches that it lacks.
        """
        parent, placed = prune(self.template, self.placed())
        credible = len(parent)
        if credible > grow_beyond:
            parent, placed = graft(parent, placed)
        self.average(parent, placed)
        return credible

    def placed(self) -> list[Placed]:
        return [Placed(one.placed(), one.pairs) for one in self.members.values()]

    def average(self, parent: Ints, placed: Sequence[Placed]) -> None:
        """Take the mean with this forest as the template, and these pairs as the members'."""
        self.template, self.mature = average(parent, placed), len(placed) >= p.MATURE
        for (name, member), new in zip(self.members.items(), placed, strict=True):
            self.members[name] = replace(member, pairs=new.pairs)


def gather(trees: Mapping[str, Tree], mirror: bool = True, processes: int = 1) -> Group:
    """The largest group of embryos that agree. Their order and their names make no difference."""
    waiting = sorted(trees, key=lambda name: _merit(trees[name]), reverse=True)
    ranked, best = waiting, None
    while waiting and (best is None or len(best.members) < len(waiting)):
        group = replace(_seeded(trees[waiting[0]], waiting[0]), processes=processes)
        _grow(group, trees, [name for name in waiting if name not in group.members], mirror)
        waiting = [name for name in waiting if name not in group.members]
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
    return (
        float(divisions - p.BREAK_DIVISIONS * breaks),
        len(tree),
        float(tree.path.reshape(-1, 3).var(axis=0).sum()),
    )


def _seeded(tree: Tree, name: str) -> Group:
    """A group of one. Its orphans stay out of the template, until another embryo shows where they belong."""
    span = tree.span
    cells = np.arange(len(tree))
    root = tree.founders(-np.inf)
    early = tree.birth[root] <= span[0] + p.FOUNDER_START * tree.cycle[root]
    parent, placed = renumbered(tree.parent, early, [Placed(tree, Pairs.certain(tree, cells, cells))])
    seed = replace(posed(tree, Warp(span, span), np.eye(4)), pairs=placed[0].pairs)
    return Group(average(parent, placed), {name: seed})


def _grow(group: Group, trees: Mapping[str, Tree], waiting: list[str], mirror: bool) -> None:
    """Admit embryos in batches that double, so that later ones meet a better template, until that is mature."""
    while waiting:
        size = len(waiting) if group.mature else max(2, len(group.members))
        before = len(group.members)
        group.admit(trees, waiting[:size], mirror)
        waiting = waiting[size:]
        if len(group.members) > before and waiting:
            roots = np.count_nonzero(group.template.parent < 0)
            group.update(grow_beyond=0)
            if np.count_nonzero(group.template.parent < 0) < roots:
                group.rematch()  # or a second member would graft the same early stages again


def _refine(group: Group) -> None:
    """Match all members to their mean until it stops growing, and once more."""
    before = 0
    for left in reversed(range(p.MOST_ROUNDS)):
        limit = p.LEAST_GROWTH * before if left else np.inf
        before = group.update(limit)
        group.rematch()
        if before <= limit:
            break
    group.update()
