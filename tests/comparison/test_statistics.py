import numpy as np
import pytest
from scipy import stats

from embryodb.comparison.cohort import _without_cycles
from embryodb.comparison.linear_model import (
    Design,
    benjamini_hochberg,
    moderated_test,
    proportion_test,
    stagewise_q,
    strongest_clade,
    variance_prior,
    welch_test,
)
from embryodb.core.statistics import median


def design(n, controls, batch=None):
    count = n + controls
    return Design(np.arange(count) < n, np.zeros(count, int) if batch is None else np.array(batch))


@pytest.mark.parametrize("n", [1, 2, 5])
def test_whole_embryos_get_the_less_sure_of_scipys_two_tests(n):
    values = np.random.default_rng(n).normal(size=(n + 6, 4)) * np.arange(1, n + 7)[:, None]
    values[-1, 0] = np.nan
    found = welch_test(values, design(n, 6))
    for column, one in enumerate(values.T):
        groups = one[:n], one[n:][np.isfinite(one[n:])]
        both = [stats.ttest_ind(*groups, equal_var=equal) for equal in {True, n == 1}]
        expected = max(both, key=lambda test: test.pvalue)
        assert found.p[column] == pytest.approx(expected.pvalue)
        assert found.effect[column, 0] + found.margin[column] == pytest.approx(
            expected.confidence_interval().high
        )


def test_batches_are_those_of_a_regression():
    batch = [0, 1, 1, 0, 0, 0, 1, 2, 2]
    values = np.random.default_rng(0).normal(size=(9, 1)) + 10 * np.array(batch)[:, None]
    columns = np.c_[np.arange(9) < 3, np.eye(3)[batch]]
    assert welch_test(values, design(3, 6, batch)).effect[0] == pytest.approx(
        np.linalg.lstsq(columns, values)[0][0]
    )
    assert design(3, 6, batch).is_confounded(np.isin(np.arange(9), [0, 6, 7]))
    assert not design(3, 6, batch).is_confounded(np.ones(9, bool))


@pytest.mark.parametrize(
    ("n", "tail", "rank"), [(1, 5, 1), (1, 100, 1), (2, 4, 1), (8, 4, 1), (1, 6, 3), (8, 6, 3)]
)
def test_p_is_calibrated_under_heavy_tails_and_unequal_variances(n, tail, rank):
    rng, shape = np.random.default_rng(0), (n + 12, 3000)
    values = rng.normal(size=(*shape, rank)) / np.sqrt(rng.chisquare(tail, shape) / tail)[..., None]
    values *= rng.lognormal(0, 0.3, (shape[1], rank))
    found = moderated_test(values, design(n, 12), np.zeros(shape[1]), rank=rank)
    assert 0.015 < (found.p < 0.05).mean() < 0.07 and (found.p < 0.002).mean() < 0.004
    assert ((found.p < 0.05) == (np.linalg.norm(found.effect, axis=1) > found.margin)).all()


def test_one_wild_embryo_among_several_makes_no_finding_and_hides_none():
    values = np.random.default_rng(0).normal(size=(16, 500, 1))
    values[0, :2] += 30
    values[:4, 1:3] += 10
    found = moderated_test(values, design(4, 12), np.zeros(500))
    assert found.p[0] > 0.05 and found.p[2] < 1e-8 and found.p[1] < 0.01
    assert found.effect[2, 0] == pytest.approx(10, abs=1.5)


def test_the_variance_prior_recovers_its_trend_and_degrees_of_freedom():
    rng, covariate = np.random.default_rng(0), np.linspace(0, 1, 5000)
    variance = np.exp(covariate) * 10 / rng.chisquare(10, 5000) * rng.chisquare(4, 5000) / 4
    prior, df = variance_prior(variance, np.full(5000, 4.0), covariate)
    assert df == pytest.approx(10, rel=0.25) and prior[500:-500] == pytest.approx(
        np.exp(covariate[500:-500]), rel=0.12
    )


def test_presence_is_rare_only_where_controls_agree():
    present = np.ones((12, 300))
    present[:2, :2] = 0
    present[2:7, 1] = 0
    low, high, p = proportion_test(present, design(2, 10))
    assert p[0] < 1e-3 and p[1] > 0.2 and (p[2:] == 1).all() and high[0] < 0 and low[2] < 0 < high[2]


def test_q_is_scipys_and_weights_move_it():
    p = np.random.default_rng(0).random(50) ** 3
    assert benjamini_hochberg(np.append(p, np.nan))[:-1] == pytest.approx(stats.false_discovery_control(p))
    assert benjamini_hochberg(np.array([0.03, 0.03, 1, 1]), np.array([3, 1, 1, 1])) == pytest.approx(
        [0.06, 0.09, 1, 1]
    )


def test_cells_are_tested_within_a_clade_only_if_it_differs():
    clade = strongest_clade(
        np.array([-1, 0, 1, 1, 0, -1]),
        np.array([0.3, 0.001, np.nan, np.nan, 0.2, np.nan]),
        np.array([5, 3, 1, 1, 1, 1]),
    )
    assert clade.tolist() == [0, 1, 1, 1, 0, -1]
    p, clade = np.r_[0.01, 0.01, 0.01, np.ones(97)], np.r_[0, 0, np.ones(98, int)]
    assert stagewise_q(p, np.ones(100), clade, np.array([0.002, 0.9]))[:3] == pytest.approx(
        [0.02, 0.02, 2 / 3]
    )


def test_median_is_numpys():
    values = np.random.default_rng(0).normal(size=(7, 20))
    values[1:][values[1:] > 0.3] = np.nan
    assert median(values) == pytest.approx(np.nanmedian(values, 0)) and np.isnan(median(np.full(3, np.nan)))


def test_contradictory_names_leave_a_forest():
    assert _without_cycles([1, 2, 0, 0, 4]).tolist() == [-1, 2, 0, 0, -1]
