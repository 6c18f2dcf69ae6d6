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
from embryodb.commands.map_scrna.markers import read_stains, rows_at
from embryodb.core.arrays import Ints, Texts
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Lineage
from embryodb.core.names import find_name
from embryodb.core.text import counted, inert
from embryodb.spec.tables.expression import EVIDENCE
from embryodb.store.genes import measured_genes
from embryodb.store.matches import read_variation
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage, read_specimen

Time = str | float | None

UNKNOWN = 0.5  # in X


def write_h5ad(
    snapshot: Snapshot, specimen: str, out: Path, time: Time = None, genes: Sequence[str] = ()
) -> list[str]:
    """Every nucleus, or those of one frame, by the measured genes: states where there are any, else scores.

    Where neither is known, `X` is half-way between off and on, since one NaN makes other tools' results void.
    """
    lineage, genes = read_lineage(snapshot, specimen), measured_genes(snapshot, specimen, genes)
    whole = time is None and len(lineage)
    rows = np.arange(len(lineage)) if whole else rows_at(snapshot, specimen, lineage, time, genes)
    stains = read_stains(snapshot, specimen, lineage, rows, genes)
    known = ~np.isnan(stains.on)
    basis = ["scores" if basis == "scores" else "states" for basis in stains.basis]
    about = pd.DataFrame({"basis": basis, "n_known": known.sum(axis=0)}, index=genes)
    cells = _annotated(snapshot, specimen, lineage, rows, np.where(known, stains.on, UNKNOWN), about)
    cells.layers.update(known=known, marker=stains.markers)
    for name in ("value", "score", "state", "probability", "level", "level_sd"):
        if not np.isnan(values := getattr(stains, name)).all():
            cells.layers[name] = values
    if "states" in basis:
        cells.layers["evidence"], cells.uns["evidence"] = stains.evidence, list(EVIDENCE)
    meaning = f'X has {UNKNOWN} for them, and layers["known"] is false'
    cells.uns["unknown"] = f"Values that were not measured or inferred: {meaning}."
    cells.write_h5ad(out)
    return [f"NaN for {counted(unknown, 'unknown value')} ({meaning})"] if (unknown := (~known).sum()) else []


def _mapped(snapshot: Snapshot, specimen: str, lineage: Lineage, time: Time) -> str:
    """The name of the parts of the mapping at a time, or of the only one."""
    mapped = snapshot.read("scrna_mappings", specimen)["frame"].to_pylist()
    if time is None:
        frame = mapped[0] if len(mapped) == 1 else None
    else:
        frame = next(iter(lineage.frame[rows_at(snapshot, specimen, lineage, time, [])]), None)
    if frame not in mapped:
        times = listing(f"{time:g}" for time in lineage.times[np.isin(lineage.frames, mapped)])
        cure = f"Give --time with one of: {times}." if mapped else "Run map-scrna on it first."
        raise EmbryoDBError(f"{specimen} has no single mapping at that time. {cure}")
    return str(frame)


def write_posterior(snapshot: Snapshot, specimen: str, out: Path, time: Time = None) -> None:
    """The sequenced cells of one mapping by the specimen's cells: the probability that each is each."""
    lineage = read_lineage(snapshot, specimen)
    name = _mapped(snapshot, specimen, lineage, time)
    sequenced, posteriors = (
        snapshot.read(table, specimen, name=name) for table in ("scrna_cells", "scrna_posteriors")
    )
    if not len(posteriors):
        raise EmbryoDBError(f"An earlier version made this mapping of {specimen}. Run map-scrna again.")
    by_profile = stored.matrix(posteriors["cells"], posteriors["probabilities"], len(lineage.cells), 0)
    cells, profile = np.unique(by_profile.indices), sequenced["profile"].to_numpy() - 1
    by_profile = by_profile[:, cells]
    var = _tree(lineage).assign(cell=np.arange(len(lineage.cells)))
    var["birth"], var["end"] = lineage.lifetimes
    var = var.iloc[cells].set_axis(_index(lineage.cells.name[cells], cells))
    obs = {
        "profile": profile + 1,
        "likeliest": pd.Categorical(var.index[by_profile.argmax(axis=1)[profile]]),
        "probability": by_profile.max(axis=1).toarray()[profile],
    }
    barcodes = pd.DataFrame(obs, index=sequenced["barcode"].to_pylist())
    AnnData(sparse.csr_matrix(by_profile[profile]), obs=barcodes, var=var).write_h5ad(out)


def write_imputed(
    snapshot: Snapshot, specimen: str, out: Path, time: Time = None, genes: Sequence[str] = ()
) -> None:
    """The cells of one mapped frame by the sequenced genes, with their likeliest labels."""
    lineage = read_lineage(snapshot, specimen)
    name = _mapped(snapshot, specimen, lineage, time)
    coupling, levels, labels = (
        snapshot.read(table, specimen, name=name)
        for table in ("scrna_coupling", "scrna_genes", "imputed_labels")
    )
    if genes:
        sequenced = set(levels["gene"].to_pylist())
        spelt = {gene: find_name(gene, sequenced) for gene in genes}
        if missing := [gene for gene in genes if spelt[gene] is None]:
            raise EmbryoDBError(f"No gene {listing(missing)} was mapped onto {specimen}. Check the spelling.")
        levels = levels.filter(pc.is_in(levels["gene"], pa.array(spelt.values())))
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
    """A folder of three tables with a row for each cell of one frame: locations, markers and who they are."""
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


def _tree(lineage: Lineage) -> pd.DataFrame:
    cells = lineage.cells
    ancestry = {name: getattr(cells, name) for name in ("parent", "root", "generation", "subtree_end")}
    return pd.DataFrame({"name": pd.Categorical(cells.name), **ancestry, "fate": pd.Categorical(cells.fate)})


def _index(names: Texts, numbers: Ints) -> pd.Index:
    """Names where they are unique, and else numbers."""
    index = pd.Series(names, dtype=object).fillna(pd.Series(numbers.astype(str), dtype=object)).to_numpy()
    while (repeated := pd.Index(index).duplicated(keep=False)).any():
        index = np.where(repeated, numbers.astype(str), index)
    return pd.Index(index, dtype=object)


def _annotated(
    snapshot: Snapshot, specimen: str, lineage: Lineage, rows: Ints, values: np.ndarray, var: pd.DataFrame
) -> AnnData:
    """Values of these nuclei, with their places, cells and ancestry."""
    about, tree, cell = read_specimen(snapshot, specimen), _tree(lineage), lineage.cell[rows]
    one_frame = len(np.unique(lineage.frame[rows])) == 1
    names = lineage.cells.name[cell] if one_frame else np.full(len(rows), None)
    obs = tree.iloc[cell].set_axis(_index(names, lineage.nucleus[rows]))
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
