"""The types of arrays, and routines on numbered groups of their entries and on ranges of integers."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Ints = NDArray[np.integer]
Floats = NDArray[np.floating]
Flags = NDArray[np.bool_]
Texts = NDArray[np.object_]


def sums(group: Ints, values: Floats | Ints, count: int) -> Floats:
    """The sum of `values`, along their first axis, in each of `count` groups."""
    columns = values.reshape(len(values), int(np.prod(values.shape[1:]))).T
    totals = [np.bincount(group, column, count) for column in columns]
    return np.stack(totals, axis=1, dtype=float).reshape(count, *values.shape[1:])


def means(group: Ints, values: Floats | Ints, count: int) -> Floats:
    """The mean of the finite `values`, along their first axis, in each group; NaN where there is none."""
    known = np.isfinite(values)
    with np.errstate(invalid="ignore"):
        if known.all():
            return (sums(group, values, count).T / np.bincount(group, minlength=count)).T
        return sums(group, np.where(known, values, 0), count) / sums(group, known.astype(float), count)


def members(group: Ints, count: int) -> list[Ints]:
    """The indices of each of `count` groups' entries, ascending."""
    order: Ints = np.argsort(group, kind="stable")
    return np.split(order, np.bincount(group, minlength=count).cumsum())[:count]


def places(group: np.ndarray) -> Ints:
    """Each entry's place in its group, from 0, where the groups are in ascending order."""
    return np.arange(len(group)) - np.searchsorted(group, group)


def ranks(group: Ints, merit: np.ndarray) -> Ints:
    """Each entry's place in its group, from 0 for the most merit. Of equals, the earlier comes first."""
    order = np.lexsort((-merit, group))
    found = np.empty(len(group), int)
    found[order] = places(group[order])
    return found


def best_of(group: Ints, merit: np.ndarray) -> Ints:
    """The index of the entry with most merit in each group, ascending."""
    return np.flatnonzero(ranks(group, merit) == 0)


def spans(start: Ints, stop: Ints) -> tuple[Ints, Ints]:
    """Every integer of each range, and the range that it is from: (which, integer)."""
    size = np.maximum(stop - start, 0)
    which = np.repeat(np.arange(len(size)), size)
    return which, np.arange(len(which)) + (start - np.cumsum(size) + size)[which]


def nearest(rising: Floats | Ints, values: Floats | Ints) -> Ints:
    """The index of the entry nearest each value."""
    return np.rint(np.interp(values, rising, np.arange(len(rising)))).astype(int)


def filled(at: np.ndarray, known_at: np.ndarray, values: Floats) -> Floats:
    """Interpolate between those `values` that are not NaN; 1 if all are."""
    known = np.isfinite(values)
    return np.interp(at, known_at[known], values[known]) if known.any() else np.ones(len(at))


def frame_ids(frame: Ints, index: Ints) -> pa.Array:
    """`frame:index` as text, for a source whose ids start again in each frame."""
    import pyarrow.compute as pc  # slow to load

    return pc.binary_join_element_wise(*(pa.array(part).cast(pa.string()) for part in (frame, index)), ":")


def sums_by_key(keys: np.ndarray, values: Floats) -> tuple[np.ndarray, Floats]:
    """The different keys, ascending, and the sum of each one's `values` along their first axis."""
    found, group = np.unique(keys, return_inverse=True)
    return found, sums(group, values, len(found))
