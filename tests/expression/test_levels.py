"""Levels on the tree."""

import numpy as np
import pytest

import embryodb
from embryodb.commands.values import read_signal
from embryodb.expression.levels import smooth
from embryodb.store.genes import read_levels
from testbed import expression_cases as cases

MOVIE = cases.binary_tree(30, 4, 5)
FOUNDER = MOVIE.cells.root[MOVIE.cell] // 15
LEVEL = (FOUNDER - 12).clip(0) * 50 * (1 + MOVIE.frame / 10)  # graded over founders, and rising
GAINS, SPREAD = (0.25, 1, 4), 0.2


def embryo(random, gain=1):
    own = random.lognormal(-(SPREAD**2) / 2, SPREAD, len(MOVIE.cells))[MOVIE.cell]
    return gain * random.normal(100 + LEVEL * own, 10)


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("levels"), np.random.default_rng(0)
    cases.write_movie(folder, MOVIE, [("own", embryo(random))])
    stains = {}
    for frame in (2, 17):
        rows = MOVIE.rows_at(frame)
        stains |= {f"{frame} {gain}": ("g", rows, embryo(random, gain)[rows], rows) for gain in GAINS}
    cases.write_stains(folder, MOVIE, stains, probability=0.99)
    embryodb.express(folder)
    return embryodb.open(folder)


def levels(atlas, gene):
    return atlas.sql("FROM expression_levels WHERE gene = ? ORDER BY cell, frame", [gene])


@pytest.mark.parametrize("seed", range(5))
def test_the_smoother_equals_a_dense_solve(seed):
    random, count = np.random.default_rng(seed), 12
    parent = np.array([random.integers(-1, node) for node in range(count)])
    step, mean = random.uniform(0.1, 2, count), random.normal(size=count)
    precision = random.uniform(0.5, 3, count) * ((parent < 0) | (random.random(count) < 0.5))
    edges = (np.eye(count) - np.eye(count)[parent])[parent >= 0]
    covariance = np.linalg.inv(np.diag(precision) + edges.T / step[parent >= 0] @ edges)
    expected = covariance @ (mean := mean * precision)
    smooth(parent, step, precision, mean)
    assert mean == pytest.approx(expected)
    assert 1 / precision == pytest.approx(np.diag(covariance))


def test_replicates_of_different_brightness_give_every_nucleus_a_level(atlas):
    found = levels(atlas, "g")
    assert found.nucleus.tolist() == MOVIE.nucleus.tolist()
    for frame in (2, 9, 17, 19):  # stained, between the stains, stained, and after them
        at = MOVIE.frame == frame
        assert np.corrcoef(found.level[at], LEVEL[at])[0, 1] > 0.96
        assert found.level[at].sum() == pytest.approx(LEVEL[at].sum(), rel=0.2)
    assert found.level[LEVEL == 0].mean() < 15
    assert found.n_embryos.tolist() == (3 * np.isin(MOVIE.frame // 5, [0, 3])).tolist()


def test_the_spread_is_kept_apart_from_the_error_of_the_mean(atlas):
    found = levels(atlas, "g")
    bright, between = (found[(LEVEL > 500) & (MOVIE.frame == frame)] for frame in (17, 9))
    assert (bright.spread / bright.level).median() == pytest.approx(SPREAD, abs=0.05)
    assert (bright.se < bright.spread).mean() > 0.95
    assert (between.se / between.level).median() > (bright.se / bright.level).median()
    assert found.sd.to_numpy() == pytest.approx(np.hypot(found.se, found.spread))
    another = embryo(np.random.default_rng(1)) - 100
    assert (
        0.85
        < (abs(another - found.level) < 1.645 * found.sd)[(MOVIE.frame == 17) & (LEVEL > 0)].mean()
        < 0.99
    )


def test_a_movies_own_levels_are_its_values_less_their_background(atlas):
    signal = read_signal(atlas.snapshot, "movie", MOVIE, "own")
    assert abs(signal[LEVEL == 0].mean()) < 3
    assert np.corrcoef(levels(atlas, "own").level, signal)[0, 1] > 0.995
    stored = atlas.sql("SELECT value - background AS signal FROM expression_scores WHERE gene = 'own'")
    assert stored.signal.to_numpy() == pytest.approx(signal, abs=0.01)


def test_python_reads_what_sql_does(atlas):
    found, read = levels(atlas, "g"), read_levels(atlas.snapshot, "movie", MOVIE, "g")
    for column in ("level", "sd", "se", "spread", "n_embryos"):
        assert found[column].to_numpy() == pytest.approx(getattr(read, column), rel=1e-4, abs=1e-3)
    variance = atlas.sql("FROM expression_variance('movie', 'g', 9, measure := 'level')").total[0]
    assert variance == pytest.approx(read.level[MOVIE.frame == 9].var(), rel=1e-4)
