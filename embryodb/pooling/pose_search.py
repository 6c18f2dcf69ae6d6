"""Align an embryo with a template: search for its stage and pose, then match and refit time and space in turn."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import gaussian_filter1d

from embryodb.core.arrays import Floats, Ints, sums
from embryodb.core.geometry import affine, cosines, is_mirror, moved, nearest_rotation, scale_of, squares
from embryodb.core.point_cloud import FLAT
from embryodb.core.statistics import cauchy_weights
from embryodb.core.transforms import Warp, pair_moments, procrustes, search_rotations
from embryodb.pooling import parameters as p
from embryodb.pooling.time import fit_warp, warp_by_count, warp_through
from embryodb.pooling.tree import Pairs, Tree, phases
from embryodb.pooling.tree_matching import match

LEAST_EXPONENT = -50  # below which single precision underflows
AT_ONCE = 2**18  # distances between clones, which stay in the processor's cache


@dataclass(frozen=True)
class Alignment:
    """How an embryo maps onto a template."""

    tree: Tree  # in its own time and space
    warp: Warp
    rigid: Floats  # `tree.path`, turned, scaled and shifted
    deformed: Floats  # and smoothly deformed, which serves matching only
    mirrored: bool
    scale: float
    pairs: Pairs
    score: float = 0.0
    probability: float = 1.0  # that it is not one of the other poses that fit nearly as well

    def placed(self, path: Floats | None = None) -> Tree:
        """The embryo in the template's time and space."""
        path = self.rigid if path is None else path
        return replace(self.tree, birth=self.warp(self.tree.birth), end=self.warp(self.tree.end), path=path)


def posed(tree: Tree, warp: Warp, matrix: Floats) -> Alignment:
    """An alignment without pairs."""
    path = moved(matrix, tree.path)
    return Alignment(tree, warp, path, path, is_mirror(matrix), scale_of(matrix), Pairs.none())


def improve(alignment: Alignment, template: Tree, rounds: int = 1) -> Alignment:
    """Match and refit, until the score stops rising or the pairs stay."""
    for _ in range(rounds):
        pairs, score = match(alignment.placed(alignment.deformed), template)
        settled = alignment.score and (
            score < p.LEAST_IMPROVEMENT * alignment.score or pairs.shared(alignment.pairs) > p.SAME_PAIRS
        )
        alignment = refit(replace(alignment, pairs=pairs, score=score), template)
        if settled:
            break
    return alignment


def refit(alignment: Alignment, template: Tree) -> Alignment:
    """Fit the warp to the matched divisions, and the pose and deformation to the matched paths."""
    tree, pairs = alignment.tree, alignment.pairs
    if not len(pairs):
        return alignment
    divides = pairs.take(pairs.ends)
    warp = fit_warp(tree.end[divides.cell], template.end[divides.target], alignment.warp)
    alignment = replace(alignment, warp=warp)
    time, source, target, weight = _landmarks(alignment, template)
    first, span = time.min(), np.ptp(time) + p.TINY
    times = phases(warp(tree.birth), warp(tree.end)).ravel()
    share, path_share = (np.clip((when - first) / span, 0, 1) for when in (time, times))
    index, path_index = (np.rint(one * (p.POSE_TIMES - 1)).astype(int) for one in (share, path_share))
    motion = fit_motion(source, target, index, p.POSE_TIMES, weight, alignment.mirrored)
    rigid = moved(motion, tree.path.reshape(-1, 3), path_index)
    deformation = _fit_deformation(moved(motion, source, index), target, share, weight)
    deformed: Floats = rigid + deformation(rigid, path_share)
    centred = (rigid - rigid.mean(axis=0)).T.copy()
    slope = np.linalg.lstsq(centred @ centred.T, centred @ (deformed - rigid), FLAT**2)[0]
    if np.linalg.det(np.eye(3) + slope) < p.LEAST_VOLUME:  # it would flatten the embryo, or mirror it unseen
        deformed = rigid
    rigid, deformed = rigid.reshape(tree.path.shape), deformed.reshape(tree.path.shape)
    return replace(alignment, rigid=rigid, deformed=deformed, scale=scale_of(motion[0]))


