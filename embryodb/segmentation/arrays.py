"""Segment an array, without an atlas."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Image
from embryodb.segmentation.detectors import Clustering, LabelFunction, Slices
from embryodb.segmentation.model import Model
from embryodb.segmentation.segmenter import Labelled, Method, Segmenter, choose_detector
from embryodb.segmentation.tiles import Job


def segment_image(
    pixels: ArrayLike,
    *,
    voxel_size: Sequence[float] | None = None,
    model: Path | Model | LabelFunction | None = None,
    method: Method = "auto",
    diameter: float | None = None,
    augment: bool = False,
    clustering: Clustering = "greedy",
    seeds: ArrayLike | None = None,
    slices: Slices | None = None,
    oversegment: bool = False,
    channel_axis: int | None = None,
    tile: int | None = None,
) -> np.ndarray:
    """Label the nuclei of one image or volume, from 1. The other options are those of `segment`.

    Args:
        pixels: As Y, X or Z, Y, X.
        voxel_size: A length for each axis.
        diameter: In the units of `voxel_size`, else in pixels.
        seeds: A row of indices for each object.
        channel_axis: Where the channels are, for a model that takes several.
    """
    volume = as_volume(pixels, channel_axis)
    shape = np.shape(pixels) if channel_axis is None else tuple(np.delete(np.shape(pixels), channel_axis))
    if voxel_size is not None and (len(voxel_size) not in (len(shape), 3) or not min(voxel_size) > 0):
        raise EmbryoDBError(f"The voxel size {voxel_size} needs a positive length for each axis.")
    flat, seeded = volume.shape[1] == 1, seeds is not None
    detector = choose_detector(
        flat, model, method, clustering, slices, augment, oversegment, seeded, len(volume), volume[0].size
    )
    if len(volume) != detector.design.channels:
        raise EmbryoDBError(f"The model takes {detector.design.channels} channels, not {len(volume)}.")
    places = None
    if seeds is not None:
        places = np.rint(np.reshape(seeds, (-1, len(shape)))).astype(int)
        if ((places < 0) | (places >= shape)).any():
            raise EmbryoDBError(f"Some seeds lie outside the image, whose shape is {shape}.")
        places = np.pad(places, [(0, 0), (3 - len(shape), 0)])
    size = None if voxel_size is None else (1.0, *voxel_size)[-3:]
    found = label_array(Segmenter(detector, size, diameter, oversegment), volume, places, tile)
    return found.labels.reshape(shape)


def as_volume(pixels: ArrayLike, channel_axis: int | None) -> np.ndarray:
    """An image or volume as C, Z, Y, X."""
    given = np.asarray(pixels)
    given = given[None] if channel_axis is None else np.moveaxis(given, channel_axis, 0)
    colours = given.ndim == 4 and given.shape[-1] <= 4
    if given.ndim not in (3, 4) or colours or not given.size or given.dtype.kind not in "biuf":
        raise EmbryoDBError(
            f"An array of {given.dtype} and shape {np.shape(pixels)} is no image. Give one channel as YX or ZYX."
        )
    return given.reshape(len(given), -1, *given.shape[-2:])


def label_array(
    segmenter: Segmenter, pixels: np.ndarray, seeds: np.ndarray | None = None, side: int | None = None
) -> Labelled:
    """Label C, Z, Y, X without gaps in the numbers, in tiles if need be."""
    image = Image((1, *pixels.shape), pixels.dtype, lambda _, at, box: pixels[at][box], (), (0.0,))
    seeds = None if seeds is None else np.pad(seeds, [(0, 0), (1, 0)])
    ((_, frame),) = Job(segmenter, image, image, tuple(range(len(pixels))), seeds, side).run([0])
    labels = frame.read(tuple(slice(0, size) for size in pixels.shape[1:]), np.dtype(np.int32))
    return Labelled(labels, np.append(0, frame.confidence))
