"""Simi BioCell, BD5, Newick, BioEmergences, MINS and Imaris, and what other formats keep besides their graph."""

import gzip
import json
import re

import geff
import h5py
import numpy as np
import pytest
import zarr

import embryodb
from embryodb.core.errors import EmbryoDBError
from embryodb.formats import ReadOptions, files, read_lineage
from embryodb.formats.files import reading
from tests.formats import samples
from tests.formats.samples import by_id, graph, names, note
from tests.tables.samples import workbook


def test_simi_biocell(tmp_path):
    path = samples.simi(tmp_path)
    lineage = read_lineage(path)
    assert graph(lineage) == {("0:1", "4:1"), ("4:1", "6:2"), ("4:1", "7:3")}
    assert sorted(lineage.cells.name) == ["1A", "1a left", "A", "B"]
    assert (lineage.times.tolist(), lineage.space, note(lineage, "has divided")) == (
        [0, 2, 3, 3.5],
        "unknown",
        1,
    )
    assert list(embryodb.import_(tmp_path / "a", sorted(path.parent.iterdir())).table.specimen) == ["e"]
    path.write_text(samples.SIMI[: samples.SIMI.index("0 0 -1 -1 B")])
    with pytest.raises(EmbryoDBError, match=r"before the daughters of AB.*truncated"):
        read_lineage(path)


@pytest.mark.parametrize("packed", [False, True])
def test_bd5(tmp_path, packed):
    path = samples.bd5(tmp_path)
    path.write_bytes(gzip.compress(path.read_bytes()) if packed else path.read_bytes())
    lineage = read_lineage(path)
    assert (graph(lineage), names(lineage)) == ({("a", "b"), ("a", "c")}, {"a": "P0", "b": "AB", "c": "P1"})
    assert by_id(lineage, lineage.position)["c"] == [4, 3, 2]
    assert by_id(lineage, lineage.features["GFP"]) == {"a": None, "b": None, "c": 7}
    assert (lineage.times.tolist(), lineage.space, note(lineage, "centrosome")) == ([0.5, 1], "stated", 1)


def lives(lineage):
    birth, end = lineage.lifetimes
    return sorted(zip(map(str, lineage.cells.name), birth.round(2), end.round(2), strict=True))


def test_newick_is_read_and_comes_back(tmp_path):
    expected = [
        ("007", 0, 3),
        ("E", 5, 20),
        ("E p'", 20, 42.5),
        ("EMS", 0, 5),
        ("Ea", 20, 40),
        ("MS 1", 5, 19),
    ]
    expected += [("None", 19, 20), ("None", 19, 21)]
    embryodb.import_(tmp_path / "a", samples.newick(tmp_path))
    for name in ("again.txt", "table.csv"):
        embryodb.export(tmp_path / "a", "tree", tmp_path / name, format="csv" if "csv" in name else "newick")
        lineage = read_lineage(tmp_path / name)
        assert (lives(lineage), lineage.has_positions) == (expected, False)
    with pytest.raises(EmbryoDBError, match="positions"):
        embryodb.export(tmp_path / "a", "tree", tmp_path / "tree.geff")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("((a:1,b:1)c:1,", "truncated"),
        ("(a:1,b:x);", "line 1"),
        ("(a,b));", "line 1"),
        ("((a:1,b:1),c:1);", "no branch"),
    ],
)
def test_a_broken_newick_tree_is_named(tmp_path, text, message):
    (tmp_path / "a.nwk").write_text(text)
    with pytest.raises(EmbryoDBError, match=message):
        read_lineage(tmp_path / "a.nwk")


def test_a_deep_newick_tree_without_lengths(tmp_path):
    (tmp_path / "a.nwk").write_text("(" * 1500 + "a" + ",b)" * 1500 + ";")
    lineage = read_lineage(tmp_path / "a.nwk")
    assert (lineage.cells.generation.max(), lineage.time_calibrated) == (1500, False)


def test_bioemergences_and_mins(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "id_center;selection;timestep;x;y;z;id_mother;validation;;\n5;1;1;1;2;3;4;1;\n6;1;2;1;2;3;5;1;\n"
    )
    lineage = read_lineage(path)
    assert (graph(lineage), lineage.space, note(lineage, "mother is not")) == ({("5", "6")}, "unknown", 1)
    path.write_text("Inlier/Outlier, Embryo Id, Cell ID, X, Y, Z,\n1,1,1,1.5,2,3,\n1,0,2,9,9,9,\n")
    lineage = read_lineage(path)
    assert (lineage.position.tolist(), note(lineage, "no embryo")) == ([[1.5, 2, 3]], 1)


