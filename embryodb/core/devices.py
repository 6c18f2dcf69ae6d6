"""Find a GPU, and write array code once for numpy and for torch on any device."""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from embryodb.core.options import has_torch

Array = Any  # of numpy or of torch. Apple's GPU has no float64, so code for both makes none.

if sys.platform == "darwin":  # the CPU does what Apple's GPU lacks, if torch is told so before it loads
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")


@cache
def gpu() -> Any:
    """torch's device for an NVIDIA, AMD or Apple GPU, or None. torch takes seconds to load, so a driver comes first."""
    driver = (sys.platform, platform.machine()) == ("darwin", "arm64") or Path("/dev/kfd").exists()
    with suppress(OSError):
        driver = driver or bool(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"))
    if not (driver and has_torch()):
        return None
    import torch

    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps") if torch.backends.mps.is_available() else None


def namespace(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def moved(array: np.ndarray, device: Any) -> Array:
    """On a device of torch, if one is given."""
    return array if device is None else sys.modules["torch"].as_tensor(array, device=device)


def on_host(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def least(group: Array, values: Array, count: int, empty: float) -> Array:
    """The least of the values in each of `count` groups, and of `empty`."""
    found = namespace(values).full((count,), empty, dtype=values.dtype, device=values.device)
    if isinstance(found, np.ndarray):
        np.minimum.at(found, group, values)
    elif len(values):  # macOS 14 reduces only floats, and those hold any count of a tile's pixels
        kind = values.float().dtype if values.is_mps else values.dtype
        found = found.to(kind).scatter_reduce_(0, group, values.to(kind), "amin").to(values.dtype)
    return found


def totals(group: Array, values: Array, count: int) -> Array:
    """The sum of the values in each of `count` groups."""
    if isinstance(values, np.ndarray):
        return np.bincount(group, values, count).astype(values.dtype)
    return values.new_zeros(count).index_add_(0, group, values)


def unrolled(counts: Array) -> tuple[Array, Array]:
    """For groups of these sizes, each entry's group and its place in it."""
    xp = namespace(counts)
    group = np.arange(len(counts)).repeat(counts) if xp is np else xp.repeat_interleave(counts)
    return group, xp.arange(len(group), device=counts.device) - (counts.cumsum(0) - counts)[group]
