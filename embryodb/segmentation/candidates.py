"""Overlapping candidates for cells, from an over-segmentation: its fragments, and unions of touching ones."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from embryodb.core.arrays import Floats, Ints
from embryodb.core.geometry import radius_of
from embryodb.measure.cells import contact_areas, count_faces
from embryodb.measure.regions import measure_labels


@dataclass(frozen=True)
class Candidates:
    """A row for each candidate. The single fragments come first, by label. Lengths are in voxels."""

    members: tuple[tuple[int, ...], ...]  # ascending labels
    voxels: Ints
    position: Floats  # (n, 3) as x, y, z
    covariance: Floats  # (n, 3, 3)
    contact: Floats  # the area between its members, in cross-sections of a ball of their mean size

    def __len__(self) -> int:
        return len(self.members)

    def conflicts(self) -> list[Ints]:
        """For each fragment the candidates that hold it, of which at most one can be true."""
        holders: dict[int, list[int]] = {}
        for row, labels in enumerate(self.members):
            for label in labels:
                holders.setdefault(label, []).append(row)
        return [np.array(rows) for rows in holders.values()]

    def paint(self, labels: np.ndarray, chosen: Iterable[int]) -> np.ndarray:
        """Give each chosen row the lowest label of its members. Other fragments become background."""
        pairs = sorted((label, self.members[row][0]) for row in chosen for label in self.members[row])
        old, new = np.array([(0, 0), *pairs], labels.dtype).T
        at = np.searchsorted(old, labels, side="right") - 1
        return np.where(old[at] == labels, new[at], 0)


def candidates(labels: np.ndarray, most: int = 3, largest: float | None = None) -> Candidates:
    """Every fragment, and every connected union of up to `most` of them with at most `largest` voxels.

    Args:
        labels: One frame, as YX or ZYX.
    """
    labels = labels.reshape(-1, *labels.shape[-2:])
    found = measure_labels(labels)
    pairs, areas = contact_areas([count_faces(labels, labels.shape)], np.ones(3))
    touches: list[dict[int, float]] = [{} for _ in range(len(found))]
    for (a, b), area in zip(np.searchsorted(found.label, pairs).tolist(), areas, strict=True):
        touches[a][b] = touches[b][a] = area
    sizes = found.voxels.tolist()
    level: dict[tuple[int, ...], float] = {(row,): 0.0 for row in range(len(found))}
    unions = dict(level)
    for _ in range(most - 1):
        level = {
            tuple(sorted((*rows, new))): area + sum(touches[new].get(row, 0) for row in rows)
            for rows, area in level.items()
            for new in {other for row in rows for other in touches[row]} - set(rows)
            if largest is None or sum(sizes[row] for row in (*rows, new)) <= largest
        }
        unions |= sorted(level.items())
    counts = np.array([len(rows) for rows in unions], int)
    columns = np.array([row for rows in unions for row in rows], int)
    weights = sparse.csr_array(
        (found.voxels[columns], columns, np.cumsum([0, *counts])), (len(unions), len(found))
    )
    voxels = weights.sum(axis=1)
    position = weights @ found.position / voxels[:, None]
    second = found.covariance + found.position[:, :, None] * found.position[:, None]
    second = (weights @ second.reshape(-1, 9) / voxels[:, None]).reshape(-1, 3, 3)
    radius = radius_of(voxels / counts, flat := len(labels) == 1)
    section = 2 * radius if flat else np.pi * radius**2
    return Candidates(
        members=tuple(tuple(found.label[list(rows)].tolist()) for rows in unions),
        voxels=voxels,
        position=position,
        covariance=second - position[:, :, None] * position[:, None],
        contact=np.array(list(unions.values())) / section,
    )
