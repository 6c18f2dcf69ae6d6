"""Markov chain Monte Carlo over matchings, compiled.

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

# Calls that are left as calls count references to each array, which takes longer than the moves do.
inlined = njit(cache=True, fastmath=True, error_model="numpy", forceinline=True)


class Options(NamedTuple):
    """What each nucleus may be, as (n, k) arrays."""

    cell: Ints  # -1 for none
    place: Floats  # (n, k, 3): the cell's displacement, if so
    worth: Floats  # the log odds, beside the Gaussian's


class Field(NamedTuple):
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
    slope: Floats  # (3 m,): the precision times `shift`, in single precision


class Touches(NamedTuple):
    """Pairs of nuclei as compressed rows, and the log odds that each adds if its cells touch."""

    starts: Ints
    other: Ints
    worth: Floats
    touching: Floats  # (m + 1, m + 1): 1 for cells that touch; the last is for no cell


@njit(cache=True, fastmath=True, error_model="numpy")
def walk(
    state: State,
    offer: Floats,
    heats: Floats,
    options: Options,
    field: Field,
    families: Families,
    touches: Touches,
    rng: np.random.Generator,
) -> Floats:
    """Take a round of moves at each temperature, and return the share of rounds that each option was held.

    Args:
        offer: The probability with which each option is proposed.
    """
    choice, at, holder, shift, slope = state
    cell, place, worth = options
    who, new, step = np.empty(LONGEST, np.int64), np.empty(LONGEST, np.int64), np.empty((LONGEST, 3))
    held, scratch = np.zeros(cell.shape), np.empty((2, len(holder)))
    for heat in heats:
        for j in range(len(holder)):
            if holder[j] < 0:
                _redraw(field, shift, slope, j, heat, rng)
        for _ in range(TRIES * len(cell)):
            start = int(rng.random() * len(cell))  # not in turn, since the way back starts at the other end
            size = _propose(choice, holder, cell, offer, start, who, new, rng)
            if not size:
                continue
            left, taken = at[start], cell[who[size - 1], new[size - 1]]
            if left == taken:  # a ring, which leaves the same cells vacant
                left = taken = -1
            gain, bias = _exchange(families, holder, left, taken, scratch), 1.0
            if gain < -100:  # the taken cell's mother or daughter is there
                continue
            for s in range(size):
                i, k = who[s], new[s]
                gain += worth[i, k] - worth[i, choice[i]] + _touched(touches, at, i, cell[i, k])
                at[i], bias = cell[i, k], bias * offer[i, choice[i]] / offer[i, k]
                for a in range(3):
                    step[s, a] = place[i, k, a] - shift[at[i], a]
            placed = size - (at[who[size - 1]] < 0)
            gain += _displaced(field, slope, at, who, step, placed, left, taken)
            if rng.random() < bias * np.exp(min(gain / heat, 300.0)):
                for s in range(size):
                    choice[who[s]] = new[s]
                for s in range(placed):
                    holder[at[who[s]]] = who[s]
                    _push(field.precision, shift, slope, at[who[s]], step[s, 0], step[s, 1], step[s, 2])
                if left >= 0:
                    holder[left] = -1
                    _redraw(field, shift, slope, left, heat, rng)
            for s in range(size):
                at[who[s]] = cell[who[s], choice[who[s]]]
        for i in range(len(cell)):
            held[i, choice[i]] += 1 / len(heats)
    return held


@inlined
def _propose(
    choice: Ints,
    holder: Ints,
    cell: Ints,
    offer: Floats,
    i: int,
    who: Ints,
    new: Ints,
    rng: np.random.Generator,
) -> int:
    """Fill `who` and `new` with the nuclei and options of a chain from nucleus `i`. Return its length, or 0."""
    for size in range(LONGEST):
        k, lot = 0, rng.random()
        while lot >= offer[i, k] and k < cell.shape[1] - 1:
            k, lot = k + 1, lot - offer[i, k]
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
def _touched(touches: Touches, at: Ints, i: int, cell: int) -> float:
    """What the log odds of the contacts gain if a nucleus goes to a cell."""
    gain = 0.0
    for pair in range(touches.starts[i], touches.starts[i + 1]):
        other = at[touches.other[pair]]
        gain += touches.worth[pair] * (touches.touching[cell, other] - touches.touching[at[i], other])
    return gain


@inlined
def _displaced(
    field: Field, slope: Floats, at: Ints, who: Ints, step: Floats, size: int, left: int, taken: int
) -> float:
    """What the Gaussian's log density gains by the cells' steps. `left` and `taken` may be -1."""
    precision, root = field
    gain, x, y, z = 0.0, 0.0, 0.0, 0.0
    for s in range(size):
        for a in range(3):
            row = 3 * at[who[s]] + a
            pull = slope[row] + precision[row, row] * step[s, a] / 2
            for earlier in range(s + 1):
                for b in range(3 if earlier < s else a):
                    pull += precision[row, 3 * at[who[earlier]] + b] * step[earlier, b]
            gain -= pull * step[s, a]
            if left >= 0:
                x += precision[row, 3 * left] * step[s, a]
                y += precision[row, 3 * left + 1] * step[s, a]
                z += precision[row, 3 * left + 2] * step[s, a]
    if left >= 0:
        gain += _release(root, left, slope[3 * left] + x, slope[3 * left + 1] + y, slope[3 * left + 2] + z)
    if taken >= 0:
        gain -= _release(root, taken, slope[3 * taken], slope[3 * taken + 1], slope[3 * taken + 2])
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
    return total + 1e-200


@inlined
def _whitened(root: Floats, j: int, x: float, y: float, z: float) -> tuple[float, float, float]:
    u = root[j, 0, 0] * x + root[j, 1, 0] * y + root[j, 2, 0] * z
    return u, root[j, 1, 1] * y + root[j, 2, 1] * z, root[j, 2, 2] * z


@inlined
def _release(root: Floats, j: int, x: float, y: float, z: float) -> float:
    """What the log density gains when a cell with this slope is integrated out."""
    x, y, z = _whitened(root, j, x, y, z)
    return (x * x + y * y + z * z) / 2 + np.log(root[j, 0, 0] * root[j, 1, 1] * root[j, 2, 2])


@inlined
def _redraw(
    field: Field, shift: Floats, slope: Floats, j: int, heat: float, rng: np.random.Generator
) -> None:
    """Draw a cell's displacement, given all the others."""
    root, width = field.root, np.sqrt(heat)
    x, y, z = _whitened(root, j, slope[3 * j], slope[3 * j + 1], slope[3 * j + 2])
    x, y, z = rng.normal(-x, width), rng.normal(-y, width), rng.normal(-z, width)
    w = root[j, 2, 0] * x + root[j, 2, 1] * y + root[j, 2, 2] * z
    _push(field.precision, shift, slope, j, root[j, 0, 0] * x, root[j, 1, 0] * x + root[j, 1, 1] * y, w)


@inlined
def _push(precision: Floats, shift: Floats, slope: Floats, j: int, x: float, y: float, z: float) -> None:
    """Move a cell."""
    shift[j, 0], shift[j, 1], shift[j, 2] = shift[j, 0] + x, shift[j, 1] + y, shift[j, 2] + z
    row, u, v, w = 3 * j, np.float32(x), np.float32(y), np.float32(z)
    for k in range(len(slope)):
        slope[k] += u * precision[row, k] + v * precision[row + 1, k] + w * precision[row + 2, k]
