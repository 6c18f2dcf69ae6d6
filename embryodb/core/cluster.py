"""Running on a Dask cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from embryodb.core.errors import EmbryoDBError

if TYPE_CHECKING:
    from distributed import Client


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
