"""Stored images as lazy xarray."""

from collections.abc import Sequence
from typing import Literal

import dask.array as da
import numpy as np
import xarray as xr

from embryodb.atlas import AtlasLike, open
from embryodb.core.image import BLOCK_VOXELS, Image
from embryodb.store.images import stored_image
from embryodb.store.snapshot import Snapshot

# For a channel. Dask reads whole chunks, so they stay small until the graph would be slow.
MOST_TASKS = 10_000
DIMENSIONS = ("time", "channel", "z", "y", "x")


def open_image(
    atlas: AtlasLike,
    specimen: str,
    name: Literal["image", "nuclei", "cells", "resampled"] = "image",
    *,
    level: int = 0,
    target: str | None = None,
) -> xr.DataArray:
    """A specimen's pixels, backed by Dask, with coordinates in the units of its tables.

    Args:
        name: The image, the masks of nuclei or cells, or the image as `resample` made it for `target`.
        level: 0 for full size, and higher for smaller; -1 for the smallest.
    """
    snapshot = open(atlas).snapshot
    image = stored_image(snapshot, specimen, name, target, level)
    depth, side = (1, 512) if image.flat else (32, 128)
    while np.ceil(np.divide(image.shape[2:], (depth, side, side))).prod() * image.shape[0] > MOST_TASKS:
        if depth * side * side >= BLOCK_VOXELS:
            break
        side *= 2
    chunks = (1, 1, depth, side, side)
    pixels = da.from_array(
        _Pixels(image, snapshot), chunks, name=False, fancy=False, meta=np.empty((0,) * 5, image.dtype)
    )
    space = {"units": "micrometer" if image.calibrated else "voxel"}
    coordinates = {
        "time": ("time", list(image.times), {"units": "minute" if image.timed else "frame"}),
        "frame": ("time", np.arange(image.shape[0])),
        "channel": list(image.channels),
        **{
            axis: (axis, start + step * np.arange(size), space)
            for axis, start, step, size in zip(
                "zyx", image.offset, image.spacing, image.shape[2:], strict=True
            )
        },
    }
    return xr.DataArray(pixels, coordinates, DIMENSIONS, name=specimen)


class _Pixels:
    """What Dask slices. It holds the snapshot, so that `gc` spares the files."""

    def __init__(self, image: Image, snapshot: Snapshot | None) -> None:
        self.image, self.snapshot = image, snapshot
        self.shape, self.dtype, self.ndim = image.shape, image.dtype, 5

    def __reduce__(self) -> tuple[type, tuple[Image, None]]:
        return _Pixels, (self.image, None)

    def __getitem__(self, index: Sequence[slice | int]) -> np.ndarray:
        picked = [np.arange(size)[along] for along, size in zip(index, self.shape, strict=True)]
        frames, channels, *space = map(np.atleast_1d, picked)
        if not all(map(np.size, picked)):
            return np.empty([len(along) for along in picked if along.ndim], self.dtype)
        box = tuple(slice(int(along.min()), int(along.max()) + 1) for along in space)
        within = tuple(slice(None, None, getattr(along, "step", None)) for along in index[2:])
        pixels = [[self.image.read(frame, channel, box)[within] for channel in channels] for frame in frames]
        return np.reshape(pixels, [len(along) for along in picked if along.ndim])
