"""Files that hold several specimens, tables of cells, and AceTree's tables with what lies beside them."""

import numpy as np
import pandas as pd
import pytest
import tifffile

import embryodb
from embryodb.core.errors import EmbryoDBError
from embryodb.formats import ReadOptions, read_embryos, read_lineage
from tests.importing.test_import import rows
from tests.tables.samples import CD, POINTS, TRACKS, parents

LITTER = "Embryo_ID,Treatment,Stage,Cell_ID,fate,x,y,z,Nanog\n" + "".join(
    f"{embryo},{treatment},early,{cell},{'AB'[cell]},{cell},2,3,{10 * cell}\n"
    for cell in range(2)
    for embryo, treatment in (("m1", "none"), ("m2", "PD03"))
)
DIVISIONS = {"P1": 0, "EMS": 10, "P2": 14, "MS": 26, "E": 27, "MSa": 46, "MSp": 47, "Ea": 62, "Ep": 64}
DIVISIONS |= {"MSaa": 72, "MSap": 74, "C": 33, "P3": 38, "Ca": 56, "Cp": 57, "Eal": "NA"}
CYCLES = {"MS": 16, "E": 17, "MSa": 20, "MSp": 21, "Ea": 35, "Ep": 37, "MSaa": 26, "MSap": 28}
CYCLES |= {"C": 19, "P3": 24, "Ca": 23, "Cp": 24}


def by_cell(values, header="Cell\tworm"):
    return f"{header}\n" + "".join(f"{cell}\t{value}\n" for cell, value in values.items())


def cycles(lineage):
    """The length of each cycle that was seen whole."""
    (birth, end), cells = lineage.lifetimes, lineage.cells
    whole = (cells.parent >= 0) & (cells.fate == "division")
    return dict(zip(cells.name[whole], (end - birth)[whole].round(3), strict=True))


def test_a_column_of_embryos_gives_specimens_with_their_constants(atlas, save):
    embryodb.import_(atlas, save(LITTER), fixed=True, gene="Nanog", set=["lab=B", "day=4", "species=mouse"])
    about = "specimen, Treatment, source_Stage, lab, day, species"
    assert rows(atlas, f"SELECT {about} FROM specimens ORDER BY 1") == [
        ("m1", "none", "early", "B", 4, "mouse"),
        ("m2", "PD03", "early", "B", 4, "mouse"),
    ]
    assert list(embryodb.open(atlas).lineage("m2").features) == ["fate"]
    assert rows(atlas, "SELECT count(*), sum(value) FROM expression_scores") == [(4, 20)]
    with pytest.raises(EmbryoDBError, match="several specimens"):
        read_lineage(save(LITTER), ReadOptions(fixed=True))


@pytest.mark.parametrize(
    ("header", "options", "specimens"),
    [
        ("ImageNumber,other", {}, ["table_1", "table_2"]),
        ("SAMPLE,other", {"name": "gut"}, ["gut_1", "gut_2"]),
        ("embryo,genotype", {}, ["1_a", "1_b", "2_a"]),
        ("dish,other", {}, ["table"]),
        ("dish,other", {"split_by": "other"}, ["a", "b"]),
        ("ImageNumber,other", {"series": 1}, ["table_2"]),
        ("ImageNumber,other", {"series": 1, "name": "last"}, ["last"]),
    ],
)
def test_specimens_are_named_by_their_columns(atlas, save, header, options, specimens):
    text = f"{header},x,y\n1,a,0,1\n1,a,1,1\n1,b,2,1\n2,a,3,1\n"
    report = embryodb.import_(atlas, save(text), fixed=True, **options)
    assert list(report.table.specimen) == specimens


def test_the_images_of_a_movie_are_one_specimen(save):
    assert len(read_lineage(save("ImageNumber,frame,x,y\n1,0,1,1\n1,0,2,2\n2,1,1,1\n2,1,2,2\n"))) == 4
    wells = "".join(f"{'AB'[image // 2]},{image},{image % 2},{x},1\n" for image in range(4) for x in (1, 2))
    assert [len(one.lineage) for one in read_embryos(save("well,ImageNumber,frame,x,y\n" + wells))] == [4, 4]
    assert len(list(read_embryos(save("SAMPLE,frame,x,y\na,1,1,1\na,1,2,2\nb,1,1,1\n")))) == 2


def test_a_fault_in_a_later_specimen_names_its_line_and_leaves_nothing(atlas, save):
    for text, message in [
        ("m3,x,y,1,A,far,2,3,4\n", "line 6: 'far'"),
        (",x,y,1,A,1,2,3,4\n", "line 6: an empty"),
    ]:
        with pytest.raises(EmbryoDBError, match=message):
            embryodb.import_(atlas, save(LITTER + text), fixed=True)
    assert not atlas.exists()


