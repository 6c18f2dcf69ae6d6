"""Delete what no retained snapshot, open reader or running writer needs."""

from pathlib import Path

from embryodb.core.files import delete
from embryodb.store.history import is_abridged, kept_commits, snapshot_file
from embryodb.store.locks import commit_lock, delete_unless_held, runs_under_way
from embryodb.store.publishing import Script, write_script
from embryodb.store.snapshot import parts_of, read_manifest

RUN = "[0-9a-f]" * 12  # an image that a user put among ours has no such name, and is never ours to delete


def collect(root: Path, keep: int, script: Script) -> tuple[int, int, int]:
    """Keep the latest snapshots. Gives the snapshots deleted, the files and groups deleted, and their bytes."""
    read_manifest(root)
    with commit_lock(root):
        head = read_manifest(root)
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
        write_script(root, script(head))  # after a crash it may lag by one commit
    return len(dropped), len(garbage), freed


def size_of(path: Path) -> int:
    return sum(file.lstat().st_size for file in (path, *path.rglob("*")) if not file.is_dir())
