"""The `restore` command."""

import secrets
from contextlib import suppress
from pathlib import Path

from embryodb.atlas import Atlas, AtlasLike, folder_of
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.report import Message
from embryodb.query.catalog import script
from embryodb.spec import IMAGES, Key, Manifest
from embryodb.store.commit import Pending
from embryodb.store.history import kept_commits, read_head, read_manifest
from embryodb.store.locks import commit_lock
from embryodb.store.parquet import Drafts, verify
from embryodb.store.snapshot import Snapshot
from embryodb.store.validation import image_fault


def restore(atlas: AtlasLike) -> Message:
    """Return to the last snapshot whose files are all sound, in a new commit. It deletes nothing.

    It also mends an atlas whose atlas.json is lost, damaged or an old copy.
    """
    root = folder_of(atlas)
    if not kept_commits(root):
        read_manifest(root)  # refuse what is no atlas before writing a lock into it
    with commit_lock(root):
        report = _restore(root)
    if isinstance(atlas, Atlas):
        atlas.refresh()
    return Message(report)


def _restore(root: Path) -> str:
    head: Manifest | None = None
    with suppress(EmbryoDBError):
        head = read_head(root)
    last = head["commit"] if head else kept_commits(root)[-1]
    sound: dict[str, bool] = {}  # by path
    newest: Snapshot | None = None
    for commit in sorted({last, *(one for one in kept_commits(root) if 0 < one < last)}, reverse=True):
        try:
            snapshot = Snapshot(str(root), head if head and commit == last else read_manifest(root, commit))
        except EmbryoDBError:
            continue
        newest = newest or snapshot
        if all(key.table == "runs" for key in _damaged(snapshot, sound)):
            break
    else:
        if not newest:
            raise EmbryoDBError(f"{root} has no manifest that can be read. Restore it from a backup.")
        raise EmbryoDBError(
            f"No kept snapshot of {root} is sound. Damaged: {listing(_damaged(newest, sound))}. "
            "Make them again with `import --replace` or their own command, or `remove` their specimens."
        )
    damaged = _damaged(newest, sound)
    if head and not damaged:
        return "The atlas is sound. Nothing was changed."

    run = secrets.token_hex(6)
    pending = Pending(root, run, "restore", Drafts(root, run, "restore"), restored=snapshot.manifest)
    pending.describe({}, {"to": commit})
    readable = newest.without(damaged).manifest
    pending.publish(Snapshot(str(root), {**readable, "commit": last}), script)
    lines = [f"The atlas is as it was after commit {commit}, its last sound snapshot."]
    if commit < last:
        tables = listing(key for key in damaged if key.table != "runs")
        cause = f"Damaged: {tables}. " * (newest is not snapshot)
        lines.append(f"{cause}`embryodb log` lists the later commands, which must be run again.")
    if any(key.table == "runs" for key in damaged):
        lines.append("Damaged rows of the history were dropped.")
    return "\n".join(lines)


def _damaged(snapshot: Snapshot, sound: dict[str, bool]) -> list[Key]:
    for key, part in snapshot.by_key.items():
        if "path" in part and part["path"] not in sound:
            sound[part["path"]] = key.table == IMAGES and not image_fault(snapshot, part)
            with suppress(EmbryoDBError):
                if key.table != IMAGES:
                    verify(snapshot, part)
                    sound[part["path"]] = True
    return [key for key, part in snapshot.by_key.items() if "path" in part and not sound[part["path"]]]
