import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from embryodb.core.errors import EmbryoDBError
from embryodb.formats import ReadOptions, read_lineage
from embryodb.registration import published
from embryodb.registration.published import match_clouds
from embryodb.simulate import disguise, fix, make_individual, make_species

ONE = make_individual(make_species(cells=150)).lineage
ROWS = ONE.rows_at(ONE.frames[-1])
POINTS = ONE.position[ROWS]


def hidden(**damage):
    copy = disguise(ONE, 1, frame=ONE.frames[-1], scale=0.01, **damage)
    return copy.lineage.position, np.where(copy.source < 0, -2, np.searchsorted(ROWS, copy.source))


@pytest.mark.parametrize("method", ["shape-context", "icp"])
@pytest.mark.parametrize("transform", ["similarity", "affine", "bspline"])
def test_an_exact_copy_is_matched_exactly(method, transform):
    moving, truth = hidden()
    matched = match_clouds(moving, POINTS, method=method, transform=transform)
    assert np.array_equal(matched.target, truth)
    assert np.allclose(matched.transform.apply(moving), POINTS[truth])
    assert matched.misfit < 1e-9 < 0.2 < matched.rivals[0].misfit


def test_each_richer_transform_fits_a_damaged_copy_closer():
    moving, truth = hidden(squash=0.2, warp=0.12, missing=0.1, spurious=0.05)
    real, errors = truth >= 0, []
    for transform in ("similarity", "affine", "bspline"):
        matched = match_clouds(moving, POINTS, transform=transform)
        errors.append(np.median(np.abs(matched.transform.apply(moving) - POINTS[truth])[real]))
    assert errors[2] < 0.7 * errors[1] < 0.3 * errors[0]
    assert np.mean((matched.target == truth)[real]) > 0.95
    assert np.allclose(matched.transform.apply_inverse(matched.transform.apply(moving)), moving)
    assert np.array_equal(
        match_clouds(moving, POINTS).transform.apply(moving), matched.transform.apply(moving)
    )


def test_a_mirror_image_is_not_mirrored_back_and_fits_badly():
    matched = match_clouds(hidden(mirror=True)[0], POINTS)
    assert matched.misfit > 0.2
    assert not any(each.transform.mirrored for each in (matched, *matched.rivals))


def test_a_cloud_too_large_to_search_whole_is_matched(monkeypatch):
    monkeypatch.setattr(published, "SEARCHED", 110)
    moving, truth = hidden()
    assert np.array_equal(match_clouds(moving, POINTS).target, truth)


def test_a_cloud_without_a_long_axis_is_matched():
    ball = np.random.default_rng(0).normal(size=(150, 3))
    ball = np.linalg.svd(ball - ball.mean(axis=0), full_matrices=False)[0]
    matched = match_clouds(Rotation.random(None, 0).apply(ball * [1, 1.02, 0.98]), ball * [1.02, 0.98, 1])
    assert np.array_equal(matched.target, np.arange(150))


def test_a_thin_cloud_is_rolled_the_right_way():
    worm = np.random.default_rng(0).uniform(-1, 1, (300, 3)) * [15, 1, 1]
    noisy = worm + np.random.default_rng(1).normal(0, 0.05, worm.shape)
    assert np.mean(match_clouds(Rotation.random(None, 0).apply(noisy), worm).target == np.arange(300)) > 0.9


@pytest.mark.parametrize("seed", [1, 2])
def test_a_spiralians_quadrants_are_rivals_until_a_landmark_decides(seed):
    species = make_species(spiralian=True, cells=120)
    target = make_individual(species).lineage
    rows = target.rows_at(20)
    points, names = target.position[rows], target.cells.given_name[target.cell[rows]]
    fixed = fix(make_individual(species, seed), 100, seed, missing=0)
    moving = fixed.lineage.position

    def accuracy(matched):
        return np.mean(names[matched.target] == fixed.true_name)

    found = match_clouds(moving, points, volumes=(fixed.lineage.volume, target.volume[rows]))
    assert max(map(accuracy, (found, *found.rivals))) > 0.8
    assert found.rivals[2].misfit < 0.2
    for chosen in (["D0"], ["A0", "B0"]):
        marks = [np.vstack([moving[fixed.true_name == name], points[names == name]]) for name in chosen]
        given = match_clouds(moving, points, landmarks=tuple(np.stack(marks, axis=1)))
        assert accuracy(given) > 0.8
        assert all(rival.misfit > 0.2 for rival in given.rivals)


@pytest.mark.parametrize("seed", range(5))
def test_unrelated_small_clouds_of_unequal_size_match_one_to_one(seed):
    rng = np.random.default_rng(seed)
    target = match_clouds(rng.normal(size=(8 + 9 * seed, 3)), rng.normal(size=(8, 3))).target
    assert 0 < len(set(target[target >= 0])) == (target >= 0).sum() <= 8


@pytest.mark.parametrize(
    ("moving", "options", "message"),
    [
        (POINTS[:5], {}, "has 5 nuclei"),
        (POINTS @ np.diag([1, 1, 0]), {}, "one plane"),
        (np.ones((20, 3)), {}, "one plane"),
        (np.repeat(POINTS, 2, axis=0), {}, "duplicates"),
        (POINTS, {"method": "best"}, "no method 'best'"),
        (POINTS, {"transform": "rigid"}, "no transform 'rigid'"),
        (POINTS, {"method": "dgmc"}, "needs --model"),
    ],
)
def test_what_cannot_be_matched_is_refused(moving, options, message):
    with pytest.raises(EmbryoDBError, match=message):
        match_clouds(moving, POINTS, **options)


def test_two_real_larvae_agree_on_most_names(data):
    files = sorted((data / "lineage/celegans_l1/train100").iterdir())
    moving, fixed = (read_lineage(files[index], ReadOptions(fixed=True)) for index in (2, 0))
    target = match_clouds(moving.position, fixed.position).target
    assert np.mean(fixed.cells.given_name[target] == moving.cells.given_name) > 0.6
