"""Store what was measured of a gene, with its scores."""

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Floats, Lineage
from embryodb.expression.normalise import normalise
from embryodb.spec.tables.expression import ENRICHMENT
from embryodb.store.genes import read_values
from embryodb.store.snapshot import Snapshot
from embryodb.store.transaction import Transaction


def store_values(
    transaction: Transaction, specimen: str, lineage: Lineage, gene: str, values: ArrayLike
) -> None:
    """Write one raw value for each row of `lineage`, with NaN where there is none."""
    raw = np.asarray(values, np.float64)
    if len(wild := np.flatnonzero(np.abs(raw) > np.finfo(np.float32).max)):
        raise EmbryoDBError(
            f"{specimen}, nucleus {lineage.source_ids[wild[0]]}: {raw[wild[0]]} is no value for {gene}. "
            "Correct it, or leave it empty."
        )
    measured = ~np.isnan(raw)
    if not measured.any():
        raise EmbryoDBError(f"{specimen} has no value for {gene}. Name a column or channel that has some.")
    around = lineage.features.get(ENRICHMENT + gene)
    known = around is not None and pa.types.is_floating(around.type)
    score = normalise(raw, lineage.position, lineage.frame, np.asarray(around) if known else None).round(3)
    rows = {"nucleus": lineage.nucleus[measured], "value": raw[measured], "score": score[measured]}
    transaction.put("expression_values", rows, specimen=specimen, gene=gene)


def read_signal(snapshot: Snapshot, specimen: str, lineage: Lineage, gene: str) -> Floats:
    """A specimen's own values less their background, in its own units; NaN where there is none."""
    value, score = (read_values(snapshot, specimen, lineage, gene, one) for one in ("value", "score"))
    return value - (np.median(value[score < 0.5]) if (score < 0.5).any() else 0)
