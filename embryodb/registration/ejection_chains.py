"""The Metropolis-Hastings moves of the MCMC sampler, compiled.

A move is an ejection chain (after Glover): a nucleus takes another cell, whose nucleus takes another, until
one takes a vacant cell or none. It is judged by the joint Gaussian of all the cells' displacements. A vacant
cell has a displacement too, which is integrated out when it is taken and drawn afresh when it is left.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from embryodb.core.lineage import Floats, Ints

LONGEST = 12  # nuclei in a move
TRIES = 10  # moves in a round, for each nucleus
IMPOSSIBLE, CERTAIN, TINY = -100.0, 300.0, 1e-200  # log odds that need no draw, and a probability for zero

# Calls that are left as calls count references to each array, which takes longer than the moves do.
inlined = njit(cache=True, fastmath=True, error_model="numpy", forceinline=True)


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


@njit(cache=True, fastmath=True, error_model="numpy")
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
    choice, at, holder, shift, gradient = state
    cell, displacement, log_odds = options
    who, new, step = np.empty(LONGEST, np.int64), np.empty(LONGEST, np.int64), np.empty((LONGEST, 3))
    held, scratch = np.zeros(cell.shape), np.empty((2, len(holder)))
    for temperature in temperatures:
        for j in range(len(holder)):
            if holder[j] < 0:
                _redraw(gaussian, shift, gradient, j, temperature, rng)
        for _ in range(TRIES * len(cell)):
            start = int(rng.random() * len(cell))  # not in turn, since the way back starts at the other end
            size = _propose(choice, holder, cell, proposal, start, who, new, rng)
            if not size:
                continue
            left, taken = at[start], cell[who[size - 1], new[size - 1]]
            if left == taken:  # a ring, which leaves the same cells vacant
                left = taken = -1
            gain, hastings = _exchange(families, holder, left, taken, scratch), 1.0
            if gain < IMPOSSIBLE:  # the taken cell's mother or daughter is there
                continue
            for s in range(size):
                i, k = who[s], new[s]
                gain += log_odds[i, k] - log_odds[i, choice[i]] + _touched(contacts, at, i, cell[i, k])
                at[i], hastings = cell[i, k], hastings * proposal[i, choice[i]] / proposal[i, k]
                for a in range(3):
                    step[s, a] = displacement[i, k, a] - shift[at[i], a]
            placed = size - (at[who[size - 1]] < 0)
            gain += _displaced(gaussian, gradient, at, who, step, placed, left, taken)
            if rng.random() < hastings * np.exp(min(gain / temperature, CERTAIN)):
                for s in range(size):
                    choice[who[s]] = new[s]
                for s in range(placed):
                    holder[at[who[s]]] = who[s]
                    _push(gaussian.precision, shift, gradient, at[who[s]], step[s, 0], step[s, 1], step[s, 2])
                if left >= 0:
                    holder[left] = -1
                    _redraw(gaussian, shift, gradient, left, temperature, rng)
            for s in range(size):
                at[who[s]] = cell[who[s], choice[who[s]]]
        for i in range(len(cell)):
            held[i, choice[i]] += 1 / len(temperatures)
    return held


@inlined
def _propose(
    choice: Ints,
    holder: Ints,
    cell: Ints,
    proposal: Floats,
    i: int,
    who: Ints,
    new: Ints,
    rng: np.random.Generator,
) -> int:
    """Fill `who` and `new` with the nuclei and options of a chain from nucleus `i`. Return its length, or 0."""
    for size in range(LONGEST):
        k, draw = 0, rng.random()
        while draw >= proposal[i, k] and k < cell.shape[1] - 1:
            k, draw = k + 1, draw - proposal[i, k]
        if k == choice[i]:
            return 0
        who[size], new[size] = i, k
        i = holder[cell[i, k]] if cell[i, k] >= 0 else -1
        if i < 0 or i == who[0]:
            return size + 1
        for earlier in range(size):
            if who[earlier] == i:
                return 0
    return 0


@inlined
def _touched(contacts: ContactOdds, at: Ints, i: int, cell: int) -> float:
    """What the log odds of the contacts gain if a nucleus goes to a cell."""
    gain = 0.0
    for pair in range(contacts.starts[i], contacts.starts[i + 1]):
        other = at[contacts.other[pair]]
        gain += contacts.log_odds[pair] * (contacts.touching[cell, other] - contacts.touching[at[i], other])
    return gain


@inlined
def _displaced(
    gaussian: Gaussian, gradient: Floats, at: Ints, who: Ints, step: Floats, size: int, left: int, taken: int
) -> float:
    """What the Gaussian's log density gains by the cells' steps. `left` and `taken` may be -1."""
    precision, root = gaussian
    gain, x, y, z = 0.0, 0.0, 0.0, 0.0
    for s in range(size):
        for a in range(3):
            row = 3 * at[who[s]] + a
            pull = gradient[row] + precision[row, row] * step[s, a] / 2
            for earlier in range(s + 1):
                for b in range(3 if earlier < s else a):
                    pull += precision[row, 3 * at[who[earlier]] + b] * step[earlier, b]
            gain -= pull * step[s, a]
            if left >= 0:
                x += precision[row, 3 * left] * step[s, a]
                y += precision[row, 3 * left + 1] * step[s, a]
                z += precision[row, 3 * left + 2] * step[s, a]
    if left >= 0:
        gain += _release(
            root, left, gradient[3 * left] + x, gradient[3 * left + 1] + y, gradient[3 * left + 2] + z
        )
    if taken >= 0:
        gain -= _release(root, taken, gradient[3 * taken], gradient[3 * taken + 1], gradient[3 * taken + 2])
    return gain


@inlined
def _exchange(families: Families, holder: Ints, left: int, taken: int, scratch: Floats) -> float:
    """What the log prior gains if one cell is left and another is taken. Either may be -1."""
    ratio, nucleus = 1.0, holder[left]
    for turn in range(2):
        if (cell := taken if turn else left) >= 0:
            ratio /= _prior(families, holder, cell, scratch)
            holder[cell] = turn - 1
            ratio *= _prior(families, holder, cell, scratch)
    if taken >= 0:
        holder[taken] = -1
    if left >= 0:
        holder[left] = nucleus
    return np.log(ratio)


@inlined
def _prior(families: Families, holder: Ints, cell: int, scratch: Floats) -> float:
    """The probability that, of a cell's relatives, just those with a holder are there and seen."""
    mother, born, ended, missed, first, last = families
    total = 1.0
    for j in range(first[cell], last[cell]):
        scratch[0, j] = scratch[1, j] = 1  # the daughters' probability, and 1 while no descendant is held
    for j in range(last[cell] - 1, first[cell] - 1, -1):
        whole, vacant = (1 - ended[j]) * scratch[1, j], holder[j] < 0
        if vacant:
            whole = whole * missed[j] + ended[j] * scratch[0, j]
        if mother[j] >= 0:
            scratch[0, mother[j]] *= whole
            scratch[1, mother[j]] *= scratch[1, j] * vacant
        else:
            total *= born[j] * whole + (1 - born[j]) * scratch[1, j] * vacant
    return total + TINY


