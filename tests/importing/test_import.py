"""The command and its options, seen through SQL."""

import numpy as np
import pytest
import tifffile

import embryodb
from embryodb.cli import main
from embryodb.commands.import_.sample import Sample, parse
from embryodb.core.errors import EmbryoDBError
from tests.tables.samples import CD, EDGES, POINTS, SPOTS, TRACKS, workbook


def rows(atlas, query):
    with embryodb.open(atlas) as opened:
        return opened.sql(query, output="relation").fetchall()


def test_the_command_calibrates_and_reports(atlas, save, capsys):
    options = "--voxel-size 2,0.5,0.1 --frame-minutes 90s --start-time 1h --gene pha-4 --temperature 20"
    assert main(["import", str(atlas), str(save(CD, "CD1.2.csv")), *options.split()]) == 0
    assert "1  rows of polar bodies were left out" in capsys.readouterr().out
    assert rows(atlas, "SELECT time, x, y, z FROM nuclei WHERE source_id = 'E:3'") == [(63, 1, 10, 3)]
    about = "specimen, kind, temperature_c, start_time, space_calibrated, time_calibrated, voxel_size"
    assert rows(atlas, f"SELECT {about} FROM specimens") == [
        ("CD1.2", "live", 20, 60, True, True, [2, 0.5, 0.1])
    ]
    values = "SELECT gene, value FROM expression_scores JOIN nuclei USING (nucleus) WHERE source_id = 'Ea:5'"
    assert rows(atlas, values) == [("pha-4", 40)]


@pytest.mark.parametrize(
    ("text", "options", "x", "calibrated"),
    [
        ("x,y,z", {}, 10, True),
        ("x,y,z", {"voxel_size": (1, 2, 3)}, 30, True),
        ("x,y,z", {"units": "mm"}, 10_000, True),
        ("x,y,z", {"units": "pixels"}, 10, False),
        ("x (px),y,z", {}, 10, False),
        ("x (px),y,z", {"voxel_size": "500nm", "units": "px"}, 5, True),
        ("x (mm),y,z", {"units": "mm"}, 10_000, True),
        ("x (um),y,z", {"voxel_size": 1}, 10, True),
        ("x (um),y,z", {"voxel_size": 2, "rescale": True}, 20, True),
        ("x,y,other", {"voxel_size": "0.5,0.5"}, 5, True),
    ],
)
def test_lengths_are_scaled_once(atlas, save, text, options, x, calibrated):
    embryodb.import_(atlas, save(text + "\n10,1,1\n"), fixed=True, **options)
    assert rows(atlas, "SELECT x, space_calibrated FROM nuclei, specimens") == [(x, calibrated)]


def test_volumes_and_radii_scale_with_the_positions(atlas, save):
    embryodb.import_(
        atlas, save("x,y,z,volume,Radius,cell_volume\n1,1,1,10,4,40\n"), fixed=True, voxel_size=(2, 0.5, 0.5)
    )
    assert rows(atlas, "SELECT volume FROM nuclei") == [(5,)]
    features = embryodb.open(atlas).lineage("table").features
    assert (features["Radius"].to_pylist(), features["cell_volume"].to_pylist()) == ([2], [20])


@pytest.mark.parametrize(
    ("header", "options", "times", "calibrated"),
    [
        ("other", {}, [0, 1, 3], False),
        ("other", {"frame_minutes": 2}, [0, 2, 6], True),
        ("time", {}, [0, 5, 20], True),
        ("time", {"start_time": "5h"}, [300, 305, 320], True),
        ("time", {"frame_minutes": 2}, [0, 2, 6], True),
        ("time", {"until_frame": 4}, [0, 5], True),
    ],
)
def test_time_counts_from_the_start_or_the_first_frame(atlas, save, header, options, times, calibrated):
    embryodb.import_(atlas, save(f"frame,{header},x,y\n3,10,0,0\n4,15,0,0\n6,30,0,0\n"), **options)
    assert rows(atlas, "SELECT time, time_calibrated FROM nuclei, specimens ORDER BY 1") == [
        (time, calibrated) for time in times
    ]


