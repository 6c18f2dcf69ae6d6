"""The step that makes a manifest current, and the making and unmaking of an empty atlas."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from embryodb.core.errors import EmbryoDBError
from embryodb.core.files import sync, write_synced
from embryodb.spec import Manifest
from embryodb.spec.manifest import empty_manifest
from embryodb.store.history import packed, snapshot_file
from embryodb.store.locks import commit_lock, runs_under_way
from embryodb.store.snapshot import read_manifest

Script = Callable[[Manifest], str]  # gives the text of atlas.sql

_OWN_NAMES = {"atlas.json", "atlas.sql", "images", "locks", "snapshots", "staging", "tables"}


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
    try:
        for path, content in contents.items():
            write_synced(drafts[path], content)
        history.parent.mkdir(exist_ok=True)
        for path, draft in drafts.items():
            os.replace(draft, path)
            sync(path.parent)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def write_script(root: Path, text: str) -> None:
    """Write atlas.sql anew. Needs the commit lock."""
    write_synced(root / "locks" / "draft.sql", text.encode())
    os.replace(root / "locks" / "draft.sql", root / "atlas.sql")


def create(root: Path, script: Script) -> bool:
    """Make an empty atlas, unless there is one. Tells whether it did."""
    if (root / "atlas.json").exists():
        return False
    if root.exists() and not (root.is_dir() and _is_unused(root)):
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
    names = {path.name for path in root.iterdir()}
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
        if not keep_folder and not any(root.iterdir()):
            root.rmdir()
