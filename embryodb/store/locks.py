"""Who is using an atlas. The kernel drops these locks when a process dies, so none goes stale."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def hold(path: Path, *, shared: bool = False, wait: bool = True) -> BinaryIO | None:
    """Lock a file until the returned handle is closed. An exclusive lock makes the file if need be.

    Gives None if a shared lock finds no file, or if the lock is taken and `wait` is false.
    """
    while True:
        if not shared:
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            handle = path.open("rb" if shared else "ab")
        except FileNotFoundError:
            if shared:
                return None
            continue
        try:
            fcntl.flock(handle, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            handle.close()
            return None
        if os.fstat(handle.fileno()).st_nlink:  # else the last holder deleted it
            return handle
        handle.close()


@contextmanager
def commit_lock(root: Path) -> Iterator[None]:
    """Held while the current snapshot changes, and while `gc` deletes."""
    handle = hold(root / "locks" / "commit")
    assert handle
    with handle:
        yield


def run_lock(root: Path, name: str) -> Path:
    """Held by a writer for as long as its files, whose names start with `name`, are in no snapshot."""
    return root / "locks" / f"{name}.run"


def runs_under_way(root: Path) -> set[str]:
    """The names whose run lock is held. Deletes the other run locks. Needs the commit lock."""
    return {path.stem for path in (root / "locks").glob("*.run") if not delete_unless_held(path)}


def delete_unless_held(path: Path) -> bool:
    if handle := hold(path, wait=False):
        with handle:
            path.unlink()
    return handle is not None
