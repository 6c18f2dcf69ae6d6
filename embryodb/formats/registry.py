"""Which reader takes a file, told from its content and its name.

A reader is a function of a path and `ReadOptions` that gives a `Lineage`, or an `Embryo` for each specimen
in the file. It goes
through `build_lineage`, converts the units that the file states to micrometres and minutes (see `units`),
and counts in `notes` whatever it left out or changed. It applies no calibration that the user gives.
"""

import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from embryodb.core.errors import EmbryoDBError
from embryodb.formats.damage import DAMAGE, reading
from embryodb.formats.tables.files import ZIP, read_bytes
from embryodb.formats.tables.headers import key, peek
from embryodb.formats.tracks import signatures

if TYPE_CHECKING:
    from embryodb.core.lineage import Lineage


@dataclass(frozen=True)
class ReadOptions:
    """What the user said about a file. A reader may ignore all of it."""

    fixed: bool = False
    # Genes given without a column. A format with one reporter column adds it to `features` under this name.
    genes: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()  # the features that `--gene G=COLUMN` names
    links: Path | None = None  # the table of links that goes with a table of spots
    until_frame: int | None = None  # later frames will be dropped, so they need not be read
    split_by: tuple[str, ...] = ()  # the columns that tell a table's specimens apart, if not the usual ones
    timing: str | None = None  # "divisions" or "cycles": what a table of cells holds
    frame_minutes: float | None = None  # for a table of cells whose times count frames


@dataclass(frozen=True)
class Embryo:
    """One specimen of a file, with what the file says of it as a whole."""

    lineage: "Lineage"
    name: str | None = None  # what the file calls it
    alone: bool = True  # whether the file holds no other
    columns: Mapping[str, object] = field(default_factory=dict)  # for its row of `specimens`
    voxel_size: tuple[float, float, float] | None = None  # Z, Y, X that the reader has multiplied voxels by
    description: str | None = None  # of the file, where that says more than the format's name


@dataclass(frozen=True)
class Probe:
    """Cheap looks at a file or folder."""

    path: Path

    @property
    def name(self) -> str:
        """The name in lower case, without `.gz`."""
        return self.path.name.lower().removesuffix(".gz")

    @cached_property
    def head(self) -> bytes:
        """The first 64 KiB, after gunzipping. Empty for a folder."""
        return b"" if self.path.is_dir() else read_bytes(self.path, 2**16)

    @cached_property
    def members(self) -> list[str]:
        """The names in a folder, or the paths in a zip, in lower case."""
        if self.path.is_dir():
            return sorted(child.name.lower() for child in self.path.iterdir())
        if not self.head.startswith(ZIP):
            return []
        try:
            with zipfile.ZipFile(self.path) as archive:
                return [name.lower() for name in archive.namelist()]
        except DAMAGE:
            raise EmbryoDBError(f"{self.path}: this zip is cut short or damaged. Copy it again.") from None

    @cached_property
    def words(self) -> set[str]:
        """The `key` of each cell at the top of a table. Empty if this is no table."""
        archive = self.path.is_dir() or self.members
        return set() if archive and "xl/workbook.xml" not in self.members else peek(self.path)

    def has(self, *columns: str) -> bool:
        """Whether this is a table with all of these at its top."""
        return all(key(column) in self.words for column in columns)


@dataclass(frozen=True)
class Format:
    name: str
    reader: str  # as `module:function` within this package
    matches: Callable[[Probe], object]

    @property
    def several(self) -> bool:
        """Whether a file of this format may hold several specimens."""
        return self.reader in ("tables.nuclei", "tables.imaris", "tracks.acetree:read_csv")

    def read(self, path: Path, options: ReadOptions) -> Iterator[Embryo]:
        module, _, function = self.reader.partition(":")
        with reading(path, self.name):
            found = getattr(import_module(f"{__package__}.{module}"), function or "read")(path, options)
            for one in found if isinstance(found, Iterator) else [found]:
                embryo = one if isinstance(one, Embryo) else Embryo(one)
                if (far := abs(embryo.lineage.frames).max(initial=0)) > LAST_FRAME:
                    raise EmbryoDBError(
                        f"{far:,} is too large for a frame number, which is at most {LAST_FRAME:,}. If these "
                        "are time stamps, call their column 'time (s)'."
                    )
                yield embryo


LAST_FRAME = 10**7
LINKS, TRACKS = "table of links", "table of track statistics"  # exported beside a table of spots
PLAIN = "table"
FRAME_TABLE = re.compile(r"(?![.~])(?:.*\D)?(\d{1,9})\D*\.(csv|tsv|txt|xlsx|parquet)(\.gz)?", re.I)

