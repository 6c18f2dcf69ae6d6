from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from embryodb.core import parallel
from embryodb.core.forest import child_counts
from embryodb.formats import read_lineage
from embryodb.tracking import inference, parameters
from embryodb.tracking.appearance import Appearance
from embryodb.tracking.candidates import doubtful_slots
from embryodb.tracking.constraints import Constraints
from embryodb.tracking.graph import Detections, LinkEstimate
from embryodb.tracking.inference import Settings, Windows, find_tracks
from testbed.proofreading import detections
from testbed.tracking_cases import Case, case_of, epic_files, held_out, up_to_350
from testbed.tracking_scores import figures, tally


def tracks(case, **options):
    return find_tracks(Detections.of(case.frame, case.position, case.volume), **options)


def wrong(case, **options):
    return int((tracks(case, **options).parent != case.parent).sum())


def test_an_embryo_in_any_pose_scale_and_drift(case, rng):
    assert wrong(case) == 0
    jumps = rng.normal(0, 300, (case.frame.max() + 1, 3))[case.frame]
    assert (
        wrong(replace(case, position=1e4 * Rotation.random(None, rng).apply(case.position + jumps) + 1e8))
        <= 2
    )


def test_a_cycle_much_shorter_than_most_is_kept_unless_that_is_forbidden(case):
    born = LinkEstimate.certain(case.parent)
    first = np.flatnonzero(born.newborn & (born.child_count[born.last] > 1))[0]
    birth, division = case.frame[[first, born.last[first]]]
    kept = np.flatnonzero((case.frame <= birth + 1) | (case.frame >= division - 1))
    hurried = replace(case, frame=case.frame - (division - birth - 3) * (case.frame > birth + 1)).keep(kept)
    pins = np.where(hurried.frame == birth + 2, hurried.parent, -1)  # across the frames that were cut out
    constraints = replace(Constraints.none(len(pins)), parent=pins)
    assert wrong(hurried, constraints=constraints) == 0
    assert wrong(hurried, constraints=constraints, settings=Settings(shortest_cycle=5)) > 0


def test_gaps_are_bridged_and_false_nuclei_left_alone(case):
    corrupted = case.corrupted(0.02, 0.01, near=0)
    found = tracks(corrupted).parent
    assert (found != corrupted.parent).mean() < 0.006
    assert (corrupted.frame - corrupted.frame[found])[found >= 0].max() > 1
    found = tracks(corrupted, settings=Settings(gap=0)).parent
    assert (corrupted.frame - corrupted.frame[found])[found >= 0].max() == 1


def test_a_cell_lost_for_longer_than_the_gap_seldom_takes_a_stranger_for_sure(case):
    strangers = 0
    for seed in range(12):
        occluded = case.occluded(1, seed)
        found = tracks(occluded)
        strangers += np.count_nonzero((found.parent != occluded.parent) & (found.probability > 0.9))
    assert strangers <= 2


