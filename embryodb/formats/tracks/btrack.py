"""btrack's HDF5 files."""

import operator
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa

from embryodb.core.errors import EmbryoDBError
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Lineage
from embryodb.formats.files import hdf5_arrays, open_hdf5
from embryodb.formats.registry import ReadOptions
from embryodb.formats.tracks.incoming import chain, whole

APOPTOSIS = 5  # among btrack's fates

COMPARISONS = {"<": operator.lt, "<=": operator.le, "==": operator.eq, ">=": operator.ge, ">": operator.gt}

Arrays = dict[str, np.ndarray]


def read(path: Path, options: ReadOptions) -> Lineage:
    arrays = {k: v for k, v in hdf5_arrays(path, "objects/", "tracks/").items() if v.dtype.kind in "biuf"}
    kinds = [found[1] for name in arrays if (found := re.fullmatch("objects/([^/]+)/coords", name))]
    if not kinds:
        raise EmbryoDBError(
            "this HDF5 file holds no btrack objects. For a BigDataViewer image, give its XML file."
        )
    notes: Counter[str] = Counter()
    tables: list[pa.Table] = []
    for kind in kinds:
        columns = _objects(_filtered(arrays, path, kind, notes), kind, notes)
        columns["parent"] += np.where(columns["parent"] < 0, 0, sum(map(len, tables)))
        if len(kinds) > 1:
            columns["object_type"] = np.full(len(columns["t"]), kind)
        tables.append(pa.table(columns))
    table = pa.concat_tables(tables, promote_options="permissive")
    features = dict(zip(table.column_names, table.columns, strict=True))
    return build_lineage(
        frame=whole(features.pop("t"), "the frame of object"),
        position=np.column_stack([features.pop(axis) for axis in "xyz"]),
        parent=features.pop("parent"),
        dies=features.pop("dies"),
        space="unknown",
        features=features,
        notes=notes,
        place=lambda row: f"object {row}",
    )


def _filtered(arrays: Arrays, path: Path, kind: str, notes: Counter[str]) -> Arrays:
    """With only the objects that pass the filter `f_expr`. The tracks count those, and not all."""
    with open_hdf5(path) as file:
        condition = file[f"tracks/{kind}"].attrs.get("f_expr") if f"tracks/{kind}" in file else None
    if condition is None:
        return arrays
    # btrack reads no further than this, so `area>0.5` means `area>0`.
    text = condition.decode() if isinstance(condition, bytes) else str(condition)
    if not (found := re.match(r"(\w+)([<>]=?|==)(\d+)", text)):
        raise EmbryoDBError(f"its filter {condition!r} is none that btrack reads. Correct or remove it.")
    kept = COMPARISONS[found[2]](arrays[f"objects/{kind}/properties/{found[1]}"], int(found[3]))
    notes[f"objects that the filter {found[0]} rejected were left out"] += int((~kept).sum())
    own = tuple(f"objects/{kind}/{part}" for part in ("coords", "labels", "properties/"))
    return {name: values[kept] if name.startswith(own) else values for name, values in arrays.items()}


def _objects(arrays: Arrays, kind: str, notes: Counter[str]) -> Arrays:
    coords = arrays[f"objects/{kind}/coords"]
    count, prefix = len(coords), f"objects/{kind}/properties/"
    columns = {
        name.removeprefix(prefix): values
        for name, values in arrays.items()
        if name.startswith(prefix) and values.shape == (count,)
    }
    if f"objects/{kind}/labels" in arrays:
        columns["state"] = arrays[f"objects/{kind}/labels"].reshape(count, -1)[:, 0]
    columns |= {axis: coords[:, number] for number, axis in enumerate("txyz")}
    columns |= {"parent": np.full(count, -1), "dies": np.zeros(count, bool)}
    if f"tracks/{kind}/tracks" not in arrays:
        return columns

    members, bounds, family = (whole(arrays[f"tracks/{kind}/{k}"], k) for k in ("tracks", "map", "LBEPR"))
    if len(bounds) != len(family) or not np.array_equal([0, *bounds[:, 1]], [*bounds[:, 0], len(members)]):
        raise ValueError(f"the map of tracks/{kind} does not fit its tracks")
    real = members >= 0
    rows, track = members[real], np.repeat(np.arange(len(bounds)), np.diff(bounds)[:, 0])[real]
    notes["dummy points, which were never detected, were left out; their tracks go on"] += int((~real).sum())
    if len(rows):
        parent = chain(family[track, 0], coords[rows, 0], family[:, 0], family[:, 3])
        columns["parent"][rows] = np.where(parent < 0, -1, rows[parent])
        columns["track_id"] = np.zeros(count, np.int64)
        columns["track_id"][rows] = family[track, 0]
    if f"tracks/{kind}/fates" in arrays:
        columns["dies"][rows] = arrays[f"tracks/{kind}/fates"][track] == APOPTOSIS
    return columns
