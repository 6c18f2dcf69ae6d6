import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from embryodb.registration.published import stage_by_count
from embryodb.registration.published.icp import assign, fit_unmirrored, icp, normalised, ransac
from embryodb.registration.published.shape_context import giants, shape_contexts
from embryodb.registration.transforms import Transform

seeds = st.integers(0, 10**6)


def cloud(seed=0, count=100):
    return normalised(np.random.default_rng(seed).uniform(-1, 1, (count, 3)) * [3, 2, 1])


def slow_shape_context(points, index, towards):
    z = points[index] / np.linalg.norm(points[index])
    x = towards - towards @ z * z
    x /= np.linalg.norm(x)
    counts, unit = np.zeros((5, 6, 12)), pdist(points).mean()
    for offset in np.delete(points, index, axis=0) - points[index]:
        length = np.linalg.norm(offset)
        shell = max(0, math.floor(5 * math.log(8 * length / unit, 16)))
        elevation = math.degrees(math.acos(offset @ z / length))
        azimuth = math.degrees(math.atan2(offset @ np.cross(z, x), offset @ x)) % 360
        if shell < 5:
            counts[shell, int(elevation // 30), int(azimuth // 30)] += 1
    return counts / np.linalg.norm(counts)


@given(seeds)
def test_shape_contexts_equal_a_plain_count_in_any_pose_and_scale(seed):
    points, towards, turn = cloud(seed, 30).position, np.array([1.0, 2, 3]), Rotation.random(None, seed)
    fast = shape_contexts(7 * turn.apply(points), turn.apply(towards))
    assert np.allclose(fast[3].ravel(), slow_shape_context(points, 3, towards).ravel())


@given(seeds)
def test_assignment_costs_as_little_as_the_dense_hungarian_method(seed):
    rng = np.random.default_rng(seed)
    candidates = np.array([rng.choice(15, 3, replace=False) for _ in range(20)])
    cost = rng.uniform(0, 1.5, candidates.shape).round(1)
    dense = np.hstack([np.full((20, 15), 99.0), np.ones((20, 20))])
    np.put_along_axis(dense, candidates, cost, axis=1)
    chosen = assign(candidates, cost)
    assert len(set(chosen[chosen >= 0])) == (chosen >= 0).sum()
    assert dense[np.arange(20), chosen].sum() == pytest.approx(dense[linear_sum_assignment(dense)].sum())


def test_ransac_finds_two_poses_among_mostly_wrong_pairs():
    source, target = cloud(0, 200).position, cloud(1, 200).position
    first, second = Rotation.random(2, 0)
    target[:50], target[50:85] = first.apply(source[:50]), second.apply(source[50:85])
    poses = ransac(source, target, 0.02, np.random.default_rng(0))
    assert np.allclose(poses[0].matrix[:3, :3], first.as_matrix())
    assert np.allclose(poses[1].matrix[:3, :3], second.as_matrix())


def test_icp_undoes_a_small_shear():
    fixed = cloud()
    moving = normalised(fixed.position @ [[1, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]])
    assert np.allclose(icp(moving, fixed, Transform(), fit_unmirrored).apply(moving.position), fixed.position)


def test_only_nuclei_that_stand_out_are_giants():
    assert giants(np.array([1, 9, 1, np.nan, 12, 2, 1, 1])).tolist() == [4, 1]
    assert giants(np.array([1, 1.5, 2, 1])).tolist() == []
    assert giants(np.full(5, np.nan)).tolist() == []


@pytest.mark.parametrize(("count", "index"), [(1, 0), (8, 2), (15, 5), (99, 5)])
def test_the_stage_is_the_middle_frame_with_the_nearest_count(count, index):
    assert stage_by_count(count, [4, 8, 8, 8, 12, 16, 15, 8, 8, 1]) == index
