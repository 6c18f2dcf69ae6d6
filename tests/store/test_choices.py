"""What a user said is remembered, and the same command twice changes nothing."""

import json

import numpy as np
import pytest
import tifffile

import embryodb
from embryodb import EmbryoDBError
from embryodb.atlas import transaction
from embryodb.spec import FORMAT_VERSION, Key
from embryodb.store.choices import all_choices, choice, choice_key, remember, role_keys, roles, settle
from embryodb.store.specimens import lineage_keys
from tests.toys import add, assert_valid, files_of, put_match, rows, toy


def snapshot(atlas):
    return embryodb.open(atlas).snapshot


def test_an_option_is_remembered_until_it_is_given_again(toy_atlas):
    found = []
    for given in (None, "yes", None, "yes", "no", None):
        with transaction(toy_atlas, "register", {}) as run:
            found.append((settle(run, "a", "mirror", given, "auto", "b"), run.changed))
    assert found == [
        ("auto", False),
        ("yes", True),
        ("yes", False),
        ("yes", False),
        ("no", True),
        ("no", False),
    ]
    add(toy_atlas, "a", toy(y=1))
    assert "mirror=no (b)" in str(embryodb.info(toy_atlas))
    embryodb.remove(toy_atlas, "a")
    assert choice(snapshot(toy_atlas), "a", "mirror", "b") is None


def test_a_new_role_retires_what_rested_on_the_old(toy_atlas):
    with transaction(toy_atlas, "pool", {}) as run:
        remember(run, "a", "role", "compared", "b")
        put_match(run, "a", "b", role_keys("a", "b"))
    assert (roles(snapshot(toy_atlas), "b"), roles(snapshot(toy_atlas))) == ({"a": "compared"}, {})
    embryodb.annotate(toy_atlas, "a", role="member")
    assert roles(snapshot(toy_atlas), "b") == {"a": "member"}
    assert rows(toy_atlas, "FROM matches") == []
    embryodb.annotate(toy_atlas, "a", role="")
    assert rows(toy_atlas, "FROM choices") == []
    with pytest.raises(EmbryoDBError, match="--role cannot be"):
        embryodb.annotate(toy_atlas, "a", role="mutant")


@pytest.mark.parametrize("packed", [False, True])
def test_the_same_rows_make_no_commit_and_retire_nothing(toy_atlas, packed):
    with transaction(toy_atlas, "register", {}) as run:
        put_match(run, "a", "b")
    if packed:
        embryodb.compact(toy_atlas)
    before = files_of(toy_atlas)
    assert add(toy_atlas, "a") is None
    with transaction(toy_atlas, "register", {}) as run:
        put_match(run, "a", "b")
    assert files_of(toy_atlas) == before


def test_the_same_image_again_makes_no_commit(tmp_path):
    def commit_after_import(brightness):
        tifffile.imwrite(file := tmp_path / "e.tif", labels * brightness, photometric="minisblack")
        embryodb.import_(
            tmp_path / "x", file, fixed=True, labels=tmp_path / "l.tif", voxel_size=1, replace=True
        )
        return snapshot(tmp_path / "x").manifest["commit"]

    labels = np.arange(4, dtype="u2").repeat(60).reshape(5, 6, 8)
    tifffile.imwrite(tmp_path / "l.tif", labels, photometric="minisblack")
    assert [commit_after_import(brightness) for brightness in (1, 1, 2)] == [1, 1, 2]
    assert_valid(tmp_path / "x")


def test_only_what_differs_is_replaced(toy_atlas):
    with transaction(toy_atlas, "register", {}) as run:
        put_match(run, "a", "b")
        put_match(run, "a", "a", [Key("matches", "a", target="b")])
    with transaction(toy_atlas, "express", {}) as run:
        put_match(run, "b", "b", [Key("matches", "a", target="b")])
    with transaction(toy_atlas, "register", {}) as run:
        put_match(run, "a", "b")
        put_match(run, "b", "a")
    assert rows(toy_atlas, "SELECT specimen || target FROM matches ORDER BY 1") == [("ab",), ("ba",), ("bb",)]
    with transaction(toy_atlas, "register", {}) as run:
        put_match(run, "a", "b", lineage_keys("a"))
    assert run.commit.rerun == ["express"]
    assert_valid(toy_atlas)


def test_a_stage_learns_that_its_work_is_done(toy_atlas, tmp_path):
    def worked(seed):
        with transaction(toy_atlas, "register", {}) as run:
            options = {"seed": seed, "model": tmp_path / "model"}
            if due := not run.is_current(Key("matches", "a", target="b"), lineage_keys("a", "b"), options):
                put_match(run, "a", "b")
        return due

    (tmp_path / "model").write_text("one")
    assert [worked(0), worked(0), worked(1), worked(1)] == [True, False, True, False]
    embryodb.compact(toy_atlas)
    embryodb.annotate(toy_atlas, "a", species="worm")
    assert not worked(1)
    (tmp_path / "model").write_text("two")
    assert worked(1)


def test_composed_and_decomposed_accents_are_one_name(toy_atlas):
    add(toy_atlas, "e\u0301")
    add(toy_atlas, "\u00e9", toy(y=1))
    embryodb.annotate(toy_atlas, "e\u0301", species="worm")
    assert embryodb.open(toy_atlas).specimens == ["a", "b", "\u00e9"]
    assert rows(toy_atlas, "SELECT DISTINCT y FROM nuclei_at(?, 0)", "e\u0301") == [(1,)]
    embryodb.remove(toy_atlas, "e\u0301")
    assert embryodb.open(toy_atlas).specimens == ["a", "b"]


def test_version_1_keeps_what_its_runs_said(tmp_path):
    add(atlas := tmp_path / "x", "a")
    for stage, options in [
        (
            "pool",
            {"name": "c", "specimens": [], "compare": ["m"], "time": "rate", "q10": None, "mirror": True},
        ),
        ("register", {"to": "c", "mirror": "yes"}),
        ("express", {"control": ["blank"]}),
        ("express", {"control": []}),
        ("express", {"control": ["mistake"]}),
    ]:
        with transaction(atlas, stage, options) as run:
            run.put(
                "curated_links", {"source": [str(options)], "target": ["1"], "linked": [True]}, specimen="a"
            )
    embryodb.undo(atlas)
    (atlas / "atlas.json").write_text(json.dumps(snapshot(atlas).manifest | {"version": 1}))
    said = {
        choice_key("m", "role", "c"): "compared",
        choice_key("c", "time"): "rate",
        choice_key("a", "mirror", "c"): "yes",
        choice_key("blank", "role"): "control",
    }
    assert all_choices(snapshot(atlas)) == said
    add(atlas, "b")
    assert snapshot(atlas).manifest["version"] == FORMAT_VERSION
    assert all_choices(snapshot(atlas)) == said
