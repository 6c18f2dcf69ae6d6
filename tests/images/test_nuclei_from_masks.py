from collections import Counter

import numpy as np
import pytest
from scipy import ndimage

from embryodb.core.errors import EmbryoDBError
from embryodb.measure import cells as neighbours
from embryodb.measure.cells import grow
from embryodb.measure.channels import assign_channels
from embryodb.measure.nuclei import measure_movie
from embryodb.simulate import make_individual, make_species
from embryodb.simulate.images import render


@pytest.fixture(scope="module")
def embryo():
    lineage = make_individual(make_species(0, cells=60, founders=8), 0).lineage
    return lineage, np.random.default_rng(0).random(len(lineage)) < 0.3


def measured(in_memory, drawn, *, cells=False, **options):
    image, *masks = (
        in_memory(one, voxel_size=drawn.voxel_size) for one in (drawn.pixels, drawn.nuclei, drawn.cells)
    )
    return measure_movie(image, masks[0], masks[1] if cells else None, {"g": 1}, **options)


def test_faces_equal_a_walk_over_voxels(rng):
    cells, faces = rng.integers(0, 4, (5, 6, 7)), Counter()
    for axis in range(3):
        for line in np.moveaxis(cells, axis, -1).reshape(-1, cells.shape[axis]).tolist():
            for at, first in enumerate(line):
                second = next(filter(None, line[at + 1 : at + 3]), 0)
                if first and second and first != second:
                    faces[min(first, second), max(first, second), axis] += 1
    pairs, areas = neighbours.contact_areas([neighbours.count_faces(cells, cells.shape)], np.array([3, 2, 1]))
    assert pairs.tolist() == [[1, 2], [1, 3], [2, 3]]
    assert np.allclose(
        areas,
        [np.hypot.reduce([faces[a, b, 0] * 2, faces[a, b, 1] * 3, faces[a, b, 2] * 6]) for a, b in pairs],
    )


@pytest.mark.parametrize("normal", [(0, 0, 1), (1, 1, 1), (2, -1, 0.3)])
def test_a_contact_has_its_area_however_it_lies(normal):
    spacing = np.array([1.0, 0.5, 0.5])
    points = (np.moveaxis(np.indices((44, 88, 88)), 0, -1) - (21.3, 43.4, 43.6)) * spacing
    halves = np.where(np.linalg.norm(points, axis=-1) < 20, 1 + (points @ normal > 0), 0)
    _, areas = neighbours.contact_areas([neighbours.count_faces(halves, halves.shape)], spacing)
    assert areas == pytest.approx([np.pi * 400], rel=0.04)


def test_growth_is_near_the_exact_one(embryo):
    drawn = render(embryo[0], voxel_size=(2, 0.7, 0.7))
    distance, nearest = ndimage.distance_transform_edt(
        drawn.nuclei == 0, drawn.voxel_size, return_indices=True
    )
    exact = np.where(distance <= 9, drawn.nuclei[tuple(nearest)], 0)
    grown = grow(drawn.nuclei, np.array(drawn.voxel_size), 9)
    assert (grown == exact)[(exact > 0) & (grown > 0)].mean() > 0.9
    assert np.count_nonzero(grown) == pytest.approx(np.count_nonzero(exact), rel=0.1)
    assert np.array_equal(grown[drawn.nuclei > 0], drawn.nuclei[drawn.nuclei > 0])


@pytest.mark.parametrize(("cytoplasmic", "region"), [(True, "grown"), (False, "nucleus")])
def test_a_gene_is_measured_where_its_signal_is(embryo, in_memory, cytoplasmic, region):
    lineage, on = embryo
    drawn = render(lineage, genes={"g": on}, cytoplasmic=cytoplasmic, voxel_size=(3, 2, 2))
    found = measured(in_memory, drawn)
    assert np.array_equal(found.genes["g"], measured(in_memory, drawn, region=region).genes["g"])
    assert found.genes["g"][on[drawn.rows]].min() > found.genes["g"][~on[drawn.rows]].max()
    assert np.median(np.abs(found.lineage.position + drawn.origin - lineage.position[drawn.rows])) < 0.2
    assert found.lineage.contacts is None
    with pytest.raises(EmbryoDBError, match="--cell-labels"):
        measured(in_memory, drawn, region="cell")


def test_blocks_change_nothing(embryo, in_memory, request):
    drawn = render(embryo[0], genes={"g": embryo[1]}, voxel_size=(4, 3, 3))
    options = [{"cells": True}, {"region": "grown"}]
    before = [measured(in_memory, drawn, **one) for one in options]
    request.getfixturevalue("small_blocks")
    after = [measured(in_memory, drawn, **one) for one in options]
    assert np.allclose(before[0].genes["g"], after[0].genes["g"])
    assert np.allclose(before[1].genes["g"], after[1].genes["g"])
    assert np.allclose(before[0].lineage.position, after[0].lineage.position)
    assert np.array_equal(before[0].lineage.contacts.rows, after[0].lineage.contacts.rows)
    assert np.allclose(before[0].lineage.contacts.area, after[0].lineage.contacts.area)


def test_cells_are_found_by_overlap_not_by_label(in_memory):
    cells = np.repeat([[7, 5, 9, 0]], 4, axis=1).repeat(3, axis=0)
    nuclei = np.zeros_like(cells)
    nuclei[1] = [0, 1, 1, 0, 3, 0, 2, 2, 2, 0, 0, 0, 0, 4, 0, 0]
    image = in_memory(cells * 10.0, voxel_size=(None, 2, 1))
    found = measure_movie(image, in_memory(nuclei), in_memory(cells), {"g": 0})
    assert found.lineage.features["cell_label"].to_pylist() == [7, 5, 5, None]
    assert found.lineage.features["cell_volume"].to_pylist() == [24, 24, 24, None]
    assert np.array_equal(found.genes["g"], [70, 50, 50, np.nan], equal_nan=True)
    assert (found.lineage.contacts.rows.tolist(), found.lineage.contacts.area.tolist()) == ([[1, 0]], [6])
    assert sorted(found.lineage.notes.values()) == [1, 1, 1, 4]


@pytest.mark.parametrize(
    ("names", "nuclei", "genes", "expected"),
    [
        ("0 1", None, ["g=1"], (0, {"g": 1})),
        ("0 1", None, ["g=0"], (1, {"g": 0})),
        ("0 1", "1", ["g"], (1, {"g": 0})),
        ("GFP Hoechst", None, ["g"], (1, {"g": 0})),
        ("405 488 Pax6", None, ["pax6", "otx = 488"], (0, {"pax6": 2, "otx": 1})),
        ("0", None, ["g"], (0, {"g": 0})),
        ("0 1", None, ["g"], None),
        ("0 1", "1", ["g=2"], None),
        ("0 1", None, ["g=0", "G=1"], None),
        ("DAPI pax6", None, ["pax6", "otx"], None),
    ],
)
def test_channels(names, nuclei, genes, expected):
    if expected:
        assert assign_channels(names.split(), nuclei, genes) == expected
    else:
        with pytest.raises(EmbryoDBError, match="--gene"):
            assign_channels(names.split(), nuclei, genes)
