"""Answer the page's SQL box, and say what its result means for each nucleus of a specimen."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.arrays import Ints
from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Lineage
from embryodb.store.snapshot import Snapshot
from embryodb.viewer import sandbox
from embryodb.viewer.sandbox import NUMBERED

SECONDS = 15
SHOWN_SPECIMENS = 20


def answer(snapshot: Snapshot, lineages: Mapping[str, Lineage], query: str) -> dict[str, Any]:
    """The first rows, and what they mean in each of these specimens that they are about.

    That is `values` for each row of its lineage (numbers, places in `categories`, or NaN), and the places of the
    `frames` that have any.
    """
    result = _in_sandbox(snapshot, query)
    keyed = result.pop("keyed")
    result["about"] = list(filter(None, dict.fromkeys(keyed.get("specimen", ()))))[:SHOWN_SPECIMENS]
    result["ambiguous"] = (
        "specimen" not in keyed and _key(keyed) is None and bool(keyed.keys() & set(NUMBERED))
    )
    entries = {name: _entries(lineage, name, keyed) for name, lineage in lineages.items()}
    used = np.setdiff1d(np.concatenate(list(entries.values())), [-1])
    given = (
        [keyed["value"][at] for at in used.tolist()] if "value" in keyed else ["in the result"] * len(used)
    )
    if categories := sorted({value for value in given if isinstance(value, str)}):
        numbers = {category: number for number, category in enumerate(categories)}
        given, result["categories"] = [numbers.get(value) for value in given], categories
    found, result["specimens"] = np.array(given, float), []
    found[~(np.abs(found) <= np.finfo(np.float32).max)] = np.nan
    for name, entry in entries.items():
        if (entry >= 0).any():
            values = np.where(entry < 0, np.nan, found[np.searchsorted(used, entry)])
            frames = np.unique(lineages[name].frame_index[entry >= 0])
            result["specimens"].append({"name": name, "values": values, "frames": frames})
    return result


def locate(lineage: Lineage, keys: Mapping[str, object]) -> int | None:
    """The row that a `row`, or a row of a result, means. Of several, the middle one."""
    if type(row := keys.get("row")) is int:
        return row if 0 <= row < len(lineage) else None
    keyed = {key: [str(keys[key])] for key in sandbox.KEYS if keys.get(key) is not None} | {"specimen": [""]}
    rows = np.flatnonzero(_entries(lineage, "", keyed) >= 0)
    return int(rows[len(rows) // 2]) if len(rows) else None


def _key(keyed: Mapping[str, object]) -> str | None:
    """The column that says which nuclei are meant. A number means nothing without its specimen."""
    return next((key for key in (*NUMBERED * ("specimen" in keyed), "name") if key in keyed), None)


def _in_sandbox(snapshot: Snapshot, query: str) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", sandbox.__name__, snapshot.root, str(snapshot.manifest["commit"])]
    small = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each thread would take from the memory cap
    try:
        done = subprocess.run(
            command, input=json.dumps(query).encode(), capture_output=True, timeout=SECONDS, env=small
        )
    except subprocess.TimeoutExpired:
        raise EmbryoDBError(
            f"The query was stopped after {SECONDS} s. `embryodb sql` has no limit."
        ) from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise EmbryoDBError(
            f"The query failed, perhaps for its {sandbox.MEMORY / 1e9:g} GB of memory. {cause}"
        )
    result = json.loads(done.stdout)
    if "error" in result:
        raise EmbryoDBError(result["error"])
    return result


def _entries(lineage: Lineage, specimen: str, keyed: dict[str, list[Any]]) -> Ints:
    """For each row of the lineage, the last row of the result that is about it, or -1."""
    own = {"nucleus": lineage.nucleus, "cell": lineage.cell, "name": lineage.cells.name[lineage.cell]}
    if (key := _key(keyed)) is None:
        return np.full(len(lineage), -1)
    ours = {key: own[key], **({"frame": lineage.frame} if "frame" in keyed else {})}
    last_first = {column: pa.array(keyed[column][::-1], pa.string()) for column in keyed.keys() - {"value"}}
    theirs = pc.binary_join_element_wise(*(last_first[column] for column in ours), " ")
    if "specimen" in keyed:
        theirs = pc.if_else(pc.equal(last_first["specimen"], specimen), theirs, None)
    texts = pc.binary_join_element_wise(
        *(pa.array(column).cast(pa.string()) for column in ours.values()), " "
    )
    found = pc.index_in(texts, theirs, skip_nulls=True)
    return pc.subtract(len(theirs) - 1, found).fill_null(-1).to_numpy()
