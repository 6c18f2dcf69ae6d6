import gzip
from dataclasses import replace

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.io import mmwrite

from embryodb import EmbryoDBError
from embryodb.formats.counts.files import read_counts
from embryodb.formats.counts.matrix import best_named, select, tidied, with_gene_names, with_metadata

TABLE = pd.DataFrame([[1, 0, 2.5], [0, 3, 0], [4, 0, 5], [0, 0, 6]], list("abcd"), ["eve", "Kr", "sna"])
OBS = pd.DataFrame(
    {
        "type": pd.Categorical(["gut", "skin", None, "gut"]),
        "hours": [16.0, 16.0, 20.0, np.nan],
        "lane": pd.array([1, None, 2, 2], "Int64"),
    },
    TABLE.index,
)


def assert_is_table(counts, cells=True):
    np.testing.assert_array_equal(counts.matrix.toarray(), TABLE)
    assert list(counts.genes) == list(TABLE.columns)
    assert not cells or list(counts.cells) == list(TABLE.index)


def write_h5ad(path, matrix=TABLE.values, **parts):
    var = pd.DataFrame({"symbol": ["A", "A", "B"]}, TABLE.columns)
    anndata.AnnData(matrix, obs=OBS, var=var, **parts).write_h5ad(path)
    return path


@pytest.fixture
def counts(tmp_path):
    return read_counts(write_h5ad(tmp_path / "c.h5ad"))


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_h5ad(tmp_path, kind):
    counts = read_counts(write_h5ad(tmp_path / "c.h5ad", kind(TABLE.to_numpy())))
    assert_is_table(counts)
    assert list(counts.annotation("Type")) == ["gut", "skin", "", "gut"]
    assert list(counts.annotation("lane")) == ["1", "", "2", "2"]


def test_layers_and_raw(tmp_path):
    path = write_h5ad(tmp_path / "c.h5ad", None, layers={"counts": TABLE.to_numpy()})
    with pytest.raises(
        EmbryoDBError, match=r"c\.h5ad: it has no matrix X\. Give --layer with one of: counts"
    ):
        read_counts(path)
    assert_is_table(read_counts(path, layer="counts"))
    whole = anndata.AnnData(TABLE.astype(float))
    whole.raw = whole.copy()
    whole[:, :1].copy().write_h5ad(path)
    assert_is_table(read_counts(path, layer="raw"))
    assert_is_table(read_counts(path, genes=["eve", "sna"]))
    assert list(read_counts(path, genes=["eve"]).genes) == ["eve"]


@pytest.mark.filterwarnings("ignore")
def test_a_file_of_anndata_0_7_reads_as_anndata_reads_it(data):
    path = data / "formats/h5ad/adata_v0.7.8.h5ad"
    counts, theirs = read_counts(path), anndata.read_h5ad(path)
    np.testing.assert_array_equal(counts.matrix.toarray(), theirs.X.toarray())
    for name in theirs.obs.select_dtypes("category"):
        assert list(counts.annotation(name)) == list(theirs.obs[name])


@pytest.mark.parametrize("prefix", ["", "GSM1_"])
def test_10x_folder_without_its_antibodies(tmp_path, prefix):
    with gzip.open(tmp_path / f"{prefix}matrix.mtx.gz", "wb") as file:
        mmwrite(file, sparse.coo_array(TABLE.assign(cd4=9).T.to_numpy()))
    features = [f"id-{gene}\t{gene}\tGene Expression\n" for gene in TABLE] + ["x\tcd4\tAntibody Capture\n"]
    (tmp_path / f"{prefix}features.tsv.gz").write_bytes(gzip.compress("".join(features).encode()))
    with pytest.raises(EmbryoDBError, match=f"needs {prefix}barcodes.tsv"):
        read_counts(tmp_path)
    (tmp_path / f"{prefix}barcodes.tsv").write_text("a\nb\n")
    with pytest.raises(EmbryoDBError, match="list 4 genes and 2 cells"):
        read_counts(tmp_path)
    (tmp_path / f"{prefix}barcodes.tsv").write_text("a\nb\nc\nd\n")
    assert_is_table(read_counts(tmp_path))
    assert_is_table(read_counts(tmp_path / f"{prefix}matrix.mtx.gz"))


