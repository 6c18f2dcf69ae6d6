"""glTF out and back, with trimesh as an independent reader and writer."""

import json
import shutil

import numpy as np
import pytest
import trimesh

import embryodb
from embryodb import EmbryoDBError
from embryodb.formats import gltf
from embryodb.viewer import palettes
from embryodb.viewer.meshes import frame_meshes
from tests.toys import assert_valid, files_of, rows


def edited(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
    return path


@pytest.mark.parametrize("suffix", [".glb", ".gltf"])
def test_objects_have_names_places_and_colours(study, tmp_path, suffix):
    path = embryodb.export(study, "canonical", tmp_path / f"out{suffix}", gene=["gene1"]).path
    query = """SELECT name, x, z, -y, state FROM expression_states JOIN nuclei USING (specimen, cell, frame)
        JOIN cells USING (specimen, cell) WHERE specimen = 'canonical' AND gene = 'gene1'
        QUALIFY frame = max(frame) OVER ()"""
    expected, scene = rows(study, query), trimesh.load(path)
    ours = {mesh.name: mesh for mesh in gltf.read(path)}
    assert len(scene.geometry) == len(expected) and {row[-1] for row in expected} == {0, 1}
    for name, *place, state in expected:
        matrix, geometry = scene.graph[name]
        np.testing.assert_allclose(matrix[:3, 3], place, atol=0.05)
        assert scene.geometry[geometry].volume > 0
        assert (ours[name].colour, ours[name].properties["cell_name"]) == (palettes.GENES[state], name)


def test_masks_are_meshed_and_unnamed_nuclei_find_their_way_back(study, tmp_path):
    atlas = shutil.copytree(study, tmp_path / "copy.atlas")
    path = embryodb.export(atlas, "stack", tmp_path / "stack.glb").path
    assert [trimesh.Trimesh(mesh.vertices, mesh.faces).volume for mesh in gltf.read(path)] == pytest.approx(
        [48, 48], rel=0.1
    )
    assert embryodb.import_meshes(atlas, "stack", path).nuclei == 2


def test_edits_come_back_and_go_out_again(toy_atlas, tmp_path):
    def edit(document):
        nodes = {node["name"]: node for node in document["nodes"]}
        nodes["Aa"] |= {
            "scale": [-2, 2, 2],
            "rotation": [0, 1, 0, 0],
            "translation": [1, 3, -2],
            "name": "Aa.001",
        }
        nodes["B"]["name"] = "<b>shell"
        for node in nodes.values():
            node.pop("extras", None)

    path = embryodb.export(toy_atlas, "a", tmp_path / "out.gltf", time="1h").path
    before = {mesh.name: trimesh.Trimesh(mesh.vertices, mesh.faces) for mesh in gltf.read(path)}
    report = embryodb.import_meshes(toy_atlas, "a", edited(path, edit))
    assert (report.frame, report.nuclei, report.scenery) == (2, 2, ["<b>shell"])
    assert_valid(toy_atlas)
    again = gltf.read(embryodb.export(toy_atlas, "a", tmp_path / "again.glb", time=60).path)
    after = {mesh.name: trimesh.Trimesh(mesh.vertices, mesh.faces) for mesh in again}
    assert set(after) == {"Aa", "Ap", "B", "<b>shell"}
    assert after["Aa"].volume == pytest.approx(8 * before["Aa"].volume, rel=1e-4)
    np.testing.assert_allclose(after["Aa"].center_mass, [1, 2, 3], atol=0.01)
    with pytest.raises(EmbryoDBError, match="exported from a"):
        embryodb.import_meshes(toy_atlas, "b", path)


def test_another_programs_scene_needs_a_time(toy_atlas, tmp_path):
    scene = trimesh.Scene()
    scene.add_geometry(trimesh.creation.box((1, 2, 3)), node_name="Ap")
    scene.export(path := tmp_path / "box.gltf")  # with its data in files beside it
    with pytest.raises(EmbryoDBError, match="Give --time"):
        embryodb.import_meshes(toy_atlas, "a", path)
    embryodb.import_meshes(toy_atlas, "a", path, time="2h")
    atlas = embryodb.open(toy_atlas)
    [(row, mesh)] = frame_meshes(atlas.snapshot, "a", atlas.lineage("a"), 4, 1000)[0].items()
    assert atlas.lineage("a").nucleus[row] == 18 and np.ptp(mesh.vertices, axis=0).tolist() == [1, 3, 2]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda file: file["buffers"][0].update(uri="../elsewhere.bin"), "not in its folder"),
        (lambda file: file.update(extensionsRequired=["KHR_draco_mesh_compression"]), "without compression"),
        (lambda file: file["nodes"][1].update(children=[0]), "two parents"),
        (lambda file: file["nodes"][1].update(scale=[1e300, 1, 1]), "not finite"),
        (lambda file: file["accessors"][0].update(count=3), "missing"),
        (lambda file: file["accessors"][0].update(count=10**6), "cannot be read"),
        (lambda file: file["accessors"][0].update(count=10**12), "Decimate"),
        (lambda file: file["bufferViews"][0].update(byteOffset=-64), "cannot be read"),
        (lambda file: file["scenes"][0].clear(), "no triangles"),
        (lambda file: file.clear(), "cannot be read"),
    ],
)
def test_a_bad_file_gets_a_message_and_changes_nothing(toy_atlas, tmp_path, change, words):
    path, before = embryodb.export(toy_atlas, "a", tmp_path / "out.gltf").path, files_of(toy_atlas)
    with pytest.raises(EmbryoDBError, match=f"out.gltf.*{words}"):
        embryodb.import_meshes(toy_atlas, "a", edited(path, change))
    assert files_of(toy_atlas) == before
