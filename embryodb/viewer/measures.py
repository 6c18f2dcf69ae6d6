"""The numbers that cells can be coloured by, for a whole specimen."""

import numpy as np

from embryodb.core.arrays import means
from embryodb.core.lineage import Floats, Lineage
from embryodb.store.genes import read_states, read_values
from embryodb.store.snapshot import Snapshot
from embryodb.viewer.tree import DEPTHS, founder_of, variance_over_time

UNKNOWN = 255  # in place of a percentage


def variances(lineage: Lineage, values: Floats) -> list[tuple[Floats, Floats]]:
    """Within and between lineages in each frame, for the founders of each depth."""
    return [variance_over_time(lineage, values, founder_of(lineage.cells, depth)) for depth in DEPTHS]


def ellipsoid_axes(covariance: Floats) -> Floats:
    """Three right-handed half axes, as rows, that reach one SD. None is thinner than a tenth of the longest."""
    values, vectors = np.linalg.eigh(np.nan_to_num(covariance))
    lengths = np.sqrt(np.maximum(values, values[:, 2:].clip(0) / 100))
    return (vectors * np.linalg.det(vectors)[:, None, None] * lengths[:, None]).transpose(0, 2, 1)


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
