import subprocess
import sys
from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest

from embryodb.core.arrow import to_arrow, to_numpy

NUMBERS = [np.arange(20, dtype=kind)[::2] for kind in ("i1", "u2", "i4", "i8", "f4", "f8")]
NUMBERS += [np.array([1.5, np.nan] * 6), [1, None, -3] * 4, [0.5, None, np.nan, 2.0], np.zeros(0)]
TEXTS = [["a", None, "", "胚", "a"], np.array(["x", None, "y"], object), [""] * 3]
OTHERS = [[], [None], [True, None, False], np.arange(11) > 4, [["a"], None, []], [[1.0, 2.0]], [1, 2.5]]
OTHERS += [[datetime(2020, 1, 2, 3, 4, 5, 6)], np.array(["a", "bc"]), [b"x"], [np.int64(3)], range(3)]


@pytest.mark.parametrize("values", NUMBERS + TEXTS + OTHERS)
def test_to_arrow_is_as_arrows_own(values):
    (found := to_arrow(values)).validate(full=True)
    assert found == pa.array(values, from_pandas=True)


@pytest.mark.parametrize("values", NUMBERS + TEXTS)
def test_to_numpy_is_as_arrows_own(values):
    whole = pa.array(values, from_pandas=True)
    for column in (whole, whole[1:], pa.chunked_array([whole[1:], whole]), pa.chunked_array([], whole.type)):
        np.testing.assert_array_equal(to_numpy(column), column.to_numpy(zero_copy_only=False), strict=True)


def test_short_commands_that_write_do_not_import_pandas(toy_atlas):
    script = """import sys, embryodb as e
a = sys.argv[1]
e.annotate(a, "a", species="x", set=["dose=1"]), e.rename(a, "a", "c"), e.compact(a), e.remove(a, "b"), e.undo(a)
assert e.validate(a) and e.open(a).lineage("c").clone("Aa") and "pandas" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script, toy_atlas], check=True)
