"""What the lineage readers share: links in either direction, units, and which labels are names."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from embryodb.core.arrays import Flags, Floats, Ints
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.indexing import build_lineage, noted
from embryodb.core.lineage import Contacts, Lineage
from embryodb.core.names import standard_name
from embryodb.formats.units import micrometres, minutes

OUTLINE = "outline"  # a feature that lists x, y, x, y ... of a polygon, counted from the nucleus
OUTLINE_Z = "outline_z"  # the z of those points, where they have one
AXES = {"axis_major", "axis_middle", "axis_minor"}  # features that masks give


@dataclass(frozen=True)
class Links:
    parent: Ints  # of each nucleus, or -1
    link: Ints  # for each nucleus, the index in the list of its link to `parent`, or -1
    extra: Ints | None  # (k, 2), earlier first: the other links of merges
    notes: Counter[str]


def rows_of(ids: ArrayLike, wanted: ArrayLike, missing: Callable[[int], str] | None = None) -> Ints:
    """The index in `ids` of each wanted id.

    One that is absent gives -1, or, with `missing`, an error with the message for its flat index.
    """
    ids, wanted = np.asarray(ids), np.asarray(wanted)
    rows = np.full(wanted.shape, -1)
    if len(ids):
        order = np.argsort(ids, kind="stable")
        nearest = order[np.searchsorted(ids[order], wanted).clip(max=len(ids) - 1)]
        rows = np.where(ids[nearest] == wanted, nearest, -1)
    if missing and (rows < 0).any():
        raise EmbryoDBError(missing(int(np.argmax(rows < 0))))
    return rows


def resolve_links(frame: Ints, position: Floats, pairs: Ints) -> Links:
    """Point (k, 2) pairs of nucleus indices forward in time, and choose one parent at each merge.

    The parent is the predecessor with the fewest successors, so that a merge makes no false division, then
    the latest, then the nearest.
    """
    count = len(frame)
    forward = frame[pairs[:, 0]] < frame[pairs[:, 1]]
    source, target = np.where(forward, pairs.T, pairs.T[::-1]).astype(np.int64)
    spanning = np.flatnonzero(frame[source] != frame[target])
    alone = np.bincount(target[spanning], minlength=count)[target[spanning]] == 1
    plain, shared = spanning[alone], spanning[~alone]
    rivals = shared[np.unique(source[shared] * count + target[shared], return_index=True)[1]]

    before, after = source[rivals], target[rivals]
    successors = np.bincount(source[np.concatenate([plain, rivals])], minlength=count)
    distance = np.abs(position[before] - position[after]).sum(axis=1)
    rivals = rivals[np.lexsort((distance, -frame[before], successors[before], after))]
    best = np.diff(target[rivals], prepend=-1) != 0
    held, extra = np.concatenate([plain, rivals[best]]), rivals[~best]

    parent, link = np.full((2, count), -1)
    parent[target[held]], link[target[held]] = source[held], held
    notes = {
        "links within one frame were left out": len(pairs) - len(spanning),
        "repeated links were left out": len(shared) - len(rivals),
        "links that merge two tracks are kept beside the tree, and return on export": len(extra),
    }
    merges = np.column_stack([source[extra], target[extra]]) if len(extra) else None
    return Links(parent, link, merges, +Counter(notes))


def linked_lineage(
    frame: Ints,
    position: Floats,
    pairs: Ints,
    *,
    space_unit: str | None = None,
    time: Floats | None = None,
    time_unit: str | None = None,
    names: pa.Array | None = None,
    volume: Floats | None = None,
    contacts: Contacts | None = None,
    features: Mapping[str, Any] | None = None,
    link_features: Mapping[str, pa.Array] | None = None,
    notes: Mapping[str, int] | None = None,
    **rest: Any,
) -> Lineage:
    """`build_lineage` for a source that lists links and states its units in words.

    Args:
        time: The time of each nucleus.
        features: `radius` and `outline` are converted with the positions.
            Those called `new_cell` and `dies`, which exports write, are these arguments of `build_lineage`.
        link_features: Values for each pair, which go to its later nucleus. `probability` is the link's own.
    """
    links = resolve_links(frame, position, pairs)
    counted = Counter(notes) + links.notes
    scale = micrometres(space_unit) or 1.0
    columns = dict(features or {})
    for key in (key for key in columns if key.lower() == "radius"):
        columns[key] = pa.array(np.asarray(columns[key], float) * scale, from_pandas=True)
    columns |= scaled_outlines(columns, scale, scale, scale)
    dimensions = 3 if position[:, 2].any() else 2
    for key in [key for key in columns if key.lower() in ("new_cell", "dies")]:
        rest[key.lower()] = np.asarray(columns.pop(key)) == 1
    for key, values in (link_features or {}).items():
        values = values.take(pa.array(links.link, mask=links.link < 0))
        if key.lower() == "probability" and _are_probabilities(values):
            rest["link_probability"] = values.to_numpy(zero_copy_only=False)
        else:
            columns[f"link_{key}" if key in columns else key] = values
    return build_lineage(
        frame=frame,
        position=position * scale,
        parent=links.parent,
        names=None if names is None else without_placeholders(names, counted),
        frame_times=None if time is None else frame_minutes(frame, time, time_unit, counted),
        space="stated" if micrometres(space_unit) else "unknown",
        volume=None if volume is None else volume * scale**dimensions,
        contacts=contacts and Contacts(contacts.rows, contacts.area * scale ** (dimensions - 1)),
        features=columns,
        extra_links=links.extra,
        notes=counted,
        **rest,
    )


def scaled(lineage: Lineage, size: tuple[float, float, float]) -> Lineage:
    """In micrometres, given what its lengths along Z, Y and X are to be multiplied by."""
    z, y, x = size
    flat = lineage.is_flat
    cube, notes, contacts = x * y if flat else x * y * z, lineage.notes.copy(), lineage.contacts
    if contacts:
        contacts = Contacts(contacts.rows, contacts.area * cube ** (1 / 2 if flat else 2 / 3))
        notes["contact areas are approximate, as the voxels are not cubes"] += len(contacts.area) * (z != x)
    factors = dict.fromkeys(AXES, cube ** (1 / 2 if flat else 1 / 3)) | {"radius": x, "cell_volume": cube}
    sized = {
        name: pc.multiply(values, factors[name.lower()])
        for name, values in lineage.features.items()
        if name.lower() in factors and (pa.types.is_floating(values.type) or pa.types.is_integer(values.type))
    }
    if sized.keys() & AXES and not (x == y and (flat or x == z)):
        notes["nuclei have approximate axes, as the voxels are not cubes"] += len(lineage)
    return replace(
        lineage,
        position=lineage.position * [x, y, 1 if flat else z],
        space="stated",
        volume=None if lineage.volume is None else lineage.volume * cube,
        contacts=contacts,
        features=lineage.features | sized | scaled_outlines(lineage.features, x, y, 1 if flat else z),
        notes=+notes,
    )


def outlines_of(features: Mapping[str, Any], name: str = OUTLINE) -> pa.Array | None:
    found = features.get(name)
    return found if isinstance(found, pa.ListArray) and pa.types.is_floating(found.type.value_type) else None


def scaled_outlines(features: Mapping[str, Any], x: float, y: float, z: float) -> dict[str, pa.Array]:
    """The features `OUTLINE` and `OUTLINE_Z` with their axes stretched, if they are there."""
    found = {}
    for name, factors in ((OUTLINE, [x, y]), (OUTLINE_Z, [z])):
        if (outlines := outlines_of(features, name)) and set(factors) != {1}:
            values = np.asarray(outlines.values)
            values = values * np.resize(np.array(factors, values.dtype), len(values))
            found[name] = pa.ListArray.from_arrays(outlines.offsets, values, mask=outlines.is_null())
    return found


def _are_probabilities(values: pa.Array) -> bool:
    return pa.types.is_floating(values.type) and not (np.abs(np.asarray(values, float) - 0.5) > 0.5).any()


def frame_minutes(
    frame: Ints, time: Floats, unit: str | None, notes: Counter[str]
) -> dict[int, float] | None:
    """The minutes of each frame, as the median time of its nuclei, if the unit and the times give them."""
    if not (factor := minutes(unit)):
        return None
    order = np.lexsort((time, frame))
    frames, first, count = np.unique(frame[order], return_index=True, return_counts=True)
    times = time[order[first + (count - 1) // 2]] * factor
    if np.isfinite(times).all() and (np.diff(times) > 0).all():
        return dict(zip(frames.tolist(), times.tolist(), strict=True))
    notes["frames have times that are missing or do not increase, so time counts frames"] += len(frames)
    return None


def whole(values: ArrayLike, what: str) -> Ints:
    """Integers from numbers that may be stored as floats."""
    numbers = np.asarray(values)
    if numbers.dtype.kind in "iu":
        return numbers.astype(np.int64)
    numbers = numbers.astype(np.float64)
    if len(bad := np.flatnonzero(~(np.abs(numbers) <= 2**53) | (numbers != np.rint(numbers)))):
        raise EmbryoDBError(
            f"{what} number {bad[0] + 1} is {numbers.flat[bad[0]]}, but must be a whole number. Correct it."
        )
    return numbers.astype(np.int64)


def chains(code: Ints, frame: Ints) -> tuple[Ints, Ints, Ints]:
    """Chain the rows of each code, from 0 up: each row's predecessor, and each code's first and last row."""
    order = np.lexsort((frame, code))
    starts = np.flatnonzero(np.diff(code[order], prepend=-1))
    before = np.empty_like(order)
    before[order] = np.roll(order, 1)
    before[order[starts]] = -1
    return before, order[starts], order[np.roll(starts, -1) - 1]


def chain(track: Ints, frame: Ints, tracks: Ints, mothers: Ints) -> Ints:
    """Parents where a source lists tracks and their mothers: a track's first nucleus follows its mother's last."""
    present, code = np.unique(track, return_inverse=True)
    parent, first, last = chains(code, frame)
    mother = rows_of(present, mothers[rows_of(tracks, present)])
    parent[first] = np.where((mother < 0) | (mother == np.arange(len(present))), -1, last[mother])
    return parent


def among(kept: Flags, rows: Ints) -> Ints:
    """The places of some rows among the kept ones. -1 for one that is left out, or is -1."""
    return np.where((rows >= 0) & kept[rows], (np.cumsum(kept) - 1)[rows], -1)


# What TrackMate, Mastodon, AceTree and ASTEC's converters write where nobody gave a name,
# and how exports mark a guessed one.
PLACEHOLDER = r"^\s*((ID|Track_)\d+|0|[1-9]\d*|Nuc\d\w*|(?i:unknown|nill|null)|.* \(matched\))\s*$"


def without_placeholders(labels: pa.Array, notes: Counter[str]) -> pa.Array:
    """The labels, with null for each placeholder, which is counted in `notes`."""
    placeholder = pc.match_substring_regex(labels, PLACEHOLDER)
    notes["placeholders such as ID12 or 'unknown' were not taken as names"] += placeholder.true_count
    return pc.if_else(placeholder, None, labels)


def name_founders(lineage: Lineage, feature: str) -> Lineage:
    """Name the first cell that carries each value of a text feature, such as a Mastodon tag set.

    Given names stay. A tag that first appears on several cells at once marks no one founder, and names none.
    """
    texts = {key.lower(): values for key, values in lineage.features.items() if values.type == pa.string()}
    if feature.lower() not in texts:
        raise EmbryoDBError(f"There is no tag set '{feature}'. Choose from: {listing(texts, 20) or 'none'}.")
    tags = texts[feature.lower()].dictionary_encode()
    code = tags.indices.fill_null(-1).to_numpy()
    rows = np.flatnonzero(code >= 0)
    earliest = np.full(len(tags.dictionary), lineage.frames[-1])
    np.minimum.at(earliest, code[rows], lineage.frame[rows])
    first = rows[lineage.frame[rows] == earliest[code[rows]]]
    carriers = np.bincount(code[first])
    given = lineage.cells.given_name.copy()
    for row in first[carriers[code[first]] == 1]:
        given[lineage.cell[row]] = given[lineage.cell[row]] or tags[row].as_py()
    named = replace(lineage, cells=replace(lineage.cells, given_name=given, name=given))
    return noted(
        named, {"tags name no founder, as they start on several cells at once": (carriers > 1).sum()}
    )


def mostly_systematic(names: pa.Array) -> bool:
    words = names.drop_null().unique().to_pylist()
    return 2 * sum(standard_name(word) is not None for word in words) > len(words)
