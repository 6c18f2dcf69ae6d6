"""How to tell the lineage formats that are folders or XML, without loading their readers."""

import re
from pathlib import Path

from embryodb.formats.tables.files import decode, read_bytes

ACETREE_FILE = re.compile(r"(?:.*/)?t(\d+)-nuclei(?:\.gz)?")
TGMM_FILE = re.compile(r"[^.].*frame(\d+)\.xml(?:\.gz)?")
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
    return next((place for place in places if place.is_file()), None)


def xml_root(head: bytes) -> str | None:
    """The tag of the first element, if this is the start of an XML file."""
    found = re.match(r"\s*(?:(?:<!--.*?-->|<[?!][^>]*>)\s*)*+<(\w+)", decode(head), re.S)
    return found[1] if found else None


def is_acetree(path: Path, members: list[str], head: bytes) -> bool:
    """Whether this is AceTree's configuration, or a zip or a folder with its nuclei files."""
    within = any(map(ACETREE_FILE.fullmatch, members)) or any(path.glob("nuclei/t*-nuclei*"))
    return within or xml_root(head) == "embryo"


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