@pytest.mark.parametrize("given", ["folder", "files", "workbook"])
def test_imaris_statistics_are_joined_by_id(tmp_path, given):
    folder = samples.imaris(tmp_path)
    tables = sorted(folder.iterdir())
    if given == "workbook":
        sheets = [
            [line.split(",") for line in file.read_text().splitlines() if "==" not in line] for file in tables
        ]
        (tmp_path / "e.xlsx").write_bytes(workbook(*(rows[1:] for rows in sheets)))
    source = {"folder": folder, "files": tables, "workbook": tmp_path / "e.xlsx"}[given]
    (one,) = embryodb.import_(tmp_path / "a", source, gene="g=Intensity_Mean_Ch=2").specimens
    assert (one.nuclei, one.links, one.frames) == (4, 2, 2)
    query = "SELECT x, volume, value FROM nuclei LEFT JOIN expression_scores USING (nucleus) ORDER BY x"
    found = embryodb.open(tmp_path / "a").sql(query, output="relation").fetchall()
    assert found == [(0.5, 5, 0.5), (10.5, 6, 1.5), (20.5, 7, 2.5), (30.5, 8, None)]
    with pytest.raises(EmbryoDBError, match="Give its folder"):
        read_lineage(folder / "e_Volume.csv")


@pytest.mark.parametrize(
    ("suffix", "time", "track", "times"),
    [("", "Birth [s],Death [s]", "TrackID", [1, 2]), (" Reference Frame", "Time,Other", "Parent", [0, 60])],
)
def test_other_headers_of_imaris(tmp_path, suffix, time, track, times):
    header = ",".join(f"Position {axis}{suffix}" for axis in "XYZ") + f",Unit,Category,{time},{track},ID\n"
    (tmp_path / "a.csv").write_text(
        header + "1,2,3,um,Spot,60,1,1000000000,7\n1,2,3,um,Spot,120,1,1000000000,8\n"
    )
    lineage = read_lineage(tmp_path / "a.csv")
    assert (graph(lineage), lineage.times.tolist(), set(lineage.cells.fate)) == ({("7", "8")}, times, {"end"})
    assert lineage.features["TrackID"].to_pylist() == [10**9] * 2


def test_btrack_tracks_count_the_objects_that_passed_its_filter(tmp_path):
    with h5py.File(path := samples.btrack(tmp_path), "a") as file:
        for name, rejected in (("coords", [[0.0, 99, 99, 0, 0]]), ("properties/area", [1.0])):
            values = np.concatenate([rejected, file["objects/obj_type_1"].pop(name)])
            file[f"objects/obj_type_1/{name}"] = values
        file["tracks/obj_type_1"].attrs["f_expr"] = "area>=5.5"  # which btrack reads as area>=5
    lineage = read_lineage(path)
    assert (graph(lineage), note(lineage, "rejected")) == ({("0", "1"), ("1", "2"), ("1", "3")}, 1)


def test_a_renamed_table_of_tracks_is_read_with_its_masks(tmp_path):
    table = samples.ctc(tmp_path) / "TRA" / "man_track.txt"
    assert len(read_lineage(table.rename(table.with_name("movie.txt")))) == 5


def test_geff_keeps_metadata_radii_and_polygons(tmp_path):
    meta = {"sphere": "size", "polygon": "shape", "extra": {"strain": "N2"}}
    meta["related_objects"] = [{"type": "image", "path": "../raw"}]
    polygons = np.arange(27.0).reshape(3, 3, 3)
    path = samples.geff(tmp_path, 2, {"size": [4, 4, 4], "shape": polygons}, **meta)
    described = path / "tracks/nodes/ids/.zarray"
    described.write_text(json.dumps(json.loads(described.read_text()) | {"fill_value": ""}))
    embryodb.import_(tmp_path / "a", path, species="worm", set="dish=3")
    embryodb.export(tmp_path / "a", "movie", tmp_path / "out.geff")
    written, metadata = geff.read(tmp_path / "out.geff")
    assert metadata.extra == {"strain": "N2", "embryodb": {"species": "worm", "dish": 3}}
    assert metadata.related_objects[0].path == str(path / "raw")
    assert written.nodes[10][metadata.polygon].tolist() == (polygons[1] * [2, 1, 1]).tolist()
    assert written.nodes[10][metadata.sphere] == 4
    embryodb.import_(tmp_path / "a", tmp_path / "out.geff")
    atlas = embryodb.open(tmp_path / "a")
    assert atlas.sql("SELECT DISTINCT species, dish FROM specimens", output="relation").fetchall() == [
        ("worm", 3)
    ]
    assert atlas.lineage("out").features["outline"] == atlas.lineage("movie").features["outline"]


