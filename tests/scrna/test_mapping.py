from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist

from embryodb.core.indexing import build_lineage
from embryodb.scrna import parameters
from embryodb.scrna.mapping import confidence
from embryodb.scrna.matrices import correlation, k_means, neighbours, squared_distances
from embryodb.scrna.profiles import make_profiles
from embryodb.scrna.selection import fit_selection
from embryodb.scrna.sites import sites_of, stretch
from embryodb.scrna.transport import sinkhorn
from tests.scrna.sheets import mapped, tissue
from tests.toys import random_links


@cache
def sheet_score(markers=4, change=lambda counts: counts, hide=0.0, **options):
    position, truth = tissue(300, 1)
    stained = (truth.to_numpy()[:, :markers] > 0.4).astype(float)
    stained[np.random.default_rng(0).random(stained.shape) < hide] = np.nan
    found, imputed = mapped(position, stained, change(tissue(400, 2)[1].to_numpy()), **options)
    return np.median(correlation(imputed, truth.to_numpy())[markers:]), found


@pytest.mark.parametrize(
    "options",
    [{}, {"most_profiles": 100}, {"hide": 0.4}, {"unbalanced": True}, {"change": lambda x: (x - 0.3) * 1e4}],
)
def test_a_few_markers_and_the_geometry_recover_the_other_genes(options):
    assert sheet_score(**options)[0] > 0.9


def test_gromov_wasserstein_recovers_them_too():
    score, found = sheet_score(method="gromov", most_profiles=120)
    assert score > 0.8
    assert np.isfinite(found.accuracy).all()


def test_counts_of_uneven_depth_with_dropout():
    def sequence(level):
        random = np.random.default_rng(0)
        depth = random.lognormal(0, 0.6, (len(level), 1))
        return random.poisson(10 * level * depth) * (random.random(level.shape) > 0.3)

    assert sheet_score(8, sequence)[0] > 0.8


def test_the_unit_of_expression_does_not_matter():
    assert sheet_score(change=lambda x: x * 2.0**-20)[0] == pytest.approx(sheet_score()[0], abs=0.005)


def test_cells_beyond_the_sites_take_after_their_neighbours(monkeypatch):
    monkeypatch.setattr(parameters, "MOST_SITES", 150)
    score, found = sheet_score.__wrapped__()
    assert score > 0.88
    assert found.coupling.shape[0] == len(found.support) == 300


def test_reported_accuracy_exposes_a_marker_that_the_others_cannot_predict():
    position, truth = tissue(300, 1)
    counts, stained = tissue(400, 2)[1].to_numpy(copy=True), truth.to_numpy()[:, :8] > 0.4
    random = np.random.default_rng(0)
    counts[:, 0], stained[:, 0] = random.permutation(counts[:, 0]), random.permutation(stained[:, 0])
    accuracy = mapped(position, stained, counts)[0].accuracy
    assert abs(accuracy[0]) < 0.2
    assert np.median(accuracy[1:]) > 0.7


def cell_types(kinds, seed):
    """Scattered cells of types 0 to 3, with four markers; gene 4 + t is on in type t alone."""
    random = np.random.default_rng(seed)
    markers = np.array([[1, 0, 0, 1], [0, 1, 0, 1], [0, 0, 1, 0], [1, 1, 1, 0]])[kinds]
    return np.hstack([markers, np.eye(4)[kinds]]) + 0.1 * random.random((len(kinds), 8))


@pytest.mark.parametrize("unbalanced", [None, True])
def test_unbalanced_transport_sheds_a_type_that_the_specimen_lacks(unbalanced):
    kinds = np.arange(120) % 3
    embryo, stained = tissue(120, 0)[0], cell_types(kinds, 0)[:, :4] > 0.5
    counts = cell_types(np.append(kinds, [3] * 80), 1)
    forced, free = (mapped(embryo, stained, counts, unbalanced=flag)[1] for flag in (False, unbalanced))
    assert free[:, 7].mean() < 0.08 < 0.25 < forced[:, 7].mean()
    assert (free[:, 4:].argmax(axis=1) == kinds).all()


