"""What an atlas knows of a specimen's measured genes, as matrices."""

from dataclasses import dataclass

import numpy as np

from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Floats, Ints, Lineage
from embryodb.query.resolving import rows_at_time
from embryodb.spec import Key
from embryodb.spec.tables.expression import EVIDENCE
from embryodb.store.genes import STATES, VALUES, is_expressed, read_states, read_values
from embryodb.store.snapshot import Snapshot


@dataclass(frozen=True)
class Stains:
    """Matrices of nuclei by genes, with NaN where there is no value."""

    genes: list[str]
    expressed: list[bool]  # whether `express` has given the gene states
    score: Floats
    state: Floats
    probability: Floats
    evidence: Ints  # an index into EVIDENCE; -1 where there is no state

    @property
    def markers(self) -> Floats:
        """The chance that a gene is on: from its states unless they rest on the prior alone, else its scores."""
        informed = np.where(self.evidence > EVIDENCE.index("prior"), self.probability, np.nan)
        return np.where(self.expressed, informed, self.score)


def read_stains(snapshot: Snapshot, specimen: str, lineage: Lineage, rows: Ints, genes: list[str]) -> Stains:
    """The genes in these rows of the specimen's lineage."""
    score, state, probability = np.full((3, len(rows), len(genes)), np.nan, np.float32)
    evidence = np.full(score.shape, -1, np.int8)
    expressed = [is_expressed(snapshot, specimen, gene) for gene in genes]
    for column, gene in enumerate(genes):
        score[:, column] = read_values(snapshot, specimen, lineage, gene, "score")[rows]
        if expressed[column]:
            states = read_states(snapshot, specimen, lineage, gene)
            state[:, column], probability[:, column] = states.state[rows], states.probability[rows]
            evidence[:, column] = states.evidence[rows]
    return Stains(genes, expressed, score, state, probability, evidence)


def stain_keys(specimen: str, gene: str, expressed: bool) -> list[Key]:
    """The inputs of what rests on one marker. States, once there, take the place of scores."""
    return [Key(table, specimen, gene) for table in ([STATES] if expressed else [STATES, VALUES])]


def rows_at(
    snapshot: Snapshot, specimen: str, lineage: Lineage, time: str | float | None, genes: list[str]
) -> Ints:
    """The rows of the frame nearest to a time. Without one, of the only frame in which genes were observed."""
    if not len(lineage):
        raise EmbryoDBError(f"{specimen} has no nuclei yet. Segment it first.")
    if time is not None:
        return rows_at_time(snapshot, specimen, lineage, time)
    frames = np.unique(lineage.frame)
    if len(frames) > 1:
        stains = read_stains(snapshot, specimen, lineage, np.arange(len(lineage)), genes)
        observed = (stains.evidence >= EVIDENCE.index("observed")) | ~np.isnan(stains.score)
        frames = np.unique(lineage.frame[observed.any(axis=1)])
    if len(frames) != 1:
        raise EmbryoDBError(
            f"{specimen} runs from time {lineage.times[0]:g} to {lineage.times[-1]:g}. "
            "Give --time with the stage that was sequenced."
        )
    return lineage.rows_at(frames[0])
