"""AceTree's `CD*.csv`: a row for each named nucleus of each frame. The names give the links."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.errors import EmbryoDBError
from embryodb.formats import sulston
from embryodb.formats.registry import ReadOptions
from embryodb.formats.table import read_table
from embryodb.lineage import Lineage, build_lineage
from embryodb.lineage.model import Floats, Ints


def read(path: Path, options: ReadOptions) -> Lineage:
    table = read_table(path, ["cellTime", "cell", "time", "blot", "x", "y", "z"])
    polar = pc.starts_with(table.need("cell").text(), "polar", ignore_case=True).fill_null(False)
    if polar.true_count:
        table = table.take(~polar.to_numpy(False))
    cell, time, axes = table.need("cell"), table.need("time"), [table.need(axis) for axis in "xyz"]
    if cell.cells.null_count:
        cell.refuse(pc.index(cell.cells.is_null(), True).as_py(), "names no cell", "Fill it in.")
    features = table.rest(cell, time, *axes, table.find("cellTime"))
    reported = [gene for gene in options.genes if not table.find(gene)]
    if len(reported) > 1:
        raise EmbryoDBError(f"{path}: this file has one reporter. Give one --gene, or --gene GENE=COLUMN.")
    features |= {gene: pa.array(table.need("blot").numbers(optional=True)) for gene in reported}
    return link_by_name(
        cell.text(),
        time.integers(),
        np.column_stack([axis.numbers() for axis in axes]),
        features,
        Counter({"rows of polar bodies were left out: they are no cells of the embryo": polar.true_count}),
        table.place,
    )


def link_by_name(
    names: pa.Array,
    frame: Ints,
    position: Floats,
    features: dict[str, pa.Array],
    notes: Counter[str],
    place: Callable[[int], str],
    ids: pa.Array | None = None,
) -> Lineage:
    """A lineage in voxels where each name is a cell, which follows the cell that its name calls mother."""
    coded = names.fill_null("").dictionary_encode()
    usual = [sulston.spelled(name) or name for name in coded.dictionary.to_pylist()]
    words, code = np.unique(np.array(usual, object), return_inverse=True)
    code = code[coded.indices.to_numpy()]
    order = np.lexsort((frame, code))
    starts = np.flatnonzero(np.diff(code[order], prepend=-1))
    first, last = order[starts], order[np.roll(starts, -1) - 1]
    parent = np.empty(len(order), np.int64)
    parent[order] = np.roll(order, 1)

    index = {word: number for number, word in enumerate(words)}
    mother = np.array([index.get(sulston.mother(word) or None, -1) for word in words], np.int64)
    early = (mother >= 0) & (frame[last[mother]] >= frame[first])
    parent[first] = np.where((mother < 0) | early, -1, last[mother])
    parent[code == index.get("", -1)] = -1
    placeholder = np.array([bool(re.match(r"Nuc\d", word)) for word in words], bool)
    notes["cells were not linked to their mother, which is still there when they appear"] += int(early.sum())
    notes["placeholders such as Nuc12 were not taken as names"] += int(placeholder.sum())

    if ids is None:
        cell = pa.array(words, pa.string()).take(code)
        ids = pc.binary_join_element_wise(cell, pa.array(frame).cast(pa.string()), ":")
    return build_lineage(
        frame=frame,
        position=position,
        parent=parent,
        ids=ids,
        names=pa.array(words, pa.string(), mask=placeholder).take(code),
        new_cell=np.isin(np.arange(len(frame)), first),
        space="unknown",
        features=features,
        notes=notes,
        place=place,
    )
