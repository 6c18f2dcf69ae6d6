"""What the page can colour a specimen's cells by: genes, stereotypy, annotations and differences."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow.compute as pc

from embryodb.core.arrays import means
from embryodb.core.lineage import Floats, Lineage
from embryodb.core.names import name_key
from embryodb.query.session import Session
from embryodb.store.annotations import has_annotations
from embryodb.store.genes import read_levels, read_states, read_values
from embryodb.store.snapshot import Snapshot
from embryodb.viewer.tree import DEPTHS, founder_of, variance_over_time

UNKNOWN = 255  # in place of a percentage
EFFECTS = {"position": "distance", "division_axis": "degrees", "presence": "difference in share"}


def variances(lineage: Lineage, values: Floats) -> list[tuple[Floats, Floats]]:
    """Within and between lineages in each frame, for the founders of each depth."""
    return [variance_over_time(lineage, values, founder_of(lineage.cells, depth)) for depth in DEPTHS]


def gene_content(snapshot: Snapshot, specimen: str, lineage: Lineage, gene: str, inferred: bool) -> dict:
    """A gene's probability and states, or else its measured score. Levels are percentages by row."""
    if inferred:
        states = read_states(snapshot, specimen, lineage, gene)
        levels, more = states.probability, {"state": states.state, "evidence": states.evidence}
    else:
        levels, more = read_values(snapshot, specimen, lineage, gene, "score"), {}
    percent = np.nan_to_num(np.round(levels * 100), nan=UNKNOWN).astype(np.uint8)
    return {"percent": percent, "variance": variances(lineage, levels), **more}


def stereotypy(snapshot: Snapshot, specimen: str, lineage: Lineage, covariance: Floats) -> dict[str, Floats]:
    """For each canonical cell, the SD between embryos of its position and of its division, and its presence."""
    table = snapshot.read("canonical_cells", specimen).sort_by("cell")
    variance = means(lineage.cell, np.trace(covariance, axis1=1, axis2=2), len(lineage.cells))
    return {
        "spread": np.sqrt(variance),
        "timing": table["division_time_sd"].to_numpy(),
        "presence": table["presence"].to_numpy(),
    }


def level_content(snapshot: Snapshot, specimen: str, lineage: Lineage, gene: str) -> dict[str, Floats]:
    levels = read_levels(snapshot, specimen, lineage, gene)
    return {"level": levels.level, "sd": levels.sd}


def annotation_content(snapshot: Snapshot, specimen: str, lineage: Lineage) -> dict[str, dict[str, Any]]:
    """For each key: its `values`, and for each cell the place among them of its commonest, with that one's share."""
    if not has_annotations(snapshot):
        return {}
    session = Session(Snapshot(snapshot.root, snapshot.manifest, filesystem=snapshot.filesystem))
    query = """SELECT DISTINCT ON (key, cell) key, cell, value, share FROM cell_annotations WHERE specimen = ?
        ORDER BY key, cell, share DESC, value"""
    table, content = session.relation(query, [specimen]).to_arrow_table(), {}
    for key in table["key"].unique().to_pylist():
        rows = table.filter(pc.field("key") == key)
        values, codes = np.unique(rows["value"].to_numpy(), return_inverse=True)
        value, share = np.full(len(lineage.cells), -1), np.zeros(len(lineage.cells))
        value[rows["cell"]], share[rows["cell"]] = codes, rows["share"]
        content[key] = {"values": values.tolist(), "value": value, "share": share}
    return content


def difference_tests(snapshot: Snapshot, lineage: Lineage) -> dict[str, dict[str, Any]]:
    """By the title of each test that is about some of these cells: their `effect` and `q`, and what the effect is.

    The test of a clade colours its cells, those of a smaller clade last.
    """
    cells, found = lineage.cells, defaultdict(list)
    if not len(table := snapshot.read("differences").filter(pc.field("level") != "embryo")):
        return {}
    named = {name_key(name): cell for cell, name in enumerate(cells.name) if name}
    several = len(table["comparison"].unique()) > 1
    for row in table.to_pylist():
        if (cell := named.get(name_key(row["name"]))) is not None:
            what = row["gene"] or row["measure"].replace("_", " ")
            title = f"{row['condition']}: {what} by {row['level']}" + f" ({row['comparison']})" * several
            found[title].append((cell, row))
    tests = {}
    for title, rows in found.items():
        effect, q = np.full((2, len(cells)), np.nan)
        for cell, row in sorted(rows, key=lambda pair: pair[0]):
            span = slice(cell, cells.subtree_end[cell] if row["level"] == "clade" else cell + 1)
            effect[span], q[span] = row["effect"], np.nan if row["q"] is None else row["q"]
        tests[title] = {"effect": effect, "q": q, "unit": EFFECTS.get(rows[0][1]["measure"], "log2 ratio")}
    return tests
