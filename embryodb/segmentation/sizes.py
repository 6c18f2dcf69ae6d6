"""How large labelled objects are."""

import numpy as np

from embryodb.measure.regions import measure_labels

MOST_PIXELS = 2**16  # that a guess looks at
LAGS = np.unique(np.round(2 ** np.arange(0, 8.1, 1 / 3))).astype(int)


def diameters(labels: np.ndarray) -> np.ndarray:
    """Each object's diameter along Z, Y and X, in voxels, with Y and X alike. Z is 1 in a flat image."""
    found = measure_labels(np.maximum(labels, 0))
    if len(labels) == 1:
        across = 2 * np.sqrt(found.voxels / np.pi)
        return np.column_stack([np.ones_like(across), across, across])
    deep = np.sqrt(20 * found.covariance[:, 2, 2]).clip(1)
    across = np.sqrt(6 * found.voxels / np.pi / deep)
    return np.column_stack([deep, across, across])


def guess_diameters(pixels: np.ndarray) -> np.ndarray:
    """A first guess at objects' diameters along Z, Y and X, from one normalised channel.

    The squared difference between two pixels grows with their distance until that is about a diameter.
    NaN stands where it levels off at once, as noise does, or only far across the image, as uneven light does.
    """
    pixels = np.arcsinh(4 * pixels)
    across = np.fmin(_levelling(pixels, 1), _levelling(pixels, 2))
    if not 3 < across < 0.4 * max(pixels.shape[1:]):
        return np.full(3, np.nan)
    return np.array([_levelling(pixels, 0), across, across])


def _levelling(pixels: np.ndarray, axis: int) -> float:
    """The first distance along an axis from which differences grow more slowly than its square root."""
    lines = np.moveaxis(pixels, axis, 0)
    step = int(np.ceil((lines.size / MOST_PIXELS) ** (1 / max(sum(size > 1 for size in lines.shape[1:]), 1))))
    lines = np.ascontiguousarray(lines[:, ::step, ::step]).reshape(len(lines), -1)
    lags = LAGS[: np.searchsorted(LAGS, len(lines))]
    if len(lags) < 4:
        return np.nan
    growth = np.array([np.square(lines[lag:] - lines[:-lag]).mean() for lag in lags])
    noise = np.clip(2 * growth[0] - growth[1], 0, growth[0])
    curve = (growth - noise) / np.sqrt(lags)
    fallen = np.flatnonzero((curve < 0.9 * np.maximum.accumulate(curve)) & (lags > 3))
    return 1.2 * float(lags[curve[: fallen[0]].argmax()]) if len(fallen) else np.nan
