import numpy as np
import pytest

from embryodb.expression.normalise import normalise
from embryodb.formats import ReadOptions, read_lineage

COUNT = 300

STAINS = {
    "on an offset": lambda r, on, z: np.where(on, r.normal(1000, 200, COUNT), r.normal(100, 15, COUNT)),
    "rough background": lambda r, on, z: np.where(on, r.normal(400, 60, COUNT), r.normal(100, 30, COUNT)),
    "skewed": lambda r, on, z: r.lognormal(2.3 * on, 0.3),
    "subtracted": lambda r, on, z: r.normal(0, 30, COUNT) + on * r.lognormal(6.4, 0.3, COUNT),
    "clipped": lambda r, on, z: np.maximum(0, r.normal(0, 30, COUNT) + on * r.lognormal(6.4, 0.3, COUNT)),
    "exact zeros": lambda r, on, z: on * r.lognormal(6, 0.5, COUNT),
    "counts": lambda r, on, z: r.poisson(1 + 25 * on),
    "all fades tenfold": lambda r, on, z: r.lognormal(1.8 * on, 0.15) * 10**-z,
    "signal fades tenfold": lambda r, on, z: (
        r.normal(100, 10, COUNT) + on * r.lognormal(6.8, 0.2, COUNT) * 10**-z
    ),
}


def scores(values, position=None):
    position = np.random.default_rng(1).random((len(values), 3)) if position is None else position
    return normalise(values, position, np.zeros(len(values)))


@pytest.mark.parametrize("share", [0, 0.01, 0.3, 0.95])
@pytest.mark.parametrize("kind", STAINS)
def test_a_gene_may_be_on_nowhere_or_nearly_everywhere(kind, share):
    random = np.random.default_rng(0)
    on, position = np.arange(COUNT) < share * COUNT, random.random((COUNT, 3))
    called = scores(STAINS[kind](random, on, position[:, 2]), position) > 0.5
    assert np.mean(called != on) <= (0.03 if share > 0.1 else 0.01)


@pytest.mark.parametrize("brightness", [1e-6, 0.01, 100, 1e9])
def test_brightness_does_not_matter(brightness):
    values = STAINS["on an offset"](np.random.default_rng(0), np.arange(COUNT) < 60, None)
    assert scores(values * brightness) == pytest.approx(scores(values), abs=1e-6)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 1, np.nan, 1], [0, 1, np.nan, 1]),
        ([1, 1], [1, 1]),
        ([0, 0], [0, 0]),
        ([7, 7], [0, 0]),
        ([0, 255, 0], [0, 1, 0]),
        ([10.5, 12, np.nan, 900, 1000], [0, 0, np.nan, 1, 1]),
        ([101, 99, 100], [0, 0, 0]),
    ],
)
def test_few_values(values, expected):
    assert scores(np.array(values, float)) == pytest.approx(expected, abs=0.02, nan_ok=True)


@pytest.mark.parametrize("seed", range(30))
def test_any_values_get_scores(seed):
    random = np.random.default_rng(seed)
    count = random.choice([3, 5, 40, 1200])
    values = random.choice([0, 1e-30, 1, -5, 1e30, 2.5], count, p=random.dirichlet(np.full(6, 0.3)))
    values = values * random.lognormal(0, seed % 2, count)
    with np.errstate(all="raise", under="ignore"):
        found = scores(values, random.random((count, 3)) * (seed % 3))
    assert ((found >= 0) & (found <= 1)).all()


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [("CD20071029_noRFP", 0, 0.01), ("CD20071015_end-1_1", 0.03, 0.07), ("CD20081111_B0310_2_8_L2", 0.85, 1)],
)
def test_real_embryos_live_and_in_one_frame(data, name, least, most):
    movie = read_lineage(data / "lineage/celegans_epic" / f"{name}.csv.gz", ReadOptions(genes=("g",)))
    values, position = movie.features["g"].to_numpy(), movie.position * [0.09, 0.09, 1]
    rows = movie.rows_at(movie.frames[-15])
    assert least <= np.mean(normalise(values, position, movie.frame)[rows] > 0.5) <= most
    assert least <= np.mean(scores(values[rows], position[rows]) > 0.5) <= most
