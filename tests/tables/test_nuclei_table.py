"""Plain tracks and points, and the programs' exports that are one table."""

import re

import pytest

from embryodb.core.errors import EmbryoDBError
from embryodb.formats import ReadOptions, read_lineage
from tests.tables.samples import CD, POINTS, TRACKS, by_id, names, parents, positions


@pytest.fixture
def read(save):
    return lambda text, name="table.csv", **options: read_lineage(save(text, name), ReadOptions(**options))


def test_tracks(read):
    lineage = read(TRACKS)
    assert parents(lineage) == {"2": "1", "3": "2", "4": "2", "1006": "1005"}
    assert positions(lineage)["3"] == [-9.75, 21.5, 4]
    assert names(lineage)["3"] == "ABa"
    assert (lineage.space, lineage.time_calibrated, list(lineage.features)) == ("assumed", False, ["pha-4"])


def test_other_spellings_flat_positions_and_text_ids(read):
    lineage = read("Spot ID,Mother,Timepoint,Pos X,Pos Y\nb,a,1,3,4\na,NA,0,1,2\n")
    assert parents(lineage) == {"b": "a"}
    assert positions(lineage) == {"a": [1, 2, 0], "b": [3, 4, 0]}


def test_three_daughters_a_death_and_a_lone_daughter(read):
    rows = ["1,,0,EMS,", "2,1,1,E,", "3,2,2,a,death", "4,2,2,b,", "5,2,2,c,", "6,5,3,c,"]
    lineage = read("id,parent_id,frame,name,fate,x,y\n" + "".join(f"{row},0,0\n" for row in rows))
    fates = dict(zip(lineage.cells.name, lineage.cells.fate, strict=True))
    assert fates == {"EMS": "division", "E": "division", "a": "death", "b": "loss", "c": "end"}


def test_zero_is_no_parent_only_where_it_is_no_id(read):
    assert parents(read("id,parent,frame,x,y\n1,0,0,0,0\n2,1,1,0,0\n")) == {"2": "1"}
    assert parents(read("id,parent,frame,x,y\n0,,0,0,0\n1,0,1,0,0\n")) == {"1": "0"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,,0\n\n1,,1", r"line 4: duplicate id 1.*line 2"),
        ("1,,0\n2,7,1", r"line 3: '7' in column 'parent_id' is a dangling parent"),
        ("1,2,0\n2,1,1", r"line 2: the links form a cycle.*line 3"),
        ("1,1,0", r"line 2: the links form a cycle"),
        ("1,,1\n2,1,1", r"line 3.*earlier frame"),
        ("1,,0\n,1,1", r"line 3: an empty cell in column 'id'"),
        ("1,,0.5", r"line 2: '0.5' in column 'frame' is not a whole number"),
    ],
)
def test_a_broken_lineage_is_named_with_its_line(read, rows, message):
    with pytest.raises(EmbryoDBError, match=message):
        read("id,parent_id,frame,x,y\n" + re.sub(r"(?m)(?<=.)$", ",0,0", rows) + "\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (POINTS, "give --fixed"),
        ("id,parent_id,frame,x,y\n", "has no nuclei"),
        ("1,2,3\n4,5,6\n", "has no header"),
        ("file,stage\na.csv,16h\n", "--sheet"),
        ("frame,x (um),y (um),z (slice)\n0,1,1,1\n", "only some of"),
        ("time,x,y\n0,0,0\n5,0,0\n10,0,0\n", "line 3.*a time or a frame"),
        ("t,x,y\n0,0,0\n1.5,0,0\n", "line 3.*a time or a frame"),
        ("frame,x,y,volume\n0,0,0,-1\n", "line 2.*no volume"),
        ("track_id,parent_track_id,t,x,y\n1,-1,0,0,0\n1,-1,0,1,1\n", "line 3.*twice in one frame"),
        ("", "is empty"),
        (b"\xd0\xcf\x11\xe0\0\0", "old Excel workbook"),
        (b"\1\2\0\0", "none of these formats"),
        ("1 0 4 0\n2 5 9 1\n3 5 7 1\n", "Cell Tracking Challenge table"),
        ("1 30 4 8\n2 5 9 17\n", "need not be positions"),
        ("frame,x,y\n1700000000,1,1\n", "too large for a frame"),
        ("[" * 10_000, "it is JSON"),
        ("frame,x,y,,\n#DIV/0!,1,1,\n0,1,1,\n", "line 2: '#DIV/0!'"),
        ("<svg/>", "root <svg>"),
        (b"MATLAB 5.0 MAT-file", "a MATLAB file"),
        ("frame,x,y" + ",c" * 6000 + "\n1,2,3" + ",4" * 6000, "6,003 columns"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_cannot_be_read_without_a_guess_is_refused(read, text, message):
    with pytest.raises(EmbryoDBError, match=rf"table\.csv.*{message}"):
        read(text)


@pytest.mark.parametrize(
    ("header", "space", "x", "volume"),
    [
        ("x,y,z,volume", "assumed", 1000, 8),
        ("x (nm),y (nm),z (nm),volume", "stated", 1, 8e-9),
        ("x_nm,y_nm,z_nm,volume (µm³)", "stated", 1, 8),
        ("x,y,z,volume\nmm,mm,mm,um^3", "stated", 1e6, 8),
        ("x [px],y [px],z [px],volume [voxels]", "unknown", 1000, 8),
        ("centroid-2,centroid-1,centroid-0,volume", "unknown", 1000, 8),
    ],
)
def test_units_in_the_header(read, header, space, x, volume):
    lineage = read(f"{header}\n1000,2,3,8\n", fixed=True)
    assert (lineage.space, lineage.position[0, 0], lineage.volume[0]) == (space, x, pytest.approx(volume))


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("frame,time", [0, 90, 270]),
        ("frame,time (s)", [0, 1.5, 4.5]),
        ("n,t_h", [0, 5400, 16200]),
        ("frame,t", None),
    ],
)
def test_uneven_times(read, header, times):
    lineage = read(f"{header},x,y\n0,0,0,0\n1,90,0,0\n2,270,0,0\n")
    assert lineage.time_calibrated == bool(times)
    assert lineage.times.tolist() == (times or [0, 1, 2])


