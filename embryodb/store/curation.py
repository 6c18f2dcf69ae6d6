"""Find what curated rows, which are keyed by source id or name, mean in a lineage."""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.errors import listing
from embryodb.core.lineage import Ints, Lineage
from embryodb.spec import Key
from embryodb.store.transaction import Transaction


def rows_of_source_ids(lineage: Lineage, source_ids: pa.ChunkedArray) -> Ints:
    """The row of each id, or -1."""
    return pc.index_in(source_ids, lineage.source_ids).fill_null(-1).to_numpy()


def cells_named(lineage: Lineage, names: list[str | None]) -> Ints:
    """The cell of each name, or -1 if none or several have it."""
    by_name: dict[str | None, int] = {None: -1}
    for cell, name in enumerate(lineage.cells.name):
        by_name[name] = -1 if name in by_name else cell
    return np.array([by_name.get(name, -1) for name in names], np.int64)


def curated_cells(lineage: Lineage, curated: pa.Table) -> Ints:
    """The cell that each row's `source_id` or `cell_name` means, or -1."""
    rows = rows_of_source_ids(lineage, curated["source_id"])
    found = cells_named(lineage, curated["cell_name"].to_pylist())
    found[rows >= 0] = lineage.cell[rows[rows >= 0]]
    return found


def keys_of(curated: pa.Table) -> list[str]:
    return pc.coalesce(curated["source_id"], curated["cell_name"]).to_pylist()


def resolve_names(transaction: Transaction, specimen: str, lineage: Lineage, curated: pa.Table) -> None:
    """Store which cells the curated names belong to. The last row about a cell wins."""
    cells = curated_cells(lineage, curated)
    names = {
        int(cell): name for cell, name in zip(cells, curated["name"].to_pylist(), strict=True) if cell >= 0
    }
    transaction.put(
        "cell_names",
        {"cell": list(names), "name": list(names.values()), "probability": np.ones(len(names))},
        specimen=specimen,
        inputs=[Key("cells", specimen), Key("curated_names", specimen)],
    )
    if lost := [key for key, cell in zip(keys_of(curated), cells, strict=True) if cell < 0]:
        logging.getLogger("embryodb").warning(
            "Curated names of %s no longer resolve, and are kept: %s.", specimen, listing(lost)
        )
