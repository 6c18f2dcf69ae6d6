import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import NdBSpline
from scipy.spatial.transform import Rotation

from embryodb.core.errors import EmbryoDBError
from embryodb.registration.transforms import (
    Spline,
    Transform,
    fit_affine,
    fit_bspline,
    fit_similarity,
    followed_by,
)
from embryodb.simulate import smooth_field

FITS = [fit_similarity, fit_affine, fit_bspline]
seeds = st.integers(0, 10**6)


def cloud(seed=0, count=200, extent=(30, 20, 10)):
    return np.random.default_rng(seed).uniform(-1, 1, (count, 3)) * extent + 100


def warped(points, amount=2.0):
    return points + amount * smooth_field(points, 20, np.random.default_rng(1))


@given(seeds)
def test_similarity_is_recovered_from_the_pairs_that_have_weight(seed):
    source = cloud(seed, 12)
    target = 1.7 * Rotation.random(None, seed).apply(source) + 5
    spoilt = np.vstack([target[:8], cloud(seed + 1, 4)])
    fitted = fit_similarity(source, spoilt, np.r_[np.arange(1, 9), np.zeros(4)])
    assert np.allclose(fitted.apply(source), target)
    assert np.isclose(np.linalg.det(fit_similarity(source, target, scale=False).matrix), 1)


def test_a_similarity_mirrors_only_when_asked():
    source = cloud()
    target = source * [1, 1, -1]
    assert not fit_similarity(source, target).mirrored
    assert np.allclose(fit_similarity(source, target, mirror=True).apply(source), target)
    assert fit_affine(source, target).mirrored


@given(seeds)
def test_affine_equals_weighted_least_squares(seed):
    source, target, weights = cloud(seed, 30), cloud(seed + 1, 30), np.linspace(0.1, 3, 30)
    design = np.column_stack([source, np.ones(30)])
    slow = np.linalg.solve(design.T * weights @ design, design.T * weights @ target)
    assert np.allclose(fit_affine(source, target, weights).matrix[:3], slow.T)


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("extent", [(30, 20, 10), (30, 20, 0), (150, 10, 10), (30, 0, 0)])
def test_every_fit_inverts_and_survives_a_table_row(fit, extent):
    source = cloud(extent=extent)
    fitted = fit(source, warped(source))
    anywhere = cloud(5, extent=(200, 200, 200))
    assert np.allclose(fitted.apply_inverse(fitted.apply(anywhere)), anywhere, atol=1e-5)
    stored = Transform.from_row(json.loads(json.dumps(fitted.to_row())))
    assert np.array_equal(stored.apply(anywhere), fitted.apply(anywhere))


def test_displacement_and_slope_equal_scipys_spline():
    rng = np.random.default_rng(0)
    spline = Spline(np.array([1.0, 2, 3]), np.array([2.0, 3, 4]), rng.normal(size=(5, 6, 4, 3)))
    knots = tuple(
        spline.origin[a] + spline.spacing[a] * np.arange(-2, n + 2) for a, n in enumerate((5, 6, 4))
    )
    slow = NdBSpline(knots, spline.coefficients, 3)
    inside = spline.origin + spline.spacing * rng.uniform(1, [3, 4, 2], (5000, 3))
    assert np.allclose(spline.displacement(inside), slow(inside))
    jacobian = np.stack([slow(inside, nu=nu) for nu in np.eye(3, dtype=int)], axis=-1)
    assert spline.steepest() == pytest.approx(np.linalg.norm(jacobian, 2, axis=(1, 2)).max(), rel=0.1)


def test_a_spline_predicts_points_it_has_not_seen():
    source, unseen = cloud(count=400), cloud(9)
    error = [np.abs(fit(source, warped(source)).apply(unseen) - warped(unseen)).mean() for fit in FITS]
    assert error[2] < 0.25 * error[1] < 0.25 * error[0]


def test_a_spline_does_not_depend_on_units():
    source = cloud()
    small, large = (fit_bspline(k * source, k * warped(source), np.full(200, k)) for k in (1, 1000))
    assert np.allclose(1000 * small.apply(source), large.apply(1000 * source))


@pytest.mark.parametrize("seed", range(4))
def test_pairs_that_cross_do_not_fold_the_spline(seed):
    source = cloud(seed)
    fitted = fit_bspline(source, cloud(seed + 1), affine=Transform(), stiffness=1e-4)
    assert np.allclose(fitted.apply_inverse(fitted.apply(source)), source, atol=1e-5)


@pytest.mark.parametrize("fit", FITS)
def test_pairs_that_fix_nothing_are_refused(fit):
    with pytest.raises(EmbryoDBError, match="different places"):
        fit(np.ones((5, 3)), cloud(count=5))
    with pytest.raises(EmbryoDBError, match="two pairs"):
        fit(cloud(), cloud(), np.zeros(200))
    with pytest.raises(EmbryoDBError, match="finite"):
        fit(cloud() * np.nan, cloud())


def test_a_spline_can_be_turned_though_its_grid_then_outgrows_the_limit(monkeypatch):
    points, rigid = cloud(count=1000), np.eye(4)
    first = fit_bspline(points, warped(points))
    monkeypatch.setattr(
        "embryodb.registration.transforms.MOST_KNOTS", 2 * first.spline.coefficients[..., 0].size
    )
    rigid[:3] = np.c_[Rotation.from_euler("zx", [45, 45], degrees=True).as_matrix(), [5, 6, 7]]
    turned = followed_by(first, rigid)
    assert turned.spline.spacing.min() > first.spline.spacing.min()
    assert np.abs(turned.apply(points) - Transform(rigid).apply(first.apply(points))).max() < 0.1


def test_too_fine_a_grid_is_refused():
    with pytest.raises(EmbryoDBError, match="wider"):
        fit_bspline(cloud(), cloud(), spacing=0.01)
