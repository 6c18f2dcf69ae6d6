import contextlib
import shutil
import sys

import h5py
import numcodecs
import numpy as np
import pytest
import tifffile
import zarr

from embryodb.core.errors import EmbryoDBError
from embryodb.formats.images import Hints, is_image, open_image
from embryodb.formats.images.ome_zarr import open_levels

GREY = {"photometric": "minisblack"}
LAYOUTS = {
    "contiguous": {},
    "big-endian": {"byteorder": ">", "bigtiff": True},
    "strips": {"compression": "zlib", "rowsperstrip": 7, "predictor": True},
    "lzw": {"compression": "lzw", "byteorder": ">"},
    "tiles": {"tile": (16, 16), "compression": "zlib"},
    "ome": {"ome": True, "compression": "zlib"},
    "imagej": {"imagej": True},
    "imagej with one header": {"imagej": True, "truncate": True},
}


@pytest.fixture
def pixels(rng):
    return rng.integers(0, 60000, (3, 2, 5, 37, 45), np.uint16)


def write_tzcyx(path, pixels, **layout):
    tifffile.imwrite(path, pixels.swapaxes(1, 2), metadata={"axes": "TZCYX"}, **GREY, **layout)
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_box_of_any_tiff(tmp_path, pixels, whole, rng, layout):
    image = open_image(write_tzcyx(tmp_path / "a.tif", pixels, **LAYOUTS[layout]))
    assert np.array_equal(whole(image), pixels)
    for _ in range(8):
        box = tuple(slice(*sorted(rng.choice(size + 1, 2, replace=False))) for size in pixels.shape[2:])
        assert np.array_equal(image.read(2, 1, box), pixels[2, 1][box])
    assert not image.calibrated and not image.timed


@pytest.mark.parametrize("layout", [*LAYOUTS, "bare"])
def test_a_cut_tiff_is_named_or_complete(tmp_path, pixels, whole, layout):
    path = tmp_path / "cut.tif"
    if layout == "bare":
        tifffile.imwrite(path, pixels[0, 0], metadata=None, compression="zlib")
    else:
        write_tzcyx(path, pixels, **LAYOUTS[layout])
    content, expected = path.read_bytes(), whole(open_image(path))
    for size in [0, 3, 9, 100, *range(500, len(content), len(content) // 9), len(content) - 40]:
        path.write_bytes(content[:size])
        try:
            assert np.array_equal(whole(open_image(path)), expected), size
        except EmbryoDBError as error:
            assert "cut.tif" in str(error)


def test_a_scrambled_tiff_raises_nothing_else(tmp_path, pixels, rng):
    path = write_tzcyx(tmp_path / "a.tif", pixels[:1, :, :2, :9, :9], compression="zlib")
    content, opened = np.fromfile(path, np.uint8), 0
    for _ in range(100):
        corrupted = content.copy()
        corrupted[rng.integers(4, 300, 2)] = rng.integers(0, 256, 2)
        corrupted.tofile(path)
        with contextlib.suppress(EmbryoDBError):
            opened += open_image(path).read(0, 0, (slice(0, 1),) * 3).size
    assert 0 < opened < 100


@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_colours_are_channels(tmp_path, rng, whole, planar):
    colours = rng.integers(0, 255, (5, 3, 20, 30), np.uint8)
    stored = colours if planar == "separate" else np.moveaxis(colours, 1, -1)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", planarconfig=planar, compression="zlib")
    assert np.array_equal(whole(open_image(tmp_path / "a.tif"))[0], colours.swapaxes(0, 1))


def test_appended_planes_are_one_stack(tmp_path, pixels):
    for plane in pixels[0, 0]:
        tifffile.imwrite(tmp_path / "a.tif", plane, append=True)
    assert np.array_equal(open_image(tmp_path / "a.tif").volume(), pixels[0, 0])


@pytest.mark.parametrize(
    ("shape", "hints", "axes"),
    [
        ((30, 64, 64), {}, "ZYX"),
        ((30, 64, 64), {"movie": True}, "TYX"),
        ((2, 64, 64), {"channels": True}, "CYX"),
        ((2, 30, 64, 64), {"fixed": True}, "CZYX"),
        ((30, 2, 64, 64), {"channels": True}, "ZCYX"),
        ((30, 64, 64, 2), {"fixed": True}, "ZYXC"),
        ((2, 30, 64, 64), {"movie": True}, "TZYX"),
        ((10, 30, 64, 64), {}, "TZYX"),
        ((2, 30, 3, 64, 64), {}, "TZCYX"),
        ((2, 1, 30, 64, 64), {"axes": "ctzyx"}, "CZYX"),
        ((2, 30, 64, 64), {"like": (2, 30, 64, 64)}, "TZYX"),
        ((2, 30, 64, 64), {}, None),
        ((20, 30, 64, 64), {"fixed": True}, None),
        ((30, 64, 64), {"axes": "ZZX"}, None),
    ],
)
def test_unnamed_axes(shape, hints, axes):
    stated = "Q" * (len(shape) - 2) + "YX"
    if axes:
        assert Hints(**hints).name_axes(stated, shape)[0] == axes
    else:
        with pytest.raises(EmbryoDBError, match="--axes"):
            Hints(**hints).name_axes(stated, shape)


def test_ome_calibration_and_series(tmp_path, pixels):
    stated = {"axes": "TCZYX", "PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5}
    stated |= {"PhysicalSizeZ": 2, "Channel": {"Name": ["DAPI", "pax6"]}}
    stated |= {"Plane": {"DeltaT": (np.repeat([30, 90, 270], 10) + np.tile(range(10), 3)).tolist()}}
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        file.write(pixels[0, 0, 0])
        file.write(pixels, metadata=stated, **GREY)
    with pytest.raises(EmbryoDBError, match=r"2 images.*--series"):
        open_image(tmp_path / "a.ome.tif")
    image = open_image(tmp_path / "a.ome.tif", Hints(series=1))
    assert (image.voxel_size, image.channels) == ((2, 0.5, 0.25), ("DAPI", "pax6"))
    assert image.timed and image.times == pytest.approx((0, 1, 4))


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"resolution": (72, 72), "resolutionunit": "inch"}, (None, None, None)),
        ({"resolution": (28, 28), "resolutionunit": "centimeter"}, (None, None, None)),
        ({"resolution": (40000, 20000), "resolutionunit": "centimeter"}, (None, 0.5, 0.25)),
        (
            {
                "resolution": (4, 2),
                "imagej": True,
                "metadata": {"axes": "ZYX", "unit": "pixel", "spacing": 3},
            },
            (3, 0.5, 0.25),
        ),
        ({"resolution": (4, 2), "imagej": True, "metadata": {"axes": "ZYX", "unit": "um"}}, (1, 0.5, 0.25)),
        ({"imagej": True, "metadata": {"axes": "ZYX"}}, (None,) * 3),
        (
            {
                "resolution": (4, 2),
                "imagej": True,
                "metadata": {"axes": "ZYX", "unit": "micron", "spacing": 3},
            },
            (3, 0.5, 0.25),
        ),
    ],
)
def test_resolution_tags(tmp_path, pixels, options, size):
    tifffile.imwrite(tmp_path / "a.tif", pixels[0, 0], **options)
    assert open_image(tmp_path / "a.tif").voxel_size == size


