"""Which reader takes a file, told from its content and its name.

A reader is a function of a path and `ReadOptions` that gives a `Lineage`, or an `Embryo` for each specimen
in the file. It goes through `build_lineage`, converts the units that the file states to micrometres and
minutes (see `units`), and counts in `notes` whatever it left out or changed. It applies no calibration that
the user gives.
"""

import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path

from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Lineage
from embryodb.formats.files import BAD_DATA, ZIP, decode, open_hdf5, read_bytes, reading
from embryodb.formats.tables.layout import key, peek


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

    lineage: Lineage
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
        except BAD_DATA:
            raise EmbryoDBError(f"{self.path}: this zip is cut short or damaged. Copy it again.") from None

    @cached_property
    def words(self) -> set[str]:
        """The `key` of each cell at the top of a table. Empty if this is no table."""
        archive = self.path.is_dir() or self.members
        return set() if archive and "xl/workbook.xml" not in self.members else peek(self.path)

    @cached_property
    def groups(self) -> set[str]:
        """The names at the top of an HDF5 file, and `data/scaleUnit` if it has that."""
        if not self.head.startswith(b"\x89HDF") or self.name.endswith(".h5ad"):
            return set()
        with reading(self.path, "HDF5"), open_hdf5(self.path) as file:
            return {*file, *filter(file.__contains__, ["data/scaleUnit"])}

    def has(self, *columns: str) -> bool:
        """Whether this is a table with all of these at its top."""
        return all(key(column) in self.words for column in columns)


@dataclass(frozen=True)
class Format:
    name: str
    reader: str  # as `module:function` within this package
    matches: Callable[[Probe], object]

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
SPOTS = "tables.dialects:read_spots"
NEWICK = (".nwk", ".newick", ".tre", ".nhx")
FRAME_TABLE = re.compile(r"(?![.~])(?:.*\D)?(\d{1,9})\D*\.(csv|tsv|txt|xlsx|parquet)(\.gz)?", re.I)

ACETREE_FILE = re.compile(r"(?:.*/)?t(\d+)-nuclei(?:\.gz)?")
TGMM_FILE = re.compile(r"[^.].*frame(\d+)\.xml(?:\.gz)?")
ACETREE_ROW = re.compile(rb"\s*\d+,( *(-?\d+|nill),){4}( *-?[\d.]+,){4} *([A-Za-z][^,\n]*)?, *-?\d+,")
NEWICK_START = re.compile(rb"(\xef\xbb\xbf)?\s*(\[[^]]*]\s*)?\((?=[^)]*[,(])(.*;\s*\Z|[^)]*:\d)", re.S)
IMARIS_TITLE = re.compile(r'[\s,;"]*([^\r\n,;"\t]+)[\s,;"]+=====')
IMARIS_POSITIONS = ("position", "nucleusposition", "cellposition", "positionreferenceframe")  # the best first
CTC_MASK = re.compile(r"(?:mask|man_track)(\d+)\.tiff?", re.IGNORECASE)
CTC_ROWS = re.compile(rb"(\s*\d+[ \t]+\d+[ \t]+\d+[ \t]+(\d+|-1)[ \t\r]*\n)+[\s\d]*")
GEFF_KEY = re.compile(rb'"geff(_version)?"\s*:')
CTC_TABLES = ("res_track.txt", "man_track.txt")

