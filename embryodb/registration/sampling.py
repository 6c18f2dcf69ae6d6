"""Probabilities of matches, by sampling whole matchings under the template's exact covariance.

One fit is too sure of itself, and can leave a row of cells slipped by one. A chain that is heated and cooled
in turn visits the other matchings, each about as often as it is likely.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.spatial import KDTree

from embryodb.core.lineage import Floats, Ints
from embryodb.registration.chains import Families, Field, Options, State, Touches, walk
from embryodb.registration.contacts import contact_odds
from embryodb.registration.fitting import Fit
from embryodb.registration.matching import Matching, consistent

HEAT = 1.35  # at which matchings are counted; above 1, as no model knows all the ways that embryos differ
COOLING, COUNTING = np.linspace(2, HEAT, 20), np.full(20, HEAT)  # the rounds of a cycle
MENDING, CYCLES = 4, 8  # cycles before and after the refit
TAIL = 20  # the squared Mahalanobis distance from which errors are far commoner than a Gaussian's
TILE = 700  # the most nuclei whose probabilities one chain gives
REMOTE = 0.015  # a tile leaves out the cells that are proposed less often, and no kept match is so rare

Fields = Callable[[tuple[int, ...]], Field]


def sampled(fit: Fit, rng: np.random.Generator) -> tuple[Fit, sparse.csr_array]:
    """A fit that is mended by sampling, and the probability of each nucleus being each candidate."""
    fields = lru_cache(1)(partial(_field, fit))
    first = _Sampler(fit, fields).probabilities(rng, MENDING)
    fit = fit.moved_to(fit.model, pair=first.pair).run([0], 3)
    second = _Sampler(fit, fields).probabilities(rng, CYCLES)
    return fit, (MENDING * first.matrix() + CYCLES * second.matrix()) / (MENDING + CYCLES)


class _Sampler:
    """A nucleus's options are its candidates in the fit, and lastly to be no cell."""

    def __init__(self, fit: Fit, fields: Fields):
        template, found, near = fit.template, fit.matching, fit.matching.near
        self.fit, self.fields, self.contacts = fit, fields, contact_odds(fit)
        self.start = consistent(found.matrix(), template.subtree_end)
        self.centre = fit.deformation.shift(fit.pull)[..., 0]
        self.seen = (1 - max(fit.quality.missing, 0.006)) * template.presence
        self.family = np.maximum.accumulate(template.subtree_end)
        expected, prior = template.mean + self.centre, (self.seen / fit.clutter)[near]
        fit.clues.weigh(prior, near)

        # Heavy tails: the Gaussian sees each error drawn in, and the odds bear that map's Jacobian.
        far = found.squared / (TAIL + found.squared)
        drawn = (1 - far) ** 0.25
        place = self.centre[near] + (fit.points[:, None] - expected[near]) * drawn[..., None]
        worth = np.log(prior * drawn**3 * (1 - far / 2) / (2 * np.pi) ** 1.5)
        self.options = Options(_or_none(near, -1), _or_none(place, 0), _or_none(worth, 0))
        odds = prior * fit.spread.density(fit.points, near, expected, template.weight)[0]
        self.offer = _or_none(_balanced(np.sqrt(odds), found, template.weight), 0.01)
        self.guess = np.c_[found.pair, (1 - found.pair.sum(axis=1)).clip(0)]

    def probabilities(self, rng: np.random.Generator, cycles: int) -> Matching:
        held, points = np.empty(self.offer.shape), self.fit.points
        for core in _tiles(points, np.arange(len(points))):
            held[core] = self._run(core, rng, cycles)
        rival = self.offer * (1 - held) + 1e-12
        held += _surprise(self.fit, held)[:, None] * (rival / rival.sum(axis=1, keepdims=True) - held)
        return replace(self.fit.matching, pair=held[:, :-1])

    def _run(self, core: Ints, rng: np.random.Generator, cycles: int) -> Floats:
        """The probabilities of some nuclei's options. Those that hold their candidates are sampled with them."""
        cells = np.arange(len(self.family))
        if len(core) < len(self.start):
            wanted = self.options.cell[core][self.offer[core] + self.guess[core] > REMOTE]
            cells = cells[np.isin(self.family, self.family[wanted[wanted >= 0]])]
        rows = np.union1d(core, np.flatnonzero(np.isin(self.start, cells)))
        slot = np.full(len(self.family) + 1, -1)
        slot[cells] = np.arange(len(cells))
        cell, place, worth = (each[rows] for each in self.options)
        options, field = Options(slot[cell], place, worth), self.fields(tuple(cells))
        model = options, field, self._families(cells, slot), self._touches(rows, cells)

        choice, at = (cell == self.start[rows, None]).argmax(axis=1), slot[self.start[rows]]
        holder, shift, matched = np.full(len(cells), -1), self.centre[cells], np.flatnonzero(at >= 0)
        holder[at[matched]], shift[at[matched]] = matched, place[matched, choice[matched]]
        state = State(choice, at, holder, shift, field.precision @ shift.ravel().astype(np.float32))
        held, usable = np.zeros(cell.shape), (options.cell >= 0) | (cell < 0)
        for cycle in range(cycles):  # what has been held is proposed more often
            offer = (self.offer[rows] + 0.4 * (self.guess[rows] + held) / (cycle + 1)) * usable
            offer /= offer.sum(axis=1, keepdims=True)
            walk(state, offer, COOLING, *model, rng)
            held += walk(state, offer, COUNTING, *model, rng)
        return held[np.isin(rows, core)] / cycles

    def _families(self, cells: Ints, slot: Ints) -> Families:
        template, family = self.fit.template, self.family[cells]
        return Families(
            slot[template.mother[cells]],
            template.born[cells],
            template.ended[cells],
            1 - self.seen[cells],
            np.searchsorted(family, family),
            np.searchsorted(family, family, "right"),
        )

    def _touches(self, rows: Ints, cells: Ints) -> Touches:
        ours, theirs = self.contacts[rows][:, rows], self.fit.template.contacts
        touching = np.zeros((0, 0)) if theirs is None else theirs[cells][:, cells].toarray()
        return Touches(ours.indptr.astype(int), ours.indices.astype(int), ours.data, np.pad(touching, (0, 1)))


