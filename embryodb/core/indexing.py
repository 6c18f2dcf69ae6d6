"""Index nuclei and their links, in any order, into a `Lineage`."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from embryodb.core.arrays import Flags, Floats, Ints, Texts
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.forest import child_counts, climb, preorder
from embryodb.core.lineage import Cells, Contacts, Lineage

FARTHEST = 1e12  # past this a coordinate is a placeholder, not a place
LAST_FRAME = 2**31 - 1


def build_lineage(
    *,
    frame: ArrayLike,
    position: ArrayLike | None,
    parent: ArrayLike | None = None,
    ids: ArrayLike | pa.Array | None = None,
    names: ArrayLike | pa.Array | None = None,
    new_cell: ArrayLike | None = None,
    dies: ArrayLike | None = None,
    frame_times: Mapping[int, float] | None = None,
    space: Literal["stated", "assumed", "unknown"] = "stated",
    volume: ArrayLike | None = None,
    label: ArrayLike | None = None,
    link_probability: ArrayLike | None = None,
    features: Mapping[str, ArrayLike | pa.Array] | None = None,
    extra_links: ArrayLike | None = None,
    contacts: Contacts | None = None,
    notes: Mapping[str, int] | None = None,
    place: Callable[[int], str] = lambda row: f"row {row + 1}",
) -> Lineage:
    """Check links, find cells and sort. Every array has one entry for each nucleus, in one order.

    Args:
        frame: Frame numbers.
        position: x, y and optionally z. None: a lineage without positions.
        parent: The index of each nucleus's predecessor in these arrays, or -1. None: no links.
        ids: Unique ids in the source, integers or text. By default the index. Integers are kept as
            `nucleus`, and with text `nucleus` is the index, so either way the input order can be recovered.
        names: Cell names; None or empty where there is none. A cell takes its commonest name.
        new_cell: True where a nucleus starts a cell although it has no sister.
        dies: True at the last nucleus of a cell that the source says dies.
        frame_times: Minutes of every frame, if known. Otherwise time counts frames from the first.
        extra_links: Pairs of indices, earlier first, for links that the tree does not hold.
        contacts: Touching pairs, by index.
        notes: What the reader left out or changed, and how often.
        place: Says where an index is in the source, for error messages.
    """
    frame = _integers(frame)
    count = len(frame)
    placed = position is not None
    position = np.asarray(position, np.float64) if placed else np.full((count, 3), np.nan)
    if position.shape[1] == 2:
        position = np.column_stack([position, np.zeros(count)])
    parent = np.full(count, -1) if parent is None else _integers(parent)
    nucleus, source_id = _split_ids(ids, place)
    _check(frame, position if placed else position[:0], parent, place)
    order, tree = _forest(parent, new_cell)
    start, cells = tree["start"], len(tree["parent"])
    cell = np.repeat(np.arange(cells, dtype=np.int32), np.diff(start))
    row = order[:0] if extra_links is None and contacts is None else np.argsort(order)

    frames, times = _timeline(frame, frame_times)
    last = order[start[1:] - 1]
    fate = (frame[last] == frame.max(initial=-LAST_FRAME)).astype(np.int8)
    if dies is not None:
        fate[np.asarray(dies, bool)[last]] = 2
    fate[tree["subtree_end"] > np.arange(1, cells + 1)] = 3

    columns = {key: _arrow(values).take(order) for key, values in (features or {}).items()}
    counted = Counter(notes or {})
    given: Texts = np.full(cells, None, object)
    if names is not None:
        by_row = _arrow(names).cast(pa.string()).take(order)
        given, renamed = _cell_names(by_row, cell, cells)
        if renamed:
            columns.setdefault("name", by_row)
            counted["cells with several names took the commonest; the feature 'name' keeps all"] += renamed

    def sort(values: ArrayLike | None, kind: type) -> np.ndarray | None:
        return None if values is None else np.asarray(values)[order].astype(kind, copy=False)

    lineage = Lineage(
        nucleus=order if nucleus is None else nucleus.take(order),
        cell=cell,
        frame=frame.astype(np.int32, copy=False).take(order),
        position=position.take(order, axis=0),
        cells=Cells(
            **tree,
            fate=np.array(["loss", "end", "death", "division"], object)[fate],
            given_name=given,
            name=given,
        ),
        frames=frames,
        times=times,
        space=space,
        time_calibrated=frame_times is not None,
        source_id=None if source_id is None else source_id.take(order),
        volume=sort(volume, np.float64),
        label=sort(label, np.int64),
        link_probability=sort(link_probability, np.float64),
        features=columns,
        extra_links=None if extra_links is None else row[np.asarray(extra_links, np.int64).reshape(-1, 2)],
        contacts=contacts and Contacts(row[contacts.rows], contacts.area),
    )
    return noted(lineage, counted)


def noted(lineage: Lineage, notes: Mapping[str, int]) -> Lineage:
    """With more of what was left out or changed. Counts of 0 are dropped."""
    return replace(
        lineage, notes=lineage.notes + Counter({note: int(count) for note, count in notes.items()})
    )


def _integers(values: ArrayLike) -> Ints:
    return np.asarray(values, np.int32 if getattr(values, "dtype", None) == np.int32 else np.int64)


def _forest(parent: Ints, new_cell: ArrayLike | None) -> tuple[Ints, dict[str, Ints]]:
    """The order of the nuclei by cell and frame, and the numbers of `Cells`."""
    begins = (parent < 0) | (child_counts(parent) > 1)[parent]
    if new_cell is not None:
        begins |= np.asarray(new_cell, bool)
    chain, age = climb(np.where(begins, -1, parent))
    chain, before = (np.cumsum(begins) - 1)[chain], parent[begins]
    mother = np.where(before < 0, -1, chain[before])
    root, generation = climb(mother)
    number, size = preorder(mother, generation)
    by_number = np.argsort(number)
    start = np.concatenate([[0], np.cumsum(np.bincount(chain, minlength=len(mother))[by_number])])
    order = np.empty(len(parent), np.int64)
    order[start[number][chain] + age] = np.arange(len(parent))
    return order, {
        "parent": np.where(mother < 0, -1, number[mother])[by_number],
        "root": number[root][by_number],
        "generation": generation[by_number],
        "subtree_end": (number + size)[by_number],
        "start": start,
    }


@dataclass(frozen=True)
class Links:
    """All that decides a lineage's cells, with an entry for each nucleus."""

    parent: Ints  # the index of its predecessor, or -1
    probability: Floats  # of that link; NaN where it was given
    new_cell: Flags  # it starts a cell although it has no sister
    name: Texts  # its cell's given name
    fate: Texts  # at the last nucleus of a cell that does not divide; else None


