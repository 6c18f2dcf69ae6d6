"""The links that a table states: by a parent's id, by track, or by Sulston name."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embryodb.core.lineage import Ints
from embryodb.formats.tables.table import Column
from embryodb.formats.tracks import sulston
from embryodb.formats.tracks.links import rows_of


def look_up(wanted: pa.Array, ids: pa.Array) -> Ints:
    """The index in `ids` of each wanted id, or -1."""
    if wanted.type == ids.type == pa.int64() and not ids.null_count:  # far faster than hashing
        return np.where(wanted.is_null().to_numpy(False), -1, rows_of(ids, wanted.fill_null(0)))
    if wanted.type != ids.type:
        wanted, ids = wanted.cast(pa.string()), ids.cast(pa.string())
    return pc.index_in(wanted, ids, skip_nulls=True).fill_null(-1).to_numpy().astype(np.int64)


def _is(ids: pa.Array, number: int) -> NDArray[np.bool_]:
    return pc.equal(ids, pa.scalar(number).cast(ids.type)).fill_null(False).to_numpy(False)


def link_by_id(parents: Column, ids: pa.Array) -> Ints:
    """The index in `ids` of each row's parent. Where no row has an empty parent or -1, 0 may mean none."""
    wanted = parents.ids()
    found = look_up(wanted, ids)
    none = wanted.is_null().to_numpy(False) | _is(wanted, -1)
    if not none.any():
        none = _is(wanted, 0) & (found < 0)
    if (dangling := (found < 0) & ~none).any():
        cure = "Add the missing parent, or leave the cell empty where a track starts."
        parents.refuse(int(dangling.argmax()), "is a dangling parent: no row has this id", cure)
    return np.where(none, -1, found)


def further_links(parents: Column, ids: pa.Array, frame: Ints) -> Ints:
    """The links of merges, earlier first, from a column of further parents' ids between spaces."""
    lists = pc.utf8_split_whitespace(parents.text())
    earlier, later = look_up(lists.flatten(), ids), lists.value_parent_indices().to_numpy()
    if (wrong := (earlier < 0) | (frame[earlier] >= frame[later])).any():
        parents.refuse(int(later[wrong.argmax()]), "is no nucleus of an earlier frame")
    return np.unique(np.column_stack([earlier, later]), axis=0)


def _chains(code: Ints, frame: Ints) -> tuple[Ints, Ints, Ints]:
    """Chain the rows of each code, from 0 up: each row's predecessor, and each code's first and last row."""
    order = np.lexsort((frame, code))
    starts = np.flatnonzero(np.diff(code[order], prepend=-1))
    before = np.empty_like(order)
    before[order] = np.roll(order, 1)
    before[order[starts]] = -1
    return before, order[starts], order[np.roll(starts, -1) - 1]


def link_by_track(tracks: Column, parents: Column | None, frame: Ints, notes: Counter[str]) -> Ints:
    """Link the successive rows of each track, and its first row to the last of its parent track."""
    ids = tracks.ids()
    coded = ids.dictionary_encode(null_encoding="encode")
    code = coded.indices.to_numpy()
    parent, first, last = _chains(code, frame)
    untracked = ids.is_null().to_numpy(False) | _is(ids, -1)

    # From the first frame where a track has two rows, its rows do not say which follows which.
    forks = np.flatnonzero((parent >= 0) & (frame[parent] == frame) & ~untracked)
    if parents and len(forks):
        tracks.refuse(int(forks[0]), "is twice in one frame", "Give each daughter a track of its own.")
    forked = np.full(len(first), np.iinfo(np.int64).max)
    np.minimum.at(forked, code[forks], frame[forks])
    unsure = frame >= forked[code]
    notes["nuclei were left unlinked: their track branches, and the table does not say how"] += unsure.sum()

    if parents:
        stated = link_by_id(parents, coded.dictionary)
        stated[stated == code] = -1  # some trackers make a founder its own parent
        mother = np.full(len(first), -1)
        np.maximum.at(mother, code, stated)
        if (other := (stated >= 0) & (stated != mother[code])).any():
            parents.refuse(int(other.argmax()), "is not the parent that other rows of its track have")
        parent[first] = np.where(mother < 0, -1, last[mother])
    return np.where(untracked | unsure, -1, parent)


def sulston_names(names: pa.Array) -> pa.Array:
    """The names, with Sulston's in their usual letter case."""
    coded = names.dictionary_encode()
    usual = [sulston.spelled(name) or name for name in coded.dictionary.to_pylist()]
    return pa.array(usual, pa.string()).take(coded.indices)


def mother_names(names: pa.Array) -> pa.Array:
    """The name of each name's mother, or null."""
    coded = names.dictionary_encode()
    return pa.array(map(sulston.mother, coded.dictionary.to_pylist()), pa.string()).take(coded.indices)


def link_by_name(names: pa.Array, frame: Ints, notes: Counter[str]) -> tuple[Ints, NDArray[np.bool_]]:
    """Each row's predecessor, and whether it starts a cell, where each name is a cell."""
    coded = names.dictionary_encode(null_encoding="encode")
    parent, first, last = _chains(coded.indices.to_numpy(), frame)
    mother = look_up(mother_names(coded.dictionary), coded.dictionary)
    early = (mother >= 0) & (frame[last[mother]] >= frame[first])
    notes["cells were not linked to their mother, which is still there when they appear"] += early.sum()
    new_cell = parent < 0
    parent[first] = np.where((mother < 0) | early, -1, last[mother])
    return np.where(names.is_null().to_numpy(False), -1, parent), new_cell
