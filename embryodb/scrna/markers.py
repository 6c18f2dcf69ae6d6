"""What the genes that both sides have say about which profile belongs where."""

import numpy as np

from embryodb.core.lineage import Floats
from embryodb.scrna.arrays import correlation
from embryodb.scrna.profiles import Profiles

SLIP = 0.01  # how often a stain contradicts a clear sequenced state
TWO_MODES = 0.88  # the share of a gene's variance that lies between two clear modes; an even spread has 0.75


class Levels:
    """The markers in each profile, drawn towards its neighbours', the more the noisier the gene."""

    def __init__(self, measured: Floats, profiles: Profiles) -> None:
        around = profiles.graph @ measured
        own = correlation(around, measured).clip(0) ** 2
        self._values = (own * measured + (1 - own) * around).astype(np.float32).T.copy()
        self._softness = ((1 - 0.6 * own) * self._values.std(axis=1) + 1e-12).astype(np.float32)
        self._order = np.argsort(self._values)
        ranked, mass = (
            np.take_along_axis(self._values, self._order, 1),
            profiles.mass[self._order].astype(float),
        )
        self._cuts = (ranked[:, 1:] + ranked[:, :-1]) / 2
        below = mass.cumsum(axis=1)[:, :-1]
        centred = ranked - (mass * ranked).sum(axis=1, keepdims=True)
        between = (mass * centred).cumsum(axis=1)[:, :-1] ** 2 / (below * (1 - below))
        self._otsu = between.argmax(axis=1)
        self._two_modes = between.max(axis=1) > TWO_MODES * (mass * centred**2).sum(axis=1)

    def chance_on(self, mass: Floats, share: Floats | None, sharpness: float = 1.0) -> Floats:
        """The probability that each profile would stain for each marker.

        A gene is cut between its two modes or, if they are not clear and a `share` is given, so that this share
        of the `mass` is on.
        """
        cut = self._otsu
        if share is not None:
            below = (mass / mass.sum())[self._order].cumsum(axis=1)[:, :-1]
            cut = np.where(self._two_modes, cut, np.abs(below - (1 - share[:, None])).argmin(axis=1))
        above = self._values.T - self._cuts[np.arange(len(cut)), cut]
        return 0.5 + (0.5 - SLIP) * np.tanh(above * sharpness / self._softness)


def evidence(stained: Floats, chance: Floats) -> tuple[Floats, Floats]:
    """Two stacks, cells or profiles by markers by (on, off), whose product is a log likelihood ratio.

    A marker that is unknown in a cell adds nothing.
    """
    states = np.stack([stained, 1 - stained], axis=2)
    usual = np.nanmean(states, axis=0).clip(SLIP)
    ratios = np.log(np.stack([chance, 1 - chance], axis=2) / usual)
    return np.nan_to_num(states).astype(np.float32), ratios.astype(np.float32)
