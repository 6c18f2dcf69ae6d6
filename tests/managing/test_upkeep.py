import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import embryodb
from embryodb import EmbryoDBError
from embryodb.atlas import transaction
from embryodb.core.indexing import build_lineage
from embryodb.spec import IMAGES
from embryodb.store.parquet import write_file
from embryodb.store.specimens import write_lineage
from tests.toys import add, assert_valid, files_of, put_match, rows

EVERYTHING = "FROM nuclei JOIN cells USING (specimen, cell) ORDER BY ALL"


def test_undo_walks_back_and_can_be_taken_back(toy_atlas):
    embryodb.remove(toy_atlas, "a")
    seen = []
    for _ in range(3):
        embryodb.undo(toy_atlas)
        seen.append(embryodb.open(toy_atlas).specimens)
    assert seen == [["a", "b"], ["a"], []]
    with pytest.raises(EmbryoDBError, match="no such commit"):
        embryodb.undo(toy_atlas)
    embryodb.undo(toy_atlas, to=3)
    assert embryodb.open(toy_atlas).specimens == ["b"]
    assert embryodb.open(toy_atlas, commit=1).specimens == ["a"]
    assert [run["stage"] for run in embryodb.log(toy_atlas).runs] == ["undo"] * 4 + [
        "remove",
        "import",
        "import",
    ]
    assert_valid(toy_atlas)


def test_undo_brings_retired_rows_back_until_gc_takes_them(toy_atlas):
    with transaction(toy_atlas, "register", {}) as run:
        put_match(run, "a", "b")
    embryodb.remove(toy_atlas, "b")
    assert rows(toy_atlas, "FROM matches") == []
    embryodb.gc(toy_atlas)
    embryodb.undo(toy_atlas)
    assert len(rows(toy_atlas, "FROM matches")) == 1
    embryodb.gc(toy_atlas, keep=1)
    with pytest.raises(EmbryoDBError, match="does not keep commit 2"):
        embryodb.undo(toy_atlas)


def test_compact_keeps_every_row_and_file_and_retires_nothing(toy_atlas):
    add(toy_atlas, "c")
    with transaction(toy_atlas, "register", {}) as run:
        put_match(run, "a", "c")
    before, files = rows(toy_atlas, EVERYTHING), files_of(toy_atlas / "tables")
    embryodb.compact(toy_atlas)
    assert rows(toy_atlas, EVERYTHING) == before
    assert files.items() <= files_of(toy_atlas / "tables").items()
    assert embryodb.info(toy_atlas).tables["nuclei"] == (36, 1)
    assert len(rows(toy_atlas, "FROM descendants('b', 'A')")) == 5
    embryodb.remove(toy_atlas, "b")
    assert rows(toy_atlas, EVERYTHING) == [row for row in before if row[0] != "b"]
    assert len(embryodb.open(toy_atlas).lineage("c")) == 12
    assert len(rows(toy_atlas, "FROM matches")) == 1
    assert_valid(toy_atlas)


def test_unknown_tables_columns_and_fields_survive(toy_atlas):
    manifest = json.loads((toy_atlas / "atlas.json").read_text())
    manifest["lab"] = "ours"
    manifest["tables"]["notes"] = []
    for number in range(2):
        path = f"tables/notes/n{number}.parquet"
        written = write_file(toy_atlas / path, pa.table({"note": [f"n{number}"]}))
        part = {"id": f"n{number}", "run": "r", "stage": "s", "path": path, "rows": 1, **written}
        manifest["tables"]["notes"].append(part)
    part = manifest["tables"]["nuclei"][0]
    wider = pq.read_table(toy_atlas / part["path"], partitioning=None).append_column("glow", [[1] * 12])
    part.update(write_file(toy_atlas / part["path"], wider), colour="red")
    (toy_atlas / "atlas.json").write_text(json.dumps(manifest))

    for name in "cde":
        add(toy_atlas, name)
    embryodb.undo(toy_atlas)
    embryodb.compact(toy_atlas)
    embryodb.gc(toy_atlas, keep=0)
    snapshot = embryodb.open(toy_atlas).snapshot
    assert rows(toy_atlas, "FROM notes") == [("n0",), ("n1",)]
    assert snapshot.read("nuclei", "a")["glow"].to_pylist() == [1] * 12
    assert (snapshot.manifest["lab"], snapshot.parts("nuclei", "a")[0]["colour"]) == ("ours", "red")
    assert rows(toy_atlas, "SELECT count(*) FROM (FROM nuclei)") == [(48,)]
    assert_valid(toy_atlas)


def test_gc_spares_links_and_what_is_not_the_atlas_own(toy_atlas, tmp_path):
    inside, outside = toy_atlas / "images" / "mine.ome.zarr", tmp_path / "elsewhere"
    for folder in (inside, outside):
        folder.mkdir(parents=True)
        (folder / "keep.parquet").write_text("mine")
    (toy_atlas / "tables" / "linked").symlink_to(outside)
    (toy_atlas / "tables" / "nuclei" / "notes.txt").write_text("mine")
    with transaction(toy_atlas, "import", {}) as run:
        run.put_image(str(inside), specimen="a", name="image")
        run.put_image(str(outside), specimen="b", name="image")
        work = run.workspace("labels")
        zarr.create_group(work / "group", attributes={"ome": {"multiscales": []}})
        embryodb.gc(toy_atlas, keep=0)
        stored = run.put_image(work / "group", specimen="b", name="labels")
        embryodb.gc(toy_atlas, keep=0)
    assert_valid(toy_atlas)
    embryodb.remove(toy_atlas, "b")
    embryodb.gc(toy_atlas, keep=0)
    assert (inside / "keep.parquet").exists() and (outside / "keep.parquet").exists()
    assert (toy_atlas / "tables" / "nuclei" / "notes.txt").exists()
    assert not (toy_atlas / stored["path"]).exists() and not work.exists()
    assert len(embryodb.open(toy_atlas).snapshot.parts(IMAGES)) == 1


def test_info_shows_units(toy_atlas):
    add(toy_atlas, "raw", space_calibrated=False, time_calibrated=False)
    lines = {line.split()[0]: line for line in str(embryodb.info(toy_atlas)).splitlines() if line}
    assert lines["a"].split()[1:6] == ["live", "5", "7", "12", "µm"]
    assert "0 to 120 min from the first frame" in lines["a"]
    assert lines["raw"].count("uncalibrated") == 2


def test_rules_do_not_see_the_replaced_rows_of_a_packed_file(toy_atlas):
    one_frame = build_lineage(frame=[0], position=[[0, 0, 0]])
    add(toy_atlas, "stain", one_frame, kind="fixed")
    embryodb.compact(toy_atlas)
    embryodb.annotate(toy_atlas, "stain", replicate="2")
    add(toy_atlas, "a", one_frame, kind="fixed")
    with (
        pytest.raises(EmbryoDBError, match="target_cell_exists"),
        transaction(toy_atlas, "register", {}) as run,
    ):
        write_lineage(run, "b", one_frame)
        run.put(
            "matches",
            {"cell": [0], "target_cell": [3], "rank": [1], "probability": [1]},
            specimen="a",
            target="b",
        )
    assert_valid(toy_atlas)