@pytest.mark.parametrize("unbalanced", [False, None, True])
def test_a_type_that_was_not_sequenced_has_no_support(unbalanced):
    kinds = np.arange(120) % 4
    stained, counts = cell_types(kinds, 0)[:, :4] > 0.5, cell_types(np.arange(150) % 3, 1)
    found, _ = mapped(tissue(120, 0)[0], stained, counts, unbalanced=unbalanced)
    assert found.support[kinds == 3].max() < 0.3
    assert np.median(found.support[kinds < 3]) > 0.9


def test_lineage_is_chosen_where_expression_follows_it():
    random, nodes = np.random.default_rng(0), np.arange(255)
    frame = np.log2(nodes + 1).astype(int)
    lineage = build_lineage(frame=frame, position=random.random((255, 3)), parent=(nodes - 1) // 2)
    truth = sum(np.repeat(random.random((count, 30)), 128 // count, axis=0) for count in (2, 4, 8, 16))
    stained = truth[:, :3] > np.median(truth[:, :3], axis=0)
    (found, both), (_, space) = (
        mapped(lineage, stained, random.permutation(truth), lineage_weight=weight) for weight in (None, 0)
    )
    assert found.lineage_weight >= 0.5
    assert np.median(correlation(both, truth)) > np.median(correlation(space, truth)) + 0.03


@settings(max_examples=25)
@given(st.integers(4, 30), st.integers(4, 130), st.sampled_from([1, 2, 5, 45]), st.integers(0, 999))
def test_any_input_gives_a_mixture_for_each_cell(cells, sequenced, genes, seed):
    random = np.random.default_rng(seed)
    position = random.integers(random.choice([1, 2, 100]), size=(cells, 3)).astype(float)
    counts = random.poisson(random.choice([0.05, 1, 1e5]), (sequenced, genes))
    counts = counts[random.integers(random.choice([2, sequenced]), size=sequenced)]
    counts[:2] = np.array([[0], [1]])
    stained = random.choice([0, 1, np.nan], (cells, min(genes, random.choice([1, 3, 20]))))
    stained[:2] = np.array([[0], [1]])
    options = {"unbalanced": seed % 2 == 0, "most_profiles": random.choice([4, 2000])}
    with np.errstate(all="raise", under="ignore"):
        found, imputed = mapped(position, stained, counts, **options)
    for matrix in (found.coupling, found.posterior):
        np.testing.assert_allclose(matrix.sum(axis=1), 1, atol=1e-5)
    assert (found.coupling.data > 0).all() and np.isfinite(imputed).all()
    assert ((found.support >= 0) & (found.support <= 1)).all()


@pytest.mark.parametrize("rigidity", [0.5, 1])
def test_sinkhorn_in_several_calls_is_the_plain_scaling_algorithm(rigidity):
    random = np.random.default_rng(0)
    gain, (a, b) = random.normal(size=(7, 9)), (random.dirichlet(np.full(size, 5)) for size in (7, 9))
    potential = np.zeros(9)
    for _ in range(5):
        u, kernel, v = sinkhorn(gain + np.log(b) + potential, a, b, rigidity, potential, 20)
    slow, columns = np.exp(gain) * np.outer(a, b), np.ones(9)
    for _ in range(200):
        rows = a / (slow @ columns)
        columns = (b / (rows @ slow)) ** rigidity
    np.testing.assert_allclose((a * u)[:, None] * kernel * v, rows[:, None] * slow * columns, atol=1e-8)


def test_a_marker_that_is_another_gene_counts_less():
    position, truth = tissue(300, 1)
    counts, stained = tissue(400, 2)[1].to_numpy(), truth.to_numpy()[:, :10] > 0.4
    stained[:, 0] = stained[np.argsort(position[:, 0])[::-1][np.argsort(np.argsort(position[:, 0]))], 0]
    found, imputed = mapped(position, stained, counts)
    assert found.weights[0] < 0.5 < found.weights[1:].min()
    assert np.median(correlation(imputed, truth.to_numpy())[10:]) > 0.9


def test_markers_of_other_genes_give_no_support():
    position, truth = tissue(300, 1)
    found, _ = mapped(position, truth.to_numpy()[:, 20:32] > 0.4, tissue(400, 2)[1])
    assert found.support.max() < 0.3


def test_few_markers_cannot_condemn_a_mapping_but_many_can():
    assert confidence(np.zeros(2), 0.23) > 0.4 and confidence(np.zeros(13), 0.23) < 0.01
    assert confidence(np.full(13, 0.3), 0.23) > 0.99 and confidence(np.array([np.nan]), 0.23) == 0.5


def test_more_is_expected_of_clean_counts():
    assert confidence(np.full(12, 0.13), 0.9) < 0.1 and confidence(np.full(12, 0.13), 0.23) > 0.8


def test_a_batch_effect_is_removed():
    position, truth = tissue(300, 1)
    counts, batch = tissue(400, 2)[1].to_numpy(), np.arange(400) % 2
    counts = counts + batch[:, None] * np.random.default_rng(0).random(40)
    stained = truth.to_numpy()[:, :6] > 0.4

    def score(**options):
        found, imputed = mapped(position, stained, counts, **options)
        return np.median(correlation(imputed, truth.to_numpy())), found.unbalanced

    corrected, shed = score(batch=batch)
    assert not shed and corrected > max(0.85, score(unbalanced=False)[0] + 0.05)


def test_a_stretch_has_each_cell_that_lives_in_it_once():
    lineage = build_lineage(**random_links(0))
    present, (birth, end) = lineage.rows_at(6), lineage.lifetimes
    time = lineage.time[present[0]]
    rows, wanted = stretch(lineage, present, time / 2, time + 1), (birth < time + 1) & (end > time / 2)
    assert sorted(lineage.cell[rows]) == list(np.flatnonzero(wanted)) and len(rows) > len(present)
    assert list(rows[: len(present)]) == list(stretch(lineage, present, time, time)) == list(present)


@pytest.mark.parametrize("seed", range(3))
def test_lineage_distance_counts_the_divisions_between_cells(seed):
    lineage = build_lineage(**random_links(seed))
    rows = lineage.rows_at(8)

    def line(cell):
        return set() if cell < 0 else {cell} | line(lineage.cells.parent[cell])

    lines = [line(cell) for cell in lineage.cell[rows]]
    slow = [[len(a ^ b) if a & b else 2 * max(map(len, lines)) for b in lines] for a in lines]
    sites = sites_of(lineage, rows, len(rows), np.zeros((len(rows), 1)), 8, 8)
    np.testing.assert_array_equal(sites.in_lineage(sites), slow)


def test_neighbours_are_the_nearest_others_even_among_equal_points():
    points = np.random.default_rng(0).integers(3, size=(60, 2)).astype(float)
    columns, distance = neighbours(squared_distances(points, points), 4)
    slow = cdist(points, points, "sqeuclidean") + np.diag(np.full(60, np.inf))
    np.testing.assert_allclose(distance, np.sort(slow)[:, :4])
    np.testing.assert_allclose(distance, np.take_along_axis(slow, columns, 1))


def test_correlation_skips_unknown_values():
    a, b = np.random.default_rng(0).random((2, 20, 1))
    b[:5] = np.nan
    assert correlation(a, b)[0] == pytest.approx(np.corrcoef(a[5:, 0], b[5:, 0])[0, 1])


def test_k_means_never_joins_far_clusters():
    kind = np.arange(90) % 3
    points = kind[:, None] * 100 + np.random.default_rng(0).random((90, 2))
    group = k_means(points, 20, np.random.default_rng(0))
    assert len(set(zip(group, kind, strict=True))) == group.max() + 1 <= 20


def test_of_many_genes_the_variable_ones_place_the_cells(monkeypatch):
    monkeypatch.setattr(parameters, "VARIABLE_GENES", 60)
    random, kind = np.random.default_rng(0), np.arange(200) % 2
    rate = np.tile(random.uniform(0.5, 5, 1000), (200, 1))
    rate[:, -20:] *= 2 * kind[:, None]
    counts = sparse.csr_array(random.poisson(rate).astype(np.float32))
    first = make_profiles(counts, np.arange(1), 200, random).embedding[:, :1]
    assert abs(correlation(first, kind[:, None].astype(float))[0]) > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_an_axis_along_which_no_marker_varies_is_doubted(seed):
    def with_bands(position, genes):
        return np.hstack([np.exp(-((position[:, :1] - [10, 40, 75]) ** 2) / 400), genes])

    position, truth = tissue(300, 2 * seed + 1)
    stained, counts = with_bands(position, truth)[:, :3] > 0.5, with_bands(*tissue(400, 2 * seed + 2))
    found, _ = mapped(position, stained, counts)
    from_midline = abs(position[:, 1] - 25)
    assert np.median(found.support[from_midline > 15]) < 0.5 < np.median(found.support[from_midline < 5])


def test_markers_along_both_axes_leave_no_doubt():
    _, found = sheet_score(8)
    assert found.certainty.min() > 0.9 and not found.unbalanced


@pytest.mark.parametrize("lacks", [False, True])
def test_selection_sheds_a_population_only_if_its_markers_never_occur(lacks):
    kind, code = np.arange(40) % 4, np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0]], np.float32)
    stained, diffusion = code[np.arange(600) % (4 - lacks)], np.eye(4, dtype=np.float32)[kind] - 0.25
    stained[::7, 2] = np.nan
    masses = (np.full(count, 1 / count, np.float32) for count in (600, 40))
    kept, gain = fit_selection(stained, next(masses), 20 * code[kind] - 10, diffusion, next(masses), 0.1)
    assert kept[kind < 3].min() > 0.9 and (kept[kind == 3].max() < 0.05) == lacks
    assert gain == pytest.approx(0.9 * np.log(4 / 3) * lacks, abs=0.015)


