"""Writes that survive a crash, and outputs that appear whole or not at all."""

import filecmp
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from embryodb.core.errors import EmbryoDBError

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
    flags = os.O_RDONLY
    if sys.platform == "win32":  # it syncs only what is open to write, and text mode would cut a last Ctrl-Z
        flags = os.O_RDWR | os.O_BINARY
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin" and folder:  # fsync leaves data in the drive's cache; this empties it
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
    names, others = ({p.relative_to(top) for p in top.rglob("*") if p.is_file()} for top in (one, other))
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


@contextmanager
def new_output(
    out: Path, atlas: str | None, *, folder: bool = False, replace: bool | None = None
) -> Iterator[Path]:
    """A path to write, which takes the name `out` if the block ends well.

    Args:
        atlas: The root of an atlas, which `out` must be outside.
        folder: What is written may fill an empty folder.
        replace: It may replace a file. None where the command has no --replace.
    """
    if atlas and out.resolve().is_relative_to(atlas):
        raise EmbryoDBError(f"{out} is inside the atlas. Give a place outside it.")
    try:
        free = (folder and not any(out.iterdir())) if out.is_dir() else (replace and out.is_file())
        if out.is_symlink() or (out.exists() and not free):
            cure = "Give --replace" if replace is False and out.is_file() else "Remove it"
            raise EmbryoDBError(f"{out} exists, and will not be replaced. {cure}, or give another name.")
        out = out.resolve()
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".embryodb-") as work:
            yield (staged := Path(work, out.name))
            sync_tree(Path(work))
            if not staged.is_dir():
                out.touch(exist_ok=bool(replace))  # fails if another program has taken the name meanwhile
            elif out.is_dir():
                out.rmdir()  # Windows replaces no folder, even an empty one
            staged.replace(out)
        sync(out.parent)
    except OSError as error:
        raise EmbryoDBError(
            f"{out} cannot be written: {error.strerror or error}. Give another place."
        ) from error
