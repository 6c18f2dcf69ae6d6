"""Curation that no longer means anything in its specimen."""

import numpy as np

from embryodb.core.errors import listing
from embryodb.spec import TABLES
from embryodb.store.curation import curated_cells, keys_of, rows_of_source_ids
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage


def unresolved_curation(snapshot: Snapshot) -> list[str]:
    """A sentence for each specimen and table with such rows."""
    notes = []
    for table in (table.name for table in TABLES.values() if table.role == "curation"):
        for specimen in dict.fromkeys(part["specimen"] for part in snapshot.parts(table)):
            if specimen not in snapshot.specimens:
                notes.append(f"{table} of {specimen} are kept, but there is no such specimen now.")
                continue
            rows = snapshot.read(table, specimen)
            lineage = read_lineage(snapshot, specimen, renamed=table != "curated_names")
            if table == "curated_links":
                keys = [f"{row['source']} to {row['target']}" for row in rows.to_pylist()]
                found = np.minimum(*(rows_of_source_ids(lineage, rows[end]) for end in ("source", "target")))
            elif "cell_name" in rows.column_names:
                keys, found = keys_of(rows), curated_cells(lineage, rows)
            else:
                ids = rows["source_id"].drop_null()
                keys, found = ids.to_pylist(), rows_of_source_ids(lineage, ids)
            if lost := [key for key, index in zip(keys, found, strict=True) if index < 0]:
                notes.append(f"{table} of {specimen} are kept, but these no longer resolve: {listing(lost)}.")
    return notes
