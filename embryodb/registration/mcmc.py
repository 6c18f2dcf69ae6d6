"""Probabilities of matches, by Markov chain Monte Carlo over whole matchings under the exact covariance.

One fit is too sure of itself, and can leave a row of cells slipped by one. A chain that is annealed again and
again visits the other matchings, each about as often as it is likely.

A Metropolis-Hastings move is an ejection chain (after Glover): a nucleus takes another cell, whose nucleus takes
another, until one takes a vacant cell or none. It is judged by the joint Gaussian of all the cells' displacements. A
vacant cell has a displacement too, which is integrated out when it is taken and drawn afresh when it is left.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from math import cos, exp, log, pi, sqrt
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from embryodb.core.arrays import Floats, Ints, ranks
from embryodb.core.neighbours import nearest_neighbours
from embryodb.core.parallel import stream
from embryodb.core.statistics import logistic_regression
from embryodb.registration import parameters as tuned
from embryodb.registration.belief_propagation import EPSILON, Matching, compiled, consistent
from embryodb.registration.diagnostics import model_error
from embryodb.registration.expectation_propagation import Fit

LONGEST = 12  # nuclei in a move
DRAWS = LONGEST + 8  # the most random numbers that a move takes
TRIES = 10  # moves in a round, for each nucleus
IMPOSSIBLE, CERTAIN, TINY = -100.0, 300.0, 1e-200  # log odds that need no draw, and a probability for zero

# Each is called from one place, and so is compiled once, as part of the chain.
inlined = compiled(inline="always")


class Options(NamedTuple):
    """What each nucleus may be, as (n, k) arrays."""

    cell: Ints  # -1 for none
    displacement: Floats  # (n, k, 3): the cell's displacement, if so
    log_odds: Floats  # the log odds, beside the Gaussian's


class Gaussian(NamedTuple):
    """The Gaussian of the cells' displacements."""

    precision: Floats  # (3 m, 3 m)
    root: Floats  # (m, 3, 3): the Cholesky factor of each cell's covariance, given all the others


class Families(NamedTuple):
    """Which cells can be there together. The first three are as in `Template`."""

    mother: Ints
    born: Floats
    ended: Floats
    missed: Floats  # the probability that a living cell has no nucleus
    first: Ints  # the range of cells that holds each one's relatives
    last: Ints


class State(NamedTuple):
    """A matching and the cells' displacements, in the forms that moves need."""

    choice: Ints  # each nucleus's option
    at: Ints  # and its cell, or -1
    holder: Ints  # each cell's nucleus, or -1
    shift: Floats  # (m, 3)
    gradient: Floats  # (3 m,): the precision times `shift`, in single precision


class ContactOdds(NamedTuple):
    """Pairs of nuclei as compressed rows, and the log odds that each adds if its cells touch."""

    starts: Ints
    other: Ints
    log_odds: Floats
    touching: Floats  # (m + 1, m + 1): 1 for cells that touch; the last is for no cell


class Move(NamedTuple):
    """Scratch space for an ejection chain."""

    who: Ints  # its nuclei
    new: Ints  # the options that they take
    old: Ints  # the cells that they had
    step: Floats  # (k, 3): how far their new cells move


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
        annealing, square = np.linspace(tuned.HOTTEST, tuned.TEMPERATURE, tuned.ROUNDS), 0.0
        for done in range(1, cycles + 1):  # what has been held is proposed more often
            so_far = (self.estimate[rows] + held) / done
            proposal = (self.proposal[rows] + tuned.PROPOSE_HELD * so_far) * usable
            proposal /= proposal.sum(axis=1, keepdims=True)
            run_chain(state, proposal, annealing, *model, rng)
            shares = run_chain(state, proposal, np.full(tuned.ROUNDS, tuned.TEMPERATURE), *model, rng)
            held, square = held + shares, square + (shares**2).sum()
            scatter = (square - (held**2).sum() / done) / len(rows)  # between cycles, as in batch means
            if scatter < tuned.SAMPLING_ERROR**2 * done * (done - 1) and done > 1:
                break
        return held[np.isin(rows, core)] / done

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
    count = len(fit.points)
    theirs = fit.template.contacts
    ours = fit.cloud.contacts
    points = fit.cloud.position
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


