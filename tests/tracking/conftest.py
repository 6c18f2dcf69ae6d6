import numpy as np
import pytest

from embryodb.simulate import make_individual, make_species
from testbed.tracking_cases import case_of


@pytest.fixture(scope="session")
def embryo():
    """A small simulated embryo, with names and volumes."""
    return make_individual(make_species(3, cells=60, founders=6), 1, frame_minutes=3).lineage


@pytest.fixture(scope="session")
def case(embryo):
    return case_of(embryo)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
