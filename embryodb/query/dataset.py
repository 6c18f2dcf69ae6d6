"""A specimen as an xarray Dataset."""

from typing import Any

import numpy as np
import xarray as xr

from embryodb.query.session import Session
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage, read_specimen

_BY_GENE = {"expression_scores": ("value", "score"), "expression_states": ("state", "probability")}


def to_xarray(session: Session, snapshot: Snapshot, specimen: str) -> xr.Dataset:
    about, lineage = read_specimen(snapshot, specimen), read_lineage(snapshot, specimen)
    cells = lineage.cells
    length = "micrometre" if about.space_calibrated else "voxel"
    duration = {"units": "minute" if about.time_calibrated else "frame"}
    variables: dict[str, Any] = {
        "position": (("nucleus", "axis"), lineage.position, {"units": length}),
        "nucleus_cell": ("nucleus", lineage.cell),
        "nucleus_frame": ("nucleus", lineage.frame),
        "nucleus_time": ("nucleus", lineage.time, duration),
        "source_id": ("nucleus", lineage.source_ids.to_numpy(zero_copy_only=False)),
        **{
            name: ("cell", getattr(cells, name))
            for name in ("parent", "root", "generation", "subtree_end", "fate", "given_name")
        },
    }
    if lineage.volume is not None:
        variables["volume"] = ("nucleus", lineage.volume, {"units": f"{length}^3"})

    genes = sorted(
        {
            key.gene: part["gene"]
            for key, part in snapshot.by_key.items()
            if key.gene and key.specimen == specimen
        }.values()
    )
    for table, columns in _BY_GENE.items() if genes else ():
        selected = ", ".join(["list_position($2, gene) - 1 AS gene", "nucleus", *columns])
        query = f"SELECT {selected} FROM {table} WHERE specimen = $1"
        rows = session.relation(query, [specimen, genes]).fetchnumpy()
        for column in columns if len(rows["gene"]) else ():
            values = np.full((len(lineage), len(genes)), np.nan, np.float32)
            values[lineage.rows_of(rows["nucleus"]), rows["gene"]] = np.ma.filled(
                rows[column].astype(np.float32), np.nan
            )
            variables[column] = (("nucleus", "gene"), values)

    coordinates = {
        "nucleus": lineage.nucleus,
        "cell": np.arange(len(cells)),
        "name": ("cell", cells.name),
        "nucleus_name": ("nucleus", cells.name[lineage.cell]),
        "frame": lineage.frames,
        "time": ("frame", lineage.times, duration),
        "axis": list("xyz"),
        "gene": genes,
    }
    dataset = xr.Dataset(variables, coordinates, {"specimen": specimen, "kind": about.kind})
    return dataset.set_xindex("name").set_xindex("nucleus_name")
