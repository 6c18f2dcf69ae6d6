"""Sequenced *C. elegans* cells of known clades (Packer et al. 2019), a tracked embryo and reporter atlases."""

import re
import shutil
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy.stats import rankdata

import embryodb
from embryodb.core.names import mother_name as mother
from testbed.data import data

FRAMES = range(9, 190, 5)  # of the WormGUIDES embryo, which has 346 cells in the last
COMMON, ANY = (
    0.05,
    0.001,
)  # the least share of the atlas's cells in which a factor is on, and off: 53 and 90 factors


def ancestry(name):
    return [name, *ancestry(above)] if (above := mother(name)) else [name]


def folded(name):
    """One name for mirror cells, which sequencing cannot tell apart."""
    return re.sub(r"^(ABp)[lr]|^(MS|E|C)[ap]", lambda found: (found[1] or found[2]) + "x", name)


@cache
def sequenced(half="test"):
    """Expression, and each cell's clade or "". `half` is tuning, test or all."""
    table = pd.read_csv(data("scrna", "packer", "clades_expression.csv.gz"), index_col=0)
    tuning = np.random.default_rng(0).permutation(len(table)) % 2 == 0
    table = table[{"tuning": tuning, "test": ~tuning, "all": tuning | True}[half]]
    group = table.pop("group").replace({"body_muscle": "Cap-", "hyp": "Caa-"}).map(folded)
    return table.astype("float32"), group.str[:-1].where(group.str.endswith("-"), "")


def clade_of(name):
    return max((clade for clade in _clades() if folded(name).startswith(clade)), key=len)


@cache
def _clades():
    return {"", *sequenced("all")[1]}


@cache
def _atlas(least):
    """Ma et al.'s (2021) calls of the factors that were sequenced too, and are on and off in this share of cells."""
    calls = pd.read_csv(data("lineage", "celegans_tf_atlas", "UMAP_matrix.txt"), sep="\t", index_col=0)
    spelling = {gene.lower(): gene for gene in sequenced("all")[0]}
    calls = calls.rename(columns=lambda column: spelling.get(column.rpartition("_")[0].lower(), ""))
    calls = calls.drop(columns="")
    return calls.loc[:, calls.mean().between(least, 1 - least)]


@cache
def factors(names, least):
    """For each cell, the share of its descendants in which each factor is on; NaN if the atlas has none."""
    calls = _atlas(least)
    lines = {cell: set(ancestry(cell)) for cell in calls.index}
    above = {name: set(ancestry(name)) for name in names}
    own = [[name in line or cell in above[name] for cell, line in lines.items()] for name in names]
    with np.errstate(invalid="ignore"):
        shares = np.array(own) @ calls.to_numpy() / np.sum(own, axis=1, keepdims=True)
    return pd.DataFrame(shares, list(names), calls.columns)


@cache
def tracks():
    """The WormGUIDES embryo (Santella et al. 2015) as a plain table, linked by its names."""
    rows, latest = [], {}
    for frame in FRAMES:
        file = data("lineage", "celegans_wormguides", "nuclei", f"t{frame:03}-nuclei.gz")
        nuclei = pd.read_csv(file, header=None, skipinitialspace=True)
        now = {}
        for name, *position in nuclei.loc[nuclei[1] > 0, [9, 5, 6, 7]].itertuples(index=False):
            if mother(name) and name not in now:
                parent = next((latest[cell] for cell in ancestry(name) if cell in latest), -1)
                now[name] = len(rows)
                rows.append(
                    (
                        len(rows),
                        parent,
                        (frame - FRAMES[0]) // FRAMES.step,
                        name,
                        *np.multiply(position, 0.1625),
                    )
                )
        latest = now
    return pd.DataFrame(rows, columns=["id", "parent_id", "frame", "name", "x", "y", "z"])


def auroc(values, on):
    """Of each column."""
    count = on.sum(axis=0)
    return ((rankdata(values, axis=0) * on).sum(axis=0) - count * (count + 1) / 2) / (
        count * (len(on) - count)
    )


@dataclass(frozen=True)
class Case:
    """A specimen in an atlas at one time, and the half of the sequenced cells to map onto it."""

    atlas: Path
    specimen: str
    time: float
    half: str
    least: float = COMMON  # which factors are scored

    def exported(self, kind):
        path = self.atlas.with_name(f"exported-{self.time:g}.{kind}")
        if not path.exists():
            embryodb.export(self.atlas, self.specimen, path, format=kind, time=self.time)
        return path

    @cached_property
    def markers(self):
        """By the cells' names, in the order of the exported files."""
        return anndata.read_h5ad(self.exported("h5ad")).to_df("marker").dropna(axis=1, how="all")

    @property
    def counts(self):
        path = self.atlas.with_name(f"{self.half}.h5ad")
        if not path.exists():
            table, clade = sequenced(self.half)
            anndata.AnnData(table, obs=clade.to_frame("clade")).write_h5ad(path)
        return path

    def score(self, imputed, best):
        """The share of cells whose best label is their clade, and the median AUROC of the factors left out."""
        clade = self.markers.index.map(clade_of)
        truth = (
            factors(tuple(self.markers.index), self.least)
            .drop(columns=self.markers.columns, errors="ignore")
            .dropna()
        )
        on = truth.loc[:, (truth >= 0.5).any()] >= 0.5
        right = (best[self.markers.index] == clade)[clade != ""].mean()
        return float(right), float(np.median(auroc(imputed.loc[on.index, on.columns], on.to_numpy())))

    def score_plan(self, plan):
        """Of a matrix of the specimen's cells by the sequenced cells."""
        table, clade = sequenced(self.half)
        plan = pd.DataFrame(plan / plan.sum(axis=1, keepdims=True), self.markers.index, table.index)
        return self.score(
            plan @ table, (plan @ pd.get_dummies(clade, dtype=float).drop(columns="")).idxmax(axis=1)
        )

    def mapped(self, **options):
        """The scores of `map_scrna`, in a copy of the atlas: one that had this mapping would keep it as it is."""
        query = """SELECT name, gene, value FROM imputed_expression JOIN cells USING (specimen, cell)
            WHERE gene IN (SELECT unnest(?))"""
        with tempfile.TemporaryDirectory() as folder:
            copy = shutil.copytree(self.atlas, Path(folder, "copy.atlas"))
            embryodb.map_scrna(copy, self.counts, on=self.specimen, time=self.time, label="clade", **options)
            atlas = embryodb.open(copy)
            imputed = atlas.sql(query, [list(_atlas(self.least))]).pivot_table("value", "name", "gene")
            best = atlas.sql(
                "SELECT name, label FROM imputed_labels JOIN cells USING (specimen, cell) WHERE rank = 1"
            )
        return self.score(imputed, best.groupby("name")["label"].first())


