"""Stage the tables of a pool, and turn them onto its anatomical axes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.arrays import Floats, Texts, nearest
from embryodb.core.geometry import moved
from embryodb.core.lineage import Lineage
from embryodb.core.statistics import median
from embryodb.core.text import counted
from embryodb.pooling.axes import anatomical_axes
from embryodb.pooling.canonical import CELL_VOLUME, Member, Pooled, displacement
from embryodb.pooling.consensus import typical
from embryodb.pooling.names import completed, conflicts
from embryodb.registration.transforms import Transform, followed_by
from embryodb.spec import IMAGES, Key
from embryodb.spec.tables.curation import SIDES
from embryodb.store.anchors import earlier_names
from embryodb.store.choices import choice_key
from embryodb.store.curation import curated_cells
from embryodb.store.matches import apply_curated_matches, read_warp
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import Specimen, lineage_keys, read_lineage, write_lineage, write_specimen
from embryodb.store.transaction import Transaction

METHOD = "pool"
MIRROR_NOTE = "Its mirror image fits clearly better, and was used."
MAPPING_TABLES = (
    "transforms",
    "time_warps",
    "matches",
    "cell_names",
    "members",
    "member_cells",
    "name_conflicts",
)


def write_pool(run: Transaction, about: Specimen, pooled: Pooled, lineages: Mapping[str, Lineage]) -> None:
    """Write the canonical specimen, and every specimen's map onto it."""
    name, lineage = about.specimen, pooled.lineage
    targets = {one: member.matches.best(len(lineages[one].cells)) for one, member in pooled.members.items()}
    reserved = [given for one in targets for given in lineages[one].cells.given_name]
    cells = lineage.cells
    names = completed(
        cells.parent, cells.given_name, reserved=reserved, earlier=earlier_names(run.snapshot, name, targets)
    )
    # A nucleus's source id means the same after the next pool, as far as the frames do.
    frames = pa.array(lineage.frame).cast(pa.string())
    ids = pc.binary_join_element_wise(pa.array(names, pa.string()).take(lineage.cell), frames, ":")
    lineage = replace(
        lineage, nucleus=np.arange(len(lineage)), source_id=ids, cells=replace(cells, name=names)
    )
    write_lineage(run, name, lineage, inputs=sources(name, *pooled.members), named=True, members=targets)
    inputs = [Key("cells", name)]
    write_specimen(run, about, inputs=inputs)
    timing, outlying = _timing(pooled)
    for table, columns in _statistics(pooled, timing).items():
        run.put(table, columns, specimen=name, inputs=inputs)

    if run.snapshot.parts("curated_names", name):
        names = read_lineage(run.staged, name).cells.name
    for specimen, own in lineages.items():
        notes = pooled.notes.get(specimen, [])
        if count := outlying.get(specimen):
            notes = [
                *notes,
                f"It has {counted(count, 'cycle')} too far from the others' to average; see deviations().",
            ]
        member = pooled.members.get(specimen) or pooled.compared.get(specimen) or pooled.refused[specimen]
        tables = mapping_tables(
            pooled.lineage, member, own, names, notes, averaged=specimen in pooled.members
        )
        own_inputs = inputs + ([] if specimen in pooled.members else sources(name, specimen))
        write_mapping(run, specimen, name, tables, own_inputs)
    orient(run, name)


def write_mapping(
    run: Transaction, specimen: str, target: str, tables: Mapping[str, dict], inputs: Sequence[Key]
) -> None:
    """Stage a specimen's rows, in place of all from an earlier map onto the same target, and curate its matches."""
    for table in MAPPING_TABLES:
        run.drop(table, specimen, target=target)
    for table, rows in tables.items():
        run.put(table, rows, specimen=specimen, target=target, inputs=inputs)
    apply_curated_matches(run, specimen, target)


