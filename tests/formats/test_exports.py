import csv
import json
import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import tifffile

import embryodb
from embryodb.cli import main
from embryodb.commands.export import EXPORTS
from embryodb.core.errors import EmbryoDBError
from embryodb.core.indexing import build_lineage
from embryodb.formats import ReadOptions, read_lineage
from embryodb.formats.tracks import newick, outgoing

NAME = "=a<\"b'&, é"
KEY = "../gfp <1>"


def awkward(flat=False, **changes):
    """A division after a gap, an only daughter, a death, a merge, a lone nucleus and uneven frames."""
    given = {
        "frame": [-1, 0, 2, 2, 3, 3, 2, 0],
        "position": np.array([[-8 + 4 * row, 3 * (row % 3), 0 if flat else row] for row in range(8)], float),
        "parent": [-1, 0, 1, 1, 2, 3, -1, -1],
        "ids": [5, -3, 9, 2**40, 1, 0, 7, 8],
        "names": ["P0", "P0", NAME, "AB_1", NAME, "ABa", None, None],
        "new_cell": np.arange(8) == 5,
        "dies": np.arange(8) == 7,
        "frame_times": {-1: 0, 0: 1.5, 2: 4, 3: 9},
        "volume": [4, 5, 6, 7, 8, 9, np.nan, 10],
        "link_probability": [np.nan, 0.5, 0.25, 1, 1, 1, np.nan, np.nan],
        "features": {KEY: [1, 2, None, 4, 5, 6, 7, 8], "X": [np.inf] * 8, "tissue": ["gut", None] * 4},
        "extra_links": [[6, 4]],
    }
    return build_lineage(**given | changes)


def facts(lineage, *values):
    """Something of each nucleus, by its frame and position, which every format keeps."""
    keys = zip(lineage.frame - lineage.frame.min(), *lineage.position.round(3).T, strict=True)
    rows = zip(*(pa.array(column, from_pandas=True).to_pylist() for column in values), strict=True)
    return dict(zip(keys, rows, strict=True))


def links(lineage, merges=True):
    keys = list(facts(lineage, lineage.frame))
    pairs = outgoing.all_links(lineage if merges else replace(lineage, extra_links=None))[0]
    return {(keys[a], keys[b]) for a, b in pairs}


def there_and_back(lineage, format, folder):
    out = folder / f"out.{format}"
    left_out = EXPORTS[format].load()(lineage, out)
    return read_lineage(out), left_out


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("format", ["geff", "trackmate", "csv", "parquet"])
def test_nothing_is_lost(tmp_path, format, flat):
    def everything(of):
        gfp = next(values for key, values in of.features.items() if "gfp" in key)
        cells = of.cells.given_name[of.cell], of.cells.fate[of.cell]
        return facts(of, of.time, of.volume, of.link_probability, gfp, *cells), links(of), of.space

    back, left_out = there_and_back(awkward(flat), format, tmp_path)
    assert everything(back) == everything(awkward(flat))
    if format == "trackmate":
        assert [text.partition(" (")[0] for text in left_out] == [
            "negative positions",
            "the text feature tissue",
        ]
    else:
        assert "tissue" in back.features
    assert [path.name for path in tmp_path.iterdir()] == [f"out.{format}"]


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("format", ["ctc", "napari"])
def test_formats_of_tracks_keep_the_tree_and_report_merges(tmp_path, format, flat):
    back, left_out = there_and_back(awkward(flat), format, tmp_path)
    assert (links(back), left_out) == (links(awkward(flat), merges=False), ["1 link of merges"])


@pytest.mark.parametrize("format", ["geff", "trackmate", "csv", "parquet", "ctc", "napari"])
def test_voxels_and_frames_stay_uncalibrated(tmp_path, format):
    back, _ = there_and_back(awkward(space="unknown", frame_times=None), format, tmp_path)
    assert (back.space, back.time_calibrated) == ("unknown", False)


@pytest.mark.parametrize("format", ["geff", "trackmate", "csv", "parquet", "ctc", "napari"])
def test_one_nucleus(tmp_path, format):
    back, _ = there_and_back(build_lineage(frame=[0], position=[[1, 2, 3]]), format, tmp_path)
    assert back.position.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("format", ["geff", "trackmate", "csv", "parquet"])