def test_windows_on_threads_give_the_links_of_the_whole_movie(case, monkeypatch):
    lost = [int(np.flatnonzero(case.frame == 50)[0])]
    for _ in range(20):  # longer than any overlap
        lost.append(case.parent[lost[-1]])
    case = case.keep(np.setdiff1d(np.arange(len(case.frame)), lost)).corrupted(0.02, 0.01)
    case = replace(case, position=case.position + 300 * (case.frame > 30)[:, None])
    pins = np.where(case.frame - case.frame[case.parent] > 3, case.parent, -1)
    assert (pins >= 0).any()
    constraints = replace(Constraints.none(len(pins)), parent=pins)
    whole = tracks(case, constraints=constraints)
    monkeypatch.setattr(parallel, "cores", lambda: 3)
    monkeypatch.setattr(parameters, "CORE_NUCLEI", len(pins) // 4)
    monkeypatch.setattr(parameters, "KEPT_NUCLEI", 0)
    assert len(Windows(detections(case), constraints, Appearance(), 2).all) > 2
    parts = tracks(case, constraints=constraints)
    assert (parts.parent == whole.parent).all()
    assert parts.probability == pytest.approx(whole.probability, abs=0.05)


def test_rescoring_the_doubtful_links_gives_what_rescoring_all_gives(case, monkeypatch):
    case = case.corrupted(0.02, 0.01, near=0)
    some = tracks(case)
    monkeypatch.setattr(inference, "doubtful_slots", lambda context, _: doubtful_slots(context, np.inf))
    everything = tracks(case)
    assert some.probability == pytest.approx(everything.probability, abs=0.05)
    assert (some.parent == everything.parent).all()


def test_a_few_right_pins_do_not_mislead_the_first_round(case, rng, monkeypatch):
    case = case.corrupted(0.05, 0.01)
    unusual = (case.frame - case.frame[case.parent] > 1) | (child_counts(case.parent)[case.parent] > 1)
    pins = np.where(unusual & (rng.random(len(unusual)) < 0.3), case.parent, -1)
    monkeypatch.setattr(parameters, "MOST_ROUNDS", 4)  # an easy movie would recover in more
    assert wrong(case, constraints=replace(Constraints.none(len(pins)), parent=pins)) <= wrong(case)


def test_absurd_pins_and_bans_hold(case, rng):
    pins, targets = (
        np.full(len(case.frame), -1),
        rng.choice(np.flatnonzero(case.frame > 6), 20, replace=False),
    )
    pins[targets[:10]] = rng.choice(np.flatnonzero(case.frame < 6), 10, replace=False)
    forbidden = np.stack([case.parent[targets[10:]], targets[10:]])
    found = tracks(case, constraints=Constraints(pins, forbidden, np.zeros(len(pins), bool)))
    assert (found.parent == pins)[pins >= 0].all() and (found.probability[pins >= 0] == 1).all()
    assert (found.parent[forbidden[1]] != forbidden[0]).all()
    assert LinkEstimate.certain(found.parent).child_count.max() <= 2


@pytest.mark.parametrize(
    ("frame", "x"),
    [
        ([0, 1], [0, 0]),
        ([0, 1, 2, 3], [0, 1, 2, 3]),
        ([0, 1, 1], [0, -1, 1]),
        ([0] * 9 + [1] * 9, [5] * 18),
        ([0, 7, 7, 90], [0, 0, 9, 0]),
    ],
)
def test_tiny_and_degenerate_movies(frame, x):
    found = find_tracks(Detections.of(np.array(frame), np.outer(x, [1.0, 0, 0])))
    linked = found.parent >= 0
    assert (np.array(frame)[found.parent] < frame)[linked].all()
    assert ((found.probability >= 0) & (found.probability <= 1)).all()
    if len(set(frame)) == len(frame):
        assert found.parent.tolist() == list(range(-1, len(frame) - 1))


def wanderers(rng, cells=80, frames=15):
    """Cells that move so far between frames that position alone confuses them."""
    position = rng.uniform(0, 9, (cells, 2)) + rng.normal(0, 0.25, (frames, cells, 2)).cumsum(axis=0)
    rows = np.arange(cells * frames)
    return Case(
        rows // cells,
        np.pad(position.reshape(-1, 2), ((0, 0), (0, 1))),
        (rows - cells).clip(-1),
        row=rows % cells,
    )


@pytest.fixture(scope="module")
def alone():
    """The wanderers' errors from position alone."""
    return wrong(wanderers(np.random.default_rng(0)))


def test_appearance_is_weighed_by_what_it_tells(rng, alone):
    case = wanderers(rng)
    colour = rng.normal(size=(80, 4))[case.row] + rng.normal(0, 0.1, (len(case.row), 4))
    assert wrong(case, appearance=Appearance(embeddings=[colour])) < alone / 3
    assert wrong(case, appearance=Appearance(values=list(colour.T))) < alone / 3
    assert (
        wrong(
            case, appearance=Appearance(values=[rng.normal(size=len(colour)), np.full(len(colour), np.nan)])
        )
        < alone * 1.2
    )


def test_held_out_worms(data):
    case = up_to_350(case_of(read_lineage(epic_files(held_out=True)[0]), (0.09, 0.09, 1)))
    _, percent, f1, cells = figures(tally(case.parent, tracks(case).parent))
    assert percent < 0.1 and f1 > 0.98 and cells > 0.95
    sparse = case.every(3).corrupted(0.02, 0.01)
    found = tracks(sparse)
    mistaken = (found.parent != sparse.parent)[found.parent >= 0]
    assert mistaken.mean() < 0.012
    assert 0.4 < (1 - found.probability[found.parent >= 0]).sum() / mistaken.sum() < 2.5


def test_a_reporter_of_division_finds_mothers(data, rng):
    case = held_out("epidermis")
    reporter = (LinkEstimate.certain(case.parent).child_count > 1) + rng.normal(0, 0.2, len(case.parent))
    assert wrong(case, appearance=Appearance(values=[reporter])) < 0.85 * wrong(case)


def test_families_are_kept_apart_and_whole(rng, alone):
    case = wanderers(rng)
    family = case.row % 40
    found = tracks(case, constraints=replace(Constraints.none(len(family)), family=family)).parent
    assert (family[found] == family)[found >= 0].all() and (found[case.frame > 0] >= 0).all()
    assert (found != case.parent).sum() < alone / 10
