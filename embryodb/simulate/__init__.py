"""Seeded embryos with known truth, for the demo, tests and benchmarks."""

from embryodb.core.geometry import smooth_field
from embryodb.simulate.individuals import Individual, make_individual
from embryodb.simulate.species import Gene, Species, make_genes, make_species
from embryodb.simulate.specimens import Disguised, Fixed, disguise, fix

__all__ = [
    "Disguised",
    "Fixed",
    "Gene",
    "Individual",
    "Species",
    "disguise",
    "fix",
    "make_genes",
    "make_individual",
    "make_species",
    "smooth_field",
]
