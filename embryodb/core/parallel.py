"""Work on several cores, or on a Dask cluster."""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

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
) -> Generator[Result, None, None]:
    """The results in order, from a thread for each core, or from `most` if that is fewer.

    Only two items for each thread are taken ahead. An error or an interrupt drops those that have not begun.
    """
    threads = min(cores(), most or cores())
    with ThreadPoolExecutor(threads) as pool:
        yield from results((pool.submit(work, item) for item in items), 2 * threads)


def results(futures: Iterable[Any], ahead: int) -> Generator[Any, None, None]:
    """In order, taking up to this many futures ahead, of threads or of Dask. An error cancels the rest."""
    waiting = deque[Any]()
    try:
        for future in futures:
            waiting.append(future)
            while waiting and (len(waiting) >= ahead or waiting[0].done()):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()


def in_threads(
    work: Callable[[Item], Result], items: Iterable[Item], doing: str, most: int | None = BLOCK_THREADS
) -> list[Result]:
    """All of `stream`'s results, with a report of progress."""
    items = list(items)
    return list(progress(stream(work, items, most), doing, len(items)))


def active_client() -> "Client | None":
    """The `distributed` client that `on_cluster` or the user has opened."""
    with suppress(KeyError, ValueError):
        return sys.modules["distributed"].default_client()
    return None


def in_processes(work: Callable[..., Result], calls: Sequence[tuple], doing: str, most: int) -> list[Result]:
    """`work(*call)` for each call, for work that holds the interpreter's lock, in up to `most` processes.

    A process takes about a second to start. Those that have started serve the next call with the same `most`.
    """
    if min(cores(), most, len(calls)) < 2:
        return [work(*call) for call in progress(calls, doing)]
    from joblib import Parallel, delayed, parallel_config

    with parallel_config("loky", inner_max_num_threads=1):
        workers = Parallel(min(cores(), most), return_as="generator", max_nbytes=None)
        return list(progress(workers(delayed(work)(*call) for call in calls), doing, len(calls)))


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
