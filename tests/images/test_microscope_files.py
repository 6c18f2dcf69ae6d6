"""Files that hold several specimens, or say where their voxels are in a way of their own."""

import struct
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import MagicMock

import h5py
import numpy as np
import pytest
import tifffile
import zarr

import embryodb
from embryodb.core.files import same_tree
from embryodb.formats.images import Hints, list_series, open_image, vendor
from embryodb.formats.images.ome_zarr import open_levels

GREY = {"photometric": "minisblack"}
OME = '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{}">{}</OME>'


@pytest.fixture
def pixels(rng):
    return rng.integers(1, 250, (3, 2, 4, 6, 8), np.uint16)


def ome_image(number, file):
    return (
        f'<Image ID="Image:{number}" Name="Pos{number}"><Pixels ID="Pixels:{number}" DimensionOrder="XYZCT" '
        'Type="uint16" SizeX="8" SizeY="6" SizeZ="4" SizeC="2" SizeT="3" PhysicalSizeZ="2">'
        f'<TiffData IFD="0" PlaneCount="24"><UUID FileName="{file}">urn:uuid:{number}</UUID></TiffData>'
        "</Pixels></Image>"
    )


def write_planes(path, pixels, description):
    tifffile.imwrite(path, pixels.reshape(-1, 6, 8), description=description, metadata=None, **GREY)


def test_each_position_of_a_set_of_files_is_a_specimen(tmp_path, pixels, whole):
    images = "".join(ome_image(number, f"Pos{number}.ome.tif") for number in range(3))
    for number in range(3):
        write_planes(tmp_path / f"Pos{number}.ome.tif", pixels + number, OME.format(number, images))
    assert list_series(tmp_path) == {0: "Pos0", 1: "Pos1", 2: "Pos2"}
    assert list_series(tmp_path / "Pos1.ome.tif") == {}
    assert np.array_equal(whole(open_image(tmp_path / "Pos1.ome.tif")), pixels + 1)
    assert np.array_equal(whole(open_image(tmp_path, Hints(series=2))), pixels + 2)


@pytest.mark.parametrize(
    ("axis", "options"),
    [("P", {}), ("M", {"compression": "zlib"}), ("R", {"ome": True}), ("A", {"ome": True})],
)
def test_an_axis_of_positions_or_views_counts_specimens(tmp_path, pixels, whole, axis, options):
    path = tmp_path / "stage.tif"
    tifffile.imwrite(path, pixels, metadata={"axes": f"{axis}CZYX"}, **options, **GREY)
    assert list_series(path) == {at: f"{axis}{at}" for at in range(3)}
    assert np.array_equal(whole(open_image(path, Hints(series=2))), pixels[2:])
    if "ome" not in options:
        assert np.array_equal(whole(open_image(path, Hints(axes="TCZYX"))), pixels)


@pytest.mark.parametrize("word", ["s", "Sample_", "tile"])
def test_positions_in_file_names_are_not_frames(tmp_path, pixels, whole, word):
    for position, frame in np.ndindex(2, 3):
        tifffile.imwrite(tmp_path / f"run_{word}{position + 4}_t{frame}.tif", pixels[frame, position], **GREY)
    assert list_series(tmp_path) == {0: "4", 1: "5"}
    assert np.array_equal(whole(open_image(tmp_path, Hints(series=1))), pixels[:, 1:])


def test_a_companion_file_describes_the_planes(tmp_path, pixels, whole):
    write_planes(
        tmp_path / "e.ome.tif", pixels, OME.format(0, '<BinaryOnly MetadataFile="e.companion.ome"/>')
    )
    with pytest.raises(embryodb.EmbryoDBError, match=r"e\.companion\.ome, which is not beside it"):
        open_image(tmp_path / "e.ome.tif")
    (tmp_path / "e.companion.ome").write_text(OME.format(9, ome_image(0, "e.ome.tif")))
    assert (
        np.array_equal(whole(image := open_image(tmp_path / "e.ome.tif")), pixels)
        and image.voxel_size[0] == 2
    )


