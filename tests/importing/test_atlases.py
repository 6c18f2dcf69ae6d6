"""An atlas, or some of its specimens, imported into another."""

import numpy as np
import pytest

import embryodb
from embryodb import EmbryoDBError
from embryodb.store.choices import roles
from tests.toys import add, assert_valid, files_of, rows


def contents(atlas):
    snapshot = embryodb.open(atlas).snapshot
    return {
        key: (
            part["stage"],
            set(snapshot.inputs_of(part)),
            key.table == "images" or snapshot.read(key.table, key.specimen),
        )
        for key, part in snapshot.by_key.items()
        if key.table not in ("runs", "choices", "cell_anchors")
    }


def test_a_whole_atlas_of_version_1(v1, tmp_path):
    before, new = files_of(v1), tmp_path / "new.atlas"
    report = embryodb.import_(new, v1)
    assert files_of(v1) == before and not any(one.notes for one in report.specimens)
    assert_valid(new)
    embryodb.annotate(v1, "stack", replicate="2")  # which migrates it
    embryodb.annotate(new, "stack", replicate="2")
    assert contents(new) == contents(v1)
    assert (
        roles(embryodb.open(new).snapshot, "canonical")
        == roles(embryodb.open(v1).snapshot, "canonical")
        != {}
    )
    assert np.array_equal(embryodb.open_image(new, "stack"), embryodb.open_image(v1, "stack"))
    embryodb.remove(new, "live0")
    assert "canonical" not in embryodb.open(new).specimens  # results still know what they rest on


def test_chosen_specimens_under_other_names(v1, tmp_path):
    new = tmp_path / "new.atlas"
    embryodb.import_(new, v1, only="live0", name="theirs", set="lab=Smith")
    assert rows(new, "SELECT specimen, strain, lab FROM specimens") == [("theirs", "wild", "Smith")]
    assert rows(new, "FROM matches") == []
    embryodb.import_(new, v1, only="canonical", name="smith")
    members = rows(
        v1, "SELECT 'smith_' || specimen, 'smith_canonical' FROM members WHERE averaged ORDER BY ALL"
    )
    assert rows(new, "SELECT specimen, target FROM members ORDER BY ALL") == members
    assert_valid(new)


def test_nothing_is_lost_or_ignored(toy_atlas, tmp_path):
    add(new := tmp_path / "new.atlas", "a")
    (tmp_path / "names.csv").write_text("cell,name\nB,Mine")
    embryodb.curate(new, "a", names=tmp_path / "names.csv")
    for options, message in (
        ({}, "already has a specimen 'a'"),
        ({"replace": True}, "curated_names of its own"),
        ({"only": "c"}, "no specimen 'c'"),
        ({"fixed": True}, "--fixed does not apply"),
    ):
        with pytest.raises(EmbryoDBError, match=message):
            embryodb.import_(new, toy_atlas, **options)
    with pytest.raises(EmbryoDBError, match="itself"):
        embryodb.import_(new, new, replace=True)
    embryodb.import_(toy_atlas, new, replace=True)
    embryodb.import_(toy_atlas, new, replace=True)
    assert rows(toy_atlas, "SELECT specimen FROM cells WHERE name = 'Mine'") == [("a",)]


def test_damage_and_links_to_other_files_are_refused(v1, tmp_path):
    (tmp_path / "private").write_text("mine")
    (next((v1 / "images").iterdir()) / "link").symlink_to(tmp_path / "private")
    with pytest.raises(EmbryoDBError, match="links to other files"):
        embryodb.import_(tmp_path / "new.atlas", v1)
    for file in (v1 / "tables" / "nuclei").iterdir():
        file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(EmbryoDBError, match="checksum"):
        embryodb.import_(tmp_path / "new.atlas", v1, only="live0")
