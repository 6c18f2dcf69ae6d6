"""Labelled images as people bring them, and what they say about a model's design."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from embryodb.core.errors import EmbryoDBError
from embryodb.measure.regions import Regions, measure_labels, whole_labels
from embryodb.segmentation.design import MOST_ZOOM, SHARED, Design
from embryodb.segmentation.object_size import diameters, snapped

HELD_OUT = 0.15
THINNEST = 0.4  # of the usual diameter; rods are zoomed until the thin ones are this wide
THIN, LONG, SMALL = 0.1, 0.95, 0.02  # the quantiles of width, length and size that count as such
CROP_LENGTHS = 1.5  # a crop's side, in long objects
ROD = 2.5  # length over width
CROP_SIDES = {2: (64, 128), 3: (32, 64)}


@dataclass(frozen=True)
class Annotated:
    pixels: np.ndarray  # C, Z, Y, X
    labels: np.ndarray  # Z, Y, X; see `one_layer`
    voxel_size: tuple[float, ...] | None = None


def one_layer(layers: np.ndarray) -> np.ndarray:
    """Number the objects of label images (layer, Z, Y, X) from 1. Where they overlap is SHARED."""
    labels, count = np.zeros(layers.shape[1:], np.int32), 0
    for layer in layers:
        inside = layer != 0
        values, index = np.unique(whole_labels(layer[inside]), return_inverse=True)
        labels[inside] = np.where(labels[inside] == 0, count + 1 + index, SHARED)
        count += len(values)
    return labels


def around_axes(labels: np.ndarray, width: float, spacing: Sequence[float] | None) -> np.ndarray:
    """Masks from medial axes: each pixel within half a width goes to the nearest."""
    distance, nearest = ndimage.distance_transform_edt(labels <= 0, spacing, return_indices=True)
    return np.where(distance <= width / 2, labels[tuple(nearest)], 0) if labels.max() > 0 else labels


def are_rods(images: Sequence[Annotated]) -> bool:
    """Whether objects are so long, as seen from above, that offsets to their centres are slow to learn."""
    found = [measure_labels(one.labels.clip(0)).axes(2) for one in images]
    major, minor = np.concatenate(found).T
    return bool(np.count_nonzero(major > ROD * minor) > len(major) / 2)


def held_out(images: Sequence[Annotated], seed: int) -> tuple[list[Annotated], list[Annotated]]:
    """The images to train on, and those to validate on. Of a few, the end of each is cut off instead."""
    filled = [at for at, one in enumerate(images) if one.labels.max() > 0]
    if len(filled) >= 5:
        held = set(np.random.default_rng(seed).permutation(filled)[: round(HELD_OUT * len(filled))].tolist())
        return [one for at, one in enumerate(images) if at not in held], [images[at] for at in sorted(held)]
    training, validation = [], []
    for one in images:
        centres = measure_labels(one.labels.clip(0)).position[:, ::-1]
        if len(centres) >= 12:
            axis = int(centres.std(axis=0).argmax())
            cut = [int(np.quantile(centres[:, axis], 1 - HELD_OUT)) or 1]
            pixels, labels = np.split(one.pixels, cut, 1 + axis), np.split(one.labels, cut, axis)
            if all(part.shape[0] > 1 for part in labels) == (len(one.labels) > 1):
                one, end = (
                    Annotated(a.copy(), b.copy(), one.voxel_size) for a, b in zip(pixels, labels, strict=True)
                )
                validation.append(end)
        training.append(one)
    return training, validation


def fitted(
    design: Design, images: Sequence[Annotated]
) -> tuple[Design, list[np.ndarray], tuple[int, int, int]]:
    """The design with its zoom and smallest object, each image's zoom, and a crop that holds long objects."""
    calibrated, flat = all(one.voxel_size for one in images), len(images[0].labels) == 1
    steps = np.array([one.voxel_size if calibrated else (1, 1, 1) for one in images], float)
    steps[:, 0] = steps[:, 1 if flat else 0]
    sizes = np.concatenate([diameters(one.labels) * step for one, step in zip(images, steps, strict=True)])
    if not len(sizes):
        raise EmbryoDBError("The masks hold no object. Give each object its own value, and the background 0.")
    deep, across, _ = np.median(sizes, axis=0)
    usual = np.median(steps, axis=0)
    zoom = design.diameter / np.array([across if flat else deep, across, across]) * usual

    def measured(zoom: np.ndarray) -> list[Regions]:
        scales = zoom * steps / usual
        scales[:, 0] = 1 if flat else scales[:, 0]
        return [measure_labels(one.labels.clip(0), (), z) for one, z in zip(images, scales, strict=True)]

    thinnest = np.quantile(np.concatenate([one.axes(3 - flat)[:, -1] for one in measured(zoom)]), THIN)
    zoom = snapped(zoom * np.clip(THINNEST * design.diameter / max(thinnest, 1), 1, 2)).clip(max=MOST_ZOOM)
    zooms, found = list(zoom * steps / usual), measured(zoom)
    d = design.dimensions
    longest = np.quantile(np.concatenate([one.axes(3 - flat)[:, 0] for one in found]), LONG)
    side = int(np.ceil(np.clip(CROP_LENGTHS * longest, *CROP_SIDES[d]) / design.multiple)) * design.multiple
    deepest = max(len(one.labels) * z[0] for one, z in zip(images, zooms, strict=True))
    depth = 1 if d == 2 else min(side, int(np.ceil(deepest / design.multiple)) * design.multiple)
    small = np.quantile(np.concatenate([one.volume for one in found]), SMALL) ** (d / (3 - flat)) / 2
    design = replace(
        design,
        zoom=tuple(zoom.tolist()),
        voxel_size=tuple(usual.tolist()) if calibrated else None,
        smallest=float(np.clip(small, 4, design.diameter**d / 20)),
    )
    return design, zooms, (depth, side, side)
