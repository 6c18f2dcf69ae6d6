from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from yaozarrs import validate_zarr_store

import embryodb
from embryodb.imaging import refining, warping
from embryodb.registration.transforms import Transform, fit_affine, fit_bspline
from embryodb.simulate import disguise, make_individual, make_species
from embryodb.simulate.images import render

SIZE = (3.0, 2.0, 2.0)


@pytest.fixture(scope="module")
def live():
    return make_individual(make_species(1, cells=120, founders=16), 1).lineage


def test_warping_equals_inverting_every_voxel(rng, in_memory, monkeypatch):
    monkeypatch.setattr(warping, "TILE", (7, 16, 9))
    pixels = ndimage.gaussian_filter(rng.random((12, 30, 25)), 1.5)
    image = in_memory(pixels, voxel_size=(2, 1, 1), origin=(5, -3, 0))
    points = rng.uniform(0, 25, (200, 3))
    transform = fit_bspline(points, points[:, [1, 0, 2]] * 1.2 + np.sin(points / 8), spacing=20)
    grid = warping.on_grid(image, (25, 30, 35), np.full(3, 1.1), np.array([3.0, 0, -2]))
    places = np.indices(grid.shape[2:]).reshape(3, -1).T * 1.1 + grid.offset
    voxels = (transform.apply_inverse(places[:, ::-1])[:, ::-1] - image.offset) / image.spacing
    edge = np.minimum(voxels, np.subtract(pixels.shape, 1) - voxels).min(axis=1)
    warped = warping.warp([image], {0: transform}, grid).volume().ravel()
    assert np.allclose(
        warped[edge > 0], ndimage.map_coordinates(pixels, voxels[edge > 0].T, order=1), atol=1e-3
    )
    assert not warped[edge < -0.6].any() and 0.3 < (edge > 0).mean() < 0.9


def test_refining_finds_a_warp_that_the_affine_misses(live, in_memory):
    bent = disguise(live, 3, frame=live.frame.max(), warp=0.08)
    truth = live.position[bent.source]
    views = []
    for seed, lineage in enumerate((bent.lineage, live)):
        drawn = render(lineage, seed=seed, voxel_size=SIZE)
        views.append(
            refining.View([in_memory(drawn.pixels, voxel_size=SIZE, origin=drawn.origin[::-1])], 0, 0)
        )
    affine = fit_affine(bent.lineage.position, truth)
    refined = refining.refine(*views, affine)
    before, after = (
        np.linalg.norm(one.apply(bent.lineage.position) - truth, axis=1).mean()
        for one in (affine, refined.transform)
    )
    print(before, after, refined.before, refined.after)
    assert after < 0.5 * before and refined.after > refined.before


def test_refining_flat_images(rng, in_memory):
    spots = ndimage.gaussian_filter((rng.random((120, 150)) < 0.006) * 1000.0, 3) + 1
    views = [
        refining.View([in_memory(one, voxel_size=(None, 1, 1))], 0, 0)
        for one in (spots[:, 2:], spots[:, :-2])
    ]
    moved = refining.refine(*views, Transform()).transform.apply(np.array([[70.0, 60, 0]]))
    assert np.allclose(moved, [[72, 60, 0]], atol=0.5)
