"""A specimen's measured genes as matrices, and which of them can serve as markers."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from embryodb.core.arrays import Floats, Ints
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.core.names import find_name, other_spellings
from embryodb.formats.counts.matrix import Counts
from embryodb.query.session import Session, rows_at_time
from embryodb.scrna import parameters
from embryodb.scrna.matrices import TINY
from embryodb.spec import Key
from embryodb.spec.tables.expression import EVIDENCE
from embryodb.store.annotations import has_annotations
from embryodb.store.genes import (
    LEVELS,
    STATES,
    VALUES,
    has_levels,
    is_expressed,
    read_levels,
    read_states,
    read_values,
)
from embryodb.store.parquet import verify
from embryodb.store.snapshot import Snapshot


@dataclass(frozen=True)
class Stains:
    """Matrices of nuclei by genes, with NaN where nothing is known."""

    basis: list[str]  # of each gene as a marker: levels, states or scores
    value: Floats
    score: Floats
    state: Floats
    probability: Floats
    level: Floats
    level_sd: Floats
    evidence: Ints  # an index into EVIDENCE; -1 where there is no state

    @property
    def on(self) -> Floats:
        """States where `express` has given them, else scores."""
        return np.where(np.isin(self.basis, "scores"), self.score, self.state)

    @property
    def markers(self) -> Floats:
        """From 0 to 1: a gene's score, or the probability that it is on, which is less where its level is low."""
        bright = _bright(self.level)
        share = np.divide(self.level, bright, out=np.ones_like(self.level), where=self.level < bright)
        graded = np.where(np.isnan(self.state), np.nan, self.probability * share**parameters.LEVEL_POWER)
        return np.where(np.isin(self.basis, "scores"), self.score, graded)


def read_stains(snapshot: Snapshot, specimen: str, lineage: Lineage, rows: Ints, genes: list[str]) -> Stains:
    """The genes in these rows of the specimen's lineage."""
    matrices = np.full((6, len(rows), len(genes)), np.nan, np.float32)
    value, score, state, probability, level, level_sd = matrices
    evidence, basis = np.full(score.shape, -1, np.int8), ["scores"] * len(genes)
    for column, gene in enumerate(genes):
        value[:, column] = read_values(snapshot, specimen, lineage, gene, "value")[rows]
        score[:, column] = read_values(snapshot, specimen, lineage, gene, "score")[rows]
        if is_expressed(snapshot, specimen, gene):
            states = read_states(snapshot, specimen, lineage, gene)
            state[:, column] = np.where(states.known[rows], states.state[rows], np.nan)
            probability[:, column], evidence[:, column] = states.probability[rows], states.evidence[rows]
            basis[column] = "states"
            if has_levels(snapshot, specimen, gene):
                levels = read_levels(snapshot, specimen, lineage, gene)
                level[:, column], level_sd[:, column] = levels.level[rows], levels.sd[rows]
                basis[column] = "levels"
    return Stains(basis, value, score, state, probability, level, level_sd, evidence)


def read_markers(
    snapshot: Snapshot, specimen: str, lineage: Lineage, rows: Ints, genes: list[str]
) -> tuple[Floats, list[str]]:
    """Rows by genes, and each gene's basis.

    A live reporter is seen after its transcript, so it is read later in the cell's life. Stable reporters also outlast
    it, which shows in levels that go on rising. As far as they do, what a cell had inherited is taken off.
    """
    cell, time = lineage.cell[rows], lineage.time[rows]
    now = read_stains(snapshot, specimen, lineage, rows, genes)
    markers, live = now.markers, np.array([_has_reporter(snapshot, specimen, gene, time) for gene in genes])
    if live.any():
        window = parameters.REPORTER_WINDOW * lineage.cycle_length(time[0])
        ends = _ancestors_at(lineage, cell, time - window), lineage.rows_at_time(cell, time + window)
        before, after = (read_stains(snapshot, specimen, lineage, end, genes) for end in ends)
        growth = np.median((_bright(after.level) / (_bright(before.level) + TINY))[live]) - 1
        inherited = growth.clip(0, parameters.PERDURANCE) * np.nan_to_num(before.level)
        made = replace(after, level=(after.level - inherited).clip(0)).markers
        markers = np.where(live & ~np.isnan(made), made, markers)
    return markers, now.basis


def _bright(level: Floats) -> Floats:
    """Each gene's level from which it is fully on."""
    return np.quantile(np.nan_to_num(level), parameters.BRIGHT_QUANTILE, axis=0) if len(level) else level


