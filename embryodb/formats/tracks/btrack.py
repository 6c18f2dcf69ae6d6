"""btrack's HDF5 files."""

from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa

from embryodb.core.errors import EmbryoDBError
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Lineage
from embryodb.formats.damage import check_size, reading
from embryodb.formats.registry import ReadOptions
from embryodb.formats.tracks.links import chain, whole

APOPTOSIS = 5  # among btrack's fates

Arrays = dict[str, np.ndarray]


def read(path: Path, options: ReadOptions) -> Lineage:
    with reading(path, "a btrack file"):
        arrays = _arrays(path)
        kinds = [
            name.split("/")[1] for name in arrays if name.startswith("objects/") and name.endswith("/coords")
        ]
        if not kinds:
            raise EmbryoDBError(
                "this HDF5 file holds no btrack objects. For a BigDataViewer image, give its XML file."
            )
        notes: Counter[str] = Counter()
        tables: list[pa.Table] = []
        for kind in kinds:
            columns = _objects(arrays, kind, notes)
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


def _arrays(path: Path) -> Arrays:
    """The numeric arrays of objects and tracks. Links to other files are not followed."""
    found: dict[str, h5py.Dataset] = {}

    def note(name: str, item: h5py.HLObject) -> None:
        if name.startswith(("objects/", "tracks/")) and isinstance(item, h5py.Dataset):
            if item.external or item.is_virtual:
                raise EmbryoDBError(f"{name} is stored in another file, which is not read. Repack it as one.")
            found[name] = item

    with h5py.File(path, "r") as file:
        file.visititems(note)
        check_size(sum(item.nbytes for item in found.values()), path.stat().st_size)
        return {name: item[()] for name, item in found.items() if item.dtype.kind in "biuf"}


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

    members, bounds, family = (
        whole(arrays[f"tracks/{kind}/{key}"], key) for key in ("tracks", "map", "LBEPR")
    )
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
