"""How one lineage maps onto another: in time, in space and cell by cell."""

from dataclasses import dataclass

import numpy as np

from embryodb.core.arrays import places
from embryodb.core.geometry import is_mirror
from embryodb.core.lineage import Floats, Ints


@dataclass(frozen=True)
class Warp:
    """A piecewise linear, rising map that goes on at its mean rate beyond its knots."""

    time: Floats
    target: Floats

    def __call__(self, time: Floats) -> Floats:
        beyond = time - np.clip(time, self.time[0], self.time[-1])
        return np.interp(time, self.time, self.target) + beyond * self.rate

    @property
    def rate(self) -> float:
        return float(np.ptp(self.target) / np.ptp(self.time))

    @property
    def inverse(self) -> "Warp":
        return Warp(self.target, self.time)


@dataclass(frozen=True)
class Matches:
    """Candidates for a specimen's cells, sorted by cell and falling probability."""

    cell: Ints
    target: Ints
    probability: Floats

    @property
    def rank(self) -> Ints:
        return places(self.cell) + 1


@dataclass(frozen=True)
class Correspondence:
    """The map from a specimen onto a canonical one."""

    matrices: Floats  # for each of its frames
    matches: Matches
    warp: Warp | None  # None for a fixed specimen

    @property
    def mirrored(self) -> bool:
        return is_mirror(self.matrices[0])
