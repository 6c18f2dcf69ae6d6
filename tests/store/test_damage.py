"""Damage is found and can be left behind, and is never copied."""

import shutil
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

import embryodb
from embryodb import EmbryoDBError
from embryodb.core.files import sync_tree
from embryodb.store import history
from tests.toys import add, assert_valid, files_of, rows, toy


def file_of(atlas, table, specimen=None, index=0):
    return atlas / embryodb.open(atlas).snapshot.parts(table, specimen)[index]["path"]


def flip(path, bit=400):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


def test_no_flipped_bit_is_read(toy_atlas):
    path = file_of(toy_atlas, "nuclei", "a")
    for bit in np.random.default_rng(0).integers(8 * path.stat().st_size, size=50).tolist():
        flip(path, bit)
        with pytest.raises(EmbryoDBError, match="its checksum is wrong"):
            embryodb.open(toy_atlas).lineage("a")
        flip(path, bit)


def test_other_readers_can_check_the_pages(toy_atlas):
    path = file_of(toy_atlas, "nuclei", "a")
    column = pq.read_metadata(path).row_group(0).column(5)
    flip(path, 8 * (column.data_page_offset + column.total_compressed_size - 1))
    with pytest.raises(OSError, match="CRC"):
        pq.ParquetFile(path, page_checksum_verification=True).read()


@pytest.mark.parametrize(
    "damage", [flip, lambda path: path.write_bytes(path.read_bytes()[:99]), lambda path: path.unlink()]
)
def test_writers_refuse_a_damaged_file_and_a_new_import_mends_it(toy_atlas, damage):
    damage(file_of(toy_atlas, "nuclei", "a"))
    before = files_of(toy_atlas)
    for write in (embryodb.compact, lambda atlas: embryodb.annotate(atlas, "a", start_time=5)):
        with pytest.raises(EmbryoDBError, match="cannot be read"):
            write(toy_atlas)
    with pytest.raises(EmbryoDBError, match=r"No kept snapshot .* nuclei of 'a'"):
        embryodb.restore(toy_atlas)
    assert files_of(toy_atlas) == before
    add(toy_atlas, "a")
    assert_valid(toy_atlas)


def test_restore_returns_to_the_last_sound_snapshot(toy_atlas):
    assert "Nothing was changed" in embryodb.restore(toy_atlas)
    add(toy_atlas, "a", toy(y=1))
    add(toy_atlas, "c")
    flip(file_of(toy_atlas, "nuclei", "a"))
    assert "after commit 2" in embryodb.restore(toy_atlas)
    assert rows(toy_atlas, "SELECT DISTINCT specimen, y FROM nuclei ORDER BY 1") == [("a", 0), ("b", 0)]
    assert [run["commit"] for run in embryodb.log(toy_atlas).runs] == [5, 4, 3, 2, 1]
    assert_valid(toy_atlas)


def test_damaged_history_blocks_neither_undo_nor_log(toy_atlas):
    flip(file_of(toy_atlas, "runs"))
    embryodb.undo(toy_atlas)
    assert [run["commit"] for run in embryodb.log(toy_atlas).runs] == [3, 2]
    embryodb.restore(toy_atlas)
    assert embryodb.open(toy_atlas).specimens == ["a"]
    assert_valid(toy_atlas)


@pytest.mark.parametrize("content", ["old", None, "", "[" * 100_000], ids=["old", "lost", "empty", "deep"])
def test_a_bad_manifest_stops_writers_until_it_is_restored(toy_atlas, content):
    manifest = toy_atlas / "atlas.json"
    old = manifest.read_text()
    add(toy_atlas, "c")
    manifest.unlink()
    if content is not None:
        manifest.write_text(old if content == "old" else content)
    before = files_of(toy_atlas)
    for write in (lambda atlas: embryodb.gc(atlas, keep=0), lambda atlas: add(atlas, "d")):
        with pytest.raises(EmbryoDBError, match="`embryodb restore`"):
            write(toy_atlas)
    assert files_of(toy_atlas) == before
    embryodb.restore(toy_atlas)
    assert embryodb.open(toy_atlas).specimens == ["a", "b", "c"]
    assert_valid(toy_atlas)


def test_gc_needs_no_free_space(toy_atlas, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    embryodb.remove(toy_atlas, "a")
    monkeypatch.setattr(history, "write_synced", full)
    assert "3 snapshots and 4 files" in embryodb.gc(toy_atlas, keep=0)
    assert_valid(toy_atlas)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such paths")
def test_a_path_that_is_not_utf8_is_refused(toy_atlas, tmp_path):
    with pytest.raises(EmbryoDBError, match="is not UTF-8"):
        add(tmp_path / "caf\udce9", "a")
    with pytest.raises(EmbryoDBError, match="is not UTF-8"):
        embryodb.info(shutil.copytree(toy_atlas, tmp_path / "th\udce9"))


def test_syncing_changes_no_byte(tmp_path):
    for last in range(256):
        (tmp_path / str(last)).write_bytes(bytes([13, 10, last]))
    before = files_of(tmp_path)
    sync_tree(tmp_path)
    assert files_of(tmp_path) == before