# The first match wins, so formats with a signature come before the tables.
FORMATS = [
    Format("Mastodon", "tracks.mastodon", lambda p: "model.raw" in p.members or p.name.endswith(".mastodon")),
    Format("GEFF", "tracks.geff", lambda p: p.name.endswith(".geff") or signatures.geff_groups(p.path)),
    Format("Cell Tracking Challenge", "tracks.ctc", lambda p: signatures.ctc_table(p.path)),
    Format("AceTree", "tracks.acetree", lambda p: signatures.is_acetree(p.path, p.members, p.head)),
    Format("TGMM", "tracks.tgmm", lambda p: any(map(signatures.TGMM_FILE.fullmatch, [*p.members, p.name]))),
    Format(
        "btrack", "tracks.btrack", lambda p: p.head.startswith(b"\x89HDF") and not p.name.endswith(".h5ad")
    ),
    Format(
        "TrackMate XML", "tracks.trackmate", lambda p: signatures.xml_root(p.head) in ("TrackMate", "Tracks")
    ),
    Format("ASTEC XML", "tracks.astec", lambda p: signatures.is_astec(p.head)),
    Format(
        "AceTree CSV", "tracks.acetree:read_csv", lambda p: p.has("cellTime") or p.has("cell", "time", "blot")
    ),
    Format("TrackMate CSV", "tracks.spot_tables", lambda p: p.has("POSITION_X", "POSITION_T", "FRAME", "ID")),
    Format("Mastodon CSV", "tracks.spot_tables", lambda p: p.has("Spot position")),
    Format(LINKS, "tracks.spot_tables", lambda p: p.has("SPOT_SOURCE_ID") or p.has("Link target IDs")),
    Format(TRACKS, "tracks.spot_tables", lambda p: p.has("TRACK_INDEX", "NUMBER_SPOTS")),
    Format(
        "Vaa3D points",
        "tables.dialects:read_vaa3d",
        lambda p: re.search(r"\.(apo|ano\.txt)$", p.name) and p.words,
    ),
    Format("a table for each frame", "tables.dialects:read_frames", lambda p: _are_frames(p.members)),
    Format("Imaris CSV", "tables.nuclei", lambda p: p.has("Position X", "Category", "Collection")),
    Format(PLAIN, "tables.nuclei", lambda p: p.words),
]
# For files that people are likely to try.
CURES = {
    ".h5ad": "Sequenced cells go to `embryodb map-scrna`.",
    ".zip": "Unpack it, and give what is inside.",
    **dict.fromkeys((".xls", ".ods", ".numbers"), "Save it as xlsx or CSV."),
    **dict.fromkeys((".mat", ".rds", ".rdata", ".npy", ".npz", ".pkl"), "Save its contents as CSV or TIFF."),
}


def _are_frames(names: list[str]) -> bool:
    """Whether several tables are numbered, most of them differently. One tracker's tables share a number."""
    numbers = [int(found[1]) for name in names if (found := FRAME_TABLE.fullmatch(name))]
    return len(set(numbers)) > max(len(numbers) / 2, 1)


def recognise(path: Path) -> Format | None:
    probe = Probe(path)
    return next((known for known in FORMATS if known.matches(probe)), None)


def detect(path: Path) -> Format:
    """The format of a file or folder."""
    if not path.exists():
        raise EmbryoDBError(f"{path}: there is no such file or folder. Check the path.")
    if found := recognise(path):
        return found
    probe = Probe(path)
    if not (probe.head.strip() or probe.members):
        raise EmbryoDBError(f"{path} is empty. Copy or export it again.")
    if cure := CURES.get(path.suffix.lower()) or (probe.members and not path.is_dir() and CURES[".zip"]):
        raise EmbryoDBError(f"{path} cannot be imported as it is. {cure}")
    names = ", ".join(known.name for known in FORMATS if known.name not in (LINKS, TRACKS))
    raise EmbryoDBError(f"{path} is damaged, or is no image and in none of these formats: {names}.")


def read_lineage(path: str | Path, options: ReadOptions | None = None) -> "Lineage":
    """Read a file or folder of any known format that holds one specimen, in the units that it states."""
    embryo = next(read_embryos(path, options))
    if not embryo.alone:
        raise EmbryoDBError(f"{path} holds several specimens. Read them with `read_embryos`.")
    return embryo.lineage


def read_embryos(path: str | Path, options: ReadOptions | None = None) -> Iterator[Embryo]:
    """Each specimen in a file or folder of any known format, with its name and metadata in the file."""
    return detect(Path(path)).read(Path(path), options or ReadOptions())


def links_beside(spots: Path) -> Path | None:
    """The table of links that was exported with a table of spots: `a_edges.csv` for `a_spots.csv`."""
    start, found, end = spots.name.lower().rpartition("spot")
    if found:
        end = end.removeprefix("s")
        names = {f"{start.removesuffix('all')}{word}{end}" for word in ("edges", "edge", "links", "link")}
        return next((file for file in sorted(spots.parent.iterdir()) if file.name.lower() in names), None)
    return None


def companions(file: Path) -> list[Path]:
    """The files beside this one that belong to its specimen, and that its reader finds for itself."""
    if not file.is_file():
        return []
    found = [links_beside(file)]
    if file.suffix.lower() == ".xml":  # BigDataViewer's pixels
        found.append(file.with_suffix(".h5"))
    if file.suffix.lower() == ".zip" or file.name.startswith(("CD", "CA", "SCD")):
        found += signatures.acetree_companions(file).values()
    return [other for other in dict.fromkeys(found) if other and other.is_file()]
