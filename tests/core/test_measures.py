"""The units of time and length that every stage shares, against slow and obvious versions."""

import io

import numpy as np
import pytest

from embryodb.core import neighbours, progress
from embryodb.core.lineage import cycle_length
from embryodb.core.statistics import logistic_regression
from embryodb.simulate import make_individual, make_species


@pytest.fixture(scope="module")
def lineage():
    return make_individual(make_species(0, cells=60, founders=6), 0).lineage


def test_cycle_length_follows_the_stage():
    parent = (np.arange(255) - 1) // 2
    generation = np.log2(np.arange(255) + 1).astype(int)
    ends = np.cumsum(10.0 * np.arange(1, 9))
    birth, end = np.append(0, ends)[generation], ends[generation]
    assert cycle_length(parent, birth, end, [180, 245]).tolist() == [60, 70]
    assert cycle_length(parent[:3], birth[:3], end[:3], 5) == 20  # no cycle is complete


def test_a_daughter_is_born_when_her_mother_divides(lineage):
    (birth, end), cells = lineage.lifetimes, lineage.cells
    born = cells.parent >= 0
    last, first = lineage.time[cells.last_row[cells.parent[born]]], lineage.time[cells.first_row[born]]
    assert np.allclose(birth[born], (last + first) / 2) and (end >= birth).all()


def test_the_row_at_a_time_is_the_nearest_of_the_cell(lineage):
    rng = np.random.default_rng(0)
    cell, time = rng.integers(len(lineage.cells), size=200), rng.uniform(-20, lineage.times[-1] + 20, 200)
    slow = [
        np.where(lineage.cell == c, abs(lineage.time - t), np.inf).argmin()
        for c, t in zip(cell, time, strict=True)
    ]
    assert lineage.rows_at_time(cell, time).tolist() == slow


def test_spacing_is_the_mean_distance_to_three_neighbours():
    points = np.random.default_rng(0).normal(size=(50, 3))
    apart = np.sort(np.linalg.norm(points[:, None] - points, axis=2), axis=1)
    assert neighbours.spacing(points) == pytest.approx(np.median(apart[:, 1:4].mean(axis=1)))
    assert neighbours.spacing(np.array([[0, 0, 0], [0, 2.0, 0]])) == 2
    assert np.isnan(neighbours.spacing(np.zeros((5, 3))))


def test_logistic_regression_finds_its_coefficients():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(20_000, 2))
    outcome = rng.logistic(size=len(design)) < design @ [1.5, -0.5]
    assert logistic_regression(design, outcome, 0.01) == pytest.approx([1.5, -0.5], abs=0.06)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_else_lines_in_the_log(monkeypatch, caplog, terminal):
    monkeypatch.setattr("sys.stderr", stream := io.StringIO())
    stream.isatty = lambda: terminal
    monkeypatch.setattr(progress, "BAR_DELAY", 0)
    monkeypatch.setattr(progress, "LOG_INTERVAL", 0)
    with caplog.at_level("INFO", "embryodb"):
        assert list(progress.progress("ab", "Spelling")) == ["a", "b"]
    assert ("Spelling:   0%|" in stream.getvalue()) == terminal
    assert caplog.messages == ([] if terminal else ["Spelling: 1 of 2", "Spelling: 2 of 2"])