# The first match wins, so formats with a signature come before the tables.
FORMATS = [
    Format("Mastodon", "tracks.mastodon", lambda p: "model.raw" in p.members or p.name.endswith(".mastodon")),
    Format("GEFF", "tracks.geff", lambda p: p.name.endswith(".geff") or geff_groups(p.path)),
    Format("Cell Tracking Challenge", "tracks.ctc", lambda p: ctc_table(p.path)),
    Format("AceTree", "tracks.acetree", lambda p: _is_acetree(p.path, p.members, p.head)),
    Format("TGMM", "tracks.tgmm", lambda p: any(map(TGMM_FILE.fullmatch, [*p.members, p.name]))),
    Format("btrack", "tracks.btrack", lambda p: "objects" in p.groups),
    Format("BD5", "tracks.bd5", lambda p: "data/scaleUnit" in p.groups),
    Format(
        "Simi BioCell", "tracks.simi", lambda p: re.search(rb"\A\W*SIMI.{1,3}BIOCELL", p.head, re.I | re.S)
    ),
    Format("TrackMate XML", "tracks.trackmate", lambda p: xml_root(p.head) in ("TrackMate", "Tracks")),
    Format("ASTEC XML", "tracks.astec", lambda p: _is_astec(p.head)),
    Format("Newick", "tracks.newick", lambda p: p.name.endswith(NEWICK) or NEWICK_START.match(p.head)),
    Format(
        "AceTree CSV", "tracks.acetree:read_csv", lambda p: p.has("cellTime") or p.has("cell", "time", "blot")
    ),
    Format("TrackMate CSV", SPOTS, lambda p: p.has("POSITION_X", "POSITION_T", "FRAME", "ID")),
    Format("Mastodon CSV", SPOTS, lambda p: p.has("Spot position")),
    Format(LINKS, SPOTS, lambda p: p.has("SPOT_SOURCE_ID") or p.has("Link target IDs")),
    Format(TRACKS, SPOTS, lambda p: p.has("TRACK_INDEX", "NUMBER_SPOTS")),
    Format(
        "Vaa3D points",
        "tables.dialects:read_vaa3d",
        lambda p: re.search(r"\.(apo|ano\.txt)$", p.name) and p.words,
    ),
    Format("Imaris statistics", "tables.dialects:read_imaris", lambda p: _is_imaris(p)),
    Format("BioEmergences", "tables.dialects:read_bioemergences", lambda p: p.has("id_center", "id_mother")),
    Format("MINS", "tables.dialects:read_mins", lambda p: p.has("Inlier/Outlier", "Embryo Id")),
    Format("a table for each frame", "tables.dialects:read_frames", lambda p: _are_frames(p.members)),
    Format(PLAIN, "tables.nuclei", lambda p: p.words and not _unread(p)),
]
# Files that people are likely to try, by how they start or how their names end: what each is, and the cure.
AS_TABLE, AS_WORKBOOK = "Save its contents as CSV or TIFF.", "Save it as xlsx or CSV."
UNREAD: list[tuple[bytes | None, str | tuple[str, ...], str, str]] = [
    (rb"\xd0\xcf\x11\xe0", ".xls", "an old Excel workbook, or another Office file", AS_WORKBOOK),
    (None, (".ods", ".numbers"), "a workbook of another program than Excel", AS_WORKBOOK),
    (None, (".h5ad", ".loom", ".mtx"), "a matrix of counts", "Sequenced cells go to `embryodb map-scrna`."),
    (rb"MATLAB \d", ".mat", "a MATLAB file", AS_TABLE),
    (rb"(RD[XA]\d\n)?X\n\0\0\0", (".rds", ".rdata", ".rda"), "a file of R objects", AS_TABLE),
    (rb"\x93NUMPY", (".npy", ".npz"), "a file of NumPy arrays", AS_TABLE),
    (rb"\x80[\x02-\x05]", (".pkl", ".pickle", ".lt"), "a Python pickle, which could run code", AS_TABLE),
    (rb"SQLite format", (), "an SQLite database", "Export its tracks as CSV or GEFF."),
    (rb"(?i)#nexus", (), "a NEXUS file", "Save its trees as Newick."),
    (rb"\s*(\{|\[\s*[\[{])", (), "JSON", "Save its nuclei as CSV."),
    (rb"%PDF", (".docx", ".pptx"), "a document", "Give the data that it shows."),
    (rb"\xff\xd8\xff|GIF8|RIFF|....ftyp", (), "a picture or a video", "Give the raw images, as TIFF."),
    (None, (".companion.ome",), "the description of an OME-TIFF", "Give its folder, or one of its TIFFs."),
    (rb"glTF", (".obj", ".stl", ".ply"), "a mesh", "Meshes go to `embryodb import-meshes`, as glTF."),
    (rb"BZh\d|\xfd7zXZ|7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd", (".tar", ".tgz"), "an archive", "Unpack it."),
    (ZIP, (), "a zip of no known format", "Unpack it, and give what is inside."),
    (rb"\x89HDF", (), "HDF5, but neither btrack's nor BD5", "For a BigDataViewer image, give its XML file."),
]


def _unread(probe: Probe) -> str | None:
    """What a file is, and what to do with it, if it is of a known kind that is not read."""
    if "xl/workbook.xml" in probe.members:
        return None
    for start, endings, kind, cure in UNREAD:
        if probe.name.endswith(endings) or (start and re.match(start, probe.head, re.S)):
            return f"{kind}. {cure}"
    if root := xml_root(probe.head):
        cure = "Give the BD5 file that it names." if root == "bdml" else "Export its nuclei as CSV."
        return f"XML with the root <{root}>, which is of no tracker that is read. {cure}"
    return None


def _is_imaris(probe: Probe) -> bool:
    if probe.path.is_dir():
        return bool(imaris_positions(probe.path))
    statistics = probe.has("Unit", "Category", "ID") or probe.has("Category", "Collection")
    return statistics and not probe.has("x", "y")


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
    if kind := _unread(probe):
        raise EmbryoDBError(f"{path} cannot be imported: it is {kind}")
    names = ", ".join(known.name for known in FORMATS if known.name not in (LINKS, TRACKS))
    raise EmbryoDBError(f"{path} is no image, and is in none of these formats: {names}.")


def read_lineage(path: str | Path, options: ReadOptions | None = None) -> Lineage:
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
    found = [links_beside(file), *imaris_statistics(file).values()]
    if ".sbd" in file.name.lower():
        found.append(simi_file(file, ".sbc"))
    if file.suffix.lower() == ".xml":  # BigDataViewer's pixels
        found.append(file.with_suffix(".h5"))
    if file.suffix.lower() == ".zip" or file.name.startswith(("CD", "CA", "SCD")):
        found += acetree_companions(file).values()
    return [other for other in dict.fromkeys(found) if other and other.is_file()]


