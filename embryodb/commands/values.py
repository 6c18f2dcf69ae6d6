"""Store what was measured of a gene with its scores, and read them back."""

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from embryodb.core.arrays import Floats
from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Lineage
from embryodb.expression.background import Control, Scores, positive, score_values
from embryodb.measure.channels import ENRICHMENT
from embryodb.store.choices import roles
from embryodb.store.curated_nuclei import deleted
from embryodb.store.genes import VALUES
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage
from embryodb.store.transaction import Transaction

DIGITS = 3  # of a stored score
CERTAIN = 0.99  # a ubiquity from which too few of those digits are left of the other reading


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
    if np.isnan(raw).all():
        raise EmbryoDBError(f"{specimen} has no value for {gene}. Name a column or channel that has some.")
    measured = ~np.isnan(raw) & ~deleted(transaction, specimen, lineage)
    around = lineage.features.get(ENRICHMENT + gene)
    known = around is not None and pa.types.is_floating(around.type)
    found = score_values(raw, lineage.position, lineage.frame, np.asarray(around) if known else None)
    rows = {
        "nucleus": lineage.nucleus[measured],
        "value": raw[measured],
        "score": found.score()[measured].round(DIGITS),
        "background": _few_bits(found.background[measured]),
        "ubiquity": np.full(measured.sum(), round(found.ubiquity, 2 * DIGITS)),
    }
    transaction.put(VALUES, rows, specimen=specimen, gene=gene)


def read_scores(
    snapshot: Snapshot, specimen: str, lineage: Lineage, gene: str, control: Control | None = None
) -> Scores:
    """A specimen's values and scores. They are fitted anew against a control, or if no background was stored."""
    table = snapshot.read(
        VALUES, specimen, gene=gene, columns=["nucleus", "value", "score", "background", "ubiquity"]
    )
    value, score, background = found = np.full((3, len(lineage)), np.nan)
    if not len(table):
        return Scores(value, background, score, 0.0)
    found[:, lineage.rows_of(table["nucleus"].to_numpy())] = [one.to_numpy() for one in table.columns[1:4]]
    if control or table["ubiquity"].null_count:
        return score_values(value, lineage.position, lineage.frame, control=control)
    ubiquity = table["ubiquity"][0].as_py()
    if ubiquity <= CERTAIN:
        score = ((score - ubiquity * positive(value)) / (1 - ubiquity)).clip(0, 1)
    return Scores(value, background, score, ubiquity)


def read_control(snapshot: Snapshot, controls: list[str], gene: str) -> Control | None:
    """What those of some blank specimens that have the gene show."""
    values, positions = [], []
    for specimen in controls:
        if len(table := snapshot.read(VALUES, specimen, gene=gene, columns=["nucleus", "value"])):
            lineage = read_lineage(snapshot, specimen, renamed=False)
            values.append(table["value"].to_numpy().astype(np.float64))
            positions.append(lineage.position[lineage.rows_of(table["nucleus"].to_numpy())])
    return Control.of(np.concatenate(values), np.concatenate(positions)) if values else None


def read_signal(snapshot: Snapshot, specimen: str, lineage: Lineage, gene: str) -> Floats:
    """A specimen's own values less their background, in its own units; NaN where there is none."""
    controls = [name for name, role in roles(snapshot).items() if role == "control" and name != specimen]
    return read_scores(snapshot, specimen, lineage, gene, read_control(snapshot, controls, gene)).signal()


def _few_bits(values: Floats) -> Floats:
    """Rounded to a part in 30,000, which compresses well."""
    return (values.astype(np.float32).view(np.uint32) + 0x80 & 0xFFFFFF00).view(np.float32)
