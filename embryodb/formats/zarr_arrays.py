"""What any Zarr array from outside must pass before it is read."""

import math
import re
from typing import Any

from embryodb.core.errors import EmbryoDBError

LARGEST_CHUNK = 2**32  # bytes, unpacked


def check_array(array: Any, name: str) -> None:
    """Refuse a codec that would run code, and chunks that would exhaust memory."""
    if re.search(r"""['"](numcodecs\.)?pickle['"]""", str(array.metadata.to_dict())):
        raise EmbryoDBError(f"{name} is pickled, and pickles are not read. Write it as a plain array.")
    if math.prod(array.chunks) * array.dtype.itemsize > LARGEST_CHUNK:
        raise EmbryoDBError(f"{name} has chunks of more than {LARGEST_CHUNK:,} bytes. Write smaller ones.")
