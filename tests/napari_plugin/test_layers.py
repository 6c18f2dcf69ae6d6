from dataclasses import replace

import numpy as np
import pytest
import tifffile

import embryodb
from embryodb.napari.layers import specimen_layers
from embryodb.napari.reader import reader_for
from tests.toys import add, rows, toy


def by_name(layers):
    return {options["name"].partition(": ")[2]: (data, options) for data, options, _ in layers}


def test_every_track_point_lies_in_its_own_mask_and_is_the_table_s(movie):
    layers = by_name(specimen_layers(movie, "movie"))
    (tracks, along), (masks, grid) = layers["tracks"], layers["masks of nuclei"]
    world = tracks[:, 1:] * along["scale"] + along["translate"]
    table = np.array(rows(movie, "SELECT time, z, y, x, label FROM nuclei ORDER BY cell, frame"))
    np.testing.assert_allclose(world, table[:, :4])
    assert world[0].tolist() == [300, 4, 3, 26]
    index = tuple(np.rint((world - grid["translate"]) / grid["scale"]).astype(int).T)
    assert np.asarray(masks[0])[index].tolist() == table[:, 4].tolist()
    assert np.asarray(layers["DAPI"][0][0])[index].tolist() == [210] * 4
    assert along["graph"] == {1: [0], 2: [0]} and len(masks) == 2
    assert {options["units"] for _, options in layers.values()} == {("minute", *["micrometer"] * 3)}


@pytest.mark.parametrize("about", [{}, {"time_calibrated": False, "space_calibrated": False}])
def test_uneven_or_unknown_times_count_frames(toy_atlas, about):
    add(toy_atlas, "odd", replace(toy(), times=np.array([0, 1, 2, 3, 4 if about else 9.0])), **about)
    _, options = by_name(specimen_layers(toy_atlas, "odd"))["tracks"]
    assert (options["scale"][0], options["axis_labels"][0]) == (1, "frame")
    assert options["units"][:2] == ("pixel", "pixel" if about else "micrometer")


def test_a_flat_fixed_image_has_no_time_and_names_its_labels(tmp_path):
    labels = np.zeros((20, 300), np.uint8)
    labels[2:6, 3:9], labels[10:16, 20:24] = 7, 3
    tifffile.imwrite(tmp_path / "flat.tif", labels * 10)
    tifffile.imwrite(tmp_path / "labels.tif", labels)
    atlas = tmp_path / "flat.atlas"
    embryodb.import_(atlas, tmp_path / "flat.tif", labels=tmp_path / "labels.tif", fixed=True)
    (tmp_path / "names.csv").write_text("id,name\n7,gut\n")
    embryodb.curate(atlas, "flat", names=tmp_path / "names.csv")
    layers = specimen_layers(atlas, "flat")
    assert [kind for *_, kind in layers] == ["image", "labels", "points"]
    features = layers[1][1]["features"]
    assert [level.shape for level in layers[1][0]] == [(1, 20, 300), (1, 10, 150)]
    assert dict(zip(features["index"], features["name"], strict=True)) == {7: "gut", 3: ""}


def test_reader_takes_atlases_only_and_opens_the_fullest_specimen(movie):
    add(movie, "a")
    assert reader_for(str(movie.parent)) is None and reader_for([str(movie)] * 2) is None
    for path in (str(movie), str(movie / "atlas.json")):
        assert [kind for *_, kind in reader_for(path)(path)] == [
            "image",
            "image",
            "labels",
            "points",
            "tracks",
        ]
