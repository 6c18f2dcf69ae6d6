"""An atlas's manifests on the disk: the current one, its swap for the next, and those of kept commits.

Each lists every part, so many commits to a large atlas would take space as the square of their number. A large
one is therefore abridged once two later ones stand: a run of parts that the next one has too becomes a range.
"""

import gzip
import json
import os
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from embryodb.core.errors import EmbryoDBError
from embryodb.core.files import WINDOWS, patiently, sync, write_synced
from embryodb.spec import IMAGES, Manifest, Part
from embryodb.spec.manifest import BLOCKED_VERSION, PART_PATH, TABLE_NAME, empty_manifest, groups_of
from embryodb.store.locks import commit_lock, runs_under_way, unless_held

ABRIDGED_FROM = 2**15  # bytes on the disk
# What reading a damaged manifest or image metadata may raise.
DAMAGE: tuple[type[Exception], ...] = (
    FileNotFoundError,
    gzip.BadGzipFile,
    EOFError,
    zlib.error,
    RecursionError,
)
DAMAGE += (ValueError, LookupError, TypeError, AttributeError)
Script = Callable[[Manifest], str]  # gives the text of atlas.sql

_OWN_NAMES = {"atlas.json", "atlas.sql", "images", "locks", "snapshots", "staging", "tables"}
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}  # what file browsers leave in a folder


def read_manifest(root: Path, commit: int | None = None) -> Manifest:
    """The current manifest, or that of an earlier commit."""
    path = root / "atlas.json" if commit is None else snapshot_file(root, commit)
    if path.is_file():
        return parse_manifest(
            lambda: json.loads(patiently(path.read_bytes)) if commit is None else in_full(root, commit), path
        )
    if commit is None and any(kept_commits(root)):
        raise EmbryoDBError(
            f"{root} has lost its atlas.json. `embryodb restore` returns to the last sound snapshot."
        )
    if commit is None:
        raise EmbryoDBError(f"{root} is not an atlas: it has no atlas.json. `embryodb import` makes one.")
    raise EmbryoDBError(f"{root} does not keep commit {commit}. `embryodb log` shows those that it keeps.")


def parse_manifest(load: Callable[[], Manifest], where: object) -> Manifest:
    """Check what every reader relies on. `validate` checks the rest."""
    try:
        manifest = load()
        if manifest["format"] != "embryodb":
            raise ValueError("it is of another format")
        if manifest["version"] > BLOCKED_VERSION:
            raise EmbryoDBError(
                f"{where} has format version {manifest['version']}, which is newer than this embryodb reads "
                f"({BLOCKED_VERSION}). Upgrade embryodb."
            )
        if not isinstance(manifest["commit"], int):
            raise ValueError("its commit is not a number")
        for table, parts in groups_of(manifest):
            if not TABLE_NAME.fullmatch(table):
                raise ValueError(f"{table!r} is not a table name")
            for part in parts:
                linked = table == IMAGES and "link" in part and "path" not in part
                if not linked and not PART_PATH.fullmatch(part["path"]):
                    raise ValueError(f"the path {part['path']!r} is not in the atlas's own folders")
                if not isinstance(part["id"], str) or not isinstance(part.get("specimen", ""), str):
                    raise ValueError("an id or a specimen is not text")
    except DAMAGE as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise EmbryoDBError(
            f"{where} is damaged: {cause}. `embryodb restore` returns to the last sound snapshot."
        ) from error
    return manifest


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
    begun = "locks" in names and names <= {"locks", "snapshots"} and not history
    return "atlas.json" in names or not names or begun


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


def size_of(path: Path) -> int:
    return sum(file.lstat().st_size for file in (path, *path.rglob("*")) if not file.is_dir())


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
    large = path.exists() and path.stat().st_size >= ABRIDGED_FROM
    if not large or not snapshot_file(root, later["commit"]).exists():
        return
    manifest = in_full(root, later["commit"] - 1)
    tables = {key: _ranges(parts, later["tables"].get(key, [])) for key, parts in manifest["tables"].items()}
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
