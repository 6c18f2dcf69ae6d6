"""How much of each site and profile is to be transported, where the two sides differ in their cell types."""

from dataclasses import dataclass, replace

import numpy as np

from embryodb.core.lineage import Floats
from embryodb.scrna.geometry import Geometry
from embryodb.scrna.markers import Levels, evidence
from embryodb.scrna.problem import Problem
from embryodb.scrna.profiles import Profiles
from embryodb.scrna.surplus import counterparts

RIGIDITY = 0.5  # of the masses in unbalanced transport: 0 lets them go, 1 holds them


@dataclass(frozen=True)
class Balance:
    problem: Problem
    unbalanced: bool
    resemblance: Floats  # per site, 0 to 1: near 0 where no sequenced cells have its markers


def balance(
    stained: Floats, geometry: Geometry, levels: Levels, profiles: Profiles, unbalanced: bool | None
) -> Balance:
    """The transport problem. With `unbalanced` None, masses change only if the markers call for it."""
    kept = np.ones_like(profiles.mass) if unbalanced is False else counterparts(stained, levels, profiles)
    mass, thinned = kept * profiles.mass / (kept @ profiles.mass), bool(kept.min() < 1)
    share = np.nanmean(stained, axis=0)
    chance = levels.chance_on(mass, None if unbalanced and not thinned else share)
    if unbalanced is None:
        unbalanced = _shares_differ(stained, share, mass @ (chance > 0.5), len(profiles.group))
    states, ratios = evidence(stained, chance)
    sites = np.full(len(geometry.sites), 1 / len(geometry.sites), np.float32)
    problem = Problem(
        geometry.between,
        geometry.near,
        sites,
        states[geometry.sites],
        profiles.components,
        profiles.diffusion,
        mass,
        ratios,
    )
    left, right = problem.factors(np.arange(len(share)))
    site_mass, profile_mass = _unbalanced_masses(left @ right.T, sites, mass)
    if unbalanced:
        problem = replace(problem, site_mass=site_mass, profile_mass=profile_mass)
    return Balance(problem, unbalanced or thinned, np.minimum(site_mass / np.median(site_mass), 1))


def _shares_differ(stained: Floats, imaged: Floats, sequenced: Floats, count: int) -> bool:
    """Whether some marker is on in a clearly different share of the imaged and of the `count` sequenced cells."""
    sampling = imaged * (1 - imaged) * (1 / np.isfinite(stained).sum(axis=0) + 1 / count)
    return bool((np.abs(imaged - sequenced) > np.maximum(3 * np.sqrt(sampling), 0.05)).any())


def _unbalanced_masses(fit: Floats, site_mass: Floats, profile_mass: Floats) -> tuple[Floats, Floats]:
    """The masses that transport moves when it may shed those that have no partner. Each sums to 1.

    This is the scaling algorithm of Chizat et al. on the log likelihood ratios `fit`.
    """
    kernel = np.exp(np.clip(fit, -30, 0))
    v = np.ones_like(profile_mass)
    for _ in range(20):
        u = (kernel @ (v * profile_mass)) ** -RIGIDITY
        v = ((u * site_mass) @ kernel) ** -RIGIDITY
    sites = u * site_mass * (kernel @ (v * profile_mass))
    profiles = v * profile_mass * ((u * site_mass) @ kernel)
    return sites / sites.sum(), profiles / profiles.sum()
