"""The `map-scrna` command."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embryodb.atlas import AtlasLike, transaction
from embryodb.commands.map_scrna import stored
from embryodb.commands.map_scrna.stains import read_stains, rows_at, stain_keys
from embryodb.core.errors import EmbryoDBError
from embryodb.core.options import require_choice, several
from embryodb.core.text import aligned, counted
from embryodb.formats.counts import matrix as sequenced
from embryodb.formats.counts.files import read_counts
from embryodb.formats.counts.matrix import Counts
from embryodb.scrna.geometry import Embryo
from embryodb.scrna.mapping import MOST_PROFILES, Mapping, Method, map_cells
from embryodb.scrna.shared import usable_markers
from embryodb.spec import Key
from embryodb.store.genes import measured_genes
from embryodb.store.specimens import lineage_keys, read_lineage

FEWEST_CELLS = 4
LOW_SUPPORT, LOW_CERTAINTY = 0.3, 0.5


@dataclass(frozen=True)
class MappingReport:
    specimen: str
    time: float
    cells: int
    sequenced: int
    genes: int
    lineage_weight: float
    accuracy: dict[str, float | None]  # of each marker, imputed from the others
    notes: list[str]

    @property
    def median_accuracy(self) -> float | None:
        known = [r for r in self.accuracy.values() if r is not None]
        return float(np.median(known)) if known else None

    def __str__(self) -> str:
        lines = [
            f"Mapped {counted(self.sequenced, 'sequenced cell')} onto {counted(self.cells, 'cell')} of "
            f"{self.specimen} at time {self.time:g}, through {counted(len(self.accuracy), 'marker')}, "
            f"with a lineage weight of {self.lineage_weight:g}.",
            f"imputed_expression now has {counted(self.genes, 'gene')} there.",
        ]
        if self.median_accuracy is None:
            lines.append("Leave-one-marker-out accuracy is unknown, as there is only one marker.")
        else:
            lines.append(f"Leave-one-marker-out accuracy (Pearson's r): median {self.median_accuracy:.2f}")
            lines.append(
                aligned(["marker", "r"], [(g, round(r or 0.0, 2)) for g, r in self.accuracy.items()])
            )
        return "\n".join(lines + self.notes)


def map_scrna(
    atlas: AtlasLike,
    counts: Path,
    *,
    on: str,
    time: str | float | None = None,
    select: Sequence[str] = (),
    label: Sequence[str] = (),
    metadata: Path | None = None,
    gene_names: str | Path | None = None,
    layer: str | None = None,
    marker: Sequence[str] = (),
    method: Method = "field",
    unbalanced: bool | None = None,
    average: bool = False,
    lineage_weight: float | None = None,
    seed: int = 0,
) -> MappingReport:
    """Couple sequenced cells to a specimen's cells at one stage, and impute the genes that were not stained.

    Args:
        counts: An h5ad file, a 10x matrix (its folder, .mtx or .h5), or a table of cells by genes.
        on: The specimen, which must share some genes with the counts.
        time: The stage, such as 16h. Not needed if the genes were observed in one frame only.
        select: COLUMN=VALUE, to use only such cells. Repeat it for further values or columns.
        label: A column of the cells' metadata, such as cell type, to carry onto the specimen.
        metadata: A table of cell ids and further columns, for --select and --label.
        gene_names: A column of the genes' metadata, or a table of ids and names, that names the genes.
        layer: The matrix of an h5ad file: a layer or raw. By default X.
        marker: A gene to map through. By default all that both sides have.
        method: field fits a smooth field of expression; gromov is novoSpaRc's fused Gromov-Wasserstein.
        unbalanced: Let cell types that one side lacks go without a partner. By default only if the
            markers show that there are some.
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
        rows = rows_at(snapshot, on, lineage, time, genes)
        data = _load(Path(counts).expanduser(), genes, select, label, metadata, gene_names, layer)
        if min(len(rows), len(data.cells)) < FEWEST_CELLS:
            raise EmbryoDBError(
                f"{on} has {counted(len(rows), 'cell')} at that time, and {counts} gives {len(data.cells)} "
                f"with counts. Each side needs {FEWEST_CELLS}: choose another stage."
            )
        labels = {name: data.annotation(name) for name in label}
        embryo = Embryo.at(lineage, rows)
        if lineage_weight and embryo.ancestry is None:
            raise EmbryoDBError(f"No two cells of {on} are related at that time. Leave out --lineage-weight.")
        stains = read_stains(snapshot, on, lineage, rows, genes)
        columns, notes = usable_markers(on, genes, stains.markers, data)
        used = [genes.index(gene) for gene in columns]

        logging.getLogger("embryodb").info("Mapping %s onto %s", counted(len(data.cells), "cell"), on)
        mapping = map_cells(
            embryo,
            stains.markers[:, used],
            data.matrix,
            np.array(list(columns.values())),
            method=method,
            unbalanced=unbalanced,
            lineage_weight=lineage_weight,
            most_profiles=min(len(rows), 2 * MOST_PROFILES) if average else MOST_PROFILES,
            seed=seed,
        )
        notes += _doubts(mapping)
        frame, minutes = int(lineage.frame[rows[0]]), float(lineage.time[rows[0]])
        accuracy = {
            gene: None if np.isnan(r) else float(r) for gene, r in zip(columns, mapping.accuracy, strict=True)
        }
        weight = mapping.geometry.lineage_weight
        report = MappingReport(
            on, minutes, len(rows), len(data.cells), len(data.genes), weight, accuracy, notes
        )

        names = data.genes.copy()
        names[list(columns.values())] = list(columns)
        where = {"time": lineage.time[rows], "cell": lineage.cell[rows]}
        tables = {
            "scrna_mappings": _summary(report, mapping, data, method),
            "scrna_markers": {
                "gene": list(columns),
                "basis": ["states" if stains.expressed[index] else "scores" for index in used],
                "accuracy": mapping.accuracy,
            },
            "scrna_cells": stored.cell_columns(mapping, data.cells),
            "scrna_coupling": {**where, "nucleus": lineage.nucleus[rows], **stored.coupling_columns(mapping)},
            "scrna_genes": stored.gene_columns(mapping, data.matrix, names),
        }
        if labels:
            tables["imputed_labels"] = stored.label_columns(mapping, labels, where)
        run.drop("imputed_labels", on, name=str(frame))
        inputs = lineage_keys(on) + [
            key for i in used for key in stain_keys(on, genes[i], stains.expressed[i])
        ]
        for table, values in tables.items():
            frames = np.full(len(next(iter(values.values()))), frame)
            run.put(table, {**values, "frame": frames}, specimen=on, name=str(frame), inputs=inputs)
            inputs = [Key("scrna_mappings", on, name=str(frame))]
    return report


