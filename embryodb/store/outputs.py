"""Files that a command writes outside the atlas: whole or not at all, and over something else only when asked."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from embryodb.core.errors import EmbryoDBError
from embryodb.core.files import sync, sync_tree
from embryodb.store.snapshot import Snapshot


@contextmanager
def new_output(
    out: Path, snapshot: Snapshot | None, *, folder: bool = False, replace: bool | None = None
) -> Iterator[Path]:
    """A path to write, which takes the name `out` if the block ends well.

    Args:
        folder: What is written may fill an empty folder.
        replace: It may replace a file. None where the command has no --replace.
    """
    if snapshot and snapshot.filesystem is None and out.resolve().is_relative_to(snapshot.root):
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
