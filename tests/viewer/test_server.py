"""The server's door, the SQL box's locks, and the static site."""

import http.client
import subprocess
import sys
from urllib.request import urlopen

import duckdb
import numpy as np
import pytest

import embryodb
from embryodb import EmbryoDBError
from embryodb.core.indexing import build_lineage
from embryodb.viewer import answers, sandbox
from embryodb.viewer.server import Server
from embryodb.viewer.site import PAGE, Site
from testbed.browsing import serving
from testbed.random_walks import forest
from tests.toys import add, files_of


def ask(server, path, body=None, **headers):
    connection = http.client.HTTPConnection(*server.server_address)
    connection.request("GET" if body is None else "POST", path.replace("TOKEN", server.token), body, headers)
    reply = connection.getresponse()
    return reply.status, reply.read(), reply.headers


def test_edits_need_the_option_and_are_guarded_like_the_rest(toy_atlas, tmp_path):
    before, body = files_of(toy_atlas), b'{"action": "name", "rows": [0], "name": "Z", "commit": 2}'
    paths = [f"/TOKEN/{action}?name=a" for action in ("edit", "undo", "rerun", "review", "candidates")]
    with serving(toy_atlas) as server:
        assert all(b"--edit" in ask(server, path, body)[1] for path in paths)
    with serving(toy_atlas, edit=True) as server:
        for path in paths:
            assert ask(server, path)[0] == 404
            assert ask(server, path.replace("TOKEN", "guess"), body)[0] == 403
            assert ask(server, path, body, Host="other.example")[0] == 403
            assert ask(server, path, body, Origin="http://other.example")[0] == 403
            assert ask(server, path, b"", **{"Content-Length": "999999"})[0] == 413
        for bad in (
            b"[1]",
            b'{"action": "merge"}',
            b'{"action": "delete", "rows": [-1]}',
            b'{"action": "name", "rows": [0], "name": 7}',
            b'{"action": "name", "rows": [0], "name": " "}',
            b'{"action": "link", "rows": [0, 0]}',
            b'{"action": "add", "frame": 0, "position": [NaN, 0, 0]}',
            b'{"action": "add", "frame": 99, "position": [5, 0, 0]}',
            b'{"action": "state", "rows": [0], "gene": "none", "on": true}',
        ):
            assert ask(server, paths[0], bad)[0] == 400, bad
        assert files_of(toy_atlas) == before
        assert ask(server, paths[0], body)[0] == 200 and files_of(toy_atlas) != before
    with pytest.raises(EmbryoDBError, match="either --edit or --out"):
        embryodb.view(toy_atlas, out=tmp_path / "site", edit=True)


def test_only_the_page_itself_is_served(server):
    assert server.server_address[0] == "127.0.0.1"
    status, _, headers = ask(server, "/TOKEN/data/0/frame-0.js")
    assert (status, headers["Cross-Origin-Resource-Policy"]) == (200, "same-origin")
    for path, body in (("/TOKEN/data/atlas.js", None), ("/TOKEN/sql?name=live0", b"SELECT 1")):
        assert ask(server, path.replace("TOKEN", "guess"), body)[0] == 403
        assert ask(server, path.replace("/TOKEN", ""), body)[0] == 403
        assert ask(server, path, body, Host="other.example")[0] == 403
        for origin in ("http://other.example", "null", "http://127.0.0.1:1"):
            assert ask(server, path, body, Origin=origin)[0] == 403
    for path in ("../server.py", "%2e%2e/server.py", "data/99/specimen.js", "data/0/frame-999.js", "vendor"):
        assert ask(server, f"/TOKEN/{path}")[0] == 404
    assert ask(server, "/TOKEN/sql", b"", **{"Content-Length": "999999"})[0] == 413


@pytest.mark.parametrize(
    ("name", "words"),
    [("notes.txt", "no TIFF"), ("cut.tif", "cut.tif cannot be read"), ("cut.png", "cut.png cannot be read")],
)
def test_a_bad_dropped_file_gets_a_message(server, name, words):
    status, text, _ = ask(server, f"/TOKEN/segment?name={name}", b"II*\0 not an image")
    assert status == 400 and words in text.decode()


def test_a_busy_port_gets_a_message(server):
    with pytest.raises(EmbryoDBError, match="another --port"):
        Server(server.site, server.server_port)


@pytest.mark.parametrize(
    "query",
    [
        "",
        "SELECT 1; SELECT 2",
        "COPY (SELECT 1) TO '{root}/atlas.json'",
        "SELECT 1; COPY (SELECT 1) TO '{table}'",
        "WITH copied AS (COPY (SELECT 1) TO '{table}') SELECT 1",
        "WITH added AS (INSERT INTO t VALUES (1) RETURNING *) FROM added",
        "SET enable_external_access = true",
        "ATTACH '{root}/new.db'",
        "FROM '{outside}'",
        "SUMMARIZE '{outside}'",
        "FROM read_text('{outside}')",
        "SELECT (SELECT 1 FROM Enable_Logging(storage = 'file', storage_path = '{root}/log'))",
        "FROM query('SELECT 1')",
    ],
)
def test_the_box_runs_one_select_on_the_atlas_alone(toy_atlas, tmp_path, query):
    (outside := tmp_path / "private.csv").write_text("a\nsecret\n")
    before, snapshot = files_of(tmp_path), embryodb.open(toy_atlas).snapshot
    places = {"root": toy_atlas, "outside": outside, "table": snapshot.locate(snapshot.parts("cells")[0])}
    with pytest.raises(EmbryoDBError) as refusal:
        sandbox.run(
            snapshot, query.format_map({key: str(path).replace("'", "''") for key, path in places.items()})
        )
    assert "secret" not in str(refusal.value) and files_of(tmp_path) == before


