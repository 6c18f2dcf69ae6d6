from dataclasses import replace

import numpy as np
import pytest
import tifffile
import zarr
from yaozarrs import validate_zarr_store

import embryodb
from embryodb.formats.images.ome_zarr import open_levels
from embryodb.store import zarr_writer
from embryodb.store.zarr_writer import write_ome_zarr


@pytest.fixture
def many_levels(monkeypatch, small_blocks):
    monkeypatch.setattr(zarr_writer, "COARSEST", 10)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 2, 3, 259, 131), "u2"), ((1, 1, 35, 20, 300), "i1"), ((2, 1, 1, 600, 1), "f4"), ((1,) * 5, "u8")],
)
def test_zarr_reads_it_and_a_validator_accepts_it(tmp_path, rng, in_memory, shape, dtype):
    pixels = rng.integers(-100, 100, shape).astype(dtype)
    write_ome_zarr(tmp_path, in_memory(pixels, voxel_size=(2, 0.5, 0.5), interval=3))
    validate_zarr_store(tmp_path)
    stored = zarr.open_array(tmp_path / "0", mode="r")
    assert stored.shards and stored.dtype == dtype
    assert np.array_equal(stored[:], pixels)


@pytest.mark.parametrize("labels", [False, True])
@pytest.mark.parametrize("size", [(1.5, 0.5, 0.5), (None, None, None)])
def test_a_point_has_one_position_on_every_level(tmp_path, in_memory, many_levels, labels, size):
    """Each channel holds one coordinate, so every voxel of every level should hold its own position."""
    ramps = np.indices((16, 48, 64)).astype(np.uint16) * 16
    image = in_memory(ramps, voxel_size=size, origin=(3, -20, 100))
    write_ome_zarr(tmp_path, image, labels=labels)
    levels = open_levels(tmp_path)
    assert len(levels) == 4 and levels[-1].shape[2] < 16
    for level in levels:
        for axis in range(3):
            held = level.volume(0, axis) / 16 * image.spacing[axis] + image.offset[axis]
            assert np.allclose(held, np.indices(held.shape)[axis] * level.spacing[axis] + level.offset[axis])


def test_blocks_leave_no_seam(tmp_path, rng, in_memory, many_levels):
    pixels = rng.random((19, 45, 71))
    write_ome_zarr(tmp_path, in_memory(pixels))
    for level in open_levels(tmp_path):
        assert np.allclose(level.volume(), pixels)
        pixels = np.pad(pixels, [(0, size % 2) for size in pixels.shape], "edge")
        pixels = sum(pixels[z::2, y::2, x::2] for z, y, x in np.ndindex(2, 2, 2)) / 8


def test_it_reads_by_blocks_and_resumes(tmp_path, rng, in_memory, many_levels):
    pixels = rng.integers(1, 999, (16, 32, 64), np.uint16)
    image, boxes = in_memory(pixels), []

    def read(frame, channel, box):
        boxes.append(box)
        if len(boxes) == 6:
            raise KeyboardInterrupt
        return image.read(frame, channel, box)

    with pytest.raises(KeyboardInterrupt):
        write_ome_zarr(tmp_path, replace(image, read=read), labels=True)
    assert not (tmp_path / "zarr.json").exists()
    write_ome_zarr(tmp_path, replace(image, read=read), labels=True)
    assert len(boxes) == 8 + 1 and all(pixels[box].shape == (8, 16, 32) for box in boxes)
    assert np.array_equal(open_levels(tmp_path)[0].volume(), pixels)


def test_a_lost_shard_is_found_and_never_read_as_zeros(tmp_path, rng, small_blocks):
    pixels = rng.integers(1, 999, (16, 32, 64), np.uint16)
    pixels[8:] = 0
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    embryodb.import_(tmp_path / "atlas", tmp_path / "a.tif", fixed=True)
    (group,) = (tmp_path / "atlas" / "images").iterdir()
    assert zarr_writer.missing_shards(group) == []
    assert np.array_equal(embryodb.open_image(tmp_path / "atlas", "a")[0, 0], pixels)
    (group / "0/c/0/0/1/1/0").unlink()
    assert zarr_writer.missing_shards(group) == ["0/c/0/0/1/1/0"]
    with pytest.raises(embryodb.EmbryoDBError, match="0/c/0/0/1/1/0 is missing"):
        embryodb.open_image(tmp_path / "atlas", "a").compute()


def test_a_flipped_bit_is_never_read_as_other_pixels(tmp_path, rng, in_memory):
    write_ome_zarr(tmp_path, in_memory(rng.integers(0, 2**16, (8, 32, 32), np.uint16)))
    content = bytearray((shard := tmp_path / "0/c/0/0/0/0/0").read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    with pytest.raises(embryodb.EmbryoDBError, match="checksum"):
        open_levels(tmp_path)[0].volume()
