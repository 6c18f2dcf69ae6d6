"""A cloud as the graph that the network reads, described so that no rotation changes it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embryodb.core.arrays import ranks
from embryodb.core.lineage import Floats, Ints
from embryodb.registration.published.clouds import Cloud, local_frames

NEIGHBOURS = 8
REACHES = (0.15, 0.3, 0.6, 1.2)  # in radii, over which a node sums its surroundings
SURROUNDINGS = 1200  # nuclei used for that
FEATURES = 5 + 4 * len(REACHES)
KNOTS = 3  # of a convolution's kernel, along each axis


class Graph(NamedTuple):
    features: Tensor  # (n, FEATURES)
    neighbours: Tensor  # (n, k)
    basis: Tensor  # (n, KNOTS ** 3, k): each edge's share in each knot; 0 where there is no edge


def graph_of(cloud: Cloud, contacts: Ints | None = None) -> Graph:
    """Join each nucleus to its nearest neighbours, or to the nearest of the cells that it touches.

    Directions are measured in axes that turn with the cloud and, unlike principal axes, have no arbitrary
    sign: away from the centroid, and towards where the cloud's covariance sends the point.
    """
    points = cloud.points
    covariance = points.T @ points / len(points)
    sent = points @ covariance
    frames = local_frames(points, sent)
    once, twice = (np.einsum("nab,nb->an", frames, vector) for vector in (sent, sent @ covariance))
    features = [np.linalg.norm(points, axis=1) - 1, 5 * once[0], 2 * once[2] - 1, 30 * twice[1], 3 * twice[2]]
    others = cloud.thinned(SURROUNDINGS, np.random.default_rng(0)).points
    squared = torch.cdist(_tensor(points), _tensor(others)).square()
    for reach in REACHES:
        weight = torch.exp((squared / (-2 * reach**2)).clamp(min=-30)).numpy()
        total = weight.sum(axis=1) + 1e-6
        pull = np.einsum("nab,nb->an", frames, weight @ others / total[:, None] - points)
        features += [3 * np.log(total / total.mean()), *(3 * pull / min(reach, 0.6))]

    neighbours, linked = _nearest(cloud) if contacts is None else _touching(cloud, contacts)
    offset = frames @ (points[neighbours] - points[:, None]).mT
    at = (np.tanh(offset / cloud.spacing) + 1) * (KNOTS - 1) / 2
    x, y, z = np.moveaxis(np.maximum(1 - np.abs(at[:, :, None] - np.arange(KNOTS)[:, None]), 0), 1, 0)
    basis = (x[:, :, None, None] * y[:, None, :, None] * z[:, None, None]).reshape(len(points), KNOTS**3, -1)
    basis *= (linked / np.maximum(linked.sum(axis=1, keepdims=True), 1))[:, None]
    return Graph(_tensor(np.column_stack(features)), torch.from_numpy(neighbours), _tensor(basis))


def _nearest(cloud: Cloud) -> tuple[Ints, Floats]:
    neighbours = cloud.tree.query(cloud.points, range(2, min(NEIGHBOURS + 1, len(cloud)) + 1))[1]
    return neighbours, np.ones(neighbours.shape)


def _touching(cloud: Cloud, contacts: Ints) -> tuple[Ints, Floats]:
    one, other = np.unique(np.vstack([contacts, contacts[:, ::-1]]), axis=0).T
    rank = ranks(one, -np.linalg.norm(cloud.points[one] - cloud.points[other], axis=1))
    neighbours = np.full((len(cloud), NEIGHBOURS), -1)
    neighbours[one[rank < NEIGHBOURS], rank[rank < NEIGHBOURS]] = other[rank < NEIGHBOURS]
    return np.maximum(neighbours, 0), (neighbours >= 0) * 1.0


def _tensor(values: Floats) -> Tensor:
    return torch.from_numpy(values.astype(np.float32))