def run_chain(
    state: State,
    proposal: Floats,
    temperatures: Floats,
    options: Options,
    gaussian: Gaussian,
    families: Families,
    contacts: ContactOdds,
    rng: np.random.Generator,
) -> Floats:
    """Take a round of moves at each temperature, and return the share of rounds that each option was held.

    Args:
        proposal: The probability with which each option is proposed.
    """
    held, scratch = np.zeros(options.cell.shape), np.empty((2, len(state.holder)))
    who, new, old = np.empty((3, LONGEST + 1), int)
    move = Move(who, new, old, np.empty((LONGEST + 1, 3)))
    model = options, gaussian, families, contacts
    _run(state, proposal, temperatures, *model, move, scratch, held, int(rng.integers(2**62)))
    return held / len(temperatures)


@compiled
def _run(
    state: State, proposal: Floats, temperatures: Floats, options: Options, gaussian: Gaussian, families: Families,
    contacts: ContactOdds, move: Move, scratch: Floats, held: Floats, draw: int,
) -> None:  # fmt: skip
    choice, at, holder, shift, gradient = state
    cell, displacement, log_odds = options
    who, new, old, step = move
    count = len(cell)
    for number in range(len(temperatures)):
        temperature = temperatures[number]
        for turn in range(-len(holder), TRIES * count):  # first the vacant cells are drawn afresh
            draw += DRAWS
            size, placed = 0, 0
            if turn < 0:
                left = ~turn if holder[~turn] < 0 else -1
            else:
                size = _propose(choice, holder, cell, proposal, who, new, draw)
                if not size:
                    continue
                left, taken = at[who[0]], cell[who[size - 1], new[size - 1]]
                placed = size - (taken < 0)
                if left == taken:  # a ring, which leaves the same cells vacant
                    left = taken = -1
                gain, hastings = _exchange(families, holder, left, taken, scratch), 1.0
                if gain < IMPOSSIBLE:  # the taken cell's mother or daughter is there
                    continue
                for s in range(size):
                    i, k = who[s], new[s]
                    j, was = cell[i, k], choice[i]
                    gain += log_odds[i, k] - log_odds[i, was] + _touched(contacts, at, i, j)
                    hastings *= proposal[i, was] / proposal[i, k]
                    old[s] = at[i]
                    at[i] = j
                    for a in range(3):
                        step[s, a] = displacement[i, k, a] - shift[j, a]
                gain += _displaced(gaussian, gradient, at, who, step, placed, left, taken)
                accepted = _uniform(draw + LONGEST + 1) < hastings * exp(min(gain / temperature, CERTAIN))
                for s in range(size):
                    if accepted:
                        choice[who[s]] = new[s]
                    else:
                        at[who[s]] = old[s]
                if not accepted:
                    continue
            for s in range(placed + (left >= 0)):
                if s < placed:
                    j, i = at[who[s]], who[s]
                else:
                    j, i = left, -1
                    _redraw(gaussian.root, gradient, j, temperature, step, s, draw + LONGEST + 2)
                holder[j] = i
                _push(gaussian.precision, shift, gradient, j, step, s)
        for i in range(count):
            held[i, choice[i]] += 1


@compiled(no_cpython_wrapper=True)
def _uniform(draw: int) -> float:
    """The random number in (0, 1) that a counter stands for (SplitMix64)."""
    bits = np.uint64(draw) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return float(np.int64(bits >> np.uint64(12)) + 0.5) / 2**52


@inlined
def _propose(
    choice: Ints, holder: Ints, cell: Ints, proposal: Floats, who: Ints, new: Ints, draw: int
) -> int:
    """Fill `who` and `new` with the nuclei and options of a chain. Return its length, or 0."""
    i = first = int(_uniform(draw) * len(cell))  # not in turn, since the way back starts at the other end
    for size in range(LONGEST):
        k, rest = 0, _uniform(draw + 1 + size)
        while rest >= proposal[i, k] and k < cell.shape[1] - 1:
            k, rest = k + 1, rest - proposal[i, k]
        if k == choice[i]:
            return 0
        who[size] = i
        new[size] = k
        j = cell[i, k]
        i = holder[j] if j >= 0 else -1
        if i < 0 or i == first:
            return size + 1
        for earlier in range(size):
            if who[earlier] == i:
                return 0
    return 0