def links_of(lineage: Lineage, kept: Ints | None = None) -> Links:
    """Of all rows, or of the `kept` ones, whose tracks then close over the others."""
    cells, parent = lineage.cells, lineage.predecessor
    new_cell, fate = np.zeros(len(lineage), bool), np.full(len(lineage), None, object)
    new_cell[cells.first_row] = (cells.parent >= 0) & (cells.child_count[cells.parent] == 1)
    fate[cells.last_row] = np.where(cells.fate == "division", np.array(None), cells.fate)
    chance = np.full(len(lineage), np.nan) if lineage.link_probability is None else lineage.link_probability
    name = cells.given_name[lineage.cell]
    if kept is None:
        return Links(parent, chance, new_cell, name, fate)
    place, above = _places(kept, len(lineage)), parent[kept]
    while (gone := (above >= 0) & (place[above] < 0)).any():
        above[gone] = parent[above[gone]]
    return Links(place[above], chance[kept], new_cell[kept], name[kept], fate[kept])


def _places(rows: Ints, count: int) -> Ints:
    """The place of each of `count` rows among some, or -1. A last entry answers for -1."""
    place = np.full(count + 1, -1)
    place[rows] = np.arange(len(rows))
    return place


def relink(lineage: Lineage, links: Links, rows: Ints | None = None) -> Lineage:
    """The same nuclei with other links.

    Args:
        rows: The row that each entry of `links` is about; others are left out. By default all, in their order.
    """
    own = slice(None) if rows is None else rows
    built = build_lineage(
        frame=lineage.frame[own],
        position=lineage.position[own] if lineage.has_positions else None,
        parent=links.parent,
        names=pa.array(links.name, pa.string()) if links.name.astype(bool).any() else None,
        new_cell=links.new_cell,
        link_probability=None if np.isnan(links.probability).all() else links.probability,
    )
    stated = links.fate[built.nucleus[built.cells.last_row]]
    fate = np.where((built.cells.fate == "division") | ~stated.astype(bool), built.cells.fate, stated)
    old = built.nucleus if rows is None else rows[built.nucleus]
    place, extra, contacts = _places(old, len(lineage)), lineage.extra_links, lineage.contacts
    if contacts:
        both = place[contacts.rows].min(axis=1) >= 0
        contacts = Contacts(place[contacts.rows[both]], contacts.area[both])
    return replace(
        lineage,
        nucleus=lineage.nucleus[old],
        cell=built.cell,
        frame=built.frame,
        position=built.position,
        cells=replace(built.cells, fate=fate),
        source_id=None if lineage.source_id is None else lineage.source_id.take(old),
        volume=None if lineage.volume is None else lineage.volume[old],
        label=None if lineage.label is None else lineage.label[old],
        link_probability=built.link_probability,
        features={name: values.take(old) for name, values in lineage.features.items()},
        extra_links=None if extra is None else place[extra[place[extra].min(axis=1) >= 0]],
        contacts=contacts,
    )