def test_set_fills_the_empty_cells_of_a_sheet(atlas, save):
    save(TRACKS, "a.csv")
    embryodb.import_(atlas, sheet=save("file,name,RNAi\na.csv,a,lit-1\na.csv,b,\n"), set={"rnai": "none"})
    assert rows(atlas, "SELECT rnai FROM specimens ORDER BY specimen") == [("lit-1",), ("none",)]


def test_python_takes_a_list_and_a_data_frame(atlas, save):
    files = [save(POINTS, "a.csv"), save(POINTS, "b.csv")]
    assert len(embryodb.import_(atlas, files, fixed=True).specimens) == 2
    table = pd.read_csv(save(TRACKS), index_col="id")
    (one,) = embryodb.import_(atlas, table, name="frame", gene="pha-4").specimens
    assert (one.nuclei, one.links, one.divisions) == (6, 4, 1)
    assert rows(atlas, "SELECT source FROM specimens WHERE specimen = 'frame'") == [("DataFrame",)]
    with pytest.raises(EmbryoDBError, match=r"^DataFrame: there is no column 'x'"):
        embryodb.import_(atlas, table.drop(columns="x"))


def test_division_times_and_cycle_lengths_are_told_apart_and_give_the_same_cycles(save):
    timed, summed = (next(read_embryos(save(by_cell(values)))) for values in (DIVISIONS, CYCLES))
    assert (timed.description, summed.description, timed.name) == ("division times", "cycle lengths", "worm")
    assert cycles(timed.lineage) == cycles(summed.lineage) == CYCLES
    cells, (birth, end) = timed.lineage.cells, timed.lineage.lifetimes
    assert sorted(cells.name[cells.parent < 0]) == ["EMS", "P2"]  # P1 divided before the movie
    leaf = list(cells.name).index("Eal")
    assert (birth[leaf], end[leaf], cells.fate[leaf]) == (
        pytest.approx(62),
        pytest.approx(62, abs=0.01),
        "loss",
    )


def test_each_column_of_times_is_a_specimen_without_positions(atlas, save):
    both = {cell: f"{time}\t{time if time == 'NA' else 120 * time}" for cell, time in DIVISIONS.items()}
    report = embryodb.import_(atlas, save(by_cell(both, "cell\twt\tslow (s)")))
    assert "voxel" not in str(report)
    assert cycles(embryodb.open(atlas).lineage("slow")) == {
        cell: 2 * length for cell, length in CYCLES.items()
    }
    assert rows(atlas, "SELECT count(x) FROM nuclei") == [(0,)]
    with pytest.raises(EmbryoDBError, match="no frames"):
        embryodb.annotate(atlas, "wt", frame_minutes=2)
    embryodb.import_(atlas, save(by_cell(DIVISIONS)), frame_minutes=2)
    assert cycles(embryodb.open(atlas).lineage("worm"))["E"] == 34


def test_a_column_of_means_is_no_embryo(save):
    text = by_cell({cell: f"{time}\t{time}\t{time}" for cell, time in DIVISIONS.items()}, "cell\ta\tb\tMean")
    assert [one.name for one in read_embryos(save(text))] == ["a", "b"]


def test_a_table_of_cells_may_hold_a_gene(save):
    values = {cell: f"{time}\t{len(cell)}" for cell, time in DIVISIONS.items()}
    lineage = read_lineage(save(by_cell(values, "cell\tdivision time\tGFP")), ReadOptions(columns=("GFP",)))
    assert cycles(lineage) == CYCLES
    assert set(lineage.features["GFP"].filter(lineage.cells.name[lineage.cell] == "MSa").to_pylist()) == {3}


def test_a_long_table_names_mothers_and_its_measure(save):
    text = "embryo,cell,mother,cycle length (h),size\n" + "a,2D,1D,1,5\na,3D,2D,1.5,4\nb,2D,1D,2,3\n"
    a, b = read_embryos(save(text))
    assert (cycles(a.lineage), cycles(b.lineage)) == ({"2D": 60, "3D": 90}, {"2D": 120})
    assert set(a.lineage.features["size"].to_pylist()) == {5, 4, None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (by_cell(dict(zip(CYCLES, [1, 900, 40, 2] * 3, strict=True))), "--timing"),
        (by_cell(DIVISIONS) + "E\t3\n", "line 18: 'E'.*twice"),
        (by_cell(DIVISIONS | {"E": "2o7"}), "line 6: '2o7'"),
        ("cell,mother,division time\na,b,1\nb,a,2\n", "form a cycle"),
    ],
)
def test_a_doubtful_table_of_cells_is_refused(save, text, message):
    with pytest.raises(EmbryoDBError, match=message):
        read_lineage(save(text))


