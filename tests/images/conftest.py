import numpy as np
import pytest

from embryodb.core import image as zarr_image
from embryodb.formats.images import Hints
from embryodb.formats.images.stack import as_image


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def in_memory():
    """Makes an `Image` of an array whose axes are the last of TCZYX."""

    def make(pixels, **stated):
        axes = "TCZYX"[-pixels.ndim :]
        return as_image("memory", pixels.__getitem__, pixels.shape, axes, pixels.dtype, Hints(), **stated)

    return make


@pytest.fixture
def whole():
    """Reads all of an `Image`."""
    return lambda image: np.array(
        [[image.volume(t, c) for c in range(image.shape[1])] for t in range(image.shape[0])]
    )


@pytest.fixture
def small_blocks(monkeypatch):
    """Cuts small images into many blocks."""
    monkeypatch.setattr(zarr_image.Image, "block", (8, 16, 32))
