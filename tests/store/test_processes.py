"""Crashes, full disks, rival writers and lasting readers, with real processes."""

import gc
import signal
import subprocess
import sys
from pathlib import Path

import portalocker
import pytest

import embryodb
from embryodb.store.locks import hold, runs_under_way
from tests.toys import add, assert_valid, files_of, rows, toy_csv

ROOT = Path(__file__).parents[2]
COUNTS = "SELECT specimen, count(*) FROM nuclei GROUP BY ALL ORDER BY ALL"
posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs fork, resource limits or mount")


def start(*arguments, **options):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, **options)


def command(*arguments, **options):
    process = start("embryodb", *arguments, stderr=subprocess.STDOUT, **options)
    return process.communicate()[0], process.returncode


@posix
def test_a_child_forked_after_a_commit_commits_and_ends(tmp_path):
    program = f"""
import os, signal, sys
from tests.toys import add
add({str(tmp_path)!r}, "a")
if not os.fork():
    signal.alarm(60)
    add({str(tmp_path)!r}, "b")
    sys.exit()
sys.exit(os.wait()[1])"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
    assert embryodb.open(tmp_path).snapshot.specimens == ["a", "b"]


@posix
@pytest.mark.parametrize(
    ("change", "how"), [("create", "kill"), ("replace", "kill"), ("replace", "full"), ("gc", "kill")]
)
def test_a_failure_at_any_step_leaves_all_or_nothing(tmp_path, change, how):
    atlas, before = tmp_path / "x", []
    if change != "create":
        add(atlas, "a")
        add(atlas, "b")
        embryodb.compact(atlas)  # so that a replacement has to write packed files again
        before = rows(atlas, COUNTS)
    statuses = list(
        map(int, start("tests.store.writer", "interrupt", atlas, change, how).communicate()[0].split())
    )
    assert len(statuses) > 10
    assert set(statuses[:-1]) == {-signal.SIGKILL if how == "kill" else 1}
    after = {"create": [("new", 12)], "replace": [("a", 30), ("b", 12)], "gc": before}[change]
    landed = []
    for step in range(len(statuses)):
        copy = tmp_path / f"x-{step}"
        if not (copy / "atlas.json").exists():
            assert change == "create"
            add(copy, "next")
            continue
        found = rows(copy, COUNTS)
        assert found in (before, after)
        landed.append(found == after)
        if step % 4 == 0:
            add(copy, "next")
        embryodb.gc(copy, keep=0)
        assert_valid(copy)
        listed = {part["path"] for part in embryodb.open(copy).snapshot.by_key.values()}
        assert {str(path.relative_to(copy)) for path in copy.glob("tables/*/*")} == listed
    assert landed == sorted(landed) and landed[-1]


@posix
def test_a_write_that_the_system_cuts_short_changes_nothing(toy_atlas, tmp_path):
    import resource

    before = files_of(toy_atlas)
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))  # noqa: E731
    output, status = command("import", toy_atlas, toy_csv(tmp_path / "c.csv"), preexec_fn=limit)
    assert status == 1 and "too large" in output and "Traceback" not in output
    assert files_of(toy_atlas) == before


@posix
def test_a_disk_that_really_fills(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=400k", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("a small file system cannot be mounted here")
    try:
        acknowledged = []
        with pytest.raises(OSError, match="No space"):
            for number in range(100):
                add(disk / "x", f"e{number}")
                acknowledged.append(f"e{number}")
        output, status = command(
            "import", disk / "x", toy_csv(tmp_path / "c.csv"), toy_csv(tmp_path / "d.csv")
        )
        assert status == 1 and "No space" in output and "Traceback" not in output
        assert embryodb.open(disk / "x").specimens == acknowledged != []
        assert_valid(disk / "x")
    finally:
        gc.collect()
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_eight_writers_lose_no_acknowledged_commit(tmp_path):
    atlas = tmp_path / "x"
    writers = [
        start("tests.store.writer", "contend", atlas, name, stdin=subprocess.PIPE) for name in "abcdefgh"
    ]
    for writer in writers:
        assert writer.stdout.readline() == "ready\n"
    for writer in writers:
        writer.stdin.close()
    said = [line.split() for writer in writers for line in writer.stdout]
    assert [writer.wait() for writer in writers] == [0] * 8
    added = {name for verb, name in said if verb == "added"}
    assert len(added) == 24 and set(embryodb.open(atlas).specimens) == added | {"shared"}
    shared = embryodb.open(atlas).sql("FROM specimens WHERE specimen = 'shared'").dropna(axis=1)
    assert {name for verb, name in said if verb == "set"} == added & set(shared.columns) != set()
    commits = [commit for (commit,) in rows(atlas, "SELECT commit FROM runs ORDER BY ALL")]
    assert commits == list(range(1, len(commits) + 1))
    assert_valid(atlas)


@pytest.mark.parametrize("holder", ["atlas", "relation"])
def test_a_reader_keeps_its_snapshot(toy_atlas, holder):
    reader = embryodb.open(toy_atlas)
    if holder == "relation":
        reader = reader.sql(COUNTS, output="relation")
        gc.collect()
    files = set(toy_atlas.glob("tables/nuclei/*"))
    for words in (["compact"], ["remove", "a"], ["gc", "--keep", "0"]):
        assert command(words[0], toy_atlas, *words[1:])[1] == 0
    assert (rows(reader, COUNTS) if holder == "atlas" else reader.fetchall()) == [("a", 12), ("b", 12)]
    del reader
    gc.collect()
    embryodb.gc(toy_atlas, keep=0)
    assert not files & set(toy_atlas.glob("tables/nuclei/*"))
    assert rows(toy_atlas, COUNTS) == [("b", 12)]


def test_a_killed_writer_leaves_no_lock(toy_atlas):
    with start("tests.store.writer", "stall", toy_atlas, stdin=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == "ready\n"
        assert hold(toy_atlas / "locks" / "commit", wait=False) is None and runs_under_way(toy_atlas)
        writer.kill()
    add(toy_atlas, "c")
    embryodb.gc(toy_atlas, keep=0)
    assert len(list(toy_atlas.glob("tables/nuclei/*"))) == 3


def test_a_file_system_without_locks_can_be_read_and_not_changed(toy_atlas, monkeypatch):
    def refuse(*_):
        raise portalocker.LockException(1, "Function not implemented")

    monkeypatch.setattr(portalocker, "lock", refuse)
    assert rows(toy_atlas, COUNTS) == [("a", 12), ("b", 12)]
    with pytest.raises(embryodb.EmbryoDBError, match="file system without locks"):
        add(toy_atlas, "c")