def _load(
    path: Path,
    genes: list[str],
    select: list[str],
    label: list[str],
    metadata: Path | None,
    gene_names: str | Path | None,
    layer: str | None,
) -> Counts:
    annotations = [*label, *(condition.partition("=")[0].strip() for condition in select)]
    data = read_counts(path, layer=layer, genes=genes, annotations=annotations)
    if metadata is not None:
        data = sequenced.with_metadata(data, Path(metadata), annotations)
    if select:
        data = sequenced.select(data, select)
    if gene_names is not None:
        data = sequenced.with_gene_names(data, str(gene_names))
    return sequenced.tidied(data)


def _doubts(mapping: Mapping) -> list[str]:
    notes = []
    if mapping.unbalanced:
        notes.append("Transport was unbalanced: cells without a partner could be left out.")
    if poor := int((mapping.resemblance < LOW_SUPPORT).sum()):
        notes.append(f"Few sequenced cells resemble {counted(poor, 'cell')}: see the column `support`.")
    if unsure := int((mapping.certainty < LOW_CERTAINTY).sum()):
        notes.append(
            "The markers fit more than one arrangement, such as a mirror image. These differ in "
            f"{counted(unsure, 'cell')}, whose values are a mean, with low `support`. "
            "Stain a gene that varies along another axis."
        )
    return notes


def _summary(report: MappingReport, mapping: Mapping, data: Counts, method: Method) -> stored.Columns:
    return {
        "source": [data.path.name],
        "method": [method],
        "n_sequenced": [report.sequenced],
        "n_profiles": [mapping.coupling.shape[1]],
        "unbalanced": [mapping.unbalanced],
        "lineage_weight": [report.lineage_weight],
        "accuracy": [report.median_accuracy],
    }