def test_a_guessed_name_does_not_return_as_given(tmp_path, format):
    lineage = awkward(names=None)
    guessed = replace(lineage, cells=replace(lineage.cells, name=np.full(len(lineage.cells), "MS", object)))
    back, _ = there_and_back(guessed, format, tmp_path)
    assert not back.cells.given_name.any()
    if format == "trackmate":
        assert 'name="MS (matched)"' in (tmp_path / "out.trackmate").read_text()
    else:
        assert set(back.features["matched_name"].to_pylist()) == {"MS"}


def test_ctc_draws_nuclei_that_coincide_and_splits_tracks_at_gaps(tmp_path):
    back, _ = there_and_back(awkward(position=np.full((8, 3), 1e6)), "ctc", tmp_path)
    assert (len(back), back.times.tolist()) == (8, [0, 1.5, 4, 9])
    assert np.abs(back.position - 1e6).max() <= 2
    gap = build_lineage(frame=[1, 3], position=[[1, 1], [1, 1]], parent=[-1, 0])
    EXPORTS["ctc"].load()(gap, tmp_path / "gap")
    assert (tmp_path / "gap/res_track.txt").read_text() == "1 1 1 0\n2 3 3 1\n"
    assert len(list(tmp_path.glob("gap/mask00[0-3].tif"))) == 4


def test_csv_holds_no_formula(tmp_path):
    EXPORTS["csv"].load()(awkward(features={"@sum": ["+cmd"] * 8}), tmp_path / "out.csv")
    cells = {
        cell for row in csv.reader((tmp_path / "out.csv").read_text("utf-8").splitlines()) for cell in row
    }
    assert {f"'{NAME}", "'@sum", "'+cmd"} <= cells


def test_newick(tmp_path):
    newick.write(awkward(), tmp_path / "out.nwk")
    trees = ["('=a<\"b''&, é':7.5,(ABa:5)'AB_1':2.5)P0:1.5;", "cell4:0;", "cell5:0;"]
    assert (tmp_path / "out.nwk").read_text("utf-8").splitlines() == trees


def test_geff_as_its_own_library_reads_it(tmp_path):
    geff = pytest.importorskip("geff")
    EXPORTS["geff"].load()(
        awkward(ids=None, frame_times={t: 2.0 * t + 7 for t in range(-1, 4)}), tmp_path / "a.geff"
    )
    checks = geff.validate.data.ValidationConfig(graph=True, lineage=True, tracklet=True)
    graph, metadata = geff.read(tmp_path / "a.geff", data_validation=checks)
    assert set(graph.edges) == {(0, 1), (1, 2), (1, 3), (2, 4), (3, 5), (6, 4)}
    assert (graph.nodes[2]["name"], graph.nodes[2]["x"], "name" in graph.nodes[6]) == (NAME, 0, False)
    assert (metadata.axes[0].scale, metadata.axes[0].offset, metadata.axes[1].unit) == (2, 7, "micrometer")


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    EXPORTS["parquet"].load()(awkward(), folder / "worm.parquet")
    embryodb.import_(folder / "a.atlas", folder / "worm.parquet")
    return folder / "a.atlas"


def test_the_command_tells_the_format_from_the_name(atlas, tmp_path, capsys):
    assert not main(["export", str(atlas), "worm", str(tmp_path / "new/worm.XML")])
    assert re.search(r"as trackmate\.\nLeft out.*tissue", capsys.readouterr().out)
    assert links(read_lineage(tmp_path / "new/worm.XML")) == links(awkward())


@pytest.mark.parametrize("format", ["csv", "geff"])
def test_nothing_is_replaced(atlas, tmp_path, format):
    (tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "absent")
    for file in ("file", "folder/file"):
        (tmp_path / file).write_text("mine")
    for out in (
        tmp_path / "file",
        tmp_path / "folder",
        tmp_path / "link",
        tmp_path / "file/a",
        atlas / "new",
    ):
        with pytest.raises(EmbryoDBError, match=re.escape(str(out))):
            embryodb.export(atlas, "worm", out, format=format)
    assert {path.name for path in tmp_path.rglob("*")} == {"file", "folder", "link"}
    assert (tmp_path / "file").read_text() == (tmp_path / "folder/file").read_text() == "mine"


