"""The CPU's network against torch's, and the path of a GPU, run on torch's CPU device."""

import numpy as np
import pyarrow as pa
import pytest

from embryodb import segment_image
from embryodb.segmentation import convolution, detectors, segmenter
from embryodb.segmentation.metrics import accuracy
from embryodb.segmentation.model import Design, Model
from tests.segmentation.scenes import balls, photograph

torch = pytest.importorskip("torch")

from torch.overrides import TorchFunctionMode  # noqa: E402

from embryodb.segmentation import network  # noqa: E402

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def single_precision(monkeypatch):
    monkeypatch.setattr(network, "fast_type", lambda device: torch.float32)


@pytest.fixture
def threads(monkeypatch):
    monkeypatch.setattr(convolution, "LEAST_TASK", 1)
    before = pa.cpu_count()
    pa.set_cpu_count(3)
    yield
    pa.set_cpu_count(before)


@pytest.mark.parametrize(
    "design, shape",
    [
        (Design(2, "cosine", 3, (5, 40, 7)), (3, 37, 70)),
        (Design(2, "three-class", 1, (4,), stride=1), (1, 1, 9)),
        (Design(3, "spatial", 2, (33, 8, 16)), (19, 23, 41)),
        (Design(3, "classes", 1, (16, 6), stride=1), (1, 6, 5)),
    ],
)
def test_every_way_to_run_a_network_gives_what_training_saw(design, shape, threads):
    torch.manual_seed(0)
    trained, d = network.Network(design), design.dimensions
    with torch.no_grad():
        for weight in trained.parameters():
            weight.copy_((weight + 0.05 * torch.randn_like(weight)).half())
        pixels = torch.randn(design.channels, *shape)
        margins = [side for size in reversed(shape[-d:]) for side in (0, -size % design.multiple)]
        batch = torch.nn.functional.pad(pixels.movedim(1, 0) if d == 2 else pixels[None], margins)
        trained(batch)  # which moves the batch norms
        expected = trained.eval()(batch).flatten(0, d - 2)[tuple(map(slice, shape))]
    for device in (None, CPU):
        assert np.allclose(Model.of(trained).predict(pixels.numpy(), device=device), expected, atol=1e-4)


class LikeAGpu(TorchFunctionMode):
    """Fails at what a GPU would not take, and counts the values that go to the host."""

    fetched = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), options or {}
        assert name not in ("__array__", "tolist")
        assert name in ("as_tensor", "tensor") or not any(isinstance(one, np.ndarray) for one in arguments)
        assert name not in ("arange", "zeros", "ones", "empty", "full", "as_tensor") or "device" in options
        result = function(*arguments, **options)
        assert getattr(result, "dtype", None) != torch.float64
        self.fetched += result.numel() if name == "cpu" else 0
        return result


@pytest.mark.parametrize(
    "shape, options", [((22, 30, 30), {}), ((50, 70), {"augment": True}), ((22, 30, 30), {"slices": "axes"})]
)
def test_clustering_stays_on_the_device_and_gives_the_same_objects(monkeypatch, shape, options):
    monkeypatch.setattr(detectors, "gpu", lambda: CPU)
    truth = balls(shape, 5 if len(shape) == 3 else 9, spacing=2)
    pixels = ((photograph(truth) - 105.0) / 250).astype(np.float32).reshape(1, -1, *shape[-2:])
    small, large = (
        segmenter.choose_detector(len(shape) == 2, voxels=voxels, **options) for voxels in (0, 2**30)
    )
    with LikeAGpu() as device:
        expected, found, empty = small(pixels, None), large(pixels, None), large(0 * pixels, None)
    assert (
        accuracy(expected.labels, found.labels)[4] == 1 and found.labels.max() > 3 and not empty.labels.any()
    )
    assert device.fetched == 3 * truth.size + 2 * len(
        found.sizes
    )  # both depths, the labels and two sums by label


@pytest.mark.parametrize("options", [{"clustering": "multicut"}, {"seeds": [(11, 11)]}])
def test_the_other_clusterings_take_a_device_s_outputs(monkeypatch, options):
    pixels = photograph(balls((50, 70), 9))
    expected = segment_image(pixels, **options)
    monkeypatch.setattr(detectors, "gpu", lambda: CPU)
    monkeypatch.setattr(segmenter, "GPU_VOXELS", 0)
    assert expected.any() and accuracy(expected, segment_image(pixels, **options))[4] == 1
