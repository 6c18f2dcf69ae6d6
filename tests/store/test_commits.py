import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import embryodb
from embryodb import ConflictError, EmbryoDBError
from embryodb.atlas import transaction
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Contacts
from embryodb.spec import Key
from embryodb.store import history, parquet
from embryodb.store.snapshot import parts_of
from embryodb.store.specimens import Specimen, read_lineage, write_specimen
from tests.toys import add, assert_valid, files_of, put_match, random_links, rows, toy


@pytest.mark.parametrize("seed", range(3))
def test_a_lineage_comes_back_as_it_was_written(tmp_path, seed):
    links, rng = random_links(seed), np.random.default_rng(seed)
    count = len(links["frame"])
    together = np.flatnonzero(links["frame"] == 3)[:2]
    written = build_lineage(
        **links,
        ids=[f"n{row}" for row in range(count)] if seed else rng.permutation(count) * 2**33,
        names=[f"c{row % 7}" if row % 3 else None for row in range(count)],
        volume=np.where(rng.random(count) < 0.2, np.nan, 2.5),
        label=np.arange(count),
        link_probability=np.full(count, 0.25),
        features={"X": np.arange(count), "Nucleus": ["t"] * count},
        extra_links=[[np.argmin(links["frame"]), np.argmax(links["frame"])]],
        contacts=Contacts(together[None], np.array([1.5])),
    )
    add(tmp_path / "x", "e", written)
    read = embryodb.open(tmp_path / "x").lineage("e")
    for name in (
        "nucleus",
        "cell",
        "frame",
        "frames",
        "times",
        "volume",
        "label",
        "link_probability",
        "extra_links",
    ):
        np.testing.assert_array_equal(getattr(read, name), getattr(written, name))
    for name, values in vars(written.cells).items():
        np.testing.assert_array_equal(getattr(read.cells, name), values)
    np.testing.assert_allclose(read.position, written.position, rtol=1e-6)
    assert read.source_ids == written.source_ids
    assert list(read.features.values()) == list(written.features.values())
    assert sorted(read.contacts.rows[0]) == sorted(written.contacts.rows[0])
    assert_valid(tmp_path / "x")


def test_a_specimen_may_have_no_nuclei(tmp_path):
    add(tmp_path / "x", "e", build_lineage(frame=[], position=np.zeros((0, 3)), frame_times={0: 0}))
    assert len(embryodb.open(tmp_path / "x").lineage("e")) == 0
    assert_valid(tmp_path / "x")


@pytest.mark.parametrize("packed", [False, True])
def test_adding_a_specimen_touches_no_other_file(toy_atlas, packed):
    if packed:
        embryodb.compact(toy_atlas)
    before, listed = files_of(toy_atlas / "tables"), embryodb.open(toy_atlas).snapshot.by_key
    add(toy_atlas, "c")
    assert before.items() <= files_of(toy_atlas / "tables").items()
    assert listed.items() <= embryodb.open(toy_atlas).snapshot.by_key.items()


def test_a_result_that_breaks_a_rule_is_not_committed(toy_atlas):
    before = files_of(toy_atlas)
    with pytest.raises(EmbryoDBError, match=r"(?s)matches\.target_cell_exists.*target_cell=99"):  # noqa: SIM117
        with transaction(toy_atlas, "register", {}) as run:
            columns = {"cell": [0], "target_cell": [99], "rank": [1], "probability": [1.0]}
            run.put("matches", columns, specimen="a", target="b")
    assert files_of(toy_atlas) == before


def test_rows_that_refer_to_a_changed_table_are_checked_again(toy_atlas):
    with (
        pytest.raises(EmbryoDBError, match=r"nuclei\.frame_exists"),
        transaction(toy_atlas, "track", {}) as run,
    ):
        run.put("frames", {"frame": [0], "time": [0.0]}, specimen="a")


@pytest.mark.parametrize("there", [False, True])
def test_a_failed_first_commit_leaves_no_atlas(tmp_path, there):
    if there:
        (tmp_path / "x").mkdir()
    with pytest.raises(EmbryoDBError, match=r"specimens\.range"):
        add(tmp_path / "x", "e", kind="imaginary")
    assert list(tmp_path.rglob("*")) == [tmp_path / "x"] * there


