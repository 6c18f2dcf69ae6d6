"""What besides positions tells which cells nuclei are: landmarks and contacts."""

import numpy as np
from scipy import sparse
from scipy.special import logit

from embryodb.lineage.model import Floats, Ints
from embryodb.registration.matching import Matching
from embryodb.registration.nuclei import Nuclei
from embryodb.registration.template import Template

LANDMARK = 1e6  # the odds that a landmark adds
CHANCE = 0.35  # the share of its contacts that a nucleus keeps if it is matched to a neighbour of its cell


class Clues:
    """Turns a specimen's clues into odds for the candidates of one template."""

    def __init__(self, nuclei: Nuclei, template: Template):
        self._template, self._marked = template, nuclei.landmarks[:, 0]
        self._place = template.place_of(nuclei.landmarks[:, 1])
        self._touching = None
        if nuclei.contacts is not None and template.contacts is not None:
            ends = np.r_[nuclei.contacts, nuclei.contacts[:, ::-1]].T
            self._touching = sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), (len(nuclei),) * 2)

    def landmarks_met(self, points: Floats) -> int:
        """How many landmarks lie near their cells."""
        apart = np.linalg.norm(points[self._marked] - self._template.mean[self._place], axis=1)
        return int(((apart < 2 * self._template.room[self._place]) & (self._place >= 0)).sum())

    def widen(self, near: Ints) -> Ints:
        """Make each landmark's cell one of its nucleus's candidates."""
        absent = (near[self._marked] != self._place[:, None]).all(axis=1) & (self._place >= 0)
        near[self._marked[absent], -1] = self._place[absent]
        return near

    def weigh(self, odds: Floats, near: Ints, before: Matching | None) -> None:
        """Multiply odds by the clues. Contacts are judged by the matching so far."""
        if len(self._marked):
            agrees = near[self._marked] == self._place[:, None]
            odds[self._marked] *= np.where(agrees, LANDMARK, 1 / LANDMARK)
        if before and self._touching is not None:
            support = self._touching @ before.matrix() @ self._template.contacts
            kept = support[np.repeat(np.arange(len(near)), near.shape[1]), near.ravel()].reshape(near.shape)
            # Contacts count for as much as they have proved to be conserved. Each is seen from both ends.
            conserved = (before.matrix() * support).sum() / self._touching.nnz
            worth = (logit(np.clip(conserved, CHANCE, 0.92)) - logit(CHANCE)) / 2
            odds *= np.exp(worth * (kept - kept.max(axis=1, keepdims=True)))
