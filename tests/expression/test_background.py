import numpy as np
import pandas as pd
import pytest
from scipy.spatial.transform import Rotation

from embryodb.expression.background import Control, score_values
from embryodb.formats import ReadOptions, read_lineage
from testbed import expression_stains as hard
from testbed.expression_stains import REGIONS, ball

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


def scored(*arguments, **options):
    return score_values(*arguments, **options).score()


def scores(values, position=None):
    position = np.random.default_rng(1).random((len(values), 3)) if position is None else position
    return scored(values, position, np.zeros(len(values)))


@pytest.mark.parametrize("share", [0, 0.01, 0.3, 0.95])
@pytest.mark.parametrize("kind", STAINS)
def test_a_gene_may_be_on_nowhere_or_nearly_everywhere(kind, share):
    random = np.random.default_rng(0)
    on, position = np.arange(COUNT) < share * COUNT, random.random((COUNT, 3))
    found = scores(STAINS[kind](random, on, position[:, 2]), position)
    if share > 0.9 and kind == "exact zeros":  # a blank's nuclei outside the mask are zero too
        assert found[on].min() > 0.1
    else:
        assert np.mean((found > 0.5) != on) <= (0.03 if share > 0.1 else 0.01)


LEVELS = {
    "on an offset": lambda r, level: (100 + 700 * level) * r.lognormal(0, 0.25, len(level)),
    "near zero": lambda r, level: r.normal(0.2, 0.1, len(level)) + level * r.lognormal(0, 0.2, len(level)),
    "subtracted": lambda r, level: r.normal(0, 30, len(level)) + level * r.lognormal(6, 0.25, len(level)),
    "counts": lambda r, level: r.poisson(2 + 20 * level),
}
FADES = {
    "tenfold": lambda z: 10**-z,
    "hundredfold": lambda z: 100**-z,
    "linear": lambda z: 1 - 0.8 * z,
    "over a camera's offset": lambda z: 1 + 2 * np.exp(-2 * z),
}


@pytest.mark.parametrize("kind", LEVELS)
@pytest.mark.parametrize("region", REGIONS)
def test_a_region_is_signal_in_any_orientation(region, kind):
    random = np.random.default_rng(0)
    position = ball(random, COUNT)
    level = REGIONS[region](position[:, 2]) * 1.0
    values = LEVELS[kind](random, level)
    for turned in (position, position[:, ::-1], Rotation.random(rng=random).apply(position * [1, 1, 2])):
        called = scores(values, turned) > 0.5
        assert called[level > 0.8].mean() > 0.9
        assert called[level < 0.02].mean() < 0.08


@pytest.mark.parametrize("noise", [0.03, 0.2])
@pytest.mark.parametrize("fade", FADES)
def test_a_blank_stain_that_fades_stays_blank(fade, noise):
    random = np.random.default_rng(0)
    position = ball(random, COUNT)
    values = FADES[fade]((position[:, 2] + 1) / 2) * random.lognormal(5, noise, COUNT)
    assert np.mean(scores(values, position) > 0.5) <= 0.01


def test_a_gradient_across_the_field_is_on_at_its_bright_end_and_an_ambiguous_stain_is_nowhere_surely_off():
    random = np.random.default_rng(0)
    position = ball(random, COUNT)
    values = (50 + 300 * np.exp(2 * position[:, 1])) * random.lognormal(0, 0.1, COUNT)
    found = score_values(values, position, np.zeros(COUNT))
    assert found.score()[position[:, 1] > 0.4].min() > 0.9
    assert found.score().min() >= found.ubiquity > 0.01


@pytest.mark.parametrize("gain", [1, 6])
def test_in_a_movie_a_side_is_a_region_and_cells_that_stay_alike_are_not(gain):
    random = np.random.default_rng(0)
    position, frame = np.tile(ball(random, 200), (10, 1)), np.repeat(np.arange(10), 200)
    side = position[:, 2] > 0
    values = np.tile(random.lognormal(5, 0.25, 200), 10) * random.lognormal(0, 0.08, 2000) * gain**side
    assert np.mean((scored(values, position, frame) > 0.5) != (side & (gain > 1))) <= 0.02