def ome_zarr(group, pixels, unit):
    axes = [{"name": name, "type": "space", "unit": unit} for name in "zyx"]
    steps = [{"type": "scale", "scale": [2, 0.4, 0.4]}, {"type": "translation", "translation": [4, 0, 0]}]
    level = {"path": "s0", "coordinateTransformations": [{"type": "sequence", "transformations": steps}]}
    multiscale = {"coordinateSystems": [{"name": "own", "axes": axes}], "datasets": [level]}
    group.attrs["ome"] = {"version": "0.6", "multiscales": [multiscale]}
    group.create_array("s0", data=pixels, chunks=(2, 3, 4), shards=(2, 6, 8))


@pytest.mark.parametrize("unit", ["micrometer", None])
def test_ome_zarr_with_coordinate_systems(tmp_path, pixels, unit):
    ome_zarr(zarr.create_group(tmp_path), pixels[0, 0], unit)
    image = open_image(tmp_path)
    assert image.spacing.tolist() == [2, 0.4, 0.4] and np.array_equal(image.volume(), pixels[0, 0])
    assert any("without a unit" in note for note in image.notes) == (unit is None)


def test_each_field_of_a_plate_is_a_specimen(tmp_path, pixels):
    plate = zarr.create_group(
        tmp_path, attributes={"ome": {"plate": {"wells": [{"path": "A/1"}, {"path": "B/2"}]}}}
    )
    for well, volume in zip(("A/1", "B/2"), pixels[0], strict=True):
        plate.create_group(well, attributes={"ome": {"well": {"images": [{"path": "0"}]}}})
        ome_zarr(plate.create_group(f"{well}/0"), volume, "micrometer")
    assert list_series(tmp_path) == {0: "A/1/0", 1: "B/2/0"}
    assert np.array_equal(open_image(tmp_path, Hints(series=1)).volume(), pixels[0, 1])


def big_data_viewer(folder, volumes, sizes, affines):
    """`volumes` and `affines` are by timepoint."""
    with h5py.File(folder / "e.h5", "w") as file:
        file.create_group("s00")
        for frame, volume in volumes.items():
            file[f"t{frame:05}/s00/0/cells"] = volume.astype("i2")
    views = "".join(
        f'<ViewRegistration timepoint="{frame}" setup="0"><ViewTransform><affine>{affine}</affine></ViewTransform>'
        "</ViewRegistration>"
        for frame, affine in zip(volumes, affines, strict=False)
    )
    (folder / "e.xml").write_text(
        "<SpimData><ImageLoader><hdf5>e.h5</hdf5></ImageLoader><ViewSetups><ViewSetup><id>0</id><voxelSize>"
        f"<unit>um</unit><size>{sizes}</size></voxelSize></ViewSetup></ViewSetups>{views}</SpimData>"
    )
    return open_image(folder / "e.xml")


@pytest.mark.parametrize(
    ("sizes", "affine", "spacing", "per_unit"),
    [
        ("0.5 0.5 2", "0.5 0 0 3 0 0.5 0 0 0 0 -2 0", [2, 0.5, 0.5], 1),  # mirrored in z
        ("0.5 0.5 2", "-1 0 0 0 0 1 0 0 0 0 4 0", [2, 0.5, 0.5], 0.5),  # in x, and in units of a pixel
        ("1 1 1", "1 0 0 0 0 1 0 0 0 0 5 0", [5, 1, 1], 1),
        ("1 1 2", "1 0 3 0 0 1 0 0 0 0 2 0", [2, 1, 1], 1),  # a stage scan, sheared
    ],
)
def test_a_voxel_lies_where_its_registration_puts_it(tmp_path, sizes, affine, spacing, per_unit):
    volume = np.arange(1, 4 * 6 * 8 + 1).reshape(4, 6, 8)
    image = big_data_viewer(tmp_path, {0: volume}, sizes, [affine])
    found = image.volume()
    assert image.spacing == pytest.approx(spacing) and sorted(found[found > 0]) == volume.ravel().tolist()
    for index in [(0, 0, 0), (3, 1, 6), (2, 5, 7)]:
        stated = np.array(affine.split(), float).reshape(3, 4) @ [*index[::-1], 1] * per_unit
        assert np.argwhere(found == volume[index])[0] * image.spacing + image.offset == pytest.approx(
            stated[::-1]
        )
    box = np.s_[1:3, 2:5, 3:7]
    assert np.array_equal(image.read(0, 0, box), found[box])


