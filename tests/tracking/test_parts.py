from itertools import product

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit

from embryodb.core.graphs import equal_pairs
from embryodb.core.neighbours import FrameTree
from embryodb.measure.regions import measure_labels
from embryodb.segmentation.candidates import candidates
from embryodb.tracking import parameters
from embryodb.tracking.appearance import Ellipsoids, log_likelihood_ratio
from embryodb.tracking.candidates import Events
from embryodb.tracking.constraints import Constraints
from embryodb.tracking.features import Context
from embryodb.tracking.graph import Detections, LinkEstimate, asinh
from embryodb.tracking.ilp import choose_events, solve_packing
from embryodb.tracking.inference import belief_propagation
from embryodb.tracking.joint import Hypotheses
from embryodb.tracking.motion import estimate_anisotropy

UNDECIDED = np.full(6, -1)


def all_events(frame):
    """Every move and division between consecutive steps."""
    moves = np.array(np.nonzero(frame[:, None] + 1 == frame))
    one, other = equal_pairs(moves[0])
    return Events.linking(len(frame), moves, np.vstack([moves[:, one], moves[1, other]]))


def lineages(frame):
    for parent in product(*([-1, *np.flatnonzero(frame == at - 1)] for at in frame)):
        if (links := LinkEstimate.certain(np.array(parent))).child_count.max() <= 2:
            yield links


def test_belief_propagation_is_exact_without_loops(rng):
    events = Events.linking(5, np.array([[0, 0, 1, 1], [2, 3, 3, 4]]), np.zeros((3, 0), int))
    score, (event, slot) = rng.normal(size=len(events)), events.cover
    choices = np.array(list(product([0, 1], repeat=len(events))))
    covers = choices[(choices[:, event] @ np.eye(10)[slot] == 1).all(axis=1)]
    weight = np.exp(covers @ score)
    assert expit(belief_propagation(score, event, slot, 10)) == pytest.approx(
        weight @ covers / weight.sum(), abs=2e-3
    )


def test_every_lineage_is_an_exact_cover_and_back():
    frame = np.array([0, 0, 1, 1, 1, 2])
    events = all_events(frame)
    event, slot = events.cover
    for lineage in lineages(frame):
        chosen = events.indicator(lineage)
        assert (np.bincount(slot, chosen[event]) == 1).all()
        assert (events.parents(chosen) == lineage.parent).all()


def test_constraints_allow_just_the_lineages_that_agree():
    frame = np.array([0, 0, 1, 1, 1, 2])
    events = all_events(frame)
    constraints = Constraints(np.array([-1, -1, 0, -1, -1, -1]), np.array([[1], [3]]), np.arange(6) == 4)
    for lineage in lineages(frame):
        parent = lineage.parent
        assert constraints.allows(events)[events.indicator(lineage)].all() == (
            parent[2] == 0 and parent[3] != 1 and parent[5] != 4
        )


@pytest.mark.parametrize("seed", range(5))
def test_the_choice_has_the_most_slots_expected_right(seed):
    rng, frame = np.random.default_rng(seed), np.array([0, 0, 1, 1, 1, 2])
    events, possible = all_events(frame), list(lineages(frame))
    covers = np.array([events.indicator(one) for one in possible])
    probability = rng.dirichlet(np.full(len(covers), 0.05)) @ covers
    worth = probability * np.bincount(events.cover[0])
    nuclei = Detections.of(frame, rng.normal(size=(6, 3)))
    parent = events.parents(
        choose_events(nuclei, events, probability, UNDECIDED, Constraints.none(6), 0, 10)[0]
    )
    assert events.indicator(LinkEstimate.certain(parent)) @ worth == pytest.approx((covers @ worth).max())


@pytest.mark.parametrize(("shortest", "pinned", "divisions"), [(1, False, 2), (2, False, 1), (2, True, 2)])
def test_a_cycle_that_is_too_short_loses_its_weaker_division(shortest, pinned, divisions, rng):
    frame, parent = np.array([0, 1, 1, 2, 2, 2]), np.array([-1, 0, 0, 1, 1, 2])
    events = all_events(frame)
    other = np.array([-1, 0, 0, 1, -1, 2])
    probability = 0.95 * events.indicator(LinkEstimate.certain(parent)) + 0.05 * events.indicator(
        LinkEstimate.certain(other)
    )
    constraints = (
        Constraints(parent, np.zeros((2, 0), int), np.zeros(6, bool)) if pinned else Constraints.none(6)
    )
    found = events.parents(
        choose_events(
            Detections.of(frame, rng.normal(size=(6, 3))),
            events,
            probability,
            UNDECIDED,
            constraints,
            shortest,
            10,
        )[0]
    )
    assert (found == (parent if divisions == 2 else other)).all()


