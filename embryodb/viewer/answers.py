"""Answer the page's SQL box, and say what its result means for each nucleus of a specimen."""

import json
import os
import subprocess
import sys
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Ints, Lineage
from embryodb.store.snapshot import Snapshot
from embryodb.viewer import sandbox

SECONDS = 15


def answer(snapshot: Snapshot, specimen: str, lineage: Lineage, query: str) -> dict[str, Any]:
    """The first rows, and `values` for each row of the lineage: numbers, places in `categories`, or NaN."""
    result = _in_sandbox(snapshot, query)
    keyed = result.pop("keyed")
    entry = _entries(lineage, specimen, keyed)
    if not (entry >= 0).any():
        return result
    used, inverse = np.unique(entry[entry >= 0], return_inverse=True)
    given = (
        [keyed["value"][at] for at in used.tolist()] if "value" in keyed else ["in the result"] * len(used)
    )
    if categories := sorted({value for value in given if isinstance(value, str)}):
        numbers = {category: number for number, category in enumerate(categories)}
        given, result["categories"] = [numbers.get(value) for value in given], categories
    values = np.full(len(lineage), np.nan)
    values[entry >= 0] = np.array(given, float)[inverse]
    values[~(np.abs(values) <= np.finfo(np.float32).max)] = np.nan
    return result | {"values": values}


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
    key = next((key for key in own if key in keyed), None)
    if key is None:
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
