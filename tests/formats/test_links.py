from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embryodb.core.errors import EmbryoDBError
from embryodb.formats.tracks.incoming import frame_minutes, resolve_links, rows_of, whole


@given(st.lists(st.integers(0, 4), min_size=1, max_size=12), st.data())
def test_every_link_between_frames_is_kept_once_and_points_forward(frames, data):
    ends = st.integers(0, len(frames) - 1)
    pairs = data.draw(st.lists(st.tuples(ends, ends), max_size=25))
    links = resolve_links(np.array(frames), np.zeros((len(frames), 3)), np.array(pairs, int).reshape(-1, 2))
    expected = {tuple(sorted(pair, key=frames.__getitem__)) for pair in pairs}
    expected = {(a, b) for a, b in expected if frames[a] != frames[b]}
    held = [(parent, row) for row, parent in enumerate(links.parent.tolist()) if parent >= 0]
    extra = [] if links.extra is None else list(map(tuple, links.extra.tolist()))
    assert sorted(held + extra) == sorted(expected)
    assert {row for _, row in held} == {row for _, row in expected}
    assert all(set(pairs[links.link[row]]) == {parent, row} for parent, row in held)
    assert sum(links.notes.values()) == len(pairs) - len(held)


def test_a_merge_makes_no_false_division():
    position = np.array([[0.0, 0, 0], [9, 0, 0], [0, 0, 0], [1, 0, 0]])
    links = resolve_links(np.array([0, 0, 1, 1]), position, np.array([[0, 2], [0, 3], [1, 3]]))
    assert links.parent.tolist() == [-1, -1, 0, 1]
    assert links.extra.tolist() == [[0, 3]]


def test_absent_ids():
    assert rows_of([7, 3], [[3, 9], [7, 0]]).tolist() == [[1, -1], [0, -1]]
    assert rows_of([], [1]).tolist() == [-1]
    with pytest.raises(EmbryoDBError, match="index 1"):
        rows_of([7, 3], [3, 4], lambda at: f"index {at}")


def test_one_wrong_time_does_not_move_its_frame_and_stalled_times_are_no_calibration():
    frame, notes = np.array([0, 1, 1, 1]), Counter()
    assert frame_minutes(frame, np.array([0.0, 0, 120, 120]), "sec", notes) == {0: 0, 1: 2}
    assert frame_minutes(frame, np.zeros(4), "sec", notes) is None
    assert notes.total() == 2


@pytest.mark.parametrize("value", [1.5, np.nan, np.inf, 1e300])
def test_frames_must_be_whole(value):
    with pytest.raises(EmbryoDBError, match="frame number 2"):
        whole([1.0, value], "frame")
