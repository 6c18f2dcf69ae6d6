"""Sequenced cells: a matrix of cells by genes, with what is known of each cell and gene."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from embryodb.core.arrays import Floats, Ints, Texts
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.names import find_name
from embryodb.formats.tables.table import Column, read_table

# Columns are read when asked for. An empty text stands for a missing value.
Columns = Mapping[str, Callable[[], Texts]]


@dataclass(frozen=True)
class Counts:
    path: Path
    matrix: sparse.csr_array  # float32
    cells: Texts
    genes: Texts
    about_cells: Columns = field(default_factory=dict)
    about_genes: Columns = field(default_factory=dict)
    embeddings: Mapping[str, Callable[[], Floats]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # what a reader chose for the user

    def annotation(self, name: str) -> Texts:
        """One column of the cells' metadata."""
        if (found := find_name(name, self.about_cells)) is None:
            has = f"They have: {listing(self.about_cells, 20)}." if self.about_cells else "Give --metadata."
            raise EmbryoDBError(f"{self.path}: its cells have no column {name!r}. {has}")
        return self.about_cells[found]()

    def embedding(self, name: str) -> Floats:
        """Cells by coordinates, from an h5ad file's `obsm`. Its prefix `X_` may be left out."""
        if (found := find_name(name, self.embeddings) or find_name(f"X_{name}", self.embeddings)) is None:
            has = (
                f"It has: {listing(self.embeddings)}."
                if self.embeddings
                else "Save one in an h5ad file's obsm."
            )
            raise EmbryoDBError(f"{self.path} has no embedding {name!r}. {has}")
        values = self.embeddings[found]()
        if not np.isfinite(values).all():
            raise EmbryoDBError(
                f"{self.path}: {found} lacks values for some cells. Leave them out with --select."
            )
        return values

    def take(self, rows: Ints) -> "Counts":
        """Some cells, in ascending order. The counts are not copied if those left out have none."""
        starts = self.matrix.indptr
        if (starts[rows + 1] - starts[rows]).sum() == self.matrix.nnz:
            parts = (self.matrix.data, self.matrix.indices, np.append(starts[rows], starts[-1]))
            matrix = sparse.csr_array(parts, shape=(len(rows), len(self.genes)))
        else:
            matrix = self.matrix[rows]
        about, embeddings = _picking(self.about_cells, rows), _picking(self.embeddings, rows)
        return replace(self, matrix=matrix, cells=self.cells[rows], about_cells=about, embeddings=embeddings)


def from_10x(
    path: Path,
    matrix: sparse.csr_array,
    cells: Texts,
    ids: Texts,
    names: Texts | None = None,
    kinds: Texts | None = None,
) -> Counts:
    """Genes go by their names. Antibodies, peaks and guides are left out."""
    names = ids if names is None else names
    if kinds is not None and 0 < (is_gene := kinds == "Gene Expression").sum() < len(kinds):
        matrix, ids, names = matrix[:, np.flatnonzero(is_gene)], ids[is_gene], names[is_gene]
    return Counts(path, matrix, cells, names, about_genes={"id": ids.copy})


def _picking(readers: Mapping[str, Callable[[], Any]], rows: Ints) -> dict[str, Callable[[], Any]]:
    return {name: partial(lambda read: read()[rows], read) for name, read in readers.items()}


def found_among(names: Iterable[str], genes: Iterable[str]) -> int:
    """How many of the genes are among the names, whatever their letter case."""
    return len({gene.lower() for gene in genes}.intersection(map(str.lower, names)))


def best_named(counts: Counts, genes: Sequence[str]) -> Counts:
    """With the genes named by another column of their metadata, if that has more of these genes."""
    found = {column: found_among(read(), genes) for column, read in counts.about_genes.items()}
    if max(found.values(), default=0) <= found_among(counts.genes, genes):
        return counts
    column = max(found, key=found.__getitem__)
    return replace(with_gene_names(counts, column), notes=(*counts.notes, f"Genes are named by {column}."))


def texts(column: Column) -> Texts:
    return np.array(column.text().fill_null("").to_pylist(), object)


def select(counts: Counts, conditions: Sequence[str]) -> Counts:
    """The cells that meet conditions such as `stage=16h`: for each column, any of the values given for it."""
    wanted: dict[str, list[str]] = {}
    for condition in conditions:
        column, equals, value = (part.strip() for part in condition.partition("="))
        if not equals:
            raise EmbryoDBError(f"--select {condition}: write it as COLUMN=VALUE, such as stage=16h.")
        wanted.setdefault(find_name(column, counts.about_cells) or column, []).append(value)
    keep = np.ones(len(counts.cells), bool)
    for column, values in wanted.items():
        levels, level = np.unique(counts.annotation(column), return_inverse=True)
        plain = [_plain(text) for text in levels]
        if missing := [value for value in values if _plain(value) not in plain]:
            raise EmbryoDBError(
                f"{counts.path}: no cell has {column} = {listing(missing)}. Use one of: {listing(levels, 20)}."
            )
        keep &= np.isin(plain, [_plain(value) for value in values])[level]
    if not keep.any():
        raise EmbryoDBError(f"{counts.path}: no cell meets all of {listing(conditions)}. Leave one out.")
    return counts.take(np.flatnonzero(keep))


