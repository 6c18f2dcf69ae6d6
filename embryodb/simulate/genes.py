"""Genes that come on in known cells at known times, and stay on in their clones."""

from dataclasses import dataclass

import numpy as np

from embryodb.core.lineage import Floats, Ints
from embryodb.simulate.species import Species


@dataclass(frozen=True)
class Gene:
    name: str
    origins: Ints  # the species's cells in which it comes on, independently; all others inherit it
    onset: Floats  # for each of the species's cells, when it or its ancestor came on; infinite if never


def make_genes(species: Species, count: int = 3, seed: int = 0, *, origins: int = 6) -> list[Gene]:
    """Draw `gene1`, `gene2` and so on. Each comes on in up to `origins` unrelated cells, early to late."""
    rng = np.random.default_rng([seed, 2])
    genes = []
    for number in range(count):
        own = np.zeros(len(species.parent))
        for time in np.sort(rng.uniform(0.03, 0.6, origins)) * species.duration:
            alive = (species.birth <= time) & (time < species.birth + species.cycle)
            if len(free := np.flatnonzero(alive & (species.inherit(own) == 0))):
                own[rng.choice(free)] = time
        onset = species.inherit(own)
        genes.append(Gene(f"gene{number + 1}", np.flatnonzero(own), np.where(onset > 0, onset, np.inf)))
    return genes


def signal(level: Floats, brightness: float, noise: float, rng: np.random.Generator) -> Floats:
    """What a microscope measures of levels from 0 to 1: a background, uneven gain and additive noise."""
    gain = rng.lognormal(0, noise, len(level))
    return brightness * (0.2 + level * gain + 0.5 * noise * rng.normal(size=len(level)))
