"""Stored images and masks as one OME-TIFF, or as OME-Zarr."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from embryodb.core.image import Image
from embryodb.store.images import open_labels, stored_image
from embryodb.store.snapshot import Snapshot
from embryodb.store.zarr_writer import write_ome_zarr


def export_labels(snapshot: Snapshot, specimen: str, out: Path) -> None:
    """Write the masks whose values are `nuclei.label`."""
    _write(open_labels(snapshot, specimen) or stored_image(snapshot, specimen, "nuclei"), out, labels=True)


def export_image(snapshot: Snapshot, specimen: str, out: Path) -> None:
    _write(stored_image(snapshot, specimen), out, labels=False)


def _write(image: Image, out: Path, *, labels: bool) -> None:
    if out.suffix.lower() != ".zarr":
        return write_tiff(image, out)
    since_first = tuple(time - image.times[0] for time in image.times)
    return write_ome_zarr(out, replace(image, times=since_first), labels=labels)


def write_tiff(image: Image, out: Path) -> None:
    """Write compressed planes with their calibration, holding one slab of them at a time."""
    frames, channels, depth, height, width = image.shape

    def planes() -> Iterator[np.ndarray]:
        for frame, channel, top in product(range(frames), range(channels), range(0, depth, image.block[0])):
            box = slice(top, min(top + image.block[0], depth)), slice(0, height), slice(0, width)
            yield from image.read(frame, channel, box)

    metadata: dict[str, Any] = {"axes": "TCZYX", "Channel": {"Name": list(image.channels)}}
    metadata |= {
        f"PhysicalSize{axis}": size for axis, size in zip("ZYX", image.voxel_size, strict=True) if size
    }
    if image.timed and frames > 1:
        metadata["Plane"] = {"DeltaT": np.repeat(np.multiply(image.times, 60), channels * depth).tolist()}
        if np.allclose(np.diff(image.times, 2), 0):
            metadata["TimeIncrement"] = 60 * (image.times[1] - image.times[0])
    tifffile.imwrite(
        out,
        planes(),
        shape=image.shape,
        dtype=image.dtype,
        ome=True,
        bigtiff=math.prod(image.shape) * image.dtype.itemsize > 2**31,
        photometric="minisblack",
        compression="zlib",
        compressionargs={"level": 1},
        metadata=metadata,
    )
