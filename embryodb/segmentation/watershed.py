"""Watersheds: cuts at necks, and pieces that a multicut joins."""

import heapq

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage
from skimage.measure import label
from skimage.segmentation import watershed

from embryodb.core.arrays import best_of, means
from embryodb.measure.cells import contact_areas, count_faces
from embryodb.segmentation import parameters as p
from embryodb.segmentation.embeddings import HALF, Embedding

LINE = np.linspace(0, 1, 9)[:, None, None]  # where seediness is read between two pieces


def basins(height: np.ndarray, inside: np.ndarray, reach: ArrayLike = 1, plateau: float = 0.0) -> np.ndarray:
    """The pieces around the peaks that are highest within `reach` pixels, give or take `plateau`."""
    height = np.where(inside, height, height.min())
    peaks = inside & (height >= ndimage.maximum_filter(height, 2 * np.full(3, reach) + 1) - plateau)
    return flooded(height, label(peaks), inside)


def flooded(height: np.ndarray, markers: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Spread markers downhill."""
    axes = 0 if len(inside) == 1 else slice(None)  # a flat image is not padded to three planes
    return watershed(-height[axes], markers[axes], mask=inside[axes]).reshape(inside.shape).astype(np.int32)


def inner_distance(inside: np.ndarray) -> np.ndarray:
    return ndimage.distance_transform_edt(inside.squeeze()).astype(np.float32).reshape(inside.shape)


def split_at_necks(labels: np.ndarray, diameter: float) -> np.ndarray:
    """Cut every object wherever it narrows, however slightly."""
    edge = ndimage.maximum_filter(labels, 3) != ndimage.minimum_filter(labels, 3)
    height = ndimage.gaussian_filter(inner_distance((labels > 0) & ~edge), diameter / 16)
    pieces = basins(height, labels > 0, round(diameter / 6), diameter / 200)
    inside = labels > 0
    # A piece that strays into a neighbour leaves that part to the neighbour's largest piece.
    pairs, index, sizes = np.unique(
        labels[inside].astype(np.int64) << 32 | pieces[inside], return_inverse=True, return_counts=True
    )
    largest = best_of(pairs >> 32, sizes)[np.unique(pairs >> 32, return_inverse=True)[1]]
    pieces[inside] = (
        1 + np.where(sizes > p.LEAST_PIECE * sizes[largest], np.arange(len(pairs)), largest)[index]
    )
    return pieces


def touching(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of labels that touch, and the areas of their contacts."""
    return contact_areas([count_faces(labels, labels.shape)], np.ones(3))


def multicut(count: int, pairs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A group for each node, by greedy additive edge contraction (Keuper et al., 2015).

    Positive weights draw nodes together. A group is named after one of its nodes.
    """
    edges: list[dict[int, float]] = [{} for _ in range(count)]
    queue = []
    for (a, b), weight in zip(pairs.tolist(), weights.tolist(), strict=True):
        edges[a][b] = edges[b][a] = weight
        queue.append((-weight, a, b))
    heapq.heapify(queue)
    merges = []
    while queue and queue[0][0] < 0:
        cost, a, b = heapq.heappop(queue)
        if edges[a].get(b) == -cost:
            a, b = (a, b) if len(edges[a]) >= len(edges[b]) else (b, a)
            merges.append((a, b))
            for other, weight in edges[b].items():
                del edges[other][b]
                if other != a:
                    edges[a][other] = edges[other][a] = edges[a].get(other, 0) + weight
                    heapq.heappush(queue, (-edges[a][other], a, other))
            edges[b] = {}
    groups = np.arange(count, dtype=np.int32)
    for a, b in reversed(merges):
        groups[b] = groups[a]
    return groups


def by_multicut(pixels: Embedding) -> np.ndarray:
    """Join the basins of seediness as far as it stays high between them, and they land together."""
    seediness = pixels.painted(pixels.seediness)
    pieces = basins(seediness, pixels.painted(np.ones(len(pixels.index), bool)))
    own, (pairs, areas) = pieces.ravel()[pixels.index], touching(pieces)
    places, embeddings, widths = (
        means(own, rows.T, pieces.max() + 1)[pairs.T]
        for rows in (np.array(pixels.place), pixels.embedding, pixels.bandwidth)
    )
    line = np.rint(places[0] + LINE * (places[1] - places[0])).astype(int)
    between = seediness[tuple(np.moveaxis(line, -1, 0))].mean(axis=0)
    apart = np.linalg.norm((embeddings[0] - embeddings[1]) / widths.mean(axis=0), axis=1)
    return multicut(pieces.max() + 1, pairs, areas * (between - apart / (2 * HALF)))[pieces]


def by_features(features: np.ndarray, inside: np.ndarray, limit: float) -> np.ndarray:
    """Agglomerate neighbouring pixels whose features (Z, Y, X, feature) are on average within a limit."""
    change = np.zeros(inside.shape, np.float32)
    for axis in np.flatnonzero(np.array(inside.shape) > 1):
        change += np.square(np.gradient(features, axis=axis)).sum(axis=-1)
    pieces = basins(-change, inside)
    pairs, areas = touching(pieces)
    first, second = means(pieces[inside], features[inside], pieces.max() + 1)[pairs.T]
    return multicut(pieces.max() + 1, pairs, areas * (limit - np.linalg.norm(first - second, axis=1)))[pieces]
