"""A large movie's nuclei are stored in blocks of frames, which nothing but their speed may show."""

import json
import shutil

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest

import embryodb
from embryodb.atlas import transaction
from embryodb.core.indexing import build_lineage
from embryodb.store import parquet
from embryodb.store.specimens import Specimen, write_specimen
from tests.spec.test_frozen import questions, same
from tests.toys import FROZEN, add, assert_valid, random_links, rows


@pytest.fixture
def shrink(monkeypatch):
    def tiny_blocks():
        for name, value in {"BLOCKED_FROM": 50, "BLOCK_FRAMES": 3, "ROW_GROUP": 16, "PAGE_ROWS": 4}.items():
            monkeypatch.setattr(parquet, name, value)

    return tiny_blocks


def blocked(atlas):
    return {part["specimen"] for part in embryodb.open(atlas).snapshot.parts("nuclei") if "blocks" in part}


def test_compact_brings_blocks_and_every_answer_stays(v1, tmp_path, shrink, monkeypatch):
    plain = embryodb.open(shutil.copytree(v1, tmp_path / "plain", copy_function=shutil.copyfile))
    shrink()
    monkeypatch.setattr("embryodb.commands.compact.PACK_ROWS", 100)
    embryodb.compact(v1)
    assert {"canonical", "live1"} <= blocked(v1) and "nothing" in str(embryodb.compact(v1))
    assert_valid(v1)
    atlas, stock = embryodb.open(v1), duckdb.connect()
    assert {part["id"] for part in plain.snapshot.by_key.values()} <= {
        part["id"] for part in atlas.snapshot.by_key.values()
    }
    stock.execute("SET VARIABLE atlas = ?", [str(v1)]).execute((v1 / "atlas.sql").read_text(encoding="utf-8"))
    for name, arguments in questions(plain):
        if name not in ("runs", "choices", "anchors", "cell_anchors") and not name.startswith(
            "curated_"
        ):  # migrated
            query = f"FROM {name}" + (f"({', '.join(arguments.values())})" if arguments else "")
            assert same(rows(plain, query), stock.execute(query).fetchall()), query
    assert rows(atlas, query := "FROM clone_nuclei('canonical', 'F01')") == rows(plain, query)
    assert atlas.snapshot.read("nuclei").sort_by("specimen") == plain.snapshot.read("nuclei").sort_by(
        "specimen"
    )
    for number, one in enumerate((plain, atlas)):
        embryodb.export(one, "live1", tmp_path / f"{number}.csv")
    assert (tmp_path / "0.csv").read_bytes() == (tmp_path / "1.csv").read_bytes()


@pytest.mark.parametrize("seed", range(2))
def test_blocks_follow_the_format_page_and_survive_each_rewriting(tmp_path, shrink, seed):
    shrink()
    add(atlas := tmp_path / "x", "e", lineage := build_lineage(**random_links(seed, 200)))
    (part,) = embryodb.open(atlas).snapshot.parts("nuclei")
    stored = pq.read_table(atlas / part["path"]).to_pylist()
    keys = [
        (sum(row["frame"] >= start for start in part["blocks"]), row["cell"], row["frame"]) for row in stored
    ]
    assert keys == sorted(keys) and len(part["blocks"]) > 2
    assert add(atlas, "e", lineage) is None
    add(atlas, "toy")
    for change, name in (
        (lambda: embryodb.rename(atlas, "e", "f"), {"f"}),
        (lambda: embryodb.compact(atlas), set()),
    ):
        change()
        assert blocked(atlas) >= name
        assert np.array_equal(embryodb.open(atlas).lineage("f").nucleus, lineage.nucleus)
        assert_valid(atlas)


def test_readers_without_blocks_are_refused_just_while_there_are_any(tmp_path, shrink):
    def version():
        return embryodb.open(atlas).snapshot.manifest["version"]

    shrink()
    add(atlas := tmp_path / "x", "toy")
    assert version() == 2
    add(atlas, "e", build_lineage(**random_links(0, 200)))
    with transaction(atlas, "import", {}) as run:  # two writers at once, as in any current atlas
        add(atlas, "other")
        write_specimen(run, Specimen("third", "live"))
    assert version() == 3
    embryodb.remove(atlas, "e")
    assert version() == 2
    embryodb.undo(atlas)
    assert version() == 3


def test_version_3_opens_whole(tmp_path):
    shutil.unpack_archive(FROZEN / "v3.atlas.zip", atlas := tmp_path / "a")
    assert blocked(atlas) == {"e"}
    embryodb.import_(tmp_path / "b", atlas)
    for one in (atlas, tmp_path / "b"):
        assert_valid(one)
        lineage = embryodb.open(one).lineage("e")
        # Six cells of 20 frames, whose ids and x count their rows.
        assert lineage.nucleus.tolist() == lineage.position[:, 0].tolist() == list(range(120))
        assert lineage.cells.start.tolist() == list(range(0, 121, 20))
        assert rows(one, "SELECT nucleus FROM nuclei_at('e', 7)") == [(row,) for row in range(7, 120, 20)]


def test_validate_sees_blocks_that_the_file_does_not_follow(tmp_path, shrink):
    shrink()
    add(atlas := tmp_path / "x", "e", build_lineage(**random_links(0, 200)))
    manifest = json.loads((atlas / "atlas.json").read_text())
    manifest["tables"]["nuclei"][0]["blocks"].pop()
    (atlas / "atlas.json").write_text(json.dumps(manifest))
    assert [one.rule for one in embryodb.validate(atlas).violations] == ["manifest.order"]
