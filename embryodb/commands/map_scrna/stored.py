"""A mapping as the columns of its tables, and back."""

from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from embryodb.core.arrays import Floats, Ints, Texts, places
from embryodb.core.lineage import Lineage
from embryodb.formats.counts.matrix import Counts
from embryodb.scrna.mapping import Mapping
from embryodb.scrna.matrices import blocks
from embryodb.spec.tables.scrna import TOP_LEVEL

LEAST_SHARE = 0.01  # of a label that is not a cell's likeliest

Columns = dict[str, Any]


def tables(
    mapping: Mapping,
    data: Counts,
    lineage: Lineage,
    rows: Ints,
    shared: dict[str, int],
    labels: dict[str, Texts],
) -> dict[str, Columns]:
    """The columns of each table. `rows` are the sites, and `shared` has each marker's column in the counts."""
    present, count = rows[: mapping.coupling.shape[0]], mapping.coupling.shape[1]
    numbers, where = np.arange(count) + 1, {"time": lineage.time[present], "cell": lineage.cell[present]}
    names = data.genes.copy()
    names[list(shared.values())] = list(shared)
    profiles, weights = _lists(mapping.coupling, numbers)
    cells, probabilities = _lists(mapping.posterior, lineage.cell[rows])
    found: dict[str, Columns] = {
        "scrna_mappings": {
            "source": [data.path.name],
            "n_sequenced": [len(data.cells)],
            "n_profiles": [count],
            "unbalanced": [mapping.unbalanced],
            "lineage_weight": [mapping.lineage_weight],
            "accuracy": [float(np.median(mapping.accuracy)) if len(shared) > 1 else None],
            "confidence": [mapping.confidence if len(shared) > 1 else None],
        },
        "scrna_markers": {"gene": list(shared), "accuracy": mapping.accuracy, "weight": mapping.weights},
        "scrna_cells": {
            "number": np.arange(len(data.cells)),
            "barcode": data.cells,
            "profile": numbers[mapping.profiles.group],
        },
        "scrna_coupling": {
            **where,
            "nucleus": lineage.nucleus[present],
            "support": mapping.support,
            "certainty": mapping.certainty,
            "profiles": profiles,
            "weights": weights,
        },
        "scrna_posteriors": {"profile": numbers, "cells": cells, "probabilities": probabilities},
        "scrna_genes": _gene_columns(mapping, data.matrix, names),
    }
    return found | ({"imputed_labels": _label_columns(mapping, labels, where)} if labels else {})


def _lists(matrix: sparse.csr_array, numbers: Ints) -> tuple[pa.Array, pa.Array]:
    """Each row's columns, by these numbers, and its values. The largest are first."""
    order = np.lexsort((-matrix.data, np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))))
    starts = matrix.indptr.astype(np.int32)
    columns, values = numbers[matrix.indices[order]].astype(np.int32), matrix.data[order]
    return pa.ListArray.from_arrays(starts, columns), pa.ListArray.from_arrays(starts, values)


def matrix(columns: pa.ChunkedArray, values: pa.ChunkedArray, width: int, first: int) -> sparse.csr_array:
    """The reverse of `_lists`, for columns that are numbered from `first`."""
    numbers, weights = columns.combine_chunks(), values.combine_chunks()
    parts = (weights.flatten().to_numpy(), numbers.flatten().to_numpy() - first, weights.offsets.to_numpy())
    return sparse.csr_array(tuple(map(np.array, parts)), shape=(len(numbers), width))


def _gene_columns(mapping: Mapping, counts: sparse.csr_array, genes: Texts) -> Columns:
    """Each gene in 256 levels, closer together at the low end as most values are there. Sorted by name."""
    means = mapping.profiles.means
    values = np.empty((len(genes), means.shape[0]), np.float32)
    for rows in blocks(means.shape[0], len(genes)):
        values[:, rows] = (means[rows] @ counts).toarray().T
    order = np.argsort(genes)
    low, high = values.min(axis=1), values.max(axis=1)
    values -= low[:, None]
    values /= np.where(high > low, high - low, 1)[:, None]
    np.sqrt(values, out=values)
    values *= TOP_LEVEL
    levels = np.rint(values, out=values).astype(np.int16)[order]
    starts = np.arange(len(genes) + 1, dtype=np.int32) * levels.shape[1]
    by_gene = pa.ListArray.from_arrays(starts, levels.ravel())
    return {"gene": genes[order], "low": low[order], "high": high[order], "levels": by_gene}


def imputed(coupling: pa.Table, genes: pa.Table) -> Floats:
    """Cells by genes, from the stored rows of one mapping. The view `imputed_expression` gives the same."""
    levels = genes["levels"].combine_chunks().flatten().to_numpy().reshape(len(genes), -1)
    low, high = (genes[end].to_numpy() for end in ("low", "high"))
    mixture = matrix(coupling["profiles"], coupling["weights"], levels.shape[1], 1)
    return low + (high - low) * (mixture @ (levels.T / np.float32(TOP_LEVEL)) ** 2)


def _label_columns(
    mapping: Mapping, annotations: dict[str, Texts], by_cell: dict[str, np.ndarray]
) -> Columns:
    """Each cell's labels with their probabilities, beside its entries of `by_cell`. Blanks carry nothing."""
    pieces, trust = [], mapping.resemblance * mapping.confidence
    for annotation, labels in annotations.items():
        names, code = np.unique(labels, return_inverse=True)
        shares = mapping.label_shares(code, names != "").tocoo()
        least = np.minimum(shares.max(axis=1).toarray(), LEAST_SHARE)
        kept = np.flatnonzero((shares.data >= least[shares.row]) & (shares.data > 0))
        kept = kept[np.lexsort((-shares.data[kept], shares.row[kept]))]
        rows = shares.row[kept]
        pieces.append(
            {name: values[rows] for name, values in by_cell.items()}
            | {
                "annotation": np.full(len(rows), annotation, object),
                "label": names[shares.col[kept]],
                "rank": places(rows) + 1,
                "probability": np.minimum(shares.data[kept] * trust[rows], 1),
            }
        )
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
