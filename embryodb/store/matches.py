"""How specimens map onto a target: what `pool` and `register` stored, and the matches that people chose instead."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.arrays import Floats, Ints, places
from embryodb.core.lineage import Lineage
from embryodb.core.transforms import Correspondence, Matches, Warp
from embryodb.spec import Key
from embryodb.store.anchors import cells_named, middle_rows, rows_of_source_ids
from embryodb.store.curation import stored_names
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage, read_specimen
from embryodb.store.transaction import Transaction


def read_members(snapshot: Snapshot, canonical: str) -> dict[str, Correspondence]:
    """The specimens that were averaged into a canonical one, each with its map onto it."""
    found = {}
    for row in snapshot.read("members", target=canonical).to_pylist():
        if row["averaged"]:
            transforms, matches = (
                snapshot.read(table, row["specimen"], target=canonical) for table in ("transforms", "matches")
            )
            found[row["specimen"]] = Correspondence(
                transforms["matrix"].combine_chunks().flatten().to_numpy().reshape(-1, 4, 4),
                Matches(*(matches[column].to_numpy() for column in ("cell", "target_cell", "probability"))),
                read_warp(snapshot, row["specimen"], canonical),
            )
    return found


def read_warp(snapshot: Snapshot, specimen: str, target: str) -> Warp | None:
    """From a movie's time to its target's."""
    knots = snapshot.read("time_warps", specimen, target=target)
    return Warp(knots["time"].to_numpy(), knots["target_time"].to_numpy()) if len(knots) else None


def best_matches(snapshot: Snapshot, specimen: str, target: str) -> dict[str, np.ndarray]:
    """Columns of `matches` with an entry for each cell. Without a match, its probability is 0 and the rest -1."""
    matches = snapshot.read("matches", specimen, target=target).filter(pc.field("rank") == 1)
    count, best = snapshot.row_count("cells", specimen), {}
    for column, none in (("probability", 0.0), ("target_cell", -1), ("target_frame", -1)):
        best[column] = np.full(count, none)
        best[column][matches["cell"].to_numpy()] = matches[column].fill_null(none).to_numpy()
    return best


def read_variation(snapshot: Snapshot, canonical: str, lineage: Lineage) -> dict[str, Floats]:
    """For each row, `n_embryos`, `presence` and the 3 by 3 `covariance`, which is NaN with only one embryo."""
    table = snapshot.read("canonical_positions", canonical)
    table = table.take(np.argsort(lineage.rows_in(table["cell"], table["frame"])))
    entries = [table["cov_" + "".join(sorted(a + b))].to_numpy() for a in "xyz" for b in "xyz"]
    found = {name: table[name].to_numpy() for name in ("n_embryos", "presence")}
    return found | {"covariance": np.column_stack(entries).reshape(-1, 3, 3)}


def partner_of(snapshot: Snapshot, target: str, lineage: Lineage, cell: int) -> str | None:
    """How a target's cell is written down. Each `pool` changes a canonical specimen's ids, but not its names."""
    if read_specimen(snapshot, target).kind == "canonical":
        return stored_names(snapshot, target)[cell]
    return lineage.source_ids[middle_rows(lineage)[cell]].as_py()


def _partner_cells(snapshot: Snapshot, target: str, lineage: Lineage, partners: pa.ChunkedArray) -> Ints:
    if read_specimen(snapshot, target).kind == "canonical":
        return cells_named(stored_names(snapshot, target), partners.to_pylist())
    return np.append(lineage.cell, -1)[rows_of_source_ids(lineage, partners)]


def apply_curated_matches(run: Transaction, specimen: str, target: str) -> None:
    """Rewrite a specimen's matches, and the names that they lend, as the run has left them so far.

    A chosen match has probability 1. In a fixed specimen no other nucleus keeps that cell as a candidate, and the
    candidates that are left share its probability.
    """
    if not len(curated := run.read(Key("curated_matches", specimen, target=target))):
        return
    staged, key = run.staged, Key("matches", specimen, target=target)
    if key not in staged.by_key:
        return
    own, other = read_lineage(staged, specimen, renamed=False), read_lineage(staged, target)
    rows = rows_of_source_ids(own, curated["source_id"])
    partners = _partner_cells(staged, target, other, curated["partner"])
    resolved = (rows >= 0) & ((partners >= 0) | curated["partner"].is_null().to_numpy(False))
    chosen = dict(zip(own.cell[rows[resolved]].tolist(), partners[resolved].tolist(), strict=True))
    cells, partners = np.array([pair for pair in chosen.items() if pair[1] >= 0], int).reshape(-1, 2).T

    found = run.read(key)
    cell, partner, probability = (found[name].to_numpy() for name in ("cell", "target_cell", "probability"))
    (time,) = run.read(Key("registrations", specimen, target=target))["target_time"].to_pylist()
    taken = np.isin(partner, partners) & (time is not None)
    kept = ~taken & ~np.isin(cell, list(chosen))
    left = 1 - np.bincount(cell, probability * taken, len(own.cells))
    total = np.maximum(left, np.bincount(cell, probability * kept, len(left)))
    probability = probability[kept] / total[cell[kept]]
    cell, partner = np.append(cell[kept], cells), np.append(partner[kept], partners)
    probability = np.append(np.nan_to_num(probability), np.ones(len(cells)))
    order = np.lexsort((-probability, cell))
    cell, partner, probability = cell[order], partner[order], probability[order]
    matches = {
        "cell": cell,
        "target_cell": partner,
        "target_frame": None if time is None else other.frame[other.rows_at_time(partner, time)],
        "rank": places(cell) + 1,
        "probability": probability,
    }
    inputs = staged.inputs_of(staged.by_key[key])
    run.put(key.table, matches, specimen=specimen, target=target, inputs=inputs)

    changed = np.union1d(list(chosen), found["cell"].to_numpy()[taken & (found["rank"].to_numpy() == 1)])
    lent = run.read(Key("cell_names", specimen, target=target)).select(["cell", "name", "probability"])
    names = [row for row in lent.to_pylist() if row["cell"] not in changed]
    names += [
        {"cell": one, "name": name, "probability": 1.0}
        for one, name in zip(cells.tolist(), other.cells.name[partners], strict=True)
        if name
    ]
    table = pa.Table.from_pylist(names, lent.schema).sort_by("cell")
    run.put("cell_names", table, specimen=specimen, target=target, inputs=inputs)