def test_frame_numbers_under_time_are_not_minutes(read):
    assert not read("frame,time,x,y\n0,1,0,0\n1,2,0,0\n").time_calibrated


def test_a_label_is_a_mask_value_or_a_name(read):
    assert read("id,label,x,y\n1,7,0,0\n2,,0,0\n", fixed=True).label.tolist() == [7, 0]
    assert read("id,label,x,y\n1,7,0,0\n2,7,0,0\n", fixed=True).features["label"].to_pylist() == [7, 7]
    assert names(read("id,label,x,y\n1,E,0,0\n2,ID2,0,0\n", fixed=True)) == {"1": "E", "2": None}


def test_a_gene_may_be_called_like_a_column(read):
    lineage = read("id,x,y,T\n1,0,0,0.5\n2,0,0,7\n", fixed=True, genes=("T",))
    assert lineage.features["T"].to_pylist() == [0.5, 7]


@pytest.mark.parametrize("header", ["id", "cell_id", "label"])
def test_ids_that_restart_in_each_frame_link_nothing(read, header):
    lineage = read(f"{header},frame,x,y\n1,0,0,0\n1,1,0,0\n")
    assert (parents(lineage), lineage.source_ids.to_pylist()) == ({}, ["0:1", "1:1"])
    assert {note.partition(":")[0]: count for note, count in lineage.notes.items()} == {
        "nuclei are unlinked": 2,
        "nuclei lie in one plane": 2,
    }


@pytest.mark.parametrize("header", ["track_id,parent_track_id", "cell_id,parent_id", "track,parent"])
def test_a_parent_track_leads_to_its_daughters(read, header):
    lineage = read(f"{header},t,y,x\n2,1,3,0,0\n1,-1,1,0,0\n1,-1,0,0,0\n3,1,2,0,0\n3,1,4,0,0\n")
    assert parents(lineage) == {"1": "2", "0": "1", "3": "1", "4": "3"}
    assert lineage.space == "unknown"


def test_ultrack_ids_are_not_mixed_with_its_tracks(read):
    lineage = read("track_id,t,y,x,id,parent_track_id,parent_id\n1,0,0,0,2,-1,-1\n2,1,0,0,1,1,2\n")
    assert (parents(lineage), lineage.space) == ({"1": "2"}, "unknown")


