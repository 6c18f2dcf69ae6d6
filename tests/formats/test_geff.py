import json

import pytest
import zarr

from embryodb.core.errors import EmbryoDBError
from embryodb.formats import read_lineage
from tests.formats.samples import by_id, geff, graph, names, note


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_ids_axes_scales_and_missing_values(tmp_path, zarr_format):
    lineage = read_lineage(geff(tmp_path, zarr_format))
    assert graph(lineage) == {("30", "10"), ("30", "20")}
    assert by_id(lineage, lineage.position) == {"30": [7, 4, 12], "10": [8, 5, 14], "20": [9, 6, 16]}
    assert (lineage.space, lineage.frames.tolist(), lineage.times.tolist()) == (
        "stated",
        [0, 1, 3],
        [0, 1.5, 4.5],
    )
    assert by_id(lineage, lineage.features["gfp"]) == {"30": 1, "10": None, "20": 3}
    assert by_id(lineage, lineage.link_probability)["20"] == 0.25


def test_display_hints_frames_names_and_vectors(tmp_path):
    more = {"FRAME": [5, 6, 9], "name": ["P1", "ID10", ""], "v": [[1, 2]] * 3, "outline": [[0] * 40] * 3}
    hints = {"display_horizontal": "row", "display_vertical": "col"}
    lineage = read_lineage(geff(tmp_path, 2, more, display_hints=hints))
    assert (lineage.position[0].tolist(), lineage.frames.tolist()) == ([4, 7, 12], [5, 6, 9])
    assert names(lineage) == {"30": "P1", "10": None, "20": None}
    assert (set(lineage.features), note(lineage, "outline")) == ({"gfp", "v_0", "v_1"}, 3)


@pytest.mark.parametrize(("values", "label"), [([4, 4, 5], [4, 4, 5]), ([4, 5, 5], None), ([-1, 1, 2], None)])
def test_only_what_can_be_labels_are_labels(tmp_path, values, label):
    lineage = read_lineage(geff(tmp_path, 3, {"seconds": [0, 1, 1], "seg_id": values}))
    assert (None if lineage.label is None else lineage.label.tolist()) == label
    assert ("seg_id" in lineage.features) == (label is None)


def test_sizes_follow_scaled_axes_or_stay_features(tmp_path):
    axes = [{"name": "seconds", "type": "time"}]
    axes += [{"name": name, "type": "space", "scale": 500, "scaled_unit": "nm"} for name in ("row", "col")]
    lineage = read_lineage(geff(tmp_path, 3, {"r": [4.0] * 3, "volume": [9.0] * 3}, axes=axes, sphere="r"))
    assert (lineage.position[0].tolist(), lineage.features["radius"][0].as_py()) == ([3.5, 2, 0], 2)
    assert (lineage.volume, lineage.features["volume"][0].as_py()) == (None, 9)


def test_without_axes_nothing_is_calibrated(tmp_path):
    lineage = read_lineage(geff(tmp_path, 3, {"t": [0.0, 1, 1], "x": [1, 2, 3], "y": [4, 5, 6]}, axes=None))
    assert (lineage.space, lineage.time_calibrated, lineage.position[0].tolist()) == (
        "unknown",
        False,
        [1, 4, 0],
    )


def test_one_axis_without_a_unit_leaves_space_uncalibrated(tmp_path):
    axes = [{"name": "seconds", "type": "time"}, {"name": "depth", "type": "space"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in ("row", "col")]
    assert read_lineage(geff(tmp_path, axes=axes)).space == "unknown"


def test_the_first_version(tmp_path):
    path = geff(tmp_path, 2, {"position": [[0, 1, 2], [1, 3, 4], [1, 5, 6]]}) / "tracks"
    (path / "nodes/props").rename(path / "nodes/attrs")
    old = {"geff_version": "0.1.3", "position_attr": "position", "axis_names": ["t", "y", "x"]}
    (path / ".zattrs").write_text(json.dumps(old))
    lineage = read_lineage(path)
    assert (lineage.position[0].tolist(), lineage.frame.tolist()) == ([2, 1, 0], [0, 1, 1])


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: (path / "edges/ids/0.0").unlink(), "chunk of edges/ids"),
        (lambda path: (path / "nodes/props/row/values/0").unlink(), "chunk of row is missing"),
        (lambda path: (path / "nodes/ids/0").write_bytes(b"\2\1"), "chunk of nodes/ids is broken"),
        (lambda path: edit(path / "nodes/ids/.zarray", shape=[10**12]), "unpack to"),
        (lambda path: edit(path / "nodes/ids/.zarray", compressor={"id": "pickle"}), "pickle"),
        (lambda path: zarr.open_array(path / "edges/ids").set_basic_selection((0, 0), 77), "node 77"),
    ],
)
def test_faults_are_named(tmp_path, harm, cause):
    axes = [{"name": "seconds", "type": "time"}]
    axes += [{"name": name, "type": "space", "min": 4, "max": 9} for name in ("row", "col")]
    path = geff(tmp_path, 2, axes=axes)
    harm(path / "tracks")
    with pytest.raises(EmbryoDBError, match=f"movie.zarr.*{cause}"):
        read_lineage(path)
