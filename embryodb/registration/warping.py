"""Carry an image through a transform, onto a grid in the target's space."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from scipy import ndimage

from embryodb.core.geometry import scale_of
from embryodb.core.image import Box, Image
from embryodb.core.lineage import Floats
from embryodb.registration.transforms import Transform

ROUNDING = 1.01  # a level this much coarser than the grid is as fine
TILE = (32, 128, 128)
NODES_PER_KNOT = 8  # the transform is inverted on a grid this much finer than its spline, and interpolated


def on_grid(image: Image, shape: Sequence[int], spacing: Floats, offset: Floats) -> Image:
    """The frames and channels of `image` on another grid, given as Z, Y, X. `warp` gives it pixels."""
    return replace(
        image,
        shape=(*image.shape[:2], *map(int, shape)),
        voxel_size=tuple(spacing.tolist()),
        origin=tuple(offset.tolist()),
        factor=(1.0, 1.0, 1.0),
        inset=(0.0, 0.0, 0.0),
        files=(),
    )


def enlargement(transform: Transform) -> float:
    return scale_of(transform.matrix)


def warp(levels: Sequence[Image], transforms: Mapping[int, Transform], grid: Image) -> Image:
    """Linear interpolation of the coarsest level that is fine enough. A frame with no transform is empty."""
    step = grid.spacing[grid.flat :].min() / enlargement(next(iter(transforms.values())))
    source = [levels[0], *(level for level in levels if level.spacing[1:].max() <= ROUNDING * step)][-1]

    def read(frame: int, channel: int, box: Box) -> np.ndarray:
        out = np.zeros([along.stop - along.start for along in box], grid.dtype)
        starts = product(*(range(0, size, span) for size, span in zip(out.shape, TILE, strict=True)))
        for start in starts if frame in transforms else ():
            tile = out[tuple(slice(at, at + span) for at, span in zip(start, TILE, strict=True))]
            corner = np.add(start, [along.start for along in box])
            _sample(
                source,
                frame,
                channel,
                _source_voxels(source, transforms[frame], grid, corner, tile.shape),
                tile,
            )
        return out

    return replace(grid, read=read)


def _source_voxels(
    source: Image, transform: Transform, grid: Image, corner: np.ndarray, shape: Sequence[int]
) -> Floats:
    """Where each voxel of a tile lies in the source, as (3, *shape) indices."""
    apart = transform.spline.spacing.min() / NODES_PER_KNOT if transform.spline else np.inf
    counts = np.minimum(np.multiply(shape, grid.spacing) // apart + 2, shape).astype(int)
    nodes = [np.linspace(0, size - 1, count) for size, count in zip(shape, counts, strict=True)]
    points = (np.stack(np.meshgrid(*nodes, indexing="ij"), -1) + corner) * grid.spacing + grid.offset
    back = transform.apply_inverse(points.reshape(-1, 3)[:, ::-1])[:, ::-1]
    voxels = ((back - source.offset) / source.spacing).T.reshape(3, *counts)
    for size, along in zip(shape, nodes, strict=True):
        weights = np.array([np.interp(np.arange(size), along, row) for row in np.eye(len(along))])
        voxels = np.tensordot(voxels, weights, (1, 0))
    return voxels


def _sample(source: Image, frame: int, channel: int, voxels: Floats, out: np.ndarray) -> None:
    size = np.array(source.shape[2:])
    inside = ((voxels >= -0.5) & (voxels <= size[:, None, None, None] - 0.5)).all(axis=0)
    if not inside.any():
        return
    wanted = voxels[:, inside]
    low, high = wanted.min(axis=1).clip(0).astype(int), np.minimum(wanted.max(axis=1).astype(int) + 2, size)
    pixels = source.read(frame, channel, tuple(map(slice, low.tolist(), high.tolist())))
    exact = pixels.astype(np.float32) if pixels.dtype == np.float16 else pixels
    out[inside] = ndimage.map_coordinates(exact, wanted - low[:, None], order=1, mode="nearest")
