"""How one lineage maps onto another: in time, in space and cell by cell."""

from dataclasses import dataclass

import numpy as np

from embryodb.core.arrays import places
from embryodb.core.geometry import is_mirror
from embryodb.core.lineage import Floats, Ints
from embryodb.core.transforms import Warp


@dataclass(frozen=True)
class Matches:
    """Candidates for a specimen's cells, sorted by cell and falling probability."""

    cell: Ints
    target: Ints
    probability: Floats

    @property
    def rank(self) -> Ints:
        return places(self.cell) + 1

    def best(self, count: int) -> Ints:
        """The likeliest target of each of `count` cells, or -1."""
        found = np.full(count, -1)
        found[self.cell[self.rank == 1]] = self.target[self.rank == 1]
        return found


@dataclass(frozen=True)
class Correspondence:
    """The map from a specimen onto a canonical one."""

    matrices: Floats  # for each of its frames
    matches: Matches
    warp: Warp | None  # None for a fixed specimen

    @property
    def mirrored(self) -> bool:
        return is_mirror(self.matrices[0])
