import gzip

import pytest

import embryodb
from embryodb.core.errors import EmbryoDBError
from embryodb.formats import ReadOptions, read_lineage
from tests.formats.samples import ACETREE, acetree, by_id, graph, names, note

CONFIGURATION = r'<embryo><nuclei file="C:\a\worm-edit.zip"/><resolution xyRes=".1" zRes="2"/></embryo>'


def test_deleted_rows_polar_bodies_placeholders_and_forced_names(tmp_path):
    lineage = read_lineage(acetree(tmp_path), ReadOptions(genes=("pha-4",)))
    assert names(lineage) == {"1:1": "P1", "2:1": None, "2:2": "EMS", "2:3": "P2"}
    assert graph(lineage) == {("1:1", "2:2"), ("1:1", "2:3")}
    assert [note(lineage, words) for words in ("deleted", "polar", "links from", "placeholders")] == [1] * 4
    assert by_id(lineage, lineage.features["pha-4"])["1:1"] == 900 - 300
    assert (lineage.space, lineage.time_calibrated) == ("unknown", False)


@pytest.mark.parametrize("given", ["worm-edit.zip", "worm.xml"])
def test_the_files_beside_it_calibrate_it(tmp_path, given):
    acetree(tmp_path)
    (tmp_path / "worm.xml").write_text(CONFIGURATION)
    (tmp_path / "TIMEworm.csv").write_text("worm\t1\t0\t0\nworm\t2\t90\t90\n")
    lineage = read_lineage(tmp_path / given)
    assert by_id(lineage, lineage.position)["1:1"] == pytest.approx([1, 2, 6])
    assert (lineage.space, lineage.times.tolist()) == ("stated", [0, 1.5])


def test_a_folder_of_gzipped_files(tmp_path):
    (tmp_path / "nuclei").mkdir()
    for name, text in ACETREE.items():
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(text.encode()))
    assert len(read_lineage(tmp_path)) == len(read_lineage(tmp_path / "nuclei")) == 4


def test_the_old_layout(tmp_path):
    row = "1, 10, 20, 3.0, AB, 8, 50, 1, 0, 0, 0, 0, {}, nill, -1\n"
    lineage = read_lineage(
        acetree(tmp_path, {"t001-nuclei": row.format("nill"), "t002-nuclei": row.format(1)})
    )
    assert (graph(lineage), names(lineage)["2:1"]) == ({("1:1", "2:1")}, "AB")
    assert lineage.position[0].tolist() == [10, 20, 3]


@pytest.mark.parametrize(
    ("frame", "end", "cause"),
    [
        (2, -50, "t002-nuclei, line 4: the .* cut short"),
        (1, ACETREE["nuclei/t001-nuclei"].index("\n"), "t002-nuclei, line 1: .* no nucleus 2"),
    ],
)
def test_a_short_file_is_named(tmp_path, frame, end, cause):
    name = f"nuclei/t00{frame}-nuclei"
    with pytest.raises(EmbryoDBError, match=f"worm-edit.zip.*{cause}"):
        read_lineage(acetree(tmp_path, ACETREE | {name: ACETREE[name][:end]}))


def test_the_old_layout_with_fixed_widths(tmp_path):
    row = "{:<6}100  200  15.0  {:<14}40  50000   {:<4}0    0     0    0     {:<5}nill -1\n".format
    files = {
        "t001-nuclei": row(1, "P1", "00", "nill"),
        "t002-nuclei": row(1, "EMS", 1, 1) + row(2, "", -1, 1),
    }
    lineage = read_lineage(acetree(tmp_path, files))
    assert (graph(lineage), note(lineage, "deleted")) == ({("1:1", "2:1")}, 1)


@pytest.mark.parametrize("name", ["t002-nuclei", "frame.txt"])
def test_one_nuclei_file(tmp_path, name):
    (tmp_path / name).write_text(ACETREE["nuclei/t002-nuclei"])
    lineage = read_lineage(tmp_path / name)
    assert (len(lineage.frames), sorted(filter(None, lineage.cells.name))) == (1, ["EMS", "P2"])


def test_a_configuration_has_default_sizes_and_an_end(tmp_path):
    acetree(tmp_path)
    (tmp_path / "worm.xml").write_text('<embryo><nuclei file="worm-edit.zip"/><end index="1"/></embryo>')
    for name, size, position in [("default", None, [0.9, 1.8, 3]), ("given", "2,0.1,0.1", [1, 2, 6])]:
        embryodb.import_(tmp_path / "a", tmp_path / "worm.xml", name=name, voxel_size=size)
        lineage = embryodb.open(tmp_path / "a").lineage(name)
        assert (lineage.space, lineage.position.tolist()) == ("stated", [pytest.approx(position)])
