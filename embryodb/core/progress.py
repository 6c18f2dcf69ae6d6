"""Progress: a bar on a terminal, and elsewhere an occasional line in the log."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

Item = TypeVar("Item")

log = logging.getLogger("embryodb")

BAR_DELAY = 0.5  # seconds before a bar appears, so that quick work shows none
LOG_INTERVAL = 10.0  # seconds between lines in the log


def progress(items: Iterable[Item], doing: str, total: int | None = None) -> Iterator[Item]:
    """Yield the items, and report how many are done. `doing` is a phrase such as "Matching embryos"."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    if sys.stderr and sys.stderr.isatty():
        from tqdm import tqdm

        yield from tqdm(items, doing, total, leave=False, delay=BAR_DELAY, dynamic_ncols=True)
        return
    reported = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() >= reported + LOG_INTERVAL:
            log.info("%s: %d%s", doing, done, f" of {total}" if total else "")
            reported = time.monotonic()
