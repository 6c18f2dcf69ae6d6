import threading
from itertools import count, islice

import pytest

from embryodb.core import parallel


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(parallel, "cores", lambda: 3)


def test_work_overlaps_and_keeps_its_order():
    together = threading.Barrier(3, timeout=60)
    assert parallel.in_threads(lambda item: (together.wait(), item)[1], range(9), "Testing") == [*range(9)]


def test_an_endless_stream_is_taken_only_a_little_ahead():
    items = count()
    assert list(islice(parallel.stream(str, items, most=2), 3)) == ["0", "1", "2"]
    assert next(items) <= 3 + 4


def test_an_error_drops_the_rest():
    begun = []
    with pytest.raises(ZeroDivisionError):
        parallel.in_threads(lambda item: begun.append(item) or 1 / item, range(100), "Testing")
    assert len(begun) <= 6