def test_a_folder_sorts_by_number_and_keeps_gaps(tmp_path, pixels, whole):
    for number, frame in zip((5, 10, 20), pixels, strict=True):
        for channel, volume in enumerate(frame):
            tifffile.imwrite(tmp_path / f"emb3_ch{channel + 1}_T{number}.TIF", volume)
    (tmp_path / "._emb3_ch1_T5.TIF").write_text("left by macOS")
    image = open_image(tmp_path)
    assert np.array_equal(whole(image), pixels)
    assert image.calibrate(None, 2).times == (0, 2, 6)
    (tmp_path / "emb3_ch2_T10.TIF").unlink()
    with pytest.raises(EmbryoDBError, match=r"\(10, 2, 0\) is missing"):
        open_image(tmp_path)


def test_a_folder_of_planes(tmp_path, pixels):
    for number, plane in enumerate(pixels[0, 0]):
        tifffile.imwrite(tmp_path / f"img{number}.tif", plane)
    assert open_image(tmp_path).shape == (5, 1, 1, 37, 45)
    assert np.array_equal(open_image(tmp_path, Hints(fixed=True)).volume(), pixels[0, 0])
    tifffile.imwrite(tmp_path / "img2.tif", pixels[0, 0, 0, 1:])
    with pytest.raises(EmbryoDBError, match=r"img2\.tif has"):
        open_image(tmp_path).volume(2)
    tifffile.imwrite(tmp_path / "mask2.tif", pixels[0, 0, 0])
    with pytest.raises(EmbryoDBError, match="not of one numbered series"):
        open_image(tmp_path)


