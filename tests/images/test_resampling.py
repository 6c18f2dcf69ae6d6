import numpy as np
import pytest
import xarray as xr
from scipy import ndimage
from yaozarrs import validate_zarr_store

import embryodb
from embryodb import EmbryoDBError
from embryodb.atlas import transaction
from embryodb.registration import warping
from embryodb.registration.transforms import Transform, fit_affine, fit_bspline
from embryodb.simulate import disguise, fix, make_genes, make_individual, make_species
from embryodb.simulate.images import render
from embryodb.store.specimens import Specimen, write_lineage, write_specimen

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
            warping.View([in_memory(drawn.pixels, voxel_size=SIZE, origin=drawn.origin[::-1])], 0, 0)
        )
    affine = fit_affine(bent.lineage.position, truth)
    refined = warping.refine(*views, affine)
    before, after = (
        np.linalg.norm(one.apply(bent.lineage.position) - truth, axis=1).mean()
        for one in (affine, refined.transform)
    )
    assert after < 0.6 * before and refined.after > refined.before


def test_refining_flat_images(rng, in_memory):
    spots = ndimage.gaussian_filter((rng.random((120, 150)) < 0.006) * 1000.0, 3) + 1
    views = [
        warping.View([in_memory(one, voxel_size=(None, 1, 1))], 0, 0) for one in (spots[:, 2:], spots[:, :-2])
    ]
    moved = warping.refine(*views, Transform()).transform.apply(np.array([[70.0, 60, 0]]))
    assert np.allclose(moved, [[72, 60, 0]], atol=0.5)


@pytest.fixture
def stained(tmp_path):
    """An atlas with a live embryo, and another individual's two-channel stack with its masks."""
    species = make_species(2, cells=150, founders=16)
    live = make_individual(species, 1).lineage
    fixed = fix(make_individual(species, 2, genes=make_genes(species, 1, 2)), 0.9 * live.times[-1], 3)
    drawn = render(fixed.lineage, genes={"pax6": fixed.states["gene1"]}, voxel_size=SIZE)
    image, masks, _ = drawn.save(tmp_path / "stain")
    atlas = tmp_path / "a.atlas"
    with transaction(atlas, "import", {}, create=True) as run:
        write_specimen(run, Specimen("live", "live"))
        write_lineage(run, "live", live)
    embryodb.import_(atlas, image, labels=masks, fixed=True, gene=["pax6=1"])
    return atlas, fixed.true_name[drawn.rows], fixed.states["gene1"][drawn.rows]


def test_a_stack_with_masks_goes_through_register_and_express(stained):
    atlas, names, on = stained
    with pytest.raises(EmbryoDBError, match="not registered"):
        embryodb.resample(atlas, "stain", to="live")
    embryodb.register(atlas, "stain", to="live")
    embryodb.express(atlas, on="live")
    found = embryodb.open(atlas).sql(
        """SELECT n.label, c.name, e.probability
        FROM matches m JOIN nuclei n USING (specimen, cell)
        JOIN cells c ON (c.specimen, c.cell) = (m.target, m.target_cell)
        JOIN nuclei t ON (t.specimen, t.cell, t.frame) = (m.target, m.target_cell, m.target_frame)
        JOIN expression_states e ON (e.specimen, e.nucleus) = (t.specimen, t.nucleus)
        WHERE m.rank = 1"""
    )
    truth = on[found.label - 1]
    assert (found.name == names[found.label - 1]).sum() > 0.75 * len(names)
    assert truth.any() and ((found.probability > 0.5) == truth).mean() > 0.95

    embryodb.resample(atlas, "stain", to="live")
    warped = embryodb.open_image(atlas, "stain", "resampled", target="live")[0].compute()
    with embryodb.open(atlas) as opened:
        transform = Transform.from_row(opened.snapshot.read("transforms", "stain").to_pylist()[0])
        points = transform.apply(opened.lineage("stain").position)
    places = {axis: xr.DataArray(along) for axis, along in zip("xyz", points.T, strict=True)}
    stain = warped.sel(channel="DAPI")
    assert (stain.sel(places, method="nearest") > 180).mean() > 0.95 and (stain > 180).mean() < 0.1
    with pytest.raises(EmbryoDBError, match="live has none"):
        embryodb.resample(atlas, "stain", to="live", refine=True)
    for group in atlas.glob("images/*"):
        validate_zarr_store(group)
    embryodb.register(atlas, "stain", to="live", method="icp")
    with pytest.raises(EmbryoDBError, match="embryodb resample"):
        embryodb.open_image(atlas, "stain", "resampled", target="live")


def test_refining_is_stored_and_keeps_the_matches(live, tmp_path):
    atlas = tmp_path / "a.atlas"
    for name, lineage in (
        ("target", live),
        ("bent", disguise(live, 3, frame=live.frame.max(), warp=0.08).lineage),
    ):
        image, masks, _ = render(lineage, voxel_size=SIZE).save(tmp_path / name)
        embryodb.import_(atlas, image, labels=masks)
    embryodb.register(atlas, "bent", to="target", transform="affine")
    matches = embryodb.open(atlas).sql("FROM matches")
    before, after = embryodb.resample(atlas, "bent", to="target", refine=True).correlation
    assert after > before + 0.02
    warped, target = (
        embryodb.open_image(atlas, "bent", "resampled", target="target"),
        embryodb.open_image(atlas, "target"),
    )
    assert all(np.allclose(warped[axis], target[axis]) for axis in "xyz")
    assert embryodb.open(atlas).sql("FROM matches").equals(matches)
    assert len(embryodb.open(atlas).sql("FROM transforms WHERE spline IS NOT NULL")) == 1
    assert embryodb.validate(atlas).exit_status == 0