def test_the_configuration_is_locked(toy_atlas):
    connection = sandbox.locked_session(embryodb.open(toy_atlas).snapshot).connection
    for statement in ("SET memory_limit = '9GB'", f"FROM read_text('{__file__}')"):
        with pytest.raises(duckdb.Error):
            connection.execute(statement)


def test_results_colour_by_nucleus_cell_or_name(toy_atlas, monkeypatch):
    atlas = embryodb.open(toy_atlas)
    lineage = atlas.lineage("a")

    def values(query):
        found = answers.answer(atlas.snapshot, {"a": lineage}, query)["specimens"]
        return found[0]["values"] if found else None

    np.testing.assert_array_equal(values("SELECT specimen, nucleus, x FROM nuclei;"), lineage.position[:, 0])
    monkeypatch.setattr(answers, "_in_sandbox", sandbox.run)
    assert set(lineage.nucleus[values("FROM descendants('a', 'Aa') WHERE name <> 'Aa'") == 0]) == {15, 16, 17}
    assert lineage.nucleus[values("SELECT 'B' AS Name, 1 AS frame, 'odd' AS kind") == 0].tolist() == [21]
    assert set(values("SELECT 'a' AS specimen, 0 AS cell, range AS value FROM range(5)")[:2]) == {4}
    assert values("FROM cells WHERE false") is None
    assert np.isnan(values("SELECT cell, 'inf'::DOUBLE AS value, now(), now() FROM cells")).all()
    assert values("FROM cells WHERE specimen = 'b'") is None and values("SELECT count(*) FROM nuclei") is None


@pytest.mark.parametrize(
    ("query", "coloured"),
    [
        ("SELECT cell FROM descendants('b', 'Aa')", ["b"]),
        ("SELECT d.cell, 1 AS value FROM specimens s, descendants('b', 'Aa') d", ["b"]),
        ("SELECT cell, count(*) FROM clone_nuclei('b', 'Aa') GROUP BY ALL", ["b"]),
        ("SELECT nucleus FROM nuclei WHERE specimen <> 'b'", ["a"]),
        ("SELECT cell FROM cells", ["a", "b"]),
        ("SELECT name FROM descendants('b', 'Aa')", ["a", "b"]),
        ("SELECT parent AS cell FROM cells WHERE specimen = 'b'", None),
        ("SELECT cell FROM cells WHERE specimen = 'b' UNION SELECT 1", None),
        ("SELECT cell, count(*) FROM nuclei GROUP BY cell", None),
    ],
)
def test_cell_numbers_never_cross_specimens(toy_atlas, monkeypatch, query, coloured):
    monkeypatch.setattr(answers, "_in_sandbox", sandbox.run)
    atlas = embryodb.open(toy_atlas)
    result = answers.answer(atlas.snapshot, {name: atlas.lineage(name) for name in "ab"}, query)
    assert [one["name"] for one in result["specimens"]] == (coloured or [])
    assert result["ambiguous"] == (coloured is None) and result["count"] == len(atlas.sql(query))


def test_time_and_memory_are_capped(toy_atlas, monkeypatch):
    atlas = embryodb.open(toy_atlas)
    with pytest.raises(EmbryoDBError, match=r"(?i)memory|allocat"):
        answers.answer(atlas.snapshot, {"a": atlas.lineage("a")}, "SELECT len(repeat('x', 3000000000))")
    monkeypatch.setattr(answers, "SECONDS", 1)
    with pytest.raises(EmbryoDBError, match="stopped after 1 s"):
        answers.answer(
            atlas.snapshot, {"a": atlas.lineage("a")}, "SELECT sum(range) FROM range(10000000000000)"
        )


def test_the_command_prints_an_address_that_works(toy_atlas):
    command = [sys.executable, "-m", "embryodb", "view", toy_atlas, "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert b"<canvas" in urlopen(process.stdout.readline().strip()).read()
        finally:
            process.terminate()


def test_a_site_holds_only_the_chosen_specimens_and_replaces_nothing(study, tmp_path):
    written = embryodb.view(study, out=tmp_path / "site", specimen=["stain", "stack"])
    assert sorted(path.name for path in (tmp_path / "site" / "data").iterdir()) == ["0", "1", "atlas.js"]
    assert written.page.is_file() and (tmp_path / "site" / "vendor" / "LICENSE.three.txt").is_file()
    with pytest.raises(EmbryoDBError, match="will not be replaced"):
        embryodb.view(study, out=tmp_path / "site")
    with pytest.raises(EmbryoDBError, match="Did you mean 'stain'"):
        embryodb.view(study, out=tmp_path / "other", specimen="stian")


def test_the_first_picture_of_a_million_nuclei_is_under_3_mb(tmp_path):
    lineage = build_lineage(**forest(200))
    add(tmp_path / "large.atlas", "embryo", lineage)
    site = Site(embryodb.open(tmp_path / "large.atlas").snapshot)
    data = [site.read(f"data/{name}.js") for name in ("atlas", "0/specimen", "0/frame-399", "0/variance")]
    assert len(lineage) > 1e6
    assert sum(map(len, data)) + sum(file.stat().st_size for file in PAGE.rglob("*.*")) < 3e6
