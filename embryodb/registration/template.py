"""What a target embryo looks like at one moment: the cells that may be there, where, and how they vary."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from embryodb.core.lineage import Floats, Ints


@dataclass(frozen=True)
class Template:
    """The candidate cells of one moment, in pre-order. A mother and her daughters may both be candidates.

    Positions are measured from `centre`, in units of `spacing`, the usual distance between nuclei.
    """

    index: int  # into the target's frames
    cell: Ints
    mother: Ints  # the mother's place among the candidates, or -1
    subtree_end: Ints  # the place after its last descendant
    born: Floats  # the probability of having been born
    ended: Floats  # and, if so, of having divided or gone
    presence: Floats  # the share of embryos that have the cell at all
    ancestors: Ints  # (generations, m), the mother first; a root stands for its own ancestors
    centre: Floats
    spacing: float
    mean: Floats  # (m, 3)
    room: Floats  # the local spacing
    drift: Floats  # (m, 3): the movement in one SD of timing
    settling: Floats  # (m, 3): from where each cell is to where it is on average over a stretch of time
    wander: Floats  # (k, m, 3): modes of the cells' movement about that average
    deviations: Floats  # (k, m, 3): modes of how the members differ from the mean
    members: int  # how many were filmed at this moment
    contacts: sparse.csr_array | None  # (m, m): 1 for candidates that would touch

    @cached_property
    def weight(self) -> Floats:
        """The probability that each candidate is there."""
        return self.born * (1 - self.ended) * self.presence

    @property
    def trust(self) -> float:
        """How far the members' covariance can be relied on, from 0 to 1."""
        return self.members / (self.members + 4)

    def place_of(self, cell: Ints) -> Ints:
        """Where the target's cells are among the candidates, or -1."""
        place = np.searchsorted(self.cell, cell).clip(max=len(self.cell) - 1)
        return np.where(self.cell[place] == cell, place, -1)
