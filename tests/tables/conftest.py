import pytest


@pytest.fixture
def save(tmp_path):
    """Write text or bytes, as they are, to a file in the test's folder."""

    def write(content, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
