import pytest

import embryodb
from embryodb import EmbryoDBError
from embryodb.atlas import transaction
from embryodb.spec import TABLES
from tests.toys import assert_valid, files_of, put_match, rows, toy_csv


@pytest.fixture
def matched(toy_atlas):
    with transaction(toy_atlas, "register", {}) as run:
        put_match(run, "a", "b")
    return toy_atlas


def test_labels_retire_nothing(matched):
    embryodb.annotate(matched, "a", "b", species="worm", set=["Dose=5", "slide=007", 'odd "name"=x'])
    embryodb.annotate(matched, "b", species="", set={"dose": 2.5, "slide": None})
    assert "already" in str(embryodb.annotate(matched, "b", set=["dose=2.5", "slide="]))
    query = 'SELECT species, dose, slide, "odd ""name""" FROM specimens ORDER BY specimen'
    assert rows(matched, query) == [("worm", 5, "007", "x"), (None, 2.5, None, "x")]
    assert len(rows(matched, "FROM matches")) == 1
    assert_valid(matched)


@pytest.mark.parametrize(
    "change", [{"temperature": "20,5"}, {"stage": "16h"}, {"frame_minutes": 2}, {"start_time": "1h"}]
)
def test_what_stages_use_retires_their_results(matched, change):
    embryodb.annotate(matched, "b", **change)
    assert rows(matched, "FROM matches") == []
    assert_valid(matched)


def test_saying_the_same_again_changes_nothing(matched):
    embryodb.annotate(matched, "a", frame_minutes=30)  # as it was, and now remembered
    assert rows(matched, "FROM matches")
    before = files_of(matched)
    assert "already" in embryodb.annotate(matched, "a", frame_minutes=30)
    assert files_of(matched) == before


def test_a_corrected_calibration_equals_a_right_import(tmp_path):
    atlas, file = tmp_path / "x", toy_csv(tmp_path / "e.csv")
    right = {"voxel_size": "2,0.5,0.25", "frame_minutes": "90s", "start_time": "5h"}
    embryodb.import_(atlas, file, name="right", **right)
    embryodb.import_(atlas, file, name="wrong", voxel_size="1,4,4", frame_minutes=7, start_time=3)
    embryodb.import_(atlas, file, name="bare")
    embryodb.annotate(atlas, "wrong", **right)
    with pytest.raises(EmbryoDBError, match=r"bare: .*--rescale"):
        embryodb.annotate(atlas, "bare", **right)
    embryodb.annotate(atlas, "bare", rescale=True, **right)
    for table in ("specimens", "nuclei", "cells", "frames"):
        query = f"SELECT count(*) AS n FROM (SELECT * EXCLUDE specimen FROM {table}) t GROUP BY t"
        assert set(rows(atlas, query)) == {(3,)}


@pytest.mark.parametrize(
    ("specimens", "change", "message"),
    [
        (["a", "c"], {"species": "x"}, "no specimen 'c'"),
        (["a"], {}, "what to change"),
        (["a"], {"set": ["Kind=x"]}, "one of the atlas's columns"),
        (["a"], {"temperature": 293}, "specimens.range"),
    ],
)
def test_mistakes_change_nothing(toy_atlas, specimens, change, message):
    before = files_of(toy_atlas)
    with pytest.raises(EmbryoDBError, match=message):
        embryodb.annotate(toy_atlas, *specimens, **change)
    assert files_of(toy_atlas) == before


def test_meshes_are_scaled_with_the_positions(toy_atlas):
    mesh = {"frame": [0], "name": ["m"], "vertices": [[1, 1, 1, 2, 2, 2, 0, 0, 1]], "faces": [[0, 1, 2]]}
    with transaction(toy_atlas, "import-meshes", {}) as run:
        run.put("meshes", mesh, specimen="a", name="0")
    embryodb.annotate(toy_atlas, "a", voxel_size="4,3,2", rescale=True)
    assert rows(toy_atlas, "SELECT vertices FROM meshes") == [([2, 3, 4, 4, 6, 8, 0, 0, 4],)]


@pytest.mark.parametrize("old", ["canonical", "live0", "stain", "stack"])
def test_a_renamed_specimen_keeps_everything(v1, old):
    def contents():
        opened = embryodb.open(v1)
        tables = {
            name: opened.snapshot.read(name).to_pylist()
            for name in TABLES
            if name not in ("runs", "specimens", "features")
        }
        return {name: sorted(map(repr, found)) for name, found in tables.items()}, len(
            opened.snapshot.parts("images")
        )

    embryodb.compact(v1)
    before = contents()
    embryodb.rename(v1, old, "new name")
    assert_valid(v1)
    assert f"'{old}'" not in str(
        [contents()[0][name] for name in ("matches", "nuclei", "choices", "cell_anchors")]
    )
    assert rows(v1, "FROM expression_sources WHERE source = ?", old) == []
    with pytest.raises(EmbryoDBError, match="has a specimen 'live1' already"):
        embryodb.rename(v1, "new name", "live1")
    embryodb.rename(v1, "new name", old)
    assert contents() == before
