"""The Metropolis-Hastings moves of the MCMC sampler, compiled.

A move is an ejection chain (after Glover): a nucleus takes another cell, whose nucleus takes another, until
one takes a vacant cell or none. It is judged by the joint Gaussian of all the cells' displacements. A vacant
cell has a displacement too, which is integrated out when it is taken and drawn afresh when it is left.
"""

from math import cos, exp, log, pi, sqrt
from typing import NamedTuple

import numpy as np

from embryodb.core.lineage import Floats, Ints
from embryodb.registration.belief_propagation import compiled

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
    """Room for an ejection chain."""

    who: Ints  # its nuclei
    new: Ints  # the options that they take
    old: Ints  # the cells that they had
    step: Floats  # (k, 3): how far their new cells move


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
        for j in range(start, stop):
            scratch[0, j] = scratch[1, j] = (
                1.0  # the daughters' probability, and 1 while no descendant is held
            )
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
