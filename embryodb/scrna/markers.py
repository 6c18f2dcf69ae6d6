"""What the genes that both sides have say about which profile belongs where."""

import numpy as np

from embryodb.lineage.model import Floats
from embryodb.scrna.arrays import correlation
from embryodb.scrna.profiles import Profiles

SLIP = 0.01  # how often a stain contradicts a clear sequenced state
TWO_MODES = 0.88  # the share of a gene's variance that lies between two clear modes; an even spread has 0.75
RIGIDITY = 0.5  # of the masses in unbalanced transport: 0 lets them go, 1 holds them


def chance_on(levels: Floats, profiles: Profiles, share_on: Floats | None) -> Floats:
    """The probability that each profile would stain for each marker.

    A level is first drawn towards its neighbours', the more the noisier the gene. It is then cut between its
    two modes or, if they are not clear and `share_on` is given, so that this share of the cells is on.
    """
    around = profiles.graph @ levels
    own = correlation(around, levels).clip(0) ** 2
    levels = own * levels + (1 - own) * around
    order = np.argsort(levels, axis=0)
    ranked, mass = np.take_along_axis(levels, order, 0), profiles.mass[order].astype(float)
    below = mass.cumsum(axis=0)[:-1]
    centred = ranked - (mass * ranked).sum(axis=0)
    between = (mass * centred).cumsum(axis=0)[:-1] ** 2 / (below * (1 - below))
    last_off = between.argmax(axis=0)  # Otsu's threshold
    if share_on is not None:
        clear = between.max(axis=0) > TWO_MODES * (mass * centred**2).sum(axis=0)
        last_off = np.where(clear, last_off, np.abs(below - (1 - share_on)).argmin(axis=0))
    gene = np.arange(levels.shape[1])
    cut = (ranked[last_off, gene] + ranked[last_off + 1, gene]) / 2
    softness = (1 - 0.6 * own) * levels.std(axis=0) + 1e-12
    return (0.5 + (0.5 - SLIP) * np.tanh((levels - cut) / softness)).astype(np.float32)


def compositions_differ(stained: Floats, chance: Floats, profiles: Profiles) -> bool:
    """Whether some marker is on in a clearly different share of the imaged and the sequenced cells."""
    imaged, sequenced = np.nanmean(stained, axis=0), profiles.mass @ (chance > 0.5)
    sampling = (imaged * (1 - imaged)) * (1 / np.isfinite(stained).sum(axis=0) + 1 / len(profiles.group))
    return bool((np.abs(imaged - sequenced) > np.maximum(3 * np.sqrt(sampling), 0.05)).any())


def evidence(stained: Floats, chance: Floats) -> tuple[Floats, Floats]:
    """Two stacks, cells or profiles by markers by (on, off), whose product is a log likelihood ratio.

    A marker that is unknown in a cell adds nothing.
    """
    states = np.stack([stained, 1 - stained], axis=2)
    usual = np.nanmean(states, axis=0).clip(SLIP)
    ratios = np.log(np.stack([chance, 1 - chance], axis=2) / usual)
    return np.nan_to_num(states).astype(np.float32), ratios.astype(np.float32)


def unbalanced_masses(fit: Floats, site_mass: Floats, profile_mass: Floats) -> tuple[Floats, Floats]:
    """The masses that transport moves when it may shed those that have no partner. Each sums to 1.

    This is the scaling algorithm of Chizat et al. on the log likelihood ratios `fit`.
    """
    kernel = np.exp(np.clip(fit, -30, 0))
    v = np.ones_like(profile_mass)
    for _ in range(20):
        u = (kernel @ (v * profile_mass)) ** -RIGIDITY
        v = ((u * site_mass) @ kernel) ** -RIGIDITY
    sites, profiles = (
        u * site_mass * (kernel @ (v * profile_mass)),
        v * profile_mass * ((u * site_mass) @ kernel),
    )
    return sites / sites.sum(), profiles / profiles.sum()