def _ancestors_at(lineage: Lineage, cell: Ints, time: Floats) -> Ints:
    """The row of each cell, or of its ancestor, that is nearest to an earlier time."""
    birth, parent = lineage.lifetimes[0], lineage.cells.parent
    while (unborn := (birth[cell] > time) & (parent[cell] >= 0)).any():
        cell = np.where(unborn, parent[cell], cell)
    return lineage.rows_at_time(cell, time)


def _has_reporter(snapshot: Snapshot, specimen: str, gene: str, times: Floats) -> bool:
    """Whether the gene's levels at these times rest on a live reporter."""
    return has_levels(snapshot, specimen, gene) and any(
        source["kind"] == "reporter"
        and source["status"] in ("confirmed", "unconfirmed")
        and source["first_time"] <= times.max()
        and source["last_time"] >= times.min()
        for source in snapshot.read("expression_sources", specimen, gene=gene).to_pylist()
    )


def read_traits(snapshot: Snapshot, specimen: str, cells: Ints) -> sparse.csr_array | None:
    """These cells by their annotations, if they have any. A cell and its `homologue` have one in common."""
    if not has_annotations(snapshot):
        return None
    for part in snapshot.parts("annotations"):
        verify(snapshot, part)  # SQL checks no checksums
    query = """SELECT cell, share * probability, dense_rank() OVER (ORDER BY key,
            if(key = 'homologue', list_sort([name, value]), [value])) - 1
        FROM cell_annotations WHERE specimen = $specimen ORDER BY ALL"""
    found = Session(snapshot).relation(query, {"specimen": specimen}).fetchall()
    if not found:
        return None
    cell, share, trait = map(np.array, zip(*found, strict=True))
    shape = (max(cell.max(), cells.max()) + 1, trait.max() + 1)
    return sparse.csr_array((share.astype(np.float32), (cell, trait)), shape=shape)[cells]


def marker_keys(specimen: str, gene: str, basis: str) -> list[Key]:
    """The inputs of what rests on one marker. States and levels, once there, take the place of scores."""
    return [Key(table, specimen, gene) for table in (STATES, VALUES if basis == "scores" else LEVELS)]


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


def usable_markers(
    specimen: str, genes: list[str], stained: Floats, data: Counts
) -> tuple[dict[str, int], list[str]]:
    """The column in the counts of each gene that tells cells apart on both sides, and why others do not."""
    shared = _shared_genes(specimen, genes, data)
    levels = data.matrix[:, list(shared.values())]
    varies = dict(zip(shared, levels.max(axis=0).toarray() > levels.min(axis=0).toarray(), strict=True))
    faults: dict[str, list[str]] = {}
    for gene, chance in zip(genes, stained.T, strict=True):
        if gene not in shared:
            fault = f"not in {data.path.name}"
        elif np.isnan(chance).all():
            fault = f"not measured in {specimen} near that time"
        elif np.nanmax(chance) - np.nanmin(chance) < parameters.LEAST_CONTRAST:
            fault = f"on in all of {specimen}'s cells or in none"
        elif not varies[gene]:
            fault = "the same in all sequenced cells"
        else:
            continue
        faults.setdefault(fault, []).append(gene)
        shared.pop(gene, None)
    notes = [f"Not used as markers, being {fault}: {listing(names)}." for fault, names in faults.items()]
    if not shared:
        raise EmbryoDBError(" ".join(["No marker is left: choose another time or other cells.", *notes]))
    return shared, notes


def _shared_genes(specimen: str, genes: list[str], data: Counts) -> dict[str, int]:
    """Names match whatever their letter case, unless either side tells two genes apart by it, as in flies."""
    lower = {gene.lower() for gene in genes}
    column_of = {name: column for column, name in enumerate(data.genes) if name.lower() in lower}
    shared = {}
    for gene in genes:
        if gene in column_of or len(other_spellings(gene, genes)) == 1:
            try:
                name = find_name(gene, column_of)
            except EmbryoDBError:
                names = listing(other_spellings(gene, column_of))
                raise EmbryoDBError(
                    f"{data.path}: {names} could each be the marker {gene}. Rename one with --gene-names."
                ) from None
            if name is not None:
                shared[gene] = column_of[name]
    if not shared:
        raise EmbryoDBError(
            f"{data.path} and {specimen} share no gene. The counts have {listing(data.genes)}; {specimen} has "
            f"{listing(genes)}. Give --gene-names with a table of ids and names."
        )
    return shared