def geff_groups(path: Path) -> list[Path]:
    """The zarr groups that hold a GEFF graph: the folder itself, or else those directly within it."""
    for pattern in ("", "*/"):
        files = [file for name in (".zattrs", "zarr.json") for file in path.glob(pattern + name)]
        if found := {file.parent for file in files if GEFF_KEY.search(read_bytes(file, 2**24))}:
            return sorted(found)
    return []


def ctc_table(path: Path) -> Path | None:
    """The track table of a Cell Tracking Challenge result, of its ground truth, or the table itself."""
    places = [path] if path.name.lower() in CTC_TABLES else []
    places += [path / folder / name for folder in ("", "TRA") for name in CTC_TABLES]
    if found := next((place for place in places if place.is_file()), None):
        return found
    text = path.suffix.lower() == ".txt" and path.is_file()
    renamed = text and CTC_ROWS.fullmatch(read_bytes(path, 2**12) + b"\n")
    return path if renamed and any(CTC_MASK.fullmatch(file.name) for file in path.parent.iterdir()) else None


def xml_root(head: bytes) -> str | None:
    """The tag of the first element, if this is the start of an XML file."""
    found = re.match(r"\s*(?:(?:<!--.*?-->|<[?!][^>]*>)\s*)*+<(\w+)", decode(head), re.S)
    return found[1] if found else None


def _is_acetree(path: Path, members: list[str], head: bytes) -> bool:
    """Whether this is AceTree's configuration, a zip or a folder with its nuclei files, or one of these."""
    within = any(map(ACETREE_FILE.fullmatch, members)) or any(path.glob("nuclei/t*-nuclei*"))
    single = not members and (ACETREE_FILE.fullmatch(path.name.lower()) or ACETREE_ROW.match(head))
    return within or bool(single) or xml_root(head) == "embryo"


def acetree_companions(path: Path) -> dict[str, Path]:
    """The `configuration`, `times` and `orientation` that lie beside a zip of nuclei, or a CD or CA table."""
    stem = re.sub(r"(?i)(\.(zip|csv|tsv|txt|xlsx|gz))+$", "", path.name)
    series = [stem, re.sub(r"^S?C[DA]|[-_]edit(ed)?$", "", stem)]
    patterns = {"configuration": "{}.xml", "times": "TIME{}.csv", "orientation": "{}AuxInfo.csv"}
    return {
        role: file
        for role, pattern in patterns.items()
        for name in reversed(series)
        for packed in ("", ".gz")
        if (file := path.parent / (pattern.format(name) + packed)).is_file()
    }


def _is_astec(head: bytes) -> bool:
    return xml_root(head) == "data" or (xml_root(head) is not None and b"<cell cell-id=" in head)


def simi_file(path: Path, suffix: str) -> Path | None:
    """The `.sbd` or `.sbc` file of the Simi BioCell project that a file is of."""
    stem = re.sub(r"(?i)\.sb[cd](\.gz)?$", "", path.name)
    names = (stem + ending + packed for ending in (suffix, suffix.upper()) for packed in ("", ".gz"))
    return next(filter(Path.is_file, map(path.with_name, names)), None)


def _imaris_tables(folder: Path, start: str = "") -> dict[str, dict[str, Path]]:
    """A folder's statistics, by data set and title. Imaris names each file after the two."""
    found: dict[str, dict[str, Path]] = {}
    for file in sorted(folder.iterdir()):
        stem, table = re.subn(r"(?i)\.csv(\.gz)?$", "", file.name)
        if not (table and stem.startswith(start) and file.is_file()):
            continue
        if (title := IMARIS_TITLE.match(decode(read_bytes(file, 512)))) and key(stem).endswith(key(title[1])):
            found.setdefault(stem[: -len(title[1].strip())], {})[title[1].strip()] = file
    return found


def _imaris_main(tables: dict[str, Path]) -> Path | None:
    by_key = {key(title): file for title, file in tables.items()}
    return next((by_key[title] for title in IMARIS_POSITIONS if title in by_key), None)


def imaris_positions(folder: Path) -> list[Path]:
    """The table of positions of each data set in a folder of statistics."""
    if not folder.is_dir() or not any(folder.glob("*[Pp]osition*")):
        return []
    return list(filter(None, map(_imaris_main, _imaris_tables(folder).values())))


def imaris_statistics(positions: Path) -> dict[str, Path]:
    """The other statistics that were exported with a table of positions, by their titles."""
    if len(parts := re.split(r"(?i)(?:nucleus_|cell_)?position", positions.name)) > 1:
        for tables in _imaris_tables(positions.parent, parts[0]).values():
            if _imaris_main(tables) == positions:
                return {title: file for title, file in tables.items() if file != positions}
    return {}
