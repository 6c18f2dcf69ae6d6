from itertools import product

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit

from embryodb.measure.regions import measure_labels
from embryodb.segmentation.candidates import candidates
from embryodb.tracking import packing
from embryodb.tracking.beliefs import believe
from embryodb.tracking.events import Events, pairs_of
from embryodb.tracking.evidence import log_ratio
from embryodb.tracking.fragments import gather
from embryodb.tracking.guess import Guess
from embryodb.tracking.known import Known
from embryodb.tracking.movie import Finder, depth_factor, make_movie
from embryodb.tracking.shapes import Shapes
from embryodb.tracking.solving import solve


def all_events(step):
    """Every move and division between consecutive steps."""
    moves = np.array(np.nonzero(step[:, None] + 1 == step))
    one, other = pairs_of(moves[0])
    return Events(len(step), moves, np.vstack([moves[:, one], moves[1, other]]), np.zeros(0, int))


def lineages(step):
    for parent in product(*([-1, *np.flatnonzero(step == at - 1)] for at in step)):
        if (guess := Guess(np.array(parent), np.ones(len(step)))).successors.max() <= 2:
            yield guess


def test_beliefs_are_exact_without_loops(rng):
    events = Events(5, np.array([[0, 0, 1, 1], [2, 3, 3, 4]]), np.zeros((3, 0), int), np.zeros(0, int))
    score, (event, slot) = rng.normal(size=len(events)), events.cover
    choices = np.array(list(product([0, 1], repeat=len(events))))
    covers = choices[(choices[:, event] @ np.eye(10)[slot] == 1).all(axis=1)]
    weight = np.exp(covers @ score)
    assert expit(believe(score, event, slot, 10)) == pytest.approx(weight @ covers / weight.sum(), abs=2e-3)


def test_every_lineage_is_an_exact_cover_and_back():
    step = np.array([0, 0, 1, 1, 1, 2])
    events = all_events(step)
    event, slot = events.cover
    for lineage in lineages(step):
        chosen = events.happen(lineage)
        assert (np.bincount(slot, chosen[event]) == 1).all()
        assert (events.parents(chosen) == lineage.parent).all()


def test_what_is_known_allows_just_the_lineages_that_agree():
    step = np.array([0, 0, 1, 1, 1, 2])
    events = all_events(step)
    known = Known(np.array([-1, -1, 0, -1, -1, -1]), np.array([[1], [3]]), np.arange(6) == 4)
    for lineage in lineages(step):
        parent = lineage.parent
        assert known.allows(events)[events.happen(lineage)].all() == (
            parent[2] == 0 and parent[3] != 1 and parent[5] != 4
        )


@pytest.mark.parametrize("seed", range(5))
def test_the_choice_has_the_most_slots_expected_right(seed):
    rng, step = np.random.default_rng(seed), np.array([0, 0, 1, 1, 1, 2])
    events, possible = all_events(step), list(lineages(step))
    covers = np.array([events.happen(one) for one in possible])
    probability = rng.dirichlet(np.full(len(covers), 0.05)) @ covers
    worth = probability * np.bincount(events.cover[0])
    movie = make_movie(step, rng.normal(size=(6, 3)))
    parent = events.parents(solve(movie, events, probability, Known.nothing(6), 0, 10).chosen)
    assert events.happen(Guess(parent, parent)) @ worth == pytest.approx((covers @ worth).max())


@pytest.mark.parametrize(("shortest", "pinned", "divisions"), [(1, False, 2), (2, False, 1), (2, True, 2)])
def test_a_cycle_that_is_too_short_loses_its_weaker_division(shortest, pinned, divisions, rng):
    step, parent = np.array([0, 1, 1, 2, 2, 2]), np.array([-1, 0, 0, 1, 1, 2])
    events = all_events(step)
    other = np.array([-1, 0, 0, 1, -1, 2])
    probability = 0.95 * events.happen(Guess(parent, parent)) + 0.05 * events.happen(Guess(other, other))
    known = Known(parent, np.zeros((2, 0), int), np.zeros(6, bool)) if pinned else Known.nothing(6)
    found = events.parents(
        solve(make_movie(step, rng.normal(size=(6, 3))), events, probability, known, shortest, 10).chosen
    )
    assert (found == (parent if divisions == 2 else other)).all()


def test_windows_give_what_one_program_gives(rng, monkeypatch):
    gain = rng.random(120)
    chain = sparse.diags_array([1.0, 1.0], offsets=[0, 1], shape=(119, 120)).tocsr()[np.arange(119) % 50 != 9]
    problem = gain, chain, np.ones(chain.shape[0]), np.arange(120), 10
    whole, gap = packing.pack(*problem)
    monkeypatch.setattr(packing, "WINDOW", 25)
    monkeypatch.setattr(packing, "OVERLAP", 20)
    assert gap == 0
    assert (packing.pack(*problem)[0] == whole).all()


def test_the_finder_stays_within_a_step(rng):
    position, step = rng.normal(size=(3, 30)), np.repeat([0, 1, 2], [2, 14, 14])
    found = Finder(position, step).nearest(position, step - 1, 3)[1]
    for at in range(30):
        rows = np.flatnonzero(step == step[at] - 1)
        nearest = rows[np.argsort(np.linalg.norm(position[:, rows].T - position[:, at], axis=1))][:3]
        assert found[:, at].tolist() == [*nearest, -1, -1, -1][:3]


def test_planes_are_spaced_only_where_they_are_far_apart(rng):
    cloud = rng.normal(size=(300, 3))
    assert depth_factor(np.zeros(300), cloud) == 1
    assert depth_factor(np.zeros(300), cloud * (1, 1, 0)) == 1
    assert 4 < depth_factor(np.zeros(300), cloud / (1, 1, 10)) < 13


def test_two_shapes_add_up_to_their_union(rng):
    labels = rng.integers(0, 3, (4, 6, 7))
    parts, whole = (
        Shapes.of_voxels(one.volume, one.position, one.covariance, np.ones(3), flat=False)
        for one in map(measure_labels, (labels, labels.clip(max=1)))
    )
    union = parts[[0]] + parts[[1]]
    assert union.covariance == pytest.approx(whole.covariance)
    assert union.position == pytest.approx(whole.position)


def test_rivals_and_tilings_are_those_of_a_search_through_all_pairs(rng):
    fragments = gather([candidates(rng.integers(0, 14, (5, 6)))], np.zeros(1), np.ones(3), flat=True)
    values, among = rng.integers(0, 30, len(fragments)), rng.random(len(fragments)) < 0.5
    shared = (fragments.holds @ fragments.holds.T).toarray() > 0
    np.fill_diagonal(shared, False)
    assert (
        fragments.best_rival(values, among) == np.where(shared & among, values, -np.inf).max(axis=1)
    ).all()
    taken = np.zeros(len(fragments), bool)
    for one in np.argsort(-values, kind="stable"):
        taken[one] = not (taken & shared[one]).any()
    assert (fragments.tiling(values) == taken).all()


def test_evidence_is_a_likelihood_ratio_and_noise_has_none(rng):
    real = rng.random(20_000) < 0.8
    telling, noise = rng.normal(real, 1), rng.normal(size=len(real))
    assert log_ratio([telling, noise], np.where(real, 0.9999, 1e-4)) == pytest.approx(telling - 0.5, abs=0.4)
    assert not log_ratio([telling], np.ones(len(real))).any()