def test_a_summary_of_cells_fills_their_lives(save):
    text = "cell,time,blot,x,y,z,size\nEMS,1,5,0,0,0,9\nE,4,6,1,0,0,7\nMS,4,7,2,0,0,7\n"
    text += "Ea,9,8,3,0,0,5\nEp,9,9,4,0,0,5\n"
    lineage = read_lineage(save(text), ReadOptions(genes=("end-1",)))
    assert cycles(lineage) == {"E": 5}
    of_e = lineage.cells.name[lineage.cell] == "E"
    assert lineage.frame[of_e].tolist() == [4, 5, 6, 7, 8]
    assert set(np.asarray(lineage.features["end-1"])[of_e]) == {6}
    assert set(np.asarray(lineage.features["radius"])[of_e]) == {3.5}


def test_a_summary_with_repeated_names_is_still_a_summary(save):
    cells = [
        ("EMS", 1, 0),
        ("E", 4, 0),
        ("MS", 4, 50),
        ("Ea", 12, 0),
        ("Ep", 12, 20),
        ("MSa", 9, 50),
        ("MSa", 9, 70),
    ]
    cells += [("MSaa", 15, 50), ("MSap", 15, 52), ("MSaa", 15, 70), ("MSap", 15, 72)]
    lineage = read_lineage(
        save("cell,time,x,blot,y,z\n" + "".join(f"{c},{t},{x},0,0,0\n" for c, t, x in cells))
    )
    assert cycles(lineage) == {"E": 8, "MS": 5, "MSa": 6}
    assert (lineage.cells.fate[lineage.cells.name == "MSa"] == "division").tolist() == [True, True]


def test_cells_with_one_name_are_kept_apart_by_position(save):
    nuclei = [("Ea", 1, 0), ("Ep", 1, 50), ("Epa", 2, 1), ("Epa", 2, 51), ("Epa", 3, 52), ("Epa", 3, 2)]
    lineage = read_lineage(
        save("cell,time,x,blot,y,z\n" + "".join(f"{c},{t},{x},0,0,0\n" for c, t, x in nuclei))
    )
    assert parents(lineage) == {"Epa:2": "Ea:1", "Epa:2#2": "Ep:1", "Epa:3": "Epa:2#2", "Epa:3#2": "Epa:2"}
    assert sorted(lineage.cells.name) == ["Ea", "Ep", "Epa", "Epa"]
    assert [count for note, count in lineage.notes.items() if "repeated name" in note and "Epa" in note] == [
        2
    ]


def test_times_and_orientation_beside_a_table_are_its_own(atlas, save):
    save("".join(f"w1\t{frame}\t{30 * frame * (frame - 1)}\t0\n" for frame in range(1, 7)), "lab/TIMEw1.csv")
    save("name,ang,zpixres,axis\nw1,48.5,5.75,PDR\n", "lab/w1AuxInfo.csv")
    embryodb.import_(atlas, sorted(save(CD, "lab/CDw1.csv").parent.iterdir()))
    assert rows(atlas, "SELECT specimen, time_calibrated, axis FROM specimens") == [("CDw1", True, "PDR")]
    assert embryodb.open(atlas).lineage("CDw1").times.tolist() == [0, 1, 3, 10]


def test_real_division_times_and_cycle_lengths_are_told_apart_in_each_column(data, save):
    for name, kind in (("DivTime", "division times"), ("CCLength", "cycle lengths")):
        table = pd.read_csv(data / f"lineage/celegans_timing/die-1/{name}.tsv.gz", sep="\t", index_col=0)
        for column in table:
            (embryo,) = read_embryos(save(table[column].to_csv()))
            assert embryo.description == kind
    assert cycles(embryo.lineage) == table[column].dropna().to_dict()


def test_each_series_of_an_image_is_a_specimen(atlas, tmp_path):
    with tifffile.TiffWriter(tmp_path / "plate.ome.tif", ome=True) as file:
        for value in (1, 2):
            file.write(np.full((5, 8, 8), value, np.uint8), metadata={"axes": "ZYX", "Name": f"well/{value}"})
    (tmp_path / "plate.companion.ome").write_text("<OME/>")
    first, second = embryodb.import_(atlas, sorted(tmp_path.glob("plate*")), fixed=True).table.specimen
    assert first.startswith("plate_")
    assert embryodb.open_image(atlas, second).values.max() == 2


def test_replace_keeps_the_calibration_that_was_annotated(atlas, save):
    embryodb.import_(atlas, save(TRACKS))
    embryodb.annotate(atlas, "table", voxel_size="1,2,2", rescale=True, frame_minutes=5, start_time=60)
    embryodb.import_(atlas, save(TRACKS.replace("10.5", "7")), replace=True)
    assert rows(atlas, "SELECT x, time FROM nuclei WHERE nucleus IN (1, 3) ORDER BY 2") == [
        (14, 60),
        (-19.5, 70),
    ]
    embryodb.import_(atlas, save(TRACKS), replace=True, frame_minutes=1)
    assert rows(atlas, "SELECT max(time) FROM nuclei") == [(63,)]
