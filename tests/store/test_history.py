import pytest

import embryodb
from embryodb.store import history
from embryodb.store.history import read_manifest
from tests.toys import add, assert_valid, toy


@pytest.fixture
def grown(tmp_path, monkeypatch):
    """An atlas in which every manifest counts as large, and each commit's manifest as it was."""
    monkeypatch.setattr(history, "ABRIDGED_FROM", 0)
    atlas, manifests = tmp_path / "x", {}
    for change in (
        *(lambda name=name: add(atlas, name) for name in "abc"),
        lambda: add(atlas, "b", toy(y=1)),
        lambda: embryodb.remove(atlas, "a"),
        lambda: embryodb.compact(atlas),
        lambda: embryodb.undo(atlas, to=3),
        lambda: add(atlas, "d"),
    ):
        change()
        manifests[len(manifests) + 1] = read_manifest(atlas)
    return atlas, manifests


def test_abridged_manifests_come_back_as_they_were(grown):
    atlas, manifests = grown
    assert [history.is_abridged(atlas, commit) for commit in manifests] == [True] * 6 + [False] * 2
    assert {commit: read_manifest(atlas, commit) for commit in manifests} == manifests
    assert history.snapshot_file(atlas, 3).stat().st_size < history.snapshot_file(atlas, 7).stat().st_size / 2


def test_gc_spares_a_reader_of_an_abridged_manifest(grown):
    atlas, _ = grown
    with embryodb.open(atlas, commit=2) as reader:
        embryodb.gc(atlas, keep=1)
        embryodb.gc(atlas, keep=1)
        assert_valid(reader)
    embryodb.gc(atlas, keep=1)
    assert history.kept_commits(atlas) == [8]


def test_damaged_history_stops_no_commit(grown):
    atlas, _ = grown
    history.snapshot_file(atlas, 7).write_bytes(b"junk")
    assert add(atlas, "e").number == 9
    with pytest.raises(embryodb.EmbryoDBError, match="is damaged"):
        embryodb.undo(atlas, to=5)
