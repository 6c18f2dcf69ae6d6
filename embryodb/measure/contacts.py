"""How labels meet: the contacts between cells, and the cell around each nucleus."""

from collections.abc import Iterable, Sequence

import numpy as np
import scipy  # loads its subpackages when they are first used

from embryodb.core.arrays import sums
from embryodb.core.lineage import Contacts, Floats, Ints

# Pairs of labels, packed into one number each, and a row of counts for each.
Tally = tuple[np.ndarray, Floats]

GAP = 1  # cells touch across this many voxels of background, the line that a watershed leaves

# The estimate of `query/sql/_voronoi_faces.sql`. A test holds the two together.
RAYS, HULL_PLANES, CANDIDATES = 512, 64, 24
MARGIN = 0.35  # spacings from the hull of the nuclei to the embryo's surface
COEFFICIENTS = (1.61, 2.49, -3.27, 1.98)  # of 1, a face's width, the log of the distance, and sisterhood
BLOCK = 128  # nuclei at a time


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


def estimate_contacts(position: Floats, mother: Ints) -> Contacts:
    """The ordered pairs of one frame's nuclei whose cells probably touch, from the faces of their Voronoi cells."""
    apart, other = scipy.spatial.KDTree(position).query(
        position, range(2, min(CANDIDATES + 1, len(position)) + 1)
    )
    apart, count = np.where(apart > 0, apart, np.inf), other.shape[1]
    spacing = np.ma.masked_invalid(np.sort(apart)[:, :3]).mean(axis=1, keepdims=True).filled(1)
    rays, normals = _directions(RAYS).astype(np.float32), _directions(HULL_PLANES)
    height = position @ normals.T
    # A ray u meets the plane w at the length 1 / (u . w). Bisectors and the hull compete to be the nearest.
    planes = np.concatenate(
        [
            (position[other] - position[:, None]) * (2 / apart**2)[..., None],
            normals / (height.max(axis=0) - height + MARGIN * spacing)[..., None],
        ],
        axis=1,
    ).astype(np.float32)
    cubes = np.zeros(planes.shape[:2])
    for start in range(0, len(position), BLOCK):
        nearness = rays @ planes[start : start + BLOCK].mT
        hit = nearness.argmax(axis=2)
        length = 1 / np.take_along_axis(nearness, hit[..., None], 2)[..., 0]
        np.add.at(cubes, (np.arange(start, start + len(hit))[:, None], hit), length.astype(float) ** 3)
    area = cubes[:, :count] * 2 / apart * 4 * np.pi / RAYS
    sisters = (mother[other] == mother[:, None]) & (mother[other] >= 0)
    terms = (1, np.sqrt(area) / spacing, np.log(apart / spacing), sisters)
    touch = (area > 0) & (sum(weight * term for weight, term in zip(COEFFICIENTS, terms, strict=True)) > 0)
    return Contacts(np.column_stack([np.nonzero(touch)[0], other[touch]]), area[touch])


def _directions(count: int) -> Floats:
    """Unit vectors spread evenly over the sphere, on a Fibonacci spiral."""
    height, turn = 1 - (2 * np.arange(count) + 1) / count, np.arange(count) * np.pi * (3 - np.sqrt(5))
    return np.column_stack(
        [np.sqrt(1 - height**2) * np.cos(turn), np.sqrt(1 - height**2) * np.sin(turn), height]
    )
