"""A file to import with what the user says about it, from the command line or a row of a sample sheet."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from embryodb.core.errors import EmbryoDBError
from embryodb.core.options import require_choice, several
from embryodb.formats.images import address_of
from embryodb.formats.tables.layout import NUMBER, key
from embryodb.formats.tables.table import Column, Table, read_table, without_missing
from embryodb.formats.units import VOXELS, micrometres, minutes, parse_minutes, unit_word
from embryodb.spec import TABLES

Timing = Literal["divisions", "cycles"]

IN_MEMORY = "DataFrame"  # the `place` of a sample that was no file
SUFFIXES = re.compile(
    r"(?i)(?<=.)(\.(gz|zip|csv|tsv|txt|xlsx|parquet|sbd|sbc|nwk|newick|tre|bd5|apo|ano|xml|mastodon|geff|h5|hdf5"
    r"|ome|zarr|tiff?|czi|nd2|lif))+$"
)
DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?-(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)")


@dataclass(frozen=True)
class Sample:
    """The fields are the options of `import_`, parsed: lengths in micrometres and times in minutes."""

    file: Path
    name: str | None = None
    fixed: bool = False
    gene: tuple[str, ...] = ()
    voxel_size: tuple[float, float, float] | None = None
    units: str | None = None
    rescale: bool = False
    frame_minutes: float | None = None
    start_time: float | None = None
    stage: float | None = None
    temperature: float | None = None
    species: str | None = None
    replicate: str | None = None
    until_frame: int | None = None
    links: Path | None = None
    founders: str | None = None
    split_by: tuple[str, ...] = ()
    timing: str | None = None
    labels: Path | None = None
    cell_labels: Path | None = None
    nuclei_channel: str | None = None
    gene_region: Literal["nucleus", "cell", "grown"] | None = None
    axes: str | None = None
    series: int | None = None
    only: tuple[str, ...] = ()
    link: bool = False
    masks_only: bool = False
    replace: bool = False
    own: Mapping[str, object] = field(default_factory=dict)  # from --set, and a sheet's other columns
    place: str | None = None  # its row in a sheet

    @property
    def specimen(self) -> str:
        return self.name if self.name is not None else SUFFIXES.sub("", self.file.absolute().name)

    @property
    def three_sizes(self) -> list[float] | None:
        """The voxel size, where flat data without a depth has that of x."""
        return self.voxel_size and [
            self.voxel_size[2] if math.isnan(side) else side for side in self.voxel_size
        ]

    @property
    def genes(self) -> dict[str, str | None]:
        """Each gene, and its column or channel if one is named."""
        parts = (entry.partition("=") for entry in self.gene)
        return {gene.strip(): source.strip() or None for gene, _, source in parts}


def parse(option: str, value: Any, what: str) -> Any:
    """An option's value as `Sample` holds it. `what` names it in an error."""
    return _PARSERS.get(option, lambda text, _: str(text))(value, what)


