"""A transport problem between sites and profiles, at full size and in outline."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from embryodb.core.lineage import Floats, Ints
from embryodb.scrna.arrays import Neighbours, group_means, k_means, neighbours
from embryodb.scrna.geometry import regions

OUTLINE = 200  # regions and groups of profiles


@dataclass(frozen=True)
class Problem:
    distance: Floats  # squared, between sites
    near: Neighbours
    site_mass: Floats
    states: Floats  # sites by markers by (on, off)
    components: Floats
    diffusion: Floats
    profile_mass: Floats
    ratios: Floats  # profiles by markers by (on, off): the log likelihood ratio of that state

    def factors(self, markers: Ints) -> tuple[Floats, Floats]:
        """Two matrices, `a @ b.T` of which is how well each site and profile agree in these markers."""
        states, ratios = (side[:, markers].reshape(len(side), -1) for side in (self.states, self.ratios))
        return states, ratios


@dataclass(frozen=True)
class Outline:
    """A small problem between regions of the embryo and groups of profiles."""

    problem: Problem
    halfway: Problem  # between the sites themselves and the groups
    region: Ints  # of each site
    means: sparse.csr_array  # groups by profiles


def outline(full: Problem, random: np.random.Generator) -> Outline:
    region, group = regions(full.distance, OUTLINE, random), k_means(full.components, OUTLINE, random)
    sites, profiles = group_means(region, full.site_mass), group_means(group, full.profile_mass)
    between = sites @ (sites @ full.distance).T
    within = between.diagonal() / 2
    distance = np.maximum(between - within - within[:, None], 0)
    halfway = replace(
        full,
        components=profiles @ full.components,
        diffusion=profiles @ full.diffusion,
        profile_mass=np.bincount(group, full.profile_mass).astype(np.float32),
        ratios=np.tensordot(profiles.toarray(), full.ratios, 1),
    )
    small = replace(
        halfway,
        distance=distance,
        near=neighbours(distance, len(distance)),
        site_mass=np.bincount(region, full.site_mass).astype(np.float32),
        states=np.tensordot(sites.toarray(), full.states, 1),
    )
    return Outline(small, halfway, region, profiles)