def _arrow(values: ArrayLike | pa.Array) -> pa.Array:
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    return values if isinstance(values, pa.Array) else pa.array(values, from_pandas=True)


def _split_ids(
    ids: ArrayLike | pa.Array | None, place: Callable[[int], str]
) -> tuple[Ints | None, pa.Array | None]:
    """Integer ids, or else text ones."""
    if ids is None:
        return None, None
    given = _arrow(ids)
    if given.null_count:
        raise EmbryoDBError(f"{place(pc.index(given.is_null(), True).as_py())}: the id is empty. Fill it in.")
    numeric = pa.types.is_integer(given.type)
    codes = (given if numeric else given.dictionary_encode().indices).to_numpy()
    ranked = np.sort(codes)
    if len(repeats := ranked[1:][ranked[1:] == ranked[:-1]]):
        first, second = (int(row) for row in np.flatnonzero(codes == repeats[0])[:2])
        raise EmbryoDBError(
            f"{place(second)}: duplicate id {given[second]}, which is also at {place(first)}. "
            "Give each nucleus of each frame its own id."
        )
    return (codes.astype(np.int64), None) if numeric else (None, given.cast(pa.string()))


def _check(frame: Ints, position: Floats, parent: Ints, place: Callable[[int], str]) -> None:
    if not -FARTHEST < position.min(initial=0) <= position.max(initial=0) < FARTHEST:
        row = int(np.argmin((np.abs(position) < FARTHEST).all(axis=1)))
        raise EmbryoDBError(f"{place(row)}: {position[row].tolist()} is no position. Correct or remove it.")
    if len(far := np.flatnonzero((frame >= LAST_FRAME) | (frame <= -LAST_FRAME))):
        raise EmbryoDBError(f"{place(int(far[0]))}: {frame[far[0]]} is too large for a frame number.")
    backward = np.flatnonzero((parent >= 0) & (frame[parent] >= frame))
    if not len(backward):
        return
    row = int(backward[0])
    path = {row: None}
    above = int(parent[row])
    while above >= 0 and above not in path:
        path[above] = None
        above = int(parent[above])
    if above == row:
        raise EmbryoDBError(
            f"{place(row)}: the links form a cycle through {listing(map(place, path))}. "
            "Remove the link that points forward in time."
        )
    raise EmbryoDBError(
        f"{place(row)}: this nucleus is in frame {frame[row]}, but its parent ({place(int(parent[row]))}) is "
        f"in frame {frame[parent[row]]}. A parent must be in an earlier frame."
    )


def _timeline(frame: Ints, frame_times: Mapping[int, float] | None) -> tuple[Ints, Floats]:
    frames = np.sort(pc.unique(pa.array(frame)).to_numpy()).astype(np.int64)
    if frame_times is None:
        return frames, (frames - frames[:1]).astype(np.float64)
    if missing := sorted(set(frames.tolist()) - frame_times.keys()):
        raise EmbryoDBError(f"No time is given for frame {listing(missing)}.")
    frames = np.array(sorted(frame_times), np.int64)
    times = np.array([frame_times[number] for number in frames.tolist()], np.float64)
    if not np.isfinite(times).all():
        raise EmbryoDBError(f"The time of frame {listing(frames[~np.isfinite(times)])} is not a number.")
    if len(stalls := np.flatnonzero(np.diff(times) <= 0)):
        raise EmbryoDBError(
            f"Frame {frames[stalls[0] + 1]} is no later than the one before it. Correct its time."
        )
    return frames, times


def _cell_names(names: pa.Array, cell: Ints, cells: int) -> tuple[Texts, int]:
    """The commonest name of each cell, and how many cells have more than one."""
    coded = pc.utf8_trim_whitespace(names).fill_null("").dictionary_encode()
    words = coded.dictionary.to_numpy(zero_copy_only=False)
    code = coded.indices.to_numpy()
    named = (words != "")[code]
    pairs, votes = np.unique(cell[named].astype(np.int64) * len(words) + code[named], return_counts=True)
    owner, word = np.divmod(pairs[np.argsort(-votes, kind="stable")], max(len(words), 1))
    owners, first, choices = np.unique(owner, return_index=True, return_counts=True)
    found: Texts = np.full(cells, None, object)
    found[owners] = words[word[first]]
    return found, int((choices > 1).sum())
