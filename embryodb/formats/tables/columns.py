"""What any table's columns say: its specimens, volumes, ids and links."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.arrays import Flags, Floats, Ints, members, ranks
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.names import mother_name, standard_name
from embryodb.formats.registry import Embryo, ReadOptions
from embryodb.formats.tables.table import Column, Table
from embryodb.formats.tracks.incoming import chains, rows_of
from embryodb.formats.units import VOXELS, micrometres, unit_word

Space = Literal["stated", "assumed", "unknown"]

# Columns that tell specimens apart. An embryo's images are one specimen, so `IMAGE` counts only without `EMBRYO`.
ENDINGS = ("", "_id", "_name", "_number", "_no", "_nr")
EMBRYO = tuple(word + end for word in ("specimen", "embryo", "animal") for end in ENDINGS)
SAMPLE = tuple(word + end for word in ("sample", "movie", "series", "well") for end in ENDINGS)
IMAGE = (*("image" + end for end in ENDINGS), "original_image_name", "file_name")
# Specimens' numbers may restart in each of these.
GROUP = ("experiment", "condition", "genotype", "treatment", "strain", "litter")
MOST_TWINS = 100  # nuclei of one frame with one name


def each_specimen(
    table: Table, options: ReadOptions, read: Callable[[Table], Embryo], frames: Column | None = None
) -> Iterator[Embryo]:
    """Read each specimen's rows. Features that are constant within every specimen become its `columns`."""
    table.check_width()
    keys, code = _specimen_columns(table, options, frames)
    if not keys:
        yield read(table)
        return
    groups = members(code, int(code.max()) + 1)
    first = np.array([rows[0] for rows in groups])
    constant = {
        column.header: column.values()
        for column in table.columns
        if column not in keys
        and len(groups) < len(table)
        and column.cells.equals(column.cells.take(first[code]))
    }
    for measured in filter(None, map(table.find, (*options.genes, *options.columns))):
        constant.pop(measured.header, None)
    labels, others = [column.ids().take(first).to_pylist() for column in keys], table.drop(*keys)
    for number, rows in enumerate(groups):
        embryo = read(others.part(rows))
        features = embryo.lineage.features
        said = {column.header: label[number] for column, label in zip(keys, labels, strict=True)}
        said |= {name: values[rows[0]].as_py() for name, values in constant.items() if name in features}
        yield replace(
            embryo,
            lineage=replace(embryo.lineage, features={k: v for k, v in features.items() if k not in said}),
            name="_".join(str(label[number]) for label in labels),
            alone=len(groups) == 1,
            columns={**embryo.columns, **said},
        )


def _specimen_columns(table: Table, options: ReadOptions, frames: Column | None) -> tuple[list[Column], Ints]:
    """The columns that tell specimens apart, and each row's specimen, numbered as they first appear."""

    def varying(spellings: tuple[str, ...]) -> list[Column]:
        found = filter(None, map(table.find, spellings))
        return [one for one in found if len(one.cells.drop_null().unique()) > 1]

    def codes(*columns: Column) -> Ints:
        texts = [column.text().fill_null("") for column in columns]
        return pc.binary_join_element_wise(*texts, "\0").dictionary_encode().indices.to_numpy()

    if options.split_by and len(table):
        keys = [table.need(name).filled() for name in options.split_by]
        return keys, codes(*keys)
    images = [] if table.find(*EMBRYO) else varying(IMAGE)
    candidates = varying(EMBRYO) + [one for one in varying(SAMPLE) + images if not is_unique(one.cells)]
    code: Ints = np.zeros(len(table), np.int64)
    keys = []
    for column in candidates + (varying(GROUP) if candidates else []):
        finer = codes(*keys, column)
        if frames and column in images and not options.fixed and np.array_equal(finer, codes(*keys, frames)):
            continue  # the images of a movie are its frames
        if finer.max() > code.max():
            keys, code = [*keys, column.filled()], finer
    return keys, code


def nuclei_rows(table: Table) -> Table:
    """The table, which must have rows."""
    if not len(table):
        raise EmbryoDBError(f"{table.path}: this table has no nuclei. Check that it was saved whole.")
    return table


def scale_of(axes: list[Column], unit: str | None, unstated: Space) -> tuple[list[float], Space]:
    """The factor that takes each axis to micrometres, or 1. An axis without a unit has that of the first."""
    unit = next((axis.unit for axis in axes if axis.unit), unit)
    factors = [micrometres(axis.unit or unit) for axis in axes]
    if all(factors):
        return [factor for factor in factors if factor], "stated"
    if any(factors):
        raise EmbryoDBError(
            f"{axes[0].table.path}: only some of {listing(repr(axis.header) for axis in axes)} are lengths. "
            "Put all in micrometres, or remove the units from the headers and give --voxel-size."
        )
    return [1.0] * len(axes), "unknown" if unit else unstated


def volumes(column: Column, scale: list[float], space: Space) -> Floats | None:
    """Volumes in the cubed unit of the scaled positions. None if theirs cannot be converted to that."""
    unit = re.sub(r"\^?[23²³]$", "", column.unit or "")
    if not unit or (space == "unknown" and unit_word(unit) in VOXELS):
        factor = float(np.prod(scale))
    elif space != "unknown" and (length := micrometres(unit)):
        factor = length ** len(scale)
    else:
        return None
    found = column.numbers(optional=True)
    if (found < 0).any():
        column.refuse(int(np.argmax(found < 0)), "is no volume", "Correct it, or leave it empty.")
    return found * factor


