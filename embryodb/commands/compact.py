"""The `compact` command."""

from collections import defaultdict
from collections.abc import Iterator

import pyarrow.parquet as pq

from embryodb.atlas import AtlasLike, transaction
from embryodb.core.report import Message
from embryodb.core.text import counted
from embryodb.spec import TABLES, Part
from embryodb.store.parquet import lacks_blocks, verify
from embryodb.store.snapshot import Snapshot

# To replace one part of a packed file is to write the rest again, so packs stay small.
PACK_ROWS = 500_000
PACK_BYTES = 8_000_000


def compact(atlas: AtlasLike) -> Message:
    """Pack small files into larger ones, which speeds up queries over many specimens. It deletes nothing.

    It also rewrites a large movie of an earlier release, so that its single frames are quick to read.
    """
    before = after = 0
    with transaction(atlas, "compact", {}) as run:
        just_packed = [part["stage"] for part in run.snapshot.parts("runs")][-1:] == ["compact"]
        for table in () if just_packed else TABLES:  # or it would pack its own row of `runs` for ever
            for files in _packs(run.snapshot, table):
                if len(files) > 1:
                    run.pack(table, [part for parts in files for part in parts])
                    before, after = before + len(files), after + 1
        for part in run.snapshot.parts("nuclei"):
            if lacks_blocks(run.snapshot, part):
                run.pack("nuclei", [part])
                before, after = before + 1, after + 1
    if not before:
        return Message("There is nothing to pack.")
    return Message(
        f"Packed {counted(before, 'file')} into {after:,}. "
        "`embryodb gc` deletes those that no kept snapshot needs."
    )


def _packs(snapshot: Snapshot, table: str) -> Iterator[list[list[Part]]]:
    """Groups of files, each as its parts, that have one schema and are small together."""
    files = defaultdict(list)
    for part in snapshot.parts(table):
        files[snapshot.locate(part)].append(part)
    by_schema = defaultdict(list)
    for path, parts in files.items():
        share = max(sum(part["rows"] for part in parts) / PACK_ROWS, parts[0]["bytes"] / PACK_BYTES)
        if share < 0.5:
            verify(snapshot, parts[0])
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
