"""The errors that a user can cause and cure. The command prints them without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class EmbryoDBError(Exception):
    """A mistake in a file, an option or a query. The message names the place and the cure."""


class ConflictError(EmbryoDBError):
    """Another writer changed what this run read or wrote. Nothing was committed."""


def listing(items: Iterable[object], most: int = 5) -> str:
    """The first few items, for a message: ``a, b, c and 7 more``."""
    words = [str(item) for item in items]
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more


@contextmanager
def requesting(url: str) -> Iterator[None]:
    """Name the address when a request to it fails."""
    try:
        yield
    except Exception as error:  # each file system has its own errors for a refused or failed request
        raise EmbryoDBError(
            f"{url} cannot be read ({type(error).__name__}: {error}). Check the address and your access."
        ) from error
