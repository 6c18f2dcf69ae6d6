"""The `compact` and `gc` commands."""

from collections import defaultdict
from collections.abc import Iterator

import pyarrow.parquet as pq

from embryodb.atlas import AtlasLike, folder_of, transaction
from embryodb.core.errors import EmbryoDBError
from embryodb.core.text import bytes_text, counted
from embryodb.query.catalog import script
from embryodb.spec import TABLES, Part
from embryodb.store import publishing as garbage
from embryodb.store.snapshot import Snapshot

# To replace one part of a packed file is to write the rest again, so packs stay small.
PACK_ROWS = 500_000
PACK_BYTES = 8_000_000


def compact(atlas: AtlasLike) -> str:
    """Pack small files into larger ones, which speeds up queries over many specimens. It deletes nothing."""
    before = after = 0
    with transaction(atlas, "compact", {}) as run:
        for table in TABLES:
            for files in _packs(run.snapshot, table):
                if len(files) > 1:
                    run.pack(table, [part for parts in files for part in parts])
                    before, after = before + len(files), after + 1
    if not before:
        return "There is nothing to pack."
    return f"Packed {before:,} files into {after:,}. `embryodb gc` deletes those that no kept snapshot needs."


def _packs(snapshot: Snapshot, table: str) -> Iterator[list[list[Part]]]:
    """Groups of files, each as its parts, that have one schema and are small together."""
    files = defaultdict(list)
    for part in snapshot.parts(table):
        files[snapshot.locate(part)].append(part)
    by_schema = defaultdict(list)
    for path, parts in files.items():
        share = max(sum(part["rows"] for part in parts) / PACK_ROWS, parts[0]["bytes"] / PACK_BYTES)
        if share < 0.5:
            by_schema[tuple(pq.read_schema(path))].append((share, parts))
    for small in by_schema.values():
        pack: list[list[Part]] = []
        filled = 0.0
        for share, parts in small:
            if filled + share > 1:
                yield pack
                pack, filled = [], 0.0
            pack.append(parts)
            filled += share
        yield pack


def gc(atlas: AtlasLike, *, keep: int = 10) -> str:
    """Delete old snapshots, and the files that no kept snapshot, open reader or running command needs.

    It never deletes a linked image. It also writes atlas.sql anew.

    Args:
        keep: How many of the latest snapshots to keep for `undo`. The current one is always kept.
    """
    if keep < 0:
        raise EmbryoDBError(f"--keep is {keep}. Give a number of snapshots, 0 or more.")
    snapshots, files, freed = garbage.collect(folder_of(atlas), max(keep, 1), script)
    return f"Deleted {counted(snapshots, 'snapshot')} and {counted(files, 'file')}, which freed {bytes_text(freed)}."
