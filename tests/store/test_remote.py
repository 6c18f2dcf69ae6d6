"""An atlas over HTTP and S3, from servers that the tests start on loopback."""

import socket
import subprocess
import sys
import threading
import time

import fsspec
import numpy as np
import pytest
from flask import Flask, request, send_from_directory
from werkzeug.serving import make_server

import embryodb
from embryodb import EmbryoDBError
from embryodb.cli import main
from embryodb.core.indexing import build_lineage
from tests.toys import add, assert_valid, rows

CLONE = "SELECT count(*), round(sum(x), 2) FROM clone_nuclei('big', 7)"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    path, tracks, frames = tmp_path_factory.mktemp("served") / "x.atlas", 4000, 100
    row = np.arange(tracks * frames)
    position = np.random.default_rng(0).random((len(row), 3))
    add(
        path,
        "big",
        build_lineage(frame=row % frames, position=position, parent=np.where(row % frames, row - 1, -1)),
    )
    add(path, "a")
    return path


@pytest.fixture(scope="module")
def http(local):
    """The atlas's URL, and the bytes that have been served."""
    app, served = Flask(__name__), []

    @app.route("/<path:name>")
    def file(name):
        response = send_from_directory(local.parent, name)
        served.append(response.content_length * (request.method == "GET"))
        return response

    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.port}/x.atlas", served
    server.shutdown()


@pytest.fixture(scope="module")
def s3(local):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = subprocess.Popen(
        [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], stderr=subprocess.DEVNULL
    )
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.1)
        options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "test", "secret": "test"}
        options["client_kwargs"] = {"region_name": "eu-west-1"}
        bucket = fsspec.filesystem("s3", **options)
        bucket.mkdir("lab")
        bucket.put(str(local), "lab/x.atlas", recursive=True)
        yield "s3://lab/x.atlas", options
    finally:
        server.terminate()
        server.wait()


def test_a_query_over_http_fetches_only_what_it_needs(local, http):
    url, served = http
    served.clear()
    assert rows(url, CLONE) == rows(local, CLONE)
    assert 0 < sum(served) < max(path.stat().st_size for path in local.glob("tables/nuclei/*")) / 8


def test_a_query_over_s3_fetches_only_what_it_needs(local, s3, monkeypatch):
    atlas = embryodb.open(s3[0], storage_options=s3[1])
    fetched, fetch = [], atlas.snapshot.filesystem.cat_file
    monkeypatch.setattr(
        atlas.snapshot.filesystem,
        "cat_file",
        lambda *a, **k: fetched.append(found := fetch(*a, **k)) or found,
    )
    assert rows(atlas, CLONE) == rows(local, CLONE)
    assert 0 < sum(map(len, fetched)) < max(path.stat().st_size for path in local.glob("tables/nuclei/*")) / 8
    assert atlas.lineage("a").cells.name[1] == "Aa"
    assert_valid(atlas)


def test_commands_read_a_url_and_refuse_to_change_it(http, tmp_path, capsys):
    url = http[0]
    for words in (["info"], ["log"], ["validate"], ["export", "a", str(tmp_path / "a.csv")]):
        assert main([words[0], url, *words[1:]]) == 0
    assert "400000" in capsys.readouterr().out and "Aa3" in (tmp_path / "a.csv").read_text()
    with pytest.raises(EmbryoDBError, match="read-only"):
        embryodb.remove(url, "a")
    with pytest.raises(EmbryoDBError, match=r"atlas\.json cannot be read"):
        embryodb.open(f"{url}/nothing")
