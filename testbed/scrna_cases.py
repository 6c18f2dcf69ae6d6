"""The fly blastoderm, whose imaged nuclei stand in for both a specimen and sequenced cells."""

import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import sparse
from skimage.filters import threshold_otsu

import embryodb
from testbed.data import data


@dataclass(frozen=True)
class Case:
    nuclei: pd.DataFrame  # the specimen as a plain table; its last rows are the cells of `truth`
    truth: pd.DataFrame
    markers: pd.DataFrame
    sequenced: pd.DataFrame
    origin: np.ndarray | None = None  # where each sequenced cell was

    def score(self, imputed):
        """The median, over the genes that are no markers, of Pearson's r with the truth."""
        others = self.truth.drop(columns=self.markers.columns)
        imputed = pd.DataFrame(np.asarray(imputed), columns=self.truth.columns)
        with np.errstate(invalid="ignore"):
            return float(others.corrwith(imputed[others.columns]).fillna(0).median())

    def nearest(self, count=30):
        """The baseline: the mean of the sequenced cells that are nearest by markers."""
        levels = self.sequenced[self.markers.columns].to_numpy(float)
        distance = ((self.markers.to_numpy()[:, None] - levels / levels.max(axis=0)) ** 2).sum(axis=2)
        return self.sequenced.to_numpy()[np.argsort(distance, axis=1)[:, :count]].mean(axis=1)

    @contextmanager
    def imported(self):
        """A folder with study.atlas, whose specimen is `embryo`, and counts.h5ad."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            stained = self.markers.set_axis(self.nuclei.index[-len(self.markers) :])
            self.nuclei.join(stained).to_csv(folder / "embryo.csv", index=False)
            fixed = "frame" not in self.nuclei
            embryodb.import_(folder / "study.atlas", folder / "embryo.csv", fixed=fixed, gene=list(stained))
            anndata.AnnData(self.sequenced.rename(index=str).astype("float32")).write_h5ad(
                folder / "counts.h5ad"
            )
            yield folder

    def imputed(self, folder):
        """What SQL gives, in the order of `truth`."""
        query = """SELECT source_id, gene, value FROM imputed_expression JOIN nuclei USING (specimen, nucleus)
            WHERE gene IN (SELECT unnest(?))"""
        rows = embryodb.open(folder / "study.atlas").sql(query, [list(self.truth)])
        table = rows.pivot(index="source_id", columns="gene", values="value")
        return table.loc[self.nuclei["id"].astype(str)[-len(self.truth) :], self.truth.columns]

    def mapped(self, **options):
        """The score of `map_scrna`, and the accuracy that it reports."""
        with self.imported() as folder:
            report = embryodb.map_scrna(
                folder / "study.atlas", folder / "counts.h5ad", on="embryo", **options
            )
            return self.score(self.imputed(folder)), report.median_accuracy


@cache
def blastoderm():
    """Expression and positions of the nuclei. The file of positions goes on with their mirror image."""
    genes = pd.read_csv(data("scrna", "bdtnp", "dge.txt.gz"), sep="\t")
    return genes, np.loadtxt(data("scrna", "bdtnp", "geometry.txt"), skiprows=1)[: len(genes)]


def fly(draw, markers, imaged=1500):
    random = np.random.default_rng([draw, markers])
    genes, position = blastoderm()
    seen, rest = np.split(random.permutation(len(genes)), [imaged])
    chosen = genes[random.permutation(genes.columns)[:markers]]
    truth, sequenced = (genes.iloc[rows].reset_index(drop=True) for rows in (seen, rest))
    stained = (truth[chosen.columns] > chosen.apply(lambda gene: threshold_otsu(gene.to_numpy()))).astype(int)
    nuclei = pd.DataFrame(position[seen], columns=list("xyz")).rename_axis("id").reset_index()
    return Case(nuclei, truth, stained, sequenced, position[rest])


def noisy(case, draw):
    """Poisson counts with a mean of 5 at full expression, depths that vary by 30%, and 30% dropout."""
    random, level = np.random.default_rng(draw), case.sequenced.to_numpy()
    counts = random.poisson(5 * level * random.lognormal(0, 0.3, (len(level), 1)))
    counts *= random.random(level.shape) > 0.3
    return replace(case, sequenced=pd.DataFrame(counts, columns=case.sequenced.columns))


def headless(case):
    """The anterior quarter is sequenced, but is not in the specimen."""
    kept = (case.nuclei["x"] > case.nuclei["x"].quantile(0.25)).to_numpy()
    parts = {
        name: getattr(case, name)[kept].reset_index(drop=True) for name in ("nuclei", "truth", "markers")
    }
    return replace(case, **parts)


def write_large(path, cells, genes=20_000, molecules=1500):
    """Sparse counts of cells from all over the blastoderm. Gene g follows the pattern of real gene g % 84."""
    random, (real, _) = np.random.default_rng(0), blastoderm()
    shares, patterns, pieces = real.div(real.sum(axis=1), axis=0).to_numpy(), real.shape[1], []
    for _ in range(cells // 5000):
        drawn = random.multinomial(molecules, shares[random.integers(len(real), size=5000)])
        gene = np.repeat(np.tile(np.arange(patterns, dtype=np.int32), 5000), drawn.ravel())
        gene += patterns * (genes // patterns * random.random(len(gene), np.float32) ** 3).astype(np.int32)
        parts = (
            np.ones(len(gene), np.float32),
            np.sort(gene.reshape(5000, -1)).ravel(),
            np.arange(5001) * molecules,
        )
        pieces.append(sparse.csr_matrix(parts, shape=(5000, genes)))
        pieces[-1].sum_duplicates()
    names = [*real.columns, *(f"gene{number}" for number in range(patterns, genes))]
    anndata.AnnData(sparse.vstack(pieces), var=pd.DataFrame(index=names)).write_h5ad(path)
