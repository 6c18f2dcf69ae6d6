import pytest

import embryodb
from tests.comparison.embryos import embryo, movie, store


@pytest.fixture(scope="session")
def controls():
    return [embryo(seed, pace=1 + 0.02 * (seed % 3)) for seed in range(8)]


@pytest.fixture(scope="session")
def compared(tmp_path_factory):
    """Four wild types, and two mutants in which La is quick, Kp displaced and the gene dim."""
    atlas = tmp_path_factory.mktemp("comparison") / "study.atlas"
    phenotype = {"cycles": {"La": 0.6}, "shifts": {"Kp": (0, 0, 6)}, "levels": {"Na": 0.25}}
    specimens = {
        f"wt{seed}": (movie(seed, until=110), {"strain": "wt", "day": seed % 2}) for seed in range(4)
    }
    specimens |= {
        f"mutant{seed}": (movie(seed, until=110, **phenotype), {"strain": "mut", "day": 7}) for seed in (4, 5)
    }
    store(atlas, specimens)
    embryodb.compare(atlas, by="strain", control="wt")
    return atlas
