"""A fixed specimen as registration sees it."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa

from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Floats, Ints, Lineage

FEWEST, MOST = 8, 200_000  # nuclei


@dataclass(frozen=True)
class Nuclei:
    position: Floats  # (n, 3)
    volume: Floats | None = None
    contacts: Ints | None = None  # (k, 2): touching pairs
    landmarks: Ints = field(default_factory=lambda: np.zeros((0, 2), int))  # a nucleus and its target cell

    @classmethod
    def of(cls, lineage: Lineage, landmarks: Ints | None = None) -> Self:
        found = cls(lineage.position, lineage.volume, lineage.contacts.rows if lineage.contacts else None)
        return found if landmarks is None else replace(found, landmarks=landmarks)

    def __len__(self) -> int:
        return len(self.position)


def check_cloud(position: Floats, what: str, ids: pa.Array) -> None:
    """Refuse nuclei that cannot fix a pose. `what` and `ids` name them in the message."""
    if not FEWEST <= len(position) <= MOST:
        fault, cure = ("few", "Use a later stage") if len(position) < FEWEST else ("many", "Crop it")
        raise EmbryoDBError(
            f"{what} has too {fault} nuclei: {len(position):,}. "
            f"Registration takes {FEWEST} to {MOST:,}. {cure}."
        )
    order = np.lexsort(position.T)
    if len(twins := np.flatnonzero((np.diff(position[order], axis=0) == 0).all(axis=1))):
        first, second = ids.take(np.sort(order[twins[0] : twins[0] + 2])).to_pylist()
        raise EmbryoDBError(
            f"{what} has duplicate points: nuclei {first} and {second} are at the same position "
            f"({len(twins):,} repeated in all). Remove the repeats."
        )
    extent = np.linalg.svd(position - position.mean(axis=0), compute_uv=False)
    if extent[2] < 1e-3 * extent[1] or extent[1] < 1e-4 * extent[0]:
        raise EmbryoDBError(
            f"{what} has coplanar nuclei, and registration needs three dimensions. "
            "Check the z column and the voxel size."
        )
