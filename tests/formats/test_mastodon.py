import zipfile

import numpy as np
import pytest

import embryodb
from embryodb.core.errors import EmbryoDBError
from embryodb.formats import files, read_lineage
from embryodb.formats.tracks.incoming import name_founders
from tests.formats.samples import by_id, graph, mastodon, mastodon_members, names, note, zipped


def test_graph_labels_tags_and_features(tmp_path):
    lineage = read_lineage(mastodon(tmp_path))
    assert graph(lineage) == {("0", "1"), ("0", "2")}
    assert names(lineage) == {"0": None, "1": "a7.0003*", "2": None, "3": None}
    assert by_id(lineage, lineage.frame) == {"0": 4, "1": 5, "2": 6, "3": 4}
    assert by_id(lineage, lineage.position)["3"] == [3000, 2000, 3000]
    assert lineage.volume == pytest.approx(4 / 3 * np.pi * 1000 * 2000 * 4000)
    assert by_id(lineage, lineage.features["Founders"]) == {"0": "A", "1": "A", "2": "A", "3": "D"}
    assert by_id(lineage, lineage.features["quick_mean_ch1"]) == {"0": None, "1": None, "2": 7.5, "3": None}
    assert not lineage.time_calibrated


def test_a_tag_set_names_the_founders(tmp_path):
    lineage = read_lineage(mastodon(tmp_path))
    assert names(name_founders(lineage, "founders")) == {"0": "A", "1": "a7.0003*", "2": None, "3": "D"}
    with pytest.raises(EmbryoDBError, match="Choose from: founders"):
        name_founders(lineage, "tissue")


def test_a_tag_on_two_founders_names_neither(tmp_path):
    members = mastodon_members(last=1)
    named = name_founders(read_lineage(zipped(tmp_path / "a.mastodon", members)), "Founders")
    assert (names(named)["0"], names(named)["3"], note(named, "no founder")) == (None, None, 1)


def test_tags_of_links_are_kept_where_they_say_more_than_those_of_spots(tmp_path):
    assert "link_Founders" not in read_lineage(mastodon(tmp_path)).features
    lineage = read_lineage(zipped(tmp_path / "a.mastodon", mastodon_members(link=2)))
    assert by_id(lineage, lineage.features["link_Founders"]) == {"0": None, "1": None, "2": "D", "3": None}


def test_an_unpacked_project(tmp_path):
    with zipfile.ZipFile(mastodon(tmp_path)) as archive:
        archive.extractall(tmp_path / "unpacked")
    assert "quick_mean_ch1" in read_lineage(tmp_path / "unpacked").features


def test_faults_are_named(tmp_path):
    path, members = mastodon(tmp_path), mastodon_members()
    for content, cause in ((path.read_bytes()[:300], "cut short"), (b"id,x\n1,2\n", "no zip")):
        path.write_bytes(content)
        with pytest.raises(EmbryoDBError, match=f"project.mastodon.*{cause}"):
            read_lineage(path)
    with pytest.raises(EmbryoDBError, match=r"project\.mastodon.*end too early"):
        read_lineage(zipped(path, members | {"model.raw": members["model.raw"][:200]}))


def test_a_zip_that_unpacks_to_too_much_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "ALWAYS_READ", 1000)
    with zipfile.ZipFile(tmp_path / "a.mastodon", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.raw", bytes(10**6))
    with pytest.raises(EmbryoDBError, match="unpack to 1,000,000"):
        read_lineage(tmp_path / "a.mastodon")


def dataset(unit, size, sides):
    affine = " ".join(map(str, np.diag([*sides, 0])[:3].ravel()))
    return (
        f"<SpimData><ViewSetups><ViewSetup><id>0</id><voxelSize><unit>{unit}</unit><size>{size}</size></voxelSize>"
        f'</ViewSetup></ViewSetups><ViewRegistration setup="0"><ViewTransform><affine>{affine}</affine>'
        "</ViewTransform></ViewRegistration></SpimData>"
    )


@pytest.mark.parametrize(
    ("unit", "size", "sides", "given", "position"),
    [
        ("µm", "0.4 0.4 2", (1, 1, 5), None, [1.2, 0.8, 1.2]),  # BigStitcher's: the finest side is 1
        ("µm", "0.4 0.4 2", (0.4, 0.4, 2), None, [3, 2, 3]),
        ("nm", "500 500 2000", (1, 1, 1), None, [1.5, 1, 6]),
        ("pixel", "1 1 5", (1, 1, 5), None, [1.2, 0.8, 1.2]),
        ("pixel", "1 1 5", (1, 1, 5), "2,0.4,0.4", [1.2, 0.8, 1.2]),
    ],
)
def test_global_coordinates_are_scaled_once(tmp_path, unit, size, sides, given, position):
    project = f"<MamutProject><SpaceUnits>{unit}</SpaceUnits></MamutProject>"
    members = mastodon_members() | {"project.xml": project, "dataset.xml.backup": dataset(unit, size, sides)}
    embryodb.import_(tmp_path / "a", zipped(tmp_path / "p.mastodon", members), voxel_size=given)
    if unit == "pixel" and not given:  # the voxel size may come later
        embryodb.annotate(tmp_path / "a", "p", voxel_size="2,0.4,0.4")
    lineage = embryodb.open(tmp_path / "a").lineage("p")
    assert by_id(lineage, lineage.position)["3"] == pytest.approx(position)
