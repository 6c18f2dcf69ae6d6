"""The passes over a tree, and the model's algebra, against slow and obvious versions."""

import itertools

import numpy as np
import pytest
from scipy.linalg import expm

from embryodb.core.indexing import build_lineage
from embryodb.expression.hmm import Model, Tree, expected_paths
from testbed.expression_cases import binary_tree


def random_case(seed, count=9):
    """A forest with gaps, late roots, uneven frames and any number of daughters; a model; evidence."""
    random = np.random.default_rng(seed)
    parent = np.array([random.integers(max(node - 3, -1), node) for node in range(count)])
    frame = np.zeros(count, int)
    for node in range(count):
        frame[node] = random.integers(2) if parent[node] < 0 else frame[parent[node]] + random.integers(1, 3)
    times = np.cumsum(random.uniform(0.5, 2, frame.max() + 1))
    lineage = build_lineage(
        frame=frame, parent=parent, position=np.zeros((count, 3)), frame_times=dict(enumerate(times))
    )
    model = Model(times[[0, len(times) // 2, -1]], random.uniform(0.02, 0.5, (2, 2)), random.random(), 1)
    return Tree.of(lineage), model, np.exp(random.normal(0, 2, count) * (random.random(count) < 0.6))


def enumerate_histories(tree, matrices, ratio):
    states = np.array(list(itertools.product([0, 1], repeat=len(tree))))
    above = np.where(tree.parent < 0, 0, states[:, tree.parent])
    weights = (matrices[tree.step, above, states] * ratio**states).prod(1)
    return states, above, weights / weights.sum()


@pytest.mark.parametrize("seed", range(20))
def test_inference_equals_brute_force(seed):
    tree, model, ratio = random_case(seed)
    matrices = model.matrices(tree)
    states, above, weights = enumerate_histories(tree, matrices, ratio)
    posterior = tree.posterior(matrices, ratio, pairs=True)
    pairs = np.zeros_like(matrices)
    np.add.at(pairs, (np.broadcast_to(tree.step, states.shape), above, states), weights[:, None])
    assert posterior.probability == pytest.approx(weights @ states)
    assert posterior.pairs == pytest.approx(pairs)
    assert tree.viterbi(matrices, ratio).tolist() == states[weights.argmax()].tolist()

    node = top = len(tree) - 1
    slope = 1
    while tree.parent[top] >= 0:
        slope, top = slope * posterior.slope[top], tree.parent[top]
    a, d = posterior.probability[[top, node]]
    assert a * (d + (1 - a) * slope) == pytest.approx(weights @ (states[:, top] * states[:, node]))


def test_samples_follow_the_posterior():
    tree, model, ratio = random_case(3)
    matrices, random = model.matrices(tree), np.random.default_rng(0)
    drawn = np.array([tree.sample(matrices, ratio, random) for _ in range(3000)], float)
    states, _, weights = enumerate_histories(tree, matrices, ratio)
    assert drawn.T @ drawn / len(drawn) == pytest.approx(states.T * weights @ states, abs=0.035)


@pytest.mark.parametrize("seed", range(10))
def test_a_coarse_tree_gives_the_same_posterior(seed):
    tree, model, ratio = random_case(seed, 60)
    ratio[tree.frame_index % 4 > 0] = 1
    coarse, node = tree.coarsen(np.arange(0, len(tree.times), 4))
    kept = np.flatnonzero(np.diff(node, append=-1))
    fine = tree.posterior(model.matrices(tree), ratio).probability
    assert coarse.posterior(model.matrices(coarse), ratio[kept]).probability == pytest.approx(fine[kept])


def test_certain_evidence_on_a_large_tree_does_not_overflow():
    tree = Tree.of(binary_tree(1, 8, 30))
    matrices = Model(tree.times[[0, -1]], np.full((1, 2), 1e-9), 0.5, 1).matrices(tree)
    assert tree.posterior(matrices, np.full(len(tree), 1e17)).probability == pytest.approx(1)


def test_expected_switches_and_dwell_equal_a_numerical_integral():
    rates, lapse, pairs = np.array([0.7, 0.2]), 1.5, np.array([[3, 2], [0.5, 4]])
    generator = np.array([[-0.7, 0.7], [0.2, -0.2]])
    weight = pairs / expm(generator * lapse)
    times = (np.arange(400) + 0.5) / 400 * lapse
    integral = lapse * np.mean(
        [expm(generator * t).T @ weight @ expm(generator * (lapse - t)).T for t in times], 0
    )
    switches, dwell = expected_paths(rates[None], np.array([lapse]), pairs[None])
    assert switches[0] == pytest.approx(rates * [integral[0, 1], integral[1, 0]], rel=1e-4)
    assert dwell[0] == pytest.approx(np.diag(integral), rel=1e-4)
    assert dwell.sum() == pytest.approx(lapse * pairs.sum())
