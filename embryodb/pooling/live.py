"""Pool live embryos: mend their tracks, find the correspondence, fix the units, and average."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.geometry import moved
from embryodb.core.lineage import Lineage
from embryodb.core.options import require_choice
from embryodb.core.transforms import Warp
from embryodb.pooling import time as clock
from embryodb.pooling.alignment import principal_pose
from embryodb.pooling.canonical import Pooled, averaged, member_of, skeleton_of
from embryodb.pooling.consensus import Placed, average
from embryodb.pooling.earlier import Earlier
from embryodb.pooling.groupwise import Group, gather
from embryodb.pooling.names import completed, numbered
from embryodb.pooling.pose_search import LEAST_AGREEMENT, search
from embryodb.pooling.repair import repair
from embryodb.pooling.tree import tree_of

LEAST_TO_COMPARE = 2 / 3 * LEAST_AGREEMENT  # a mutant may be less like the others than a member must


@dataclass(frozen=True)
class Options:
    time: clock.Method = "divisions"
    temperature_c: float | None = None
    q10: float | None = None
    mirror: bool = True

    def __post_init__(self) -> None:
        require_choice("--time", self.time, clock.Method)
        if self.q10 is not None and not 1 <= self.q10 <= 100:
            raise EmbryoDBError(f"--q10 is a factor from 1 to 100, not {self.q10:g}.")
        if self.temperature_c is not None and not -5 <= self.temperature_c <= 60:
            raise EmbryoDBError(f"--temperature is in °C, from -5 to 60, not {self.temperature_c:g}.")


def pool_live(
    lineages: Mapping[str, Lineage],
    timings: Mapping[str, clock.Timing] | None = None,
    options: Options = Options(),
    compare: Collection[str] = (),
    earlier: Earlier | None = None,
) -> Pooled:
    """The canonical embryo of those `lineages` that are not in `compare`, and every one's map onto it."""
    timings = timings or {name: clock.Timing(one.time_calibrated) for name, one in lineages.items()}
    given = [one.cells.given_name for one in (*lineages.values(), *([earlier.lineage] if earlier else []))]
    numbers, words = numbered(given)
    repaired = {name: repair(lineage) for name, lineage in lineages.items()}
    trees = {
        name: tree_of(repaired[name].lineage, number[lineage.cell[repaired[name].lineage.nucleus]])
        for (name, lineage), number in zip(lineages.items(), numbers, strict=False)
    }
    averaged_trees = {name: tree for name, tree in trees.items() if name not in compare}
    known = earlier.group(trees, repaired, numbers[-1]) if earlier else None
    group = gather(averaged_trees, options.mirror, known)
    if len(group.members) == 1 < len(averaged_trees):
        raise EmbryoDBError(
            f"No two of {listing(averaged_trees)} develop alike. Pool embryos of one species that share "
            "some stages, and check their voxel sizes."
        )
    calibrated = {name for name in group.members if lineages[name].space == "stated"}
    _settle_space(group, calibrated or group.members)
    timed = _settle_time(group, [timings[name] for name in group.members], options)
    setters = [[*group.members][index] for index in timed.setters]
    step = float(np.median([np.median(np.diff(repaired[name].lineage.times)) for name in setters]))

    skeleton, cell_of = skeleton_of(group.template, step)
    by_cell = np.argsort(cell_of)
    own = words[group.template.name][by_cell]
    made = earlier.made_names(group, repaired)[by_cell] if earlier else np.full(len(own), None)
    cells = replace(skeleton.cells, given_name=own, name=completed(skeleton.cells.parent, own, made, words))
    skeleton = replace(skeleton, cells=cells, time_calibrated=timings[setters[0]].calibrated)
    skeleton = replace(skeleton, space="stated" if calibrated else "unknown")
    found = dict(group.members)
    for name in compare:
        alignment, group.refused[name] = search(trees[name], group.template, options.mirror)
        if alignment and group.refused[name] >= LEAST_TO_COMPARE:
            found[name] = alignment
    fitted = {
        name: member_of(repaired[name], alignment, group.template, skeleton, cell_of)
        for name, alignment in found.items()
    }
    members = {name: fitted.pop(name) for name in group.members}
    return Pooled(
        *averaged(skeleton, [member.observation for member in members.values()]),
        members=members,
        compared=fitted,
        refused={name: _reason(group.refused[name]) for name in lineages if name not in found},
        temperature_c=timed.temperature_c,
        start_time=float(skeleton.times[0]) if timed.from_fertilisation else None,
    )


def _reason(agreement: float) -> str:
    if np.isnan(agreement):
        return "It shares no stage with the others."
    return f"Only {agreement:.0%} of its cells are like the others'. Is it another species, or mistracked?"


def _settle_space(group: Group, setters: Collection[str]) -> None:
    """Give the template the mean size of some members, the hand of most, and its own axes."""
    members = group.members
    size = float(np.mean([1 / members[name].scale for name in setters]))
    flip = 2 * sum(member.mirrored for member in members.values()) > len(members)
    matrix = principal_pose(group.template.path.reshape(-1, 3), size, flip)
    for name, one in members.items():
        members[name] = replace(one, rigid=moved(matrix, one.rigid), mirrored=one.mirrored != flip)


def _settle_time(group: Group, timings: list[clock.Timing], options: Options) -> clock.Clock:
    """Put the members on the canonical clock, by the method asked for, and average them again."""
    members = list(group.members.values())
    timed = clock.canonical_clock([one.warp for one in members], timings, options.temperature_c, options.q10)
    warps = [Warp(one.warp.time, timed.gauge(one.warp.target)) for one in members]
    if options.time == "temperature":
        warps = [
            clock.by_factor(warp, factor, timing, one.tree.end[one.tree.child_count > 0])
            for warp, factor, timing, one in zip(warps, timed.factor, timings, members, strict=True)
        ]
    elif options.time == "count":
        warps = clock.by_count([one.tree for one in members], warps, timed.setters) or []
        if not warps:
            raise EmbryoDBError(
                "--time count needs a stage that all embryos show and grow from. Leave it out."
            )
    origin = 0 if timed.from_fertilisation else min(warp.target[0] for warp in warps)
    for name, warp in zip(group.members, warps, strict=True):
        group.members[name] = replace(group.members[name], warp=Warp(warp.time, warp.target - origin))
    placed = [Placed(one.placed(), one.pairs) for one in group.members.values()]
    group.template = average(group.template.parent, placed)
    return timed