def _field(fit: Fit, cells: tuple[int, ...]) -> Field:
    each, narrow = np.arange(len(cells)), 0.9  # the heavy tails make up the rest
    covariance = fit.model.covariance(np.array(cells), narrow * fit.quality.bend, narrow * fit.quality.noise)
    root = lapack.spotrf(covariance.T, lower=True, overwrite_a=True)[0]
    half = lapack.spotri(root, lower=True, overwrite_c=True)[0]
    precision = np.add(half, half.T, order="C")
    np.fill_diagonal(precision, half.diagonal())
    own = precision.reshape(len(cells), 3, -1, 3)[each, :, each].astype(float)
    return Field(precision, np.linalg.cholesky(np.linalg.inv(own)))


def _surprise(fit: Fit, held: Floats) -> Floats:
    """The chance that a nucleus is not what the chain found, because the model or the search is wrong there.

    It grows with the doubt around the nucleus, and as the whole fit sinks to that of an unrelated cloud. Doubt
    in spite of small errors means a packing so regular that wrong matchings fit as tightly as the true one.
    """
    doubt = held[:, :-1].sum(axis=1) - held[:, :-1].max(axis=1)
    around = KDTree(fit.points).query(fit.points, range(2, min(13, len(held)) + 1))[1]
    regular = np.clip(1.15 / fit.quality.noise - 1.25, 0, 1.4)
    abnormal = max(0.2 - fit.gain, 0) / 2
    chance = np.minimum(0.003 + 0.15 * doubt[around].mean(axis=1) + regular * doubt.mean() + abnormal, 0.35)
    chance[fit.nuclei.landmarks[:, 0]] = 0
    return chance


def _or_none(values: np.ndarray, value: float) -> np.ndarray:
    return np.concatenate([values, np.full_like(values[:, :1], value)], axis=1)


def _balanced(offer: Floats, found: Matching, weight: Floats) -> Floats:
    """Each nucleus's shares, scaled so that no cell is asked for much more often than it can be had."""
    room = np.maximum(found.by_cell(found.pair), weight**0.7)
    for _ in range(3):
        offer = offer / offer.sum(axis=1, keepdims=True)
        offer *= (room / found.by_cell(offer).clip(1e-9)).clip(max=2)[found.near]
    return offer / offer.sum(axis=1, keepdims=True)


def _tiles(points: Floats, rows: Ints) -> list[Ints]:
    """The rows in compact groups, each ascending, so that time and memory grow no faster than the cloud."""
    if len(rows) <= TILE:
        return [np.sort(rows)]
    own = points[rows]
    order = rows[np.argsort(own[:, np.ptp(own, axis=0).argmax()])]
    return [tile for half in np.array_split(order, 2) for tile in _tiles(points, half)]
