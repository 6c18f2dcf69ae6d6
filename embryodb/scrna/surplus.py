"""Find a tissue that was sequenced but that the specimen lacks, or has far less of.

The share of cells in which a graded marker is on cannot show this, as its cut is fitted to that share. The
combinations of markers can: without that tissue, the sequenced cells explain the specimen's better.
"""

import numpy as np

from embryodb.core.lineage import Floats
from embryodb.scrna.markers import Levels
from embryodb.scrna.profiles import Profiles

SHARPNESS = 3.0  # of the cuts here: cells that are half on would hide which combinations occur
HOPS = 10  # along the graph of profiles, over which a tissue's cells share their fate
SHARES = (0.06, 0.12, 0.18, 0.25, 0.32, 0.4)  # of the sequenced cells, that the tissue may be
MISSING, RARE = 0.02, 0.3  # what remains of its mass
LEAST_GAIN = 0.012  # in nats for each cell
CHANCE_GAIN = 10.0  # in nats in all, that the sampling of cells can give with eight markers


def counterparts(stained: Floats, levels: Levels, profiles: Profiles) -> Floats:
    """For each profile, the share of its mass that the specimen has a place for: 1 but in a surplus tissue."""
    mixture, everything = _Mixture(stained, levels, profiles.mass), np.ones_like(profiles.mass)
    needed = everything
    for _ in range(5):  # expectation maximisation, with smoothing
        chances, _ = mixture.chances(needed)
        for _ in range(6):
            needed = needed * _smoothed(profiles, mixture.demand(needed, chances), HOPS)
            needed = np.clip(needed / (np.median(needed) + 1e-30), 1e-6, 1)
    order, below = np.argsort(_smoothed(profiles, needed, HOPS // 2)), np.empty(len(needed))
    below[order] = profiles.mass[order].cumsum()
    plain = mixture.log_likelihood(everything)

    def without(share: float, remains: float) -> tuple[float, Floats]:
        kept = np.where(below < share, remains, everything)
        return mixture.log_likelihood(kept) - plain, kept

    tried = [without(share, MISSING) for share in SHARES]
    gains = np.array([gain for gain, _ in tried])
    least = int(np.argmax(gains >= gains.max() - 0.1 * abs(gains.max())))  # no more than is needed
    gain, kept = max(tried[least], without(SHARES[least], RARE), key=lambda one: one[0])
    by_chance = CHANCE_GAIN * max(1, stained.shape[1] / 8) * (1 / len(stained) + 1 / len(profiles.group))
    return kept if gain > LEAST_GAIN + by_chance else everything


class _Mixture:
    """The specimen's combinations of states as draws from the profiles, of whose mass some share is `kept`."""

    def __init__(self, stained: Floats, levels: Levels, mass: Floats) -> None:
        self.levels, self.mass, self.share_on = levels, mass, np.nanmean(stained, axis=0)
        states = np.hstack([stained > 0.5, stained < 0.5])
        packed = np.ascontiguousarray(np.packbits(states, axis=1))
        _, first, count = np.unique(packed.view(f"V{packed.shape[1]}"), return_index=True, return_counts=True)
        self.states, self.frequency = (
            states[first].astype(np.float32),
            (count / len(states)).astype(np.float32),
        )

    def chances(self, kept: Floats) -> tuple[Floats, Floats]:
        """Combinations by profiles, each row over its greatest; and the logarithms of those."""
        on = self.levels.chance_on(self.mass * kept, self.share_on, SHARPNESS)
        logs = self.states @ np.log(np.hstack([on, 1 - on])).T
        logs -= (peak := logs.max(axis=1))[:, None]
        return np.exp(np.maximum(logs, -30, out=logs), out=logs), peak

    def log_likelihood(self, kept: Floats) -> float:
        chances, peak = self.chances(kept)
        return float(self.frequency @ (np.log(self._expected(kept, chances)) + peak))

    def demand(self, kept: Floats, chances: Floats) -> Floats:
        """For each profile, the mass that the specimen's cells claim of it, over the mass that it has."""
        return (self.frequency / self._expected(kept, chances)) @ chances

    def _expected(self, kept: Floats, chances: Floats) -> Floats:
        return chances @ (self.mass * kept) / (self.mass @ kept)


def _smoothed(profiles: Profiles, values: Floats, hops: int) -> Floats:
    for _ in range(hops):
        values = profiles.graph @ values
    return values