def measurements(table: Table, options: ReadOptions) -> dict[str, pa.Array]:
    """The columns that hold genes, as features. A cell that is no number is named with its line."""
    found = [*map(table.find, options.genes), *map(table.find, options.columns)]
    return {column.header: pa.array(column.numbers(optional=True)) for column in found if column}


def is_unique(values: pa.Array) -> bool:
    return len(values.unique()) == len(values)


def look_up(wanted: pa.Array, ids: pa.Array) -> Ints:
    """The index in `ids` of each wanted id, or -1."""
    if wanted.type == ids.type == pa.int64() and not ids.null_count:  # far faster than hashing
        return np.where(wanted.is_null().to_numpy(False), -1, rows_of(ids, wanted.fill_null(0)))
    if wanted.type != ids.type:
        wanted, ids = wanted.cast(pa.string()), ids.cast(pa.string())
    return pc.index_in(wanted, ids, skip_nulls=True).fill_null(-1).to_numpy().astype(np.int64)


def _is(ids: pa.Array, number: int) -> Flags:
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


def link_by_track(tracks: Column, parents: Column | None, frame: Ints, notes: Counter[str]) -> Ints:
    """Link the successive rows of each track, and its first row to the last of its parent track."""
    ids = tracks.ids()
    coded = ids.dictionary_encode(null_encoding="encode")
    code = coded.indices.to_numpy()
    parent, first, last = chains(code, frame)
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


def standard_names(names: pa.Array) -> pa.Array:
    """The names, with Sulston's in their usual letter case."""
    coded = names.dictionary_encode()
    usual = [standard_name(name) or name for name in coded.dictionary.to_pylist()]
    return pa.array(usual, pa.string()).take(coded.indices)


def mother_names(names: pa.Array) -> pa.Array:
    """The name of each name's mother, or null."""
    coded = names.dictionary_encode()
    return pa.array(map(mother_name, coded.dictionary.to_pylist()), pa.string()).take(coded.indices)


def link_by_name(names: pa.Array, frame: Ints, position: Floats, notes: Counter[str]) -> tuple[Ints, Flags]:
    """Each row's predecessor, and whether it starts a cell, where names say who is whose daughter.

    Cells that share a name are told apart by position, as are their mothers and daughters.
    """
    coded = names.dictionary_encode(null_encoding="encode")
    code, unnamed = coded.indices.to_numpy(), names.is_null().to_numpy(False)
    before = chains(code, frame)[0]
    repeated = np.unique(code[(before >= 0) & (frame[before] == frame) & ~unnamed])
    parent, first, last = chains(_separate_twins(code, frame, position, repeated), frame)
    name = code[first]  # of each track; the first track of each name has the name's number
    above = look_up(mother_names(coded.dictionary), coded.dictionary)[name]
    mother = above.copy()
    childless = ~np.isin(name, above) & ~unnamed[first]
    for shared in np.unique(name[np.isin(name, repeated) | np.isin(above, repeated)]):
        own = np.flatnonzero(name == shared)
        mother[own] = -1
        for start in np.unique(frame[first[own]]):
            born = own[frame[first[own]] == start]
            by_name = (name == above[own[0]]) & (frame[last] < start)
            ending = frame[last] == start - 1
            options = np.flatnonzero(by_name & ending)
            if len(options) < len(born):
                options = np.flatnonzero((by_name | childless) & ending if shared in repeated else by_name)
            daughters, chosen = _nearest_pairs(position[first[born]], position[last[options]])
            mother[born[daughters]] = options[chosen]
    if len(repeated):
        twins = listing(coded.dictionary.take(repeated).to_pylist())
        note = f"cells have a repeated name, which was kept, and were linked by position: {twins}"
        notes[note] += int(np.isin(name, repeated).sum())
    early = (mother >= 0) & (frame[last[mother]] >= frame[first])
    notes["cells were not linked to their mother, which is still there when they appear"] += early.sum()
    new_cell = parent < 0
    parent[first] = np.where((mother < 0) | early, -1, last[mother])
    return np.where(unnamed, -1, parent), new_cell


def _separate_twins(code: Ints, frame: Ints, position: Floats, repeated: Ints) -> Ints:
    """Each row's track: its code, or a new number for each further nucleus that has its code at the time."""
    track, count = code.astype(np.int64), int(code.max()) + 1
    for name in repeated:
        rows = np.flatnonzero(code == name)
        before, (frames, rank) = rows[:0], np.unique(frame[rows], return_inverse=True)
        for now in (rows[group] for group in members(rank, len(frames))):
            if len(now) > MOST_TWINS:
                raise EmbryoDBError(
                    f"{len(now)} nuclei of frame {frame[now[0]]} have one name. Correct them."
                )
            going_on, earlier = _nearest_pairs(position[now], position[before])
            new = np.delete(now, going_on if len(before) else 0)
            track[now[going_on]], track[new] = track[before[earlier]], count + np.arange(len(new))
            before, count = now, count + len(new)
    return track


def _nearest_pairs(these: Floats, those: Floats) -> tuple[Ints, Ints]:
    """The one-to-one pairs with the least sum of squared distances."""
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment(((these[:, None] - those) ** 2).sum(axis=2))


def numbered_twins(ids: pa.Array) -> pa.Array:
    """Text ids, with `#2` and so on after each repeat."""
    copy = ranks(ids.dictionary_encode().indices.to_numpy(), np.zeros(len(ids))) + 1
    return pc.if_else(copy > 1, pc.binary_join_element_wise(ids, pc.cast(copy, pa.string()), "#"), ids)
