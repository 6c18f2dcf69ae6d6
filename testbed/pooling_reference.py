"""Plain ways to match two trees, against which the real one is tested and measured."""

from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from embryodb.core.forest import climb
from embryodb.core.geometry import cosines, principal_pose
from embryodb.pooling.pose_search import posed, refit
from embryodb.pooling.repair import repair
from embryodb.pooling.time import warp_by_count
from embryodb.pooling.tree import Pairs, tree_of


def tree(lineage, repaired=True):
    """An unnamed tree. Unless it is repaired, its cells are the lineage's."""
    lineage = repair(lineage).lineage if repaired else lineage
    return tree_of(lineage, np.full(len(lineage), -1))


def paired(ours, theirs, cell, target):
    targets = np.full(len(ours), -1)
    targets[list(cell)] = target
    return Pairs.between(ours, theirs, targets)


def all_pairs_match(ours, theirs):
    """Score every cell against every other, add the better pairing of daughters, and assign the roots."""
    square = cdist(*(side.path.reshape(len(side), -1) for side in (ours, theirs)), "sqeuclidean")
    best = 3 - 2 * np.log1p(square / ours.path.shape[1] / (0.55 * theirs.spacing(theirs.birth)) ** 2)
    best -= np.abs(ours.birth[:, None] - theirs.birth) / theirs.cycle
    crossed = np.zeros(best.shape, bool)
    depth, v = climb(ours.parent)[1], np.flatnonzero(theirs.child_count > 1)
    for level in range(depth.max(), -1, -1):
        u = np.flatnonzero((depth == level) & (ours.child_count > 1))
        (a, b), (c, d) = ours.daughters[u].T[:, :, None], theirs.daughters[v].T
        turn = 2 * cosines(
            ours.division_axis[u].repeat(len(v), 0), np.tile(theirs.division_axis[v], (len(u), 1))
        )
        turn = turn.reshape(len(u), len(v))
        straight, other = best[a, c] + best[b, d] + turn, best[a, d] + best[b, c] - turn
        best[np.ix_(u, v)] += np.maximum(straight, other)
        crossed[np.ix_(u, v)] = other > straight
    roots, targets = np.flatnonzero(ours.parent < 0), np.flatnonzero(theirs.parent < 0)
    rows, columns = linear_sum_assignment(best[np.ix_(roots, targets)], maximize=True)
    found = list(zip(roots[rows], targets[columns], strict=True))
    for u, v in found:
        if ours.child_count[u] > 1 and theirs.child_count[v] > 1:
            found += zip(ours.daughters[u], theirs.daughters[v][:: -1 if crossed[u, v] else 1], strict=True)
    return paired(ours, theirs, *zip(*found, strict=True)), best[roots[rows], targets[columns]].sum()


def all_pairs_search(ours, theirs):
    """Match and refit from 16 poses: the long axes together either way round, and 8 rolls about them."""
    own, other = (side.path.reshape(-1, 3) for side in (ours, theirs))
    size = np.sqrt(other.var(axis=0).sum() / own.var(axis=0).sum())
    tried = []
    for turn in Rotation.from_euler("xz", [(45 * roll, end) for roll in range(8) for end in (0, 180)], True):
        matrix = np.eye(4)
        matrix[:3, :3] = turn.as_matrix()
        matrix = np.linalg.inv(principal_pose(other, 1, False)) @ matrix @ principal_pose(own, size, False)
        tried.append(_round(posed(ours, warp_by_count(ours, theirs), matrix), theirs))
    best = max(tried, key=lambda alignment: alignment.score)
    for _ in range(3):
        best = _round(best, theirs)
    return best.pairs


def _round(alignment, theirs):
    pairs, score = all_pairs_match(alignment.placed(alignment.deformed), theirs)
    return refit(replace(alignment, pairs=pairs, score=score), theirs)


def greedy_match(ours, theirs, roots):
    """From given pairs of roots, pair daughters by their direction, a generation at a time."""
    alignment = posed(ours, warp_by_count(ours, theirs), np.eye(4))
    found = newest = list(roots)
    while newest:
        alignment = refit(replace(alignment, pairs=paired(ours, theirs, *zip(*found, strict=True))), theirs)
        division_axis = alignment.placed().division_axis
        newest = [
            pair
            for u, v in newest
            if ours.child_count[u] > 1 and theirs.child_count[v] > 1
            for pair in zip(
                ours.daughters[u],
                theirs.daughters[v][:: 1 if division_axis[u] @ theirs.division_axis[v] > 0 else -1],
                strict=True,
            )
        ]
        found = found + newest
    return alignment.pairs
