"""The Cell Tracking Challenge, ASTEC, TGMM and btrack."""

import h5py
import pytest

from embryodb.core.errors import EmbryoDBError
from embryodb.formats import ReadOptions, read_lineage
from tests.formats.samples import astec, btrack, by_id, ctc, graph, names, note, tgmm


def test_ctc_only_children_continue_their_cell(tmp_path):
    lineage = read_lineage(ctc(tmp_path))
    assert graph(lineage) == {("0:1", "2:7"), ("2:7", "3:2"), ("2:7", "3:3"), ("2:7", "3:4")}
    assert (len(lineage.cells), lineage.space) == (4, "unknown")
    assert by_id(lineage, lineage.position)["2:7"] == [14.5, 5, 1.5]
    assert (lineage.volume.tolist(), lineage.label.tolist()) == ([4] * 5, [1, 7, 2, 3, 4])


def test_ctc_later_masks_need_not_be_there(tmp_path):
    (ctc(tmp_path) / "TRA/man_track003.tif").unlink()
    lineage = read_lineage(tmp_path / "01_GT", ReadOptions(until_frame=2))
    assert (len(lineage), lineage.notes) == (2, {})


@pytest.mark.parametrize(
    ("file", "end", "cause"),
    [
        ("man_track.txt", -5, r"man_track\.txt: line 5"),
        ("man_track.txt", -8, r"man_track003\.tif has label 4"),
        ("man_track002.tif", 400, r"man_track002\.tif cannot be read"),
        ("man_track002.tif", None, "mask of frame 2 is missing"),
    ],
)
def test_ctc_faults_are_named(tmp_path, file, end, cause):
    path = ctc(tmp_path) / "TRA" / file
    path.write_bytes(path.read_bytes()[:end]) if end else path.unlink()
    with pytest.raises(EmbryoDBError, match=cause):
        read_lineage(path.parent)


@pytest.mark.parametrize("base", [1000, 10_000, 100_000])
def test_astec(tmp_path, base):
    lineage = read_lineage(astec(tmp_path, base))
    mother, first, second = (str(id) for id in (base + 2, 2 * base + 2, 2 * base + 3))
    assert graph(lineage) == {(mother, first), (mother, second)}
    assert names(lineage) == {mother: "a7.0005*", first: "a8.0009*", second: None}
    assert (lineage.frames.tolist(), by_id(lineage, lineage.position)[first]) == ([1, 2], [7.5, 8, 9])
    assert by_id(lineage, lineage.volume)[first] == 60
    assert (sorted(lineage.contacts.rows[0]), lineage.contacts.area.tolist()) == ([1, 2], [11])
    features = {key: by_id(lineage, values) for key, values in lineage.features.items()}
    assert features["fate"][mother] == "Endoderm; 1st Lineage, Notochord"
    assert (features["outer_surface"][first], features["cell_compactness"][second]) == (70, 0.25)
    assert [note(lineage, words) for words in ("background", "barycentre", "principal_values")] == [1, 1, 1]


def test_astec_text_is_not_code(tmp_path):
    path = astec(tmp_path)
    path.write_text(path.read_text().replace(">100<", ">10 * 10<"))
    with pytest.raises(EmbryoDBError, match=r"volume of cell 10002 cannot be '10 \* 10'"):
        read_lineage(path)


def test_tgmm(tmp_path):
    lineage = read_lineage(tgmm(tmp_path))
    assert graph(lineage) == {("8:0", "9:0"), ("8:0", "9:1")}
    assert by_id(lineage, lineage.position) == {
        "8:0": [1, 2, 3],
        "9:0": [7, 8, 9],
        "9:1": [4, 5, 6],
        "9:2": [9] * 3,
    }
    assert [lineage.features[f"cov_{axis}{axis}"][0].as_py() for axis in "xyz"] == [4, 1, 0.25]
    assert (note(lineage, "without a position"), note(lineage, "5 times")) == (1, 4)


def test_tgmm_a_missing_frame_is_named(tmp_path):
    folder = tgmm(tmp_path)
    (folder / "GMEMfinalResult_frame0009.xml").rename(folder / "GMEMfinalResult_frame0010.xml")
    with pytest.raises(EmbryoDBError, match=r"frame0010\.xml: frame 9 has no nucleus"):
        read_lineage(folder)


def test_btrack(tmp_path):
    lineage = read_lineage(btrack(tmp_path))
    assert graph(lineage) == {("0", "1"), ("1", "2"), ("1", "3")}
    fates = by_id(lineage, lineage.cells.fate[lineage.cell])
    assert fates == {"0": "division", "1": "division", "2": "death", "3": "end", "4": "loss"}
    assert (by_id(lineage, lineage.features["area"])["3"], note(lineage, "dummy")) == (8, 1)


def test_btrack_two_kinds_of_object(tmp_path):
    with h5py.File(path := btrack(tmp_path), "a") as file:
        for group in ("objects", "tracks"):
            file.copy(f"{group}/obj_type_1", f"{group}/obj_type_2")
    lineage = read_lineage(path)
    assert graph(lineage) == {("0", "1"), ("1", "2"), ("1", "3"), ("5", "6"), ("6", "7"), ("6", "8")}
    assert by_id(lineage, lineage.features["object_type"])["5"] == "obj_type_2"


def test_btrack_reads_no_other_file(tmp_path):
    (tmp_path / "other").write_bytes(bytes(40))
    with h5py.File(path := btrack(tmp_path), "a") as file:
        file.create_dataset(
            "objects/obj_type_1/properties/x", (5,), "f8", external=[(tmp_path / "other", 0, 40)]
        )
    with pytest.raises(EmbryoDBError, match="another file"):
        read_lineage(path)
