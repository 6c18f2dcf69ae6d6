"""Find what curated rows, which are keyed by source id or name, mean in a lineage."""

import logging
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.errors import listing
from embryodb.lineage import Lineage
from embryodb.lineage.model import Ints
from embryodb.spec import Key
from embryodb.store.transaction import Transaction


def rows_of_source_ids(lineage: Lineage, source_ids: pa.ChunkedArray) -> Ints:
    """The row of each id, or -1."""
    return pc.index_in(source_ids, lineage.source_ids).fill_null(-1).to_numpy()


def curated_cells(lineage: Lineage, curated: pa.Table) -> Ints:
    """The cell that each row's `source_id` or `cell_name` means, or -1 if it means none or several."""
    by_name = defaultdict(list)
    for cell, name in enumerate(lineage.cells.name):
        by_name[name].append(cell)
    named = [by_name[name] if name is not None else [] for name in curated["cell_name"].to_pylist()]
    rows = rows_of_source_ids(lineage, curated["source_id"])
    found = np.array([cells[0] if len(cells) == 1 else -1 for cells in named], np.int64)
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