@inlined
def _whitened(root: Floats, j: int, x: float, y: float, z: float) -> tuple[float, float, float]:
    u = root[j, 0, 0] * x + root[j, 1, 0] * y + root[j, 2, 0] * z
    return u, root[j, 1, 1] * y + root[j, 2, 1] * z, root[j, 2, 2] * z


@inlined
def _release(root: Floats, j: int, x: float, y: float, z: float) -> float:
    """What the log density gains when a cell with this gradient is integrated out."""
    x, y, z = _whitened(root, j, x, y, z)
    return (x * x + y * y + z * z) / 2 + np.log(root[j, 0, 0] * root[j, 1, 1] * root[j, 2, 2])


@inlined
def _redraw(
    gaussian: Gaussian, shift: Floats, gradient: Floats, j: int, temperature: float, rng: np.random.Generator
) -> None:
    """Draw a cell's displacement, given all the others."""
    root, width = gaussian.root, np.sqrt(temperature)
    x, y, z = _whitened(root, j, gradient[3 * j], gradient[3 * j + 1], gradient[3 * j + 2])
    x, y, z = rng.normal(-x, width), rng.normal(-y, width), rng.normal(-z, width)
    w = root[j, 2, 0] * x + root[j, 2, 1] * y + root[j, 2, 2] * z
    _push(gaussian.precision, shift, gradient, j, root[j, 0, 0] * x, root[j, 1, 0] * x + root[j, 1, 1] * y, w)


@inlined
def _push(precision: Floats, shift: Floats, gradient: Floats, j: int, x: float, y: float, z: float) -> None:
    """Move a cell."""
    shift[j, 0], shift[j, 1], shift[j, 2] = shift[j, 0] + x, shift[j, 1] + y, shift[j, 2] + z
    row, u, v, w = 3 * j, np.float32(x), np.float32(y), np.float32(z)
    for k in range(len(gradient)):
        gradient[k] += u * precision[row, k] + v * precision[row + 1, k] + w * precision[row + 2, k]
