"""Read sequenced cells from h5ad, Matrix Market files and tables."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from scipy import sparse

from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Texts
from embryodb.formats.counts.matrix import Counts, found_among, texts
from embryodb.formats.counts.matrix_market import read_matrix_market
from embryodb.formats.tables.files import read_bytes
from embryodb.formats.tables.headers import key
from embryodb.formats.tables.numbers import to_numbers
from embryodb.formats.tables.table import Column, Table, read_table

CELL_IDS = {"", "id", "cell", "cells", "cellid", "cellname", "barcode", "barcodes", "index", "unnamed0"}
GENE_IDS = {
    "gene",
    "genes",
    "geneid",
    "genename",
    "symbol",
    "genesymbol",
    "transcript",
    "transcriptid",
    "entrezid",
}
# Columns that describe genes and may hold numbers: featureCounts', and those of common annotations
GENE_FACTS = {
    "chr",
    "chrom",
    "chromosome",
    "start",
    "end",
    "strand",
    "length",
    "genelength",
    "entrez",
}
LEADING_COLUMNS = 10  # among which genes' names are looked for


def read_counts(
    path: Path, *, layer: str | None = None, genes: Sequence[str] = (), annotations: Sequence[str] = ()
) -> Counts:
    """Read any of the formats, as the file has it.

    Args:
        layer: The matrix of an h5ad file, if not X.
        genes: Some that it should have. They tell which way round a table is, and whether `raw` is needed.
        annotations: Columns of a table that are no genes even if they hold numbers.
    """
    head = b"" if path.is_dir() else read_bytes(path, 16)
    if head.startswith(b"\x89HDF"):
        from embryodb.formats.counts.hdf5 import read_hdf5

        return read_hdf5(path, layer, genes)
    if layer is not None:
        raise EmbryoDBError(f"{path} has no layers, as it is not h5ad. Leave out --layer.")
    if path.is_dir() or head.startswith(b"%%MatrixMarket"):
        return read_matrix_market(path, genes)
    return _read_table(path, genes, annotations)


def _read_table(path: Path, genes: Sequence[str], annotations: Sequence[str]) -> Counts:
    table = read_table(path, (GENE_IDS | CELL_IDS) - {""})
    if not any(table.headers) or not len(table):
        raise EmbryoDBError(f"{path} needs a header that names the genes, and below it a row for each cell.")
    first = table.columns[0]
    in_header = found_among(table.headers, genes)
    in_rows = max(found_among(texts(column), genes) for column in table.columns[:LEADING_COLUMNS])
    if in_rows > in_header or (key(first.header) in GENE_IDS and not in_header):
        described = [column.header for column in table.columns if key(column.header) in GENE_IDS | GENE_FACTS]
        cells, other = _split(table.columns[1:], table, described)
        about = {column.header: texts(column).copy for column in other if column.header}
        return Counts(
            path, _matrix(cells, table).T.tocsr(), _headers(cells), texts(first.filled()), {}, about
        )

    levels, other = _split(table.columns, table, annotations, {gene.lower() for gene in genes})
    named = [column for column in other if key(column.header) in CELL_IDS] or [first] * _is_text(first)
    ids = texts(named[0]) if named else np.array([str(row + 1) for row in range(len(table))], object)
    about = {column.header: texts(column).copy for column in other if column.header}
    return Counts(path, _matrix(levels, table).tocsr(), ids, _headers(levels), about)


def _split(
    columns: list[Column], table: Table, annotations: Sequence[str], genes: Collection[str] = ()
) -> tuple[list[Column], list[Column]]:
    """The columns of expression, and the others."""
    named = {name.lower() for name in annotations}
    levels: list[Column] = []
    other: list[Column] = []
    for column in columns:
        is_id = key(column.header) in CELL_IDS and column.header.lower() not in genes
        is_empty = column.cells.null_count == len(table)
        is_other = is_id or is_empty or column.header.lower() in named or _is_text(column)
        (other if is_other else levels).append(column)
    if not levels:
        raise EmbryoDBError(f"{table.path} has no column of numbers. Give a table of cells by genes.")
    return levels, other


def _is_text(column: Column) -> bool:
    """Whether the column holds words. A few among numbers are mistakes, to be reported."""
    some = column.text()[:: len(column.cells) // 8 + 1].drop_null()
    if not isinstance(to_numbers(some, column.table.decimal), int):
        return False
    words = sum(cell.strip("-+0123456789.,eE") != "" for cell in some.to_pylist())
    return 2 * words > len(some)


def _headers(columns: list[Column]) -> Texts:
    return np.array([column.header for column in columns], object)


def _matrix(columns: list[Column], table: Table) -> sparse.csc_array:
    values = np.empty((len(columns), len(table)), np.float32)
    for row, column in zip(values, columns, strict=True):
        row[:] = column.numbers()
    return sparse.csr_array(values).T