def _plain(text: str) -> str:
    """A value as it is compared: 16 is 16.0, and letter case does not count."""
    try:
        return repr(float(text))
    except ValueError:
        return text.strip().lower()


def with_metadata(counts: Counts, path: Path, columns: Sequence[str] = ()) -> Counts:
    """Add a table with a row for each cell, and a column of the cells' ids. Cells that it lacks stay blank."""
    table = read_table(path, ["cell", "barcode", *columns])
    ids = set(counts.cells)
    key = max(table.columns, key=lambda column: len(ids.intersection(texts(column))))
    if ids.isdisjoint(texts(key)):
        raise EmbryoDBError(
            f"{path}: no column holds the cell ids of {counts.path}, such as {listing(counts.cells[:3])}. Add one."
        )
    row_of = _rows_by_id(key)
    rows = np.array([row_of.get(cell, -1) for cell in counts.cells])
    about = {column.header: np.append(texts(column), "")[rows].copy for column in table.columns}
    return replace(counts, about_cells={**counts.about_cells, **about})


def _rows_by_id(ids: Column) -> dict[str, int]:
    row_of: dict[str, int] = {}
    for row, name in enumerate(texts(ids)):
        if name and row_of.setdefault(name, row) != row:
            ids.refuse(row, "is there twice", "Keep one row for each.")
    return row_of


def with_gene_names(counts: Counts, source: str) -> Counts:
    """Name the genes by a column of their metadata, or by a table of ids and names. The rest keep their ids."""
    if column := find_name(source, counts.about_genes):
        names = counts.about_genes[column]()
    elif Path(source).is_file():
        names = _names_from_table(counts, Path(source))
    else:
        raise EmbryoDBError(
            f"--gene-names {source} is neither a file nor a column of the genes in {counts.path}, "
            f"which have: {listing(counts.about_genes, 20) or 'none'}."
        )
    return replace(counts, genes=np.where(names == "", counts.genes, names))


def _names_from_table(counts: Counts, path: Path) -> Texts:
    headers = ["gene_name", "name", "symbol", "gene_symbol", "external_gene_name", "gene"]
    table = read_table(path, ["id", "gene_id", "transcript", "transcript_id", *headers], optional_header=True)
    spellings = [counts.genes, *(read() for read in counts.about_genes.values())]
    overlaps = [
        (set(ids) & set(texts(column)) - {""}, ids, column) for ids in spellings for column in table.columns
    ]
    shared, ids, key = max(overlaps, key=lambda overlap: len(overlap[0]))
    if not shared or len(table.columns) < 2:
        raise EmbryoDBError(
            f"{path} must have a column with the gene ids of {counts.path}, such as {listing(counts.genes[:3])}, "
            "and one with their names."
        )
    others = table.drop(key)
    names = others.find(*headers) or others.columns[0]
    name_of: dict[str, str] = {}
    for row, (gene, name) in enumerate(zip(texts(key), texts(names), strict=True)):
        if gene in shared and name and name_of.setdefault(gene, name) != name:
            key.refuse(row, f"is named both {name_of[gene]} and {name}", "Keep one name.")
    return np.array([name_of.get(gene, "") for gene in ids], object)


def tidied(counts: Counts) -> Counts:
    """Finite values, one column for each gene name, and no cell without any count."""
    matrix = counts.matrix
    if not np.isfinite(matrix.data.sum(dtype=float)):
        entry = np.isfinite(matrix.data).argmin()
        cell, gene = counts.cells[np.searchsorted(matrix.indptr, entry, "right") - 1], matrix.indices[entry]
        raise EmbryoDBError(
            f"{counts.path}: gene {counts.genes[gene]} of cell {cell} is {matrix.data[entry]}. "
            "Give a number; 0 if it was not detected."
        )
    column_of = {gene: column for column, gene in enumerate(dict.fromkeys(counts.genes))}
    if len(column_of) < len(counts.genes):  # transcripts of one gene add up
        columns = np.array([column_of[gene] for gene in counts.genes], matrix.indices.dtype)
        parts = (matrix.data.copy(), columns[matrix.indices], matrix.indptr.copy())
        matrix = sparse.csr_array(parts, shape=(len(counts.cells), len(column_of)))
        counts = replace(counts, matrix=matrix, genes=np.array(list(column_of), object), about_genes={})
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return counts.take(np.flatnonzero(np.diff(matrix.indptr)))
