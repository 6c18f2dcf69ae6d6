"""A specimen and its genes for other tools: AnnData files, and novoSpaRc's inputs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from anndata import AnnData
from scipy import sparse

from embryodb.commands.map_scrna import stored
from embryodb.commands.map_scrna.stains import read_stains, rows_at
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Ints, Lineage
from embryodb.core.text import inert
from embryodb.spec.tables.expression import EVIDENCE
from embryodb.store.genes import measured_genes
from embryodb.store.members import read_variation
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage, read_specimen

Time = str | float | None


def write_h5ad(
    snapshot: Snapshot, specimen: str, out: Path, time: Time = None, genes: Sequence[str] = ()
) -> None:
    """Every nucleus, or those of one moment, by the measured genes: states where there are any, else scores."""
    lineage, genes = read_lineage(snapshot, specimen), measured_genes(snapshot, specimen, genes)
    whole = time is None and len(lineage)
    rows = np.arange(len(lineage)) if whole else rows_at(snapshot, specimen, lineage, time, genes)
    stains = read_stains(snapshot, specimen, lineage, rows, genes)
    basis = pd.DataFrame({"basis": np.where(stains.expressed, "states", "scores")}, index=genes)
    values = np.where(stains.expressed, stains.state, stains.score)
    cells = _annotated(snapshot, specimen, lineage, rows, values, basis)
    cells.layers["marker"] = stains.markers
    if any(stains.expressed):
        cells.layers["probability"], cells.layers["evidence"] = stains.probability, stains.evidence
        cells.uns["evidence"] = list(EVIDENCE)
    cells.write_h5ad(out)


def write_imputed(
    snapshot: Snapshot, specimen: str, out: Path, time: Time = None, genes: Sequence[str] = ()
) -> None:
    """The cells of one mapped moment by the sequenced genes, with their likeliest labels."""
    lineage = read_lineage(snapshot, specimen)
    mapped = snapshot.read("scrna_mappings", specimen)["frame"].to_pylist()
    if time is None:
        frame = mapped[0] if len(mapped) == 1 else None
    else:
        frame = next(iter(lineage.frame[rows_at(snapshot, specimen, lineage, time, [])]), None)
    if frame not in mapped:
        times = listing(f"{time:g}" for time in lineage.times[np.isin(lineage.frames, mapped)])
        cure = f"Give --time with one of: {times}." if mapped else "Run map-scrna on it first."
        raise EmbryoDBError(f"{specimen} has no single mapping at that time. {cure}")
    coupling, levels, labels = (
        snapshot.read(table, specimen, name=str(frame))
        for table in ("scrna_coupling", "scrna_genes", "imputed_labels")
    )
    if genes:
        lower = pc.utf8_lower(levels["gene"])
        if missing := [gene for gene in genes if gene.lower() not in set(lower.to_pylist())]:
            raise EmbryoDBError(f"No gene {listing(missing)} was mapped onto {specimen}. Check the spelling.")
        levels = levels.filter(pc.is_in(lower, pa.array([gene.lower() for gene in genes])))
    rows = lineage.rows_of(coupling["nucleus"].to_numpy())
    names = pd.DataFrame(index=levels["gene"].to_pylist())
    cells = _annotated(snapshot, specimen, lineage, rows, stored.imputed(coupling, levels), names)
    cells.obs["support"] = coupling["support"].to_numpy()
    for annotation, best in labels.to_pandas().query("rank == 1").set_index("cell").groupby("annotation"):
        column = "imputed_" + annotation.replace("/", "_")
        cells.obs[column] = pd.Categorical(cells.obs["cell"].map(best["label"]))
        cells.obs[f"{column}_probability"] = cells.obs["cell"].map(best["probability"])
    cells.write_h5ad(out)


def write_novosparc(
    snapshot: Snapshot, specimen: str, out: Path, time: Time = None, genes: Sequence[str] = ()
) -> list[str]:
    """A folder of three tables with a row for each cell of one moment: locations, markers and who they are."""
    lineage, genes = read_lineage(snapshot, specimen), measured_genes(snapshot, specimen, genes)
    rows = rows_at(snapshot, specimen, lineage, time, genes)
    stains = read_stains(snapshot, specimen, lineage, rows, genes)
    markers = pd.DataFrame(stains.markers, columns=_inert(genes))
    known = markers.dropna(axis=1, how="all")
    places = pd.DataFrame(lineage.position[rows].astype(np.float32), columns=["xcoord", "ycoord", "zcoord"])
    cells = {"nucleus": lineage.nucleus[rows], "cell": lineage.cell[rows]}
    cells["name"] = _inert(lineage.cells.name[lineage.cell[rows]])
    out.mkdir()
    tables = {"geometry": places, "atlas": known.fillna(known.mean()), "cells": pd.DataFrame(cells)}
    for name, table in tables.items():
        if table.shape[1]:
            table.to_csv(out / f"{name}.txt", sep="\t", index=False)
    left_out = [f"{gene}, which is not measured then" for gene in markers if gene not in known]
    return left_out + [
        f"which cells lack {gene} (they have its mean)" for gene in known if known[gene].hasnans
    ]


def _inert(texts: Sequence[str] | np.ndarray) -> np.ndarray:
    return inert(pa.array(texts, pa.string())).to_numpy(False)


def _annotated(
    snapshot: Snapshot, specimen: str, lineage: Lineage, rows: Ints, values: np.ndarray, var: pd.DataFrame
) -> AnnData:
    """Values of these nuclei, with their places, cells and ancestry."""
    about, cells, cell = read_specimen(snapshot, specimen), lineage.cells, lineage.cell[rows]
    tree = pd.DataFrame(
        {
            "name": pd.Categorical(cells.name),
            **{name: getattr(cells, name) for name in ("parent", "root", "generation", "subtree_end")},
            "fate": pd.Categorical(cells.fate),
        }
    )
    obs = tree.iloc[cell].set_axis(lineage.nucleus[rows].astype(str).astype(object))
    obs = obs.assign(
        cell=cell,
        nucleus=lineage.nucleus[rows],
        source_id=lineage.source_ids.take(rows).to_numpy(False),
        frame=lineage.frame[rows],
        time=lineage.time[rows],
        **dict(zip("xyz", lineage.position[rows].T, strict=True)),
        **({} if lineage.volume is None else {"volume": lineage.volume[rows]}),
    )
    found = AnnData(values.astype(np.float32), obs=obs, var=var, obsm={"spatial": lineage.position[rows]})
    if about.kind == "canonical":
        variation = read_variation(snapshot, specimen, lineage)
        found.obsm["covariance"] = variation.pop("covariance")[rows].reshape(-1, 9)
        found.obs = found.obs.assign(**{name: values[rows] for name, values in variation.items()})
    if len(rows) == len(lineage):
        later = np.flatnonzero(lineage.predecessor >= 0)
        links = (np.ones(len(later), np.float32), (lineage.predecessor[later], later))
        found.obsp["links"] = sparse.csr_matrix(links, shape=(len(rows),) * 2)
    found.uns["lineage"] = tree.set_axis(tree.index.astype(str))
    found.uns["specimen"] = {
        "name": specimen,
        "kind": about.kind,
        "space_unit": "micrometre" if about.space_calibrated else "voxel",
        "time_unit": "minute" if about.time_calibrated else "frame",
    }
    return found