def test_depth_is_found_in_raw_and_in_normalised_counts_alone():
    random = np.random.default_rng(0)
    depth = random.lognormal(0, 0.5, (100, 1))
    counts = random.poisson(depth * np.ones(300) / 2)

    def found(values):
        return make_profiles(sparse.csr_array(values.astype(np.float32)), np.arange(1), 100, random).log_depth

    for values in (counts, counts / depth, 100 * counts / depth, np.log1p(counts / depth)):
        assert np.corrcoef(found(values), np.log(depth[:, 0]))[0, 1] > 0.95
    graded = (counts > 0) * random.random(counts.shape)
    assert not found(graded).any()
    graded[:, 0] = 1e-9 * depth[:, 0]
    assert not found(graded).any()


@pytest.mark.parametrize("molecules", [0.1, 2])
def test_logarithms_of_normalised_counts_give_the_same_profiles(molecules):
    random = np.random.default_rng(0)
    counts = random.poisson(molecules * random.lognormal(0, 0.5, (100, 1)) * random.lognormal(0, 1, 300))
    values = (1e4 * counts / counts.sum(axis=1, keepdims=True)).astype(np.float32)
    plain, logged = (
        make_profiles(sparse.csr_array(one), np.arange(3), 100, np.random.default_rng(0))
        for one in (values, np.log1p(values))
    )
    assert logged.log_depth == pytest.approx(plain.log_depth, abs=1e-3)
    assert logged.markers == pytest.approx(plain.markers, abs=1e-3)


def test_a_tissue_that_the_specimen_lacks_is_found_from_graded_markers():
    position, truth = tissue(800, 1)
    position, truth = (np.asarray(one)[position[:, 0] > 28] for one in (position, truth))
    counts = tissue(800, 2)[1]
    (found, free), (_, forced) = (
        mapped(position, truth[:, :12] > 0.4, counts, unbalanced=flag) for flag in (None, False)
    )
    scores = [np.median(correlation(imputed, truth)[12:]) for imputed in (forced, free)]
    assert found.unbalanced and scores[1] > 0.97 and 1 - scores[1] < 0.7 * (1 - scores[0])
