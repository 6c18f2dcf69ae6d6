"""Where the real data are."""

import os
import sys
from pathlib import Path


def data(*parts: str) -> Path:
    """A path in the real data, whose folder `EMBRYODB_DATA` names."""
    if "EMBRYODB_DATA" not in os.environ:
        sys.exit("Set EMBRYODB_DATA to the folder of real data.")
    return Path(os.environ["EMBRYODB_DATA"], *parts)
