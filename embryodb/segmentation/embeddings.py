"""Cluster pixels by where their offsets land, in numpy or on the device of torch that holds the outputs.

Everything is an operation on whole arrays. Pixels that land in the same place are first merged into one vote.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from embryodb.core.devices import Array, least, namespace, totals, unrolled
from embryodb.segmentation import parameters as p

HALF = 1.1774  # bandwidths from a centre, at which belonging is as likely as not
CELL = 3  # the side of a bin of embeddings, in pixels


def sigmoid(logits: Array) -> Array:
    return 0.5 + 0.5 * namespace(logits).tanh(0.5 * logits)


def _place(index: Array, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """As Z, Y, X."""
    line = index // shape[2]
    return (plane := line // shape[1]), line - plane * shape[1], index - line * shape[2]


@dataclass(frozen=True)
class Embedding:
    """Some pixels of an image, a column each."""

    shape: tuple[int, ...]  # Z, Y, X
    diameter: float
    index: Array  # into the flattened image
    outputs: Array  # of the spatial head, in two or three dimensions
    weight: Array  # how many pixels each stands for

    @classmethod
    def of(cls, outputs: Array, index: Array, diameter: float) -> "Embedding":
        taken = outputs[_place(index, outputs.shape)].T
        return cls(tuple(outputs.shape[:3]), diameter, index, taken, namespace(taken).ones_like(taken[0]))

    @property
    def xp(self) -> Any:
        return namespace(self.index)

    @property
    def place(self) -> tuple[Array, ...]:
        return _place(self.index, self.shape)

    @cached_property
    def embedding(self) -> Array:
        xp, d = self.xp, len(self.outputs) // 2 - 1
        landing = xp.stack([xp.asarray(along, dtype=xp.float32) for along in self.place])
        for axis in range(d):
            landing[axis - d] += self.diameter / 2 * self.outputs[2 + axis]
        return landing

    @cached_property
    def bandwidth(self) -> Array:
        widths, d = self.xp.full_like(self.embedding, 0.1), len(self.outputs) // 2 - 1
        widths[-d:] = p.BANDWIDTH * self.diameter * self.xp.exp(self.outputs[-d:].clip(-2, 2))
        return widths

    @cached_property
    def seediness(self) -> Array:
        return sigmoid(self.outputs[1])

    def votes(self) -> tuple["Embedding", Array]:
        """The seediest of the pixels that land in each pixel, seediest first, and the vote of each pixel."""
        xp, rows = self.xp, self._range(len(self.index))
        key = self._key(self._bin(self.embedding + 0.5, 1), 1)
        one = xp.empty(math.prod(self.shape), dtype=xp.int32, device=rows.device)
        one[key] = rows  # whichever is written last names its vote
        heads = xp.where((vote := one[key]) == rows)[0]
        one[key[heads]] = self._range(len(heads))
        vote, cost = xp.asarray(one[key], dtype=xp.int64), -self.seediness
        best = xp.where(cost == least(vote, cost, len(heads), 0)[vote])[0]
        best = best[least(vote[best], rows[best], len(heads), len(rows))[vote[best]] == best]
        best = best[xp.argsort(cost[best], stable=True)]
        weight, rank = totals(vote, self.weight, len(heads))[vote[best]], xp.empty_like(best)
        rank[vote[best]] = xp.arange(len(best), device=best.device)
        return replace(self, index=self.index[best], outputs=self.outputs[:, best], weight=weight), rank[vote]

    def near(self, centres: Array, widths: Array, reach: float) -> tuple[Array, Array, Array]:
        """Each centre and column that lie within `reach` bandwidths, and their squared distance in bandwidths."""
        xp, (keys, columns) = self.xp, self._bins
        low = self._bin(centres - reach * widths, CELL)
        span = self._bin(centres + reach * widths, CELL) - low + 1
        centre, line = unrolled(span[0] * span[1])
        z, y, x, across = low[0][centre], low[1][centre], low[2][centre], span[1][centre]
        first = self._key([z + line // across, y + line % across, x], CELL)
        start, stop = xp.searchsorted(keys, first), xp.searchsorted(keys, first + span[2][centre])
        line, step = unrolled(stop - start)
        centre, column = centre[line], columns[start[line] + step]
        far: Array = sum(
            ((self.embedding[at][column] - centres[at][centre]) / widths[at][centre]) ** 2 for at in range(3)
        )
        within = xp.where(far < reach**2)[0]
        return centre[within], column[within], far[within]

    def centres(self, smallest: float, reach: float = 1.0) -> tuple[Array, Array]:
        """The mean embedding and bandwidth of each cluster, if the columns are seediest first.

        Greedily, a column that no earlier seed reaches is a seed, and takes the free ones that land near it. Its
        cluster stands if it is large enough, and most of it was free (Neven et al., 2019). Each choice rests on
        earlier ones alone, so making all at once until none changes gives what making them in turn would.
        """
        xp, count, (keys, columns) = self.xp, len(self.index), self._bins
        rows = self._range(count)
        seed, member = (xp.asarray(rows[:0], dtype=xp.int64),) * 2

        def first(chosen: Array) -> Array:
            """For each column, the earliest of these seeds that reaches it."""
            return least(member, xp.where(chosen[seed], rows[seed], count), count, count)

        tried, seeds = rows < 0, rows < 0
        while True:
            free = first(seeds) >= rows
            waiting = xp.where((free & ~tried)[columns])[0]
            if not len(waiting) and (free == seeds).all():
                break
            new = columns[xp.concatenate([waiting[:1], waiting[1:][xp.diff(keys[waiting]) > 0]])]  # one a bin
            which, reached, _ = self.near(self.embedding[:, new], self.bandwidth[:, new], HALF * reach)
            seed, member = xp.concatenate([seed, new[which]]), xp.concatenate([member, reached])
            tried[new] = True
            seeds = free & tried
        sizes, standing = totals(seed, self.weight[member], count), seeds
        while True:
            owned = (first(standing)[member] >= seed) * self.weight[member]
            own = totals(seed, owned, count)
            if (standing == (standing := seeds & (own >= smallest) & (2 * own > sizes))).all():
                break
        means = [
            totals(seed, owned * one[member], count)[standing] / own[standing]
            for one in (*self.embedding, *self.bandwidth)
        ]
        return xp.stack(means[:3]), xp.stack(means[3:])

    def nearest(self, centres: Array, bandwidths: Array) -> Array:
        """For each column its likeliest centre, from 1, or 0 if none is near."""
        xp, count, none = self.xp, len(self.index), centres.shape[1]
        centre, column, far = self.near(centres, bandwidths, p.FARTHEST)
        best = far == least(column, far, count, p.FARTHEST**2)[column]
        return (least(column[best], xp.asarray(centre[best], dtype=xp.int32), count, none) + 1) % (none + 1)

    def painted(self, values: Array) -> Array:
        image = self.xp.zeros(math.prod(self.shape), dtype=values.dtype, device=values.device)
        image[self.index] = values
        return image.reshape(self.shape)

    @cached_property
    def _bins(self) -> tuple[Array, Array]:
        """The columns' bins in ascending order, and the columns in that order."""
        keys = self._key(self._bin(self.embedding, CELL), CELL)
        return keys[(columns := self.xp.argsort(keys, stable=True))], columns

    def _bin(self, places: Array, side: int) -> Array:
        bins = [
            (along / side).clip(0, (size - 1) // side) for along, size in zip(places, self.shape, strict=True)
        ]
        return self.xp.asarray(self.xp.stack(bins), dtype=self.xp.int64)

    def _key(self, bins: Array, side: int) -> Array:
        return (bins[0] * -(-self.shape[1] // side) + bins[1]) * -(-self.shape[2] // side) + bins[2]

    def _range(self, count: int) -> Array:
        return self.xp.arange(count, dtype=self.xp.int32, device=self.index.device)


def by_proposals(votes: Embedding, smallest: float) -> np.ndarray:
    """Each vote proposes an object, and a proposal falls if it overlaps a better one.

    A vote that lands in the heart of a proposal would propose the same, and is passed over.
    """
    passed, owner = np.zeros(len(votes.index), bool), np.zeros(len(votes.index), int)
    accepted, sizes = [], [0]
    for at in range(len(votes.index)):
        if not passed[at]:
            _, members, far = votes.near(votes.embedding[:, [at]], votes.bandwidth[:, [at]], HALF)
            passed[members[far < 0.5**2]] = True
            rivals, index = np.unique(owner[members], return_inverse=True)
            size = (shared := np.bincount(index, votes.weight[members])).sum()
            unions = size + np.array([sizes[rival] for rival in rivals]) - shared
            if size >= smallest and (shared <= p.MOST_OVERLAP * unions)[rivals > 0].all():
                accepted.append(at)
                sizes.append(size)
                owner[members[owner[members] == 0]] = len(accepted)
    return votes.nearest(votes.embedding[:, accepted], votes.bandwidth[:, accepted])


def by_seeds(pixels: Embedding, seeds: Embedding) -> np.ndarray:
    """One object for each given pixel. Seeds that land together share their object by distance."""
    from scipy.spatial import KDTree

    centres, places = seeds.votes()[0].centres(0), []
    for one in (seeds, pixels):
        votes, vote = one.votes()
        places.append(np.column_stack([*one.place, (group := votes.nearest(*centres)[vote]) * 1e6]))
    distance, seed = KDTree(places[0]).query(places[1], distance_upper_bound=1e5)
    return np.where((group > 0) & np.isfinite(distance), seed + 1, 0).astype(np.int32)