def _number(value: object, what: str, unit: str = "") -> float:
    try:
        number = float(re.sub(unit, "", str(value)).replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise EmbryoDBError(f"{what}: '{value}' is not a number. Correct it.")
    return number


def _whole(value: object, what: str) -> int:
    if not (number := _number(value, what)).is_integer():
        raise EmbryoDBError(f"{what}: '{value}' is not a whole number. Correct it.")
    return int(number)


def _switch(value: object, what: str) -> bool:
    word = str(value).lower()
    if word in ("true", "yes", "y", "x", "1", "1.0", "fixed", "wahr", "vrai"):
        return True
    if word in ("false", "no", "n", "0", "0.0", "live", "falsch", "faux"):
        return False
    raise EmbryoDBError(f"{what}: '{value}' is neither yes nor no. Correct it.")


def _interval(value: str | float, what: str) -> float:
    if (found := parse_minutes(value, what)) <= 0:
        raise EmbryoDBError(f"{what}: the time between frames must be above 0, not '{value}'.")
    return found


def _age(value: str | float, what: str) -> float:
    if (found := parse_minutes(value, what)) < 0:
        raise EmbryoDBError(f"{what}: an age cannot be negative, as '{value}' is.")
    return found


def _voxel_size(value: str | float | Iterable[float], what: str) -> tuple[float, float, float]:
    """Z,Y,X from `1,0.09,0.09` or `1 x 0,09 x 0,09 µm`. One size is a cube's, and flat data may omit Z."""
    text = str(value) if isinstance(value, str | float | int) else " ".join(map(str, value))
    words = re.split(r"\s*(?:,\s|[;/x\xd7])\s*|\s+(?=[\d.])", text[:200].strip(" ()[]"))
    if len(words) == 1 and not words[0].startswith("0,"):
        words = [] if re.fullmatch(r"\d+,\d+\D*", words[0]) else words[0].split(",")  # 1,5 is one size or two
    numbers = [re.sub(r"[^\W\d]*$", "", word) for word in words]
    units = [word[len(number) :] for word, number in zip(words, numbers, strict=True)]
    factors = [micrometres(unit or units[-1] or "um") or 0 for unit in units]
    sizes = [_number(number, what) * factor for number, factor in zip(numbers, factors, strict=True)]
    if not 1 <= len(sizes) <= 3 or not all(1e-6 <= size <= 1e6 for size in sizes):
        raise EmbryoDBError(
            f"{what}: '{text}' is no voxel size. Give Z,Y,X in micrometres, as in 1,0.09,0.09."
        )
    z, y, x = {1: sizes * 3, 2: [math.nan, *sizes], 3: sizes}[len(sizes)]
    return z, y, x


def _units(value: str, what: str) -> str:
    if not micrometres(value) and unit_word(value) not in VOXELS:
        raise EmbryoDBError(f"{what}: '{value}' is no unit of length. Give um, nm, mm or pixels.")
    return value


def _genes(value: str | Iterable[str], what: str) -> tuple[str, ...]:
    entries = [entry.strip() for entry in several(value)]
    genes = [entry.partition("=")[0].strip() for entry in entries]
    for entry, gene in zip(entries, genes, strict=True):
        if not gene or entry.endswith("=") or genes.count(gene) > 1:
            raise EmbryoDBError(
                f"{what}: '{entry}' is incomplete or repeated. Give each once, as G or G=COLUMN."
            )
        if DATE.fullmatch(gene.lower()):
            raise EmbryoDBError(
                f"{what}: '{entry}' is a date, as a spreadsheet makes of Oct4 or Sept7. Format the column as "
                "text, and type the gene again."
            )
    return tuple(entries)


def _timing(value: str, what: str) -> str:
    require_choice(what, value, Timing)
    return value


def column_entries(given: str | Iterable[str] | Mapping[str, object]) -> list[str]:
    """The values of `--set` as `NAME=VALUE`. Python may give a mapping, in which None is an empty value."""
    if isinstance(given, Mapping):
        return [f"{name}={'' if value is None else value}" for name, value in given.items()]
    return several(given)


def own_column(entry: str) -> tuple[str, object]:
    """The name and the value in `NAME=VALUE`: a number if it is written as one, and None if it is empty."""
    name, equals, text = (piece.strip() for piece in entry.partition("="))
    if not name or not equals:
        raise EmbryoDBError(f"--set {entry}: write it as NAME=VALUE.")
    if name.lower() in TABLES["specimens"].names:
        raise EmbryoDBError(
            f"--set {entry}: '{name}' is one of the atlas's columns. See --help for its option."
        )
    for number in (int, float):
        with suppress(ValueError):
            if str(number(text)) == text and abs(number(text)) < 2**53:  # so 007 and nan stay text
                return name, number(text)
    return name, text or None


def with_columns(older: Mapping[str, object], newer: Mapping[str, object]) -> dict[str, object]:
    """Own columns with newer values. As in SQL, letter case does not tell two columns apart."""
    spelled = {name.lower(): name for name in older}
    return {**older, **{spelled.get(name.lower(), name): value for name, value in newer.items()}}


def _path(value: str | Path, _: str) -> Path:
    return Path(value).expanduser()


_PARSERS: dict[str, Callable[[Any, str], Any]] = {
    **dict.fromkeys(("file", "links", "labels", "cell_labels"), _path),
    **dict.fromkeys(("fixed", "rescale", "link", "masks_only", "replace"), _switch),
    **dict.fromkeys(("until_frame", "series"), _whole),
    "gene": _genes,
    **dict.fromkeys(("split_by", "only"), lambda value, _: tuple(map(str, several(value)))),
    "timing": _timing,
    "voxel_size": _voxel_size,
    "units": _units,
    "frame_minutes": _interval,
    "start_time": parse_minutes,
    "stage": _age,
    "temperature": lambda value, what: _number(value, what, r"(?i)\s*[°º]?\s*C?$"),
}


# Each option's headers, besides its own name.
SPELLINGS = {field.name: () for field in fields(Sample) if field.name not in ("own", "place")} | {
    "file": ("path", "filename", "file_path", "files"),
    "name": ("specimen", "specimen_name"),
    "fixed": ("kind",),
    "gene": ("genes",),
    "units": ("unit",),
    "frame_minutes": ("frame_interval", "interval", "time_step", "minutes_per_frame"),
    "start_time": ("start",),
    "stage": ("age",),
    "temperature": ("temperature_c", "temp"),
}
TIMES = ("frame_minutes", "start_time", "stage")


def read_sheet(path: Path, defaults: Mapping[str, Any]) -> list[Sample]:
    """The samples of a sheet. An empty cell takes its value from `defaults`."""
    table = read_table(path, [word for option, others in SPELLINGS.items() for word in (option, *others)])
    columns = {option: [table.find(option, *others)] for option, others in SPELLINGS.items()}
    columns["file"] = [table.need("file", *SPELLINGS["file"]).filled()]
    columns["gene"] += [column for column in table.columns if re.fullmatch(r"gene\d+", key(column.header))]
    if not any(columns["voxel_size"]):
        columns["voxel_size"] = _voxel_columns(table)
    if not len(table):
        raise EmbryoDBError(f"{path}: this sheet lists no file. Add a row for each.")

    own = table.rest(*(column for found in columns.values() for column in found))
    texts = {
        option: [(column, _texts(column, option)) for column in found if column]
        for option, found in columns.items()
    }
    samples = []
    for row in range(len(table)):
        given = dict(defaults)
        for option, found in texts.items():
            if words := [word for _, cells in found if (word := cells[row])]:
                what = f"{table.place(row)}, column '{found[0][0].header}'"
                given[option] = _value(option, words, len(found), what, path.parent)
        others = {name: values[row].as_py() for name, values in own.items()}
        filled = {name: value for name, value in others.items() if value is not None}
        given["own"] = with_columns(others, with_columns(given.get("own", {}), filled))
        samples.append(Sample(**given, place=table.place(row)))
    return samples


def _voxel_columns(table: Table) -> list[Column | None]:
    """The columns of a voxel size that is given axis by axis."""
    stems = ("voxel", "voxel_size", "pixel_size")
    z, y, x = (
        [f"{stem}_{axis}" for axis in axes.split() for stem in stems] for axes in ("z", "y xy", "x xy")
    )
    return [table.find(*z), table.need(*y), table.need(*x)] if table.find(*z, *y, *x) else []


def _texts(column: Column, option: str) -> list[str | None]:
    """The cells, with the header's unit on each bare number."""
    cells = (column.text() if option in ("file", "name") else without_missing(column.text())).to_pylist()
    if option in TIMES and all(map(NUMBER.fullmatch, filter(None, cells))):  # by the table's decimal mark
        numbers = column.numbers(optional=True)
        cells = [cell and str(number) for cell, number in zip(cells, numbers, strict=True)]
    if (option in TIMES and minutes(column.unit)) or (option == "voxel_size" and micrometres(column.unit)):
        return [cell and cell + str(column.unit) * cell[-1].isdigit() for cell in cells]
    return cells


def _value(option: str, words: list[str], columns: int, what: str, folder: Path) -> Any:
    if option == "gene":
        return parse(option, list(filter(str.strip, re.split("[,;|\n]", ",".join(words)))), what)
    if option == "voxel_size" and columns > 1:
        if len(words) < columns:
            raise EmbryoDBError(f"{what}: the voxel size lacks an axis. Fill it in.")
        return parse(option, [parse(option, word.replace(",", "."), what)[0] for word in words], what)
    value = parse(option, words[0], what)
    if not isinstance(value, Path) or address_of(value):
        return value
    return folder / str(value).replace("\\", "/")  # a sheet made on Windows has backslashes
