"""Pool live embryos: repair their tracks, grow a template from one and refine it against all, and fix its units."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import expit

from embryodb.core.arrays import Ints, Texts
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.geometry import moved, principal_pose
from embryodb.core.lineage import Lineage
from embryodb.core.parallel import in_processes, in_threads
from embryodb.core.transforms import Warp
from embryodb.pooling import parameters as p
from embryodb.pooling.canonical import Member, Pooled, averaged, member_of, skeleton_of
from embryodb.pooling.consensus import Placed, average, graft, mean_size, prune, renumbered
from embryodb.pooling.names import completed, numbered
from embryodb.pooling.pose_search import Alignment, improve, posed, search
from embryodb.pooling.repair import Repaired, repair
from embryodb.pooling.time import Clock, Method, Timing, by_count, by_factor, canonical_clock
from embryodb.pooling.tree import Pairs, Tree, tree_of
from embryodb.pooling.tree_matching import match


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


@dataclass(frozen=True)
class Options:
    time: Method = "divisions"
    temperature_c: float | None = None
    q10: float | None = None
    mirror: bool = True

    def __post_init__(self) -> None:
        if self.q10 is not None and not 1 <= self.q10 <= 100:
            raise EmbryoDBError(f"--q10 is a factor from 1 to 100, not {self.q10:g}.")
        if self.temperature_c is not None and not -5 <= self.temperature_c <= 60:
            raise EmbryoDBError(f"--temperature is in °C, from -5 to 60, not {self.temperature_c:g}.")


def pool_live(
    lineages: Mapping[str, Lineage],
    timings: Mapping[str, Timing] | None = None,
    options: Options = Options(),
    compare: Collection[str] = (),
) -> Pooled:
    """The canonical embryo of those `lineages` that are not in `compare`, and every one's map onto it."""
    timings = timings or {name: Timing(one.time_calibrated) for name, one in lineages.items()}
    numbers, words = numbered([lineage.cells.given_name for lineage in lineages.values()])
    processes = sum(map(len, lineages.values())) // p.NUCLEI_PER_PROCESS

    each = in_processes(
        _prepared, [*zip(lineages.values(), numbers, strict=True)], "Repairing tracks", processes
    )
    prepared = dict(zip(lineages, each, strict=True))
    own = {name: tree for name, (_, tree) in prepared.items() if name not in compare}
    group = gather(own, options.mirror, processes)
    if len(group.members) == 1 < len(own):
        raise EmbryoDBError(
            f"No two of {listing(own)} develop alike. Pool embryos of one species that share some stages, and "
            "check their voxel sizes. Match a mutant with --compare."
        )
    names = [*group.members]
    calibrated = [name for name in names if lineages[name].space == "stated"]
    notes = {name: [note] for name, note in _settle_space(group, calibrated or names).items()}
    clock = _settle_time(group, [timings[name] for name in names], options)
    for name in (names[index] for index in clock.outliers):
        notes.setdefault(name, []).append(
            f"Its cycles are {1 / group.members[name].warp.rate:.3g} times as long as the others', and did not "
            "count for time. Check its frame interval."
        )
    setters = [names[index] for index in clock.setters]
    step = float(np.median([np.median(np.diff(prepared[name][0].lineage.times)) for name in setters]))
    _end_while_whole(group)
    skeleton, cell_of = _skeleton(group, step, words)
    skeleton = replace(
        skeleton, time_calibrated=timings[setters[0]].calibrated, space="stated" if calibrated else "unknown"
    )

    onto = group.template.measured(), skeleton, cell_of

    def member(name: str) -> Member:  # in a thread, as lineages are slow to send and their arrays are long
        return member_of(lineages[name], prepared[name][0], one := group.members[name], one.pairs, *onto)

    members = dict(zip(group.members, in_threads(member, group.members, "Placing nuclei"), strict=True))
    advice = " Match a mutant with --compare."
    others: dict[str, Member | str] = {
        name: _reason(group.refused[name], advice) for name in own if name not in members
    }
    calls = [(lineages[name], *prepared[name], *onto, options.mirror) for name in compare]
    others |= zip(
        compare, in_processes(_compared, calls, "Matching compared embryos", processes), strict=True
    )
    return Pooled(
        *averaged(skeleton, [member.observation for member in members.values()]),
        members=members,
        compared={name: one for name, one in others.items() if isinstance(one, Member)},
        refused={name: one for name, one in others.items() if isinstance(one, str)},
        notes=notes,
        temperature_c=clock.temperature_c,
        start_time=float(skeleton.times[0]) if clock.from_fertilisation else None,
    )


def match_to_canonical(lineage: Lineage, canonical: Lineage, mirror: bool = True) -> Member | str:
    """A movie's map onto a canonical embryo that it is not averaged into, or why it has none."""
    (own, theirs), _ = numbered([lineage.cells.given_name, canonical.cells.given_name])
    template = tree_of(canonical, theirs[canonical.cell])
    return _compared(lineage, *_prepared(lineage, own), template, canonical, np.arange(len(template)), mirror)


