"""The genes, cells and founders that a figure was asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from embryodb.atlas import Atlas
from embryodb.errors import EmbryoDBError
from embryodb.expression.spans import read_probability
from embryodb.lineage.model import Floats, Ints, Lineage
from embryodb.store.genes import measured_genes
from embryodb.store.snapshot import Snapshot
from embryodb.viewer.tree import founders, usual_depth

Measure = Literal["probability", "score", "value"]


@dataclass(frozen=True)
class Levels:
    gene: str  # as the atlas spells it
    measure: Measure
    values: Floats  # for each row of the lineage; NaN where there is none


def gene_levels(
    snapshot: Snapshot, specimen: str, lineage: Lineage, gene: str, measure: Measure | None = None
) -> Levels:
    """A gene in each nucleus: by default the probability that it is on, or its score before `express` has run."""
    (gene,) = measured_genes(snapshot, specimen, [gene])
    expressed = snapshot.parts("expression_spans", specimen, gene=gene)
    measure = measure or ("probability" if expressed else "score")
    if measure not in get_args(Measure):
        raise EmbryoDBError(f"There is no measure {measure!r}. Choose from {', '.join(get_args(Measure))}.")
    if measure == "probability":
        if not expressed:
            raise EmbryoDBError(f"{specimen} has no states for {gene}. Run `embryodb express` on it.")
        return Levels(gene, measure, read_probability(snapshot, specimen, lineage, gene))
    measured = snapshot.read("expression_values", specimen, gene=gene, columns=["nucleus", measure])
    if not len(measured):
        raise EmbryoDBError(f"{specimen} has no values of its own for {gene}. Ask for its probability.")
    values = np.full(len(lineage), np.nan)
    values[lineage.rows_of(measured["nucleus"].to_numpy())] = measured[measure].to_numpy()
    return Levels(gene, measure, values)


def find_cell(atlas: Atlas, specimen: str, lineage: Lineage, cell: str | int) -> int:
    """The cell that a name or number means in SQL. Digits that name no cell are a number."""
    if isinstance(cell, str) and cell.isdecimal() and cell not in lineage.cells.name:
        cell = int(cell)
    query = "SELECT cell, fault FROM _cell($specimen, $cell)"
    [(number, fault)] = atlas.sql(query, {"specimen": specimen, "cell": cell}, output="relation").fetchall()
    if fault:
        raise EmbryoDBError(fault)
    return number


def founders_of(
    atlas: Atlas, specimen: str, lineage: Lineage, chosen: Sequence[str | int], *, strays: bool = False
) -> Ints:
    """Each cell's nearest chosen cell at or above it, or -1. With no choice, the founders are the viewer's.

    Args:
        strays: Where those are roots, count the ones that never divide too, as SQL does.
    """
    cells, tops = lineage.cells, sorted(find_cell(atlas, specimen, lineage, cell) for cell in chosen)
    depth = usual_depth(cells)
    if strays and not tops and not depth:
        return cells.root
    founder = np.full(len(cells), -1)
    for top in tops or founders(cells, depth):
        founder[top : cells.subtree_end[top]] = top
    return founder
