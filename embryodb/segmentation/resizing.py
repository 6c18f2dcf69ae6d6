"""Between an image's own grid and the one on which objects have their usual size."""

import numba
import numpy as np
from scipy import sparse


def resized(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resample the last three axes linearly, averaging along those that shrink."""
    for axis in sorted((-3, -2, -1), key=lambda axis: shape[axis] / pixels.shape[axis]):
        old, new = pixels.shape[axis], shape[axis]
        if old != new:
            width, place = max(old / new, 1), _places(new, old)[:, None]
            taps = np.floor(place - width) + 1 + np.arange(np.ceil(2 * width))
            weights = (1 - np.abs(taps - place) / width).clip(0).astype(np.float32)
            weights /= weights.sum(axis=1, keepdims=True)
            index = np.arange(new).repeat(taps.shape[1]), taps.clip(0, old - 1).astype(int).ravel()
            lines = np.moveaxis(pixels, axis, 0)
            made = sparse.csr_array((weights.ravel(), index), (new, old)) @ lines.reshape(old, -1)
            pixels = np.moveaxis(made.reshape(new, *lines.shape[1:]), 0, axis)
    return np.ascontiguousarray(pixels)


def resized_labels(labels: np.ndarray, depth: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Labels on another grid, with smooth outlines: where `depth`, which is positive inside, crosses 0."""
    if labels.shape == shape:
        return labels
    made = np.zeros(shape, np.int32)
    zs, ys, xs = map(_places, shape, labels.shape)
    _sample(labels, np.ascontiguousarray(depth, np.float32), zs, ys, xs, made)
    return made


def _places(new: int, old: int) -> np.ndarray:
    return ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)


@numba.njit(cache=True, nogil=True)
def _sample(
    labels: np.ndarray, depth: np.ndarray, zs: np.ndarray, ys: np.ndarray, xs: np.ndarray, made: np.ndarray
) -> None:
    occupied = np.empty(labels.shape[2] + 1, np.bool_)
    for i, j in np.ndindex(made.shape[:2]):
        planes, rows = range(int(zs[i]), int(np.ceil(zs[i])) + 1), range(int(ys[j]), int(np.ceil(ys[j])) + 1)
        occupied[:] = False
        for z in planes:
            for y in rows:
                for x in range(labels.shape[2]):
                    occupied[x] |= labels[z, y, x] != 0
        for k in range(len(xs)):
            if not (occupied[int(xs[k])] or occupied[int(xs[k]) + 1]):
                continue
            total, most, label = 0.0, 0.0, 0
            for z in planes:
                for y in rows:
                    for x in range(int(xs[k]), int(np.ceil(xs[k])) + 1):
                        weight = (1 - abs(z - zs[i])) * (1 - abs(y - ys[j])) * (1 - abs(x - xs[k]))
                        total += weight * depth[z, y, x]
                        if labels[z, y, x] and weight > most:
                            most, label = weight, labels[z, y, x]
            made[i, j, k] = label if total > 0 else 0
