"""The genes, cells and founders that a figure was asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Floats, Ints, Lineage
from embryodb.core.options import require_choice
from embryodb.query.resolving import find_cell
from embryodb.store.genes import VALUES, is_expressed, measured_genes, read_states, read_values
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
    expressed = is_expressed(snapshot, specimen, gene)
    measure = measure or ("probability" if expressed else "score")
    require_choice("--measure", measure, Measure)
    if measure == "probability":
        if not expressed:
            raise EmbryoDBError(f"{specimen} has no states for {gene}. Run `embryodb express` on it.")
        return Levels(gene, measure, read_states(snapshot, specimen, lineage, gene).probability)
    if not snapshot.parts(VALUES, specimen, gene=gene):
        raise EmbryoDBError(f"{specimen} has no values of its own for {gene}. Ask for its probability.")
    return Levels(gene, measure, read_values(snapshot, specimen, lineage, gene, measure))


def founders_of(
    snapshot: Snapshot, specimen: str, lineage: Lineage, chosen: Sequence[str | int], *, strays: bool = False
) -> Ints:
    """Each cell's nearest chosen cell at or above it, or -1. With no choice, the founders are the viewer's.

    Args:
        strays: Where those are roots, count the ones that never divide too, as SQL does.
    """
    cells, tops = lineage.cells, sorted(find_cell(snapshot, specimen, lineage, cell) for cell in chosen)
    depth = usual_depth(cells)
    if strays and not tops and not depth:
        return cells.root
    founder = np.full(len(cells), -1)
    for top in tops or founders(cells, depth):
        founder[top : cells.subtree_end[top]] = top
    return founder