def test_geff_scales_without_a_unit_keep_their_ratio(tmp_path):
    axes = [{"name": "seconds", "type": "time"}, {"name": "depth", "type": "space", "scale": 5}]
    path = samples.geff(tmp_path, axes=axes + [{"name": name, "type": "space"} for name in ("row", "col")])
    lineage = read_lineage(path)
    assert (by_id(lineage, lineage.position)["30"], lineage.space) == ([7, 4, 5], "unknown")
    embryodb.import_(tmp_path / "a", path, voxel_size="2,0.5,0.5")
    assert embryodb.open(tmp_path / "a").lineage("movie").position[0].tolist() == [3.5, 2, 2]
    zarr.open_group(path / "tracks").attrs["geff"] = {"axes": 3}
    with pytest.raises(EmbryoDBError, match=r"geff\.axes is wrong"):
        read_lineage(path)
    (path / "tracks" / "zarr.json").write_text('{"geff":' + "[" * 10**5)
    with pytest.raises(EmbryoDBError, match="nested too deeply"):
        read_lineage(path)


@pytest.mark.parametrize("format", ["csv", "parquet", "geff", "trackmate", "newick"])
def test_odd_names_and_negative_positions_come_back(tmp_path, format):
    (tmp_path / "t.csv").write_text(
        "id,parent_id,frame,x,y,z,name\n1,,0,-7.5,1,2,NA\n2,1,1,3,1,2,007\n3,1,1,4,1,-1,\n"
    )
    embryodb.import_(tmp_path / "a", tmp_path / "t.csv")
    embryodb.export(tmp_path / "a", "t", tmp_path / "out", format=format)
    lineage = read_lineage(tmp_path / "out")
    assert list(lineage.cells.name) == ["NA", "007", None]
    assert format == "newick" or lineage.position.tolist() == [[-7.5, 1, 2], [3, 1, 2], [4, 1, -1]]
    if format == "trackmate":
        text = (tmp_path / "out").read_text()
        assert not re.search(r'POSITION_[XYZ]="-|filename=""', text)


def test_na_is_no_name_where_it_marks_empty_cells(tmp_path):
    for text in ("NA,1,1,NA\nE,2,2,3\n", "NA,1,1,1\nNA,3,3,1\nE,2,2,3\n"):
        (tmp_path / "t.csv").write_text("name,x,y,size\n" + text)
        assert set(read_lineage(tmp_path / "t.csv", ReadOptions(fixed=True)).cells.name) == {None, "E"}


def test_a_file_that_would_unpack_to_too_much_is_refused_early(tmp_path, monkeypatch):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"frame,x,y\n" + b"1,2,3\n" * 10**5) * 30)
    for name, size in (("BLOCK", 2**16), ("SAMPLE", 2**20), ("LARGEST", 2**22)):
        monkeypatch.setattr(files, name, size)
    with pytest.raises(EmbryoDBError, match="2 GB at most"):
        read_lineage(tmp_path / "t.csv.gz")


def test_our_own_faults_are_not_called_damage():
    with pytest.raises(TypeError), reading("a.csv", "a table"):
        len(3)
    with pytest.raises(EmbryoDBError) as raised, reading("a.csv", "a table"):
        float("x")
    assert "damaged" not in str(raised.value)


@pytest.mark.parametrize(
    ("file", "nuclei", "frames"),
    [
        ("lineage/other_animals/bryozoan/lineage.sbd.gz", 3848, None),
        ("lineage/other_animals/zebrafish_fin.csv.gz", 83_890, 517),
        ("formats/bd5/081505_L1_bd5.h5.gz", None, 195),
    ],
)
def test_real_files_against_their_sources_counts(data, file, nuclei, frames):
    lineage = read_lineage(data / file)
    assert nuclei in (None, len(lineage) + note(lineage, "points were left out"))
    assert frames in (None, len(lineage.frames))
