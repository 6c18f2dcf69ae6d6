"""The manifests of kept commits.

Each lists every part, so many commits to a large atlas would take space as the square of their number. A large
one is therefore abridged once two later ones stand: a run of parts that the next one has too becomes a range.
"""

import gzip
import json
import os
import zlib
from pathlib import Path
from typing import Any

from embryodb.core.files import write_synced
from embryodb.spec import Manifest, Part
from embryodb.store.locks import unless_held

ABRIDGED_FROM = 2**15  # bytes on the disk
DAMAGE = (
    FileNotFoundError,
    gzip.BadGzipFile,
    EOFError,
    zlib.error,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RecursionError,
)


def snapshot_file(root: Path, commit: int) -> Path:
    return root / "snapshots" / f"{commit:08d}.json.gz"


def kept_commits(root: Path) -> list[int]:
    return sorted(int(path.name[:8]) for path in root.glob(f"snapshots/{'[0-9]' * 8}.json.gz"))


def packed(text: bytes) -> bytes:
    return gzip.compress(text, compresslevel=1, mtime=0)


def is_abridged(root: Path, commit: int) -> bool:
    return "abridged" in _stored(root, commit)


def in_full(root: Path, commit: int) -> Any:
    """A kept manifest, not yet checked."""
    chain = [_stored(root, commit)]
    while chain[-1].pop("abridged", False):
        chain.append(_stored(root, commit + len(chain)))
    manifest = chain.pop()
    for earlier in reversed(chain):
        for table, entries in earlier["tables"].items():
            parts: list[Part] = []
            for entry in entries:
                parts += manifest["tables"][table][slice(*entry)] if isinstance(entry, list) else [entry]
            earlier["tables"][table] = parts
        manifest = earlier
    return manifest


def abridge_before(root: Path, later: Manifest) -> None:
    """Abridge the manifest before this kept one, unless a reader holds it. Needs the commit lock."""
    path, draft = snapshot_file(root, later["commit"] - 1), root / "locks" / "draft.gz"
    if (
        not path.exists()
        or path.stat().st_size < ABRIDGED_FROM
        or not snapshot_file(root, later["commit"]).exists()
    ):
        return
    manifest = in_full(root, later["commit"] - 1)
    tables = {
        table: _ranges(parts, later["tables"].get(table, [])) for table, parts in manifest["tables"].items()
    }
    write_synced(draft, packed(json.dumps({**manifest, "abridged": True, "tables": tables}).encode()))
    if not unless_held(path, lambda: os.replace(draft, path)):
        draft.unlink()


def _ranges(parts: list[Part], later: list[Part]) -> list[Part | list[int]]:
    places = {part["id"]: place for place, part in enumerate(later)}
    entries: list[Part | list[int]] = []
    for part in parts:
        place = places.get(part["id"])
        if place is None or later[place] != part:
            entries.append(part)
        elif entries and isinstance(last := entries[-1], list) and last[1] == place:
            last[1] += 1
        else:
            entries.append([place, place + 1])
    return entries


def _stored(root: Path, commit: int) -> Any:
    return json.loads(gzip.decompress(snapshot_file(root, commit).read_bytes()))
