"""Writes that survive a crash."""

import filecmp
import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

WINDOWS = sys.platform == "win32"
PATIENCE = 10.0  # seconds that Windows may keep a file busy for another process

Result = TypeVar("Result")


def write_synced(path: Path, content: bytes | memoryview) -> None:
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)  # never write through a link
    with path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk. Syncing a folder ends every durable write."""
    folder = path.is_dir()
    if WINDOWS and folder:  # it cannot be opened, and NTFS journals its names
        return
    if (
        sys.platform == "win32"
    ):  # it syncs only what is open to write, and in text mode would cut off a last Ctrl-Z
        descriptor = os.open(path, os.O_RDWR | os.O_BINARY)
    else:
        descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if (
            sys.platform == "darwin" and folder
        ):  # fsync leaves data in the drive's cache; this empties all of it
            import fcntl

            with suppress(OSError):  # network file systems lack it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


def same_tree(one: Path, other: Path) -> bool:
    """Whether two folders have the same files, byte for byte."""
    names, others = (
        {path.relative_to(top) for path in top.rglob("*") if path.is_file()} for top in (one, other)
    )
    return names == others and all(filecmp.cmp(one / name, other / name, shallow=False) for name in names)


def patiently(use: Callable[[], Result]) -> Result:
    """Read or replace a file. Windows refuses either while another process is doing the other."""
    deadline = time.monotonic() + PATIENCE
    while WINDOWS and time.monotonic() < deadline:
        with suppress(PermissionError):
            return use()
        time.sleep(PATIENCE / 1000)
    return use()


def delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
