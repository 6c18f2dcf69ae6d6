"""An atlas's folder: making it, making a manifest current, and deleting what nobody needs."""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from embryodb.core.errors import EmbryoDBError
from embryodb.core.files import WINDOWS, delete, patiently, sync, write_synced
from embryodb.spec import Manifest
from embryodb.spec.manifest import empty_manifest
from embryodb.store.history import is_abridged, kept_commits, packed, snapshot_file
from embryodb.store.locks import commit_lock, delete_unless_held, runs_under_way
from embryodb.store.snapshot import parts_of, read_manifest

Script = Callable[[Manifest], str]  # gives the text of atlas.sql

_OWN_NAMES = {"atlas.json", "atlas.sql", "images", "locks", "snapshots", "staging", "tables"}
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}  # what file browsers leave in a folder


def read_head(root: Path) -> Manifest:
    """The current manifest, if it is the newest. The order of the steps makes this true even during a commit."""
    newest = max(kept_commits(root), default=0)
    cut_short = (root / "locks" / "draft.json").exists()  # a writer is, or died, between its two renames
    if newest > (head := read_manifest(root))["commit"] + cut_short:
        raise EmbryoDBError(
            f"{root}: atlas.json is at commit {head['commit']}, but the snapshots go on to {newest}, so it seems "
            "to be an old copy. `embryodb restore` returns to the last sound snapshot."
        )
    return head


def publish(root: Path, manifest: Manifest, script: Script) -> None:
    """Swap in a manifest whose files are already on the disk. Needs the commit lock.

    All that takes space is written first; the rename of atlas.json is the commit.
    """
    text = json.dumps(manifest, separators=(",", ":")).encode()
    history = snapshot_file(root, manifest["commit"])
    contents = {
        history: packed(text),
        root / "atlas.json": text,
        root / "atlas.sql": script(manifest).encode(),
    }
    drafts = {path: root / "locks" / f"draft{path.suffix}" for path in contents}
    history.unlink(missing_ok=True)  # of a writer that died before its commit
    try:
        for path, content in contents.items():
            write_synced(drafts[path], content)
        history.parent.mkdir(exist_ok=True)
        for path, draft in drafts.items():
            patiently(partial(os.replace, draft, path))
            sync(path.parent)
    finally:
        if drafts[root / "atlas.json"].exists():  # there was no commit
            history.unlink(missing_ok=True)
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def write_script(root: Path, text: str) -> None:
    """Write atlas.sql anew. Needs the commit lock."""
    write_synced(root / "locks" / "draft.sql", text.encode())
    patiently(partial(os.replace, root / "locks" / "draft.sql", root / "atlas.sql"))


def create(root: Path, script: Script) -> bool:
    """Make an empty atlas, unless there is one. Tells whether it did."""
    if (root / "atlas.json").exists():
        return False
    if root.exists() and not (root.is_dir() and _is_unused(root)):
        if any(kept_commits(root)):
            read_manifest(root)  # which says how to get it back
        raise EmbryoDBError(
            f"{root} exists and is not an atlas. The atlas comes first: name a new folder for it."
        )
    with commit_lock(root):
        if (root / "atlas.json").exists():
            return False
        publish(root, empty_manifest(), script)
        sync(root.parent)
    return True


def _is_unused(root: Path) -> bool:
    """Empty, or an atlas that is being made right now, or whose making was cut short."""
    names = {path.name for path in root.iterdir()} - _LITTER
    history = {path.name for path in root.glob("snapshots/*")} - {snapshot_file(root, 0).name}
    return (
        "atlas.json" in names
        or not names
        or ("locks" in names and names <= {"locks", "snapshots"} and not history)
    )


def discard_if_empty(root: Path, *, keep_folder: bool) -> None:
    """Delete an atlas to which nobody has committed or is about to."""
    with commit_lock(root):
        if read_manifest(root)["commit"] or runs_under_way(root):
            return
        (root / "atlas.json").unlink()
        (root / "atlas.sql").unlink(missing_ok=True)
        for name in sorted(_OWN_NAMES, key=lambda name: name == "locks"):
            shutil.rmtree(root / name, ignore_errors=True)
    with suppress(OSError):  # another writer has come
        if WINDOWS:  # which kept the lock's file while it was open
            shutil.rmtree(root / "locks")
        if not keep_folder:
            root.rmdir()


RUN = "[0-9a-f]" * 12  # an image that a user put among ours has no such name, and is never ours to delete


def collect(root: Path, keep: int, script: Script) -> tuple[int, int, int]:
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


def size_of(path: Path) -> int:
    return sum(file.lstat().st_size for file in (path, *path.rglob("*")) if not file.is_dir())
