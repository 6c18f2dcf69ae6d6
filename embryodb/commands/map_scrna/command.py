"""The `map-scrna` command."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from embryodb.atlas import AtlasLike, transaction
from embryodb.commands.map_scrna import stored
from embryodb.commands.map_scrna.markers import (
    marker_keys,
    read_markers,
    read_traits,
    rows_at,
    usable_markers,
)
from embryodb.core.arrays import Floats, Texts
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.core.options import require_choice, several
from embryodb.core.report import Record, Report
from embryodb.core.text import aligned, counted
from embryodb.formats.counts import matrix as sequenced
from embryodb.formats.counts.files import read_counts
from embryodb.formats.counts.matrix import Counts
from embryodb.query.session import Session, user_errors
from embryodb.scrna.mapping import Method, map_cells
from embryodb.scrna.parameters import EVEN_ODDS, FEW_MARKERS, MOST_PROFILES, SPAN
from embryodb.scrna.sites import sites_of, stretch
from embryodb.spec import Key
from embryodb.store.genes import measured_genes
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import lineage_keys, read_lineage
from embryodb.store.transaction import Transaction

FEWEST_CELLS = 4
BLANKS = ("", "na", "nan")  # in a column of ages
LOW_SUPPORT, LOW_CERTAINTY = 0.3, 0.5  # below which the report warns


@dataclass(frozen=True)
class MappingReport(Report):
    specimen: str
    time: float
    cells: int
    sequenced: int
    genes: int
    lineage_weight: float
    accuracy: dict[str, float | None]  # of each marker, imputed from the others
    weights: dict[str, float]  # of each marker
    confidence: float | None  # the probability that the markers agree better than by chance
    notes: list[str]

    @property
    def median_accuracy(self) -> float | None:
        known = [r for r in self.accuracy.values() if r is not None]
        return float(np.median(known)) if known else None

    def records(self) -> Iterable[Record]:
        return [{"marker": gene, "r": r, "weight": self.weights[gene]} for gene, r in self.accuracy.items()]

    def __str__(self) -> str:
        lines = [
            f"Mapped {counted(self.sequenced, 'sequenced cell')} onto {counted(self.cells, 'cell')} of "
            f"{self.specimen} at time {self.time:g}, through {counted(len(self.accuracy), 'marker')}, "
            f"with a lineage weight of {self.lineage_weight:g}.",
            f"imputed_expression now has {counted(self.genes, 'gene')} there.",
        ]
        if self.confidence is not None and self.confidence < EVEN_ODDS:
            advice = "Check the stage, the cells and the genes' names."
            if len(self.accuracy) <= FEW_MARKERS:
                advice += " So few markers can fail this test even if the mapping is right: stain more."
            warning = "This mapping is no better than chance at predicting one marker from the others"
            lines.insert(0, f"{warning}, so `support` is low. {advice}")
        if self.median_accuracy is None:
            lines.append("Leave-one-marker-out accuracy is unknown, as there is only one marker.")
        else:
            lines.append(f"Leave-one-marker-out accuracy (Pearson's r): median {self.median_accuracy:.2f}")
            rows = [
                (gene, round(r or 0, 2), round(self.weights[gene], 2)) for gene, r in self.accuracy.items()
            ]
            lines.append(aligned(["marker", "r", "weight"], rows))
        return "\n".join(lines + self.notes)


def map_scrna(
    atlas: AtlasLike,
    counts: Path,
    *,
    on: str,
    time: str | float | None = None,
    span: str | float | None = None,
    age: str | None = None,
    batch: str | None = None,
    embedding: str | None = None,
    select: str | Sequence[str] = (),
    label: str | Sequence[str] = (),
    metadata: Path | None = None,
    gene_names: str | Path | None = None,
    layer: str | None = None,
    marker: str | Sequence[str] = (),
    method: Method = "field",
    unbalanced: bool | None = None,
    average: bool = False,
    lineage_weight: float | None = None,
    seed: int = 0,
) -> MappingReport:
    """Place sequenced cells on a specimen's lineage, and impute at one stage the genes that were not stained.

    Args:
        counts: An h5ad file, a Matrix Market file or its folder, a 10x .h5 file, or a table of cells and genes.
        on: The specimen, which must share some genes with the counts.
        time: The stage to impute, such as 16h. By default the median --age, or else the one frame in which
            the genes were observed.
        span: How long before and after the stage the sequenced cells may have lived, such as 1h. By default half
            a cell cycle, or as far as their ages reach.
        age: A column of the cells' metadata with their ages on the specimen's clock: minutes, or such as 16h.
        batch: A column of the cells' metadata, whose effect is removed before cells are compared.
        embedding: A matrix in an h5ad file's obsm, such as X_scvi, to use in place of principal components.
        select: COLUMN=VALUE, to use only such cells. Repeat it for further values or columns.
        label: A column of the cells' metadata, such as cell type, to carry onto the specimen.
        metadata: A table of cell ids and further columns, for the options that name a column.
        gene_names: A column of the genes' metadata, or a table of ids and names, that names the genes. By default
            the column that has the most markers.
        layer: The matrix of an h5ad file: a layer or raw. By default X, or raw if that has more markers.
        marker: A gene to map through. By default all that both sides have.
        method: field fits a smooth field of expression; gromov is novoSpaRc's fused Gromov-Wasserstein.
        unbalanced: Leave out sequenced populations that the specimen lacks. By default only if the markers show
            that there are some. If false, every sequenced cell is used equally.
        average: First reduce the sequenced cells, by k-means, to as many as the specimen has.
        lineage_weight: From 0, for space alone, to 1, for lineage alone. By default what suits the markers.
        seed: For the random starts.
    """
    select, label, marker = several(select), several(label), several(marker)
    parameters = {name: value for name, value in locals().items() if name not in ("atlas", "seed")}
    if lineage_weight is not None and not 0 <= lineage_weight <= 1:
        raise EmbryoDBError(f"--lineage-weight must be from 0 to 1, not {lineage_weight}.")
    if seed < 0:
        raise EmbryoDBError("--seed must not be negative.")
    require_choice("--method", method, Method)
    with transaction(atlas, "map-scrna", parameters, seed=seed) as run:
        snapshot = run.snapshot
        lineage = read_lineage(snapshot, on)
        if not (genes := measured_genes(snapshot, on, marker)):
            raise EmbryoDBError(
                f"{on} has no genes to map through. Import it with --gene, or run express on it."
            )
        lineage.require_positions(on, "map-scrna")
        present = None if age and time is None else rows_at(snapshot, on, lineage, time, genes)
        columns = [*label, *filter(None, (age, batch)), *(one.partition("=")[0].strip() for one in select)]
        data = _load(Path(counts).expanduser(), genes, select, columns, metadata, gene_names, layer)
        ages = _ages(snapshot, on, lineage, data.annotation(age), age) if age else None
        if present is None:
            present = lineage.rows_near(float(np.nanmedian(ages)))  # type: ignore[arg-type]
        if min(len(present), len(data.cells)) < FEWEST_CELLS:
            raise EmbryoDBError(
                f"{on} has {counted(len(present), 'cell')} at that time, and {counts} gives {len(data.cells)} "
                f"with counts. Each side needs {FEWEST_CELLS}: choose another stage."
            )
        frame, stage = int(lineage.frame[present[0]]), float(lineage.time[present[0]])
        window = _window(snapshot, lineage, stage, span, ages)
        rows = stretch(lineage, present, *window)
        stained, basis = read_markers(snapshot, on, lineage, rows, genes)
        shared, notes = usable_markers(on, genes, stained, data)
        used = [genes.index(gene) for gene in shared]
        sites = sites_of(lineage, rows, len(present), stained[:, used], *window)
        sites = replace(sites, traits=read_traits(snapshot, on, lineage.cell[rows]))
        if lineage_weight and sites.ancestry is None:
            raise EmbryoDBError(f"No two cells of {on} are related at that time. Leave out --lineage-weight.")

        labels = {name: data.annotation(name) for name in label}
        options: dict[str, Any] = {
            "age": None if ages is None else (ages - stage) / lineage.cycle_length(stage),
            "batch": np.unique(data.annotation(batch), return_inverse=True)[1] if batch else None,
            "embedding": data.embedding(embedding) if embedding else None,
            "method": method,
            "unbalanced": unbalanced,
            "lineage_weight": lineage_weight,
            "most_profiles": min(len(present), 2 * MOST_PROFILES) if average else MOST_PROFILES,
            "seed": seed,
        }
        key = Key("scrna_mappings", on, name=str(frame))
        inputs = lineage_keys(on) + [key for i in used for key in marker_keys(on, genes[i], basis[i])]
        inputs.append(Key("annotations", on))
        traits = () if sites.traits is None else sparse.find(sites.traits)
        digest = _digest(data, [window, *traits, *shared, *labels, *labels.values(), *options.values()])
        if not run.is_current(key, inputs, {"sequenced": digest}):
            mapping = map_cells(sites, data.matrix, np.array(list(shared.values())), **options)
            tables = stored.tables(mapping, data, lineage, rows, shared, labels)
            tables["scrna_mappings"]["method"] = [method]
            tables["scrna_markers"]["basis"] = [basis[index] for index in used]
            run.drop("imputed_labels", on, name=key.name)
            for table, values in tables.items():
                frames = np.full(len(next(iter(values.values()))), frame)
                sources = inputs if table == key.table else [key]
                run.put(table, {**values, "frame": frames}, specimen=on, name=key.name, inputs=sources)
        return _report(run, key, stage, len(data.genes), [*data.notes, *notes])


def _load(
    path: Path,
    genes: list[str],
    select: list[str],
    annotations: list[str],
    metadata: Path | None,
    gene_names: str | Path | None,
    layer: str | None,
) -> Counts:
    data = read_counts(path, layer=layer, genes=genes, annotations=annotations)
    if metadata is not None:
        data = sequenced.with_metadata(data, Path(metadata), annotations)
    if select:
        data = sequenced.select(data, select)
    if gene_names is None:
        return sequenced.tidied(sequenced.best_named(data, genes))
    return sequenced.tidied(sequenced.with_gene_names(data, str(gene_names)))


def _minutes(snapshot: Snapshot, texts: Sequence[str], option: str) -> Floats:
    """Times as SQL reads them; NaN for a blank or NA."""
    with user_errors():
        query = "SELECT minutes(text) FROM unnest($texts::VARCHAR[]) given(text)"
        found = np.array(Session(snapshot).relation(query, {"texts": list(texts)}).fetchall(), float).ravel()
    known = np.isfinite(found)
    if bad := [
        text for text, good in zip(texts, known, strict=True) if not good and text.lower() not in BLANKS
    ]:
        raise EmbryoDBError(f"{option}: {listing(bad)} is not a time. Give minutes, or such as 16h.")
    return np.where(known, found, np.nan)


def _ages(snapshot: Snapshot, specimen: str, lineage: Lineage, texts: Texts, column: str) -> Floats:
    if len(lineage.frames) == 1:
        raise EmbryoDBError(f"{specimen} has one frame, so --age cannot apply. Choose cells with --select.")
    distinct, which = np.unique(texts, return_inverse=True)
    ages = _minutes(snapshot, distinct.tolist(), f"--age {column}")[which]
    first, last = lineage.times[[0, -1]]
    cycle = lineage.cycle_length([first, last])
    if not ((ages >= first - cycle[0]) & (ages <= last + cycle[1])).any():
        raise EmbryoDBError(
            f"{specimen} runs from time {first:g} to {last:g}, and no cell's {column} is near that: they have "
            f"{listing(distinct)}. Give ages with their unit, or set the specimen's clock with annotate --start-time."
        )
    return ages


def _window(
    snapshot: Snapshot, lineage: Lineage, stage: float, span: str | float | None, ages: Floats | None
) -> tuple[float, float]:
    """The times between which the sequenced cells may have lived."""
    if span is None:
        reach, stated = (
            SPAN * float(lineage.cycle_length(stage)),
            np.append([] if ages is None else ages, stage),
        )
        return min(stage - reach, np.nanmin(stated)), max(stage + reach, np.nanmax(stated))
    if not (reach := _minutes(snapshot, [str(span)], "--span")[0]) >= 0:
        raise EmbryoDBError(f"--span must be a duration of 0 or more, not {span!r}.")
    return stage - reach, stage + reach


def _digest(data: Counts, more: Sequence[object]) -> str:
    """Of the counts as they were read, which may have come from several files, and of further arrays or values."""
    digest, matrix = hashlib.sha256(), data.matrix
    for part in (data.path.name, data.cells, data.genes, matrix.data, matrix.indices, matrix.indptr, *more):
        if isinstance(part, np.ndarray) and part.dtype != object:
            digest.update(np.ascontiguousarray(part).data)
        else:
            digest.update(repr(part.tolist() if isinstance(part, np.ndarray) else part).encode())
    return digest.hexdigest()


def _report(run: Transaction, key: Key, stage: float, genes: int, notes: list[str]) -> MappingReport:
    """From the stored rows, so that a run which had nothing to do says the same."""
    (about,) = run.read(key).to_pylist()
    markers = run.read(key._replace(table="scrna_markers")).to_pylist()
    coupling = run.read(key._replace(table="scrna_coupling"))
    support, certainty = (coupling[name].to_numpy() for name in ("support", "certainty"))
    if about["unbalanced"]:
        notes.append("Transport was unbalanced: sequenced cells without a partner were left out.")
    trust = EVEN_ODDS if about["confidence"] is None else about["confidence"]
    if poor := int((support < LOW_SUPPORT * certainty * trust).sum()):
        notes.append(f"Few sequenced cells resemble {counted(poor, 'cell')}: see the column `support`.")
    if unsure := int((certainty < LOW_CERTAINTY).sum()):
        notes.append(
            "The markers fit more than one arrangement, such as a mirror image. These differ in "
            f"{counted(unsure, 'cell')}, whose values are a mean, with low `support`. "
            "Stain a gene that varies along another axis."
        )
    accuracy, weights = ({row["gene"]: row[name] for row in markers} for name in ("accuracy", "weight"))
    return MappingReport(
        about["specimen"],
        stage,
        len(coupling),
        about["n_sequenced"],
        genes,
        round(about["lineage_weight"], 6),
        accuracy,
        weights,
        about["confidence"],
        notes,
    )
