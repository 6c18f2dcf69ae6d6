"""Stage the tables of a pool."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.lineage import Floats, Lineage, Texts
from embryodb.pooling.canonical import CELL_VOLUME, Member, Pooled, displacement
from embryodb.pooling.names import conflicts
from embryodb.spec import Key
from embryodb.store.specimens import Specimen, lineage_keys, read_lineage, write_lineage, write_specimen
from embryodb.store.transaction import Transaction

METHOD = "pool"


def write_pool(run: Transaction, about: Specimen, pooled: Pooled, lineages: Mapping[str, Lineage]) -> None:
    """Write the canonical specimen, and every specimen's map onto it."""
    name, lineage = about.specimen, pooled.lineage
    # Curation finds a nucleus by its source id, which must therefore mean the same after the next pool.
    names = pa.array(lineage.cells.name, pa.string()).take(lineage.cell)
    ids = pc.binary_join_element_wise(names, pa.array(lineage.frame).cast(pa.string()), ":")
    lineage = replace(lineage, nucleus=np.arange(len(lineage)), source_id=ids)
    write_lineage(run, name, lineage, inputs=_sources(*pooled.members), named=True)
    inputs = [Key("cells", name)]
    write_specimen(run, about, inputs=inputs)
    for table, columns in _statistics(pooled).items():
        run.put(table, columns, specimen=name, inputs=inputs)

    spread = read_lineage(run.staged, name).cells.name if run.snapshot.parts("curated_names", name) else None
    for specimen, own in lineages.items():
        member = pooled.members.get(specimen) or pooled.compared.get(specimen)
        tables: dict[str, dict]
        if member is None:
            refusal = {"status": ["failed"], "mirrored": [False], "note": [pooled.refused[specimen]]}
            tables = {"registrations": {**refusal, "method": [METHOD]}}
        else:
            tables = _mapping(pooled, member, own, lineage.cells.name if spread is None else spread)
            tables["members"] = {
                "averaged": [specimen in pooled.members],
                "first_time": [member.whole[0]],
                "last_time": [member.whole[1]],
            }
        sources = inputs + ([] if specimen in pooled.members else _sources(specimen))
        for table, rows in tables.items():
            run.put(table, rows, specimen=specimen, target=name, inputs=sources)


def _sources(*specimens: str) -> list[Key]:
    return lineage_keys(*specimens) + [Key("curated_names", specimen) for specimen in specimens]


def _statistics(pooled: Pooled) -> dict[str, dict[str, object]]:
    lineage, members = pooled.lineage, pooled.members.values()
    have = np.sum([member.has for member in members], axis=0)
    presence = have / np.sum([member.has | member.could_show for member in members], axis=0).clip(1)
    birth, division = np.array([(member.birth, member.division) for member in members]).swapaxes(0, 1)
    cells: dict[str, object] = {"cell": np.arange(len(have)), "n_embryos": have, "presence": presence}
    for column, times in (
        ("birth_time", birth),
        ("division_time", division),
        ("cycle_length", division - birth),
    ):
        cells[f"{column}_mean"], cells[f"{column}_sd"] = _mean_and_sd(times)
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


def _mean_and_sd(values: Floats) -> tuple[Floats, Floats]:
    """Of each column's known values; NaN where there are too few."""
    known = np.ma.masked_invalid(values)
    return known.mean(axis=0).filled(np.nan), known.std(axis=0, ddof=1).filled(np.nan)


def _mapping(pooled: Pooled, member: Member, lineage: Lineage, names: Texts) -> dict[str, dict]:
    matches, square = member.matches, displacement(pooled, member)
    best, fixed = matches.rank == 1, member.warp is None
    cells = np.flatnonzero(member.has | member.could_show)
    tables: dict[str, dict] = {
        "registrations": {
            "status": ["ok"],
            "mirrored": [member.mirrored],
            "target_time": [float(pooled.lineage.times[0]) if fixed else None],
            "matched_share": [best.sum() / len(lineage.cells)],
            "residual": [np.sqrt(np.ma.median(np.ma.masked_invalid(square)))],
            "method": [METHOD],
            "note": ["Its mirror image fits clearly better, and was used." if member.mirrored else None],
        },
        "transforms": {
            "frame": lineage.frames,
            "matrix": pa.FixedSizeListArray.from_arrays(member.matrices.ravel(), 16),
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
    if len(wrong := conflicts(lineage.cells, matches, pooled.lineage.cells)):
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
