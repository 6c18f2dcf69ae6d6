"""Probabilities of matches, by Markov chain Monte Carlo over whole matchings under the exact covariance.

One fit is too sure of itself, and can leave a row of cells slipped by one. A chain that is annealed again and
again visits the other matchings, each about as often as it is likely.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from embryodb.core.arrays import ranks
from embryodb.core.lineage import Floats, Ints
from embryodb.core.parallel import stream
from embryodb.core.point_cloud import nearest_neighbours
from embryodb.core.statistics import logistic_regression
from embryodb.registration import parameters as tuned
from embryodb.registration.belief_propagation import EPSILON, Matching, consistent
from embryodb.registration.diagnostics import model_error
from embryodb.registration.ejection_chains import ContactOdds, Families, Gaussian, Options, State, run_chain
from embryodb.registration.expectation_propagation import Fit

Gaussians = Callable[[tuple[int, ...]], Gaussian]


def sampled(fit: Fit, rng: np.random.Generator) -> tuple[Fit, sparse.csr_array]:
    """A fit that is mended by sampling, and the probability of each nucleus being each candidate."""
    gaussians, early, late = lru_cache(1)(partial(_gaussian, fit)), tuned.BURN_IN_CYCLES, tuned.CYCLES
    first = _Sampler(fit, gaussians).probabilities(rng, early)
    fit = fit.moved_to(fit.model, pair=first.pair).run([0], tuned.FULL_SETTLING)
    second = _Sampler(fit, gaussians).probabilities(rng, late)
    return fit, (early * first.matrix() + late * second.matrix()) / (early + late)


class _Sampler:
    """A nucleus's options are its candidates in the fit, and lastly to be no cell."""

    def __init__(self, fit: Fit, gaussians: Gaussians):
        template, found, near = fit.template, fit.matching, fit.matching.near
        self.fit, self.gaussians, self.contacts = fit, gaussians, contact_odds(fit)
        self.start = consistent(found.matrix(), template.subtree_end)
        self.centre = fit.expected - template.mean
        missing = max(fit.hyper.missing, tuned.LEAST_MISSING)
        self.missed, self.family = fit.missed(missing), np.maximum.accumulate(template.subtree_end)
        prior = ((1 - missing) * template.presence / fit.clutter)[near]
        fit.landmarks.weigh(prior, near)

        # Heavy tails: the Gaussian sees each error drawn in, and the odds bear that map's Jacobian.
        far = found.squared / (tuned.HEAVY_TAIL + found.squared)
        drawn = np.sqrt(np.sqrt(1 - far))
        displacement = self.centre[near] + (fit.points[:, None] - fit.expected[near]) * drawn[..., None]
        log_odds = np.log(prior * drawn**3 * (1 - far / 2) / np.sqrt(2 * np.pi) ** 3)
        self.options = Options(_or_none(near, -1), _or_none(displacement, 0), _or_none(log_odds, 0))
        odds = prior * fit.predictive.density(fit.points, near, fit.expected, template.weight)[0]
        self.proposal = _or_none(_balanced(np.sqrt(odds), found, template.weight), tuned.PROPOSE_NONE)
        self.estimate = np.c_[found.pair, (1 - found.pair.sum(axis=1)).clip(0)]

    def probabilities(self, rng: np.random.Generator, cycles: int) -> Matching:
        held, points = np.empty(self.proposal.shape), self.fit.points
        rows: Ints = np.arange(len(points))
        tiles = _tiles(points, rows) if len(points) > tuned.UNTILED else [rows]
        each = stream(lambda tile: self._run(*tile, cycles), zip(tiles, rng.spawn(len(tiles)), strict=True))
        held[np.concatenate(tiles)] = np.concatenate(list(each))
        rival = self.proposal * (1 - held) + EPSILON
        error = model_error(self.fit, held[:, :-1])
        held += error[:, None] * (rival / rival.sum(axis=1, keepdims=True) - held)
        return replace(self.fit.matching, pair=held[:, :-1])

    def _run(self, core: Ints, rng: np.random.Generator, cycles: int) -> Floats:
        """The probabilities of some nuclei's options. Those that hold their candidates are sampled with them."""
        cells = np.arange(len(self.family))
        if len(core) < len(self.start):
            wanted = self.options.cell[core][self.proposal[core] + self.estimate[core] > tuned.REMOTE]
            cells = cells[np.isin(self.family, self.family[wanted[wanted >= 0]])]
        rows = np.union1d(core, np.flatnonzero(np.isin(self.start, cells)))
        slot = np.full(len(self.family) + 1, -1)
        slot[cells] = np.arange(len(cells))
        cell, displacement, log_odds = (each[rows] for each in self.options)
        options, gaussian = Options(slot[cell], displacement, log_odds), self.gaussians(tuple(cells.tolist()))
        model = options, gaussian, self._families(cells, slot), self._contacts(rows, cells)

        choice, at = (cell == self.start[rows, None]).argmax(axis=1), slot[self.start[rows]]
        holder, shift, matched = np.full(len(cells), -1), self.centre[cells], np.flatnonzero(at >= 0)
        holder[at[matched]], shift[at[matched]] = matched, displacement[matched, choice[matched]]
        state = State(choice, at, holder, shift, gaussian.precision @ shift.ravel().astype(np.float32))
        held, usable = np.zeros(cell.shape), (options.cell >= 0) | (cell < 0)
        annealing = np.linspace(tuned.HOTTEST, tuned.TEMPERATURE, tuned.ROUNDS)
        for cycle in range(cycles):  # what has been held is proposed more often
            so_far = (self.estimate[rows] + held) / (cycle + 1)
            proposal = (self.proposal[rows] + tuned.PROPOSE_HELD * so_far) * usable
            proposal /= proposal.sum(axis=1, keepdims=True)
            run_chain(state, proposal, annealing, *model, rng)
            held += run_chain(state, proposal, np.full(tuned.ROUNDS, tuned.TEMPERATURE), *model, rng)
        return held[np.isin(rows, core)] / cycles

    def _families(self, cells: Ints, slot: Ints) -> Families:
        template, family = self.fit.template, self.family[cells]
        return Families(
            slot[template.mother[cells]],
            template.born[cells],
            template.ended[cells],
            self.missed[cells],
            np.searchsorted(family, family),
            np.searchsorted(family, family, "right"),
        )

    def _contacts(self, rows: Ints, cells: Ints) -> ContactOdds:
        ours, theirs = self.contacts[rows][:, rows], self.fit.template.contacts
        touching = np.pad(np.zeros((0, 0)) if theirs is None else theirs[cells][:, cells].toarray(), (0, 1))
        return ContactOdds(ours.indptr.astype(int), ours.indices.astype(int), ours.data, touching)


