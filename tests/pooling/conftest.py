import pytest

from embryodb.simulate import make_individual, make_species


@pytest.fixture(scope="session")
def species():
    return make_species(0, cells=90, founders=16)


@pytest.fixture(scope="session")
def embryos(species):
    """Six named embryos of one species, in one pose."""
    return [make_individual(species, seed).lineage for seed in range(6)]


@pytest.fixture
def atlas(tmp_path):
    return tmp_path / "pool.atlas"
