"""Find an embryo's stage and pose against a template, and judge whether it is of that kind at all."""

from dataclasses import replace

import numpy as np

from embryodb.core.arrays import sums
from embryodb.core.geometry import affine, cosines, is_mirror, nearest_rotation, squares
from embryodb.core.lineage import Floats
from embryodb.core.transforms import Warp, search_rotations
from embryodb.pooling import parameters as p
from embryodb.pooling.alignment import Alignment, improve, posed, refit
from embryodb.pooling.time import warp_by_count, warp_through
from embryodb.pooling.tree import Pairs, Tree

LEAST_EXPONENT = -50  # below which single precision underflows
AT_ONCE = 2**18  # distances between clones, which stay in the processor's cache


def clone_poses(tree: Tree, template: Tree) -> list[tuple[float, Floats]]:
    """Similarities that lay the paths and growth of the founders' clones on the template's, with their misfit.

    The tree must be on the template's clock. The best comes first, and half of them reflect.
    Each is a distinct local optimum of a search over all rotations.
    """
    start = max(tree.birth.min(), template.birth.min())
    stop = max(start, min(np.quantile(side.end[side.child_count == 0], 0.25) for side in (tree, template)))
    times = np.linspace(start, stop, 41)[1:-1]
    counts = template.count(times)
    enough, fewest = np.searchsorted(np.maximum.accumulate(counts), [p.POSE_FOUNDERS, p.FEWEST_SHARED])
    first = min(max(min(enough, len(times) // 2), fewest), len(times) - 1)
    last = int(np.searchsorted(np.maximum.accumulate(counts), p.POSE_GROWTH * counts[first]))
    times = np.linspace(times[first], times[min(last, len(times) - 1)], p.POSE_STAGES)
    (ours, our_size, centre, radius), (theirs, their_size, to_centre, to_radius) = (
        _clones(side, times, most) for side, most in zip((tree, template), p.MOST_CLONES, strict=True)
    )
    if min(len(ours), len(theirs)) < 3:
        return []
    # For a rotation R, the squared distance between two clones is `apart - 2 R . cross`.
    cross = np.einsum("vti,utj->uvij", theirs, ours).reshape(-1, 9).astype(np.float32) / p.POSE_STAGES
    apart = squares(ours).mean(axis=1)[:, None] + squares(theirs).mean(axis=1)
    apart = (apart + p.CLONE_SIZE_WEIGHT * ((our_size[:, None] - their_size) ** 2).mean(axis=2)).astype(
        np.float32
    )

    def distances(rotations: Floats) -> Floats:
        """(our clones, their clones, rotations)"""
        turned = (cross @ (-2 * rotations.reshape(-1, 9).T).astype(np.float32)).reshape(*apart.shape, -1)
        return np.add(turned, apart[..., None], out=turned)

    def score(rotations: Floats) -> Floats:
        parts = np.array_split(rotations, len(rotations) * apart.size // AT_ONCE + 1)
        return -np.concatenate([np.sqrt(distances(part).min(axis=1).clip(0)).mean(axis=0) for part in parts])

    def anneal(rotations: Floats) -> Floats:
        mirrored = is_mirror(rotations[0])
        for temperature in p.POSE_ANNEALING:
            weight = np.exp(np.maximum(distances(rotations) / -temperature, LEAST_EXPONENT))
            weight /= np.sqrt(weight.sum(axis=0)) * np.sqrt(weight.sum(axis=1, keepdims=True))
            pull = (weight.reshape(-1, len(rotations)).T @ cross).reshape(-1, 3, 3)
            rotations = nearest_rotation(pull.astype(float), mirrored)
        return rotations

    found = []
    for mirror in (False, True):
        rotations, scores = search_rotations(
            score, anneal, grid=p.ROTATIONS, starts=p.POSE_STARTS, results=p.POSE_RESULTS, mirror=mirror
        )
        for linear, one in zip(rotations * to_radius / radius, scores, strict=True):
            found.append((-float(one), affine(linear, to_centre - linear @ centre)))
    return sorted(found, key=lambda pose: pose[0])


def _clones(tree: Tree, times: Floats, most: int) -> tuple[Floats, Floats, Floats, float]:
    """Each clone's centre and log size at some times, in an embryo of radius 1; its centre and radius."""
    founder = tree.founders(times[0])
    stages = [tree.alive(time) for time in times]
    sizes = np.column_stack([np.bincount(founder[cells], minlength=len(tree)) for cells in stages])
    whole = np.flatnonzero(sizes.all(axis=1))
    if len(whole) < 3:
        return np.zeros((0, p.POSE_STAGES, 3)), np.zeros((0, p.POSE_STAGES)), np.zeros(3), 1.0
    places = [tree.at(cells, time) for cells, time in zip(stages, times, strict=True)]
    centres = np.array([points.mean(axis=0) for points in places])
    radius = float(np.sqrt(np.mean([points.var(axis=0).sum() for points in places]))) or 1.0
    totals = [sums(founder[cells], points, len(tree)) for cells, points in zip(stages, places, strict=True)]
    paths = (np.stack(totals, axis=1)[whole] / sizes[whole, :, None] - centres) / radius
    outward = np.argsort(-squares(paths).sum(axis=1))
    kept = outward[:: -(-len(whole) // most)]
    return paths[kept], np.log(sizes[whole[kept]]), centres.mean(axis=0), radius


def search(tree: Tree, template: Tree, mirror: bool = True) -> tuple[Alignment | None, float, float]:
    """The best alignment, or None if the two share no stage, and its `agreement`."""
    named = _by_names(tree, template, mirror)
    if (agrees := agreement(named, template))[0] >= p.GOOD_AGREEMENT:
        return named, *agrees
    best = max(filter(None, (named, _by_shape(tree, template, mirror))), key=_merit, default=None)
    return best, *agreement(best, template)


def agreement(alignment: Alignment | None, template: Tree) -> tuple[float, float]:
    """The share of an embryo's cells that the template repeats: of all, and of its anchor. NaN if no stage is shared.

    Such a cell is near its match, and has either its name or its division axis. Founders count for little, and the
    cells of divisions that the template lacks for nothing. The anchor is all cells up to the best time.
    """
    if alignment is None:
        return np.nan, np.nan
    tree, pairs = alignment.placed(alignment.deformed), alignment.pairs
    first, last = template.whole
    cell, target = pairs.cell, pairs.target
    time = np.maximum(tree.times[cell, 1], first)
    apart = tree.at(cell, time) - template.at(target, np.where(pairs.starts, template.times[target, 1], time))
    near = np.interp(np.sqrt(squares(apart)) / template.spacing(time), [p.AGREES, p.DISAGREES], [1, 0])
    cosine = cosines(tree.division_axis[tree.parent[cell]], template.division_axis[template.parent[target]])
    named = (tree.name[cell] >= 0) & (tree.name[cell] == template.name[target])
    newborn = (tree.parent >= 0) & (tree.birth > first)
    newborn[cell[template.parent[target] < 0]] = False
    alike = named | pairs.starts & (np.abs(cosine) > p.SAME_AXIS) | ~newborn[cell]
    followed = named & pairs.starts & (tree.name_weight > 0)
    repeated = np.bincount(cell, np.maximum(alike * near, followed), len(tree)).clip(max=1)

    overlaps = (tree.birth < last) & (tree.end > first)
    extra = pairs.unmatched(tree, template)[1]
    founder = min(p.FOUNDER_WEIGHT, p.ALL_FOUNDERS_WEIGHT / max(int(np.sum(~newborn)), 1))
    order = np.argsort(tree.birth, kind="stable")
    weight = ((overlaps & ~extra) * np.where(newborn, 1, founder))[order]
    if not weight.any():
        return np.nan, np.nan
    # A short overlap can agree by chance, so a little of the rest is taken to disagree.
    unseen = min(p.UNSEEN_WEIGHT * np.sum(~overlaps), p.ALL_UNSEEN_WEIGHT)
    agreeing, total = np.cumsum(weight * repeated[order]), np.cumsum(weight)
    return float(agreeing[-1] / (total[-1] + unseen)), float(np.max(agreeing / (total + p.ANCHOR_PRIOR)))


def _merit(alignment: Alignment) -> float:
    return alignment.score - alignment.mirrored * (1 - 1 / p.MIRROR_LEAD) * abs(alignment.score)


def _by_names(tree: Tree, template: Tree, mirror: bool) -> Alignment | None:
    """Start from the cells that have the same name, if they are four, or all that there are."""
    pairs = Pairs.between(tree, template, template.called(tree.name))
    if len(pairs) < min(p.FEWEST_SHARED, len(tree), len(template)):
        return None
    divides = pairs.take(pairs.ends)
    warp = warp_through(tree.end[divides.cell], template.end[divides.target], tree.span)
    warp = warp or warp_by_count(tree, template) or Warp(tree.span, template.span)
    fits, errors = [], []
    for chirality in (1, -1) if mirror else (1,):
        start = replace(posed(tree, warp, np.diag([1.0, 1, chirality, 1])), pairs=pairs)
        fits.append(fit := refit(refit(start, template), template))
        errors.append(np.median(squares(fit.rigid[pairs.cell] - template.path[pairs.target])))
    # A few cells may lie in a plane, where the mirror image fits as well.
    mirrored = len(pairs) >= 2 * p.FEWEST_SHARED and errors[-1] < p.MIRROR_RESIDUAL * errors[0]
    return improve(fits[int(mirrored)], template, 4)


def _by_shape(tree: Tree, template: Tree, mirror: bool) -> Alignment | None:
    """Start from equal cell counts and from the likeliest poses, with one unmirrored among them."""
    if (warp := warp_by_count(tree, template)) is None:
        return None
    poses = clone_poses(posed(tree, warp, np.eye(4)).placed(), template)
    proper = [matrix for _, matrix in poses if not is_mirror(matrix)]
    poses = [(misfit, matrix) for misfit, matrix in poses if mirror or not is_mirror(matrix)]
    starts = [matrix for misfit, matrix in poses[: p.POSES_MATCHED] if misfit <= p.POSE_MARGIN * poses[0][0]]
    if all(map(is_mirror, starts)):
        starts += proper[:1]
    tried = [improve(posed(tree, warp, matrix), template, min(2, len(starts))) for matrix in starts]
    if not tried:
        return None
    best = max(tried, key=_merit)
    # Cells err together, so a lead counts against the square root of their number.
    rivals = [
        one.score for one in tried if one.mirrored == best.mirrored and best.pairs.shared(one.pairs) < 0.5
    ]
    odds = np.exp((np.array(rivals) - best.score) / np.sqrt(len(best.pairs) + 1) * 2).sum()
    return replace(improve(best, template, 6), probability=float(1 / (1 + odds)))