def sources(canonical: str, *specimens: str) -> list[Key]:
    """All of these specimens that a pool depends on."""
    own = [
        key for one in specimens for key in (Key("curated_names", one), choice_key(one, "role", canonical))
    ]
    return lineage_keys(*specimens) + own


def _timing(pooled: Pooled) -> tuple[dict[str, Floats], dict[str, int]]:
    """The mean and SD of each cell's times, without the outlying ones, and each member's outlying cycles."""
    lineage = pooled.lineage
    start, end = lineage.lifetimes
    cycle, columns = np.maximum(end - start, lineage.cycle_length((start + end) / 2)), {}
    birth, division = np.stack([(one.birth, one.division) for one in pooled.members.values()], axis=1)
    each = {"birth_time": birth, "division_time": division, "cycle_length": division - birth}
    for column, times in each.items():
        member, cell = np.nonzero(np.isfinite(times))
        outlying = ~typical(cell, times[member, cell], cycle[cell])
        known = np.ma.masked_invalid(times)
        known[member[outlying], cell[outlying]] = np.ma.masked
        columns[f"{column}_mean"] = known.mean(axis=0).filled(np.nan)
        columns[f"{column}_sd"] = known.std(axis=0, ddof=1).filled(np.nan)
    counts = np.bincount(member[outlying], minlength=len(birth)).tolist()
    return columns, dict(zip(pooled.members, counts, strict=True))


def _statistics(pooled: Pooled, timing: Mapping[str, Floats]) -> dict[str, dict[str, object]]:
    lineage, members = pooled.lineage, pooled.members.values()
    have = np.sum([member.has for member in members], axis=0)
    presence = have / np.sum([member.has | member.could_show for member in members], axis=0).clip(1)
    cells: dict[str, object] = {
        "cell": np.arange(len(have)),
        "n_embryos": have,
        "presence": presence,
        **timing,
    }
    positions = {
        "cell": lineage.cell,
        "frame": lineage.frame,
        **{
            f"cov_{'xyz'[row]}{'xyz'[column]}": pooled.covariance[:, row, column]
            for row, column in zip(*np.triu_indices(3), strict=True)
        },
        "n_embryos": pooled.n_embryos,
        "presence": presence[lineage.cell],
        "cell_volume": lineage.features.get(CELL_VOLUME),
    }
    return {"canonical_cells": cells, "canonical_positions": positions}


def mapping_tables(
    canonical: Lineage,
    member: Member | str,
    lineage: Lineage,
    names: Texts,
    notes: Sequence[str] = (),
    *,
    averaged: bool = False,
) -> dict[str, dict]:
    """The columns, by table, of a specimen's map onto a canonical one, or of the reason that it has none.

    Args:
        names: Of the canonical cells, which their matches take.
    """
    if isinstance(member, str):
        return {
            "registrations": {"status": ["failed"], "mirrored": [False], "note": [member], "method": [METHOD]}
        }
    matches, square = member.matches, displacement(canonical, member)
    best, fixed = matches.rank == 1, member.warp is None
    cells = np.flatnonzero(member.has | member.could_show)
    tables: dict[str, dict] = {
        "registrations": {
            "status": ["ok"],
            "mirrored": [member.mirrored],
            "target_time": [float(canonical.times[0]) if fixed else None],
            "matched_share": [best.sum() / len(lineage.cells)],
            "residual": [np.sqrt(median(square))],
            "method": [METHOD],
            "note": [" ".join([MIRROR_NOTE] * member.mirrored + [*notes]) or None],
        },
        "members": {"averaged": [averaged], "first_time": [member.whole[0]], "last_time": [member.whole[1]]},
        "transforms": {
            "frame": lineage.frames,
            "matrix": pa.FixedSizeListArray.from_arrays(pa.array(member.matrices.ravel()), 16),
        },
        "matches": {
            "cell": matches.cell,
            "target_cell": matches.target,
            "target_frame": np.zeros(len(best), int) if fixed else None,
            "rank": matches.rank,
            "probability": matches.probability,
        },
        "cell_names": {
            "cell": matches.cell[best],
            "name": names[matches.target[best]],
            "probability": matches.probability[best],
        },
        "member_cells": {
            "target_cell": cells,
            "present": member.has[cells],
            "birth_time": member.birth[cells],
            "division_time": member.division[cells],
            "first_time": member.lifetime[0, cells],
            "last_time": member.lifetime[1, cells],
            "distance": np.sqrt(square[cells]),
        },
    }
    matches = member.by_path
    if len(wrong := conflicts(lineage.cells, matches, canonical.cells)):
        tables["name_conflicts"] = {
            "cell": matches.cell[wrong],
            "given_name": lineage.cells.given_name[matches.cell[wrong]],
            "target_cell": matches.target[wrong],
            "canonical_name": names[matches.target[wrong]],
            "probability": matches.probability[wrong],
        }
    if member.warp:
        tables["time_warps"] = {"time": member.warp.time, "target_time": member.warp.target}
    return tables


