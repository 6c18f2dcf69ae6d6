"""A file to import with what the user says about it, from the command line or a row of a sample sheet."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from embryodb.core.errors import EmbryoDBError
from embryodb.core.options import several
from embryodb.formats.units import VOXELS, micrometres, parse_minutes, unit_word

SUFFIXES = re.compile(
    r"(?i)(?<=.)(\.(gz|zip|csv|tsv|txt|xlsx|parquet|apo|ano|xml|mastodon|geff|h5|hdf5"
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
    labels: Path | None = None
    cell_labels: Path | None = None
    nuclei_channel: str | None = None
    gene_region: str | None = None
    axes: str | None = None
    series: int | None = None
    link: bool = False
    masks_only: bool = False
    replace: bool = False
    own: Mapping[str, object] = field(default_factory=dict)  # a sheet's other columns
    place: str | None = None  # its row in a sheet

    @property
    def specimen(self) -> str:
        return self.name if self.name is not None else SUFFIXES.sub("", self.file.absolute().name)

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
    genes = [entry.partition("=")[0].strip().lower() for entry in entries]
    for entry, gene in zip(entries, genes, strict=True):
        if not gene or entry.endswith("=") or genes.count(gene) > 1:
            raise EmbryoDBError(
                f"{what}: '{entry}' is incomplete or repeated. Give each once, as G or G=COLUMN."
            )
        if DATE.fullmatch(gene):
            raise EmbryoDBError(
                f"{what}: '{entry}' is a date, as a spreadsheet makes of Oct4 or Sept7. Format the column as "
                "text, and type the gene again."
            )
    return tuple(entries)


def _path(value: str | Path, _: str) -> Path:
    return Path(value).expanduser()


_PARSERS: dict[str, Callable[[Any, str], Any]] = {
    **dict.fromkeys(("file", "links", "labels", "cell_labels"), _path),
    **dict.fromkeys(("fixed", "rescale", "link", "masks_only", "replace"), _switch),
    **dict.fromkeys(("until_frame", "series"), _whole),
    "gene": _genes,
    "voxel_size": _voxel_size,
    "units": _units,
    "frame_minutes": _interval,
    "start_time": parse_minutes,
    "stage": _age,
    "temperature": lambda value, what: _number(value, what, r"(?i)\s*[°º]?\s*C?$"),
}
