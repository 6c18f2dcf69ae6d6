"""The layout, variances, meshes and ellipsoids, each against a plainer way."""

import numpy as np
import pytest
import trimesh

import embryodb
from embryodb.core.indexing import build_lineage
from embryodb.store.matches import read_variation
from embryodb.viewer import content, tree
from embryodb.viewer.meshes import label_meshes, sphere
from embryodb.viewer.slices import greys
from tests.toys import add, random_links, rows, toy


@pytest.mark.parametrize("seed", range(4))
def test_layout_and_founders_follow_a_plain_walk(seed):
    cells = build_lineage(**random_links(seed)).cells
    leaves = [cell for cell in range(len(cells)) if not cells.children(cell)]

    def place(cell):
        below = cells.children(cell)
        return (place(below[0]) + place(below[-1])) / 2 if below else leaves.index(cell)

    def founder(cell, depth):
        return cell if cells.generation[cell] <= depth else founder(cells.parent[cell], depth)

    assert tree.tree_layout(cells).tolist() == [place(cell) for cell in range(len(cells))]
    for depth in tree.DEPTHS:
        assert tree.founder_of(cells, depth).tolist() == [founder(cell, depth) for cell in range(len(cells))]


def test_a_clone_has_its_founders_colour_and_earlier_cells_have_none():
    cells = toy().cells
    colours = dict(zip(cells.name, tree.founder_colours(cells, 1), strict=True))
    assert colours["A"] == colours["B"] == -1
    assert colours["Aa"] == colours["Aa3"] != colours["Ap"]


@pytest.mark.parametrize("depth", [0, 1])
def test_charts_agree_with_the_macros(study, depth):
    snapshot = embryodb.open(study).snapshot
    lineage = embryodb.open(study).lineage("canonical")
    founders, time = np.flatnonzero(lineage.cells.generation <= depth).tolist(), lineage.times[-2]
    gene = content.gene_content(snapshot, "canonical", lineage, "gene1", inferred=True)
    for call, ours in {
        "lineage_variance('canonical'": content.variances(lineage, lineage.position),
        "expression_variance('canonical', 'gene1'": gene["variance"],
    }.items():
        [theirs] = rows(study, f'SELECT within, "between" FROM {call}, {time}, founders := {founders})')
        assert [series[-2] for series in ours[depth]] == pytest.approx(theirs)


def test_stereotypy_and_ellipsoids_agree_with_the_tables(study):
    snapshot, lineage = embryodb.open(study).snapshot, embryodb.open(study).lineage("canonical")
    covariance = read_variation(snapshot, "canonical", lineage)["covariance"]
    theirs = rows(study, "SELECT sqrt(position_variance) FROM stereotypy('canonical') WHERE level = 'cell'")
    ours = content.stereotypy(snapshot, "canonical", lineage, covariance)["spread"]
    np.testing.assert_allclose(ours, np.array(theirs, float)[:, 0], rtol=1e-4)
    round_ = np.array([[[4, 1, 0], [1, 3, -1], [0, -1, 2.0]], np.full((3, 3), np.nan)])
    axes, unknown = content.ellipsoid_axes(round_)
    np.testing.assert_allclose(axes.T @ axes, round_[0], atol=1e-9)
    assert np.linalg.det(axes) > 0 and not unknown.any()


@pytest.mark.parametrize("steps", [5, 24])
def test_meshes_are_closed_outward_and_where_their_labels_are(steps):
    spacing = np.array([2, 0.5, 0.5])
    points = np.moveaxis(np.indices((14, 60, 50)), 0, -1) * spacing
    labels = np.zeros(points.shape[:3], np.uint32)
    labels[np.linalg.norm(points - (12, 10, 14), axis=-1) < 7] = 4_000_000_000
    labels[:3, 50:, :12] = 3  # at the border
    labels[13, 0, 0] = 9
    meshes = {
        label: trimesh.Trimesh(*mesh, process=False) for label, *mesh in label_meshes(labels, spacing, steps)
    }
    assert list(meshes) == [3, 9, 4_000_000_000]
    for label, mesh in meshes.items():
        assert mesh.is_watertight
        assert mesh.volume == pytest.approx((labels == label).sum() * spacing.prod(), rel=0.2)
        np.testing.assert_allclose(mesh.center_mass[::-1], points[labels == label].mean(axis=0), atol=0.3)
    assert trimesh.Trimesh(*sphere()).volume == pytest.approx(4 / 3 * np.pi, rel=0.05)


def test_a_flat_label_is_a_slab_on_its_image():
    labels = np.zeros((1, 30, 30), np.uint8)
    labels[0, 5:15, 10:28] = 1
    [(_, vertices, _)] = label_meshes(labels, np.array([50.0, 1, 1]), 12)
    np.testing.assert_allclose(
        [vertices.min(axis=0), vertices.max(axis=0)], [[9.5, 4.5, 0], [27.5, 14.5, 0]], atol=0.9
    )


def test_a_mesh_is_no_finer_than_its_voxels():
    ball = (np.linalg.norm(np.indices((9, 9, 9)) - 4, axis=0) < 3).astype(np.uint8)
    [(_, vertices, _)] = label_meshes(ball, np.ones(3), 24)
    assert 150 < len(vertices) < 400


def test_the_large_nuclei_of_the_first_frame_fit_in_the_picture_and_a_stray_one_need_not(tmp_path):
    late = np.random.default_rng(0).uniform(-10, 10, (5000, 3)) * (1, 0.5, 0.3)
    position = np.vstack([[(-9, 0, 0), (9, 0, 0)], late, [(900, 0, 0)]])
    add(tmp_path / "a.atlas", "a", build_lineage(frame=np.arange(len(position)) > 1, position=position))
    shown = content.SpecimenContent(embryodb.open(tmp_path / "a.atlas").snapshot, "a", {})
    radius = shown.files["frame-0"]()["radius"].values[0]
    assert radius > 5 and shown.files["specimen"]()["pose"]["size"][0] == pytest.approx(
        18 + 2 * radius, rel=0.01
    )


def test_slices_lose_no_more_than_their_noise():
    ramp = np.linspace(0, 1000, 20_000).reshape(2, 100, 100)
    assert len(np.unique(greys(ramp))) == 256
    noisy = ramp + np.random.default_rng(0).normal(0, 20, ramp.shape)
    shown = greys(noisy).ravel()
    assert len(np.unique(shown)) < 70
    assert np.corrcoef(shown, noisy.ravel())[0, 1] > np.corrcoef(ramp.ravel(), noisy.ravel())[0, 1] ** 0.2