@pytest.mark.parametrize("kind", hard.KINDS)
def test_hard_stains_are_right_or_ambiguous(kind):
    made = [hard.make(kind, seed) for seed in range(100, 105)]
    wrong, confidently = np.mean([one.errors(scored(one.values, one.position, one.frame)) for one in made], 0)
    # Among a dozen dark nuclei, the brightest two may look like a dim signal, which counts as on.
    assert confidently <= (0.02 if kind == "scattered, few nuclei" else 0.01)
    if kind not in hard.UNDECIDABLE:
        assert wrong <= (0.01 if kind in hard.BLANKS else 0.05)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("share", [0.03, 0.25, 0.7])
@pytest.mark.parametrize("kind", ["spots", "rare spots", "by eye", "by eye, mostly faint"])
def test_counts_and_ordered_scores(kind, share, seed):
    random = np.random.default_rng(seed)
    on = random.random(COUNT) < share
    values = {
        "spots": np.where(on, random.integers(15, 45, COUNT), random.integers(0, 4, COUNT)),
        "rare spots": random.poisson(0.2 + 14 * on),
        "by eye": on * random.integers(1, 4, COUNT),
        "by eye, mostly faint": on * random.choice([1, 2, 3], COUNT, p=[0.45, 0.3, 0.25]),
    }
    # Scores that are all about equally common differ from a blank's counts only by forming a pattern.
    position = random.random((COUNT, 3)) + on[:, None] * (share > 0.5 and "eye" in kind)
    assert np.mean((scores(values[kind], position) > 0.5) != on) <= 0.01


@pytest.mark.parametrize("top", [2, 3, 5])
@pytest.mark.parametrize("seed", range(3))
def test_small_numbers_that_are_equally_common_and_scattered_are_ambiguous(seed, top):
    values = np.random.default_rng(seed).integers(0, top + 1, COUNT)
    assert scores(values)[values > 0] == pytest.approx(0.5, abs=0.4)


def test_more_frames_of_the_same_few_cells_do_not_make_a_gene_of_a_blank():
    made = [hard.make("blank movie, few cells that differ", seed) for seed in range(200, 220)]
    wrong, confidently = np.mean([one.errors(scored(one.values, one.position, one.frame)) for one in made], 0)
    assert wrong <= 0.015
    assert confidently <= 0.005


@pytest.mark.parametrize("mean", [0.5, 1, 3, 20])
def test_a_blanks_counts_are_off(mean):
    assert np.mean(scores(np.random.default_rng(0).poisson(mean, COUNT)) > 0.5) <= 0.01


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("share", [0, 0.2])
def test_a_few_zeros_are_nuclei_outside_the_mask(share, whole):
    random = np.random.default_rng(0)
    on, inside = random.random(COUNT) < share, random.random(COUNT) > 0.04
    values = inside * random.lognormal(5 + 2 * on, 0.15).round(0 if whole else 3)
    assert np.mean((scores(values) > 0.5) != (on & inside)) <= 0.01


def test_dim_nuclei_are_on_beside_far_brighter_ones():
    random = np.random.default_rng(0)
    level = random.choice([0, 300, 50_000], COUNT)
    for offset in (0, 200):
        found = scores(random.normal(offset + level * random.lognormal(0, 0.1, COUNT), 20))
        assert np.mean((found > 0.5) != (level > 0)) <= 0.01


@pytest.mark.parametrize("gain", [0.8, 1, 1.2])
def test_a_control_overturns_scores_both_ways(gain):
    random = np.random.default_rng(0)
    position, frame = ball(random, COUNT), np.zeros(COUNT)
    yolk, noise = 1 + 3 * (position[:, 0] > 0.6), lambda: random.lognormal(4, 0.1, COUNT)
    plain, yolky = (Control.of(noise() * light, position) for light in (1, yolk))
    gene = position[:, 1] > 0.5
    assert scored(gain * noise() * (8 + 30 * gene), position, frame, control=plain).min() > 0.9
    assert np.mean(scored(gain * noise() * yolk, position, frame, control=yolky) > 0.5) <= 0.01
    found = scored(gain * noise() * (yolk + 12 * gene), position, frame, control=yolky)
    assert np.mean((found > 0.5) != gene) <= 0.01


