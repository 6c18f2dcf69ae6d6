"""A specimen's nuclei, and what besides their positions tells which cells they are."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa
from scipy import sparse

from embryodb.errors import EmbryoDBError
from embryodb.lineage import Lineage
from embryodb.lineage.model import Floats, Ints
from embryodb.registration.template import Template

FEWEST, MOST = 8, 200_000  # nuclei
KEPT_CONTACT = 0.4  # the log odds that each conserved contact adds to a match
LANDMARK = 1e6  # the odds that a landmark adds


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
        fault, cure = ("few", "Register a later stage") if len(position) < FEWEST else ("many", "Crop it")
        raise EmbryoDBError(
            f"{what} has too {fault} nuclei: {len(position):,}. Registration takes {FEWEST} to {MOST:,}. {cure}."
        )
    order = np.lexsort(position.T)
    if len(twins := np.flatnonzero((np.diff(position[order], axis=0) == 0).all(axis=1))):
        pair = np.sort(order[twins[0] : twins[0] + 2])
        first, second = ids.take(pair).to_pylist()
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


class Clues:
    """Turns landmarks and contacts into odds for the candidates of one template."""

    def __init__(self, nuclei: Nuclei, template: Template):
        self._marked, cell = nuclei.landmarks.T
        self._place = template.place_of(cell)
        self._theirs = template.contacts
        self._ours = None
        if nuclei.contacts is not None and template.contacts is not None:
            ends = np.r_[nuclei.contacts, nuclei.contacts[:, ::-1]].T
            self._ours = sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), (len(nuclei),) * 2)

    def landmarks_met(self, points: Floats, template: Template) -> int:
        apart = np.linalg.norm(points[self._marked] - template.mean[self._place], axis=1)
        return int(((apart < 2 * template.room[self._place]) & (self._place >= 0)).sum())

    def widen(self, near: Ints) -> Ints:
        """Make each landmark's cell one of its nucleus's candidates."""
        absent = (near[self._marked] != self._place[:, None]).all(axis=1) & (self._place >= 0)
        near[self._marked[absent], -1] = self._place[absent]
        return near

    def weigh(self, odds: Floats, near: Ints, pair: sparse.csr_array | None) -> Floats:
        """Odds with the clues taken in. `pair` is the matching so far, of nuclei by candidates."""
        odds[self._marked] *= np.where(near[self._marked] == self._place[:, None], LANDMARK, 1 / LANDMARK)
        if self._ours is not None and pair is not None:
            around = self._ours @ pair
            rows = np.repeat(np.arange(len(near)), near.shape[1])
            kept = (around @ self._theirs)[rows, near.ravel()].reshape(near.shape)
            odds *= np.exp(KEPT_CONTACT * (kept - kept.max(axis=1, keepdims=True)))
        return odds

    @property
    def uses_contacts(self) -> bool:
        return self._ours is not None