def test_until_frame_keeps_ids_names_and_genes(atlas, save):
    report = embryodb.import_(atlas, save(CD), until_frame=3, gene=["g=NONE"])
    assert report.specimens[0].notes["nuclei after frame 3 were left out"] == 2
    joined = "nuclei JOIN cells USING (cell) JOIN expression_scores USING (nucleus)"
    assert rows(atlas, f"SELECT source_id, name, fate, value FROM {joined} ORDER BY value") == [
        ("E:3", "E", "end", 1),
        ("EMS:1", "EMS", "division", 2),
        ("EMS:2", "EMS", "division", 3),
        ("Nuc7:1", None, "loss", 6),
    ]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (SPOTS, {"voxel_size": "1,2,2"}, r"bad\.csv.*scale them twice"),
        (TRACKS, {"voxel_size": "0.5,0.5"}, "three sizes"),
        (TRACKS, {"start_time": "5h"}, "needs --frame-minutes"),
        (TRACKS, {"voxel_size": "500nm", "units": "nm"}, "--units"),
        (TRACKS, {"frame_minutes": 0}, "above 0"),
        (TRACKS, {"stage": "L1"}, "--stage"),
        (TRACKS, {"temperature": 293}, "temperature"),
        (TRACKS, {"fixed": True}, "4 frames"),
        (TRACKS, {"until_frame": -1}, "leaves no nucleus"),
        (TRACKS, {"gene": "elt-2"}, r"bad\.csv.*no column of numbers 'elt-2'.*pha-4"),
        (TRACKS, {"gene": ["g=name"]}, "line 2: 'AB'"),
        (TRACKS, {"gene": ["pha-4", "PHA-4"]}, "repeated"),
        (TRACKS, {"labels": "masks.tif"}, "no image"),
        (TRACKS, {"links": "edges.csv"}, "--links needs"),
        (TRACKS, {"name": " "}, "cannot name a specimen"),
        (TRACKS + "7,8,4,0,0,0,,\n", {}, "line 8.*dangling"),
    ],
)
def test_a_failed_import_of_a_new_atlas_leaves_nothing(atlas, save, text, options, message):
    with pytest.raises(EmbryoDBError, match=message):
        embryodb.import_(atlas, save(text, "bad.csv"), **options)
    assert not atlas.exists()


def test_many_files_land_together_or_not_at_all(atlas, save):
    embryodb.import_(atlas, *(save(TRACKS, f"{name}.csv") for name in "abcd"))
    assert rows(atlas, "SELECT count(*), (SELECT count(*) FROM runs) FROM specimens") == [(4, 1)]
    before = sorted(atlas.rglob("*.parquet"))
    good, bad = save(TRACKS, "e.csv"), save(TRACKS.replace("13,", "far,"), "f.csv")
    for files, message in [
        ((good, bad), r"f\.csv, line 5"),
        ((good, bad.with_name("g.csv")), "no such file"),
        ((good, save(TRACKS, "other/e.tsv")), "would both be the specimen 'e'"),
        ((good, good.with_name("a.csv")), "--replace"),
        ((), "nothing to import"),
    ]:
        with pytest.raises(EmbryoDBError, match=message):
            embryodb.import_(atlas, *files)
    assert sorted(atlas.rglob("*.parquet")) == before


def test_replace_drops_the_old_data_and_keeps_the_description(atlas, save):
    embryodb.import_(atlas, save(POINTS), fixed=True, gene="pha-4", stage="16h", species="worm")
    embryodb.curate(atlas, "table", states=save("source_id,gene,state\n2,pha-4,on\n", "states.csv"))
    report = embryodb.import_(atlas, save("id,x,y\n9,1,1\n"), fixed=True, replace=True, species="fly")
    assert "1  genes of the replaced specimen were dropped" in str(report)
    assert "no longer resolve: 2" in str(report)
    assert rows(atlas, "SELECT nucleus, stage, species FROM nuclei, specimens") == [(9, 960, "fly")]
    assert rows(atlas, "FROM expression_scores") == []


@pytest.mark.parametrize("edges", ["a_edges.csv", "by hand.csv"])
def test_a_table_of_links_joins_its_spots(atlas, save, edges):
    statistics = save("TRACK_INDEX,NUMBER_SPOTS\n0,4\n", "a_tracks.csv")
    (one,) = embryodb.import_(atlas, save(EDGES, edges), save(SPOTS, "a_spots.csv"), statistics).specimens
    assert (one.specimen, one.nuclei, one.links, one.divisions) == ("a_spots", 4, 3, 1)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_an_exported_table_comes_back_whole(atlas, save, tmp_path, suffix):
    text = "id,parent_id,frame,time,x,y,name,dies,new_cell,link_probability,merged_parent_ids,volume,note\n"
    text += "a,,0,0,1,1,=A,,,,,2,@x\nb,,0,0,2,2,,yes,,,,,\nc,a,1,5,3,3,,,1,0.5,b,4,\n"
    embryodb.import_(atlas, save(text, "first.csv"))
    embryodb.export(atlas, "first", tmp_path / f"second.{suffix}", format=suffix)
    embryodb.import_(atlas, tmp_path / f"second.{suffix}")
    columns = "source_id, time, x, volume, name, fate"
    for name in ("first", "second"):
        joined = f"nuclei JOIN cells USING (specimen, cell) WHERE specimen = '{name}'"
        assert rows(atlas, f"SELECT {columns} FROM {joined} ORDER BY 1") == [
            ("a", 0, 1, 2, "=A", "division"),
            ("b", 0, 2, None, None, "death"),
            ("c", 5, 3, 4, None, "end"),
        ]
        lineage = embryodb.open(atlas).lineage(name)
        assert lineage.source_ids.take(lineage.extra_links[0]).to_pylist() == ["b", "c"]
        assert np.nansum(lineage.link_probability) == 0.5
        assert lineage.features["note"].drop_null().to_pylist() == ["@x"]