def test_an_empty_folder_is_filled(atlas, tmp_path):
    embryodb.export(atlas, "worm", tmp_path, format="ctc")
    assert (tmp_path / "res_track.txt").exists()


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError(28, "No space left on device")])
def test_a_failed_export_leaves_nothing(atlas, tmp_path, monkeypatch, failure):
    def half(lineage, out):
        out.write_text("(")
        raise failure

    monkeypatch.setattr(newick, "write", half)
    with pytest.raises((KeyboardInterrupt, EmbryoDBError)):
        embryodb.export(atlas, "worm", tmp_path / "a.nwk")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("specimen", "options", "cause"),
    [
        ("wrom", {}, "Did you mean 'worm'"),
        ("worm", {}, "does not tell the format"),
        ("worm", {"format": "swc"}, "one of: geff"),
        ("worm", {"format": "csv", "time": "2h"}, "--time does not apply"),
    ],
)
def test_mistakes_are_named(atlas, tmp_path, specimen, options, cause):
    with pytest.raises(EmbryoDBError, match=cause):
        embryodb.export(atlas, specimen, tmp_path / "out", **options)


def test_ctc_uses_the_masks_of_a_segmented_specimen(tmp_path):
    masks = np.zeros((2, 12, 12), np.uint16)
    masks[0, 1:3, 1:9], masks[1, 5:9, 2:4] = 40, 17
    for name, pixels in (("masks", masks), ("movie", masks * 3)):
        tifffile.imwrite(tmp_path / f"{name}.tif", pixels, imagej=True, metadata={"axes": "TYX"})
    embryodb.import_(tmp_path / "a.atlas", tmp_path / "movie.tif", labels=tmp_path / "masks.tif")
    out = embryodb.export(tmp_path / "a.atlas", "movie", tmp_path / "res", format="ctc").path
    assert np.array_equal(tifffile.imread(sorted(out.glob("mask*.tif"))), (masks > 0) * [[[1]], [[2]]])
    assert not json.loads((out / "calibration.json").read_text())["drawn"]


def test_a_canonical_embryo_exports_with_its_names_and_genes(data, tmp_path):
    atlas, worms = tmp_path / "a.atlas", sorted(data.glob("lineage/celegans_epic/CD200804*_pha-4_*"))
    worms += data.glob("lineage/celegans_epic/CD20061215_pha4*")
    embryodb.import_(
        atlas, *worms, gene=["pha-4"], voxel_size=(1, 0.09, 0.09), frame_minutes=1, until_frame=50
    )
    embryodb.pool(atlas)
    embryodb.express(atlas, on="canonical", parameters="fixed")
    canonical = embryodb.open(atlas).lineage("canonical")
    back = read_lineage(embryodb.export(atlas, "canonical", tmp_path / "a.geff").path)
    assert links(back) == links(canonical)
    assert set(back.cells.given_name) == set(canonical.cells.name) > {"ABa", "MS"}
    states = embryodb.open(atlas).sql(
        "SELECT nucleus, probability FROM expression_states WHERE specimen = 'canonical'"
    )
    on = back.features["pha-4_on"].to_numpy()[back.rows_of(states["nucleus"].to_numpy())]
    assert on == pytest.approx(states["probability"].to_numpy())


def test_measured_genes_go_out_with_their_nuclei(tmp_path):
    (tmp_path / "stain.csv").write_text("id,x,y,z,otx,six3\n4,1,1,1,7.5,1\n2,5,5,5,,2\n3,9,9,9,1,3\n")
    embryodb.import_(tmp_path / "a.atlas", tmp_path / "stain.csv", fixed=True, gene=["otx", "six3"])
    out = embryodb.export(tmp_path / "a.atlas", "stain", tmp_path / "out.csv", gene=["OTX"]).path
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert {row["id"]: row["otx"] for row in rows} == {"4": "7.5", "2": "", "3": "1"}
    assert "six3" not in rows[0]
    with pytest.raises(EmbryoDBError, match="--gene does not apply"):
        embryodb.export(tmp_path / "a.atlas", "stain", tmp_path / "out.nwk", gene=["otx"])


def test_what_a_format_has_no_place_for_is_reported(atlas, tmp_path):
    assert embryodb.export(atlas, "worm", tmp_path / "a", format="napari").left_out == [
        "names",
        "features",
        "1 link of merges",
    ]


def test_ctc_counts_the_last_frame_to_read_as_its_calibration_does(tmp_path):
    EXPORTS["ctc"].load()(awkward(), tmp_path / "res")  # whose first mask is of frame -1
    assert read_lineage(tmp_path / "res", ReadOptions(until_frame=2)).frame.max() == 2
