"""The routines that all stages share, against slow and obvious ones."""

from typing import Literal

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.transform import Rotation

from embryodb import EmbryoDBError
from embryodb.core import arrays, forest, geometry, graphs, options

seeds = pytest.mark.parametrize("seed", range(8))


@seeds
def test_groups(seed):
    rng = np.random.default_rng(seed)
    group, values = rng.integers(0, 6, 4 * seed), rng.integers(0, 4, (4 * seed, 2)).astype(float)
    members = [np.flatnonzero(group == one) for one in range(7)]
    assert [one.tolist() for one in arrays.members(group, 7)] == [one.tolist() for one in members]
    assert np.array_equal(arrays.sums(group, values, 7), [values[one].sum(axis=0) for one in members])
    for one in members:
        ranked = sorted(one, key=lambda index: -values[index, 0])
        assert arrays.ranks(group, values[:, 0])[ranked].tolist() == list(range(len(one)))
        assert set(arrays.best_of(group, values[:, 0])) & set(one) == set(ranked[:1])
    values[::3, 0] = np.nan
    means = np.ma.masked_invalid(values)
    expected = [means[one].mean(axis=0).filled(np.nan) if len(one) else [np.nan] * 2 for one in members]
    np.testing.assert_allclose(arrays.means(group, values, 7), expected)


def test_ranges():
    which, integer = arrays.spans(np.array([3, 9, 0]), np.array([5, 7, 1]))
    assert (which.tolist(), integer.tolist()) == ([0, 0, 2], [3, 4, 0])
    assert arrays.nearest(np.array([0, 1, 10]), np.array([-5, 0.6, 5, 6, 99])).tolist() == [0, 1, 1, 2, 2]


@seeds
@pytest.mark.parametrize("everyone", [False, True])
def test_the_assignment_is_the_best(seed, everyone):
    rng = np.random.default_rng(seed)
    gain = rng.normal(seed - 4, 3, (6, 6))
    edges = (rng.random((6, 6)) < 0.5) | np.eye(6, dtype=bool)
    left, right = np.nonzero(edges)
    chosen = graphs.assigned(gain[edges], 3 * left, right + 5, everyone=everyone)
    table = np.where(edges, gain, -1e9) if everyone else gain.clip(0) * edges
    assert gain[edges][chosen].sum() == pytest.approx(table[linear_sum_assignment(table, True)].sum())
    assert len(set(left[chosen])) == len(set(right[chosen])) == chosen.sum()


def test_components_and_greedy_choice():
    assert graphs.components(5, np.array([0, 4]), np.array([3, 3])).tolist() == [0, 1, 2, 0, 0]
    cost, left, right = np.array([[2, 1, 3], [0, 0, 1], [0, 1, 0]])
    assert graphs.greedy(cost, left, ~right).tolist() == [1, 2]


@seeds
def test_forests(seed):
    rng = np.random.default_rng(seed)
    order = rng.permutation(12)
    parent = np.full(12, -1)
    parent[order[2:]] = order[rng.integers(0, np.arange(2, 12))]
    children = [np.flatnonzero(parent == node).tolist() or [-1] for node in range(12)]
    assert forest.end_children(parent).tolist() == [[one[0], one[-1]] for one in children]
    assert forest.child_counts(parent).tolist() == [np.sum(parent == node) for node in range(12)]
    above = [-1]
    for level in forest.levels_of(parent):
        assert level.tolist() == (above := np.flatnonzero(np.isin(parent, above)).tolist())
    assert not np.isin(parent, above).any()


def test_sizes():
    assert [geometry.radius_of(36 * np.pi), geometry.radius_of(9 * np.pi, flat=True)] == pytest.approx([3, 3])


def test_rotations():
    even, wanted = geometry.even_rotations(600), Rotation.random(20, rng=0)
    assert max((Rotation.from_matrix(even) * one.inv()).magnitude().min() for one in wanted) < np.radians(30)
    np.testing.assert_allclose(geometry.nearest_rotation(-3 * even, mirrored=True), -even, atol=1e-9)
    turns = Rotation.from_euler("z", [[0], [10], [40], [90]], degrees=True).as_matrix()
    assert geometry.distinct_rotations(turns, np.array([3, 4, 2, 1]), 20, 2).tolist() == [1, 2]


def test_options():
    assert [options.several(one) for one in ("ab", ("a", "b"), 3, ())] == [["ab"], ["a", "b"], [3], []]
    with pytest.raises(EmbryoDBError, match=r"--time cannot be 'c'\. Choose from a, b"):
        options.require_choice("--time", "c", Literal["a", "b"])
