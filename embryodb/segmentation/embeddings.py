"""Cluster pixels by where their offsets land, looking only at the embeddings near each centre."""

from dataclasses import dataclass
from functools import cached_property

import numba
import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit

from embryodb.core.arrays import means
from embryodb.segmentation.parameters import BANDWIDTH, FARTHEST, MOST_OVERLAP

HALF = 1.1774  # bandwidths from a centre, at which belonging is as likely as not
CELL = 4  # the side of a bin of embeddings, in pixels

Bins = tuple[np.ndarray, np.ndarray, np.ndarray]  # their number along each axis, their starts, and the rows


@dataclass(frozen=True)
class Embedding:
    """Some pixels of an image, a row each, with everything as Z, Y, X."""

    shape: tuple[int, ...]
    index: np.ndarray  # into the flattened image
    embedding: np.ndarray
    bandwidth: np.ndarray
    seediness: np.ndarray

    @classmethod
    def of(cls, outputs: np.ndarray, index: np.ndarray, diameter: float) -> "Embedding":
        """From the outputs of the spatial head, in two or three dimensions."""
        shape, d = outputs.shape[:3], outputs.shape[3] // 2 - 1
        taken = outputs.reshape(-1, outputs.shape[3]).take(index, axis=0)
        embedding = np.stack(np.unravel_index(index, shape), axis=1, dtype=np.float32, casting="unsafe")
        embedding[:, -d:] += diameter / 2 * taken[:, 2 : 2 + d]
        bandwidth = np.full(embedding.shape, 0.1, np.float32)
        bandwidth[:, -d:] = BANDWIDTH * diameter * np.exp(taken[:, 2 + d :].clip(-2, 2))
        return cls(shape, index, embedding, bandwidth, expit(taken[:, 1]))

    @cached_property
    def bins(self) -> Bins:
        return _binned(self.embedding, np.array(self.shape) // CELL + 1)

    @cached_property
    def best_first(self) -> np.ndarray:
        """By a radix sort, which is linear."""
        return np.argsort(((1 - self.seediness) * 65535).astype(np.uint16), kind="stable")

    def centres(self, smallest: float, reach: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """Greedily, the best pixel that is left takes those that land near it (Neven et al., 2019).

        Gives the mean embedding and bandwidth of each cluster.
        """
        clusters = _greedy_clusters(
            self.embedding, self.bandwidth, self.bins, self.best_first, HALF * reach, float(smallest)
        )
        count = clusters.max(initial=0) + 1
        return means(clusters, self.embedding, count)[1:], means(clusters, self.bandwidth, count)[1:]

    def nearest(self, centres: np.ndarray, bandwidths: np.ndarray) -> np.ndarray:
        """For each pixel its likeliest centre, from 1, or 0 if none is near."""
        return _nearest(self.embedding, self.bins, centres.astype(np.float32), bandwidths.astype(np.float32))

    def painted(self, values: np.ndarray) -> np.ndarray:
        image = np.zeros(self.shape, values.dtype)
        image.ravel()[self.index] = values
        return image


def by_proposals(pixels: Embedding, smallest: float) -> np.ndarray:
    """Each pixel proposes an object, and a proposal falls if it overlaps a better one.

    A pixel that lands in the heart of a proposal would propose the same, and is passed over.
    """
    passed, owner = np.zeros(len(pixels.index), bool), np.zeros(len(pixels.index), int)
    accepted, sizes = [], [0]
    for row in pixels.best_first.tolist():
        if not passed[row]:
            members, far = _near(
                pixels.embedding, pixels.bins, pixels.embedding[row], pixels.bandwidth[row], HALF
            )
            passed[members[far < 0.5**2]] = True
            rivals, shared = np.unique(owner[members], return_counts=True)
            unions = len(members) + np.array([sizes[rival] for rival in rivals]) - shared
            if len(members) >= smallest and (shared <= MOST_OVERLAP * unions)[rivals > 0].all():
                accepted.append(row)
                sizes.append(len(members))
                owner[members[owner[members] == 0]] = len(accepted)
    return pixels.nearest(pixels.embedding[accepted], pixels.bandwidth[accepted])


def by_seeds(pixels: Embedding, seeds: Embedding) -> np.ndarray:
    """One object for each given pixel. Seeds that land together share their object by distance."""
    centres, bandwidths = seeds.centres(0)
    groups = seeds.nearest(centres, bandwidths), pixels.nearest(centres, bandwidths)
    places = [
        np.column_stack([*np.unravel_index(one.index, one.shape), group * 1e6])
        for one, group in zip((seeds, pixels), groups, strict=True)
    ]
    distance, seed = KDTree(places[0]).query(places[1], distance_upper_bound=1e5)
    return np.where((groups[1] > 0) & np.isfinite(distance), seed + 1, 0).astype(np.int32)


@numba.njit(cache=True, nogil=True)
def _bin(place: float, count: int) -> int:
    return min(max(int(place / CELL), 0), count - 1)


@numba.njit(cache=True, nogil=True)
def _binned(embedding: np.ndarray, counts: np.ndarray) -> Bins:
    keys = np.zeros(len(embedding), np.int64)
    starts = np.zeros(counts[0] * counts[1] * counts[2] + 2, np.int64)
    for row in range(len(embedding)):
        for axis in range(3):
            keys[row] = keys[row] * counts[axis] + _bin(embedding[row, axis], counts[axis])
        starts[keys[row] + 2] += 1
    for key in range(1, len(starts)):
        starts[key] += starts[key - 1]
    rows = np.empty(len(embedding), np.int64)
    for row in range(len(embedding)):
        rows[starts[keys[row] + 1]] = row
        starts[keys[row] + 1] += 1
    return counts, starts, rows


@numba.njit(cache=True, nogil=True)
def _near(
    embedding: np.ndarray, bins: Bins, centre: np.ndarray, width: np.ndarray, reach: float
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that land within `reach` bandwidths of a centre, and their squared distances in bandwidths."""
    counts, starts, rows = bins
    low = [_bin(centre[axis] - reach * width[axis], counts[axis]) for axis in range(3)]
    high = [_bin(centre[axis] + reach * width[axis], counts[axis]) + 1 for axis in range(3)]
    lines = [(z * counts[1] + y) * counts[2] for z in range(low[0], high[0]) for y in range(low[1], high[1])]
    most = found = 0
    for line in lines:
        most += starts[line + high[2]] - starts[line + low[2]]
    members, distances = np.empty(most, np.int64), np.empty(most)
    for line in lines:
        for row in rows[starts[line + low[2]] : starts[line + high[2]]]:
            squared = 0.0
            for axis in range(3):
                squared += ((embedding[row, axis] - centre[axis]) / width[axis]) ** 2
            members[found], distances[found] = row, squared
            found += squared < reach**2
    return members[:found], distances[:found]


@numba.njit(cache=True, nogil=True)
def _greedy_clusters(
    embedding: np.ndarray, bandwidth: np.ndarray, bins: Bins, order: np.ndarray, reach: float, smallest: float
) -> np.ndarray:
    """A cluster stands if it is large enough, and most of it was in no earlier one."""
    clusters, seen, count = np.zeros(len(embedding), np.int32), np.zeros(len(embedding), np.bool_), 0
    for seed in order:
        if not seen[seed]:
            members, free = _near(embedding, bins, embedding[seed], bandwidth[seed], reach)[0], 0
            for row in members:
                free += clusters[row] == 0
                seen[row] = True
            if free >= smallest and 2 * free > len(members):
                count += 1
                for row in members:
                    clusters[row] = clusters[row] or count
    return clusters


@numba.njit(cache=True, nogil=True)
def _nearest(embedding: np.ndarray, bins: Bins, centres: np.ndarray, bandwidths: np.ndarray) -> np.ndarray:
    labels, closeness = np.zeros(len(embedding), np.int32), np.zeros(len(embedding))
    for at in range(len(centres)):
        members, distances = _near(embedding, bins, centres[at], bandwidths[at], FARTHEST)
        for one, row in enumerate(members):
            if FARTHEST**2 - distances[one] > closeness[row]:
                labels[row], closeness[row] = at + 1, FARTHEST**2 - distances[one]
    return labels
