"""Open an atlas that is dropped on napari."""

from collections.abc import Callable
from pathlib import Path

from embryodb.atlas import open
from embryodb.core.errors import EmbryoDBError
from embryodb.spec import IMAGES
from embryodb.store.snapshot import Snapshot


def reader_for(path: str | list[str]) -> Callable[[str], list] | None:
    """napari asks this of every folder, so it must be quick."""
    return _read if isinstance(path, str) and (_folder(path) / "atlas.json").is_file() else None


def fullest(snapshot: Snapshot) -> str:
    """The specimen with most to show: an image, then nuclei, then being canonical, then the most frames."""
    if not snapshot.specimens:
        raise EmbryoDBError(f"{snapshot.root} has no specimens. Add some with `embryodb import`.")

    def contents(name: str) -> tuple[bool, bool, bool, int]:
        nuclei, canonical, frames = (
            snapshot.row_count(table, name) for table in ("nuclei", "canonical_cells", "frames")
        )
        return bool(snapshot.parts(IMAGES, name)), nuclei > 0, canonical > 0, frames

    return max(snapshot.specimens, key=contents)


def _folder(path: str) -> Path:
    return Path(path).parent if Path(path).name == "atlas.json" else Path(path)


def _read(path: str) -> list:
    """One specimen, since each has a space of its own. The panel shows the others."""
    from embryodb.napari.layers import specimen_layers

    atlas = open(_folder(path))
    return specimen_layers(atlas, fullest(atlas.snapshot))
