import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from embryodb.core.errors import EmbryoDBError
from embryodb.core.geometry import affine, is_mirror, moved
from embryodb.core.neighbours import spacing
from embryodb.core.point_cloud import PointCloud, check_cloud
from embryodb.core.transforms import pair_moments, procrustes, search_rotations

TURN = Rotation.from_rotvec([0.4, -1.1, 2.0]).as_matrix()


@pytest.fixture
def points():
    return np.random.default_rng(0).normal(size=(60, 3)) * [3, 2, 1]


@pytest.mark.parametrize("mirror", [False, True])
def test_procrustes_recovers_a_similarity_far_from_the_origin(points, mirror):
    true = affine(2.5 * TURN * (-1 if mirror else 1), np.array([1.0, 2, 3]))
    fitted = procrustes(pair_moments(points + 1e7, moved(true, points + 1e7)), mirror=mirror)
    assert np.allclose(fitted[:3, :3], true[:3, :3], atol=1e-6)


def test_a_weighted_rotation_agrees_with_scipy(points):
    rng = np.random.default_rng(1)
    target, weights = points @ TURN.T + rng.normal(size=points.shape), rng.uniform(size=60)
    centred = [each - np.average(each, axis=0, weights=weights) for each in (target, points)]
    expected = Rotation.align_vectors(*centred, weights)[0].as_matrix()
    assert np.allclose(procrustes(pair_moments(points, target, weights), scale=1)[:3, :3], expected)


def test_groups_and_stacks_equal_single_fits_and_an_empty_group_stays_put(points):
    target = points[::-1]
    alone = [procrustes(pair_moments(points[at : at + 20], target[at : at + 20])) for at in (0, 20, 40)]
    assert np.allclose(procrustes(pair_moments(points.reshape(3, 20, 3), target.reshape(3, 20, 3))), alone)
    grouped = pair_moments(points, target, group=np.arange(60) // 20, count=4)
    assert np.allclose(procrustes(grouped)[:3], alone)
    assert np.allclose(procrustes(grouped, scale=1)[3], np.eye(4))


def test_a_blurred_group_is_a_fit_with_gaussian_weights(points):
    group, target = np.arange(60) // 20, points[::-1]
    blurred = procrustes(pair_moments(points, target, group=group, count=3, blur=1))[0]
    assert np.allclose(blurred, procrustes(pair_moments(points, target, np.exp(-(group**2) / 2))))


def test_the_rotation_search_gives_distinct_maxima_best_first():
    def score(rotations):
        return (rotations * -TURN).sum(axis=(1, 2))

    found, scores = search_rotations(
        score, lambda r: r, grid=2000, starts=(9, 20), results=(3, 30), mirror=True
    )
    assert len(found) == 3 and (np.diff(scores) < 0).all() and all(map(is_mirror, found))
    assert np.abs(found[0] + TURN).max() < 0.2


def test_a_normalised_cloud_has_unit_radius_and_keeps_its_labels(points):
    cloud = PointCloud.of(points + 5, np.arange(60) - 1)
    unit = cloud.transformed(cloud.normalisation)
    assert np.allclose(unit.centre, 0) and unit.radius == pytest.approx(1)
    assert spacing(unit.position) == pytest.approx(spacing(cloud.position) / cloud.radius)
    few = cloud.thinned(10, np.random.default_rng(0))
    assert np.array_equal(few.position, cloud.position[few.label + 1]) and len(unit.labelled) == 59


def test_duplicate_points_are_named(points):
    with pytest.raises(EmbryoDBError, match="nuclei 3 and 61"):
        check_cloud(np.r_[points, points[2:3]], "It")
