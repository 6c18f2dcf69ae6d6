"""An atlas behind a URL, read through fsspec in the ranges that are asked for."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import fsspec
from fsspec.spec import AbstractBufferedFile

from embryodb.core.errors import EmbryoDBError, requesting
from embryodb.store.history import parse_manifest
from embryodb.store.snapshot import Snapshot


def open_remote(url: str, storage_options: Mapping[str, Any] | None = None) -> Snapshot:
    root = url.rstrip("/")
    try:
        filesystem = fsspec.filesystem(root.partition("://")[0], **(storage_options or {}))
    except (ImportError, ValueError) as error:
        raise EmbryoDBError(
            f"{url} cannot be opened: {error}. The `remote` extra has HTTP and S3."
        ) from error
    with requesting(f"{root}/atlas.json"):
        content = filesystem.cat_file(f"{root}/atlas.json")
    return Snapshot(
        root, parse_manifest(lambda: json.loads(content), f"{root}/atlas.json"), filesystem=filesystem
    )


class TableFiles(fsspec.AbstractFileSystem):
    """A remote snapshot's Parquet files, under `ROOT`.

    DuckDB asks whether each file exists, how large it is and when it changed, for every query. Files never
    change, so the manifest can answer, and only reads reach the server.
    """

    protocol = "embryodb"
    ROOT = "embryodb://atlas"
    cachable = False

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        assert snapshot.filesystem
        self._remote, self._root = snapshot.filesystem, snapshot.root
        self._sizes = {
            f"atlas/{part['path']}": part["bytes"] for part in snapshot.by_key.values() if "bytes" in part
        }

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        if (name := self._strip_protocol(path)) not in self._sizes:
            raise FileNotFoundError(path)
        return {"name": name, "size": self._sizes[name], "type": "file"}

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(0, UTC)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        start, end = start or 0, min(self.size(path), self.size(path) if end is None else end)
        with requesting(url := self._root + self._strip_protocol(path).removeprefix("atlas")):
            content = self._remote.cat_file(url, start=start, end=end)
        # A server that knows no ranges sends the whole file.
        return content[start:end] if len(content) > end - start else content

    def _open(self, path: str, mode: str = "rb", **_: Any) -> AbstractBufferedFile:
        if mode != "rb":
            raise PermissionError(path)
        return AbstractBufferedFile(self, path, cache_type="none", size=self.size(path))