SHEET = [
    [
        "File",
        "Specimen",
        "Kind",
        "Genes",
        "Stage (h)",
        "Temperature (°C)",
        "Voxel size",
        "Interval (s)",
        "Strain",
    ],
    ["data\\cd.csv", "worm", "live", "elt-2; other=none", "", "20,5", "1 x 0,1 x 0,1 µm", "90", "007"],
    ["data/points.csv", "", "fixed", "pha-4", "16", "", "", "", "N2"],
]


@pytest.mark.parametrize("form", ["csv", "xlsx"])
def test_a_sample_sheet(atlas, save, form):
    save(CD, "lab/data/cd.csv")
    save(POINTS, "lab/data/points.csv")
    lines = [["Samples of May"], [], *SHEET]
    content = workbook(lines) if form == "xlsx" else "".join("\t".join(line) + "\n" for line in lines)
    report = embryodb.import_(atlas, sheet=save(content, f"lab/samples.{form}"), temperature=18)
    assert [one.genes for one in report.specimens] == [("elt-2", "other"), ("pha-4",)]
    assert rows(
        atlas, "SELECT specimen, kind, stage, temperature_c, voxel_size, Strain FROM specimens ORDER BY 1"
    ) == [
        ("points", "fixed", 960, 18, None, "N2"),
        ("worm", "live", None, 20.5, [1, 0.1, 0.1], "007"),
    ]
    assert rows(atlas, "SELECT max(time) FROM nuclei") == [(6,)]


def test_times_in_a_sheet_follow_its_decimal_mark(atlas, save):
    save(POINTS, "a.csv")
    embryodb.import_(atlas, sheet=save("file;name;stage\na.csv;a;1.200\na.csv;b;960,5\n"), fixed=True)
    assert rows(atlas, "SELECT stage FROM specimens ORDER BY specimen") == [(1200,), (960.5,)]


def test_a_sheet_may_give_the_voxel_size_axis_by_axis(atlas, save):
    save(TRACKS, "a.csv")
    embryodb.import_(atlas, sheet=save("file,voxel xy (nm),voxel z\na.csv,250,2\n"))
    assert rows(atlas, "SELECT voxel_size FROM specimens") == [([2, 0.25, 0.25],)]


@pytest.mark.parametrize(
    ("sheet", "message"),
    [
        ("file,stage\na.csv,soon\n", "line 2, column 'stage': 'soon' is not a time"),
        ("file,fixed\na.csv,perhaps\n", "line 2, column 'fixed'"),
        ("file,name\na.csv,a\n\nb.csv,b\n", r"line 4: .*b\.csv: there is no such file"),
        ("file,name\n,a\n", "line 2: an empty cell in column 'file'"),
        ("file,voxel_z,voxel_xy\na.csv,,1\n", "lacks an axis"),
        ("name,stage\na,1\n", "no column 'file'"),
        ("file,stage\n", "lists no file"),
    ],
)
def test_a_fault_in_a_sheet_names_its_line(atlas, save, sheet, message):
    save(TRACKS, "a.csv")
    with pytest.raises(EmbryoDBError, match=rf"sheet\.csv.*{message}"):
        embryodb.import_(atlas, sheet=save(sheet, "sheet.csv"))


@pytest.mark.parametrize(
    "size",
    ["2,0.5,0.5", "(2, 0.5, 0.5)", "2;0,5;0,5", "2x0.5x0.5um", "2 µm x 500 nm x 500 nm", (2, 0.5, 0.5)],
)
def test_a_voxel_size_may_be_written_in_many_ways(size):
    assert parse("voxel_size", size, "size") == (2, 0.5, 0.5)


@pytest.mark.parametrize("size", ["1,5", "1,0,09,0,09", "0,1,1", "1,1,-1", "1,1,nan", "1,1,1 s", ""])
def test_a_doubtful_voxel_size_is_refused(size):
    with pytest.raises(EmbryoDBError, match=r"^size: "):
        parse("voxel_size", size, "size")


def test_a_specimen_is_named_after_its_file(tmp_path):
    files = {"a.CSV.gz": "a", "M03D4.4_S1.ano.ano.txt.gz": "M03D4.4_S1", "b.ome.zarr": "b", ".csv": ".csv"}
    assert {file: Sample(tmp_path / file).specimen for file in files} == files


def test_an_image_with_masks(atlas, tmp_path):
    masks = np.zeros((4, 8, 8), np.uint8)
    masks[1, 2, 2], masks[2, 6, 4] = 1, 2
    image = np.stack([masks > 0, masks * 50], axis=1).astype(np.uint8)
    tifffile.imwrite(tmp_path / "stack.tif", image, imagej=True, metadata={"axes": "ZCYX"})
    tifffile.imwrite(tmp_path / "masks.tif", masks, imagej=True, metadata={"axes": "ZYX"})
    options = {"voxel_size": (2, 0.5, 0.5), "gene": ["g=1"], "nuclei_channel": 0, "gene_region": "nucleus"}
    embryodb.import_(atlas, tmp_path / "stack.tif", labels=tmp_path / "masks.tif", fixed=True, **options)
    joined = "nuclei JOIN expression_scores USING (nucleus)"
    assert rows(atlas, f"SELECT x, y, z, value FROM {joined} ORDER BY 1") == [(1, 1, 2, 50), (2, 3, 4, 100)]
