"""What curated names, links and states mean in a lineage."""

import logging
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.arrays import Floats, Ints, Texts
from embryodb.core.errors import listing
from embryodb.core.indexing import Links, links_of, relink
from embryodb.core.lineage import Lineage
from embryodb.spec import TABLES, Key
from embryodb.spec.manifest import key_of
from embryodb.store.anchors import (
    UNRESOLVED,
    Members,
    amend,
    anchored_keys,
    cells_named,
    earlier_names,
    id_columns,
    rows_of_source_ids,
)
from embryodb.store.snapshot import Snapshot

if TYPE_CHECKING:
    from embryodb.store.transaction import Transaction


def curated_cells(lineage: Lineage, curated: pa.Table, names: Texts | None = None) -> Ints:
    """The cell that each row means, or -1: by its `source_id`, or if it has none by its `cell_name`.

    Args:
        names: The cells' stored names, which come before those that the lineage shows.
    """
    wanted = curated["cell_name"].to_pylist()
    found = cells_named(lineage.cells.name, wanted)
    if names is not None:
        found = np.where((stored := cells_named(names, wanted)) < 0, found, stored)
    found[curated["source_id"].is_valid().to_numpy()] = -1
    rows = rows_of_source_ids(lineage, curated["source_id"])
    found[rows >= 0] = lineage.cell[rows[rows >= 0]]
    return found


def keys_of(curated: pa.Table) -> list[str]:
    """Each row as its author wrote it."""
    words = pc.coalesce(curated["cell_name"], curated["source_id"]).to_pylist()
    return list(map(_as_given, words))


def _as_given(source_id: str) -> str:
    return match[1] if (match := UNRESOLVED.fullmatch(source_id)) else source_id


def stored_names(snapshot: Snapshot, specimen: str) -> Texts:
    """Of its cells, without curated and matched ones."""
    cells = snapshot.read("cells", specimen, columns=["name", "given_name"])
    return pc.coalesce(cells["name"], cells["given_name"]).to_numpy()


def resolve_names(run: "Transaction", specimen: str, lineage: Lineage) -> None:
    """Store which cells the curated names belong to. The last row about a cell wins."""
    if not len(curated := run.read(Key("curated_names", specimen))):
        return
    cells = curated_cells(lineage, curated)
    names = dict(zip(cells[cells >= 0].tolist(), curated["name"].filter(cells >= 0).to_pylist(), strict=True))
    rows = {
        "cell": sorted(names),
        "name": [*map(names.get, sorted(names))],
        "probability": np.ones(len(names)),
    }
    inputs = [Key("cells", specimen), Key("curated_names", specimen)]
    run.put("cell_names", rows, specimen=specimen, inputs=inputs)
    if lost := [key for key, cell in zip(keys_of(curated), cells, strict=True) if cell < 0]:
        logging.getLogger("embryodb").warning(
            "Curated names of %s no longer resolve, and are kept: %s.", specimen, listing(lost)
        )


def state_keys(specimen: str, gene: str) -> list[Key]:
    """The inputs of what rests on `curated_states`, beside the lineage."""
    return [Key("curated_states", specimen, gene)]


def curated_states(
    snapshot: Snapshot, specimen: str, lineage: Lineage, gene: str
) -> tuple[Ints, Ints, list[str]]:
    """The rows that have a curated state of a gene, those states, and the curated rows that mean no nucleus."""
    by_row = np.full(len(lineage), -1, np.int8)
    if not len(curated := snapshot.read("curated_states", specimen, gene=gene)):
        return np.empty(0, np.int64), by_row[:0], []
    cell, row = state_places(lineage, curated, stored_names(snapshot, specimen))
    state = curated["state"].to_numpy()
    by_cell = np.full(len(lineage.cells), -1, np.int8)
    by_cell[cell[(cell >= 0) & (row < 0)]] = state[(cell >= 0) & (row < 0)]
    by_row = by_cell[lineage.cell]
    by_row[row[row >= 0]] = state[row >= 0]  # a state at one time overrides one for the whole life
    rows = np.flatnonzero(by_row >= 0)
    return rows, by_row[rows], [key for key, one in zip(keys_of(curated), cell, strict=True) if one < 0]


def state_places(lineage: Lineage, curated: pa.Table, names: Texts | None = None) -> tuple[Ints, Ints]:
    """Each curated state's cell, or -1, and its row, or -1 if it holds for the cell's whole life."""
    cell = curated_cells(lineage, curated, names)
    row = rows_of_source_ids(lineage, curated["source_id"]).copy()
    time, phase = curated["time"].to_numpy(), curated["phase"].to_numpy()
    row[curated["cell_name"].is_valid().to_numpy() & np.isnan(time)] = -1
    timed = np.flatnonzero((cell >= 0) & (row < 0) & ~np.isnan(time))
    when = np.where(np.isnan(phase[timed]), time[timed], time_at_phase(lineage, cell[timed], phase[timed]))
    row[timed] = lineage.rows_at_time(cell[timed], when)
    longest_step = np.diff(lineage.times).max(initial=0) or np.inf
    outside = timed[np.abs(lineage.time[row[timed]] - when) > longest_step]
    cell[outside] = row[outside] = -1
    return cell, row


def time_at_phase(lineage: Lineage, cell: Ints, phase: Floats) -> Floats:
    first, last = (lineage.time[rows[cell]] for rows in (lineage.cells.first_row, lineage.cells.last_row))
    return first + phase * (last - first)


