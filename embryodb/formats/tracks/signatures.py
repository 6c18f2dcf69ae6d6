"""How to tell the lineage formats, and the files that belong together, without loading their readers."""

import re
from pathlib import Path

from embryodb.formats.tables.files import decode, read_bytes
from embryodb.formats.tables.headers import key

ACETREE_FILE = re.compile(r"(?:.*/)?t(\d+)-nuclei(?:\.gz)?")
TGMM_FILE = re.compile(r"[^.].*frame(\d+)\.xml(?:\.gz)?")
ACETREE_ROW = re.compile(rb"\s*\d+,( *(-?\d+|nill),){4}( *-?[\d.]+,){4} *([A-Za-z][^,\n]*)?, *-?\d+,")
NEWICK = re.compile(rb"(\xef\xbb\xbf)?\s*(\[[^]]*]\s*)?\((?=[^)]*[,(])(.*;\s*\Z|[^)]*:\d)", re.S)
IMARIS_TITLE = re.compile(r'[\s,;"]*([^\r\n,;"\t]+)[\s,;"]+=====')
IMARIS_POSITIONS = ("position", "nucleusposition", "cellposition", "positionreferenceframe")  # the best first
CTC_MASK = re.compile(r"(?:mask|man_track)(\d+)\.tiff?", re.IGNORECASE)
CTC_ROWS = re.compile(rb"(\s*\d+[ \t]+\d+[ \t]+\d+[ \t]+(\d+|-1)[ \t\r]*\n)+[\s\d]*")
CTC_TABLES = ("res_track.txt", "man_track.txt")


def geff_groups(path: Path) -> list[Path]:
    """The zarr groups that hold a GEFF graph: the folder itself, or else those directly within it."""
    for pattern in ("", "*/"):
        files = [file for name in (".zattrs", "zarr.json") for file in path.glob(pattern + name)]
        if found := {
            file.parent for file in files if re.search(rb'"geff(_version)?"\s*:', read_bytes(file, 2**24))
        }:
            return sorted(found)
    return []


def ctc_table(path: Path) -> Path | None:
    """The track table of a Cell Tracking Challenge result, of its ground truth, or the table itself."""
    places = [path] if path.name.lower() in CTC_TABLES else []
    places += [path / folder / name for folder in ("", "TRA") for name in CTC_TABLES]
    if found := next((place for place in places if place.is_file()), None):
        return found
    renamed = (
        path.suffix.lower() == ".txt"
        and path.is_file()
        and CTC_ROWS.fullmatch(read_bytes(path, 2**12) + b"\n")
    )
    return path if renamed and any(CTC_MASK.fullmatch(file.name) for file in path.parent.iterdir()) else None


def xml_root(head: bytes) -> str | None:
    """The tag of the first element, if this is the start of an XML file."""
    found = re.match(r"\s*(?:(?:<!--.*?-->|<[?!][^>]*>)\s*)*+<(\w+)", decode(head), re.S)
    return found[1] if found else None


def is_acetree(path: Path, members: list[str], head: bytes) -> bool:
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


def is_astec(head: bytes) -> bool:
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
