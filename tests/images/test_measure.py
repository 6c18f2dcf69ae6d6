import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from skimage.measure import regionprops_table

from embryodb.core.errors import EmbryoDBError
from embryodb.measure import regions as measure
from embryodb.measure.regions import measure_labels


@given(arrays(np.uint64, array_shapes(min_dims=3, max_dims=3), elements=st.sampled_from([0, 1, 2, 2**40])))
def test_equals_sums_over_each_label(labels):
    pixels = np.arange(labels.size, dtype=np.int16).reshape(labels.shape) - 9
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(measure, "CACHED_VOXELS", 7)
        found = measure_labels(labels, [pixels], (2, 0.5, 0.25), (1, 20, 300))
    assert found.label.tolist() == sorted(set(labels.ravel().tolist()) - {0})
    for row, label in enumerate(found.label.tolist()):
        points = (np.argwhere(labels == label) * (2, 0.5, 0.25) + (1, 20, 300))[:, ::-1]
        assert found.volume[row] == len(points) / 4
        assert found.mean[row, 0] == pytest.approx(pixels[labels == label].mean())
        assert np.allclose(found.position[row], points.mean(axis=0))
        assert np.allclose(found.covariance[row], np.cov(points.T, bias=True))


@pytest.mark.parametrize("value", [0.5, -1, np.nan])
def test_refuses_what_is_no_label(value):
    with pytest.raises(EmbryoDBError, match="whole numbers"):
        measure_labels(np.array([[0, 1, value]]))


@pytest.mark.parametrize("folder", ["bbbc050", "dsb2018"])
def test_equals_scikit_image_on_real_masks(data, folder):
    path = sorted((data / "images" / folder / "masks").iterdir())[3]
    labels, pixels = tifffile.imread(path), tifffile.imread(path.parent.parent / "images" / path.name)
    size = (1.75, 0.8, 0.7)[-labels.ndim :]
    names = ["area", "centroid", "intensity_mean", "axis_major_length", "axis_minor_length"]
    peer = regionprops_table(labels, pixels, names, spacing=size)
    found = measure_labels(labels, [pixels], (1, *size)[-3:])
    assert np.allclose(found.volume, peer["area"])
    assert np.allclose(found.position[:, 0], peer[f"centroid-{labels.ndim - 1}"])
    assert np.allclose(found.mean[:, 0], peer["intensity_mean"])
    assert np.allclose(found.axes(labels.ndim)[:, 0], peer["axis_major_length"])
    assert np.allclose(found.axes(labels.ndim)[:, -1], peer["axis_minor_length"], atol=1e-4)
