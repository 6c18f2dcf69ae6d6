"""Counts in HDF5: h5ad of anndata 0.7 and later, and 10x Genomics' own files.

Only the one matrix and the columns that are asked for are read, and a dense matrix a block at a time.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from scipy import sparse

from embryodb.core.arrays import Floats, Texts
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.names import find_name
from embryodb.formats.counts.matrix import Columns, Counts, found_among, from_10x
from embryodb.formats.files import reading

KIND = "h5ad or 10x HDF5"
MOST_VALUES = 2**31 - 1  # that are stored, in a sparse matrix
MOST_NAMES = 50_000_000  # of cells or genes


def read_hdf5(path: Path, layer: str | None, genes: Sequence[str]) -> Counts:
    with reading(path, KIND), h5py.File(path) as file:
        if "obs" in file:
            return _read_h5ad(path, file, layer, genes)
        groups = [group for group in file.values() if isinstance(group, h5py.Group) and "barcodes" in group]
        if len(groups) != 1 or layer is not None:
            raise EmbryoDBError("this is neither h5ad nor a 10x matrix of one genome. Save it as h5ad.")
        group = groups[0]
        names = ("features/id", "features/name", "features/feature_type", "genes", "gene_names")
        features = [_texts(group[name]) for name in names if name in group]
        cells = _texts(group["barcodes"])
        return from_10x(path, _sparse(group, (len(cells), len(features[0])), False), cells, *features)


def _read_h5ad(path: Path, file: h5py.File, layer: str | None, wanted: Sequence[str]) -> Counts:
    places = {"X": "X", "raw": "raw/X"} | {name: f"layers/{name}" for name in file.get("layers", ())}
    places = {name: place for name, place in places.items() if place in file and _holds(file[place])}
    if (chosen := find_name(layer or "X", places)) is None:
        cure = f"Give --layer with one of: {listing(places)}." if places else "Save it with its counts."
        raise EmbryoDBError(f"it has no matrix {layer or 'X'}. {cure}")
    if not isinstance(obs := file["obs"], h5py.Group):
        raise EmbryoDBError("it is from before anndata 0.7. Open it with anndata and save it again.")
    notes: tuple[str, ...] = ()
    if layer is None and "raw" in places and _found(file["raw/var"], wanted) > _found(file["var"], wanted):
        chosen, notes = "raw", ("The matrix raw was read, as it has markers that X lacks.",)
    var = file["raw/var" if places[chosen] == "raw/X" else "var"]
    cells, genes = (_texts(table[table.attrs["_index"]]) for table in (obs, var))
    stored, shape = file[places[chosen]], (len(cells), len(genes))
    if isinstance(stored, h5py.Group):
        matrix = _sparse(stored, shape, stored.attrs["encoding-type"] == "csc_matrix")
    elif stored.shape != shape:
        raise ValueError(f"its matrix is {stored.shape}, but it names {shape} cells and genes")
    else:
        step, dense = 2**23 // max(shape[1], 1) + 1, stored.astype(np.float32)
        rows = range(0, max(shape[0], 1), step)
        matrix = sparse.vstack([sparse.csr_array(dense[row : row + step]) for row in rows], "csr")
    embeddings = {
        name: partial(_embedding, path, name)
        for name, values in file.get("obsm", {}).items()
        if isinstance(values, h5py.Dataset) and values.ndim == 2 and len(values) == len(cells)
    }
    return Counts(path, matrix, cells, genes, _columns(path, obs), _columns(path, var), embeddings, notes)


def _found(var: h5py.Group, genes: Sequence[str]) -> int:
    """The most of these genes that one column names."""
    return max(
        found_among(_texts(var[name]), genes) for name in (var.attrs["_index"], *var.attrs["column-order"])
    )


def _embedding(path: Path, name: str) -> Floats:
    with reading(path, KIND), h5py.File(path) as file:
        return file["obsm"][name].astype(np.float32)[:]


def _holds(element: h5py.Dataset | h5py.Group) -> bool:
    return element.attrs.get("encoding-type") != "null"


def _sparse(group: h5py.Group, shape: tuple[int, int], by_gene: bool) -> sparse.csr_array:
    if max(group[name].size for name in ("data", "indices", "indptr")) > MOST_VALUES:
        raise EmbryoDBError(f"a matrix may hold {MOST_VALUES:,} values at most. Save one stage at a time.")
    types = {"data": np.float32, "indices": np.int32, "indptr": np.int32}
    parts = tuple(group[name].astype(kind)[:] for name, kind in types.items())
    matrix = (sparse.csc_array if by_gene else sparse.csr_array)(parts, shape=shape)
    matrix.check_format()
    return matrix.tocsr()


def _columns(path: Path, table: h5py.Group) -> Columns:
    def read(place: str) -> Texts:
        with reading(path, KIND), h5py.File(path) as file:
            return _texts(file[place])

    return {name: partial(read, f"{table.name}/{name}") for name in table.attrs["column-order"]}


def _texts(column: h5py.Dataset | h5py.Group) -> Texts:
    """A column as text, empty where a value is missing."""
    if isinstance(column, h5py.Group):
        if "codes" in column:
            return np.append(_texts(column["categories"]), "")[column["codes"][:]]
        return np.where(column["mask"][:], "", _texts(column["values"]))
    if column.size > MOST_NAMES:
        raise EmbryoDBError(f"it may name {MOST_NAMES:,} cells at most. Save one stage at a time.")
    if "categories" in column.attrs:
        return np.append(_texts(column.file[column.attrs["categories"]]), "")[column[:]]
    if h5py.check_string_dtype(column.dtype):
        return column.asstr("utf-8")[:]
    values = column[:]
    return np.where(values != values, "", values.astype(str)).astype(object)
