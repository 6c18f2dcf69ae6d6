"""References made of simulated embryos: their file, and all that works on one."""

import json
import shutil
import threading
import zipfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pytest

import embryodb
from embryodb import EmbryoDBError
from embryodb.commands.map_scrna.markers import read_traits
from embryodb.core.indexing import build_lineage
from embryodb.formats import reference
from embryodb.measure.cells import estimate_contacts
from embryodb.simulate import disguise, fix, make_individual, make_species
from embryodb.simulate.images import render
from embryodb.viewer.content import annotation_content
from testbed.pooling_trials import store
from tests.toys import assert_valid, rows

SPECIES = make_species(0, cells=60, founders=16)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A pool with annotations and a gene, and its reference."""
    folder = tmp_path_factory.mktemp("reference")
    embryos = {f"secret{seed}": make_individual(SPECIES, seed).lineage for seed in range(4)}
    embryodb.pool(atlas := store(folder / "pool.atlas", embryos))
    first, second = (
        name
        for (name,) in rows(
            atlas, "SELECT name FROM cells WHERE parent IS NULL AND specimen = 'canonical' LIMIT 2"
        )
    )
    (folder / "fates.csv").write_text(f"cell,tissue\n{first},gut\n{second},skin")
    (folder / "states.csv").write_text(f"cell,gene,state\n{first},elt,on\n{second},elt,off")
    (folder / "card.toml").write_text('terms = "CC0"\nsources = "Our lab"')
    embryodb.curate(atlas, "canonical", annotations=folder / "fates.csv", states=folder / "states.csv")
    embryodb.express(atlas)
    embryodb.export(atlas, "canonical", folder / "toy.reference", card=folder / "card.toml")
    return folder


@pytest.fixture(scope="module")
def imported(made):
    embryodb.import_(made / "imported.atlas", made / "toy.reference")
    return made / "imported.atlas"


@pytest.fixture
def atlas(imported, tmp_path):
    return shutil.copytree(imported, tmp_path / "my.atlas")


def stain(seed):
    individual = make_individual(SPECIES, seed)
    return fix(individual, individual.lineage.times[-5], seed)


def share_right(atlas, name, hidden):
    lineage = embryodb.open(atlas).lineage(name)
    return np.mean((lineage.cells.name[lineage.cell] == hidden.true_name)[hidden.source >= 0])


def test_a_reference_answers_as_its_pool_does(made, imported):
    pool = made / "pool.atlas"
    assert_valid(imported)
    for query in (
        "SELECT cell, name, parent, fate FROM cells",
        "SELECT cell, key, value, share FROM cell_annotations",
        "SELECT cell, frame, state, probability FROM expression_states",
        "SELECT cell, n_embryos, presence, cycle_length_sd FROM canonical_cells",
    ):
        ours = rows(imported, f"{query} ORDER BY ALL")
        assert ours and ours == rows(pool, f"{query} WHERE specimen = 'canonical' ORDER BY ALL")
    query = "SELECT x, y, z, cov_xx, cov_yz FROM canonical_positions ORDER BY cell, frame"
    ours, theirs = (np.array(rows(one, query), float) for one in (imported, pool))
    assert ours == pytest.approx(theirs, rel=0.01, abs=0.02, nan_ok=True)
    ((time,),) = rows(
        imported, "SELECT min(time) FROM frames WHERE frame = (SELECT max(frame) FROM reference_contacts)"
    )
    ((name,),) = rows(imported, "SELECT min(name) FROM nuclei_at('toy', ?)", time)
    ours, theirs = (
        dict(rows(one, "SELECT name, probability FROM neighbours(?, ?, ?)", specimen, name, time))
        for one, specimen in ((imported, "toy"), (pool, "canonical"))
    )
    assert len(ours) > 3 and all(abs(ours.get(one, 0) - theirs.get(one, 0)) <= 0.25 for one in ours | theirs)
    assert rows(imported, "SELECT max(n_embryos) FROM neighbours('toy', ?, ?)", name, time)[0][0] > 1


def test_the_file_names_no_member_and_is_the_same_each_time(made, imported, tmp_path):
    with zipfile.ZipFile(made / "toy.reference") as archive:
        assert not any(b"secret" in archive.read(name) for name in archive.namelist())
    embryodb.export(
        made / "pool.atlas", "canonical", tmp_path / "a", format="reference", card=made / "card.toml"
    )
    assert (tmp_path / "a").read_bytes() == (made / "toy.reference").read_bytes()
    embryodb.export(imported, "toy", tmp_path / "b.reference")
    (card,) = embryodb.references(tmp_path / "b.reference").records()
    assert (card["terms"], card["sources"], card["n_embryos"], card["genes"]) == (
        "CC0",
        ["Our lab"],
        4,
        ["elt"],
    )
    with pytest.raises(EmbryoDBError, match="a reference is a pool"):
        embryodb.export(made / "pool.atlas", "secret0", tmp_path / "c.reference")


def test_it_names_cells_as_well_as_its_pool(made, tmp_path):
    stains = {f"stain{seed}": stain(seed) for seed in (10, 11)}
    found = []
    for atlas, to in (
        (shutil.copytree(made / "pool.atlas", tmp_path / "pool.atlas"), "canonical"),
        (tmp_path / "new.atlas", made / "toy.reference"),
    ):
        embryodb.register(store(atlas, stains), to=to)
        found.append(np.mean([share_right(atlas, name, hidden) for name, hidden in stains.items()]))
    assert found[1] >= found[0] - 0.02 and found[1] > 0.85
    assert set(rows(atlas, "SELECT value FROM cell_annotations WHERE specimen = 'stain10'")) == {
        ("gut",),
        ("skin",),
    }
    again = embryodb.register(atlas, to=shutil.copy(made / "toy.reference", tmp_path / "other name"))
    assert (again.target, again.unchanged) == ("toy", tuple(stains))


def test_a_movie_is_named_through_its_tree(atlas):
    hidden = disguise(make_individual(SPECIES, 20).lineage, 1, scale=1.3)
    stranger = make_individual(make_species(5, cells=60, founders=16), 0).lineage
    report = embryodb.register(store(atlas, {"movie": hidden, "stranger": disguise(stranger)}))
    assert [outcome.status for outcome in report.outcomes.values()] == ["ok", "failed"]
    assert share_right(atlas, "movie", hidden) > 0.97
    assert embryodb.register(atlas, to="toy").unchanged == ("movie", "stranger")
    ((usual, timed),) = rows(
        atlas, "SELECT median(position_z), count(timing_z) FROM deviations('movie', 'toy')"
    )
    assert 0.5 < usual < 3 and timed > 10
    with pytest.raises(EmbryoDBError, match="pool of movies"):
        embryodb.register(atlas, "movie", to="stranger")
    assert_valid(atlas)


def test_a_movie_is_mirrored_when_told(atlas):
    hidden = disguise(make_individual(SPECIES, 20).lineage, 1)
    flipped = replace(hidden.lineage, position=hidden.lineage.position * [1, 1, -1])
    store(atlas, {"flipped": flipped, "plain": hidden})
    told = embryodb.register(atlas, mirror="yes").outcomes
    assert told["flipped"].mirrored and share_right(atlas, "flipped", hidden) > 0.97
    assert told["plain"].mirrored or told["plain"].status == "failed"
    query = "SELECT median(position_z) FROM deviations('flipped', 'toy')"
    assert rows(atlas, query)[0][0] < 3


def test_the_viewer_and_map_scrna_have_a_references_annotations(imported):
    opened = embryodb.open(imported)
    lineage = opened.lineage("toy")
    assert annotation_content(opened.snapshot, "toy", lineage)["tissue"]["values"] == ["gut", "skin"]
    assert read_traits(opened.snapshot, "toy", np.arange(len(lineage.cells))).shape[1] == 2


def test_a_movie_without_links_is_tracked_first(atlas):
    movie = make_individual(SPECIES, 21).lineage
    points = build_lineage(frame=movie.frame, position=movie.position)
    assert embryodb.register(store(atlas, {"points": points})).outcomes["points"].matched_share > 0.9


def test_an_image_is_segmented_first(atlas, tmp_path, monkeypatch):
    monkeypatch.setattr(embryodb, "segment", partial(embryodb.segment, method="classical"))
    drawn = render(movie := make_individual(SPECIES, 22).lineage)
    embryodb.import_(atlas, drawn.save(tmp_path / "image")[0], fixed=True)
    embryodb.register(atlas, to="toy")
    found = embryodb.open(atlas).lineage("image")
    apart = np.linalg.norm(found.position[:, None] + drawn.origin - movie.position[drawn.rows], axis=2)
    true = movie.cells.name[movie.cell[drawn.rows[apart.argmin(axis=1)]]]
    assert np.sum(found.cells.name[found.cell] == true) > 0.8 * len(drawn.rows)


def test_own_annotations_override_a_references_and_outlast_its_replacement(made, atlas, tmp_path):
    ((name,),) = rows(atlas, "SELECT name FROM cell_annotations WHERE value = 'gut' ORDER BY cell LIMIT 1")
    (tmp_path / "own.csv").write_text(f"cell,tissue\n{name},liver")
    embryodb.curate(atlas, "toy", annotations=tmp_path / "own.csv")
    embryodb.import_(atlas, made / "toy.reference", replace=True)
    assert set(rows(atlas, "SELECT value FROM cell_annotations")) == {("liver",), ("skin",)}


def test_a_study_registers_to_a_reference(made, tmp_path):
    store(
        source := tmp_path / "source.atlas",
        {"stain": stain(10), "movie": disguise(make_individual(SPECIES, 9).lineage)},
    )
    for name in ("stain", "movie"):
        embryodb.export(source, name, tmp_path / f"{name}.csv")
    shutil.copy(made / "toy.reference", tmp_path)
    entries = '[[specimen]]\nfile = "stain.csv"\nfixed = true\n[[specimen]]\nfile = "movie.csv"'
    (study := tmp_path / "study.toml").write_text(
        f'pool = false\n[register]\nto = "toy.reference"\n{entries}'
    )
    embryodb.run(study)
    query = "SELECT specimen, target, status FROM registrations ORDER BY ALL"
    assert rows(tmp_path / "study.atlas", query) == [("movie", "toy", "ok"), ("stain", "toy", "ok")]
    assert embryodb.run(study).done == {}


def test_a_reference_at_a_url(made, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=made)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, atlas = (
            f"http://127.0.0.1:{server.server_port}",
            store(tmp_path / "a.atlas", {"stain": stain(10)}),
        )
        with pytest.raises(EmbryoDBError, match="404"):
            embryodb.register(atlas, to=f"{url}/none.reference")
        assert embryodb.register(atlas, to=f"{url}/toy.reference?download=1").target == "toy"
        server.shutdown()


def test_a_mistake_imports_nothing(made, tmp_path):
    atlas = store(tmp_path / "a.atlas", {"toy": stain(10)})
    for names, to, message in (
        ((), "celegnas", "built-in reference"),
        (("nobody",), "celegans", "no specimen 'nobody'"),
        ((), made / "toy.reference", "is not the reference"),
        ((), made / "pool.atlas", "--only"),
        ((), made / "fates.csv", "is no reference"),
    ):
        with pytest.raises(EmbryoDBError, match=message):
            embryodb.register(atlas, *names, to=to)
    assert embryodb.open(atlas).specimens == ["toy"]


def with_column(name, values):
    def change(table):
        new = pa.array(values(table[name].to_pylist()), table[name].type)
        return table.set_column(table.column_names.index(name), name, new)

    return change


FAULTS = [
    ("cells", with_column("parent", lambda old: [5, *old[1:]]), "no_cycle"),
    ("cells", with_column("name", lambda old: ["\x1b[2J", *old[1:]]), "plain text"),
    ("nuclei", with_column("x", lambda old: [1e30, *old[1:]]), "numbers above"),
    ("nuclei", with_column("x", lambda old: [np.nan, *old[1:]]), "finite"),
    ("frames", lambda table: table[1:], "frame_exists"),
    ("specimens", with_column("kind", lambda old: ["live"]), "one canonical"),
    ("canonical_positions", lambda table: table[1:], "do not fit"),
    ("expression_spans", lambda table: table[1:], "do not fit"),
    ("reference_arrays", lambda table: table[1:], "wrong names"),
    ("reference_arrays", with_column("shape", lambda old: [[2**30, 2**30], *old[1:]]), "cannot be read"),
    ("reference_arrays", with_column("numbers", lambda old: [[-1] * len(one) for one in old]), "impossible"),
]


@pytest.mark.parametrize(("table", "change", "message"), FAULTS)
def test_an_unsound_reference_is_refused(made, tmp_path, table, change, message):
    sound = reference.read(made / "toy.reference")
    reference.write(
        replace(sound, tables=sound.tables | {table: change(sound.tables[table])}), path := tmp_path / "bad"
    )
    with pytest.raises(EmbryoDBError, match=message):
        embryodb.import_(tmp_path / "a.atlas", path)
    assert not (tmp_path / "a.atlas").exists()


def repacked(made, folder, name, content):
    with (
        zipfile.ZipFile(made / "toy.reference") as old,
        zipfile.ZipFile(folder / "bad.reference", "w") as new,
    ):
        for member in old.namelist():
            new.writestr(member, content if member == name else old.read(member))
    return folder / "bad.reference"


def test_limits_versions_and_damage(made, tmp_path, monkeypatch):
    sound = reference.read(path := made / "toy.reference")
    newer = json.dumps({"format": "embryodb reference", "version": 2})
    for name, content, message in (
        ("reference.json", newer, "Upgrade"),
        ("reference.json", "[" * 60_000, "nested too deeply"),
        ("frames/time.json", '["early"]', "cannot be read"),
        ("frames/time.json", "[1]", "cannot be read"),
        ("frames/time.codes", "12345", "cannot be read"),
        ("reference_arrays/shape.lengths", bytes(4), "gaps"),
    ):
        with pytest.raises(EmbryoDBError, match=message):
            reference.read(repacked(made, tmp_path, name, content))
    rng, archive = np.random.default_rng(0), zipfile.ZipFile(path)
    for name in rng.choice(archive.namelist(), 40):  # a message, or else tables that the rules go on to check
        content = np.frombuffer(archive.read(name), np.uint8).copy()
        content[rng.integers(len(content))] = rng.integers(128)
        with suppress(EmbryoDBError):
            read = reference.read(repacked(made, tmp_path, name, content.tobytes()))
            assert all(read.tables[table].schema == rows.schema for table, rows in sound.tables.items())
    with pytest.raises(EmbryoDBError, match="truncated"):
        reference.read(path, path.read_bytes()[:5000])
    for limit in ("LARGEST_FILE", "LARGEST_UNPACKED", "LARGEST_CARD", "MOST_JSON", "MOST_TEXT"):
        with monkeypatch.context() as patch, pytest.raises(EmbryoDBError, match=r"over|more than"):
            patch.setattr(reference, limit, 100)
            reference.read(path)


@pytest.mark.parametrize("count", [2, 4, 40])
def test_contacts_are_estimated_alike_in_sql_and_on_arrays(imported, count):
    position, mother = np.random.default_rng(count).normal(size=(count, 3)), np.arange(count) // 2
    cloud = pa.table({"id": range(count), "parent": mother, "p": position.tolist()})
    query = """WITH cloud AS (SELECT 0 AS embryo, id, parent, p::DOUBLE[3] AS p, true AS asked FROM points)
        SELECT id, other, area FROM _voronoi_faces('cloud') WHERE probability > 0.5"""
    slow = embryodb.open(imported).sql(query, tables={"points": cloud}, output="relation").fetchall()
    fast = estimate_contacts(position, mother)
    assert slow and dict(zip(map(tuple, fast.rows.tolist()), fast.area, strict=True)) == pytest.approx(
        {(one, other): area for one, other, area in slow}, rel=1e-3
    )
