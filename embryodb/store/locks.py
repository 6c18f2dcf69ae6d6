"""Who is using an atlas. The system drops these locks when a process dies, so none goes stale.

On Linux and macOS they are `flock` locks. Windows deletes and replaces no file that is open, so there a reader
needs no lock: it is enough to keep the file open.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import portalocker

from embryodb.core.errors import EmbryoDBError
from embryodb.core.files import WINDOWS

POLL = 0.01  # seconds between tries on Windows, whose own wait gives up after ten seconds


def hold(path: Path, *, wait: bool = True) -> BinaryIO | None:
    """Lock a file, making it if need be, until the handle is closed. None if it is taken and `wait` is false."""
    flags = portalocker.LOCK_EX if wait and not WINDOWS else portalocker.LOCK_EX | portalocker.LOCK_NB
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            handle = path.open("ab")
        except FileNotFoundError:  # its folder was deleted just now
            continue
        try:
            portalocker.lock(handle, flags)
            if os.fstat(handle.fileno()).st_nlink:  # else the last holder deleted it
                return handle
        except portalocker.AlreadyLocked:
            if not wait:
                handle.close()
                return None
            time.sleep(POLL)
        except portalocker.LockException as error:
            handle.close()
            raise EmbryoDBError(
                f"{path} cannot be locked ({error.strerror}). An atlas can be read on a file system without "
                "locks, but not changed. Move it to a local disk."
            ) from error
        handle.close()


def lease(path: Path) -> BinaryIO | None:
    """Keep a file from `unless_held` until the handle is closed. None if there is no such file."""
    while True:
        try:
            handle = path.open("rb")
        except FileNotFoundError:
            return None
        if not WINDOWS:
            with suppress(portalocker.LockException):  # where nobody can lock, nobody can run `gc`
                portalocker.lock(handle, portalocker.LOCK_SH)
        if os.fstat(handle.fileno()).st_nlink:
            return handle
        handle.close()


def unless_held(path: Path, change: Callable[[], object]) -> bool:
    """Delete or replace a file, unless someone has locked or leased it. Tells whether it did."""
    if WINDOWS:
        with suppress(PermissionError):
            change()
            return True
    elif handle := hold(path, wait=False):
        with handle:
            change()
        return True
    return False


def release(path: Path, handle: BinaryIO) -> None:
    """Give up a lock and delete its file."""
    with handle:
        if WINDOWS:
            handle.close()
        with suppress(PermissionError):  # someone is about to take it
            path.unlink(missing_ok=True)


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
    return unless_held(path, lambda: path.unlink(missing_ok=True))
