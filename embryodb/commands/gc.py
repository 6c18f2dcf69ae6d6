"""The `gc` command."""

from contextlib import suppress
from pathlib import Path

from embryodb.atlas import AtlasLike, folder_of
from embryodb.core.errors import EmbryoDBError
from embryodb.core.files import delete
from embryodb.core.report import Message
from embryodb.core.text import bytes_text, counted
from embryodb.query.catalog import script
from embryodb.store.history import (
    is_abridged,
    kept_commits,
    read_head,
    read_manifest,
    size_of,
    snapshot_file,
    write_script,
)
from embryodb.store.locks import commit_lock, delete_unless_held, runs_under_way
from embryodb.store.snapshot import parts_of

RUN = "[0-9a-f]" * 12  # an image that a user put among ours has no such name, and is never ours to delete


def gc(atlas: AtlasLike, *, keep: int = 10) -> Message:
    """Delete old snapshots, and the files that no kept snapshot, open reader or running command needs.

    It never deletes a linked image. It also writes atlas.sql anew.

    Args:
        keep: How many of the latest snapshots to keep for `undo`. The current one is always kept.
    """
    if keep < 0:
        raise EmbryoDBError(f"--keep is {keep}. Give a number of snapshots, 0 or more.")
    snapshots, files, freed = _collect(folder_of(atlas), max(keep, 1))
    return Message(
        f"Deleted {counted(snapshots, 'snapshot')} and {counted(files, 'file')}, which freed {bytes_text(freed)}."
    )


def _collect(root: Path, keep: int) -> tuple[int, int, int]:
    """Keep the latest snapshots. Gives the snapshots deleted, the files and groups deleted, and their bytes."""
    read_manifest(root)
    with commit_lock(root):
        head = read_head(root)
        commits = kept_commits(root)
        retained = [commit for commit in commits if commit <= head["commit"]][-keep:]
        dropped, leant_on = [], False
        for commit in (commit for commit in commits if commit not in retained):
            if not leant_on and delete_unless_held(snapshot_file(root, commit)):
                dropped.append(commit)
            else:  # a reader holds it, or one that is told by how it differs from this
                leant_on = is_abridged(root, commit)
        needed = set()
        for manifest in (head, *(read_manifest(root, commit) for commit in kept_commits(root))):
            needed |= {part.get("path") or part["link"] for part in parts_of(manifest).values()}
        links = [Path(link).resolve() for link in needed if Path(link).is_absolute()]
        busy = runs_under_way(root)
        garbage = [
            path
            for pattern in ("tables/*/*.parquet", f"images/{RUN}-*.ome.zarr", "staging/*")
            for path in root.glob(pattern)
            if path.relative_to(root).as_posix() not in needed
            and path.name.partition("-")[0] not in busy
            and path.resolve() == path  # not through a symbolic link
            and not any(link.is_relative_to(path) or path.is_relative_to(link) for link in links)
        ]
        freed = sum(map(size_of, garbage))
        for path in garbage:
            delete(path)
        if max(kept_commits(root), default=0) <= head["commit"]:
            (root / "locks" / "draft.json").unlink(missing_ok=True)
        with suppress(OSError):  # the disk may still be full
            write_script(root, script(head))  # after a crash it may lag by one commit
    return len(dropped), len(garbage), freed
