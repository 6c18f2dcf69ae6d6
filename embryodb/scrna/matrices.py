"""Small array routines that both sides of a mapping use: distances, neighbours and groups."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from embryodb.core.arrays import Floats, Ints

TINY = 1e-12  # keeps a divisor from 0
LEAST_LOGIT = -35  # below a row's greatest; subnormal numbers are slow

Neighbours = tuple[Ints, Floats]  # for each point, others and their distances, nearest first


def blocks(rows: int, width: int, size: int = 4_000_000) -> Iterator[slice]:
    """Runs of rows that each hold about `size` entries."""
    step = max(1, size // max(width, 1))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def squared_distances(a: Floats, b: Floats) -> Floats:
    found = a @ (-2 * b.T)
    found += (a * a).sum(axis=1)[:, None]
    found += (b * b).sum(axis=1)
    return np.maximum(found, 0, out=found)


def smallest(matrix: Floats, count: int) -> Neighbours:
    """The columns and values of each row's least entries, ascending."""
    count = min(count, matrix.shape[1])
    cached = blocks(len(matrix), matrix.shape[1], size=50_000)
    columns = np.vstack([matrix[rows].argpartition(count - 1)[:, :count].astype(np.int32) for rows in cached])
    columns = np.take_along_axis(columns, np.take_along_axis(matrix, columns, 1).argsort(axis=1), 1)
    return columns, np.take_along_axis(matrix, columns, 1)


def neighbours(distance: Floats, count: int) -> Neighbours:
    """Each point's nearest other points and their distances, from a square matrix."""
    columns, values = smallest(distance, count + 1)
    others = columns != np.arange(len(columns))[:, None]
    others[others.all(axis=1), -1] = False  # among many equal points, a point may not find itself
    return columns[others].reshape(len(columns), -1), values[others].reshape(len(columns), -1)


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
    """Each point's group, of at least 2 and at most `count`, by a few of Lloyd's steps."""
    group = np.arange(len(points))
    if len(points) <= count:
        return group
    centres = random.permutation(np.unique(points, axis=0))[:count]
    if len(centres) == 1:
        return group % count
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
    return np.clip((a * b).sum(axis=0) / np.sqrt((a * a).sum(axis=0) * (b * b).sum(axis=0) + 1e-60), -1, 1)


def standardised(values: Floats, mass: Floats) -> Floats:
    """Columns of mean 0 and variance 1, over rows with these masses, which sum to 1. Constant ones become 0."""
    centred = values - values[0]
    centred -= mass @ centred
    return centred / (np.sqrt(mass @ np.square(centred)) + TINY)


def logistic(logits: Floats | float) -> Floats:
    """As scipy's `expit`, whose module takes a tenth as long to load as a mapping does to run."""
    return np.exp(-np.logaddexp(0, -logits))


def unit_rows(values: Floats) -> Floats:
    """Rows scaled to length 1, so that their products are cosines. Rows of zeros stay so."""
    return values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), TINY)
