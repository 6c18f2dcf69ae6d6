"""Nuclei whose cells are known."""

import numpy as np

from embryodb.core.lineage import Floats, Ints
from embryodb.registration.nuclei import Nuclei
from embryodb.registration.template import Template

LANDMARK = 1e6  # the odds that a landmark adds


class Clues:
    """Turns a specimen's landmarks into odds for the candidates of one template."""

    def __init__(self, nuclei: Nuclei, template: Template):
        self._template, self._marked = template, nuclei.landmarks[:, 0]
        self._place = template.place_of(nuclei.landmarks[:, 1])

    def landmarks_met(self, points: Floats) -> int:
        """How many landmarks lie near their cells."""
        apart = np.linalg.norm(points[self._marked] - self._template.mean[self._place], axis=1)
        return int(((apart < 2 * self._template.room[self._place]) & (self._place >= 0)).sum())

    def widen(self, near: Ints) -> Ints:
        """Make each landmark's cell one of its nucleus's candidates."""
        absent = (near[self._marked] != self._place[:, None]).all(axis=1) & (self._place >= 0)
        near[self._marked[absent], -1] = self._place[absent]
        return near

    def weigh(self, odds: Floats, near: Ints) -> None:
        """Multiply odds by the landmarks'."""
        if len(self._marked):
            agrees = near[self._marked] == self._place[:, None]
            odds[self._marked] *= np.where(agrees, LANDMARK, 1 / LANDMARK)
