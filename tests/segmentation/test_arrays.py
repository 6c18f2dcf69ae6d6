import numpy as np
import pytest
from scipy import ndimage

from embryodb import EmbryoDBError, segment_image
from embryodb.segmentation.metrics import accuracy
from embryodb.segmentation.model import Model
from tests.segmentation.scenes import balls, photograph

methods = pytest.mark.parametrize("method", ["network", "classical"])


@methods
@pytest.mark.parametrize(
    "shape, radius",
    [((60, 75), 3.5), ((100, 90), 10), ((330, 330), 55), ((33, 40, 40), 5), ((16, 80, 80), (2.5, 13, 13))],
)
def test_any_size_and_anisotropy(method, shape, radius):
    labels = balls(shape, radius)
    found = segment_image(photograph(labels), method=method)
    assert accuracy(labels, found)[0] == 1 and found.max() == labels.max()


@methods
@pytest.mark.parametrize("depth", [2, 5])
def test_a_volume_thinner_than_its_nuclei(method, depth):
    labels = balls((24, 70, 70), 9)[10 : 10 + depth]
    assert accuracy(labels, segment_image(photograph(labels), method=method))[0] == 1


@methods
def test_bit_depth_offset_and_faults_change_nothing(method):
    labels = balls((80, 80), 9)
    pixels = photograph(labels)
    faulty = pixels * 1e-6 - 5e-3
    faulty[0, :9], faulty[40, 0] = np.nan, np.inf
    hot = pixels.copy()
    hot[::37, ::41] = 65535
    for variant in ((pixels // 2).astype(np.uint8), pixels * 100 + 9000, faulty, hot):
        assert accuracy(labels, segment_image(variant, method=method))[0] == 1


@methods
@pytest.mark.parametrize("shape", [(120, 130), (24, 50, 50)])
def test_an_empty_image_has_no_nuclei(method, shape):
    rng = np.random.default_rng(0)
    lamp = 500 * np.exp(-np.square(np.indices(shape)[-2:] / shape[-1] - 0.5).sum(axis=0))
    smooth = ndimage.gaussian_filter(rng.normal(100, 9, shape), 0.7)
    noises = [rng.poisson(light, shape) for light in (0.05, 100, lamp)]
    for pixels in (
        np.zeros(shape),
        np.full(shape, np.nan),
        np.ones((1, 1)),
        rng.random(shape),
        smooth,
        *noises,
    ):
        assert not segment_image(pixels, method=method).any()


@methods
def test_one_nucleus_in_a_wide_field(method):
    labels = np.pad(balls((24, 24), 8), [(300, 40), (17, 350)])
    assert accuracy(labels, segment_image(photograph(labels), method=method))[0] == 1


@methods
@pytest.mark.parametrize("shape, radius, tile", [((150, 170), 9, 50), ((40, 42, 44), 5, 21)])
def test_tiles_leave_no_seam(method, shape, radius, tile):
    pixels = photograph(balls(shape, radius, spacing=2.2))
    whole, tiled = (segment_image(pixels, method=method, tile=side) for side in (None, tile))
    assert accuracy(whole, tiled)[3] == 1 and tiled.max() == whole.max() > 20


@methods
@pytest.mark.parametrize("tile", [None, 50])
def test_seeds_are_the_only_objects(method, tile):
    labels = balls((100, 100), 9)
    seeds = ndimage.center_of_mass(labels, labels, [1, 6, 11])
    found = segment_image(photograph(labels), method=method, seeds=seeds, tile=tile)
    assert accuracy(labels * np.isin(labels, [1, 6, 11]), found)[0] == 1


@pytest.mark.parametrize(
    "options", [{"slices": "axes"}, {"slices": "ilp"}, {"augment": True}, {"oversegment": True}]
)
def test_other_ways_through_a_volume(options):
    labels = balls((16, 44, 44), (5, 8, 8))
    assert accuracy(labels, segment_image(photograph(labels), voxel_size=(1.6, 1, 1), **options))[0] == 1


def test_augmented_outputs_turn_with_the_image():
    pixels = (photograph(balls((32, 32), (6, 11)))[None, None] / np.float32(250)) - 0.4
    outputs, turned = (
        Model.bundled(2).predict(one.copy(), True)[0] for one in (pixels, np.rot90(pixels, axes=(2, 3)))
    )
    assert np.allclose(turned, np.rot90(outputs)[..., [0, 1, 3, 2, 5, 4]] * [1, 1, -1, 1, 1, 1], atol=1e-3)


@pytest.mark.parametrize(
    "pixels, options, message",
    [
        (np.zeros(9), {}, "no image"),
        (np.zeros((20, 20, 3)), {}, "one channel"),
        (np.zeros((9, 9)), {"diameter": -1}, "is no size"),
        (np.zeros((9, 9)), {"voxel_size": (1, 0)}, "positive length"),
        (np.zeros((9, 9)), {"voxel_size": (1, np.nan)}, "positive length"),
        (np.zeros((9, 9)), {"seeds": [(3, 30)]}, "outside the image"),
        (np.zeros((9, 9)), {"seeds": [(0, 1, 2), (0, 3, 4)]}, "rows of indices"),
        (np.zeros((9, 9)), {"method": "best"}, "Choose from auto"),
        (np.zeros((9, 9)), {"method": "classical", "augment": True}, "is for networks"),
    ],
)
def test_mistakes_are_named(pixels, options, message):
    with pytest.raises(EmbryoDBError, match=message):
        segment_image(pixels, **options)


@pytest.mark.parametrize("name, step, least", [("dsb2018", 4, 0.85), ("bbbc050", 2, 0.8)])
def test_real_images_that_were_not_trained_on(data, name, step, least):
    from recipes.nuclei_models import real

    pairs = list(real(name, "test"))[::step]
    assert np.mean([accuracy(labels, segment_image(pixels))[0] for pixels, labels in pairs]) > least
