"""How labels meet: the contacts between cells, and the cell around each nucleus."""

from collections.abc import Iterable, Sequence

import numpy as np

from embryodb.core.arrays import sums
from embryodb.core.lineage import Floats, Ints

# Pairs of labels, packed into one number each, and a row of counts for each.
Tally = tuple[np.ndarray, Floats]

GAP = 1  # cells touch across this many voxels of background, the line that a watershed leaves


def count_faces(cells: np.ndarray, inner: Sequence[int]) -> Tally:
    """The faces along Z, Y and X between each two labels.

    Only faces that start in the first `inner` voxels count, so blocks that overlap by `GAP + 1` add up.
    """
    tallies: list[Tally] = []
    for axis, own in enumerate(inner):
        along = np.moveaxis(
            cells[tuple(slice(None if at == axis else size) for at, size in enumerate(inner))], axis, 0
        )
        for step in (1, 1 + GAP):
            first, second = along[:-step][:own], along[step:][:own]
            meet = (first != second) & (first != 0) & (second != 0)
            if step > 1:
                meet &= along[1:-1][:own] == 0
            a, b = first[meet], second[meet]
            pairs, counts = np.unique(_packed(np.minimum(a, b), np.maximum(a, b)), return_counts=True)
            tallies.append((pairs, counts[:, None] * np.eye(3)[axis]))
    return _added(tallies)


def contact_areas(blocks: Iterable[Tally], spacing: Floats) -> tuple[Ints, Floats]:
    """The pairs of labels that touch, and their areas.

    The faces along an axis are the contact's shadow along it, and a plane's area is the length of the
    vector of its three shadows. Adding the faces up would make an oblique contact up to 73% too large.
    """
    pairs, faces = _added(blocks)
    return _unpacked(pairs), np.linalg.norm(faces * spacing.prod() / spacing, axis=1)


def count_overlaps(nuclei: np.ndarray, cells: np.ndarray) -> Tally:
    """The voxels that each nucleus has in each cell."""
    inside = (nuclei != 0) & (cells != 0)
    pairs, counts = np.unique(_packed(nuclei[inside], cells[inside]), return_counts=True)
    return pairs, counts[:, None].astype(float)


def enclosing_cells(blocks: Iterable[Tally], nuclei: Ints) -> Ints:
    """For each of these ascending labels, the cell that holds most of it, or 0."""
    pairs, counts = _added(blocks)
    nucleus, cell = _unpacked(pairs[np.argsort(-counts[:, 0], kind="stable")]).T
    found, first = np.unique(nucleus, return_index=True)
    cells = np.zeros(len(nuclei), np.int64)
    cells[np.searchsorted(nuclei, found)] = cell[first]
    return cells


def shared_surface(labels: np.ndarray) -> float:
    """The share of the labels' surfaces that lies against other labels."""
    shared = 2 * count_faces(labels, labels.shape)[1].sum()
    inside = labels != 0
    bare = sum(np.count_nonzero(np.diff(inside, axis=axis)) for axis in range(3))
    return float(shared / max(shared + bare, 1))


def _packed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first.astype(np.uint64) << np.uint64(32) | second.astype(np.uint64)


def _unpacked(pairs: np.ndarray) -> Ints:
    return np.column_stack(np.divmod(pairs, np.uint64(2**32))).astype(np.int64)


def _added(tallies: Iterable[Tally]) -> Tally:
    pairs, counts = map(np.concatenate, zip(*tallies, strict=True))
    found, index = np.unique(pairs, return_inverse=True)
    return found, sums(index, counts, len(found))
