"""Keep curation on the nucleus that was meant when a specimen's nuclei are replaced, or a pool is made again.

A curated row names a nucleus by its source id. When the lineage is replaced, the nucleus is looked for by its frame
and position, and the row takes its new id. If it is not found, the id is marked so that it matches nothing, and the
position is kept in `anchors` for the next lineage. A canonical cell is known by its members' nuclei.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.arrays import Floats, Ints
from embryodb.core.lineage import Lineage
from embryodb.core.names import name_key
from embryodb.spec import TABLES, Key
from embryodb.spec.manifest import key_of
from embryodb.store.snapshot import Snapshot

if TYPE_CHECKING:
    from embryodb.store.transaction import Transaction


UNRESOLVED = re.compile(r"(.*) \(unresolved (\d+)\)", re.DOTALL)  # a source id, and its set in `anchors`
SAMPLE = 64  # other nuclei that are kept with the anchors, to tell the same embryo from another
LEAST_SHARE = 0.5  # of them that must be found within half their reach; about 0.05 are by chance
LEAST_PAIRS = 5  # to fit an affine map, which any four nuclei would satisfy
ROUNDING = 1e-6  # of a stored position, relative to its size

Members = Mapping[str, Ints]  # for each member of a pool, the canonical cell of each of its cells, or -1


def rows_of_source_ids(lineage: Lineage, source_ids: pa.ChunkedArray) -> Ints:
    """The row of each id, or -1."""
    if not len(source_ids):
        return np.empty(0, np.int32)
    rows = np.flatnonzero(pc.is_in(lineage.source_ids, source_ids))  # which hashes the few, not the many
    places = pc.index_in(source_ids, lineage.source_ids.take(rows))
    return np.append(rows, -1)[places.fill_null(-1).to_numpy()]


def cells_named(names: np.ndarray, wanted: list[str | None]) -> Ints:
    """The cell of each wanted name, or -1 if none or several have it."""
    by_name: dict[str | None, int] = {None: -1}
    for cell, key in enumerate(map(name_key, names)):
        by_name[key] = -1 if key in by_name else cell
    return np.array([by_name.get(name_key(name), -1) for name in wanted], np.int64)


def middle_rows(lineage: Lineage) -> Ints:
    """The nucleus that stands for each cell: far from its divisions, whose frames are the least certain."""
    return (lineage.cells.first_row + lineage.cells.last_row) // 2


def id_columns(table: str) -> tuple[str, ...]:
    """The columns in which a table of curation names nuclei."""
    if table == "curated_links":
        return "source", "target"
    return ("source_id",) if TABLES[table].role == "curation" and "source_id" in TABLES[table].names else ()


def anchored_keys(snapshot: Snapshot, specimen: str) -> list[Key]:
    """The specimen's parts that name nuclei."""
    tables = filter(id_columns, TABLES)
    return [key_of(table, part) for table in tables for part in snapshot.parts(table, specimen)]


def without_repeats(table: str, rows: pa.Table) -> pa.Table:
    """Of rows with one key, the last."""
    columns = [rows[column].to_pylist() for column in TABLES[table].key if column in rows.column_names]
    keys = zip(*columns, strict=True)
    return rows.take(pa.array(sorted({key: row for row, key in enumerate(keys)}.values()), pa.int64()))


def amend(run: "Transaction", key: Key, rows: pa.Table, columns: Mapping[str, Iterable[object]]) -> None:
    """Give some columns of a curated part other values, if they differ."""
    changed = rows
    for name, values in columns.items():
        column = pa.array(values, rows[name].type, from_pandas=True)
        changed = changed.set_column(rows.column_names.index(name), name, column)
    if not changed.equals(rows):
        run.amend(key, without_repeats(key.table, changed))


