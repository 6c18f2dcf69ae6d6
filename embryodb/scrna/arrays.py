"""Small array routines that both sides of a mapping use: distances, neighbours and groups."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from embryodb.lineage.model import Floats, Ints

BLOCK = 4_000_000  # entries of a temporary matrix

Neighbours = tuple[Ints, Floats]  # for each point, others and their distances, nearest first


def blocks(rows: int, width: int) -> Iterator[slice]:
    """Runs of rows that each hold about `BLOCK` entries."""
    step = max(1, BLOCK // max(width, 1))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def squared_distances(a: Floats, b: Floats) -> Floats:
    found = a @ (-2 * b.T)
    found += (a * a).sum(axis=1)[:, None]
    found += (b * b).sum(axis=1)
    return np.maximum(found, 0, out=found)


def smallest(matrix: Floats, count: int) -> tuple[Ints, Floats]:
    """The columns and values of each row's least entries, ascending."""
    count = min(count, matrix.shape[1])
    columns = np.argpartition(matrix, count - 1, axis=1)[:, :count]
    columns = np.take_along_axis(columns, np.take_along_axis(matrix, columns, 1).argsort(axis=1), 1)
    return columns, np.take_along_axis(matrix, columns, 1)


def neighbours(distance: Floats, count: int) -> Neighbours:
    """Each point's nearest other points and their distances, from a square matrix."""
    others = distance.copy()
    np.fill_diagonal(others, np.inf)
    return smallest(others, min(count, len(others) - 1))


def averaging(columns: Ints, weights: Floats, width: int) -> sparse.csr_array:
    """The matrix that takes, for each row, the weighted mean of these columns."""
    shares = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    starts = np.arange(len(columns) + 1) * columns.shape[1]
    return sparse.csr_array((shares.ravel(), columns.flatten(), starts), shape=(len(columns), width))


def group_means(group: Ints, mass: Floats | None = None) -> sparse.csr_array:
    """The matrix that takes the mean of each group. Groups are numbered from 0 without gaps."""
    mass = np.ones(len(group)) if mass is None else mass
    shares = (mass / np.bincount(group, mass)[group]).astype(np.float32)
    return sparse.csr_array((shares, (group.astype(np.int32), np.arange(len(group), dtype=np.int32))))


def k_means(points: Floats, count: int, random: np.random.Generator) -> Ints:
    """Each point's group, of at most `count`, by a few of Lloyd's steps."""
    group = np.arange(len(points))
    if len(points) <= count:
        return group
    centres = points[random.choice(len(points), count, replace=False)]
    for _ in range(8):
        half = (centres * centres).sum(axis=1) / 2
        nearest = [(points[rows] @ centres.T - half).argmax(axis=1) for rows in blocks(len(points), count)]
        group = np.unique(np.concatenate(nearest), return_inverse=True)[1]
        centres = group_means(group) @ points
    return group


def correlation(a: Floats, b: Floats) -> Floats:
    """Pearson's r of each pair of columns, over the rows where `b` is known. 0 where either is constant."""
    known = ~np.isnan(b)
    count = np.maximum(known.sum(axis=0), 1)
    a, b = (np.where(known, x - np.where(known, x, 0).sum(axis=0, dtype=float) / count, 0) for x in (a, b))
    return (a * b).sum(axis=0) / np.sqrt((a * a).sum(axis=0) * (b * b).sum(axis=0) + 1e-30)
