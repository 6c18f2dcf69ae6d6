"""The `pool` command."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from embryodb.atlas import AtlasLike, transaction
from embryodb.commands.pool.writing import MIRROR_NOTE, sources, write_pool
from embryodb.core.arrays import Floats
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.core.options import require_choice, several
from embryodb.core.parallel import stream
from embryodb.core.report import Record, Report
from embryodb.core.text import counted
from embryodb.pooling.canonical import CELL_VOLUME, Pooled
from embryodb.pooling.fixed import pool_fixed
from embryodb.pooling.live import Options, pool_live
from embryodb.pooling.parameters import FEWEST_SHARED
from embryodb.pooling.time import Method, Timing
from embryodb.spec import Key
from embryodb.store.choices import Role, all_choices, choices, remember, roles, settle
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import Specimen, read_lineage, read_specimen
from embryodb.store.transaction import Transaction

Auto = Literal["auto"]
Mirror = Literal["auto", "no"]
THINNEST = 0.3  # of its extent in x and y: an embryo in voxels that is thinner in z has no cubic voxels


@dataclass(frozen=True)
class PoolReport(Report):
    name: str
    cells: int
    frames: int
    members: list[str]
    compared: list[str]
    mirrored: list[str]
    refused: dict[str, str]  # with the reason
    outliers: dict[str, str]  # members whose size, clock or cycles were kept out of the means, with a note
    name_conflicts: int

    def records(self) -> list[Record]:
        roles = {"member": self.members, "compared": self.compared, "left out": list(self.refused)}
        notes = self.outliers | self.refused
        return [
            {"specimen": name, "role": role, "mirrored": name in self.mirrored, "note": notes.get(name)}
            for role, names in roles.items()
            for name in names
        ]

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
        lines += [f"{name} is an outlier. {note}" for name, note in self.outliers.items()]
        lines += [f"{name} was left out. {reason}" for name, reason in self.refused.items()]
        if self.name_conflicts:
            conflicts = counted(self.name_conflicts, "given name")
            lines.append(f"The other embryos contradict {conflicts}; see name_conflicts.")
        return "\n".join(lines)


def pool(
    atlas: AtlasLike,
    *specimens: str | Sequence[str],
    name: str = "canonical",
    compare: str | Sequence[str] = (),
    time: Method | None = None,
    temperature: float | Auto | None = None,
    q10: float | Auto | None = None,
    mirror: bool | Mirror | None = None,
) -> PoolReport:
    """Find the same cells in several embryos, and average them into a canonical one.

    Names are not needed. Those that are given spread to the other embryos. Each specimen's role, and the options,
    are remembered for the next pool of this name.

    Args:
        specimens: The members: live ones, or fixed ones of one stage. By default the earlier members, and every
            live specimen that has no role yet.
        name: Of the canonical specimen. One that exists is replaced.
        compare: A specimen to match but not to average, such as a mutant. Its given names are followed.
        time: How clocks are matched: a warp through the divisions (the default), or one factor for each embryo,
            from its temperature or from the cells that it gains.
        temperature: In °C, at which canonical time is stated. `auto`, the default, is the embryos' median.
        q10: How many times faster development is 10 °C warmer. With `auto`, the default, it is fitted to the
            embryos if they span 2 °C, and is otherwise 2.5.
        mirror: Use, and report, an embryo's mirror image where that fits clearly better. This is the default.
    """
    members, compare = several(specimens), several(compare)
    if time is not None:
        require_choice("--time", time, Method)
    if isinstance(mirror, str):  # as `register` spells it
        require_choice("--mirror", mirror, Mirror)
        mirror = mirror == "auto"
    given = {"time": time, "temperature": temperature, "q10": q10, "mirror": mirror}
    with transaction(atlas, "pool", {"specimens": members, "name": name, "compare": compare, **given}) as run:
        snapshot = run.snapshot
        name = snapshot.specimen(name)
        if name in snapshot.specimens and (kind := read_specimen(snapshot, name).kind) != "canonical":
            raise EmbryoDBError(f"{name!r} is a {kind} specimen. Give the canonical one another --name.")
        about, compared, skipped = settle_roles(run, name, members, compare)
        options = Options(
            settle(run, name, "time", time, "divisions"),
            _number(run, name, "temperature", temperature),
            _number(run, name, "q10", q10),
            settle(run, name, "mirror", mirror, True),
        )
        if not run.is_current(
            Key("cells", name), sources(name, *about), vars(options) | {"compare": compared}
        ):
            lineages = dict(zip(about, stream(partial(read_member, snapshot), about.values()), strict=True))
            if next(iter(about.values())).kind == "live":
                with threadpool_limits(1):  # or the last digits would depend on the number of cores
                    pooled = pool_live(lineages, _timings(about, compared, options), options, compared)
            elif time in (None, "divisions") and {temperature, q10} <= {None, "auto"}:
                pooled = pool_fixed(lineages, options.mirror, compared)
            else:
                raise EmbryoDBError(
                    "Fixed specimens have no clock. Leave out --time, --temperature and --q10."
                )
            write_pool(run, _described(name, pooled, about), pooled, lineages)
        return _report(run.staged, name, list(about), compared, skipped)


def _number(run: Transaction, name: str, option: str, given: float | Auto | None) -> float | None:
    """A remembered option, which `auto` forgets."""
    if given == "auto":
        remember(run, name, option, None)
        return None
    if isinstance(given, str):
        raise EmbryoDBError(f"--{option} is a number or auto, not {given!r}.")
    return settle(run, name, option, None if given is None else float(given), None)


def _report(
    snapshot: Snapshot, name: str, chosen: list[str], compared: list[str], skipped: list[str]
) -> PoolReport:
    rows = [row for one in chosen for row in snapshot.read("registrations", one, target=name).to_pylist()]
    fitted = [row["specimen"] for row in rows if row["status"] == "ok"]
    notes = {row["specimen"]: (row["note"] or "").removeprefix(MIRROR_NOTE).strip() for row in rows}
    return PoolReport(
        name=name,
        cells=snapshot.parts("cells", name)[0]["rows"],
        frames=snapshot.parts("frames", name)[0]["rows"],
        members=[one for one in fitted if one not in compared],
        compared=[one for one in fitted if one in compared],
        mirrored=[row["specimen"] for row in rows if row["mirrored"]],
        refused={one: note for one, note in notes.items() if one not in fitted}
        | dict.fromkeys(skipped, "It has no positions; `compare` can use its names."),
        outliers={one: notes[one] for one in fitted if notes[one]},
        name_conflicts=snapshot.row_count("name_conflicts", target=name),
    )


def read_member(snapshot: Snapshot, about: Specimen) -> Lineage:
    """A specimen that can be pooled or matched, with no more than pooling needs."""
    name = about.specimen
    lineage = read_lineage(snapshot, name, features=True)
    if len(lineage) < FEWEST_SHARED:
        raise EmbryoDBError(
            f"{name} has {counted(len(lineage), 'nucleus', 'nuclei')}. Segment it, or leave it out."
        )
    lineage.require_positions(name, "pool")
    if about.kind == "live" and len(lineage.cells) == len(lineage):
        raise EmbryoDBError(f"{name} has no tracks. Run `track` on it, or leave it out.")
    spread = np.zeros(3) if about.space_calibrated else lineage.position.std(axis=0)
    if 0 < spread[2] < THINNEST * spread[:2].min():
        raise EmbryoDBError(
            f"{name} is in voxels, and so thin in z that they seem not to be cubes. "
            "Give their size with `annotate --voxel-size Z,Y,X`."
        )
    return replace(
        lineage,
        volume=_volumes(lineage),
        features={key: values for key, values in lineage.features.items() if key == CELL_VOLUME},
        source_id=lineage.source_id if about.kind == "fixed" else None,
    )


def _volumes(lineage: Lineage) -> Floats | None:
    """The nuclei's measured volumes, or else those of balls of their radii, unless that is one setting for all."""
    radii = lineage.features.get("radius")
    if lineage.volume is not None or radii is None or not pa.types.is_floating(radii.type):
        return lineage.volume
    radius = radii.to_numpy(zero_copy_only=False)
    if len(np.unique(radius[radius > 0])) < 2:
        return None
    return np.where(radius > 0, np.pi * radius**2 * (1 if lineage.is_flat else 4 / 3 * radius), np.nan)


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


