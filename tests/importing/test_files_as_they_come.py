"""Folders, companions, other programs' tables and slips of a first-time user."""

import numpy as np
import pytest

import embryodb
from embryodb.cli import main
from embryodb.core.errors import EmbryoDBError
from embryodb.formats import ReadOptions, read_lineage
from embryodb.formats.counts.files import read_counts
from embryodb.formats.units import parse_minutes
from tests.formats.samples import acetree
from tests.tables.samples import EDGES, POINTS, SPOTS, TRACKS


def test_a_folder_stands_for_the_one_specimen_in_it(atlas, save):
    save(EDGES, "run/e1_edges.csv")
    save("Imaged on Monday", "run/notes.txt")
    (one,) = embryodb.import_(atlas, save(SPOTS, "run/e1_spots.csv").parent).specimens
    assert (one.specimen, one.divisions) == ("run", 1)
    with pytest.raises(EmbryoDBError, match=r"holds e1_spots\.csv, f1_spots\.csv\. Give each"):
        embryodb.import_(atlas, save(SPOTS, "run/f1_spots.csv").parent)


def test_acetrees_companions_are_no_specimens(atlas, save, tmp_path):
    times = save('"worm","1","0"\r\n"worm","2","90"\r\n'.encode("utf-16"), "TIMEworm.csv")
    report = embryodb.import_(
        atlas, times, save("name,zpixres\nworm,5\n", "wormAuxInfo.csv"), acetree(tmp_path)
    )
    assert [one.specimen for one in report.specimens] == ["worm-edit"]
    assert embryodb.open(atlas).lineage("worm-edit").times.tolist() == [0, 1.5]


@pytest.mark.parametrize(
    ("name", "content", "cure"),
    [
        ("cells.h5ad", b"\x89HDF\r\n\x1a\n" + bytes(99), "map-scrna"),
        ("old.xls", b"\xd0\xcf\x11\xe0" + bytes(99), "as xlsx or CSV"),
        ("padded.csv", TRACKS.replace("AB,", "AB\0,", 1), "line 2: a NUL"),
    ],
)
def test_a_file_of_the_wrong_kind_gets_its_cure(atlas, save, name, content, cure):
    with pytest.raises(EmbryoDBError, match=cure):
        embryodb.import_(atlas, save(content, name))


@pytest.mark.parametrize(
    ("text", "position", "space"),
    [
        (" ,Area,X,Y,Slice\n1,20,10.5,20.5,3\n", [10.5, 20.5, 3], "unknown"),  # Fiji's results
        ("ObjectNumber,Location_Center_X,Location_Center_Y\n1,10.5,20.5\n", [10.5, 20.5, 0], "unknown"),
        (
            "Object ID\tName\tCentroid X µm\tCentroid Y µm\tNucleus: DAPI mean\nab\tc\t10.5\t20.5\t9\n",
            [10.5, 20.5, 0],
            "stated",
        ),
    ],
)
def test_points_from_fiji_cellprofiler_and_qupath(save, text, position, space):
    lineage = read_lineage(save(text), ReadOptions(fixed=True))
    assert (lineage.position.tolist(), lineage.space) == ([position], space)


def test_fijis_manual_tracking(save):
    text = " ,Track n°,Slice n°,X,Y\n1,1,1,10,20\n2,1,2,11,21\n3,2,2,40,40\n"
    lineage = read_lineage(save(text.encode("cp1252")))
    assert (lineage.frame.tolist(), lineage.predecessor.tolist()) == ([1, 2, 2], [-1, 0, -1])


def test_times_as_a_spreadsheet_writes_them(save):
    lineage = read_lineage(save("frame,time,x,y\n0,0:00:00,1,1\n1,01:01:30,1,1\n"))
    assert (lineage.times.tolist(), lineage.time_calibrated) == ([0, 61.5], True)
    assert [parse_minutes(text, "") for text in ("1.5E+01", "1\xa0240,5", "1h 120s")] == [15, 1240.5, 62]


def test_the_ids_of_sequenced_cells_need_not_come_first(save):
    counts = read_counts(save("stage,eve,notes,cell\nearly,1,,AAC\nlate,2,,AAG\n"))
    assert (list(counts.cells), list(counts.genes)) == (["AAC", "AAG"], ["eve"])
    assert np.array_equal(counts.matrix.toarray(), [[1], [2]])


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--voxel-size 0.2,0.2,1", "with --voxel-size 1,0.2,0.2"),
        ("--stage 2h", "does not date a movie"),
        ("--frame-minutes 1 --start-time -5min", "taken as micrometres"),
        ("--voxel-size 1 0.2 0.2", "values with commas"),
        ("--voxelsize 1", "The nearest is --voxel-size"),
        ("--gene 4-Oct", "is a date"),
    ],
)
def test_likely_slips_are_named(atlas, save, capsys, options, said):
    main(["import", str(atlas), str(save(TRACKS)), *options.split()])
    assert said in "".join(capsys.readouterr())


def test_a_misspelt_column_of_a_sheet_is_reported(atlas, save):
    save(POINTS, "a.csv")
    report = embryodb.import_(atlas, sheet=save("file;Voxle size\na.csv;2\n", "sheet.csv"), fixed=True)
    assert "no options, and were stored in `specimens`: Voxle size" in str(report)
