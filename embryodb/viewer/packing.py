"""The page's data files. Each is a script, because a page that was opened from a disk may load nothing else.

A file calls `received` with gzipped bytes in base 64: the length of a JSON text, that text, and the arrays that
it refers to. `page/data.js` undoes this.
"""

import base64
import gzip
import json
import struct
from dataclasses import dataclass

import numpy as np

from embryodb.core.arrays import Floats


@dataclass(frozen=True)
class Lengths:
    """Numbers that matter only to a ten-thousandth of an extent. They travel as whole numbers of steps."""

    values: Floats
    extent: float

    @property
    def step(self) -> float:
        least = max(self.extent / 10_000, np.abs(self.values).max(initial=0) / 2**28)
        return float(2.0 ** np.floor(np.log2(least)))


def pack(content: object) -> str:
    """JSON values, arrays and `Lengths`. Arrays are flattened, and all but bytes are cut to 32 bits."""
    buffers: list[bytes] = []

    def refer(array: np.ndarray | Lengths) -> dict[str, object]:
        about: dict[str, object] = {}
        if isinstance(array, Lengths):
            step, width = array.step, array.values.shape[-1] if array.values.ndim > 1 else 1
            flat = _differences(np.rint(array.values / step).reshape(-1, width))
            about = {"step": step, "lag": width}
        elif array.dtype.kind == "f":
            flat = array.astype("<f4").ravel()
        else:
            flat = _differences(array.reshape(-1, 1)) if array.itemsize > 1 else array.ravel()
        at = sum(map(len, buffers))
        buffers.append(flat.view(np.uint8).reshape(-1, flat.itemsize).T.tobytes())  # like bytes compress well
        return {"$array": flat.dtype.name, "at": at, "length": len(flat), **about}

    text = json.dumps(content, default=refer, allow_nan=False).encode()
    whole = b"".join([struct.pack("<I", len(text)), text, *buffers])
    return base64.b64encode(gzip.compress(whole, 5, mtime=0)).decode()


def _differences(rows: np.ndarray) -> np.ndarray:
    """Each row less the one before, with the sign in the lowest bit, so that the high bytes are mostly 0."""
    change = np.diff(rows, axis=0, prepend=0).astype(np.int32).ravel()
    return ((change << 1) ^ (change >> 31)).astype("<i4")


def script(content: object) -> bytes:
    return f'received("{pack(content)}");\n'.encode()
