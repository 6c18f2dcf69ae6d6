"""The `pool` command."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embryodb.atlas import AtlasLike, transaction
from embryodb.commands.pool.writing import write_pool
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.core.options import several
from embryodb.core.text import counted
from embryodb.pooling.canonical import CELL_VOLUME, Pooled
from embryodb.pooling.earlier import Earlier
from embryodb.pooling.fixed import pool_fixed
from embryodb.pooling.live import Options, pool_live
from embryodb.pooling.time import Method, Timing
from embryodb.store.members import read_members
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import Specimen, read_lineage, read_specimen


@dataclass(frozen=True)
class PoolReport:
    name: str
    cells: int
    frames: int
    members: list[str]
    compared: list[str]
    mirrored: list[str]
    refused: dict[str, str]  # with the reason
    name_conflicts: int

    def __str__(self) -> str:
        lines = [
            f"Pooled {counted(len(self.members), 'embryo')} into {self.name!r}: "
            f"{counted(self.cells, 'cell')} in {counted(self.frames, 'frame')}."
        ]
        lines += [f"{name} was matched but not averaged; see deviations()." for name in self.compared]
        lines += [
            f"{name} was mirrored, which fits clearly better. Is its z axis flipped?"
            for name in self.mirrored
        ]
        lines += [f"{name} was left out. {reason}" for name, reason in self.refused.items()]
        if self.name_conflicts:
            conflicts = counted(self.name_conflicts, "given name")
            lines.append(f"The other embryos contradict {conflicts}; see name_conflicts.")
        return "\n".join(lines)


def pool(
    atlas: AtlasLike,
    *specimens: str,
    name: str = "canonical",
    compare: Sequence[str] = (),
    time: Method = "divisions",
    temperature: float | None = None,
    q10: float | None = None,
    mirror: bool = True,
) -> PoolReport:
    """Find the same cells in several embryos, and average them into a canonical one.

    Names are not needed. Those that are given are hints, and spread to the other embryos.

    Args:
        specimens: Live ones, or fixed ones of one stage. By default, all live ones.
        name: Of the canonical specimen. One that exists is replaced.
        compare: A specimen to match but not to average, such as a mutant.
        time: How clocks are matched: a warp through the divisions, or one factor for each embryo, from
            its temperature or from the cells that it gains.
        temperature: In °C, at which canonical time is stated. By default the embryos' median.
        q10: How many times faster development is 10 °C warmer. By default it is fitted to the embryos if
            they span 2 °C, and is otherwise 2.5.
        mirror: Use, and report, an embryo's mirror image where that fits clearly better.
    """
    specimens = tuple(each for one in specimens for each in several(one))
    compare, options = several(compare), Options(time, temperature, q10, mirror)
    parameters = {"name": name, "compare": compare, "time": time, "temperature": temperature, "q10": q10}
    with transaction(atlas, "pool", {"specimens": specimens, **parameters, "mirror": mirror}) as run:
        snapshot = run.snapshot
        old = read_specimen(snapshot, name) if name in snapshot.specimens else Specimen(name, "canonical")
        if old.kind != "canonical":
            raise EmbryoDBError(f"{name!r} is a {old.kind} specimen. Give the canonical one another --name.")
        about = _chosen(snapshot, specimens, compare)
        lineages = {specimen: _read(snapshot, one) for specimen, one in about.items()}
        if next(iter(about.values())).kind == "fixed":
            if options != Options(mirror=mirror):
                raise EmbryoDBError(
                    "Fixed specimens have no clock. Leave out --time, --temperature and --q10."
                )
            pooled = pool_fixed(lineages, mirror, compare)
        else:
            timings = _timings(about, compare, options)
            earlier = _earlier(snapshot, name, about.keys() - set(compare), mirror)
            pooled = pool_live(lineages, timings, options, compare, earlier)
        write_pool(run, _described(old, pooled, about), pooled, lineages)
        conflicts = len(run.staged.read("name_conflicts", target=name, columns=["cell"]))
    fitted = pooled.members | pooled.compared
    return PoolReport(
        name=name,
        cells=len(pooled.lineage.cells),
        frames=len(pooled.lineage.frames),
        members=sorted(pooled.members),
        compared=sorted(pooled.compared),
        mirrored=sorted(specimen for specimen, member in fitted.items() if member.mirrored),
        refused=pooled.refused,
        name_conflicts=conflicts,
    )


def _chosen(snapshot: Snapshot, specimens: Sequence[str], compare: Sequence[str]) -> dict[str, Specimen]:
    about = {name: read_specimen(snapshot, name) for name in (*(specimens or snapshot.specimens), *compare)}
    if not specimens:
        about = {name: one for name, one in about.items() if one.kind == "live" or name in compare}
    if not about.keys() - set(compare):
        raise EmbryoDBError(
            f"{snapshot.root} has no live specimen to average. Import some, or name fixed specimens to pool."
        )
    kinds = {
        kind: [name for name, one in about.items() if one.kind == kind]
        for kind in ("live", "fixed", "canonical")
    }
    if kinds["canonical"]:
        raise EmbryoDBError(f"{listing(kinds['canonical'])} is a pool already. Name its embryos instead.")
    if kinds["live"] and kinds["fixed"]:
        raise EmbryoDBError(
            f"{listing(kinds['fixed'])} is fixed and {listing(kinds['live'])} is live. Pool the live ones, "
            "and `register` the fixed ones to the result."
        )
    return about


def _read(snapshot: Snapshot, about: Specimen) -> Lineage:
    """A specimen that can be pooled, with no more than pooling needs."""
    name = about.specimen
    lineage = read_lineage(snapshot, name, features=True)
    if len(lineage) < 4:
        raise EmbryoDBError(
            f"{name} has {counted(len(lineage), 'nucleus', 'nuclei')}. Segment it, or leave it out."
        )
    if about.kind == "live" and len(lineage.cells) == len(lineage):
        raise EmbryoDBError(f"{name} has no tracks. Run `track` on it, or leave it out.")
    spread = lineage.position.std(axis=0)
    if not about.space_calibrated and 0 < spread[2] < 0.3 * spread[:2].min():
        raise EmbryoDBError(
            f"{name} is in voxels, and so thin in z that they seem not to be cubes. "
            "Give their size with `annotate --voxel-size Z,Y,X`."
        )
    features = {key: values for key, values in lineage.features.items() if key == CELL_VOLUME}
    return replace(lineage, features=features, source_id=lineage.source_id if about.kind == "fixed" else None)


def _timings(about: Mapping[str, Specimen], compare: Sequence[str], options: Options) -> dict[str, Timing]:
    timings = {
        name: Timing(
            one.time_calibrated, one.time_calibrated and one.start_time is not None, one.temperature_c
        )
        for name, one in about.items()
    }
    own = {name: timing for name, timing in timings.items() if name not in compare}
    unknown = [name for name, timing in own.items() if not timing.calibrated or timing.temperature_c is None]
    asked = options.temperature_c is not None or options.q10 is not None
    if (unknown and options.time == "temperature") or (asked and len(unknown) == len(own)):
        raise EmbryoDBError(
            f"The temperature or frame interval of {listing(unknown)} is not known. "
            "Give them with `annotate --temperature C --frame-minutes M`."
        )
    return timings


def _earlier(snapshot: Snapshot, name: str, pooled: Collection[str], mirror: bool) -> Earlier | None:
    members = {
        specimen: one
        for specimen, one in read_members(snapshot, name).items()
        if specimen in pooled and (mirror or not one.mirrored)
    }
    return Earlier(read_lineage(snapshot, name, renamed=False), members) if members else None


def _described(old: Specimen, pooled: Pooled, about: Mapping[str, Specimen]) -> Specimen:
    """The canonical specimen's row. It has what its members agree on, and keeps what a user added."""
    members = [about[name] for name in pooled.members]
    species = {one.species for one in members} - {None}
    stages = [one.stage for one in members if one.stage is not None and one.kind == "fixed"]
    return replace(
        old,
        species=species.pop() if len(species) == 1 else old.species,
        temperature_c=pooled.temperature_c,
        start_time=pooled.start_time,
        stage=float(np.median(stages)) if stages else None,
        space_calibrated=pooled.lineage.space == "stated",
        time_calibrated=pooled.lineage.time_calibrated,
    )
