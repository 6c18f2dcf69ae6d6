"""A flat colony of rod-shaped bacteria that grow, push each other and divide, with its true masks."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from embryodb.core.arrays import Floats, Ints
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Lineage

PUSHES = 36  # a frame; fewer and longer ones throw rods across each other


@dataclass(frozen=True)
class Colony:
    """Rods one unit wide. `lineage.volume` holds their areas."""

    lineage: Lineage
    spine: Floats  # by row: from the centre to that of a round end, as x, y

    def masks(self, width: int = 8) -> np.ndarray:
        """Labels as T, Y, X, with rods `width` pixels wide. A rod's label is its row plus one."""
        centres = self.lineage.position[:, :2]
        centres = (centres - (centres - np.abs(self.spine)).min(axis=0) + 1) * width
        spines = self.spine * width
        shape = ((centres + np.abs(spines)).max(axis=0) + width).astype(int)[::-1] + 1
        labels = np.zeros((len(self.lineage.frames), *shape), np.uint32)
        nearest = np.full(labels.shape, width / 2, np.float32)
        for row, (frame, centre, spine) in enumerate(zip(self.lineage.frame, centres, spines, strict=True)):
            reach = np.abs(spine) + width / 2 + 1
            box = tuple(map(slice, (centre - reach).astype(int)[::-1], (centre + reach).astype(int)[::-1]))
            offset = np.moveaxis(np.mgrid[box][::-1], 0, -1) - centre
            along = (offset @ spine / (spine @ spine)).clip(-1, 1)
            distance = np.linalg.norm(offset - along[..., None] * spine, axis=-1)
            labels[frame][box][distance < nearest[frame][box]] = row + 1
            nearest[frame][box] = np.minimum(nearest[frame][box], distance)
        return labels


def make_colony(seed: int = 0, *, cells: int = 100, cycle: float = 10, longest: float = 5.5) -> Colony:
    """Film a colony from two rods until it has `cells`.

    Args:
        cycle: Frames in which a rod doubles its length.
        longest: The usual length at division, in widths.
    """
    rng = np.random.default_rng([seed, 12])
    centre, angle = np.array([[0, 0], [0.5, 1.2]]), rng.normal(0, 0.2, 2)
    length, limit = longest * rng.uniform(0.5, 0.8, 2), np.full(2, longest)
    parent, seen = np.full(2, -1), 0
    frames: list[tuple[np.ndarray, ...]] = []
    while True:
        frames.append((np.full(len(length), len(frames)), centre, _spine(length, angle), length, parent))
        if len(length) >= cells:
            break
        source = np.repeat(np.arange(len(length)), 1 + (length > limit))
        parent, seen = seen + source, seen + len(length)
        centre, angle, length, limit = (one[source] for one in (centre, angle, length, limit))
        first = np.flatnonzero(source[1:] == source[:-1])
        share = rng.normal(0.5, 0.03, len(first))
        whole = length[first, None] * np.column_stack([np.cos(angle[first]), np.sin(angle[first])])
        for daughter, own, side in ((first, share, -1), (first + 1, 1 - share, 1)):
            centre[daughter] += side * whole * (1 - own[:, None]) / 2
            length[daughter] *= own
            angle[daughter] += rng.normal(0, 0.1, len(first))
            limit[daughter] = longest * rng.lognormal(0, 0.1, len(first))
        growth = 2 ** (rng.normal(1, 0.15, len(length)) / cycle / PUSHES)
        for _ in range(PUSHES):
            length = length * growth
            centre, angle = _push(centre, angle, length)

    frame, position, spine, length, parent = map(np.concatenate, zip(*frames, strict=True))
    lineage = build_lineage(frame=frame, position=position, parent=parent, volume=length - 1 + np.pi / 4)
    return Colony(lineage, spine[lineage.nucleus])


def _spine(length: Floats, angle: Floats) -> Floats:
    return (length[:, None] - 1).clip(0.1) / 2 * np.column_stack([np.cos(angle), np.sin(angle)])


def _push(centre: Floats, angle: Floats, length: Floats) -> tuple[np.ndarray, np.ndarray]:
    """Move overlapping rods apart, taking each as a row of beads."""
    rod: Ints = np.repeat(np.arange(len(length)), 7)
    arm = np.tile(np.linspace(-1, 1, 7), len(length))[:, None] * _spine(length, angle)[rod]
    beads = centre[rod] + arm
    pairs = KDTree(beads).query_pairs(1, output_type="ndarray")
    pairs = pairs[rod[pairs[:, 0]] != rod[pairs[:, 1]]]
    bead, other = np.vstack([pairs, pairs[:, ::-1]]).T
    apart = beads[bead] - beads[other]
    force = apart * (1 / (np.linalg.norm(apart, axis=1, keepdims=True) + 1e-9) - 1)
    torque = (arm[bead, 0] * force[:, 1] - arm[bead, 1] * force[:, 0]) * 8 / length[rod[bead]] ** 2
    x, y, turn = (np.bincount(rod[bead], one, len(length)) for one in (*force.T, torque))
    ease = 1 / (2 + 0.25 * np.bincount(rod[bead], minlength=len(length)))
    return centre + ease[:, None] * np.column_stack([x, y]), angle + ease * turn