@contextmanager
def tracked(draw, markers, half="test", least=COMMON):
    """The tracked embryo, with a random draw of factors as the markers of its last frame."""
    nuclei = tracks()
    last = nuclei[nuclei["frame"] == nuclei["frame"].max()]
    chosen = np.random.default_rng([draw, markers]).choice(_atlas(least).columns, markers, replace=False)
    stained = factors(tuple(last["name"]), least)[chosen]
    with tempfile.TemporaryDirectory() as folder:
        atlas, table = Path(folder, "worm.atlas"), Path(folder, "worm.csv")
        nuclei.join(stained.set_axis(last.index)).to_csv(table, index=False)
        embryodb.import_(atlas, table, gene=list(chosen), frame_minutes=FRAMES.step)
        yield Case(atlas, "worm", last["frame"].max() * FRAMES.step, half, least)


def pooled(folder, half="test", cells=345, least=COMMON):
    """The EPIC embryos (Murray et al. 2012) of genes that were sequenced, pooled, at a stage. Kept in a folder."""
    if not (atlas := folder / "epic.atlas").exists():
        plain = {re.sub(r"\W", "", gene): gene for gene in sequenced("all")[0]}
        rows = []
        for file in sorted(data("lineage", "celegans_epic").glob("CD*")):
            found = re.search(r"_([A-Z]\w{4})_(\d+)_|(?<![a-z])([a-z]{3})[-_]?(\d+)", file.name)
            if gene := found and plain.get("".join(found.groups(""))):
                rows.append((file, gene))
        folder.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(rows, columns=["file", "gene"]).to_csv(folder / "sheet.csv", index=False)
        embryodb.import_(atlas, sheet=folder / "sheet.csv", voxel_size="1,0.09,0.09", frame_minutes=1)
        embryodb.pool(atlas)
        embryodb.express(atlas, on="canonical")
    lineage = embryodb.open(atlas).lineage("canonical")
    return Case(
        atlas, "canonical", lineage.times[np.argmax(np.bincount(lineage.frame_index) >= cells)], half, least
    )


def _standardised(values):
    return np.nan_to_num((values - np.nanmean(values, axis=0)) / (np.nanstd(values, axis=0) + 1e-9))


def _sinkhorn(logits, rigidity):
    kernel, v = np.exp((logits - logits.max(axis=1, keepdims=True)).astype(float).clip(-300)), 1
    for _ in range(40):
        v = (len(kernel) / (1 / (kernel * v).mean(axis=1) @ kernel)) ** rigidity
    return kernel * v


def plain_transport(case):
    """Baseline: balanced entropic transport between standardised markers and standardised log counts."""
    imaged = _standardised(case.markers.to_numpy())
    levels = _standardised(np.log1p(sequenced(case.half)[0][case.markers.columns].to_numpy()))
    cost = (imaged**2).sum(axis=1)[:, None] + (levels**2).sum(axis=1) - 2 * imaged @ levels.T
    return _sinkhorn(-cost / cost.mean() / 0.1, 1)


def smoothed_transport(case):
    """Baseline: counts averaged twice over 20 neighbours, markers blended over relatives, and a cosine cost."""
    logs = np.log1p(sequenced(case.half)[0])
    values = _standardised(logs.to_numpy())
    components = values @ np.linalg.eigh(values.T @ values)[1][:, -30:]
    near = np.argpartition((components**2).sum(axis=1) - 2 * components @ components.T, 20)[:, :20]
    levels = _standardised(logs[case.markers.columns].to_numpy()[near].mean(axis=1)[near].mean(axis=1))
    lines = [set(map(folded, ancestry(name))) for name in case.markers.index]
    kinship = np.exp(-np.array([[len(a ^ b) for b in lines] for a in lines]) / 2)
    imaged = _standardised(
        kinship / kinship.sum(axis=1, keepdims=True) @ _standardised(case.markers.to_numpy())
    )
    imaged, levels = (side / np.linalg.norm(side, axis=1, keepdims=True) for side in (imaged, levels))
    return _sinkhorn(imaged @ levels.T / 0.1, 0.5)
