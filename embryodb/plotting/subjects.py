"""What a figure was asked for: its specimen, genes, founders or query, and the words for its units."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from embryodb.atlas import Atlas
from embryodb.core.arrays import Floats, Ints
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.core.options import require_choice
from embryodb.query.session import find_cell
from embryodb.store.genes import (
    VALUES,
    has_levels,
    is_expressed,
    measured_genes,
    read_levels,
    read_states,
    read_values,
)
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import Specimen, read_lineage, read_specimen
from embryodb.viewer.tree import founders, usual_depth


def the_only(names: Sequence[str], what: str, snapshot: Snapshot) -> str:
    if len(names) != 1:
        raise EmbryoDBError(
            f"Name the {what}: one of {listing(names, 10)}." if names else f"{snapshot.root} has no {what}."
        )
    return names[0]


def read_movie(snapshot: Snapshot, specimen: str | None) -> tuple[Specimen, Lineage]:
    """A tracked specimen. By default it is the canonical one, or else the only live one."""
    if specimen is None:
        rows = snapshot.read("specimens", columns=["specimen", "kind"]).to_pylist()
        canonical, live = (
            [row["specimen"] for row in rows if row["kind"] == kind] for kind in ("canonical", "live")
        )
        specimen = the_only(canonical or live, "tracked specimen", snapshot)
    lineage = read_lineage(snapshot, specimen)
    if len(lineage.frames) < 2:
        raise EmbryoDBError(f"{specimen} has one frame, and so no lineage. Name a movie.")
    if not (lineage.predecessor >= 0).any():
        raise EmbryoDBError(f"{specimen} has no tracks yet. Run `embryodb track`.")
    return read_specimen(snapshot, specimen), lineage


def target_of(
    snapshot: Snapshot, table: str, target: str | None, cure: str, specimen: str | None = None
) -> str:
    """A target that has rows in a table. By default it is the only one."""
    parts = snapshot.parts(
        table, specimen and snapshot.require(specimen), target=target and snapshot.require(target)
    )
    if not parts:
        where = " on ".join(filter(None, (specimen, target))) or snapshot.root
        raise EmbryoDBError(f"{where} has no {table.replace('_', ' ')}. {cure}")
    return the_only(sorted({part["target"] for part in parts}), "target", snapshot)


def time_label(about: Specimen) -> str:
    if not about.time_calibrated:
        return "Time (frames)"
    return "Time (min)" if about.start_time is None else "Time after fertilisation (min)"


def length_unit(about: Specimen) -> str:
    return "µm" if about.space_calibrated else "voxels"


def axis_names(snapshot: Snapshot, specimen: str) -> tuple[str, str, str]:
    return ("A-P", "L-R", "V-D") if snapshot.parts("curated_axes", specimen) else ("x", "y", "z")


def cell_name(lineage: Lineage, cell: int) -> str:
    return lineage.cells.name[cell] or f"cell {cell}"


Measure = Literal["probability", "level", "score", "value"]


@dataclass(frozen=True)
class GeneValues:
    gene: str  # as the atlas spells it
    measure: Measure
    values: Floats  # for each row of the lineage; NaN where there is none


def gene_levels(
    snapshot: Snapshot, specimen: str, lineage: Lineage, gene: str, measure: Measure | None = None
) -> GeneValues:
    """A gene in each nucleus: by default the probability that it is on, or its score before `express` has run."""
    (gene,) = measured_genes(snapshot, specimen, [gene])
    expressed = is_expressed(snapshot, specimen, gene)
    measure = measure or ("probability" if expressed else "score")
    require_choice("--measure", measure, Measure)
    if measure == "probability":
        if not expressed:
            raise EmbryoDBError(f"{specimen} has no states for {gene}. Run `embryodb express` on it.")
        return GeneValues(gene, measure, read_states(snapshot, specimen, lineage, gene).probability)
    if measure == "level":
        if not has_levels(snapshot, specimen, gene):
            raise EmbryoDBError(f"{specimen} has no levels for {gene}. Run `embryodb express` on it.")
        return GeneValues(gene, measure, read_levels(snapshot, specimen, lineage, gene).level)
    if not snapshot.parts(VALUES, specimen, gene=gene):
        raise EmbryoDBError(f"{specimen} has no values of its own for {gene}. Ask for its probability.")
    return GeneValues(gene, measure, read_values(snapshot, specimen, lineage, gene, measure))


def query_values(atlas: Atlas, specimen: str, lineage: Lineage, query: str) -> tuple[str, pa.Array]:
    """The heading of a query's last column, and its value for each row of the lineage, or null."""
    table = atlas.sql(query, output="arrow")
    *keys, heading = table.column_names
    if "specimen" in keys:
        table = table.filter(pc.field("specimen") == specimen)
    own = {"nucleus": lineage.nucleus, "cell": lineage.cell, "name": lineage.cells.name[lineage.cell]}
    if not (key := next((key for key in own if key in keys), None)):
        raise EmbryoDBError(
            "The query must give a column nucleus, cell or name, and last the value to colour by."
        )
    given = table[key].combine_chunks().cast(pa.string())
    if len(pc.unique(given.drop_null())) < len(given.drop_null()):
        raise EmbryoDBError(f"The query has several rows for one {key}. Add a WHERE or a GROUP BY.")
    rows = pc.index_in(pa.array(own[key]).cast(pa.string()), given, skip_nulls=True)
    values = table.column(len(keys)).combine_chunks().take(rows)
    if values.null_count == len(values):
        raise EmbryoDBError(f"The query gives a value for no {key} of {specimen}.")
    if pa.types.is_nested(values.type):
        raise EmbryoDBError(f"The query's last column, {heading}, must hold numbers or text.")
    return heading, values


def founders_of(
    snapshot: Snapshot,
    specimen: str,
    lineage: Lineage,
    chosen: Sequence[str | int],
    *,
    all_roots: bool = False,
) -> Ints:
    """Each cell's nearest chosen cell at or above it, or -1. With no choice, the founders are the viewer's.

    Args:
        all_roots: Where those are roots, count the ones that never divide too, as SQL does.
    """
    cells, tops = lineage.cells, [find_cell(snapshot, specimen, lineage, cell) for cell in chosen]
    depth = usual_depth(cells)
    if all_roots and not tops and not depth:
        return cells.root
    return cells.founder_among(tops or founders(cells, depth))