IDS, NAMES, CELLS = "i1\ni2\ni3\n", "eve\nKr\nsna\n", "a\nb\nc\nd\n"


@pytest.mark.parametrize(
    "matrix, by_cell, files",
    [
        (
            "matrix.mtx",
            False,
            {"genes.tsv": NAMES, "barcodes.tsv": CELLS, "._matrix.mtx": "", "._genes.tsv": ""},
        ),
        ("GSM1_a-matrix.mtx", False, {"GSE9_features.tsv": NAMES, "GSM1_a-barcodes.tsv": CELLS}),
        (
            "cells_x_genes.mtx",
            True,
            {
                "cells_x_genes.genes.txt": IDS,
                "cells_x_genes.genes.names.txt": NAMES,
                "cells_x_genes.barcodes.txt": CELLS,
            },
        ),
        ("quants_mat.mtx", True, {"quants_mat_cols.txt": NAMES, "quants_mat_rows.txt": CELLS}),
        ("E-1.mtx", False, {"E-1.mtx_rows": NAMES, "E-1.mtx_cols": CELLS}),
        (
            "count_matrix.mtx",
            True,
            {
                "all_genes.csv": "gene_id,gene_name\n1,eve\n2,Kr\n3,sna\n",
                "cell_metadata.csv": "bc_wells\n" + CELLS,
            },
        ),
    ],
)
def test_matrix_market_files_by_other_names(tmp_path, matrix, by_cell, files):
    with (tmp_path / matrix).open("wb") as file:
        mmwrite(file, sparse.coo_array((TABLE if by_cell else TABLE.T).to_numpy()))
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for path in (tmp_path, tmp_path / matrix):
        assert_is_table(best_named(read_counts(path, genes=["eve"]), ["eve"]))


def test_a_matrix_never_takes_another_samples_barcodes(tmp_path):
    for sample in ("s1", "s10"):
        mmwrite(tmp_path / f"{sample}_matrix.mtx", sparse.coo_array(TABLE.T.to_numpy()))
    (tmp_path / "features.tsv").write_text(NAMES)
    (tmp_path / "s10_barcodes.tsv").write_text(CELLS.upper())
    with pytest.raises(EmbryoDBError, match=r"needs s1_barcodes\.tsv"):
        read_counts(tmp_path / "s1_matrix.mtx")
    (tmp_path / "s1_barcodes.tsv").write_text(CELLS)
    assert_is_table(read_counts(tmp_path / "s1_matrix.mtx"))


@pytest.mark.parametrize(
    "title, leading",
    [
        ("", {"gene_id": ["i1", "i2", "i3"], "symbol": TABLE.columns}),
        ("", {"Entrez ID": [7, 8, 9], "name": TABLE.columns, "biotype": "coding"}),
        (
            '# Program:featureCounts v2.0.1; Command:"featureCounts" "-a" "genes.gtf"\n',
            {"Geneid": TABLE.columns, "Chr": [2, 2, 3], "Start": 5, "End": 90, "Strand": "+", "Length": 86},
        ),
    ],
)
def test_columns_that_describe_genes_are_no_cells(tmp_path, title, leading):
    table = pd.DataFrame(leading, TABLE.columns).join(TABLE.T)
    (tmp_path / "c.txt").write_text(title + table.to_csv(sep="\t", index=False))
    assert_is_table(best_named(read_counts(tmp_path / "c.txt", genes=["eve"]), ["eve"]))


@pytest.mark.parametrize("names", [("features/id", "features/name"), ("genes", "gene_names")])
def test_10x_hdf5(tmp_path, names):
    matrix = sparse.csr_array(TABLE.to_numpy())
    with h5py.File(tmp_path / "c.h5", "w") as file:
        group = file.create_group("matrix")
        group.update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr)
        group["barcodes"], group[names[0]] = np.array(TABLE.index, "S"), np.array(["1", "2", "3"], "S")
        group[names[1]] = np.array(TABLE.columns, "S")
    assert_is_table(read_counts(tmp_path / "c.h5"))


