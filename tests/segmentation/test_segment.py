import logging
import re
import sys

import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage

import embryodb
from embryodb.cli import main
from embryodb.commands.segment import Masks
from embryodb.core.image import Image
from embryodb.segmentation import object_size, segmenter, tiles
from embryodb.segmentation.detectors import External
from embryodb.segmentation.metrics import accuracy
from embryodb.simulate import fix, make_genes, make_individual, make_species
from embryodb.simulate.images import render
from embryodb.store.zarr_writer import write_ome_zarr
from tests.segmentation.scenes import balls, photograph
from tests.toys import add, assert_valid, rows

LABELS = np.array([balls((60, 80), 8, 0), np.zeros((60, 80), np.uint16), balls((60, 80), 7, 2)])
COUNTS = [(0, LABELS[0].max()), (2, LABELS[2].max())]


@pytest.fixture
def movie(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("movie.ome.tif", np.array([*map(photograph, LABELS)]), metadata={"axes": "TYX"})
    embryodb.import_("a.atlas", "movie.ome.tif", voxel_size=(1, 0.5, 0.5))
    return "a.atlas"


def counts(atlas):
    return rows(atlas, "SELECT frame, count(*) FROM nuclei GROUP BY 1 ORDER BY 1")


def test_a_stack_without_masks_gives_gene_states(tmp_path):
    species = make_species(1, cells=90, founders=12)
    one, atlas = make_individual(species, 1, genes=make_genes(species, 1, 1)), tmp_path / "a.atlas"
    stain = fix(one, one.lineage.times[-2], 1, missing=0, spurious=0)
    on = stain.states["gene1"] > 0
    stack = render(stain.lineage, genes={"pax6": on * 1.0}, voxel_size=(3, 2, 2))
    add(atlas, "live", make_individual(species, 2).lineage)
    embryodb.import_(atlas, stack.save(tmp_path / "stain")[0], fixed=True, gene=["pax6"])
    for command in (["segment"], ["register", "stain", "--to", "live"], ["express", "--on", "live"]):
        assert main([command[0], str(atlas), *command[1:]]) == 0
    assert accuracy(stack.nuclei, embryodb.open_image(atlas, "stain", "nuclei").values[0, 0])[0] > 0.97
    query = """SELECT avg((given_name IN ?)::INT) FROM expression_states JOIN cells USING (specimen, cell)
        WHERE specimen = 'live' AND evidence = 'observed' AND probability > 0.5"""
    assert rows(atlas, query, list(stain.true_name[on]))[0][0] > 0.8
    assert_valid(atlas)


def test_a_movie_gets_masks_and_nuclei_and_can_be_done_again(movie):
    assert str(embryodb.segment(movie)).startswith(f"movie: {COUNTS[0][1] + COUNTS[1][1]} nuclei in 3 frames")
    masks = embryodb.open_image(movie, "movie", "nuclei").values[:, 0, 0]
    assert [accuracy(*pair)[1] for pair in zip(LABELS, masks, strict=True)] == [1, 1, 1]
    for frame, label, x, y, confidence in rows(
        movie,
        "SELECT frame, label, x, y, confidence FROM nuclei JOIN nucleus_features('movie') USING (nucleus)",
    ):
        assert masks[frame, round(2 * y), round(2 * x)] == label and 0.5 < confidence <= 1
    with pytest.raises(embryodb.EmbryoDBError, match="no image without nuclei"):
        embryodb.segment(movie)
    commit = embryodb.open(movie).snapshot.manifest["commit"]
    assert embryodb.segment(movie, ["movie"]).table.nuclei.tolist() == [COUNTS[0][1] + COUNTS[1][1]]
    assert embryodb.open(movie).snapshot.manifest["commit"] == commit
    embryodb.segment(movie, "movie", diameter=8, oversegment=True)
    assert counts(movie) == COUNTS
    assert_valid(movie)


def test_an_empty_specimen_has_no_nuclei(tmp_path):
    tifffile.imwrite(tmp_path / "dark.tif", np.zeros((2, 40, 40), np.uint8), metadata={"axes": "CYX"})
    embryodb.import_(tmp_path / "a", tmp_path / "dark.tif", gene=["g=1"])
    assert embryodb.segment(tmp_path / "a").outcomes["dark"].nuclei == 0
    assert_valid(tmp_path / "a")


def test_the_network_needs_no_torch_but_training_does(movie, monkeypatch, capsys):
    monkeypatch.setattr("embryodb.core.options.find_spec", lambda name: None)
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(sys.modules, "embryodb.segmentation.network", None)
    assert main(["segment", movie]) == 0 and counts(movie) == COUNTS
    assert "by the bundled model" in capsys.readouterr().out
    assert (
        main(["train", "segment", movie, "--out", "m"]) == 1 and "embryodb[learn]" in capsys.readouterr().err
    )


def test_an_interrupted_run_resumes_unless_its_options_changed(movie, monkeypatch, caplog):
    add, saved, stop = Masks.add, [], [2]

    def counting(self, frame, labels):
        if frame in stop:
            raise KeyboardInterrupt
        add(self, frame, labels)
        saved.append((self.folder, frame))

    monkeypatch.setattr(Masks, "add", counting)
    caplog.set_level(logging.INFO)
    for diameter in (9, 8):
        with pytest.raises(KeyboardInterrupt):
            embryodb.segment(movie, diameter=diameter)
    assert counts(movie) == [] and "Resuming" not in caplog.text
    stop.clear()
    next(
        saved[-1][0].glob("*/nuclei/0/c/0/0/0/0/0")
    ).unlink()  # a frame that has lost its masks is done again
    embryodb.segment(movie, diameter=8)
    assert counts(movie) == COUNTS and "Resuming" in caplog.text
    assert sorted(frame for _, frame in saved[4:]) == [0, 2]
    assert_valid(movie)


@pytest.mark.parametrize("held", [0, 10**6])
def test_only_a_large_frame_keeps_its_tiles_in_files_and_resumes_from_them(tmp_path, monkeypatch, held):
    monkeypatch.setattr(tiles, "HELD_VOXELS", held)
    image, seen = Image((1, 1, 1, 60, 80), LABELS.dtype, lambda _, __, box: LABELS[:1][box], (), (0.0,)), []
    detector = External(lambda tile: seen.append(tile) or tile, 2)
    job = tiles.Job(segmenter.Segmenter(detector, diameter=20), image, image, (0,), side=48, folder=tmp_path)
    for _ in range(2):
        ((_, found),) = job.run([0])
        assert (accuracy(LABELS[:1], found.read(next(image.boxes()), np.uint16)) == 1).all()
    assert (len(seen), len(list(tmp_path.rglob("*.npz")))) == ((8, 0) if held else (4, 4))


def test_frames_borrow_the_size_only_of_one_that_looks_alike(monkeypatch):
    monkeypatch.setitem(object_size.WHOLE, 2, 0)  # as if the frames were large
    truth = [balls((130, 130), radius, seed) for seed, radius in enumerate((5, 5, 24, 5))]
    pixels, trials = np.array([*map(photograph, truth)])[:, None], []
    monkeypatch.setattr(
        object_size, "diameters", lambda labels, real=object_size.diameters: trials.append(1) or real(labels)
    )
    image = Image((4, 1, 1, 130, 130), pixels.dtype, lambda at, _, box: pixels[at][box], (), (0.0,) * 4)
    job = tiles.Job(segmenter.Segmenter(segmenter.choose_detector(True)), image, image, (0,))
    lead = job.plan(0, None)
    trials.clear()
    assert job.plan(1, lead).scale.zoom == lead.scale.zoom and not trials
    assert job.plan(2, lead).scale.zoom == job.plan(2, None).scale.zoom != lead.scale.zoom
    for frame, found in job.run([2, 3]):
        assert accuracy(truth[frame], found.read(next(image.boxes()), np.uint16)[0])[0] == 1


def test_tiles_run_on_a_cluster(movie):
    distributed = pytest.importorskip("distributed")
    with distributed.Client(
        processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None
    ) as client:
        embryodb.segment(movie, tile=45)
        done = client.run_on_scheduler(
            lambda dask_scheduler: dask_scheduler.task_prefixes["label"].state_counts
        )
        assert counts(movie) == COUNTS and done["memory"] >= 8

        def elsewhere(pixels):
            distributed.get_worker()  # which fails anywhere else
            return ndimage.label(pixels > 180)[0]

        assert "by your function" in str(
            embryodb.segment(movie, "movie", model=elsewhere, diameter=8, tile=45)
        )
    assert counts(movie) == COUNTS


def test_more_labels_than_sixteen_bits_hold(tmp_path):
    tiling = tiles.Tiling(([0, 1], [0, 270], [0, 401, 810]), (4, 4, 4))
    truth = np.arange(1, 1 + 270 * 270).reshape(1, 270, 270).repeat(3, axis=2)
    packed = {}
    for tile in tiling.tiles:
        labels = np.unique(truth[tiling.box(tile, 1)], return_inverse=True)[1] + 1
        packed[tile] = tiling.pack(tile, segmenter.Labelled(labels, np.ones(labels.max() + 1)))
    image = Image((2, 1, *truth.shape), truth.dtype, lambda _, __, box: truth[box], ("0",), (0.0, 1.0))
    masks = Masks(tmp_path, image)
    masks.add(0, tiling.stitch(packed, accepted=lambda confidence: np.arange(len(confidence)) < 9))
    masks.add(1, tiling.stitch(packed))
    write_ome_zarr(tmp_path / "uint32" / "nuclei", masks.labels([9, 270**2]), labels=True)
    few, found = zarr.open_array(tmp_path / "uint32" / "nuclei" / "0")[:, 0]
    assert (
        found.max() == 270**2 and accuracy(truth, found)[4] == 1 and np.array_equal(few, found * (found <= 9))
    )


def test_seeds_come_from_a_table(movie, tmp_path):
    (tmp_path / "seeds.csv").write_text("Frame;X;Y\n0;5,2;5,2\n2;4,5;4,5\n2;13,6;4,5\n1;9;9\n")
    assert "1 seeds lie in no object" in str(embryodb.segment(movie, seeds="seeds.csv"))
    assert counts(movie) == [(0, 1), (2, 2)]


@pytest.mark.parametrize(
    "words, message",
    [
        ("movie", "Give --replace"),
        ("movie nobody --replace", "nobody"),
        ("movie --replace --model gone", "gone cannot be opened"),
        ("movie --replace --model movie.ome.tif", "no segmentation model"),
        ("movie --replace --channel GFP", "no channel is called"),
        ("movie --replace --channel 0 --channel 0", "takes 1 channel, not 2"),
        ("movie --replace --seeds far.csv", "far.csv, line 2.*outside the image"),
        ("movie --replace --tile 0", "no length"),
        ("movie --replace --diameter 0.01", "--diameter"),
    ],
)
def test_a_mistake_leaves_the_atlas_as_it_was(movie, tmp_path, capsys, words, message):
    tifffile.imwrite("masks.ome.tif", LABELS, metadata={"axes": "TYX"})
    embryodb.add_labels(movie, "movie", "masks.ome.tif")
    (tmp_path / "far.csv").write_text("frame,x,y\n0,500,1\n")
    before = (tmp_path / movie / "atlas.json").read_text()
    assert main(["segment", movie, *words.split()]) == 1
    assert re.search(message, capsys.readouterr().err)
    assert (tmp_path / movie / "atlas.json").read_text() == before


@pytest.mark.parametrize("tile", [None, 24])
def test_any_function_from_pixels_to_labels_is_a_model(tmp_path, tile):
    tifffile.imwrite(tmp_path / "e.tif", (pixels := 100 + LABELS[0].astype(np.uint16)))
    embryodb.import_(atlas := tmp_path / "a", tmp_path / "e.tif")
    for most in (pixels.max(), 103):
        embryodb.segment(
            atlas, "e", model=lambda tile, most=most: (tile - 100) * (tile <= most) * 7.0, tile=tile
        )
        found = embryodb.open_image(atlas, "e", "nuclei").values[0, 0, 0]
        assert (accuracy(LABELS[0] * (pixels <= most), found) == 1).all()
    for mistaken in (lambda tile: tile[0], lambda tile: (tile, {"points": []}), lambda tile: None):
        with pytest.raises(embryodb.EmbryoDBError, match="must give their labels"):
            embryodb.segment_image(pixels, model=mistaken)
    found = embryodb.segment_image(pixels, model=lambda own: np.subtract(own, 100, out=own), tile=tile)
    assert (accuracy(LABELS[0], found) == 1).all() and (pixels == 100 + LABELS[0]).all()
