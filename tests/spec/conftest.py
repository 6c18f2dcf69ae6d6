import shutil
from pathlib import Path

import pytest

FROZEN = Path(__file__).parents[1] / "data"


@pytest.fixture
def v1(tmp_path):
    """A copy of the atlas of format version 1, which has rows in every table. The archive never changes."""
    shutil.unpack_archive(FROZEN / "v1.atlas.zip", tmp_path / "v1.atlas")
    return tmp_path / "v1.atlas"
