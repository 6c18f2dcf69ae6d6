import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of real data. A test that asks for it is skipped where there is none."""
    if not os.environ.get("EMBRYODB_DATA"):
        pytest.skip("EMBRYODB_DATA is not set")
    return Path(os.environ["EMBRYODB_DATA"])


@pytest.fixture
def toy_atlas(tmp_path):
    """An atlas with the toy embryo as `a` and `b`, in a folder whose path DuckDB would take for a pattern."""
    from tests.toys import add

    path = tmp_path / "specimen=zz" / "it's w[1].atlas"
    add(path, "a")
    add(path, "b")
    return path


@pytest.fixture
def v1(tmp_path):
    """A copy of the atlas of format version 1, which has rows in every table. The archive never changes."""
    shutil.unpack_archive(Path(__file__).parent / "data" / "v1.atlas.zip", tmp_path / "v1.atlas")
    return tmp_path / "v1.atlas"
