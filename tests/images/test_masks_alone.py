"""Masks without an image, flat images, and images behind a URL."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import tifffile

import embryodb
from embryodb.core.errors import EmbryoDBError
from embryodb.store.zarr_writer import write_ome_zarr
from tests.formats.samples import ctc
from tests.toys import assert_valid, rows


@pytest.fixture
def atlas(tmp_path):
    return tmp_path / "a.atlas"


def assert_nuclei_lie_in_their_masks(atlas, specimen):
    masks = embryodb.open_image(atlas, specimen, "nuclei").compute()
    found = rows(atlas, f"SELECT frame, time, label, x, y, z FROM nuclei WHERE specimen = '{specimen}'")
    assert found
    for frame, time, label, *position in found:
        inside = masks[frame, 0] == label
        centroid = [float(masks[axis].weighted(inside).mean()) for axis in "xyz"]
        assert (centroid, float(masks.time[frame])) == (pytest.approx(position), time)


def test_the_masks_of_a_tracking_challenge_folder_are_stored(atlas, tmp_path):
    folder = ctc(tmp_path)
    embryodb.import_(atlas, folder, name="a", voxel_size=(2, 0.5, 0.25), frame_minutes=3, start_time=10)
    out = embryodb.export(atlas, "a", tmp_path / "masks.tif").path
    assert np.array_equal(tifffile.imread(out), tifffile.imread(sorted(folder.glob("TRA/*.tif"))))
    embryodb.import_(atlas, embryodb.export(atlas, "a", tmp_path / "b", format="ctc").path)
    embryodb.annotate(atlas, "b", voxel_size="1,1,1")
    for specimen in "ab":
        assert_nuclei_lie_in_their_masks(atlas, specimen)
    assert_valid(atlas)


def test_masks_that_start_late_keep_their_frames(atlas, tmp_path):
    (tmp_path / "res").mkdir()
    (tmp_path / "res/res_track.txt").write_text("1 2 3 0\n")
    for frame in (2, 3):
        tifffile.imwrite(tmp_path / f"res/mask00{frame}.tif", np.eye(6, 7, frame, np.uint8))
    embryodb.import_(atlas, tmp_path / "res", frame_minutes=5)
    assert_nuclei_lie_in_their_masks(atlas, "res")
    assert embryodb.open_image(atlas, "res", "nuclei").time.values.tolist() == [-10, -5, 0, 5]


@pytest.mark.parametrize("size", ["0.5,0.5", "0.5", "3,0.5,0.5"])
def test_flat_masks_need_no_image_and_their_volumes_are_areas(atlas, tmp_path, size):
    masks = np.zeros((12, 12), np.uint16)
    masks[1:3, 1:9], masks[5:9, 2:3] = 40, 17
    tifffile.imwrite(tmp_path / "m.tif", masks)
    embryodb.import_(atlas, labels=tmp_path / "m.tif", voxel_size=size)
    assert rows(atlas, "SELECT label, volume FROM nuclei ORDER BY 1") == [(17, 1), (40, 4)]
    assert_nuclei_lie_in_their_masks(atlas, "m")
    with pytest.raises(EmbryoDBError, match="has no image"):
        embryodb.open_image(atlas, "m")
    out = embryodb.export(atlas, "m", tmp_path / "again.ome.zarr").path
    embryodb.import_(atlas, out, masks_only=True)
    assert rows(atlas, "SELECT sum(volume) FROM nuclei WHERE specimen = 'again'") == [(5,)]


@pytest.mark.parametrize("link", [False, True])
def test_an_image_behind_a_url(atlas, tmp_path, in_memory, rng, link):
    pytest.importorskip("aiohttp")
    pixels = rng.integers(1, 255, (8, 9, 10), np.uint8)
    write_ome_zarr(tmp_path / "far.ome.zarr", in_memory(pixels, voxel_size=(2, 1, 1)))
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/far.ome.zarr"
        embryodb.import_(atlas, url, link=link)
        assert np.array_equal(embryodb.open_image(atlas, "far")[0, 0], pixels)
        with pytest.raises(EmbryoDBError, match=r"http://.*near\.ome\.zarr cannot be read"):
            embryodb.import_(atlas, url.replace("far", "near"), link=link)
        server.shutdown()
    assert rows(atlas, "SELECT source FROM specimens") == [(url,)]
    assert any((atlas / "images").glob("*")) != link
