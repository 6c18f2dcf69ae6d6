import gzip
import re

import pytest

import embryodb
from embryodb.core.errors import EmbryoDBError
from embryodb.formats import read_lineage
from embryodb.formats.tracks.incoming import name_founders
from tests.formats.samples import TRACKMATE, by_id, graph, names, note, trackmate


def test_filters_links_names_units_and_features(tmp_path):
    lineage = read_lineage(trackmate(tmp_path))
    assert names(lineage) == {"1": "AB.é", "2": None, "3": "AB.p", "7": None}
    assert graph(lineage) == {("1", "2"), ("1", "3")}
    assert (note(lineage, "spot filters"), note(lineage, "track filters")) == (1, 2)
    assert by_id(lineage, lineage.position)["7"] == [7, 2, 3]
    assert (lineage.space, lineage.time_calibrated, lineage.times.tolist()) == ("stated", True, [0, 1])
    features = {key: by_id(lineage, values)["3"] for key, values in lineage.features.items()}
    assert features == {"RADIUS": 0.5, "COUNT": 3, "TRACK_NAME": "AB", "LINK_COST": 3.5}
    assert isinstance(features["COUNT"], int)


def test_a_track_name_does_not_replace_a_given_name(tmp_path):
    assert names(name_founders(read_lineage(trackmate(tmp_path)), "track_name"))["1"] == "AB.é"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("UTF-8", "UTF-16").encode("utf-16"),
        lambda text: text.replace("UTF-8", "ISO-8859-1").encode("latin-1"),
        lambda text: text.replace('"', "'").encode(),
        lambda text: re.sub(r' FRAME="\d"', "", text).encode(),
    ],
)
def test_other_ways_to_save_it(tmp_path, save):
    (tmp_path / "other").write_bytes(save(TRACKMATE))
    clean, other = read_lineage(trackmate(tmp_path)), read_lineage(tmp_path / "other")
    assert (names(other), graph(other), other.frame.tolist()) == (
        names(clean),
        graph(clean),
        clean.frame.tolist(),
    )


def test_pixels_and_frames_are_not_calibrated(tmp_path):
    lineage = read_lineage(
        trackmate(tmp_path, TRACKMATE.replace('"nm"', '"pixels"').replace('"sec"', '"frames"'))
    )
    assert (lineage.space, lineage.time_calibrated, lineage.position[0, 0]) == ("unknown", False, 1000)


def test_scores_of_links_are_not_probabilities(tmp_path):
    lineage = read_lineage(trackmate(tmp_path, TRACKMATE.replace("LINK_COST", "PROBABILITY")))
    assert (lineage.link_probability, by_id(lineage, lineage.features["PROBABILITY"])["3"]) == (None, 3.5)


def test_spots_without_tracks(tmp_path):
    lineage = read_lineage(
        trackmate(tmp_path, re.sub("<AllTracks>.*</FilteredTracks>", "", TRACKMATE, flags=re.S))
    )
    assert (len(lineage), graph(lineage)) == (6, set())


def test_the_simple_format(tmp_path):
    rows = [f'<detection t="{t}" x="{t}" y="1" z="0" />' for t in (3, 0, 1)]
    text = f"""<Tracks nTracks="2" spaceUnits="um" frameInterval="2" timeUnits="min">
        <particle>{rows[0]}{rows[1]}</particle><particle>{rows[2]}</particle></Tracks>"""
    lineage = read_lineage(trackmate(tmp_path, text))
    assert (graph(lineage), lineage.times.tolist()) == ({("1", "0")}, [0, 2, 6])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TRACKMATE[:900], f"cut short at line {len(TRACKMATE[:900].splitlines())}"),
        (TRACKMATE[: TRACKMATE.index("<AllTracks>")], "cut short"),
        (TRACKMATE.replace('TARGET_ID="2"', 'TARGET_ID="88"'), "spot 88"),
        (TRACKMATE.replace('<Spot ID="7"', '<Spot ID="1"'), "duplicate id 1"),
        (TRACKMATE.replace('X="1000"', 'X="1,5"'), "POSITION_X of spot number 1 is '1,5'"),
        (TRACKMATE.replace(' POSITION_X="1000"', ""), "spot number 1 has no POSITION_X"),
        (TRACKMATE.replace('VISIBILITY="1"', 'VISIBILITY="0"'), "reject every spot"),
        (TRACKMATE.replace("<TrackMate ", "<!DOCTYPE TrackMate><TrackMate "), "DOCTYPE"),
        ("<TrackMate><Model/></TrackMate>", "no spots"),
    ],
    ids=lambda value: value[:12],
)
def test_faults_are_named(tmp_path, text, cause):
    with pytest.raises(EmbryoDBError, match=f"tracks.xml.*{cause}"):
        read_lineage(trackmate(tmp_path, text))


@pytest.mark.parametrize("quote", ['"', "'"])  # the second takes the full parser
def test_outlines_are_scaled_with_the_spots_and_return_on_export(tmp_path, quote):
    spot = '<Spot ID="{0}" FRAME="0" POSITION_X="{0}" POSITION_Y="0" POSITION_Z="0"'.format
    spots = f'{spot(1)} ROI_N_POINTS="3">-1 0 1 0.5\n0 2</Spot>{spot(2)} />'
    text = f'<TrackMate><Model spatialunits="pixel"><AllSpots>{spots}</AllSpots></Model></TrackMate>'
    atlas = tmp_path / "a.atlas"
    embryodb.import_(atlas, trackmate(tmp_path, text.replace('"', quote)), voxel_size=(4, 2))
    back = read_lineage(embryodb.export(atlas, "tracks", tmp_path / "out.xml").path)
    assert by_id(back, back.features["outline"]) == {"1": [-2, 0, 2, 2, 0, 8], "2": None}
    assert "'-2 0 2 2 0 8" in embryodb.export(atlas, "tracks", tmp_path / "out.csv").path.read_text()
    assert embryodb.export(atlas, "tracks", tmp_path / "out.geff").left_out == []