@inlined
def _touched(contacts: ContactOdds, at: Ints, i: int, cell: int) -> float:
    """What the log odds of the contacts gain if a nucleus goes to a cell."""
    starts, others, log_odds, touching = contacts
    gain = 0.0
    for pair in range(starts[i], starts[i + 1]):
        other = at[others[pair]]
        gain += log_odds[pair] * (touching[cell, other] - touching[at[i], other])
    return gain


@inlined
def _displaced(
    gaussian: Gaussian, gradient: Floats, at: Ints, who: Ints, step: Floats, size: int, left: int, taken: int
) -> float:
    """What the Gaussian's log density gains by the cells' steps. `left` and `taken` may be -1."""
    precision, root = gaussian
    gain = 0.0
    for s in range(size + 2):  # the last two are the cell that is integrated out, and the one that was
        j = at[who[s]] if s < size else left if s == size else taken
        if j < 0:
            continue
        x, y, z = 0.0, 0.0, 0.0
        for a in range(3):
            pull = float(gradient[3 * j + a])
            for earlier in range(s + 1 if s < size else size if s == size else 0):
                column, share = 3 * at[who[earlier]], 0.5 if earlier == s else 1.0
                for b in range(3):
                    pull += share * precision[3 * j + a, column + b] * step[earlier, b]
            if s < size:
                gain -= pull * step[s, a]
            x, y, z = x + root[j, a, 0] * pull, y + root[j, a, 1] * pull, z + root[j, a, 2] * pull
        if s >= size:
            released = (x * x + y * y + z * z) / 2 + log(root[j, 0, 0] * root[j, 1, 1] * root[j, 2, 2])
            gain += released if s == size else -released
    return gain


@inlined
def _exchange(families: Families, holder: Ints, left: int, taken: int, scratch: Floats) -> float:
    """What the log prior gains if one cell is left and another is taken. Either may be -1.

    A family's prior is the probability that just those with a holder are there and seen.
    """
    mother, born, ended, missed, first, last = families
    ratio = 1.0
    for turn in range(4):  # the family of each, before and after
        cell = left if turn < 2 else taken
        if cell < 0:
            continue
        start, stop, prior = first[cell], last[cell], 1.0
        for j in range(start, stop):  # the daughters' probability, and 1 while no descendant is held
            scratch[0, j] = scratch[1, j] = 1.0
        for j in range(stop - 1, start - 1, -1):
            vacant = (holder[j] < 0 or (j == left and turn > 0)) and not (j == taken and turn == 3)
            clear, above = scratch[1, j], mother[j]
            whole = (1 - ended[j]) * clear
            if vacant:
                whole = whole * missed[j] + ended[j] * scratch[0, j]
            if above >= 0:
                scratch[0, above] *= whole
                scratch[1, above] *= clear * vacant
            else:
                prior *= born[j] * whole + (1 - born[j]) * clear * vacant
        ratio = ratio * (prior + TINY) if turn % 2 else ratio / (prior + TINY)
    return log(ratio)


@inlined
def _redraw(
    root: Floats, gradient: Floats, j: int, temperature: float, step: Floats, s: int, draw: int
) -> None:
    """Make `step[s]` a draw of a cell's displacement, given all the others. The noise is Box and Muller's."""
    for a in range(3):
        step[s, a] = 0.0
    for b in range(3):
        white = sqrt(-2 * temperature * log(_uniform(draw + b))) * cos(2 * pi * _uniform(draw + 3 + b))
        for a in range(3):
            white -= root[j, a, b] * gradient[3 * j + a]
        for a in range(3):
            step[s, a] += root[j, a, b] * white


@inlined
def _push(precision: Floats, shift: Floats, gradient: Floats, j: int, step: Floats, s: int) -> None:
    """Move a cell by `step[s]`."""
    for a in range(3):
        shift[j, a] += step[s, a]
    row, u, v, w = 3 * j, np.float32(step[s, 0]), np.float32(step[s, 1]), np.float32(step[s, 2])
    for k in range(len(gradient)):
        gradient[k] += u * precision[row, k] + v * precision[row + 1, k] + w * precision[row + 2, k]
