"""Guess how an embryo lies against a template, from the paths and growth of its founders' clones."""

import numpy as np

from embryodb.core.arrays import sums
from embryodb.core.geometry import affine, distinct_rotations, even_rotations, nearest_rotation, squares
from embryodb.core.lineage import Floats
from embryodb.pooling.tree import Tree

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
    stop = max(start, min(np.quantile(side.end[side.brood == 0], 0.25) for side in (tree, template)))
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
