"""Where the cells of one or more embryos are at any time, looked up all at once."""

from collections.abc import Sequence

import numpy as np

from embryodb.core.lineage import Floats, Ints, Lineage


class Trajectories:
    """Cells are asked for as (embryos, m) arrays, each row in its embryo's own numbers."""

    def __init__(self, lineages: Sequence[Lineage]):
        self._times = [lineage.times for lineage in lineages]
        self._position = np.concatenate([lineage.position for lineage in lineages])
        sizes = np.concatenate([np.diff(lineage.cells.start) for lineage in lineages])
        self._end = np.cumsum(sizes)
        self._first_cell = np.cumsum([0, *(len(lineage.cells) for lineage in lineages[:-1])])[:, None]
        frame = np.concatenate([np.searchsorted(lineage.frames, lineage.frame) for lineage in lineages])
        self._keys = (np.repeat(np.arange(len(sizes)), sizes) << 32) + frame

    def rows(self, cell: Ints, time: float) -> Ints:
        """The nuclei of cells at a time or, if they are not alive then, at the nearest moment of life."""
        cell = cell + self._first_cell
        frame = np.array([[np.abs(times - time).argmin()] for times in self._times])
        return np.minimum(np.searchsorted(self._keys, (cell << 32) + frame), self._end[cell] - 1)

    def at(self, cell: Ints, time: float) -> Floats:
        return self._position.take(self.rows(cell, time), axis=0)


def along(lineage: Lineage, paths: Trajectories, cell: Ints, time: float) -> Floats:
    """Where one embryo's cells are. An unborn cell moves with its mother, a divided one with its daughters."""
    cells = lineage.cells
    found, mother = paths.at(cell, time)[0], cells.parent[cell]
    early = (lineage.time[cells.start[cell]] > time) & (mother >= 0)
    found[early] += paths.at(mother[early], time)[0] - lineage.position[cells.start[mother[early] + 1] - 1]
    late = (lineage.time[cells.start[cell + 1] - 1] < time) & (cells.subtree_end[cell] > cell + 1)
    first = cell[late] + 1
    second = np.where(
        cells.subtree_end[first] < cells.subtree_end[cell[late]], cells.subtree_end[first], first
    )
    found[late] = (paths.at(first, time) + paths.at(second, time))[0] / 2
    return found


def aligned(points: Floats, guide: Floats, weight: Floats) -> Floats:
    """Each of a stack of clouds (k, m, 3) after the affine map that brings it closest to a guide."""
    centred = points - points[:, :1]
    design = np.concatenate([centred / (np.abs(centred).max() or 1), np.ones_like(points[..., :1])], axis=2)
    weighted = (design * weight[..., None]).mT
    return design @ np.linalg.solve(weighted @ design + 1e-9 * np.eye(4), weighted @ guide)
