"""BD5, the HDF5 format of the SSBD database: objects and their features for each time, and a table of links."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa

from embryodb.core.arrays import Floats, Ints, means
from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Lineage
from embryodb.formats.files import hdf5_arrays
from embryodb.formats.registry import ReadOptions
from embryodb.formats.tracks.incoming import linked_lineage, rows_of

Arrays = dict[str, np.ndarray]


def read(path: Path, options: ReadOptions) -> Lineage:
    arrays = {name: one.ravel() for name, one in hdf5_arrays(path, "data/").items() if one.dtype.names}
    notes: Counter[str] = Counter()
    kind = _nuclei_kind(arrays, notes)
    tables = _by_time(arrays, f"object/{kind}")
    if not sum(map(len, tables.values())):
        raise EmbryoDBError("it holds no objects. Check the file.")

    def field(name: str, empty: object = np.nan) -> np.ndarray:
        fields = [one[name] if name in _fields(one) else np.full(len(one), empty) for one in tables.values()]
        return np.concatenate(fields)

    # A line or a face has a row for each vertex, and their mean is its position.
    steps = np.repeat(list(tables), list(map(len, tables.values())))
    keys = np.column_stack([steps, np.unique(_texts(field("ID", b"")), return_inverse=True)[1]])
    _, first, row = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    notes["outlines or surfaces were reduced to the mean of their vertices"] = (np.bincount(row) > 1).sum()
    step, ids = keys[first, 0], _texts(field("ID", b"")[first])
    unique = len(np.unique(ids)) == len(ids)
    scale = dict(zip(_fields(arrays["data/scaleUnit"]), arrays["data/scaleUnit"][0].tolist(), strict=True))
    factors = [float(scale.get(f"{axis}Scale") or 1) for axis in "xyz"]
    position = np.column_stack([field("x"), field("y"), field("z", 0.0)]).astype(float)
    time = field("t")[first].astype(float)
    features = _features(arrays, kind, step, ids)
    if np.isfinite(radius := field("radius")[first].astype(float)).any():
        features["radius"] = radius
    return linked_lineage(
        _frames(step, time),
        means(row, position, len(first)) * factors,
        _links(arrays.get("data/trackInfo"), ids, unique, notes),
        space_unit=_texts(np.array([scale.get("sUnit", "")]))[0],
        time=time * float(scale.get("tScale") or 1),
        time_unit=_texts(np.array([scale.get("tUnit", "")]))[0],
        names=pa.array(_texts(field("label", b"")[first]), pa.string()),
        features=features,
        notes=notes,
        ids=pa.array(ids, pa.string()) if unique else None,
        place=lambda index: f"object {ids[index]}",
    )


def _fields(table: np.ndarray) -> tuple[str, ...]:
    return table.dtype.names or ()


def _texts(values: np.ndarray) -> np.ndarray:
    words = [one.decode(errors="replace") if isinstance(one, bytes) else str(one) for one in values.tolist()]
    return np.array([word.partition("\0")[0].strip() for word in words], str)


def _by_time(arrays: Arrays, ending: str) -> dict[int, np.ndarray]:
    found = ((re.fullmatch(rf"data/(\d{{1,9}})/{ending}", name), table) for name, table in arrays.items())
    return {int(match[1]): table for match, table in found if match}


def _nuclei_kind(arrays: Arrays, notes: Counter[str]) -> str:
    """The number of the kind of object that is called a nucleus, or else of the first."""
    defined = arrays.get("data/objectDef")
    if defined is None or not len(defined):
        return "0"
    kinds = dict(zip(_texts(defined["oID"]), _texts(defined["name"]), strict=True))
    chosen = next((kind for kind, name in kinds.items() if "nucle" in name.lower()), next(iter(kinds)))
    for kind in kinds.keys() - {chosen}:
        count = sum(map(len, _by_time(arrays, f"object/{re.escape(kind)}").values()))
        notes[f"rows of the objects '{kinds[kind]}' were left out"] += count
    return re.escape(chosen)


def _frames(step: Ints, time: Floats) -> Ints:
    """The times if they are whole numbers, one for each step; else the steps."""
    counted = (np.abs(time) < 2**31).all() and (time == np.rint(time)).all() and np.ptp(time - step) == 0
    return time.astype(np.int64) if counted else step


def _links(listed: np.ndarray | None, ids: np.ndarray, unique: bool, notes: Counter[str]) -> Ints:
    if listed is None or not len(listed):
        return np.empty((0, 2), np.int64)
    if not unique:
        raise EmbryoDBError(
            "an object's ID recurs at another time, so its links are unclear. Make IDs unique."
        )
    pairs = rows_of(ids, np.column_stack([_texts(listed["from"]), _texts(listed["to"])]))
    notes["links to objects that were not read were left out"] = int((pairs < 0).any(axis=1).sum())
    return pairs[(pairs >= 0).all(axis=1)]


def _features(arrays: Arrays, kind: str, step: Ints, ids: np.ndarray) -> dict[str, Floats]:
    if (defined := arrays.get("data/featureDef")) is None:
        return {}
    values = np.full((len(defined), len(ids)), np.nan)
    for number, table in _by_time(arrays, f"feature/{kind}").items():
        start, stop = np.searchsorted(step, [number, number + 1])
        row, feature = rows_of(ids[start:stop], _texts(table["ID"])), rows_of(defined["fID"], table["fID"])
        known = (row >= 0) & (feature >= 0)
        values[feature[known], start + row[known]] = table["value"][known]
    return dict(zip(_texts(defined["name"]).tolist(), values, strict=True))
