"""Work on several cores, or on a Dask cluster."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

import pyarrow as pa

from embryodb.core.errors import EmbryoDBError
from embryodb.core.progress import progress

if TYPE_CHECKING:
    from distributed import Client

Item = TypeVar("Item")
Result = TypeVar("Result")

BLOCK_THREADS = 4  # the most for work in which each holds a block of an image


def cores() -> int:
    """How many this process may use: `OMP_NUM_THREADS` if it is set, and else those that the system allows it."""
    return pa.cpu_count()


def stream(
    work: Callable[[Item], Result], items: Iterable[Item], most: int | None = None
) -> Iterator[Result]:
    """The results in order, from a thread for each core, or from `most` if that is fewer.

    Only two items for each thread are taken ahead. An error or an interrupt drops those that have not begun.
    """
    threads = min(cores(), most or cores())
    pool, waiting = ThreadPoolExecutor(threads), deque[Future[Result]]()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) >= 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def in_threads(
    work: Callable[[Item], Result], items: Iterable[Item], doing: str, most: int | None = BLOCK_THREADS
) -> list[Result]:
    """All of `stream`'s results, with a report of progress."""
    items = list(items)
    return list(progress(stream(work, items, most), doing, len(items)))


@contextmanager
def on_cluster(scheduler: str | None) -> Iterator["Client | None"]:
    """Within the block, Dask's tasks go to the scheduler at this address, if one is given."""
    if scheduler is None:
        yield None
        return
    try:
        from distributed import Client

        client = Client(scheduler, timeout=10)
    except ImportError as error:
        raise EmbryoDBError("--scheduler needs the `cluster` extra of embryodb. Install it.") from error
    except (OSError, ValueError) as error:
        raise EmbryoDBError(
            f"No Dask scheduler answers at {scheduler}. Give the address that it printed."
        ) from error
    with client:
        yield client