def carry(run: "Transaction", specimen: str, old: Lineage | None, new: Lineage | None) -> None:
    """Move a specimen's curation from one lineage to the next. None stands for no specimen."""
    parts = {key: run.read(key) for key in anchored_keys(run.snapshot, specimen)}
    ids = {one for key in parts for name in id_columns(key.table) for one in parts[key][name].to_pylist()}
    stored = run.read(Key("anchors", specimen)).drop_columns("specimen")
    sets = {number: stored.filter(pc.field("set") == number) for number in stored["set"].unique().to_pylist()}
    marked = {one: one for one in ids if one and UNRESOLVED.fullmatch(one)}
    if old is not None and (plain := sorted(ids - marked.keys() - {None})):
        number = max(sets, default=0) + 1
        sets[number] = _anchors(old, rows_of_source_ids(old, pa.array(plain)), number).cast(stored.schema)
        marked |= {one: f"{one} (unresolved {number})" for one in plain}

    found: dict[str, str] = {}
    for number, anchors in sets.items() if new is not None and len(new) else ():
        assert new is not None
        rows = follow(anchors, new)
        pairs = zip(anchors["id"].filter(rows >= 0), new.source_ids.take(rows[rows >= 0]), strict=True)
        found |= {f"{was} (unresolved {number})": now.as_py() for was, now in pairs}
    renamed = {one: found.get(mark, mark) for one, mark in marked.items()}
    for key, curated in parts.items():
        columns = {name: curated[name].to_pylist() for name in id_columns(key.table)}
        amend(run, key, curated, {name: list(map(renamed.get, was, was)) for name, was in columns.items()})

    needed = {int(match[2]) for one in renamed.values() if (match := UNRESOLVED.fullmatch(one))} & sets.keys()
    if needed:
        run.put("anchors", pa.concat_tables(sets[number] for number in sorted(needed)), specimen=specimen)
    else:
        run.delete(Key("anchors", specimen))


def _anchors(lineage: Lineage, rows: Ints, number: int) -> pa.Table:
    """Where some nuclei are, with a sample of the others."""
    sample = np.linspace(0, len(lineage) - 1, min(SAMPLE, len(lineage))).astype(int)
    rows = np.union1d(rows[rows >= 0], sample)
    frame, position, reach = lineage.frame[rows], lineage.position[rows], np.full(len(rows), np.nan)
    if lineage.has_positions and len(rows):
        reach = _nearest(lineage.frame, lineage.position, frame, position, rank=2)[1] / 2
        alone = np.isinf(reach)
        reach[alone] = np.median(reach[~alone]) if not alone.all() else np.nan
    numbers = zip((*"xyz", "reach"), np.vstack([position.T, reach]).astype(np.float32), strict=True)
    names = pa.array(lineage.cells.given_name[lineage.cell[rows]], pa.string())
    columns = {"set": np.full(len(rows), number), "id": lineage.source_ids.take(rows), "cell_name": names}
    return pa.table(
        columns | {"frame": frame} | {key: pa.array(one, from_pandas=True) for key, one in numbers}
    )


def follow(anchors: pa.Table, lineage: Lineage) -> Ints:
    """The row of each anchor in a lineage, or -1.

    A nucleus is found if the lineage has one within its reach, which is half the distance to its nearest neighbour.
    None is found unless most are found closely, as they are in the same embryo and are not in another. Positions
    count as they are, or after the affine map that best joins equal ids, whichever finds more.
    """
    frame, reach = anchors["frame"].to_numpy(), anchors["reach"].fill_null(np.inf).to_numpy()
    position = positions_of(anchors)
    if np.isnan(position).any() or not lineage.has_positions:
        cells = cells_named(lineage.cells.given_name, anchors["cell_name"].to_pylist())
        return np.where(cells < 0, -1, middle_rows(lineage)[cells])

    slack = ROUNDING * np.abs(position).max(initial=0)
    same_id = rows_of_source_ids(lineage, anchors["id"])
    best, most = np.full(len(anchors), -1), 0
    for frames, positions in _views(lineage, frame, position, same_id):
        rows, distance = _nearest(frames, positions, frame, position)
        as_near = np.linalg.norm(positions[same_id] - position, axis=1) <= distance + slack
        rows = np.where((same_id >= 0) & (frames[same_id] == frame) & as_near, same_id, rows)
        filmed = np.isfinite(distance)
        close = int((filmed & (distance <= reach / 2 + slack)).sum())
        if close > most and close >= LEAST_SHARE * filmed.sum():
            best, most = np.where(filmed & (distance <= reach + slack), rows, -1), close
    return best


