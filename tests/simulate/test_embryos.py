import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from embryodb.core.errors import EmbryoDBError
from embryodb.simulate import fix, make_genes, make_individual, make_species

SPECIES = make_species()
GENES = make_genes(SPECIES)
ONE = make_individual(SPECIES, 1, genes=GENES)


def last_cells(species):
    cells = np.setdiff1d(np.arange(len(species.parent)), species.parent)
    return cells, species.path[cells, -1]


@pytest.mark.parametrize(
    ("founders", "cells", "spiralian"), [(38, 300, False), (38, 300, True), (4, 5, False), (8, 1500, True)]
)
def test_founders_divide_into_as_many_cells_as_asked_and_keep_their_volume(founders, cells, spiralian):
    species = make_species(2, cells=cells, founders=founders, spiralian=spiralian)
    last, _ = last_cells(species)
    assert ((species.parent < 0).sum(), len(last)) == (founders, cells)
    assert species.volume[last].sum() == pytest.approx(species.volume[:founders].sum())
    assert len({name.lower() for name in species.name}) == len(species.name)
    assert all(species.name[c][:-1] == species.name[p] for c, p in enumerate(species.parent) if p >= 0)


def test_a_species_that_cannot_grow_is_refused():
    with pytest.raises(EmbryoDBError, match="more cells than founders"):
        make_species(cells=20)


def test_a_seed_repeats_exactly():
    assert np.array_equal(make_individual(make_species(), 1).lineage.position, ONE.lineage.position)
    assert not np.array_equal(make_species(1).path[0], SPECIES.path[0])


def test_nuclei_do_not_overlap():
    rows = ONE.lineage.rows_at(ONE.lineage.frames[-1])
    position, radius = ONE.lineage.position[rows], np.cbrt(ONE.lineage.volume[rows] * 3 / 4 / np.pi)
    distance, nearest = (found[:, 1] for found in KDTree(position).query(position, 2))
    assert np.mean(distance > radius + radius[nearest]) > 0.97


def test_a_spiralian_is_nearly_fourfold_and_chiral_with_deep_macromeres():
    species = make_species(spiralian=True)
    cells, position = last_cells(species)

    def misfit(points):
        turns = Rotation.from_euler("z", np.arange(45, 316, 5)[:, None], degrees=True)
        return min(np.median(KDTree(position).query(turn.apply(points))[0]) for turn in turns)

    assert 0.1 < misfit(position) < misfit(position * [1, -1, 1]) / 3
    largest = np.argsort(-species.volume[cells])[:4]
    assert sorted(species.name[cells[largest]]) == ["A0", "B0", "C0", "D0"]
    depth = np.linalg.norm(position, axis=1)
    assert depth[largest].max() < np.median(depth)


@pytest.mark.parametrize("options", [{}, {"start": 0.3, "end": 0.8, "speed": 1.3}, {"frame_minutes": 90}])
def test_an_individual_follows_its_species_tree(options):
    one = make_individual(SPECIES, 3, **options)
    lineage = one.lineage
    assert np.array_equal(lineage.cells.given_name[lineage.cell], SPECIES.name[one.cell])
    planned, mother = one.cell[lineage.cells.first_row], lineage.cells.parent
    assert np.array_equal(SPECIES.parent[planned[mother >= 0]], planned[mother[mother >= 0]])
    assert np.array_equal(lineage.predecessor < 0, lineage.frame == 0)
    start = options.get("start", 0) * SPECIES.duration
    assert np.allclose(one.stage, start + options.get("speed", 1) * lineage.time)


def test_neighbours_stray_from_the_plan_together():
    rows = ONE.lineage.rows_at(ONE.lineage.frames[-1])
    planned = SPECIES.position(ONE.cell[rows], ONE.stage[rows])
    stray = ONE.lineage.position[rows] - planned
    nearest = KDTree(planned).query(planned, 2)[1][:, 1]
    assert np.corrcoef(stray.ravel(), stray[nearest].ravel())[0, 1] > 0.4


@pytest.mark.parametrize("gene", GENES, ids=lambda gene: gene.name)
def test_a_gene_comes_on_at_its_origins_stays_on_and_is_reported(gene):
    on, before = ONE.states[gene.name], ONE.lineage.predecessor
    was_on = on[before] & (before >= 0)
    assert on[was_on].all()
    new = ONE.cell[on & ~was_on]
    assert (np.isin(new, gene.origins) | np.isin(SPECIES.parent[new], gene.origins)).all()
    value = ONE.lineage.features[gene.name].to_numpy()
    assert np.percentile(value[on], 5) > np.percentile(value[~on], 95)


def test_a_fixed_specimen_keeps_its_truth_and_is_stained_at_any_brightness():
    fixed, bright = (fix(ONE, 151, brightness=brightness) for brightness in (1, 500))
    real = fixed.source >= 0
    assert (fixed.frame, fixed.stage, fixed.lineage.frames.tolist()) == (30, 150, [0])
    assert (ONE.lineage.frame[fixed.source[real]] == 30).all()
    assert real.sum() < len(ONE.lineage.rows_at(30))
    on = fixed.states["gene1"]
    assert np.array_equal(on, ONE.states["gene1"][fixed.source] & real)
    stain = fixed.lineage.features["gene1"].to_numpy()
    assert stain[on].min() > np.percentile(stain[~on], 95)
    assert np.allclose(bright.lineage.features["gene1"], 500 * stain)
