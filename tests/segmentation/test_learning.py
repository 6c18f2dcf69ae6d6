from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import tifffile
from safetensors.numpy import load, save
from scipy.spatial.distance import cdist

import embryodb
from embryodb.cli import main
from embryodb.segmentation.examples import (
    Annotated,
    Example,
    are_rods,
    around_axes,
    draw_crops,
    fitted,
    held_out,
    one_layer,
)
from embryodb.segmentation.losses import SAMPLES, medoid, sample_objects
from embryodb.segmentation.metrics import accuracy
from embryodb.segmentation.model import SHARED, Design
from tests.segmentation.scenes import balls, ideal, photograph, rods

torch = pytest.importorskip("torch")

from embryodb.segmentation import losses, training  # noqa: E402
from embryodb.segmentation.model import BUNDLED, Model  # noqa: E402
from embryodb.segmentation.network import Conv3d, Network  # noqa: E402


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(training, "BATCH_PIXELS", {2: 1, 3: 1})


@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (3, 1), (3, 2), (4, 2)])
def test_a_volume_is_convolved_as_torch_would(kernel, stride):
    torch.manual_seed(0)
    layer, volume = Conv3d(3, 5, kernel, stride, (kernel - 1) // 2).eval(), torch.randn(1, 3, 6, 9, 8)
    for given in (volume, volume.contiguous(memory_format=torch.channels_last_3d)):
        torch.testing.assert_close(layer(given), torch.nn.Conv3d.forward(layer, given))


def test_the_medoid_is_nearly_the_best_point_even_of_a_horseshoe():
    y, x = np.indices((40, 40)) - 20
    for shape in (np.hypot(y, x / 2) < 8, (np.abs(np.hypot(y, x) - 15) < 3) & (x < 8)):
        points = np.argwhere(shape[None])
        sums = cdist(points, points).sum(axis=1)
        assert sums[(points == medoid(points)).all(axis=1)].item() < 1.1 * sums.min()


def test_lovasz_is_the_jaccard_loss_of_hard_choices():
    guess, inside = torch.rand(5, 30, generator=torch.Generator().manual_seed(0)) < 0.5, torch.arange(30) < 12
    expected = 1 - (guess & inside).sum(1) / (guess | inside).sum(1)
    assert torch.allclose(losses.lovasz((guess != inside).float(), inside.float()), expected)


def test_overlaps_belong_to_no_one_object():
    labels = one_layer(np.array([[[[9, 9, 9, 0, 0, 0]]], [[[0, 0, 255, 255, 255, 0]]]]))
    assert labels.ravel().tolist() == [1, 1, SHARED, 2, 2, 0]
    samples, _, sizes = sample_objects(labels, 0)
    assert sizes.tolist() == [2, 2] and set(samples[0, :SAMPLES, 2]) == {0, 1} and 2 not in samples[..., 2]


@pytest.mark.parametrize("head", ["spatial", "discriminative", "cosine"])
def test_a_loss_prefers_the_truth_to_merged_objects(head):
    labels = balls((40, 40), 10, spacing=1.8).astype(np.int32)
    wanted = losses.targets_of(labels[None, None], Design(2, head), np.random.default_rng(0))

    def loss(seen):
        colours = np.dstack([np.where(seen, 5, -5), 3 * np.eye(8)[seen]])[None]
        outputs = torch.tensor(ideal(seen, 20) if head == "spatial" else colours)
        return losses.loss(outputs, wanted, Design(2, head))

    assert loss(labels) < 0.45 < 0.8 < loss(np.minimum(labels, 1))


@pytest.mark.parametrize("shape", [(1, 32, 32), (16, 24, 24)])
def test_crops_keep_labels_on_their_pixels(shape):
    labels = balls((14, 40, 40), 5).astype(np.int32)
    example = Example((labels > 0).astype(np.float32)[None], labels, (1.5, 1, 1))
    pixels, cropped = draw_crops([example], 8, shape, 0.1, np.random.default_rng(0))
    alike = [
        np.corrcoef(a.ravel(), b.ravel() > 0)[0, 1] for a, b in zip(pixels, cropped, strict=True) if b.any()
    ]
    assert np.median(alike) > 0.9


def test_labels_set_the_zoom_crop_and_smallest_object():
    def design_for(labels):
        return fitted(Design(2), [Annotated(labels[None, None], labels[None])])

    design, _, crop = design_for(balls((200, 200), 20).astype(np.int32))
    assert design.zoom[1] == pytest.approx(0.5, 0.02) and crop == (1, 64, 64) and design.smallest == 20
    assert design_for(rods(length=80, width=4))[2] == (1, 128, 128)


def test_rods_are_told_from_nuclei():
    found = [are_rods([Annotated(one[None, None], one[None])]) for one in (rods(), balls((60, 90), (8, 14)))]
    assert found == [True, False]


def test_medial_axes_grow_into_rods():
    labels = rods(width=9, length=31)
    y, x = np.indices(labels.shape) - 6
    axes = labels * (y % 9 == 4) * (np.abs(x % 31 - 15) <= 11)
    assert accuracy(labels, around_axes(axes[None], 9, None)[0])[4] == 1


def test_nothing_is_both_trained_on_and_held_out():
    labels = balls((100, 200), 8).astype(np.int32)[None]
    one = Annotated(np.arange(labels.size).reshape(1, *labels.shape), labels)
    (train,), (held,) = held_out([one], 0)
    assert held.labels.any() and sorted([*train.pixels.flat, *held.pixels.flat]) == list(range(labels.size))
    assert [len(part) for part in held_out([one] * 7, 0)] == [6, 1]


def test_a_resumed_run_ends_like_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr("embryodb.core.training.CHECKPOINT_INTERVAL", 2)
    labels = rods()[None]
    examples = [Example((labels > 0).astype(np.float32)[None], labels)]
    design, schedule = Design(2, "classes", widths=(8, 8)), training.Schedule(5, (1, 32, 32), 2)

    def run(checkpoint, stop=None):
        torch.manual_seed(0)
        network = Network(design)
        steps = [step for step, _ in islice(training.fit(network, examples, schedule, checkpoint), stop)]
        return steps, Model.of(network)

    run(tmp_path / "checkpoint", 3)
    assert run(tmp_path / "checkpoint") == ([3, 4, 5], run(None)[1])


def test_the_last_steps_keep_the_norms_and_take_fewer_wider_crops():
    labels = rods()[None]
    examples = [Example((labels > 0).astype(np.float32)[None], labels)]
    network = Network(Design(2, "three-class", widths=(4,)))
    schedule = training.Schedule(140, (1, 16, 16), 4, wide=(1, 32, 32))
    norm = network.down[0][1]
    seen = {
        step: (norm.running_mean.sum().item(), norm.weight.sum().item())
        for step, _ in training.fit(network, examples, schedule)
    }
    assert seen[104][0] != seen[105][0] == seen[140][0] and seen[105][1] != seen[140][1]
    assert [schedule.batch_at(step) for step in (105, 106)] == [(4, (1, 16, 16)), (1, (1, 32, 32))]


def test_fine_tuning_learns_what_the_bundled_model_cannot_see():
    labels, seen = [balls((130, 130), 9, seed) for seed in range(3)], []
    *images, new = (400 - photograph(one) for one in labels)
    trained = embryodb.learn_segmentation(images, labels[:2], steps=70, on_progress=seen.append)
    pixels, truth, found = seen[-1].preview()
    assert [one.step for one in seen] == list(range(1, 71)) and pixels[0].shape == truth.shape == found.shape
    before, after = (embryodb.segment_image(new, model=model) for model in (None, trained.model))
    assert accuracy(labels[2], before)[0] < 0.5 and accuracy(labels[2], after)[0] > 0.75


def test_a_folder_of_unequal_volumes_with_two_channels_and_overlaps(tmp_path, capsys):
    for part in ("images", "masks"):
        (tmp_path / part).mkdir()
    for name, shape in (("thin", (3, 30, 44)), ("thick", (14, 40, 28))):
        labels = balls((14, *shape[1:]), 5)[: shape[0] + 5][-shape[0] :]
        tifffile.imwrite(
            tmp_path / f"images/{name}.tif",
            [photograph(labels)] * 2,
            metadata={"axes": "CZYX"},
            photometric="minisblack",
        )
        layers = [labels % 2 * labels, np.roll(labels * (1 - labels % 2), 4, 2)]
        tifffile.imwrite(tmp_path / f"masks/{name}_mask.tif", layers, photometric="minisblack")
    words = ["train", "segment", str(tmp_path), "--out", str(tmp_path / "m.safetensors"), "--steps", "2"]
    assert main(words) == 0 and main(words) == 1 and "will not be replaced" in capsys.readouterr().err
    design = Model.read(tmp_path / "m.safetensors").design
    assert (design.dimensions, design.channels) == (3, 2) and not list(tmp_path.glob("*.checkpoint"))
    embryodb.import_(tmp_path / "a", tmp_path / "images/thin.tif")
    assert main(["segment", str(tmp_path / "a"), "--model", str(tmp_path / "m.safetensors")]) == 0
    (tmp_path / "masks/thin_mask.tif").unlink()
    with pytest.raises(embryodb.EmbryoDBError, match="not both have thin"):
        embryodb.train_segment(tmp_path, out=tmp_path / "n")


def test_a_model_of_an_atlas_follows_the_voxel_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, size in (("coarse", 1), ("oversegment", 0.25)):
        labels = balls((int(50 / size),) * 2, 6 / size)
        tifffile.imwrite(f"{name}.tif", photograph(labels))
        tifffile.imwrite(f"{name}_masks.tif", labels)
        embryodb.import_(
            "a", f"{name}.tif", voxel_size=(1, size, size), labels="coarse_masks.tif" if size == 1 else None
        )
    assert embryodb.train_segment("a", out="m", steps=1).images == 1
    embryodb.segment("a", model="m")
    assert accuracy(labels, embryodb.open_image("a", "oversegment", "nuclei").values[0, 0, 0])[0] == 1


@pytest.mark.parametrize(
    "change",
    [
        {"widths": (10**6, 10**6)},
        {"widths": ()},
        {"dimensions": 4},
        {"stride": 3},
        {"channels": 2},
        {"zoom": (1, 1e9, 1e9)},
        {"foreground": 2.0},
    ],
)
def test_a_model_that_misstates_itself_is_refused(tmp_path, change):
    model = Model.bundled(2)
    (tmp_path / "m").write_bytes(replace(model, design=replace(model.design, **change)).to_bytes())
    with pytest.raises(embryodb.EmbryoDBError, match="no segmentation model"):
        Model.read(tmp_path / "m")


def test_a_model_whose_training_diverged_is_refused(tmp_path):
    tensors = load((model := Model.bundled(2)).weights)
    tensors["up.0.0.weight"][0, 0] = np.nan
    (tmp_path / "m").write_bytes(replace(model, weights=save(tensors)).to_bytes())
    with pytest.raises(embryodb.EmbryoDBError, match="is damaged"):
        Model.read(tmp_path / "m")


def test_the_bundled_models_are_small():
    assert 0 < sum(file.stat().st_size for file in BUNDLED.glob("*.safetensors")) < 10**7
