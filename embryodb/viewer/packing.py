"""The page's data files. Each is a script, because a page that was opened from a disk may load nothing else.

A file calls `received` with gzipped bytes in base 64: the length of a JSON text, that text, and the arrays that
it refers to. `page/data.js` undoes this.
"""

import base64
import gzip
import json
import struct

import numpy as np


def pack(content: object) -> str:
    """JSON values and arrays. Arrays are flattened, and all but bytes are cut to 32 bits."""
    buffers: list[bytes] = []

    def refer(array: np.ndarray) -> dict[str, object]:
        if array.dtype.kind == "f":
            flat = array.astype("<f4").ravel()
        elif array.dtype.itemsize > 1:
            flat = np.diff(array.ravel(), prepend=0).astype("<i4")
        else:
            flat = array.ravel()
        at = sum(map(len, buffers))
        buffers.append(flat.view(np.uint8).reshape(-1, flat.itemsize).T.tobytes())  # like bytes compress well
        return {"$array": flat.dtype.name, "at": at, "length": len(flat)}

    text = json.dumps(content, default=refer, allow_nan=False).encode()
    whole = b"".join([struct.pack("<I", len(text)), text, *buffers])
    return base64.b64encode(gzip.compress(whole, 5, mtime=0)).decode()


def script(content: object) -> bytes:
    return f'received("{pack(content)}");\n'.encode()


def coarse(lengths: np.ndarray, extent: float) -> np.ndarray:
    """Lengths rounded to a ten-thousandth of an extent or finer. The step is binary, so the rest compresses."""
    step = 2.0 ** np.floor(np.log2(extent / 10_000))
    return np.round(lengths / step) * step