def test_drift_is_corrected_and_a_missing_timepoint_is_a_gap(tmp_path, pixels):
    volumes = dict.fromkeys((0, 1, 3), pixels[0, 0])
    image = big_data_viewer(
        tmp_path, volumes, "1 1 1", [f"1 0 0 {frame} 0 1 0 0 0 0 1 0" for frame in volumes]
    )
    assert image.times == (0, 1, 3) and image.shape[2:] == (4, 6, 11)
    assert np.array_equal(image.volume(2)[..., 3:], pixels[0, 0])


def write_lif(path, pixels, dimensions):
    """`dimensions` has the id, length and unit of each axis of `pixels`."""
    described = "".join(
        f'<DimensionDescription DimID="{kind}" NumberOfElements="{size}" Origin="0" Length="{length}" '
        f'Unit="{unit}" BitInc="0" BytesInc="{stride}"/>'
        for (kind, length, unit), size, stride in zip(dimensions, pixels.shape, pixels.strides, strict=True)
    )
    channel = (
        '<ChannelDescription DataType="0" ChannelTag="0" Resolution="8" NameOfMeasuredQuantity="" Min="0" Max="255" '
        'Unit="" LUTName="Gray" IsLUTInverted="0" BytesInc="0" BitInc="0"/>'
    )
    text = (
        '<LMSDataContainerHeader Version="2"><Element Name="p"><Children><Element Name="e"><Data><Image>'
        f"<ImageDescription><Channels>{channel}</Channels><Dimensions>{described}</Dimensions></ImageDescription>"
        f'</Image></Data><Memory Size="{pixels.size}" MemoryBlockID="M"/></Element></Children></Element>'
        "</LMSDataContainerHeader>"
    )
    head = struct.pack("<IIBI", 0x70, 2 * len(text) + 5, 0x2A, len(text)) + text.encode("utf-16le")
    block = struct.pack("<IIBQBI", 0x70, 16, 0x2A, pixels.size, 0x2A, 1) + "M".encode("utf-16le")
    path.write_bytes(head + block + pixels.tobytes())


def test_leica_times_steps_tiles_and_spectra(tmp_path, rng, whole):
    pixels = rng.integers(0, 255, (2, 3, 5, 4, 6, 8), np.uint8)
    axes = [(10, 1, ""), (4, 180, "s"), (5, 1e-7, "m"), (3, -6e-6, "m"), (2, 2.5e-6, "m"), (1, 3.5e-6, "m")]
    write_lif(tmp_path / "e.lif", pixels, axes)
    assert list_series(tmp_path / "e.lif") == {0: "M0", 1: "M1"}
    image = open_image(tmp_path / "e.lif", Hints(series=1))
    assert np.array_equal(whole(image), pixels[1])
    assert image.timed and image.times == (0, 1.5, 3) and image.voxel_size == pytest.approx((2, 0.5, 0.5))