def phase_of(lineage: Lineage, rows: Ints) -> Floats:
    """How far each row is through its cell's life: 0 at its first nucleus and 1 at its last."""
    first, last = (time_at_phase(lineage, lineage.cell[rows], np.array(phase)) for phase in (0.0, 1.0))
    return (lineage.time[rows] - first) / np.where(last > first, last - first, 1)


def retime_states(run: "Transaction", specimen: str, lineage: Lineage) -> None:
    """Bring the `time` of curated states up to date with a new clock."""
    for part in run.snapshot.parts("curated_states", specimen):
        curated = run.read(key := key_of("curated_states", part))
        cell, row = state_places(lineage, curated)
        time, phase = curated["time"].to_numpy().copy(), curated["phase"].to_numpy()
        timed = np.flatnonzero((row >= 0) & ~np.isnan(time))
        by_phase = time_at_phase(lineage, cell[timed], phase[timed])
        time[timed] = np.where(np.isnan(by_phase), lineage.time[row[timed]], by_phase)
        amend(run, key, curated, {"time": time})


def carry_canonical(run: "Transaction", canonical: str, lineage: Lineage, members: Members) -> None:
    """Key a canonical specimen's curation by the new names of the cells that have the same nuclei of its members."""
    keys = [key for key in anchored_keys(run.snapshot, canonical) if "cell_name" in TABLES[key.table].names]
    if not keys:
        return
    earlier = earlier_names(run.snapshot, canonical, members)
    renamed = {name: lineage.cells.name[cell] for name, cell in earlier.items() if cell >= 0}
    for key in keys:
        names = (curated := run.read(key))["cell_name"].to_pylist()
        amend(run, key, curated, {"cell_name": [renamed.get(name, name) for name in names]})


def curated_links(snapshot: Snapshot, specimen: str, lineage: Lineage) -> tuple[Ints, Ints]:
    """The pinned links and the forbidden ones, each as (2, k) rows with the earlier first."""
    return _pinned_and_forbidden(lineage, snapshot.read("curated_links", specimen))


def _pinned_and_forbidden(lineage: Lineage, curated: pa.Table) -> tuple[Ints, Ints]:
    links = np.stack([rows_of_source_ids(lineage, curated[end]) for end in ("source", "target")], dtype=int)
    linked = curated["linked"].to_numpy().astype(bool)[found := (links >= 0).all(axis=0)]
    links = links[:, found]
    forward = lineage.frame[links[0]] < lineage.frame[links[1]]
    return links[:, forward & linked], links[:, forward & ~linked]


def with_curated_links(lineage: Lineage, curated: pa.Table) -> Lineage:
    """The lineage itself if it obeys them. A pinned link takes the place of the nucleus's earlier one."""
    if not len(curated):
        return lineage
    pinned, forbidden = _pinned_and_forbidden(lineage, curated)
    links = links_of(lineage)
    parent = links.parent.copy()
    parent[forbidden[1, parent[forbidden[1]] == forbidden[0]]] = -1
    parent[pinned[1]] = pinned[0]
    if not (changed := parent != links.parent).any():
        return lineage
    probability = np.where(changed, np.where(parent < 0, np.nan, 1), links.probability)
    return relink(lineage, Links(parent, probability, links.new_cell & ~changed, links.name, links.fate))


def curated_rows(snapshot: Snapshot, specimen: str, lineage: Lineage) -> Ints:
    """The rows that curated names, links and states are about."""
    found: list[Ints] = [np.empty(0, np.int64)]
    for table in ("curated_names", "curated_links", "curated_states"):
        curated = snapshot.read(table, specimen)
        found += [rows_of_source_ids(lineage, curated[column]) for column in id_columns(table)]
    return np.setdiff1d(np.concatenate(found), [-1])


def unresolved_curation(snapshot: Snapshot) -> list[str]:
    """A sentence for each specimen and table with curated rows that mean nothing now."""
    from embryodb.store.specimens import read_lineage

    notes = []
    for table in (table for table in TABLES if id_columns(table) and table != "cell_anchors"):
        for specimen in dict.fromkeys(part["specimen"] for part in snapshot.parts(table)):
            if specimen not in snapshot.specimens:
                pooled = snapshot.parts("cell_anchors", target=specimen)
                reason = "and wait for the next `pool`" if pooled else "but there is no such specimen now"
                notes.append(f"{table} of {specimen} are kept, {reason}.")
                continue
            rows = snapshot.read(table, specimen)
            lineage = read_lineage(snapshot, specimen, renamed=table != "curated_names")
            if table == "curated_links":
                keys = [
                    f"{_as_given(one['source'])} to {_as_given(one['target'])}" for one in rows.to_pylist()
                ]
                found = np.minimum(*(rows_of_source_ids(lineage, rows[end]) for end in id_columns(table)))
            elif table == "curated_states":
                keys, found = keys_of(rows), state_places(lineage, rows, stored_names(snapshot, specimen))[0]
            elif "cell_name" in TABLES[table].names:
                keys, found = keys_of(rows), curated_cells(lineage, rows, stored_names(snapshot, specimen))
            else:
                ids = rows["source_id"].drop_null()
                keys, found = list(map(_as_given, ids.to_pylist())), rows_of_source_ids(lineage, ids)
            if lost := [key for key, index in zip(keys, found, strict=True) if index < 0]:
                notes.append(f"{table} of {specimen} are kept, but these no longer resolve: {listing(lost)}.")
    return notes