def _described(name: str, pooled: Pooled, about: Mapping[str, Specimen]) -> Specimen:
    """The canonical specimen's row, with what its members agree on."""
    members = [about[one] for one in pooled.members]
    species = {one.species for one in members} - {None}
    stages = [one.stage for one in members if one.stage is not None and one.kind == "fixed"]
    return Specimen(
        name,
        "canonical",
        species=species.pop() if len(species) == 1 else None,
        temperature_c=pooled.temperature_c,
        start_time=pooled.start_time,
        stage=float(np.median(stages)) if stages else None,
        space_calibrated=pooled.lineage.space == "stated",
        time_calibrated=pooled.lineage.time_calibrated,
    )


def settle_roles(
    run: Transaction, name: str, members: Sequence[str], compare: Sequence[str]
) -> tuple[dict[str, Specimen], list[str], list[str]]:
    """Remember the roles that were asked for, and keep the others.

    Gives the specimens to read, in order of name; those of them that are only compared; and the specimens that
    would have been added if they had positions.
    """
    snapshot = run.snapshot
    about = {one: read_specimen(snapshot, one) for one in sorted(snapshot.specimens)}
    members, compare = ([snapshot.require(one) for one in names] for names in (members, compare))
    earlier = choices(snapshot, "role", name)
    inherited, apart = ({}, set()) if members else _from_other_pools(snapshot, name)
    role: dict[str, str] = {**inherited, **roles(snapshot, name)}
    role |= dict.fromkeys(members, "member") | dict.fromkeys(compare, "compared")
    named = [*members, *compare]
    if pools := [one for one in named if about[one].kind == "canonical"]:
        raise EmbryoDBError(f"{listing(pools)} is a pool already. Name its embryos instead.")
    fixed, live = ([one for one in named if about[one].kind == kind] for kind in ("fixed", "live"))
    before = {about[one].kind for one in earlier if one in about and role[one] == "member"}
    kind = "fixed" if (not live if members else before == {"fixed"}) else "live"
    if misfits := fixed if kind == "live" else live:
        raise EmbryoDBError(
            f"{listing(misfits)} cannot be pooled with {kind} specimens. Pool the live ones, "
            "and `register` the fixed ones to the result."
        )

    def is_wanted(one: str) -> bool:
        if one in named or (role.get(one) == "compared" and (kind == "live" or one in earlier)):
            return True
        return (kind == "live" and role.get(one) == "control") or (
            not members and (one in earlier or (kind == "live" and (one in role or one not in apart)))
        )

    wanted = [one for one in about if about[one].kind == kind and is_wanted(one)]
    skipped = [one for one in wanted if one not in named and not _has_positions(snapshot, one)]
    chosen = {one: about[one] for one in wanted if one not in skipped}
    compared = [one for one in chosen if role.get(one, "member") != "member"]
    if len(compared) == len(chosen):
        lacking = f" {listing(skipped)} has no positions." if skipped else ""
        raise EmbryoDBError(
            f"{snapshot.root} has no live specimen to average.{lacking} Import some, or name fixed specimens to pool."
        )
    for one in sorted(earlier.keys() | chosen.keys()):
        now = role.get(one, "member") if one in chosen else None
        if now != "control":
            remember(run, one, "role", now, name)
    return chosen, compared, skipped


def _from_other_pools(snapshot: Snapshot, name: str) -> tuple[dict[str, Role], set[str]]:
    """What other pools say of a specimen that has no role in this one.

    Gives the roles that they hand on, and the members of those that are of other embryos than this one.
    """
    pools: dict[str, dict[str, Role]] = defaultdict(dict)
    for key, role in all_choices(snapshot, option="role").items():
        if key.target:
            pools[key.target][str(key.specimen)] = role
    own = {one for one, role in pools.pop(name, {}).items() if role == "member"}
    inherited: dict[str, Role] = {}
    apart: set[str] = set()
    for other in pools.values():
        if own and not any(other.get(one) == "member" for one in own):
            apart |= other.keys()
        else:
            inherited |= {one: role for one, role in other.items() if inherited.get(one) != "compared"}
    return inherited, apart


def _has_positions(snapshot: Snapshot, specimen: str) -> bool:
    return not snapshot.read("nuclei", specimen, columns=["x"])["x"].null_count
