"""Read sequenced cells from h5ad, Matrix Market files and tables."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np
from scipy import sparse

from embryodb.core.arrays import Texts
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.formats.counts.matrix import Counts, found_among, from_10x, texts
from embryodb.formats.files import decode, read_bytes, reading
from embryodb.formats.tables.layout import key
from embryodb.formats.tables.table import Column, Table, read_table, to_numbers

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


# The last of these words in a file's name says what it lists.
WORDS = {
    "barcodes": "barcodes?|cells?|obs",
    "features": "features?|genes?|var",
    "rows": "rows",
    "cols": "cols",
}
_WORD = re.compile(
    f"(?<![a-z])(?:{'|'.join(f'(?P<{kind}>{words})' for kind, words in WORDS.items())})(?![a-z])"
)
_MATRIX = re.compile(r"\.mtx(\.gz)?$", re.IGNORECASE)
_LIST = re.compile(r"(\.(tsv|csv|txt)|\.mtx_(rows|cols))(\.gz)?$", re.IGNORECASE)


def read_matrix_market(path: Path, genes: Sequence[str]) -> Counts:
    """Read a matrix, or a folder with one. The lengths of the lists tell which way round it is."""
    from scipy.io import mmread

    folder = path if path.is_dir() else path.parent
    files = sorted(file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
    matrices = [file for file in files if _MATRIX.search(file.name)]
    found = [path]
    if path.is_dir():
        found = [file for file in matrices if "matrix" in file.name.lower()] or matrices
    if len(found) != 1:
        raise EmbryoDBError(
            f"{path} holds {listing(file.name for file in found) or 'no .mtx file'}. "
            "Give one matrix, an h5ad file or a table."
        )
    with reading(found[0], "a Matrix Market file"):
        matrix = sparse.coo_array(mmread(found[0]))
        matrix.data = matrix.data.astype(np.float32)

    lists = _lists_of(found[0], matrices, files)
    if "rows" in lists and "cols" in lists:
        sides = sorted(("cols", "rows"), key=lambda side: found_among(_lines(lists[side][0])[0], genes))
        lists["barcodes"], lists["features"] = (lists[side] for side in sides)
        cells_first = sides[0] == "rows"
    else:
        cells_first = bool(re.search("cells?_?(x|by)_?gene", found[0].name.lower()))
    for kind in ("barcodes", "features"):
        if kind not in lists:
            prefix = found[0].name.partition("matrix.mtx")[0] if "matrix.mtx" in found[0].name else ""
            raise EmbryoDBError(f"{found[0]} needs {prefix}{kind}.tsv or {prefix}{kind}.tsv.gz beside it.")
    lengths = [len(_lines(lists[kind][0])[0]) for kind in ("barcodes", "features")]
    ways = (matrix, matrix.T) if cells_first else (matrix.T, matrix)
    headers = [np.subtract(lengths, way.shape) for way in ways]  # a list may have one line more
    fitting = [way for way in (0, 1) if set(headers[way]) <= {0, 1}]
    if not fitting:
        raise EmbryoDBError(
            f"{found[0]} has {matrix.shape[0]} rows and {matrix.shape[1]} columns, but the files beside it list "
            f"{lengths[1]} genes and {lengths[0]} cells. Use the three files of one run."
        )
    way = min(fitting, key=lambda way: headers[way].sum())
    cells = _columns(lists["barcodes"][:1], bool(headers[way][0]))
    features = _columns(lists["features"], bool(headers[way][1]))
    by_cell, barcodes = ways[way].tocsr(), next(iter(cells.values()))
    if headers[way][1]:
        about = {header: column.copy for header, column in features.items()}
        counts = Counts(path, by_cell, barcodes, next(iter(features.values())), about_genes=about)
    else:
        counts = from_10x(path, by_cell, barcodes, *list(features.values())[:3])
    return replace(
        counts, about_cells={header: column.copy for header, column in cells.items() if headers[way][0]}
    )


def _lists_of(matrix: Path, matrices: list[Path], files: list[Path]) -> dict[str, list[Path]]:
    """A matrix's lists by kind: those whose names begin most like its own, and like no other matrix's more."""

    def shared(one: Path, other: Path) -> int:
        return sum(takewhile(bool, map(str.__eq__, one.name, other.name)))

    candidates: dict[str, list[tuple[str, Path]]] = {}
    for file in files:
        words = list(_WORD.finditer(file.name.lower()))
        if words and _LIST.search(file.name):
            candidates.setdefault(str(words[-1].lastgroup), []).append((file.name[: words[-1].start()], file))
    lists = {}
    for kind, named in candidates.items():
        # A list of features may serve every sample in a folder. Barcodes are one sample's.
        if kind != "features" or len(named) > 1:
            named = [
                one for one in named if all(shared(one[1], matrix) >= shared(one[1], m) for m in matrices)
            ]
        most = max((min(shared(file, matrix), len(prefix)) for prefix, file in named), default=0)
        best = [(prefix, file) for prefix, file in named if shared(file, matrix) >= most <= len(prefix)]
        best = [one for one in best if matrix.name.startswith(one[0])] or best
        if len({prefix for prefix, _ in best}) > 1:
            names = listing(file.name for _, file in best)
            raise EmbryoDBError(f"{names} could each list the {kind} of {matrix}. Keep one beside it.")
        if best:
            lists[kind] = sorted((file for _, file in best), key=lambda file: len(file.name))
    return lists


def _lines(path: Path) -> list[Texts]:
    """The columns of a list without a header."""
    separator = "," if ".csv" in path.name.lower() else "\t"
    rows = [line.split(separator) for line in decode(read_bytes(path)).splitlines() if line]
    return [np.array(column, object) for column in zip(*rows, strict=False)] or [np.empty(0, object)]


def _columns(paths: list[Path], has_header: bool) -> dict[str, Texts]:
    """Of a list. Without a header, a list of names beside one of ids adds its column."""
    if has_header:
        table = read_table(paths[0], [column[0] for column in _lines(paths[0])])
        if len(table) != len(_lines(paths[0])[0]) - 1:
            raise EmbryoDBError(f"{paths[0]} must have a line for each entry, below one header at most.")
        return {column.header: texts(column) for column in table.columns}
    columns = _lines(paths[0]) + [_lines(path)[0] for path in paths[1:] if "name" in path.name.lower()]
    return {str(number): column for number, column in enumerate(columns) if len(column) == len(columns[0])}
