"""Bring embryos into one space by their named cells: generalised Procrustes analysis with affine maps.

Mounted embryos are squashed, and roll as they develop, so each stage has a map of its own.
"""

import numpy as np

from embryodb.comparison import parameters as tuned
from embryodb.core.arrays import Flags, Floats
from embryodb.core.geometry import centre_and_root, principal_pose, squares
from embryodb.core.statistics import mean, median

FEWEST_CELLS = 8  # twice as many as an affine map fits exactly
THINNEST = 0.02  # of an embryo's size
TINY = 1e-9
LAST_STAGE = 1.5  # a stage ends only where the embryo reaches this many times its cells
STEPS = 3  # of reweighting
OUTLYING = 4.0  # median squared residuals, at which a cell's weight has halved


def align(
    position: Floats, axis: Floats, times: tuple[Floats, Floats], control: Flags, space: Floats | None = None
) -> tuple[Floats, Floats]:
    """Positions and unit division axes in the controls' mean space, along its principal axes.

    Args:
        position: (embryos, cells, 3), with NaN where unknown; `axis` likewise.
        times: When each cell is usually born, and when it ends.
        space: Each cell's place in a canonical embryo, whose axes are then kept instead.
    """
    counts = np.isfinite(position[..., 0]).sum(axis=1) * control
    if counts.max() < FEWEST_CELLS:
        return np.full_like(position, np.nan), np.full_like(axis, np.nan)
    position = position - mean(position, 1)[:, None]
    size = median(np.sqrt(mean(squares(position[control]), 1)))
    middle, reference = (times[0] + times[1]) / 2, position[counts.argmax()] if space is None else space
    ranked = np.sort(middle[np.isfinite(reference[:, 0])])
    ends = tuned.FIRST_STAGE * 2 ** np.arange(np.log2(max(len(ranked) / tuned.FIRST_STAGE / LAST_STAGE, 1)))
    edges = np.unique(ranked[ends.astype(int)])
    stage, stage_of_division = (np.searchsorted(edges, time, "right") for time in (middle, times[1]))
    moved, turned = np.full_like(position, np.nan), np.full_like(axis, np.nan)
    for _ in range(tuned.ALIGNMENT_ROUNDS):
        whole = _affine(position, reference, np.zeros((len(position), 4, 3)), size)
        for one in range(len(edges) + 1):
            cells, dividing = stage == one, stage_of_division == one
            maps = _affine(position[:, cells], reference[cells], np.nan_to_num(whole), size)
            moved[:, cells] = position[:, cells] @ maps[:, :3] + maps[:, 3:]
            turned[:, dividing] = axis[:, dividing] @ maps[:, :3]
        reference = mean(moved[control])
    length = np.sqrt(squares(turned))[..., None]
    known, turned = reference[np.isfinite(reference[:, 0])], turned / np.where(length > 0, length, np.nan)
    if space is not None or not len(known):
        return moved, turned
    frame = principal_pose(known, 1, False)[:3, :3].T
    scale = size / np.sqrt(known.var(axis=0).sum())  # to the controls' usual size
    return (moved - known.mean(axis=0)) @ frame * scale, turned @ frame


def _affine(points: Floats, reference: Floats, prior: Floats, size: float | Floats) -> Floats:
    """Each embryo's (4, 3) map onto the reference, which displaced cells barely pull; NaN with too few cells."""
    known = np.isfinite(points[..., 0] + reference[:, 0])
    source = np.concatenate([np.nan_to_num(points), np.ones((*known.shape, 1))], axis=2)
    target, weight = np.nan_to_num(reference), known * 1.0
    ridge = tuned.ALIGNMENT_RIDGE * np.diag([size**2, size**2, size**2, TINY])
    for _ in range(STEPS):
        weighted = (source * weight[..., None]).transpose(0, 2, 1)
        maps = np.linalg.solve(weighted @ source + ridge, weighted @ target + ridge @ prior)
        square = np.where(known, squares(source @ maps - target), np.nan)
        weight = np.nan_to_num(1 / (1 + (square / (OUTLYING * median(square, 1)[:, None] + TINY)) ** 2))
    # Regression shrinks an embryo that fits badly, which would point all its displacements inwards.
    share = weight / weight.sum(axis=1, keepdims=True).clip(TINY)
    (centre, root), (goal, goal_root) = (
        centre_and_root(one, share, (THINNEST * size) ** 2) for one in (source @ maps, target[None])
    )
    stretch = np.linalg.solve(root, goal_root)
    maps[:, 3] -= centre
    maps = maps @ stretch
    maps[:, 3] += goal
    maps[known.sum(axis=1) < FEWEST_CELLS] = np.nan
    return maps
