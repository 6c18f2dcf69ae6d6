"""The summary of a pool, which stands in for its members."""

from dataclasses import asdict, replace

import numpy as np
import pytest

from embryodb.core.errors import EmbryoDBError
from embryodb.core.geometry import smooth_field
from embryodb.core.point_cloud import PointCloud
from embryodb.registration.identification import Models, identify
from embryodb.registration.summary import Member, Summary, affinely_aligned, summarise
from embryodb.registration.template import Target
from embryodb.simulate import make_individual, make_species
from testbed.registration_trials import cloud

MEAN = np.random.default_rng(0).uniform(size=(90, 3)) * [6, 4, 3]
# The second lab's mounting moves every fifth cell by about a spacing.
OTHER = MEAN + np.random.default_rng(1).normal(0, 0.5, MEAN.shape) * (np.arange(90) % 5 == 0)[:, None]


def embryos(mean, count, seed):
    rng = np.random.default_rng(seed)
    return [mean + rng.normal(0, 0.06, mean.shape) + 0.1 * smooth_field(mean, 2, rng) for _ in range(count)]


def summary_of(positions):
    return summarise(cloud(MEAN), [Member(cloud(each), np.arange(90)) for each in positions])


def test_the_factors_give_the_sample_covariance_and_one_lab_is_one_component():
    positions = np.array(embryos(MEAN, 12, 2))
    summary, aligned = summary_of(positions), affinely_aligned(positions, MEAN, np.ones(90))
    assert summary.sizes.tolist() == [[12]]
    assert np.allclose(summary.means[:, 0], aligned.mean(axis=0) - MEAN)
    factors = summary.factors.swapaxes(0, 1).reshape(11, -1)
    assert np.allclose(factors.T @ factors, np.cov(aligned.reshape(12, -1).T))


def test_a_small_lab_is_a_component_and_a_saved_summary_names_its_cells(tmp_path):
    summary = summary_of(embryos(MEAN, 30, 2) + embryos(OTHER, 3, 3))
    assert summary.sizes.tolist() == [[30, 3]]
    np.savez(tmp_path / "summary.npz", **asdict(replace(summary, factors=summary.factors.astype(np.float16))))
    loaded = Summary(**np.load(tmp_path / "summary.npz")).checked(90).truncated(20)
    found = identify(PointCloud.of(embryos(OTHER, 1, 4)[0]), Models(Target(cloud(MEAN), loaded)))
    assert np.mean(found.cell == np.arange(90)) > 0.97


def test_a_wild_member_hardly_moves_the_mean():
    sound = embryos(MEAN, 9, 2)
    assert np.abs(summary_of([*sound, MEAN[::-1]]).means - summary_of(sound).means).max() < 0.03


def test_a_movies_rows_are_the_stages_of_each_life():
    movie = make_individual(make_species(3, cells=40), 0).lineage
    summary = summarise(movie, [Member(movie, np.arange(len(movie.cells)))] * 2).checked(len(movie.cells))
    cell, (birth, end) = np.arange(len(movie.cells)), movie.lifetimes
    first, last = (summary.rows(cell, stage) - summary.start[:-1] + summary.first_stage for stage in (0, 999))
    assert (summary.times[first] <= birth).all() and (summary.times[last] >= end).all()
    assert np.allclose(summary.means, 0) and np.allclose(summary.factors, 0)


@pytest.mark.parametrize(
    "damage",
    [
        {"timing": np.full(90, np.nan)},
        {"start": np.arange(91)[::-1]},
        {"start": np.arange(91.0)},
        {"means": np.zeros((90, 3))},
        {"component": np.full(3, 7)},
        {"times": np.array(["now"])},
    ],
)
def test_a_damaged_summary_is_refused(damage):
    with pytest.raises(EmbryoDBError, match="summary"):
        replace(summary_of(embryos(MEAN, 4, 2)), **damage).checked(90)