def _prepared(lineage: Lineage, name: Ints) -> tuple[Repaired, Tree]:
    """The repaired tracks and their tree, from a number for each cell's name."""
    repaired = repair(lineage)
    return repaired, tree_of(repaired.lineage, name[lineage.cell[repaired.lineage.nucleus]], repaired.errors)


def _compared(
    lineage: Lineage,
    repaired: Repaired,
    tree: Tree,
    template: Tree,
    canonical: Lineage,
    cell_of: Ints,
    mirror: bool,
) -> Member | str:
    """Match an embryo that may have a phenotype: its names are followed, and a normal beginning is enough."""
    alignment, overall, anchor = search(replace(tree, name_weight=p.NAME_WEIGHT), template, mirror)
    if not alignment or not (anchor >= p.LEAST_AGREEMENT or overall >= p.LEAST_COMPARED_AGREEMENT):
        return _reason(overall)
    by_path = alignment.pairs
    if tree.name.max() >= 0:
        by_path = match(replace(alignment.placed(alignment.deformed), name_weight=0), template)[0]
    chance = expit((max(anchor, overall) - p.LEAST_AGREEMENT) / p.AGREEMENT_WIDTH)
    alignment = replace(alignment, probability=alignment.probability * chance)
    return member_of(lineage, repaired, alignment, by_path, template, canonical, cell_of)


def _reason(agreement: float, advice: str = "") -> str:
    if np.isnan(agreement):
        return "It shares no stage with the others."
    return f"Only {agreement:.0%} of its cells are like the others'. Is it another species, or mistracked?{advice}"


def _settle_space(group: Group, setters: Collection[str]) -> dict[str, str]:
    """Give the template the mean size of some members, the chirality of most, and its own axes. Notes outliers."""
    members, points = group.members, group.template.path.reshape(-1, 3)
    size, notes = mean_size(
        {name: 1 / members[name].scale for name in setters}, np.sqrt(points.var(axis=0).sum())
    )
    flip = 2 * sum(member.mirrored for member in members.values()) > len(members)
    matrix = principal_pose(points, size, flip)
    for name, one in members.items():
        members[name] = replace(one, rigid=moved(matrix, one.rigid), mirrored=one.mirrored != flip)
    return notes


def _settle_time(group: Group, timings: list[Timing], options: Options) -> Clock:
    """Put the members on the canonical clock, by the method asked for, and average them again."""
    members, cycle = list(group.members.values()), float(np.median(group.template.cycle))
    clock = canonical_clock([one.warp for one in members], timings, cycle, options.temperature_c, options.q10)
    warps = [Warp(one.warp.time, clock.warp(one.warp.target)) for one in members]
    usual = [index for index in range(len(members)) if index not in clock.outliers]
    if options.time == "temperature":
        for index in usual:
            tree = members[index].tree
            warps[index] = by_factor(
                warps[index], clock.factor[index], timings[index], tree.end[tree.child_count > 0]
            )
    elif options.time == "count":
        trees, setters = [members[index].tree for index in usual], [*map(usual.index, clock.setters)]
        if not (stretches := by_count(trees, [warps[index] for index in usual], setters)):
            raise EmbryoDBError(
                "--time count needs a stage that all embryos show and grow from. Leave it out."
            )
        for index, stretch in zip(usual, stretches, strict=True):
            warps[index] = stretch
    origin = 0 if clock.from_fertilisation else min(warp.target[0] for warp in warps)
    for name, warp in zip(group.members, warps, strict=True):
        group.members[name] = replace(group.members[name], warp=Warp(warp.time, warp.target - origin))
    group.average(group.template.parent, group.placed())
    return clock


def _end_while_whole(group: Group) -> None:
    """Cut the template where it stops being a whole embryo, as when only a few clones are followed further."""
    template, end = group.template, group.template.whole[1]
    if end < template.end.max():
        group.average(*renumbered(template.parent, template.birth <= end, group.placed()))
        group.template = group.template.until(end)


def _skeleton(group: Group, step: float, words: Texts) -> tuple[Lineage, Ints]:
    """`skeleton_of` the template, with its names. A leaf is lost only if some embryo goes on without it."""
    template = group.template
    skeleton, cell_of = skeleton_of(template, step)
    outlived = np.zeros(len(template), bool)
    for one in group.placed():
        ends = np.full(len(template), np.nan)
        np.fmax.at(ends, one.pairs.target, one.tree.end[one.pairs.cell])
        outlived |= np.maximum(ends, template.end) < one.tree.whole[1]
    by_cell, cells = np.argsort(cell_of), skeleton.cells
    given = words[template.name][by_cell]
    fate = np.where((cells.fate == "loss") & ~outlived[by_cell], "end", cells.fate)
    cells = replace(cells, fate=fate, given_name=given, name=completed(cells.parent, given, reserved=words))
    return replace(skeleton, cells=cells), cell_of
