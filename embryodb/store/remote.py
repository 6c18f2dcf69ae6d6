"""An atlas behind a URL, read through fsspec in the ranges that are asked for."""

from collections.abc import Mapping
from typing import Any

import fsspec

from embryodb.errors import EmbryoDBError
from embryodb.store.snapshot import Snapshot, parse_manifest


def open_remote(url: str, storage_options: Mapping[str, Any] | None = None) -> Snapshot:
    """Without its `cache_type`, fsspec would read megabytes ahead of each request."""
    root = url.rstrip("/")
    protocol = root.partition("://")[0]
    exact = {"cache_type": "none"} if protocol.startswith("http") else {"default_cache_type": "none"}
    try:
        filesystem = fsspec.filesystem(
            protocol, **{"use_listings_cache": False, **exact, **(storage_options or {})}
        )
    except (ImportError, ValueError) as error:
        raise EmbryoDBError(
            f"{url} cannot be opened: {error}. The `remote` extra has HTTP and S3."
        ) from error
    try:
        content = filesystem.cat_file(f"{root}/atlas.json")
    except Exception as error:  # each file system has its own errors for a refused or failed request
        raise EmbryoDBError(
            f"{root}/atlas.json cannot be read ({type(error).__name__}: {error}). Check the address and your access."
        ) from error
    return Snapshot(root, parse_manifest(content, f"{root}/atlas.json"), filesystem=filesystem)
