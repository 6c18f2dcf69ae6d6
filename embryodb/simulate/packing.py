"""Pack dividing cells in an egg as soft spheres, which gives each cell its path."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from embryodb.core.arrays import Floats, Ints, Texts
from embryodb.core.forest import levels_of
from embryodb.core.geometry import radius_of

NEIGHBOURS = 12
GIANTS = 4  # the largest cells touch many whose nearest neighbours they are not


class UnplacedCells(NamedTuple):
    """Cells before they have places, mothers first."""

    name: Texts
    parent: Ints
    birth: Floats
    cycle: Floats
    volume: Floats
    spindle: Floats  # the direction in which each leaves her mother
    twin: Ints  # shared by the copies of a cell in a symmetric body
    turn: Floats  # of each copy, about z


def relax(position: Floats, volume: Floats, egg: Floats) -> Floats:
    """Push overlapping cells apart, the smaller one further, within an ellipsoid of semi-axes `egg`."""
    radius = radius_of(volume)
    giants = np.argsort(-volume, kind="stable")[:GIANTS]
    near = KDTree(position).query(position, range(1, min(NEIGHBOURS + 1, len(volume)) + 1))[1]
    other = np.column_stack([near, np.tile(giants, (len(volume), 1))])
    share = volume[other] / (volume[other] + volume[:, None])
    share[:, :-GIANTS] *= ~np.isin(near, giants)
    touch = 0.88 * (radius[other] + radius[:, None])
    for _ in range(4):
        away = position[:, None] - position[other]
        distance = np.sqrt(np.einsum("ijk,ijk->ij", away, away)) + 1e-9
        push = share * np.maximum(touch - distance, 0) / distance
        position = position + 0.5 * np.einsum("ij,ijk->ik", push, away)
        outside = np.linalg.norm(position / (egg - 0.75 * radius[:, None]), axis=1, keepdims=True)
        position = position / np.maximum(outside, 1)
    return position


def symmetrise(position: Floats, twin: Ints, turn: Floats) -> Floats:
    """Pull twins towards being copies of each other, each turned about z by its own angle."""
    rotation = Rotation.from_rotvec(np.outer(turn, [0, 0, 1]))
    total = np.zeros((twin.max() + 1, 3))
    np.add.at(total, twin, rotation.apply(position, inverse=True))
    return 0.8 * position + 0.2 * rotation.apply(total[twin] / np.bincount(twin)[twin, None])


def grow(tree: UnplacedCells, founders: Floats, egg: Floats, born: Ints) -> Floats:
    """Every cell's place at every key time, as (cells, keys, 3). `born` is each cell's first key.

    Paths go on past a cell's life, for individuals that divide early or late: a mother stays at the centre
    of her clone, and an unborn daughter beside her mother.
    """
    parent, volume, levels = tree.parent, tree.volume, levels_of(tree.parent)
    keys = born.max() + 1
    divides = np.full(len(parent), keys)
    divides[parent[parent >= 0]] = born[parent >= 0]
    path = np.zeros((len(parent), keys, 3))
    now = np.zeros((len(parent), 3))
    now[levels[0]] = founders
    offset = 0.6 * radius_of(volume)[:, None] * tree.spindle
    for key in range(keys):
        for level in levels[1:]:
            new = level[born[level] == key]
            now[new] = now[parent[new]] + offset[new]
        alive = (born <= key) & (key < divides)
        for _ in range(2 if key else 10):
            packed = relax(now[alive], volume[alive], egg)
            now[alive] = path[alive, key] = symmetrise(packed, tree.twin[alive], tree.turn[alive])
    for level in reversed(levels[1:]):
        weight = (np.arange(keys) >= born[level, None]) * (volume[level] / volume[parent[level]])[:, None]
        np.add.at(path, parent[level], weight[..., None] * path[level])
    for level in levels[1:]:
        unborn = np.arange(keys) < born[level, None]
        path[level] += unborn[..., None] * (path[parent[level]] + offset[level, None])
    return path
