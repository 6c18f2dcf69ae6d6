"""Read what is stored of a specimen's genes, with an entry for each row of its lineage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.arrays import Flags, Floats, Ints
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.core.names import find_name
from embryodb.spec.tables.expression import EVIDENCE
from embryodb.store.snapshot import Snapshot

VALUES, STATES, LEVELS = "expression_values", "expression_spans", "expression_knots"


@dataclass(frozen=True)
class StoredStates:
    state: Ints
    probability: Floats  # of being on
    evidence: Ints  # an index into EVIDENCE

    @property
    def known(self) -> Flags:
        """Where evidence reaches. Elsewhere a state of 0 does not mean off."""
        return self.evidence != EVIDENCE.index("prior")


@dataclass(frozen=True)
class StoredLevels:
    """The columns of the view `expression_levels`, with NaN where a nucleus has no level."""

    level: Floats
    se: Floats
    spread: Floats
    n_embryos: Ints

    @property
    def sd(self) -> Floats:
        return np.hypot(self.se, self.spread)


def measured_genes(snapshot: Snapshot, specimen: str, wanted: Sequence[str] = ()) -> list[str]:
    """The specimen's genes, or those of them that are asked for, as the atlas spells them."""
    parts = snapshot.parts(VALUES, specimen) + snapshot.parts(STATES, specimen)
    known = sorted({part["gene"] for part in parts}, key=lambda gene: (gene.casefold(), gene))
    found = [find_name(gene, snapshot.genes) or gene for gene in wanted]
    if missing := [gene for gene in found if gene not in known]:
        raise EmbryoDBError(
            f"{specimen} has no gene {listing(missing)}. It has: {listing(known, 20) or 'none'}."
        )
    return list(dict.fromkeys(found)) or known


def is_expressed(snapshot: Snapshot, specimen: str, gene: str) -> bool:
    """Whether `express` has given the gene states."""
    return bool(snapshot.parts(STATES, specimen, gene=gene))


def has_levels(snapshot: Snapshot, specimen: str, gene: str) -> bool:
    """Whether `express` has given the gene levels. Curated states alone give none."""
    return snapshot.row_count(LEVELS, specimen, gene=gene) > 0


def read_values(
    snapshot: Snapshot, specimen: str, lineage: Lineage, gene: str, column: Literal["score", "value"]
) -> Floats:
    """What was measured, or its score from 0 to 1; NaN where there is none."""
    table = snapshot.read(VALUES, specimen, gene=gene, columns=["nucleus", column])
    found = np.full(len(lineage), np.nan)
    found[lineage.rows_of(table["nucleus"].to_numpy())] = table[column].to_numpy()
    return found


def read_states(snapshot: Snapshot, specimen: str, lineage: Lineage, gene: str) -> StoredStates:
    """Of a gene that `is_expressed`."""
    columns = ["cell", "first_frame", "state", "probability", "evidence"]
    spans = snapshot.read(STATES, specimen, gene=gene, columns=columns)
    lengths = np.diff(lineage.rows_in(spans["cell"], spans["first_frame"]), append=len(lineage))
    evidence = pc.index_in(spans["evidence"], pa.array(EVIDENCE)).cast(pa.int8())
    return StoredStates(
        *(np.repeat(one, lengths) for one in (spans["state"], spans["probability"], evidence))
    )


def read_levels(snapshot: Snapshot, specimen: str, lineage: Lineage, gene: str) -> StoredLevels:
    """Of any gene: all NaN unless it `has_levels`."""
    knots = snapshot.read(LEVELS, specimen, gene=gene)
    columns, counts = np.full((3, len(lineage)), np.nan), np.zeros(len(lineage), np.int32)
    if len(knots):
        at = lineage.rows_in(knots["cell"], knots["frame"])
        rows = np.flatnonzero(np.isin(lineage.cell, lineage.cell[at]))
        key = lineage.cell * (np.ptp(lineage.frames) + 1.0) + lineage.frame
        for column, name in zip(columns, ("level", "se", "spread"), strict=True):
            column[rows] = np.interp(key[rows], key[at], knots[name])
        counts[rows] = knots["n_embryos"].to_numpy()[np.searchsorted(at, rows, "right") - 1]
    return StoredLevels(columns[0], columns[1], columns[2], counts)
