import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the caps on memory and time are Linux's")
def test_damaged_files_are_read_or_named(pytestconfig):
    command = [sys.executable, "-m", "tests.formats.fuzz", "60", "0"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