def test_zeiss_views_and_colours(tmp_path, whole):
    czi = pytest.importorskip("pylibCZIrw.czi")
    colours = np.broadcast_to(np.array([10, 120, 240], np.uint8), (6, 8, 3))
    with czi.create_czi(str(tmp_path / "e.czi")) as file:
        for channel in range(2):
            file.write(colours + np.uint8(channel), plane={"C": channel})
        file.write_metadata(scale_x=5e-7, scale_y=5e-7)
    image = open_image(tmp_path / "e.czi")
    assert image.shape == (1, 6, 1, 6, 8) and image.calibrated
    assert whole(image)[0, :, 0, 0, 0].tolist() == [10, 120, 240, 11, 121, 241]
    others = vendor._others({"V": 2, "I": 2, "Z": 3}, "M")
    assert Hints(series=2).choose([("e", others)]) == (0, {"V": 1, "I": 0})


def test_nikon_frames_begin_with_their_first_plane(monkeypatch):
    planes = [
        {"T Index": frame, "P Index": position, "Z Index": z, "Time [s]": 90 * frame**2 + 30 * position + z}
        for frame, position, z in np.ndindex(3, 2, 4)
    ]
    nd2 = MagicMock()
    nd2.ND2File().__enter__().configure_mock(
        is_legacy=False, events=lambda: [{"Time [s]": 1, "Events": "x"}, *planes]
    )
    monkeypatch.setitem(sys.modules, "nd2", nd2)
    assert vendor._nd2_times(Path("e.nd2"), 1) == [0.5, 2, 6.5]


class PlainServer(SimpleHTTPRequestHandler):
    """It knows no ranges, lists no folder, and forbids what is absent."""

    def list_directory(self, _):
        self.send_error(403)

    def send_error(self, code, *_):
        super().send_error(403)

    def log_message(self, *_):
        pass


def test_images_come_from_any_server_that_tables_do(tmp_path, pixels):
    pixels[0, 0, 2:] = 0  # whose shard zarr leaves out
    ome_zarr(zarr.create_group(tmp_path / "e.zarr"), pixels[0, 0], "micrometer")
    tifffile.imwrite(tmp_path / "wide.tif", wide := np.tile(pixels[0, 0], (2, 1, 40)), **GREY)
    embryodb.import_(tmp_path / "x.atlas", tmp_path / "wide.tif", fixed=True, labels=tmp_path / "wide.tif")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(PlainServer, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url, box = f"http://127.0.0.1:{server.server_port}", np.s_[1:4, 3:5, 5:7]
        try:
            assert np.array_equal(open_image(f"{url}/e.zarr").read(0, 0, box), pixels[0, 0][box])
            assert np.array_equal(
                embryodb.open_image(f"{url}/x.atlas", "wide")[0, 0, ..., 200:], wide[..., 200:]
            )
            embryodb.import_(tmp_path / "copy", f"{url}/x.atlas")
        finally:
            server.shutdown()
    assert same_tree(*(next(tmp_path.glob(f"{name}/images/*")) for name in ("x.atlas", "copy")))


def test_stored_groups_follow_a_new_calibration(tmp_path, pixels):
    atlas = tmp_path / "atlas"
    tifffile.imwrite(tmp_path / "e.tif", wide := np.tile(pixels[0, 0], (2, 1, 40)), **GREY)
    embryodb.import_(atlas, tmp_path / "e.tif", fixed=True, labels=tmp_path / "e.tif", voxel_size=(1, 1, 1))

    def stated():
        snapshot = embryodb.open(atlas).snapshot
        group = Path(snapshot.locate(snapshot.manifest["images"][0]))
        assert np.array_equal(open_levels(group)[0].volume(), wide)
        return [
            level.spacing.tolist() for each in (group, group / "labels/nuclei") for level in open_levels(each)
        ]

    embryodb.annotate(atlas, "e", voxel_size=(3, 0.5, 0.5))
    assert stated() == [[3, 0.5, 0.5], [6, 1, 1]] * 2
    embryodb.undo(atlas)
    assert stated() == [[1, 1, 1], [2, 2, 2]] * 2
