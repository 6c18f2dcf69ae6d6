"""AceTree's `CD*.csv`: a row for each named nucleus of each frame. The names give the links."""

from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.errors import EmbryoDBError
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Lineage
from embryodb.formats.registry import ReadOptions
from embryodb.formats.tables.columns import joined, measurements, nuclei_rows
from embryodb.formats.tables.links import link_by_name, sulston_names
from embryodb.formats.tables.table import read_table
from embryodb.formats.tracks.names import without_placeholders


def read(path: Path, options: ReadOptions) -> Lineage:
    table = read_table(path, ["cellTime", "cell", "time", "blot", "x", "y", "z"])
    polar = pc.starts_with(table.need("cell").text(), "polar", ignore_case=True).fill_null(False)
    table = nuclei_rows(table.without(polar))
    cell, time, axes = table.need("cell"), table.need("time"), [table.need(axis) for axis in "xyz"]
    features = table.rest(cell, time, *axes, table.find("cellTime")) | measurements(table, options)
    reported = [gene for gene in options.genes if not table.find(gene)]
    if len(reported) > 1:
        raise EmbryoDBError(f"{path}: this file has one reporter. Give one --gene, or --gene GENE=COLUMN.")
    features |= {gene: pa.array(table.need("blot").numbers(optional=True)) for gene in reported}

    frame, names = time.integers(), sulston_names(cell.filled().text())
    notes = Counter({"rows of polar bodies were left out: they are no cells of the embryo": polar.true_count})
    parent, new_cell = link_by_name(names, frame, notes)
    return build_lineage(
        frame=frame,
        position=np.column_stack([axis.numbers() for axis in axes]),
        parent=parent,
        ids=joined(names, frame),
        names=without_placeholders(names, notes),
        new_cell=new_cell,
        space="unknown",
        features=features,
        notes=notes,
        place=table.place,
    )
