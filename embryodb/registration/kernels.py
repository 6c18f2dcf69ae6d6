"""The inner loops of matching, compiled. Nucleus `i` may be the candidate `near[i, k]`."""

import numpy as np
from numba import njit

from embryodb.core.lineage import Floats, Ints


@njit(cache=True, error_model="numpy")
def invert(blocks: Floats) -> tuple[Floats, Floats]:
    """The inverse and the determinant of each 3 x 3 block."""
    inverse, determinant = np.empty(blocks.shape), np.empty(len(blocks))
    for j in range(len(blocks)):
        total = 0.0
        for a in range(3):
            for b in range(3):
                c, d, e, f = (b + 1) % 3, (b + 2) % 3, (a + 1) % 3, (a + 2) % 3
                inverse[j, a, b] = blocks[j, c, e] * blocks[j, d, f] - blocks[j, c, f] * blocks[j, d, e]
            total += blocks[j, 0, a] * inverse[j, a, 0]
        determinant[j] = total
        for a in range(3):
            for b in range(3):
                inverse[j, a, b] /= total
    return inverse, determinant


@njit(cache=True, fastmath=True)
def likeliest(points: Floats, pool: Ints, mean: Floats, precision: Floats, floor: Floats, near: Ints) -> None:
    """Fill `near` with each nucleus's candidates of least `floor` plus squared distance, best first.

    They are chosen from the nucleus's row of `pool` or, if that has no rows, from all.
    """
    last, size = near.shape[1] - 1, pool.shape[1] if len(pool) else len(mean)
    terms = np.empty((10, len(mean)), np.float32)
    for j in range(len(mean)):
        terms[0, j], terms[1, j], terms[2, j], terms[3, j] = mean[j, 0], mean[j, 1], mean[j, 2], floor[j]
        for term, (a, b) in enumerate(((0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2))):
            terms[4 + term, j] = precision[j, a, b] * (1 if a == b else 2)
    t = np.empty((10, size), np.float32) if len(pool) else terms
    cost, least = np.empty(size, np.float32), np.empty(last + 1, np.float32)
    for i in range(len(points)):
        for k in range(size if len(pool) else 0):
            for term in range(10):
                t[term, k] = terms[term, pool[i, k]]
        u, v, w = np.float32(points[i, 0]), np.float32(points[i, 1]), np.float32(points[i, 2])
        for k in range(size):
            x, y, z = u - t[0, k], v - t[1, k], w - t[2, k]
            cost[k] = t[3, k] + x * (x * t[4, k] + y * t[7, k] + z * t[8, k])
            cost[k] += y * (y * t[5, k] + z * t[9, k]) + z * z * t[6, k]
        least[:], near[i] = 1e30, 0
        for k in range(size):
            if cost[k] < least[last]:
                place = last
                while place and least[place - 1] > cost[k]:
                    least[place], near[i, place] = least[place - 1], near[i, place - 1]
                    place -= 1
                least[place], near[i, place] = cost[k], pool[i, k] if len(pool) else k


@njit(cache=True, fastmath=True)
def mahalanobis(points: Floats, near: Ints, mean: Floats, precision: Floats) -> Floats:
    """The squared distance of each nucleus from each of its candidates, in the candidate's metric."""
    squared = np.empty(near.shape)
    for i in range(len(near)):
        for k in range(near.shape[1]):
            j, total = near[i, k], 0.0
            for a in range(3):
                for b in range(3):
                    total += (points[i, a] - mean[j, a]) * precision[j, a, b] * (points[i, b] - mean[j, b])
            squared[i, k] = total
    return squared


@njit(cache=True, fastmath=True)
def pulls(points: Floats, near: Ints, mean: Floats, weight: Floats) -> Floats:
    """For each candidate, the weighted sum of the offsets of nuclei from it."""
    total = np.zeros(mean.shape)
    for i in range(len(near)):
        for k in range(near.shape[1]):
            for a in range(3):
                total[near[i, k], a] += weight[i, k] * (points[i, a] - mean[near[i, k], a])
    return total


@njit(cache=True, error_model="numpy", fastmath=True)
def propagate(
    odds: Floats, near: Ints, mother: Ints, born: Floats, ended: Floats, missed: Floats, rounds: int
) -> tuple[Floats, Floats, float]:
    """Belief propagation over matchings in which a cell and its descendant are never both there.

    Args:
        odds: The likelihood of each pair, over that of the nucleus being spurious.
        mother, born, ended: As in `Template`.
        missed: The probability that a living cell has no nucleus.

    Returns:
        The probability of each pair, that of each cell being alive, and Bethe's log partition function.
    """
    count, cells = len(near), len(mother)
    free, pair, offer = np.empty(near.shape), np.zeros(near.shape), np.empty(near.shape)
    alone, below, whole = np.empty(cells), np.empty(cells), np.empty(cells)
    alive, onward = np.empty(cells), np.empty(cells)
    claim = np.empty(count)
    for i in range(count):
        for k in range(near.shape[1]):
            offer[i, k] = min(odds[i, k], 1.0) / 4
    log_z = 0.0
    for turn in range(rounds):
        for j in range(cells):
            alone[j], below[j] = missed[j], 1.0
        for i in range(count):
            claim[i] = 1.0
            for k in range(near.shape[1]):
                claim[i] += offer[i, k]
            for k in range(near.shape[1]):
                free[i, k] = 1 / max(claim[i] - offer[i, k], 1.0)
                alone[near[i, k]] += odds[i, k] * free[i, k]
        for j in range(cells - 1, -1, -1):
            whole[j] = (1 - ended[j]) * alone[j] + ended[j] * below[j]
            if mother[j] >= 0:
                below[mother[j]] *= whole[j]
        log_z = 0.0
        for j in range(cells):
            tree = 1 - born[j] + born[j] * whole[j]
            reached = onward[mother[j]] if mother[j] >= 0 else born[j] * whole[j] / tree
            alive[j] = reached * (1 - ended[j]) * alone[j] / whole[j]
            onward[j] = max(reached - alive[j], 0.0)
            alone[j] = alive[j] / alone[j]
            if mother[j] < 0 and turn == rounds - 1:
                log_z += np.log(tree)
        for i in range(count):
            for k in range(near.shape[1]):
                share = alone[near[i, k]] * odds[i, k]
                offer[i, k] = share / max(1 - share * free[i, k], 1e-12)
    for i in range(count):
        claim[i], overlap = 1.0, 1.0
        for k in range(near.shape[1]):
            claim[i] += offer[i, k]
            overlap *= 1 + offer[i, k] * free[i, k]
        log_z += np.log(claim[i] / overlap)
        for k in range(near.shape[1]):
            pair[i, k] = offer[i, k] / claim[i]
    return pair, alive, log_z


@njit(cache=True, fastmath=True)
def density_scores(points: Floats, turns: Floats, field: Floats) -> Floats:
    """For each rotation about the middle of a cubic field, the sum of its values at the points."""
    side, values = len(field), field.ravel()
    x, y, z = points[:, 0].copy(), points[:, 1].copy(), points[:, 2].copy()
    scores, place = np.zeros(len(turns)), np.empty(len(points), np.int32)
    for t in range(len(turns)):
        place[:] = 0
        for a in range(3):
            u, v, w = turns[t, 0, a], turns[t, 1, a], turns[t, 2, a]
            for i in range(len(x)):
                along = min(max(x[i] * u + y[i] * v + z[i] * w + side / 2, 0.0), side - 1.0)
                place[i] = place[i] * side + np.int32(along)
        total = 0.0
        for i in range(len(x)):
            total += values[place[i]]
        scores[t] = total
    return scores
