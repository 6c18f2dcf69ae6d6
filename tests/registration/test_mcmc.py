"""The sampler of matchings, against enumeration and across tiles."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from scipy.stats import multivariate_normal

from embryodb.core import parallel
from embryodb.core.geometry import affine
from embryodb.core.point_cloud import PointCloud
from embryodb.registration import mcmc, parameters
from embryodb.registration.expectation_propagation import Fit
from embryodb.registration.identification import Models, Search
from embryodb.registration.mcmc import (
    ContactOdds,
    Families,
    Gaussian,
    Options,
    State,
    contact_odds,
    run_chain,
)
from embryodb.registration.template import Target
from testbed.registration_trials import cloud, with_contacts


def test_the_chain_visits_matchings_as_often_as_they_are_likely():
    """Three nuclei onto a mother, her two daughters and two strangers."""
    rng = np.random.default_rng(0)
    modes = rng.normal(0, 0.25, (15, 6))
    covariance = modes @ modes.T + 0.3 * np.eye(15)
    cell = np.tile([0, 1, 2, 3, 4, -1], (3, 1))
    place, log_odds = rng.normal(0, 0.5, (3, 6, 3)), rng.normal(0, 0.5, (3, 6))
    pairs = sparse.csr_array([[0, 1.0, -0.5], [1, 0, 0], [-0.5, 0, 0]])
    touching = np.zeros((6, 6))
    touching[[1, 2, 3, 4], [2, 1, 4, 3]] = 1
    wanted = np.zeros(cell.shape)
    for choice in map(np.array, itertools.product(range(6), repeat=3)):
        rows = np.flatnonzero(choice < 5)
        taken = set(choice[rows].tolist())
        alive = (({0, 3, 4}, 0.6), ({1, 2, 3, 4}, 0.4))
        odds = sum(prior * 0.3 ** len(cells - taken) for cells, prior in alive if taken <= cells)
        if len(taken) < len(rows):
            continue
        if len(rows):
            axes = (3 * choice[rows, None] + np.arange(3)).ravel()
            odds *= multivariate_normal.pdf(place[rows, choice[rows]].ravel(), cov=covariance[axes][:, axes])
        kept = (pairs.toarray() * touching[choice][:, choice]).sum() / 2
        wanted[range(3), choice] += (
            odds * (2 * np.pi) ** (1.5 * len(rows)) * np.exp(log_odds[range(3), choice].sum() + kept)
        )

    precision = np.linalg.inv(covariance)
    root = np.linalg.cholesky(np.linalg.inv(precision.reshape(5, 3, 5, 3)[range(5), :, range(5)]))
    tree = np.array([-1, 0, 0, -1, -1]), np.ones(5), np.array([0.4, 0, 0, 0, 0]), np.full(5, 0.3)
    held = run_chain(
        State(np.full(3, 5), np.full(3, -1), np.full(5, -1), np.zeros((5, 3)), np.zeros(15, np.float32)),
        rng.dirichlet(np.full(6, 5), 3),
        np.ones(30_000),
        Options(cell, place, log_odds),
        Gaussian(precision.astype(np.float32), root),
        Families(*tree, np.array([0, 0, 0, 3, 4]), np.array([3, 3, 3, 4, 5])),
        ContactOdds(pairs.indptr.astype(int), pairs.indices.astype(int), pairs.data, touching),
        rng,
    )
    assert np.allclose(held, wanted / wanted.sum(axis=1, keepdims=True), atol=0.015)


def noisy_fit(contacts_of=None):
    """A fit to a jittered copy, whose contacts are those of the `target` or of its own positions."""
    rng = np.random.default_rng(0)
    target = with_contacts(cloud(rng.uniform(size=(200, 3)) * [7, 5, 4]))
    position = target.position + rng.normal(0, 0.14, (200, 3))
    contacts = {"target": target, "own": with_contacts(cloud(position))}.get(contacts_of)
    model = Models(onto := Target(target)).full(onto.template(0))
    pose = affine(np.eye(3) / model.template.spacing, -model.template.centre / model.template.spacing)
    specimen = replace(PointCloud.of(position), contacts=contacts and contacts.contacts.rows)
    return Fit(model, specimen, pose).run([0.3, 0, 0, 0], 1)


def test_tiles_give_the_probabilities_of_the_whole(monkeypatch):
    fit, rng = noisy_fit(), np.random.default_rng(0)
    whole = mcmc.sampled(fit, rng)[1].diagonal()
    monkeypatch.setattr(parameters, "UNTILED", 60)
    monkeypatch.setattr(parameters, "TILE", 60)
    tiled = mcmc.sampled(fit, np.random.default_rng(1))[1].diagonal()
    monkeypatch.setattr(parallel, "cores", lambda: 3)
    assert np.array_equal(tiled, mcmc.sampled(fit, np.random.default_rng(1))[1].diagonal())
    assert 0.7 < whole.mean() < 0.98 and np.abs(tiled - whole).mean() < 0.03


def test_contacts_that_only_repeat_the_positions_count_for_little():
    idle, telling = (np.abs(contact_odds(noisy_fit(kind)).data).sum() for kind in ("own", "target"))
    assert idle < telling / 4


def test_scattered_missing_nuclei_are_no_cut():
    whole = noisy_fit()
    points = whole.cloud.position
    scattered, one_side = (
        Fit(whole.model, PointCloud.of(kept), whole.pose).run([0.3, 0, 0], 1).fitted_cut()
        for kept in (points[30:], points[points[:, 0] < 6])
    )
    assert scattered is None and -one_side[3] / one_side[0] == pytest.approx(6, abs=1)


def test_a_bilateral_embryo_has_a_twin_of_the_other_chirality():
    rng = np.random.default_rng(0)
    half = rng.uniform(size=(60, 3)) ** [2, 1, 2] * [9, 2.5, 4] + [0, 0.3, 0]
    points = np.r_[half, half * [1, -1, 1]] + rng.normal(0, 0.03, (120, 3))
    models = Models(Target(cloud(points)))
    search = Search(PointCloud.of(points * [-1, 1, 1]), models, None, rng)
    (mirrored,) = search.posterior([True]).fits
    twin = search.twin(mirrored)
    assert (
        not twin.mirrored and np.mean(twin.matching.matrix().argmax(axis=1) == np.roll(range(120), 60)) > 0.95
    )
