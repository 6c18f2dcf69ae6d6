"""Vaa3D's and VANO's annotated points (`.apo`, `.ano.txt`): a fixed specimen in voxels, as z, x, y."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import pyarrow.compute as pc

from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Lineage
from embryodb.formats.registry import ReadOptions
from embryodb.formats.tables.nuclei import lineage_of
from embryodb.formats.tables.table import read_table

PLACED = ["id", "order", "name", "comment", "z", "x", "y"]
COLUMNS = [*PLACED, "max_intensity", "mean_intensity", "sdev_intensity", "volume", "mass"]


def read(path: Path, options: ReadOptions) -> Lineage:
    table = read_table(path, ["orderinfo"], optional_header=True)
    if len(table.headers) < len(PLACED):
        raise EmbryoDBError(f"{path}: Vaa3D points need the columns {', '.join(PLACED)}. Save it again.")
    table = replace(table, headers=(COLUMNS + table.headers[len(COLUMNS) :])[: len(table.headers)])
    marks = [pc.match_substring(table.need(column).text(), "*NOUSE*") for column in ("name", "comment")]
    rejected = pc.or_kleene(*marks)
    lineage = lineage_of(table.without(rejected), replace(options, fixed=True), "unknown")
    notes = Counter({"segments marked *NOUSE* were left out": rejected.true_count})
    return replace(lineage, notes=lineage.notes + notes)
