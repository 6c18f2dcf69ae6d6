import shutil
from pathlib import Path

import pytest

from testbed.browsing import serving


@pytest.fixture(scope="package")
def study(tmp_path_factory):
    """Four live embryos and their canonical one, with three genes, a registered stain and a masked image."""
    folder = tmp_path_factory.mktemp("viewer") / "study.atlas"
    shutil.unpack_archive(Path(__file__).parents[1] / "data" / "v1.atlas.zip", folder)
    return folder


@pytest.fixture(scope="package")
def server(study):
    with serving(study) as started:
        yield started