def fit_motion(
    source: Floats, target: Floats, index: Ints, count: int, weight: Floats, mirrored: bool
) -> Floats:
    """A similarity for each of `count` times, all of one scale, by least squares.

    Each time shares its points with its neighbours, and one with few points leans on the fit to all.
    """
    seen = np.flatnonzero(np.bincount(index))
    nearest = np.minimum(np.searchsorted(seen, np.arange(count)), len(seen) - 1)
    group = nearest[index]
    moments = pair_moments(source, target, weight, group=group, count=len(seen), blur=1)
    near = gaussian_filter1d(moments.cross, 1 + len(seen) * p.ROTATION_REACH, axis=0, mode="constant")
    sides = (source, moments.source_centre), (target, moments.target_centre)
    spread, wanted = (weight @ squares(points - centre.take(group, 0)) for points, centre in sides)
    scale = np.sqrt(wanted / spread) if spread > 0 else 1.0
    moments = moments._replace(cross=moments.cross + p.ROTATION_SHARING * near)
    return procrustes(moments, scale=scale or 1.0, mirror=mirrored)[nearest]


def _landmarks(alignment: Alignment, template: Tree) -> tuple[Floats, Floats, Floats, Floats]:
    """A few phases of each pair: their time, the embryo's own position, the template's, and their weight."""
    pairs, own = alignment.pairs, alignment.placed(alignment.tree.path)
    start, stop, target_start, target_stop = pairs.windows(own, template)
    time, cell = phases(start, stop)[:, ::2], pairs.cell[:, None]
    target = template.at(pairs.target[:, None], phases(target_start, target_stop)[:, ::2]).reshape(-1, 3)
    residual = squares(replace(own, path=alignment.deformed).at(cell, time).reshape(-1, 3) - target)
    length = np.clip((stop - start) / template.cycle[pairs.target], p.LEAST_LANDMARK_WEIGHT, 1)
    weight = length.repeat(time.shape[1]) * cauchy_weights(residual, p.LANDMARK_CAUCHY_SCALE)
    return time.ravel(), own.at(cell, time).reshape(-1, 3), target, weight


def _fit_deformation(
    source: Floats, target: Floats, share: Floats, weight: Floats
) -> Callable[[Floats, Floats], Floats]:
    """A displacement that is quadratic in position, and piecewise linear in the share of the movie that has passed."""
    centre, radius = target.mean(axis=0), np.sqrt(target.var(axis=0).sum()) or 1.0
    first, second = np.triu_indices(4)
    knots = np.arange(p.DEFORMATION_TIMES)

    def basis(points: Floats, when: Floats) -> Floats:
        padded = np.vstack([np.ones(len(points)), (points.T - centre[:, None]) / radius])
        hats = np.maximum(1 - np.abs(when * knots[-1] - knots[:, None]), 0)
        return (hats[:, None] * (padded[first] * padded[second])).reshape(-1, len(points))

    change = np.diff(np.eye(len(knots)), axis=0)
    in_time = p.DEFORMATION_RIDGE * np.eye(len(knots)) + p.DEFORMATION_SMOOTHNESS * change.T @ change
    stiffness = np.kron(in_time, np.diag(np.take(p.DEGREE_STIFFNESS, np.sign(first) + np.sign(second))))
    terms = basis(source, share)
    weighted = terms * weight
    coefficients = np.linalg.solve(weighted @ terms.T + stiffness, weighted @ (target - source))
    return lambda points, when: basis(points, when).T @ coefficients


def clone_poses(tree: Tree, template: Tree) -> list[tuple[float, Floats]]:
    """Similarities that lay the paths and growth of the founders' clones on the template's, with their misfit.

    The tree must be on the template's clock. The best comes first, and half of them reflect.
    Each is a distinct local optimum of a search over all rotations.
    """
    start = max(tree.birth.min(), template.birth.min())
    stop = min(np.quantile(side.end[side.child_count == 0], p.POSE_ENDED) for side in (tree, template))
    times = np.linspace(start, max(start, stop), p.CLOCK_KNOTS)[1:-1]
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
    return improve(fits[int(mirrored)], template, p.NAME_ROUNDS)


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
    return replace(improve(best, template, p.SHAPE_ROUNDS), probability=float(1 / (1 + odds)))