def test_ome_zarr_composes_its_transforms(tmp_path, pixels):
    def transforms(scale, shift):
        return [{"type": "scale", "scale": scale}, {"type": "translation", "translation": shift}]

    datasets = [
        {"path": "a", "coordinateTransformations": transforms([1, 1, 1], [0, 10, 0])},
        {"path": "b", "coordinateTransformations": transforms([1, 3, 3], [0, 11, 1])},
    ]
    axes = [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    outer = transforms([2000, 500, 500], [1000, 0, 0])
    multiscales = [{"axes": axes, "datasets": datasets, "coordinateTransformations": outer}]
    group = zarr.create_group(tmp_path, zarr_format=2, attributes={"multiscales": multiscales})
    group["a"], group["b"] = pixels[0, 0], pixels[0, 0, :, 1::3, 1::3]
    fine, coarse = open_levels(tmp_path)
    assert np.allclose([fine.spacing, fine.offset], [[2, 0.5, 0.5], [1, 5, 0]])
    assert np.allclose([coarse.spacing, coarse.offset], [[2, 1.5, 1.5], [1, 5.5, 0.5]])


def test_a_pickled_level_is_not_read(tmp_path):
    multiscales = [{"axes": ["y", "x"], "datasets": [{"path": "0"}]}]
    group = zarr.create_group(tmp_path, zarr_format=2, attributes={"multiscales": multiscales})
    group.create_array("0", shape=(4, 4), dtype="u1", compressors=numcodecs.Pickle())
    with pytest.raises(EmbryoDBError, match="pickle"):
        open_image(tmp_path)


@pytest.mark.parametrize("planes", [3, 120])
def test_planes_that_link_in_a_circle(tmp_path, planes):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((planes, 2, 5), "u1"), metadata=None, **GREY)
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        link, first = file.pages.next_page_offset, file.pages[0].offset
    with open(tmp_path / "a.tif", "r+b") as file:
        file.seek(link)
        file.write(first.to_bytes(4, "little"))
    with pytest.raises(EmbryoDBError, match=r"a\.tif"):
        open_image(tmp_path / "a.tif")


def test_clock_times_in_names_give_only_the_order(tmp_path, pixels):
    for clock in (115830, 115945, 120100, 120215):
        tifffile.imwrite(tmp_path / f"{clock}.tif", pixels[0, 0, 0])
    assert open_image(tmp_path).times == (0, 1, 2, 3)


def test_a_vendor_format_names_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "bioio", None)
    (tmp_path / "a.czi").write_bytes(b"ZISRAWFILE")
    with pytest.raises(EmbryoDBError, match=r"a\.czi.*bioio-czi"):
        open_image(tmp_path / "a.czi")


def test_only_images_are_images(data):
    samples = data / "formats"
    found = {path.parent.name for path in samples.glob("*/*") if is_image(path)}
    assert found == {"tiff", "ome_zarr", "bdv"}
    assert all(is_image(path) for kind in found for path in (samples / kind).iterdir())


@pytest.mark.parametrize(
    ("name", "shape", "size", "seconds"),
    [
        ("tiff/mitosis-small.tif", (2, 2, 5, 196, 171), (1, 0.0885, 0.0885), 1 / 7),
        ("tiff/multi-channel.ome.tif", (1, 3, 1, 167, 439), (None,) * 3, None),
        (
            "ome_zarr/mitosis_small_bioformats2raw_v04.ome.zarr",
            (2, 2, 5, 196, 171),
            (None, 0.0885, 0.0885),
            1 / 7,
        ),
        ("ome_zarr/mitosis_small_pyramid_v04.ome.zarr", (2, 2, 5, 196, 171), (None,) * 3, None),
        ("ome_zarr/ngio_tzyx_v05.zarr", (4, 1, 10, 64, 64), (1, 0.5, 0.5), 1),
        ("bdv/mitosis_small_hdf5.xml", (2, 2, 5, 196, 171), (1, 0.0885, 0.0885), None),
        ("bdv/tiny-dataset.h5", (10, 1, 10, 10, 10), (None,) * 3, None),
    ],
)
def test_real_calibrations(data, name, shape, size, seconds):
    image = open_image(data / "formats" / name)
    assert image.shape == shape
    assert image.voxel_size == pytest.approx(size)
    assert (image.times[1] * 60 if image.timed else None) == pytest.approx(seconds)


def test_real_pixels(data, whole, tmp_path):
    samples = data / "formats"
    tiff = whole(open_image(samples / "tiff/mitosis-small.tif"))
    assert np.array_equal(tiff, whole(open_image(samples / "ome_zarr/mitosis_small_pyramid_v04.ome.zarr")))
    signed = open_image(samples / "tiff/multi-channel.ome.tif")
    assert np.array_equal(whole(signed)[0, :, 0], tifffile.imread(samples / "tiff/multi-channel.ome.tif"))
    bright = whole(open_image(samples / "bdv/mitosis_small_hdf5.xml"))
    with h5py.File(samples / "bdv/mitosis_small_hdf5.h5") as file:
        assert np.array_equal(bright[1, 0], file["t00001/s00/0/cells"][:].astype(int) % 65536)
    assert bright.max() > 32767
    with pytest.raises(EmbryoDBError, match=r"tiny-dataset\.h5"):
        open_image(shutil.copy(samples / "bdv/tiny-dataset.xml", tmp_path))
