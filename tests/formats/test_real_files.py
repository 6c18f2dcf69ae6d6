"""Real files, against the counts that were made of them by other means."""

import csv
from xml.etree import ElementTree

import numpy as np
import pytest

from embryodb.formats import read_lineage
from tests.formats.samples import by_id, graph, note

# The nuclei, links and divisions that each file stores but an import leaves out.
LEFT_OUT = {
    "trackmate_xml/Celegans-5pc-17timepoints.xml": (0, 0, 0),
    "trackmate_xml/FakeTracks.xml": (13, 7, 0),
    "trackmate_xml/Ecoli_growth_on_agar_pad_with_fusions.xml": (0, 0, 0),
    "mamut_xml/test-mamut.xml": (0, 0, 0),
    "mastodon/tgmm-mini.mastodon": (0, 0, 0),
    "mastodon/Pm07.mastodon": (0, 0, 0),
    "mastodon/export.mastodon": (0, 0, 0),
    "geff/Ecoli_growth_on_agar_pad.geff": (0, 0, 0),
    "geff/graph_3d.zarr/tracks": (0, 0, 0),
    "geff/graph_labels_seg.zarr/tracks": (0, 0, 0),
    "ctc/Fluo-N2DL-HeLa_01_RES/res_track.txt": (0, 0, 0),
    "acetree/20241108_JIM767_25_L5-edit.zip": (295, 293, 0),
    "tgmm/XML_finalResult_lht": (0, 0, 0),
    "btrack/tracks.h5": (97, 97, 0),
}


@pytest.mark.parametrize("file", LEFT_OUT)
def test_counts(data, file):
    with (data / "formats/counts.csv").open(encoding="utf-8") as table:
        stored = next(row for row in csv.DictReader(table) if row["file"] == file)
    lineage = read_lineage(data / "formats" / file.removesuffix("/tracks"))
    earlier = [link[0] for link in graph(lineage)]
    found = len(lineage), len(earlier), (np.unique(earlier, return_counts=True)[1] > 1).sum()
    assert np.add(found, LEFT_OUT[file]).tolist() == [
        int(stored[key]) for key in ("nuclei", "links", "divisions")
    ]
    assert sum(note(lineage, words) for words in ("rejected", "polar", "dummy")) == LEFT_OUT[file][0]
    assert (0 if lineage.extra_links is None else len(lineage.extra_links)) == int(stored["merges"])
    assert len(lineage.frames) == int(stored["frames"])
    assert (lineage.space == "stated") == stored["space_unit"].startswith(("µm", "micro"))


def test_each_value_of_a_trackmate_file(data):
    path = data / "formats/trackmate_xml/Ecoli_growth_on_agar_pad_with_fusions.xml"
    lineage, tree = read_lineage(path), ElementTree.parse(path)
    assert graph(lineage) == {(e.get("SPOT_SOURCE_ID"), e.get("SPOT_TARGET_ID")) for e in tree.iter("Edge")}
    for key, values in {"POSITION_Y": lineage.position[:, 1], "AREA": lineage.features["AREA"]}.items():
        assert by_id(lineage, values) == {spot.get("ID"): float(spot.get(key)) for spot in tree.iter("Spot")}


def test_the_same_bacteria_from_two_formats(data):
    xml = read_lineage(data / "formats/trackmate_xml/Ecoli_growth_on_agar_pad_with_fusions.xml")
    geff = read_lineage(data / "formats/geff/Ecoli_growth_on_agar_pad.geff")
    assert by_id(xml, xml.position) == by_id(geff, geff.position)
    assert by_id(xml, xml.time) == by_id(geff, geff.time)
    assert graph(geff) < graph(xml)


def test_ascidian_volumes_names_and_fates(data):
    lineage = read_lineage(data / "lineage/phallusia_astec/Pm02.mastodon")
    assert lineage.volume[lineage.frame == 1].sum() == pytest.approx(47e6, rel=0.01)
    assert "b7.0014*" in lineage.cells.name
    assert "unknown" not in lineage.cells.name
    assert "Germ Line" in lineage.features["fates1"].to_pylist()


def test_a_folder_of_nuclei_files(data):
    lineage = read_lineage(data / "lineage/celegans_wormguides")
    assert [len(lineage.rows_at(frame)) for frame in (1, 200, 360)] == [4, 360, 580]
