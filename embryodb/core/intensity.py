"""Bring any bit depth, offset and exposure to one scale."""

import numpy as np

LEAST_RANGE = 12  # in standard deviations of the noise, so that an empty image stays dark
MOST_PIXELS = 2**20  # that are looked at


def intensity_range(pixels: np.ndarray) -> tuple[float, float]:
    """The values of one channel, as Z, Y, X, that become 0 and 1."""
    rows = pixels.reshape(-1, pixels.shape[-1])
    rows = rows[:: (rows.size // MOST_PIXELS) | 1].astype(np.float32)
    known = rows[np.isfinite(rows)]
    if not known.size or rows.shape[1] < 3:
        return 0.0, 1.0
    low, high = np.quantile(known[:: (known.size >> 17) | 1], [0.02, 0.998])
    rows = np.nan_to_num(rows, copy=False, nan=low, posinf=low, neginf=low)
    # Where objects are rare the quantile misses them. Three bright pixels in a row are no hot pixel.
    peak = np.minimum(np.minimum(rows[:, 2:], rows[:, :-2]), rows[:, 1:-1]).max()
    steps = np.abs(rows[:, 2:] - rows[:, :-2]).ravel()[:: (rows.size >> 16) | 1]
    noise = np.median(steps) or steps.mean()
    span = max(high - low, 0.25 * (peak - low), LEAST_RANGE * noise)
    return float(low), float(low + (span or 1.0))


def normalised(pixels: np.ndarray, ranges: list[tuple[float, float]] | None = None) -> np.ndarray:
    """C, Z, Y, X as float32, by each channel's range. What is not a number becomes 0."""
    low, high = np.array(ranges or list(map(intensity_range, pixels)), np.float32).T[..., None, None, None]
    scaled = np.subtract(pixels, low, dtype=np.float32)
    scaled /= np.maximum(high - low, np.finfo(np.float32).tiny)
    return np.nan_to_num(scaled, copy=False, posinf=0, neginf=0) if pixels.dtype.kind == "f" else scaled
