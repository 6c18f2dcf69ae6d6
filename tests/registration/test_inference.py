"""Each fast routine of the default method, against a slow and obvious one."""

import itertools

import numpy as np
import pytest
from scipy import sparse

from embryodb.core.indexing import build_lineage
from embryodb.registration.belief_propagation import Predictive, consistent, invert, propagate
from embryodb.registration.covariance import AFFINE, Model, blocks
from embryodb.registration.expectation_propagation import Deformation
from embryodb.registration.pose_search import density_scores
from embryodb.registration.template import Target
from embryodb.simulate import make_individual, make_species


@pytest.fixture(scope="module")
def movie():
    return make_individual(make_species(3, cells=90), 0).lineage


def covariances(rng, count):
    roots = rng.normal(size=(count, 3, 3))
    return roots @ roots.mT + 0.1 * np.eye(3)


def test_blocks_are_inverted():
    given = np.random.default_rng(0).normal(size=(20, 3, 3))
    inverse, determinant = invert(given)
    assert np.allclose(inverse, np.linalg.inv(given)) and np.allclose(determinant, np.linalg.det(given))


@pytest.mark.parametrize("cells", [5, 200, 2100])
def test_candidates_are_the_densest(cells):
    rng = np.random.default_rng(1)
    expected, points = rng.uniform(-5, 5, (cells, 3)), rng.uniform(-4, 4, (30, 3))
    spread, prior = Predictive(np.eye(3) + 0.02 * covariances(rng, cells)), rng.uniform(0.8, 1, cells)
    density = spread.density(points, np.tile(np.arange(cells), (30, 1)), expected, prior)[0]
    assert np.array_equal(spread.candidates(points, expected, prior)[:, :5], np.argsort(-density)[:, :5])


def test_propagation_is_exact_without_loops():
    """A mother, her two daughters and a stranger. Nucleus 0 may be a daughter or the stranger."""
    mother, born, ended = np.array([-1, 0, 0, -1, -1, -1]), np.ones(6), np.array([0.4, 0, 0, 0, 0, 0])
    near, odds = np.array([[1, 3], [2, 4], [0, 5]]), np.array([[9.0, 2], [5, 1], [7, 3]])
    missed = np.full(6, 0.2)
    total, pairs = 0, np.zeros(near.shape)
    for alive, prior in (({0, 3, 4, 5}, 0.6), ({1, 2, 3, 4, 5}, 0.4)):
        for choice in itertools.product((None, 0, 1), repeat=3):
            chosen = [(i, k) for i, k in enumerate(choice) if k is not None]
            if all(near[pair] in alive for pair in chosen):
                weight = prior * 0.2 ** (len(alive) - len(chosen)) * np.prod([odds[pair] for pair in chosen])
                total += weight
                for pair in chosen:
                    pairs[pair] += weight
    found, alive, log_z = propagate(odds, near, mother, born, ended, missed, 12)
    assert np.allclose(found, pairs / total) and log_z == pytest.approx(np.log(total))
    assert alive[0] + alive[1] == pytest.approx(1) and alive[1] == pytest.approx(alive[2])


def test_each_cell_is_predicted_without_its_own_match():
    rng = np.random.default_rng(2)
    modes, site = rng.normal(0, 0.3, (9, 3, AFFINE + 5)).astype(np.float32), covariances(rng, 9)
    information, prior = rng.normal(size=(9, 3, 1)), np.diag([1.0] * AFFINE + [1 / 2] * 5)
    solved = Deformation(modes, site, scale=2)
    for cell in range(9):
        others = np.arange(9) != cell
        covariance = np.linalg.inv(prior + (modes.mT @ site @ modes)[others].sum(axis=0))
        mean = modes[cell] @ covariance @ (modes.mT @ information)[others].sum(axis=0)
        assert np.allclose(solved.cavity_mean(information)[cell], mean, atol=1e-3)
        assert np.allclose(
            solved.cavity_covariance[cell], modes[cell] @ covariance @ modes[cell].T, atol=1e-3
        )


def test_rotations_are_scored_by_the_field():
    rng = np.random.default_rng(3)
    points, turns = rng.normal(0, 3, (40, 3)), np.linalg.qr(rng.normal(size=(5, 3, 3)))[0]
    field = rng.random((8, 8, 8), np.float32)
    maps = rng.normal(size=(2, 3, 4))
    turned = np.einsum("mab,rbc,nc->nrma", maps[..., :3], turns, points) + maps[..., 3]
    places = np.moveaxis(np.clip(turned + 4, 0, 7).astype(int), -1, 0)
    assert np.allclose(density_scores(points, maps, field, turns), field[*places].sum(axis=0), atol=1e-4)


def test_fewer_modes_keep_each_cells_variance(movie):
    template = Target(movie).template(10)
    full, rough = Model(template, anchors=1000), Model(template, anchors=20, rank=12)
    totals = [blocks(model.modes[:, :, AFFINE:]) + model.own for model in (full, rough)]
    assert np.allclose(*totals, atol=1e-4)
    cells = np.arange(3, len(template.cell), 2)
    modes, each = full.modes[cells].reshape(3 * len(cells), -1), np.arange(len(cells))
    wanted = (modes @ modes.T).reshape(len(cells), 3, -1, 3)
    wanted[each, :, each] += full.own[cells]
    assert np.allclose(full.covariance(cells, 1, 1).reshape(wanted.shape), wanted, atol=3e-3)
    assert min(np.linalg.eigvalsh(model.own).min() for model in (full, rough)) > 0


def test_frames_where_tracking_fades_are_not_used():
    counts = [10, 20, 40, 41, 20, 10]
    frame = np.repeat(np.arange(6), counts)
    target = Target(
        build_lineage(frame=frame, position=np.random.default_rng(0).normal(size=(len(frame), 3)))
    )
    assert target.usable.tolist() == [0, 1, 2, 3]


def test_a_cell_and_its_descendant_are_never_both_chosen():
    cells = build_lineage(frame=[0, 1, 1], position=np.eye(3), parent=[-1, 0, 0]).cells
    probabilities = sparse.csr_array([[0.1, 0.6, 0], [0.5, 0, 0.3], [0, 0.4, 0]])
    assert consistent(probabilities, cells.subtree_end).tolist() == [1, 2, -1]