def _views(lineage: Lineage, frame: Ints, position: Floats, same_id: Ints) -> Iterator[tuple[Ints, Floats]]:
    """A lineage's frames and positions as they are, and mapped onto the anchors' by the ids that they share."""
    yield lineage.frame, lineage.position
    if (shared := same_id >= 0).sum() < LEAST_PAIRS:
        return
    rows, points = same_id[shared], np.column_stack([lineage.position, np.ones(len(lineage))])
    matrix = np.linalg.lstsq(points[rows], position[shared])[0]
    error = np.linalg.norm(residual := position[shared] - points[rows] @ matrix, axis=1)
    # Again without the worst quarter, so that a few moved nuclei do no harm.
    better = np.argsort(error)[: max(len(rows) * 3 // 4, LEAST_PAIRS)]
    correction = np.linalg.lstsq(points[rows[better]], residual[better])[0]
    yield lineage.frame + int(np.median(frame[shared] - lineage.frame[rows])), points @ (matrix + correction)


def _nearest(
    frames: Ints, positions: Floats, frame: Ints, position: Floats, rank: int = 1
) -> tuple[Ints, Floats]:
    """The nearest or second nearest row to each position within its frame, and its distance, which may be infinite."""
    from scipy.spatial import KDTree

    rows = np.flatnonzero(np.isin(frames, frame))
    apart = 4 * max(np.abs(positions[rows]).max(initial=1), np.abs(position).max(initial=1))
    tree = KDTree(np.column_stack([positions[rows], frames[rows] * apart]), balanced_tree=False)
    distance, index = tree.query(
        np.column_stack([position, frame * apart]), [rank], distance_upper_bound=0.9 * apart
    )
    return np.append(rows, -1)[index[:, 0]], distance[:, 0]


def earlier_names(snapshot: Snapshot, canonical: str, members: Members) -> dict[str, int]:
    """Every name that a pool of this name has given, with the new cell that has most of its nuclei, or -1.

    Where several names lead to one cell, those of the latest pool come first, and then those with more nuclei.
    """
    votes: dict[str, Counter[int]] = defaultdict(Counter)
    latest: Counter[str] = Counter()
    for member in sorted(part["specimen"] for part in snapshot.parts("cell_anchors", target=canonical)):
        anchors = snapshot.read("cell_anchors", member, target=canonical)
        cells = np.full(len(anchors), -1)
        if member in members:
            ids, own_cell = _nuclei(snapshot, member)
            rows = pc.index_in(anchors["source_id"], ids).fill_null(-1).to_numpy()
            cells = np.where(rows < 0, -1, members[member][own_cell[rows]])
        for row, cell in zip(anchors.to_pylist(), cells.tolist(), strict=True):
            votes[row["name"]].update([cell] if cell >= 0 else [])
            latest[row["name"]] += row["current"] and cell >= 0
    winners = {name: (count.most_common(1) or [(-1, 0)])[0] for name, count in votes.items()}
    order = sorted(winners, key=lambda name: (not latest[name], -winners[name][1], name))
    return {name: winners[name][0] for name in order}


def anchor_cells(run: "Transaction", canonical: str, names: np.ndarray, members: Members) -> None:
    """Store a nucleus of each member for each canonical cell's name. Names that have gone keep theirs."""
    for member, target_cell in members.items():
        ids, own_cell = _nuclei(run.snapshot, member)
        start = np.searchsorted(own_cell, np.arange(len(target_cell) + 1))
        cells = np.flatnonzero(target_cell >= 0)
        middle = ids.take((start[cells] + start[cells + 1] - 1) // 2).to_pylist()
        rows = [row for row in zip(names[target_cell[cells]], middle, repeat(True)) if row[0]]
        earlier, in_use = run.read(Key("cell_anchors", member, target=canonical)).to_pylist(), set(names)
        rows += [(row["name"], row["source_id"], False) for row in earlier if row["name"] not in in_use]
        if rows:
            name, source_id, current = zip(*sorted(rows), strict=True)
            columns = {"name": name, "source_id": source_id, "current": current}
            run.put("cell_anchors", columns, specimen=member, target=canonical)


def _nuclei(snapshot: Snapshot, specimen: str) -> tuple[pa.Array, Ints]:
    """The source id and cell of each stored row."""
    nuclei = snapshot.read("nuclei", specimen, columns=["nucleus", "source_id", "cell"])
    ids = pc.coalesce(nuclei["source_id"], nuclei["nucleus"].cast(pa.string()))
    return ids.combine_chunks(), nuclei["cell"].to_numpy()


def positions_of(rows: pa.Table) -> Floats:
    return np.column_stack([rows[axis].to_numpy() for axis in "xyz"]).astype(np.float64)
