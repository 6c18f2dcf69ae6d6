"""The numbers that cells can be coloured by, for a whole specimen."""

import numpy as np

from embryodb.expression.spans import read_probability
from embryodb.lineage import Lineage
from embryodb.lineage.model import Floats
from embryodb.spec.tables.expression import EVIDENCE
from embryodb.store.snapshot import Snapshot
from embryodb.viewer.tree import DEPTHS, founder_of, variance_over_time

UNKNOWN = 255  # in place of a percentage


def variances(lineage: Lineage, values: Floats) -> list[tuple[Floats, Floats]]:
    """Within and between lineages in each frame, for the founders of each depth."""
    return [variance_over_time(lineage, values, founder_of(lineage.cells, depth)) for depth in DEPTHS]


def gene_scores(snapshot: Snapshot, specimen: str, lineage: Lineage, gene: str) -> Floats:
    """What was measured in each row, from 0 to 1, or NaN."""
    table = snapshot.read("expression_values", specimen, gene=gene, columns=["nucleus", "score"])
    scores = np.full(len(lineage), np.nan)
    scores[lineage.rows_of(table["nucleus"].to_numpy())] = table["score"].to_numpy()
    return scores


def gene_states(snapshot: Snapshot, specimen: str, lineage: Lineage, gene: str) -> dict[str, np.ndarray]:
    """The `state` of each row, and its `evidence` as an index into `EVIDENCE`."""
    spans = snapshot.read("expression_spans", specimen, gene=gene)
    lengths = np.diff(lineage.rows_in(spans["cell"], spans["first_frame"]), append=len(lineage))
    columns = {"state": spans["state"], "evidence": list(map(EVIDENCE.index, spans["evidence"].to_pylist()))}
    return {name: np.repeat(np.asarray(values, np.uint8), lengths) for name, values in columns.items()}


def gene_content(snapshot: Snapshot, specimen: str, lineage: Lineage, gene: str, inferred: bool) -> dict:
    """A gene's probability and states, or else its measured score. Levels are percentages by row."""
    levels = (read_probability if inferred else gene_scores)(snapshot, specimen, lineage, gene)
    return {
        "percent": np.nan_to_num(np.round(levels * 100), nan=UNKNOWN).astype(np.uint8),
        "variance": variances(lineage, levels),
        **(gene_states(snapshot, specimen, lineage, gene) if inferred else {}),
    }


def covariances(snapshot: Snapshot, specimen: str, lineage: Lineage) -> Floats:
    """The covariance between embryos of each row of a canonical specimen; NaN where only one has it."""
    table = snapshot.read("canonical_positions", specimen)
    found = np.full((len(lineage), 9), np.nan, np.float32)
    names = ("cov_" + "".join(sorted(a + b)) for a in "xyz" for b in "xyz")
    found[lineage.rows_in(table["cell"], table["frame"])] = np.column_stack([table[name] for name in names])
    return found.reshape(-1, 3, 3)


def ellipsoid_axes(covariance: Floats) -> Floats:
    """Three right-handed half axes, as rows, that reach one SD. None is thinner than a tenth of the longest."""
    values, vectors = np.linalg.eigh(np.nan_to_num(covariance))
    lengths = np.sqrt(np.maximum(values, values[:, 2:].clip(0) / 100))
    return (vectors * np.linalg.det(vectors)[:, None, None] * lengths[:, None]).transpose(0, 2, 1)


def stereotypy(snapshot: Snapshot, specimen: str, lineage: Lineage, covariance: Floats) -> dict[str, Floats]:
    """For each canonical cell, the SD between embryos of its position and of its division, and its presence."""
    table = snapshot.read("canonical_cells", specimen).sort_by("cell")
    variance = np.trace(covariance, axis1=1, axis2=2)
    known, count = ~np.isnan(variance), len(lineage.cells)
    with np.errstate(invalid="ignore"):
        cell = lineage.cell[known]
        spread = np.sqrt(np.bincount(cell, variance[known], count) / np.bincount(cell, minlength=count))
    return {
        "spread": spread,
        "timing": table["division_time_sd"].to_numpy(),
        "presence": table["presence"].to_numpy(),
    }
