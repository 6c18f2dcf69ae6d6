"""The files that a run has written, and that no snapshot lists yet."""

import itertools
import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import cast

from embryodb.core.files import delete, sync, sync_tree
from embryodb.spec import Key, Part
from embryodb.store.parquet import Rows, conform, pack, write_file
from embryodb.store.snapshot import Parts, Snapshot


class Drafts:
    """Every file's name starts with the id of a run whose lock is held, by which `gc` knows to spare it."""

    def __init__(self, root: Path, run: str, stage: str, keeper: str | None = None) -> None:
        self._root, self._run, self._stage = root, run, stage
        self._prefix = f"{keeper}-{run}" if keeper else run
        self._numbers = itertools.count()
        self._files: list[Path] = []
        self._moved: dict[Path, Path] = {}  # image groups, and where in a workspace they came from
        self._repacked: dict[tuple[str, ...], list[Part]] = {}

    def __bool__(self) -> bool:
        return bool(self._files)

    def table(self, key: Key, rows: Rows) -> Part:
        table, part = conform(key, rows), self._new_part(key)
        path = f"tables/{key.table}/{part['id']}.parquet"
        return {**part, "path": path, "rows": len(table), **write_file(self._new_file(path), table)}

    def image(self, key: Key, group: Path | str) -> Part:
        part = self._new_part(key)
        if isinstance(group, str):
            return {**part, "link": group}
        sync_tree(group)
        path = f"images/{part['id']}.ome.zarr"
        self._moved[self._new_file(path)] = group
        os.replace(group, self._root / path)
        return {**part, "path": path}

    def pack(self, snapshot: Snapshot, table: str, parts: list[Part]) -> list[Part]:
        path = f"tables/{table}/{self._new_id()}.parquet"
        self._new_file(path)
        return pack(snapshot, parts, path)

    def repack(self, before: Snapshot, parts: Parts) -> Parts:
        """A listed file holds live rows only, so one that has lost some of its parts is written again."""
        held = Counter(part["path"] for part in before.by_key.values() if "first_row" in part)
        kept = defaultdict(list)
        for key, part in parts.items():
            if part.get("path") in held:
                kept[key.table, part["path"]].append(key)
        moved: Parts = {}
        for (table, path), keys in kept.items():
            if len(keys) < held[path]:
                contents = (path, *(parts[key]["id"] for key in keys))
                if contents not in self._repacked:
                    self._repacked[contents] = self.pack(before, table, [parts[key] for key in keys])
                moved.update(zip(keys, self._repacked[contents], strict=True))
        return parts | moved

    def sync_folders(self) -> None:
        for folder in {folder for path in self._files for folder in path.relative_to(self._root).parents}:
            sync(self._root / folder)

    def discard(self) -> None:
        for path in self._files:
            if path in self._moved and path.exists():  # hours of work, which the next try can take up
                os.renames(path, self._moved[path])
            delete(path)

    def _new_id(self) -> str:
        return f"{self._prefix}-{next(self._numbers)}"

    def _new_part(self, key: Key) -> Part:
        about = {
            field: value for field, value in key._asdict().items() if field != "table" and value is not None
        }
        return cast(Part, {"id": self._new_id(), "run": self._run, "stage": self._stage, **about})

    def _new_file(self, path: str) -> Path:
        self._files.append(self._root / path)
        self._files[-1].parent.mkdir(parents=True, exist_ok=True)
        return self._files[-1]
