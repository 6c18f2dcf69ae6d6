import pytest

from tests.tables.conftest import save

__all__ = ["save"]


@pytest.fixture
def atlas(tmp_path):
    return tmp_path / "study.atlas"