def test_where_a_movie_ends_does_not_change_its_earlier_scores():
    random = np.random.default_rng(0)
    frame, position = np.repeat(np.arange(60), 50), np.tile(ball(random, 50), (60, 1))
    values = random.normal(np.expm1((frame - 15).clip(0) / 6) * random.lognormal(3, 0.3, len(frame)), 10)
    whole, short = (scored(values[:end], position[:end], frame[:end]) for end in (3000, 1800))
    assert whole[:1400] == pytest.approx(short[:1400], abs=0.01)
    assert whole[frame < 15].mean() < 0.02 < 0.98 < whole[frame > 28].mean()


def test_a_bleaching_background_is_followed_and_an_early_gene_shows_by_going_out():
    random = np.random.default_rng(0)
    frame, position = np.repeat(np.arange(40), 100), np.tile(ball(random, 100), (40, 1))
    on = np.tile(np.arange(100) < 20, 40) & (frame > 20)
    light = np.exp(-frame / 30) * random.lognormal(5, 0.1, len(frame))
    assert np.mean((scored(light * (1 + 2 * on), position, frame) > 0.5) != on) <= 0.01
    early = random.normal(1000 * (frame < 12), 50)
    assert np.mean((scored(early, position, frame) > 0.5) != (frame < 12)) <= 0.01


def test_values_without_positions_get_scores():
    on = np.arange(COUNT) < 60
    values = STAINS["on an offset"](np.random.default_rng(0), on, None)
    assert np.mean((scores(values, np.full((COUNT, 3), np.nan)) > 0.5) != on) <= 0.01


def test_a_stain_with_no_dark_nuclei_is_ambiguous_and_one_around_zero_is_not():
    noise = np.random.default_rng(0).normal(0, 100, COUNT)
    assert np.quantile(scores(1000 + noise), [0, 0.9]) == pytest.approx(0.35, abs=0.02)
    assert scores(noise).mean() < 0.01


def test_a_ramp_that_rises_from_around_zero_is_signal():
    random = np.random.default_rng(0)
    position = random.random((COUNT, 3))
    found = scores(random.normal(1000 * np.maximum(position[:, 2] - 0.15, 0), 30), position)
    assert found[position[:, 2] > 0.6].min() > 0.9
    assert found[position[:, 2] < 0.15].max() < 0.2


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
        ([101, 99], [0.35, 0.35]),
        ([101, 99, 100], [0.35, 0.35, 0.35]),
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
    assert least <= np.mean(scored(values, position, movie.frame)[rows] > 0.5) <= most
    assert least <= np.mean(scores(values[rows], position[rows]) > 0.5) <= most


def test_a_real_reporter_on_a_bright_offset(data):
    movie = pd.read_csv(data / "lineage/celegans_epic/CD20070319_pha4_I1LBBB.csv.gz").query("time == 185")
    called = scores(movie["none"].to_numpy(), movie[[*"xyz"]].to_numpy() * [0.09, 0.09, 1]) > 0.5
    assert called[movie.blot > 15_000].all()
    assert called[movie.blot < 1500].mean() < 0.04  # raw values hold their neighbours' light


@pytest.fixture
def fly(data):
    stains = pd.read_csv(data / "scrna/bdtnp/dge.txt.gz", sep="\t")
    return stains, np.loadtxt(data / "scrna/bdtnp/geometry.txt", skiprows=1, max_rows=len(stains))


@pytest.mark.parametrize("gene", ["sna", "twi"])
def test_the_ventral_genes_of_the_fly_are_on_ventrally(fly, gene):
    stains, position = fly
    values = stains[gene].to_numpy()
    dorsal = (position[:, 2] > 0) & (abs(position[:, 0]) < 130)  # twi wraps around both poles
    for turned in (position, *(turn.apply(position) for turn in Rotation.random(3, rng=0))):
        called = scores(values, turned) > 0.5
        assert called[values > 0.5].mean() > 0.99
        assert called[dorsal].mean() < 0.02


def test_no_patterned_gene_of_the_fly_is_on_nowhere_or_everywhere(fly):
    stains, position = fly
    shares = stains[::5].apply(lambda stain: np.mean(scores(stain.to_numpy(), position[::5]) > 0.5))
    assert shares[~shares.between(0.01, 0.85)].to_dict() == {}


def test_no_patterned_gene_of_the_fly_is_surely_off_where_it_is_bright(fly):
    stains, position = fly
    for gene in stains.columns[::4]:
        values = stains[gene].to_numpy()
        assert scores(values, position)[values > np.quantile(values, 0.99)].min() > 0.3, gene