@pytest.mark.parametrize(
    "text",
    [
        TABLE.to_csv(),
        TABLE.to_csv(index=False),
        TABLE.reset_index(drop=True).to_csv(),
        TABLE.reset_index(drop=True).to_csv(index_label="Cell ID"),
        TABLE.to_csv(sep="\t", index_label=False),
        TABLE.to_csv(sep=";", decimal=","),
        "Counts of May\n\n" + TABLE.to_csv(index_label="barcode"),
        TABLE.T.to_csv(),
        TABLE.T.to_csv(sep="\t", index_label="GENE"),
        TABLE.join(OBS[["type", "hours"]]).to_csv(),
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    (tmp_path / "c.csv").write_text(text)
    assert_is_table(read_counts(tmp_path / "c.csv", genes=["EVE"], annotations=["Hours"]), cells=False)


@pytest.mark.parametrize("cell", ["x", "", "NA", "inf"])
def test_a_count_that_is_no_number_is_named(tmp_path, cell):
    (tmp_path / "c.csv").write_text(TABLE.to_csv().replace("3", cell))
    with pytest.raises(EmbryoDBError, match=r"c\.csv, line 3: .* in column 'Kr' is not a number"):
        read_counts(tmp_path / "c.csv")


def test_damaged_h5ad(tmp_path):
    path = write_h5ad(tmp_path / "c.h5ad", sparse.csr_matrix(TABLE.replace(3, np.nan)))
    with pytest.raises(EmbryoDBError, match="gene Kr of cell b is nan"):
        tidied(read_counts(path))
    with h5py.File(path, "r+") as file:
        file["X/indices"][0] = 1000
    with pytest.raises(EmbryoDBError, match="cannot be read as h5ad"):
        read_counts(path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(EmbryoDBError, match="truncated"):
        read_counts(path)


def test_select(counts):
    assert list(select(counts, ["hours=16"]).cells) == ["a", "b"]
    chosen = select(counts, ["hours = 16", "Hours=20", "type=GUT"])
    assert chosen.matrix.toarray().tolist() == [[1, 0, 2.5]]
    assert list(chosen.annotation("type")) == ["gut"]
    for conditions, message in [
        (["hours=17"], "Use one of: .*16.0, 20.0"),
        (["hours"], "COLUMN=VALUE"),
        (["age=1"], "They have: type, hours, lane"),
        (["hours=20", "type=gut"], "no cell meets all"),
    ]:
        with pytest.raises(EmbryoDBError, match=message):
            select(counts, conditions)


def test_select_tells_columns_apart_by_letter_case(counts):
    both = replace(counts, about_cells={**counts.about_cells, "Type": np.array(list("xyxy"), object).copy})
    assert list(select(both, ["Type=x"]).cells) == ["a", "c"]


def test_metadata_joins_by_id(counts, tmp_path):
    path = tmp_path / "m.csv"
    path.write_text("fate,cell\nskin,c\ngut,a\nother,z\n")
    assert list(with_metadata(counts, path).annotation("fate")) == ["gut", "", "skin", ""]
    path.write_text("fate,cell\nskin,c\ngut,c\n")
    with pytest.raises(EmbryoDBError, match=r"line 3.*twice"):
        with_metadata(counts, path)
    path.write_text("fate,cell\nskin,y\nskin,z\n")
    with pytest.raises(EmbryoDBError, match="no column holds the cell ids"):
        with_metadata(counts, path)


@pytest.mark.parametrize(
    "text", [None, "eve\tA\nKr\tA\nsna\tB\n", "symbol,length,id\nA,1,eve\nA,2,Kr\nB,3,sna\n"]
)
def test_transcripts_of_one_gene_add_up(counts, tmp_path, text):
    (tmp_path / "n.txt").write_text(text or "")
    named = tidied(with_gene_names(counts, str(tmp_path / "n.txt") if text else "symbol"))
    assert list(named.genes) == ["A", "B"]
    assert named.matrix.toarray().tolist() == [[1, 2.5], [3, 0], [4, 5], [0, 6]]


def test_empty_droplets_are_dropped(tmp_path):
    counts = tidied(read_counts(write_h5ad(tmp_path / "c.h5ad", TABLE.replace(3, 0).to_numpy())))
    assert list(counts.cells) == ["a", "c", "d"]
    assert list(counts.annotation("type")) == ["gut", "", "gut"]
    np.testing.assert_array_equal(counts.matrix.toarray(), TABLE.drop("b"))
