"""TrackMate's and Mastodon's tables of spots and links."""

import pytest

from embryodb.core.errors import EmbryoDBError
from embryodb.formats import read_lineage
from tests.tables.samples import EDGES, SPOTS, by_id, names, parents, positions


def test_trackmate(save):
    save(EDGES, "a_edges.csv")
    lineage = read_lineage(save(SPOTS, "a_spots.csv"))
    assert parents(lineage) == {"12": "11", "13": "12", "14": "12"}
    assert names(lineage) == {"11": "AB", "12": "AB", "13": None, "14": None}
    assert (positions(lineage)["14"], lineage.times.tolist()) == ([3, 0, 0], [0, 1.5, 3])
    assert by_id(lineage, lineage.features["LINK_COST"].to_pylist()) == {
        "11": None,
        "12": 0.1,
        "13": 0.2,
        "14": 0.3,
    }
    assert set(lineage.features["radius"].to_pylist()) == {0.5}
    assert lineage.notes["spots were left out: a filter hides them"] == 1
    assert lineage.notes["links of hidden spots were left out"] == 1


def test_without_links_no_division_is_invented(save):
    lineage = read_lineage(save(SPOTS))
    assert parents(lineage) == {"12": "11"}
    assert any("--links" in note for note in lineage.notes)


def test_a_link_to_no_spot_is_named(save):
    edges = save(EDGES + "e,14,99,1\n", "edges.csv")
    with pytest.raises(EmbryoDBError, match=r"edges\.csv, line 7: '99'.*is no spot"):
        read_lineage(save(SPOTS, "spots.csv"))
    with pytest.raises(EmbryoDBError, match="has no spots"):
        read_lineage(edges)


def test_mastodon(save):
    save(
        "Label,ID,Link target IDs,Link target IDs\n,,Source spot id,Target spot id\n0 ? 1,0,0.0,1.0\n",
        "T-Link.csv",
    )
    spots = "Label,ID,Spot frame,Spot position,Spot position,Spot position,fate\n,, ,X,Y,Z,gut\n"
    spots += ",,,(pixel),(pixel),(pixel),\n0,0,4,1,2,3,0\nE,1,6,4,5,6,1\n"
    lineage = read_lineage(save(spots, "T-Spot.csv"))
    assert (parents(lineage), names(lineage)["0"], positions(lineage)["1"]) == ({"1": "0"}, "E", [4, 5, 6])
    assert (lineage.space, lineage.features["fate gut"].to_pylist()) == ("unknown", [0, 1])
