import os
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