def contact_odds(fit: Fit) -> sparse.csr_array:
    """For pairs of nuclei, the log odds that they add to a matching in which their cells touch.

    Near nuclei mostly touch whatever cells they are, and counting that would count positions twice. So a
    logistic regression finds, from the fit, how much more often they do if their cells touch in the target.
    """
    count, theirs, ours, points = (
        len(fit.points),
        fit.template.contacts,
        fit.cloud.contacts,
        fit.cloud.position,
    )
    if theirs is None or ours is None or not len(ours):
        return sparse.csr_array((count, count))
    near = nearest_neighbours(points, min(tuned.CONTACT_NEIGHBOURS, count - 1))[1]
    ends = np.c_[np.repeat(np.arange(count), near.shape[1]), near.ravel()]
    pairs, seen = np.unique(np.sort(np.r_[ours, ends], axis=1), axis=0, return_index=True)
    touch, both = seen < len(ours), (pairs.T.ravel(), pairs.T[::-1].ravel())
    apart = np.linalg.norm(points[pairs[:, 0]] - points[pairs[:, 1]], axis=1)
    rank = np.sort(ranks(both[0], -np.tile(apart, 2)).reshape(2, -1), axis=0) + tuned.CONTACT_RANK_OFFSET
    matched = fit.matching.matrix()
    expected = ((matched @ theirs)[pairs[:, 0]] * matched[pairs[:, 1]]).sum(axis=1)
    design = np.c_[np.ones(len(pairs)), *np.log(rank), np.log(apart / np.median(apart)), expected]
    weights = logistic_regression(design, touch, np.array(tuned.CONTACT_PRECISIONS))
    base, extra = design[:, :-1] @ weights[:-1], max(weights[-1], 0)
    odds = extra * touch - np.logaddexp(0, base + extra) + np.logaddexp(0, base)
    return sparse.csr_array((np.tile(odds, 2), both), (count, count))


def _gaussian(fit: Fit, cells: tuple[int, ...]) -> Gaussian:
    each, scales = np.arange(len(cells)), (fit.hyper.joint_scale, fit.hyper.own_scale)
    covariance = fit.model.covariance(np.array(cells), *(tuned.NARROWING * scale for scale in scales))
    root = lapack.spotrf(covariance.T, lower=True, overwrite_a=True)[0]
    half = lapack.spotri(root, lower=True, overwrite_c=True)[0]
    precision = np.add(half, half.T, order="C")
    np.fill_diagonal(precision, half.diagonal())
    own = precision.reshape(len(cells), 3, -1, 3)[each, :, each].astype(float)
    return Gaussian(precision, np.linalg.cholesky(np.linalg.inv(own)))


def _or_none(values: np.ndarray, value: float) -> np.ndarray:
    return np.concatenate([values, np.full_like(values[:, :1], value)], axis=1)


def _balanced(proposal: Floats, found: Matching, weight: Floats) -> Floats:
    """Each nucleus's shares, scaled (after Sinkhorn) so that no cell is proposed far more than it can be had."""
    capacity = np.maximum(found.by_cell(found.pair), weight**tuned.PROPOSAL_EXPONENT)
    for _ in range(3):
        proposal = proposal / proposal.sum(axis=1, keepdims=True)
        proposal *= (capacity / found.by_cell(proposal).clip(EPSILON)).clip(max=2)[found.near]
    return proposal / proposal.sum(axis=1, keepdims=True)


def _tiles(points: Floats, rows: Ints) -> list[Ints]:
    """The rows in compact groups, each ascending, so that time and memory grow no faster than the cloud."""
    if len(rows) <= tuned.TILE:
        return [np.sort(rows)]
    own = points[rows]
    order = rows[np.argsort(own[:, np.ptp(own, axis=0).argmax()])]
    return [tile for half in np.array_split(order, 2) for tile in _tiles(points, half)]
