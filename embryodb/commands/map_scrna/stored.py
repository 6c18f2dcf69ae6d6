"""A mapping as the columns of its tables, and back."""

from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from embryodb.core.arrays import places
from embryodb.core.lineage import Floats, Texts
from embryodb.scrna.arrays import blocks, group_means
from embryodb.scrna.mapping import Mapping
from embryodb.spec.tables.scrna import TOP_LEVEL

LEAST_SHARE = 0.01  # of a label

Columns = dict[str, Any]


def cell_columns(mapping: Mapping, barcodes: Texts) -> Columns:
    return {"number": np.arange(len(barcodes)), "barcode": barcodes, "profile": mapping.profiles.group + 1}


def coupling_columns(mapping: Mapping) -> Columns:
    coupling = mapping.coupling.sorted_indices()
    starts = coupling.indptr.astype(np.int32)
    return {
        "support": mapping.support,
        "profiles": pa.ListArray.from_arrays(starts, coupling.indices + 1),
        "weights": pa.ListArray.from_arrays(starts, coupling.data),
    }


def gene_columns(mapping: Mapping, counts: sparse.csr_array, genes: Texts) -> Columns:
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
    lists = pa.ListArray.from_arrays(starts, levels.ravel())
    return {"gene": genes[order], "low": low[order], "high": high[order], "levels": lists}


def imputed(coupling: pa.Table, genes: pa.Table) -> Floats:
    """Cells by genes, from the stored rows of one mapping. The view `imputed_expression` gives the same."""
    levels = genes["levels"].combine_chunks().flatten().to_numpy().reshape(len(genes), -1)
    low, high = (genes[end].to_numpy() for end in ("low", "high"))
    profiles, weights = (coupling[name].combine_chunks() for name in ("profiles", "weights"))
    parts = (weights.flatten().to_numpy(), profiles.flatten().to_numpy() - 1, weights.offsets.to_numpy())
    mixture = sparse.csr_array(parts, shape=(len(coupling), levels.shape[1]))
    return low + (high - low) * (mixture @ (levels.T / np.float32(TOP_LEVEL)) ** 2)


def label_columns(mapping: Mapping, annotations: dict[str, Texts], by_cell: dict[str, np.ndarray]) -> Columns:
    """Each cell's labels with their probabilities, beside its entries of `by_cell`. Blanks carry nothing."""
    pieces = []
    for annotation, labels in annotations.items():
        names, code = np.unique(labels, return_inverse=True)
        has = sparse.csr_array(((labels != "").astype(np.float32), (np.arange(len(code)), code)))
        shares = (mapping.coupling @ (group_means(mapping.profiles.group) @ has)).tocoo()
        kept = np.flatnonzero(shares.data >= LEAST_SHARE)
        kept = kept[np.lexsort((-shares.data[kept], shares.row[kept]))]
        rows = shares.row[kept]
        pieces.append(
            {name: values[rows] for name, values in by_cell.items()}
            | {
                "annotation": np.full(len(rows), annotation, object),
                "label": names[shares.col[kept]],
                "rank": places(rows) + 1,
                "probability": np.minimum(shares.data[kept] * mapping.resemblance[rows], 1),
            }
        )
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
