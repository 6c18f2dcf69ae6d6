import pytest

import embryodb
from embryodb.atlas import transaction
from embryodb.commands.values import store_values
from embryodb.simulate import fix, make_genes, make_individual, make_species
from tests.toys import add


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """Three pooled movies of different speeds, the first with a reporter; a stain; and one that fits nothing."""
    atlas = tmp_path_factory.mktemp("plotting") / "study.atlas"
    species = make_species(1, cells=60, founders=8)
    genes = make_genes(species, 1, 0, origins=3)
    for seed, speed in enumerate((1, 0.8, 1.25)):
        lineage = make_individual(
            species, seed, frame_minutes=8, speed=speed, genes=genes, place_jitter=0.15
        ).lineage
        add(atlas, f"live{seed}", lineage)
        if not seed:
            with transaction(atlas, "import", {}) as run:
                store_values(run, "live0", lineage, "gene1", lineage.features["gene1"])
    for name, kind in (("stain", species), ("stranger", make_species(2, cells=600, founders=30))):
        add(atlas, name, fix(make_individual(kind, 7), kind.duration * 0.95, 0).lineage, kind="fixed")
    embryodb.pool(atlas)
    embryodb.register(atlas, to="canonical")
    embryodb.express(atlas, on="canonical")
    return atlas
