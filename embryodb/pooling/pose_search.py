"""Guess how an embryo lies against a template, from the paths and growth of its founders' clones."""

from dataclasses import replace

import numpy as np

from embryodb.core.arrays import sums
from embryodb.core.geometry import (
    affine,
    cosines,
    distinct_rotations,
    even_rotations,
    is_mirror,
    nearest_rotation,
    squares,
)
from embryodb.core.lineage import Floats
from embryodb.core.transforms import Warp
from embryodb.pooling.alignment import Alignment, improve, posed, refit
from embryodb.pooling.time import warp_by_count, warp_through
from embryodb.pooling.tree import Pairs, Tree

FOUNDERS = 24  # fewer clones than this say little about the pose
MOST_CLONES = 64, 256  # of the embryo and of the template that are compared
STAGES = 4
ROTATIONS = 600
TRIED = 12  # rotations of each hand that are refined


def guess_poses(tree: Tree, template: Tree) -> list[tuple[float, Floats]]:
    """Similarities from the tree, which is on the template's clock, with their misfit; best first.

    Half of them reflect. Each is a distinct local optimum of a search over all rotations.
    """
    start = max(tree.birth.min(), template.birth.min())
    stop = max(start, min(np.quantile(side.end[side.child_count == 0], 0.25) for side in (tree, template)))
    times = np.linspace(start, stop, 41)[1:-1]
    counts = np.array([len(template.alive(time)) for time in times])
    enough, fewest = np.searchsorted(np.maximum.accumulate(counts), [FOUNDERS, 4])
    first = min(max(min(enough, len(times) // 2), fewest), len(times) - 1)
    last = int(np.searchsorted(np.maximum.accumulate(counts), 8 * counts[first]))
    times = np.linspace(times[first], times[min(last, len(times) - 1)], STAGES)
    (ours, our_size, centre, radius), (theirs, their_size, to_centre, to_radius) = (
        _clones(side, times, most) for side, most in zip((tree, template), MOST_CLONES, strict=True)
    )
    if min(len(ours), len(theirs)) < 3:
        return []
    # For a rotation R, the squared distance between two clones is `apart - 2 R . cross`.
    cross = np.einsum("vti,utj->uvij", theirs, ours).reshape(-1, 9).astype(np.float32) / STAGES
    apart = squares(ours).mean(axis=1)[:, None] + squares(theirs).mean(axis=1)
    apart = (apart + 0.3 * ((our_size[:, None] - their_size) ** 2).mean(axis=2)).astype(np.float32)

    def distances(rotations: Floats) -> Floats:
        turned = rotations.reshape(-1, 9).astype(np.float32) @ cross.T
        return np.maximum(apart - 2 * turned.reshape(-1, *apart.shape), 0)

    found = []
    for mirrored in (False, True):
        grid = even_rotations(ROTATIONS) * (-1 if mirrored else 1)
        misfit = np.concatenate(
            [distances(part).min(axis=2).mean(axis=1) for part in np.array_split(grid, 16)]
        )
        rotations = grid[distinct_rotations(grid, -misfit, 35, TRIED)]
        for width in (0.2, 0.1, 0.1, 0.05, 0.05, 0.03):
            weight = np.exp(-np.minimum(distances(rotations) / width, 50))
            weight /= np.sqrt(weight.sum(axis=1, keepdims=True)) * np.sqrt(weight.sum(axis=2, keepdims=True))
            pull = (weight.reshape(len(rotations), -1) @ cross).reshape(-1, 3, 3)
            rotations = nearest_rotation(pull.astype(float), mirrored)
        misfit = np.sqrt(distances(rotations).min(axis=2)).mean(axis=1)
        for index in distinct_rotations(rotations, -misfit, 20, TRIED):
            linear = rotations[index] * to_radius / radius
            found.append((float(misfit[index]), affine(linear, to_centre - linear @ centre)))
    return sorted(found, key=lambda pose: pose[0])


def _clones(tree: Tree, times: Floats, most: int) -> tuple[Floats, Floats, Floats, float]:
    """Each clone's centre and log size at some times, in an embryo of radius 1; its centre and radius."""
    founder = tree.founders(times[0])
    stages = [tree.alive(time) for time in times]
    sizes = np.column_stack([np.bincount(founder[cells], minlength=len(tree)) for cells in stages])
    whole = np.flatnonzero(sizes.all(axis=1))
    if len(whole) < 3:
        return np.zeros((0, STAGES, 3)), np.zeros((0, STAGES)), np.zeros(3), 1.0
    places = [tree.at(cells, time) for cells, time in zip(stages, times, strict=True)]
    centres = np.array([points.mean(axis=0) for points in places])
    radius = float(np.sqrt(np.mean([points.var(axis=0).sum() for points in places]))) or 1.0
    totals = [sums(founder[cells], points, len(tree)) for cells, points in zip(stages, places, strict=True)]
    paths = (np.stack(totals, axis=1)[whole] / sizes[whole, :, None] - centres) / radius
    outward = np.argsort(-squares(paths).sum(axis=1))
    kept = outward[:: -(-len(whole) // most)]
    return paths[kept], np.log(sizes[whole[kept]]), centres.mean(axis=0), radius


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
    tree, pairs = alignment.placed(alignment.deformed), alignment.pairs
    first, last = template.whole
    cell, target = pairs.cell, pairs.target
    time = np.maximum(tree.times[cell, 1], first)
    distance = np.sqrt(squares(tree.at(cell, time) - template.at(target, time))) / template.spacing(time)
    cosine = cosines(tree.division_axis[tree.parent[cell]], template.division_axis[template.parent[target]])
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
