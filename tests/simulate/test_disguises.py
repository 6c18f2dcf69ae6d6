from dataclasses import replace

import numpy as np
import pytest

from embryodb.core.lineage import Contacts
from embryodb.simulate import disguise, make_individual, make_species

ORIGINAL = make_individual(make_species(cells=150)).lineage


def moved(hidden):
    return ORIGINAL.position[hidden.source] @ hidden.matrix[:3, :3].T + hidden.matrix[:3, 3]


def wrong_links(hidden):
    before = hidden.lineage.predecessor
    return np.mean(hidden.source[before[before >= 0]] != ORIGINAL.predecessor[hidden.source[before >= 0]])


@pytest.mark.parametrize("mirror", [False, True])
def test_a_disguise_hides_names_order_and_pose_but_keeps_the_tree(mirror):
    hidden = disguise(ORIGINAL, scale=2, squash=0.2, mirror=mirror)
    assert set(hidden.lineage.cells.given_name) == {None}
    assert np.array_equal(np.sort(hidden.source), np.arange(len(ORIGINAL)))
    assert np.mean(hidden.lineage.nucleus == ORIGINAL.nucleus[hidden.source]) < 0.01
    assert np.array_equal(hidden.true_name, ORIGINAL.cells.given_name[ORIGINAL.cell[hidden.source]])
    assert np.allclose(hidden.lineage.position, moved(hidden))
    assert np.linalg.det(hidden.matrix) == pytest.approx(-6.4 if mirror else 6.4)
    assert np.allclose(hidden.lineage.volume, 6.4 * ORIGINAL.volume[hidden.source])
    assert np.array_equal(hidden.lineage.time, ORIGINAL.time[hidden.source])
    assert (len(hidden.lineage.cells), wrong_links(hidden)) == (len(ORIGINAL.cells), 0)


@pytest.mark.parametrize("motion", [{"drift": 1}, {"turn": 60}])
def test_drift_and_turn_build_up_from_nothing(motion):
    hidden = disguise(ORIGINAL, **motion)
    away, frame = np.linalg.norm(hidden.lineage.position - moved(hidden), axis=1), hidden.lineage.frame
    assert away[frame == 0].max() < 1e-9
    assert away[frame == frame.max()].mean() > 20


def test_damage_comes_in_the_shares_asked_for():
    hidden = disguise(ORIGINAL, missing=0.1, spurious=0.05)
    assert (hidden.source >= 0).sum() == len(ORIGINAL) - round(0.1 * len(ORIGINAL))
    assert (hidden.source < 0).sum() == round(0.05 * len(ORIGINAL))
    assert set(hidden.true_name[hidden.source < 0]) == {None}
    assert wrong_links(hidden) == 0
    assert wrong_links(disguise(ORIGINAL, swap=0.1)) == pytest.approx(0.1, abs=0.03)
    kept = (disguise(ORIGINAL, cut=0.1).lineage.predecessor >= 0).sum() / (ORIGINAL.predecessor >= 0).sum()
    assert kept == pytest.approx(0.9, abs=0.03)


def test_deep_nuclei_go_missing_first():
    rows = ORIGINAL.rows_at(20)
    lost = np.setdiff1d(rows, disguise(ORIGINAL, frame=20, missing=0.2, deep=True).source)
    depth = np.linalg.norm(ORIGINAL.position - ORIGINAL.position[rows].mean(axis=0), axis=1)
    assert depth[lost].mean() < 0.85 * depth[rows].mean()


def test_contacts_follow_their_nuclei():
    pairs = ORIGINAL.rows_at(20)[:40].reshape(20, 2)
    hidden = disguise(replace(ORIGINAL, contacts=Contacts(pairs, np.ones(20))), frame=20, missing=0.2)
    whole = pairs[np.isin(pairs, hidden.source).all(axis=1)]
    assert np.array_equal(hidden.source[hidden.lineage.contacts.rows], whole)
