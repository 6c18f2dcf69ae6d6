"""The list of likely errors, and solving a neighbourhood again."""

import numpy as np
import pytest

from embryodb.tracking import parameters
from embryodb.tracking.constraints import Constraints
from embryodb.tracking.graph import LinkEstimate
from embryodb.tracking.proofreading import LinkErrors, Movie, Neighbourhood, error_probabilities, worst_first
from testbed.proofreading import corrupted, detections, shown, tracked
from testbed.tracking_cases import other_labs, up_to_350


def test_a_swap_takes_one_row():
    parent, alternative = np.array([-1, -1, -1, 1, 0, 2]), np.array([-1, -1, -1, 0, 1, -1])
    rows, expected = worst_first(parent, LinkErrors(np.array([0, 0, 0, 0.9, 0.8, 0.4]), alternative), 2)
    assert rows.tolist() == [3, 5] and expected == pytest.approx(
        [0.9 + parameters.ALTERNATIVE_SHARE * 0.8, 0.4]
    )


def test_only_the_neighbourhood_changes_in_a_movie_too_full_for_the_window(monkeypatch):
    monkeypatch.setattr(parameters, "LOCAL_NUCLEI", 500)
    rng, count = np.random.default_rng(0), 216
    start = np.array(list(np.ndindex(6, 6, 6))) + rng.normal(0, 0.1, (count, 3))
    position = np.tile(start, (14, 1)) + rng.normal(0, 0.02, (14 * count, 3))
    truth = np.arange(-count, 13 * count).clip(-1)
    parent, near, far = truth.copy(), 7 * count + np.array([0, 1]), 7 * count + np.array([214, 215])
    parent[near], parent[far] = truth[near[::-1]], truth[far[::-1]]
    movie = Movie(np.repeat(np.arange(14.0), count), position, None, parent)
    around = Neighbourhood(movie, Constraints.none(len(truth)), near[:1])
    free, found, _ = around.links()
    assert len(around.nuclei) <= 500 and set(near) < set(free) and not set(far) & set(free)
    np.testing.assert_array_equal(found, truth[free])


def test_the_list_holds_most_errors_of_another_labs_worm(data):
    """Errors come in groups, so the share in one corrupted copy has an SD of 0.07."""
    worm, listed = up_to_350(other_labs()["Du and Bao 1"]), []
    for seed in (7, 8, 9):
        movie = tracked(corrupted(worm, "The same, every 3rd frame", 1, seed))
        estimate = LinkEstimate(movie.parent, movie.probability.astype("f4"))
        link_errors = error_probabilities(detections(movie.case), estimate)
        rows, _ = worst_first(movie.parent, link_errors, 2 * movie.wrong.sum())
        listed += shown(movie, rows, link_errors.alternative)[movie.wrong].tolist()
    assert sum(listed) > 0.7 * len(listed) > 60
