"""Find an embryo's stage and pose against a template, and judge whether it is of that kind at all."""

from dataclasses import replace

import numpy as np

from embryodb.core.correspondence import Warp
from embryodb.core.geometry import cosines, is_mirror, squares
from embryodb.pooling.align import Alignment, improve, posed, refit
from embryodb.pooling.pose import guess_poses
from embryodb.pooling.timing import warp_by_count, warp_through
from embryodb.pooling.tree import Pairs, Tree

LEAST_AGREEMENT = 0.6  # embryos of one species reach about 0.9, and others about 0.25
MIRROR_LEAD = 1.15  # a mirror image must score this many times more
NEAR, FAR = 0.6, 1.4  # in neighbour spacings: a cell agrees fully, and not at all


def search(tree: Tree, template: Tree, mirror: bool = True) -> tuple[Alignment | None, float]:
    """The best alignment and its `agreement`; None and NaN if the two share no stage."""
    named = _by_names(tree, template, mirror)
    if named and (agrees := agreement(named, template)) >= 0.85:
        return named, agrees
    found = [one for one in (named, _by_shape(tree, template, mirror)) if one]
    best = max(found, key=_merit, default=None)
    return best, agreement(best, template) if best else np.nan


def agreement(alignment: Alignment, template: Tree) -> float:
    """The share of an embryo's newborn cells, at stages that the template has, that the template repeats.

    Such a cell is near its match, and has either its name or its direction from its sister. Founders, of
    which only the place is known, count for little.
    """
    tree, pairs = alignment.placed(alignment.bent), alignment.pairs
    first, last = template.whole
    cell, target = pairs.cell, pairs.target
    time = np.maximum(tree.times[cell, 1], first)
    distance = np.sqrt(squares(tree.at(cell, time) - template.at(target, time))) / template.spacing(time)
    cosine = cosines(tree.parting[tree.parent[cell]], template.parting[template.parent[target]])
    named = (tree.name[cell] >= 0) & (tree.name[cell] == template.name[target])
    newborn = (tree.parent >= 0) & (tree.birth > first)
    newborn[cell[template.parent[target] < 0]] = False
    alike = named | pairs.starts & (np.abs(cosine) > 0.7) | ~newborn[cell]
    repeated = np.bincount(cell, alike * np.interp(distance, [NEAR, FAR], [1, 0]), len(tree)).clip(max=1)
    overlaps = (tree.birth < last) & (tree.end > first)
    weight = overlaps * np.where(newborn, 1, 4 / np.maximum(np.sum(~newborn), 40))
    # A short overlap can agree by chance, so a little of the rest is taken to disagree.
    unseen = min(0.05 * np.sum(~overlaps), 5)
    return float(weight @ repeated / (weight.sum() + unseen)) if weight.any() else np.nan


def _merit(alignment: Alignment) -> float:
    return alignment.score - alignment.mirrored * (1 - 1 / MIRROR_LEAD) * abs(alignment.score)


def _by_names(tree: Tree, template: Tree, mirror: bool) -> Alignment | None:
    """Start from the cells that have the same name, if they are four, or all that there are."""
    pairs = Pairs.between(tree, template, template.called(tree.name))
    if len(pairs) < min(4, len(tree), len(template)):
        return None
    divides = pairs.take(pairs.ends)
    warp = warp_through(tree.end[divides.cell], template.end[divides.target], tree.span)
    warp = warp or warp_by_count(tree, template) or Warp(tree.span, template.span)
    fits, errors = [], []
    for hand in (1, -1) if mirror else (1,):
        start = replace(posed(tree, warp, np.diag([1.0, 1, hand, 1])), pairs=pairs)
        fits.append(fit := refit(refit(start, template), template))
        errors.append(np.median(squares(fit.rigid[pairs.cell] - template.path[pairs.target])))
    # A few cells may lie in a plane, where the mirror image fits as well.
    mirrored = len(pairs) >= 8 and errors[-1] < 0.5 * errors[0]
    return improve(fits[int(mirrored)], template, 4)


def _by_shape(tree: Tree, template: Tree, mirror: bool) -> Alignment | None:
    """Start from equal cell counts and from the likeliest poses, with one unmirrored among them."""
    if (warp := warp_by_count(tree, template)) is None:
        return None
    poses = guess_poses(posed(tree, warp, np.eye(4)).placed(), template)
    proper = [matrix for _, matrix in poses if not is_mirror(matrix)]
    poses = [(misfit, matrix) for misfit, matrix in poses if mirror or not is_mirror(matrix)]
    starts = [matrix for misfit, matrix in poses[:6] if misfit <= 1.2 * poses[0][0]]
    if all(map(is_mirror, starts)):
        starts += proper[:1]
    tried = [improve(posed(tree, warp, matrix), template, min(2, len(starts))) for matrix in starts]
    if not tried:
        return None
    best = max(tried, key=_merit)
    # Cells err together, so a lead counts against the square root of their number.
    rivals = [one.score for one in tried if one.mirrored == best.mirrored and _differ(one.pairs, best.pairs)]
    odds = np.exp((np.array(rivals) - best.score) / np.sqrt(len(best.pairs) + 1) * 2).sum()
    return replace(improve(best, template, 6), sure=float(1 / (1 + odds)))


def _differ(one: Pairs, other: Pairs) -> bool:
    common = np.intersect1d(one.cell << 32 | one.target, other.cell << 32 | other.target)
    return 2 * len(common) < len(other)