@pytest.mark.parametrize("name", ["notes.txt", "images"])
def test_a_folder_of_other_things_does_not_become_an_atlas(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(EmbryoDBError, match="is not an atlas"):
        add(tmp_path, "e")
    assert list(tmp_path.iterdir()) == [tmp_path / name]


def test_retirement_is_transitive_and_names_the_stages(toy_atlas):
    add(toy_atlas, "c")
    with transaction(toy_atlas, "pool", {}) as run:
        put_match(run, "a", "b")
    with transaction(toy_atlas, "register", {}) as run:
        put_match(run, "c", "b", [Key("matches", "a", target="b")])
        put_match(run, "b", "c")
    assert add(toy_atlas, "a", toy(y=1)).rerun == ["pool", "register"]
    assert rows(toy_atlas, "SELECT specimen, target FROM matches") == [("b", "c")]
    assert_valid(toy_atlas)


def test_an_input_that_was_absent_retires_by_coming(toy_atlas):
    with transaction(toy_atlas, "pool", {}) as run:
        put_match(run, "a", "b", [Key("curated_links", "a")])
    with transaction(toy_atlas, "curate", {}) as run:
        run.put("curated_links", {"source": ["10"], "target": ["11"], "linked": [True]}, specimen="a")
    assert run.commit.rerun == ["pool"]
    assert rows(toy_atlas, "FROM matches") == []


@pytest.mark.parametrize(
    "meanwhile", [lambda atlas: add(atlas, "b", toy(y=1)), lambda atlas: embryodb.remove(atlas, "a")]
)
def test_a_run_whose_inputs_changed_gets_a_conflict(toy_atlas, meanwhile):
    with (
        pytest.raises(ConflictError, match="run register again"),
        transaction(toy_atlas, "register", {}) as run,
    ):
        put_match(run, "a", "b")
        meanwhile(toy_atlas)
    assert not list(toy_atlas.glob("tables/matches/*"))
    assert_valid(toy_atlas)


def test_unrelated_changes_and_upkeep_do_not_conflict(toy_atlas):
    with transaction(toy_atlas, "register", {}) as run:
        put_match(run, "a", "b")
        add(toy_atlas, "c")
        embryodb.annotate(toy_atlas, "a", species="worm")
        embryodb.compact(toy_atlas)
        embryodb.gc(toy_atlas, keep=0)
        assert len(read_lineage(run.snapshot, "a")) == len(toy())
    assert rows(
        toy_atlas, "SELECT (SELECT count(*) FROM matches), count(*), max(species) FROM specimens"
    ) == [(1, 3, "worm")]
    assert_valid(toy_atlas)


def test_two_corrections_of_one_specimen_do_not_lose_either(toy_atlas):
    with pytest.raises(ConflictError), transaction(toy_atlas, "annotate", {}) as run:
        write_specimen(run, Specimen("a", "live", replicate="2"), same_content=True)
        embryodb.annotate(toy_atlas, "a", species="worm")


def test_runs_record_provenance(toy_atlas):
    with transaction(toy_atlas, "register", {"to": "b"}, seed=7) as run:
        put_match(run, "a", "b", [Key("cells", "b")])
    [(stage, parameters, seed, version, inputs)] = rows(
        toy_atlas, "SELECT stage, parameters, seed, version, inputs FROM runs WHERE commit = 3"
    )
    assert (stage, json.loads(parameters), seed, version) == (
        "register",
        {"to": "b"},
        7,
        embryodb.__version__,
    )
    assert inputs == [embryodb.open(toy_atlas).snapshot.parts("cells", "b")[0]["id"]]


def test_an_exact_spelling_of_a_gene_wins_and_capitals_say_nothing(toy_atlas):
    given = [("a", "pha-4"), ("b", "PHA-4"), ("a", "dl"), ("a", "Dl"), ("a", "H"), ("b", "h")]
    for value, (specimen, gene) in enumerate(given):
        with transaction(toy_atlas, "import", {}) as run:
            columns = {"nucleus": [10], "value": [value], "score": [1.0]}
            run.put("expression_values", columns, specimen=specimen, gene=gene)
    snapshot = embryodb.open(toy_atlas).snapshot
    assert snapshot.genes == ["pha-4", "dl", "Dl", "H", "h"]
    for gene, values in {"dl": [2], "Dl": [3], "Pha-4": [0], "other": []}.items():
        assert snapshot.read("expression_values", "a", gene=gene)["value"].to_pylist() == values
        found = rows(toy_atlas, "SELECT value FROM _stored_expression_values('a', ?)", gene)
        assert found == [(value,) for value in values]
    with pytest.raises(EmbryoDBError, match="could mean 'Dl' or 'dl'"):
        snapshot.gene("DL")


def test_features_keep_each_specimens_own_columns_and_types(toy_atlas):
    add(toy_atlas, "a", replace(toy(), features={"tag": pa.array(range(12))}))
    add(toy_atlas, "b", replace(toy(), features={"tag": pa.array(["x"] * 12), "glow": pa.array([0.5] * 12)}))
    embryodb.compact(toy_atlas)
    assert rows(toy_atlas, "FROM nucleus_features('a') WHERE nucleus = 11") == [("a", 11, 1)]
    assert rows(toy_atlas, "FROM nucleus_features('b') WHERE nucleus = 11") == [("b", 11, "x", 0.5)]
    assert rows(toy_atlas, "SELECT count(*), count(glow) FROM features") == [(24, 12)]


def test_changing_a_loaded_name_leaves_the_given_one(toy_atlas):
    atlas = embryodb.open(toy_atlas)
    cells = atlas.lineage(atlas.snapshot.specimens[0]).cells
    cells.name[0] = "mine"
    assert cells.given_name[0] != "mine"


def test_files_and_their_folders_are_synced_before_a_manifest_lists_them(v1, monkeypatch):
    synced, checked = set(), []
    old = {part.get("path") for part in embryodb.open(v1).snapshot.by_key.values()}
    sync, publish = parquet.sync, history.publish

    def publish_checked(root, manifest, script):
        new = {part.get("path") for part in parts_of(manifest).values()} - old
        files = {root / path for path in new}
        checked.append(files and {root / "tables", *files, *(file.parent for file in files)} <= synced)
        old.update(new)
        synced.clear()
        publish(root, manifest, script)

    monkeypatch.setattr(parquet, "sync", lambda path: (sync(path), synced.add(path)))
    monkeypatch.setattr(history, "publish", publish_checked)
    embryodb.compact(v1)  # which migrates it too
    embryodb.remove(v1, "stack")  # which writes packs again under the commit lock
    assert checked == [True, True]