def orient(run: Transaction, canonical: str) -> bool:
    """Whether its curated cells mark two axes or more, so that it was turned. No distance changes."""
    if not len(markers := run.read(Key("curated_axes", canonical))):
        return False
    staged = run.staged
    lineage = read_lineage(staged, canonical, renamed=False)
    cells = curated_cells(lineage, markers)
    sides = np.array([SIDES[side] for side in markers["side"].to_pylist()], float)[cells >= 0]
    if sides.any(axis=0).sum() < 2:
        return False
    matrices = anatomical_axes(lineage, cells[cells >= 0], sides)
    position = moved(matrices[lineage.frame_index], lineage.position).astype(np.float32)
    _amend(run, Key("nuclei", canonical), dict(zip("xyz", position.T, strict=True)))

    spread = run.read(key := Key("canonical_positions", canonical))
    rotation = matrices[np.searchsorted(lineage.frames, spread["frame"].to_numpy()), :3, :3]
    names = [["cov_" + "".join(sorted(row + column)) for column in "xyz"] for row in "xyz"]
    covariance = np.array([[spread[name].to_numpy() for name in row] for row in names]).transpose(2, 0, 1)
    turned = (rotation @ covariance @ rotation.mT).astype(np.float32)
    turned[:, range(3), range(3)] = abs(turned[:, range(3), range(3)])
    _amend(run, key, {names[i][j]: pa.array(turned[:, i, j], from_pandas=True) for i, j in np.ndindex(3, 3)})

    for specimen in (part["specimen"] for part in staged.parts("transforms", target=canonical)):
        stored = run.read(key := Key("transforms", specimen, target=canonical))
        frames = nearest(
            lineage.times, _target_times(staged, specimen, canonical, stored["frame"].to_numpy())
        )
        rows = [
            followed_by(Transform.from_row(row), matrix).to_row()
            for row, matrix in zip(stored.to_pylist(), matrices[frames], strict=True)
        ]
        _amend(run, key, {name: pa.array([row[name] for row in rows], stored[name].type) for name in rows[0]})
        run.delete(Key(IMAGES, specimen, None, canonical, "resampled"))
    return True


def _amend(run: Transaction, key: Key, columns: dict[str, object]) -> None:
    rows = run.read(key)
    run.amend(key, dict(zip(rows.column_names, rows.columns, strict=True)) | columns)


def _target_times(snapshot: Snapshot, specimen: str, canonical: str, frame: np.ndarray) -> Floats:
    if not (warp := read_warp(snapshot, specimen, canonical)):
        stage = snapshot.read("registrations", specimen, target=canonical)
        return np.full(len(frame), stage["target_time"].fill_null(0)[0].as_py())
    frames = snapshot.read("frames", specimen)
    return warp(np.interp(frame, frames["frame"].to_numpy(), frames["time"].to_numpy()))