def test_windows_give_what_one_program_gives(rng, monkeypatch):
    gain = rng.random(120)
    chain = sparse.diags_array([1.0, 1.0], offsets=[0, 1], shape=(119, 120)).tocsr()[np.arange(119) % 50 != 9]
    problem = gain, chain, np.ones(chain.shape[0]), np.arange(120), 10
    whole, gap = solve_packing(*problem)
    monkeypatch.setattr(parameters, "WINDOW", 25)
    monkeypatch.setattr(parameters, "LOOKAHEAD", 20)
    assert gap == 0
    assert (solve_packing(*problem)[0] == whole).all()


def test_the_tree_stays_within_a_frame(rng):
    position, frame = rng.normal(size=(3, 30)), np.repeat([0, 1, 2], [2, 14, 14])
    found = FrameTree(position.T, frame).nearest(position.T, frame - 1, 3)[1].T
    for at in range(30):
        rows = np.flatnonzero(frame == frame[at] - 1)
        nearest = rows[np.argsort(np.linalg.norm(position[:, rows].T - position[:, at], axis=1))][:3]
        assert found[:, at].tolist() == [*nearest, -1, -1, -1][:3]


def test_the_closest_nuclei_are_those_of_a_search_through_all_pairs(rng):
    frame = np.repeat([0, 1, 2, 3], [1, 40, 40, 3])
    position = rng.normal(size=(84, 3))
    position[41:71] = position[1:31] + rng.normal(0, 0.1, (30, 3))
    distance = np.linalg.norm(position[:, None] - position, axis=2)
    for step, closest in Detections.of(frame, position).closest.items():
        apart = np.where(frame[:, None] + step == frame, distance, np.inf)
        assert (closest == np.where(np.isinf(apart).all(axis=1), -1, apart.argmin(axis=1))).all()


def test_asinh_is_numpys(rng):
    values = np.float32(rng.normal(size=200) * 10.0 ** rng.integers(-4, 9, 200))
    assert asinh(values) == pytest.approx(np.arcsinh(values), rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("jump", [0, 50])
def test_planes_are_spaced_only_where_they_are_far_apart(case, rng, jump):
    position = case.position + rng.normal(0, jump, (case.frame.max() + 1, 3))[case.frame]
    assert estimate_anisotropy(case.frame, position) == 1
    assert estimate_anisotropy(case.frame, position * (1, 1, 0)) == 1
    assert 7 < estimate_anisotropy(case.frame, position / (1, 1, 10)) < 13


@pytest.mark.parametrize("roughness", [0.02, 0.2])
def test_the_noise_of_a_single_layer_is_not_taken_for_depth(rng, roughness):
    layer = np.tile(np.argwhere(np.ones((30, 30, 1))) + rng.normal(0, (0.2, 0.2, 0), (900, 3)), (3, 1))
    position = layer + rng.normal(0, (0.05, 0.05, roughness), layer.shape)
    assert estimate_anisotropy(np.arange(2700) // 900, position) == 1


def test_two_shapes_add_up_to_their_union(rng):
    labels = rng.integers(0, 3, (4, 6, 7))
    parts, whole = (
        Ellipsoids.of_voxels(one.volume, one.position, one.covariance, np.ones(3), flat=False)
        for one in map(measure_labels, (labels, labels.clip(max=1)))
    )
    union = parts[[0]] + parts[[1]]
    assert union.covariance == pytest.approx(whole.covariance)
    assert union.position == pytest.approx(whole.position)


def test_competitors_and_independent_sets_are_those_of_a_search_through_all_pairs(rng):
    hypotheses = Hypotheses.of([candidates(rng.integers(0, 14, (5, 6)))], np.zeros(1), np.ones(3), flat=True)
    values, among = rng.integers(0, 30, len(hypotheses)), rng.random(len(hypotheses)) < 0.5
    shared = (hypotheses.membership @ hypotheses.membership.T).toarray() > 0
    np.fill_diagonal(shared, False)
    assert (
        hypotheses.best_competitor(values, among) == np.where(shared & among, values, -np.inf).max(axis=1)
    ).all()
    taken = np.zeros(len(hypotheses), bool)
    for one in np.argsort(-values, kind="stable"):
        taken[one] = not (taken & shared[one]).any()
    assert (hypotheses.independent_set(values) == taken).all()


def test_evidence_is_a_likelihood_ratio_and_noise_has_none(rng):
    real = rng.random(20_000) < 0.8
    telling, noise = rng.normal(real, 1), rng.normal(size=len(real))
    assert log_likelihood_ratio([telling, noise], np.where(real, 0.9999, 1e-4)) == pytest.approx(
        telling - 0.5, abs=0.4
    )
    assert not log_likelihood_ratio([telling], np.ones(len(real))).any()


def test_a_fast_flow_takes_no_feature_of_a_nucleus_far_from_those_of_training(case):
    """Or the networks would call every nucleus of its frame a false detection."""
    slow, fast = (
        Context(Detections.of(case.frame, case.position + shift), LinkEstimate.certain(case.parent))
        for shift in (0, 5 * np.ptp(case.position) * (case.frame == case.frame.max())[:, None])
    )
    before = np.flatnonzero(case.frame == case.frame.max() - 1)
    assert np.abs(fast.past(before) - slow.past(before)).max() < 4