def test_napari_tracks(read):
    lineage = read("ID,t,y,x\n1.0,0.0,5,6\n1.0,2.0,5,7\n2.0,2.0,8,9\n")
    assert (parents(lineage), positions(lineage)["2"], lineage.space) == ({"1": "0"}, [9, 8, 0], "unknown")


def test_an_imaris_track_is_linked_only_until_it_branches(read):
    rows = [(1, 1000000001), (2, 1000000001), (3, 1000000001), (3, 1000000001), (4, 1000000001)]
    rows += [(1, 1000000002), (3, 1000000002), (1, ""), (2, "")]
    text = "\nPosition\n ==== \nPosition X,Position Y,Position Z,Unit,Category,Collection,Time,TrackID,ID,\n"
    lineage = read(text + "".join(f"1,2,3,mm,Spot,Position,{t},{k},{n},\n" for n, (t, k) in enumerate(rows)))
    assert parents(lineage) == {"1": "0", "6": "5"}
    assert (positions(lineage)["0"], list(lineage.notes.values())) == ([1000, 2000, 3000], [3])


def test_headerless_points(read):
    lineage = read("50 266.0 206.0 217.5\n30 275.0 221.0 197.25\n")
    assert (positions(lineage)["30"], lineage.space) == ([275, 221, 197.25], "unknown")


@pytest.mark.parametrize(
    "header", ["", "##n,orderinfo,name,comment,z,x,y,pixmax,intensity,sdev,volsize,mass\n"]
)
def test_vaa3d_points(read, header):
    rows = "4,4,*NOUSE*AVAL,,1,2,3,0,0,0,9,0\n7,7,AVAL,,1,2,3,0,0,0,9,0\n8,8,F1,*NOUSE*,1,2,3,0,0,0,9,0\n"
    lineage = read(header + rows, "worm.apo")
    assert (positions(lineage), names(lineage), lineage.volume.tolist()) == (
        {"7": [2, 3, 1]},
        {"7": "AVAL"},
        [9],
    )
    assert lineage.notes == {"segments marked *NOUSE* were left out": 2}


def test_acetree_names_give_the_links(read):
    lineage = read(CD, genes=("pha-4",))
    assert parents(lineage) == {"EMS:2": "EMS:1", "E:3": "EMS:2", "Ea:5": "E:3", "Ep:5": "E:3"}
    assert sorted(lineage.cells.name, key=str) == ["E", "EMS", "Ea", "Ep", None]
    assert by_id(lineage, lineage.features["pha-4"].to_pylist())["Ea:5"] == 40
    assert (lineage.space, sum(lineage.notes.values())) == ("unknown", 2)
    with pytest.raises(EmbryoDBError, match="one reporter"):
        read(CD, genes=("pha-4", "elt-2"))
    with pytest.raises(EmbryoDBError, match="line 9: duplicate id E:3"):
        read(CD + "E:3,E,3,1,30,1.5,10,20\n")


def test_a_daughter_that_overlaps_its_mother_is_not_linked(read):
    lineage = read("cell,time,blot,x,y,z\nE,1,0,0,0,0\nE,2,0,0,0,0\nEa,2,0,0,0,0\nEp,3,0,0,0,0\n")
    assert (parents(lineage), list(lineage.notes.values())) == ({"E:2": "E:1", "Ep:3": "E:2"}, [1])


def test_a_folder_of_frames(save):
    header = ",index,x,y,z,name\n"
    folder = save(header + "0,1,1,1,1, E\n", "embryo/t9-nuclei.txt").parent
    save(header, "embryo/t10-nuclei.txt")
    save(header + "0,1,2,2,2, Ea\n1,2,3,3,3, Ep\n", "embryo/t11-nuclei.txt")
    assert parents(read_lineage(folder)) == {"11:1": "9:1", "11:2": "9:1"}
    save(header + "0,1,far,2,2, Ea\n", "embryo/t12-nuclei.txt")
    with pytest.raises(EmbryoDBError, match=r"t12-nuclei\.txt, line 2: 'far'"):
        read_lineage(folder)
    save("a,b\n1,2\n", "embryo/t12-nuclei.txt")
    with pytest.raises(EmbryoDBError, match="are not those of"):
        read_lineage(folder)
