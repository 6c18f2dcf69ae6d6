"""The reference file: a zip of a card and of one canonical specimen's tables. It is anyone's data, and runs no code."""

import hashlib
import io
import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote, urlsplit
from urllib.request import urlopen

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import AfterValidator, BaseModel, Field

from embryodb.core.arrays import Ints
from embryodb.core.errors import EmbryoDBError, listing, requesting
from embryodb.core.text import bytes_text
from embryodb.formats.files import BAD_DATA, checked, reading
from embryodb.formats.images import address_of
from embryodb.spec import TABLES, arrow_schema

SUFFIX, CARD, VERSION = ".reference", "reference.json", 1
BUILT_IN = Path(__file__).parents[1] / "data"

LINEAGE = ("specimens", "frames", "cells", "nuclei")
REQUIRED = (*LINEAGE, "canonical_cells", "canonical_positions", "reference_arrays")
EXPRESSION = ("expression_spans", "expression_knots", "expression_sources", "expression_rates")
HELD = (*REQUIRED, "contacts", "curated_axes", "reference_annotations", "reference_contacts", *EXPRESSION)

LARGEST_FILE = 100_000_000  # bytes
LARGEST_UNPACKED = 400_000_000  # bytes, of which each value in a table takes 4
LARGEST_CARD = 100_000  # bytes
MOST_JSON = 30_000_000  # bytes
MOST_TEXT = 50_000_000  # bytes in a column
LONGEST_TEXT = 2000  # characters
LARGEST_NUMBER = 1e15  # so that no square overflows
MOST_GENES = 2000
LISTED = 200  # genes or keys of annotations, on a card
TIMEOUT = 60  # seconds that a server may be silent


def _printable(text: str) -> str:
    if len(text) > LONGEST_TEXT or not " ".join(text.split()).isprintable():
        raise ValueError(f"{text[:40]!r} is not plain text of at most {LONGEST_TEXT} characters")
    return text


Text = Annotated[str, AfterValidator(_printable), AfterValidator(lambda text: " ".join(text.split()))]


class Statement(BaseModel, extra="forbid"):
    """The part of a card that its maker writes."""

    description: Text = ""
    sources: list[Text] = []
    terms: Text = "Not stated."
    accuracy: list[Text] = []


class Card(Statement, extra="ignore"):
    species: Text | None = None
    n_embryos: int = Field(ge=1, lt=2**31)
    cells: tuple[int, int]  # in its first frame and in its fullest
    minutes: tuple[float, float] | None = None  # of its first and last frames
    genes: list[Text] = []
    annotations: list[Text] = []


@dataclass(frozen=True)
class Reference:
    card: Card
    tables: dict[str, pa.Table]  # without the column `specimen`
    sha256: str = ""


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUILT_IN.glob(f"*{SUFFIX}"))}


def locate(given: str | Path) -> Path:
    """The file or address that a word means: the file of that name, else the built-in reference."""
    path = Path(given).expanduser()
    return path if path.is_file() else built_in().get(str(given).lower(), path)


def name_of(path: Path) -> str:
    """The name of its specimen."""
    address = address_of(path)
    return Path(unquote(urlsplit(address).path) if address else path).stem


def source_of(path: Path) -> str:
    """Its `source` in `specimens`."""
    return "built in" if path.parent == BUILT_IN else address_of(path) or str(path)


def is_reference(path: Path) -> bool:
    if address := address_of(path):
        return urlsplit(address).path.lower().endswith(SUFFIX)
    if path.suffix.lower() == SUFFIX or not path.is_file():
        return path.is_file()
    with suppress(*BAD_DATA), zipfile.ZipFile(path) as archive:
        return CARD in archive.namelist()
    return False


def schema_of(table: str) -> pa.Schema:
    return (schema := arrow_schema(table)).remove(schema.get_field_index("specimen"))


def write(reference: Reference, out: Path) -> None:
    """The same reference gives the same bytes."""
    card = {"format": "embryodb reference", "version": VERSION, **reference.card.model_dump()}
    members = {CARD: json.dumps(card, indent=1, ensure_ascii=False).encode()}
    for name, rows in reference.tables.items():
        for field in schema_of(name):
            coded = _encoded(rows[field.name].cast(field.type).combine_chunks())
            members |= {f"{name}/{field.name}.{kind}": content for kind, content in coded.items()}
    with zipfile.ZipFile(out, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 9)


def fetch(path: Path) -> bytes:
    """The bytes of a file, or of an address."""
    if not (address := address_of(path)):
        with reading(path, "a reference"), path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    else:
        import fsspec

        web = address.startswith("http")  # which needs no extra
        with requesting(address), urlopen(address, timeout=TIMEOUT) if web else fsspec.open(address) as file:
            content = file.read(LARGEST_FILE + 1)
    if len(content) > LARGEST_FILE:
        raise EmbryoDBError(
            f"{address or path} is over {bytes_text(LARGEST_FILE)}, the limit for a reference."
        )
    return content


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read(path: Path, content: bytes | None = None, *, tables: bool = True) -> Reference:
    """Its tables have the right columns, sorted by their keys. The atlas's rules are still to check."""
    content = fetch(path) if content is None else content
    with reading(address_of(path) or path, "a reference"):
        if not content.startswith(b"PK"):
            raise EmbryoDBError(
                "this is no reference. `embryodb export --format reference` makes one of a pool."
            )
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                card = _card(archive)
                return Reference(card, _tables(archive) if tables else {}, digest(content))
        except pa.ArrowException as error:
            raise ValueError(error) from error


def _unpacked(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    member = archive.getinfo(name)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} is packed by another method than deflate")
    if member.file_size > limit:
        raise EmbryoDBError(
            f"{name} unpacks to more than a reference may hold, which is {bytes_text(limit)} here."
        )
    with archive.open(member) as file:
        return file.read(member.file_size)


def _card(archive: zipfile.ZipFile) -> Card:
    said: Any = json.loads(_unpacked(archive, CARD, LARGEST_CARD))
    if not isinstance(said, dict) or said.get("format") != "embryodb reference":
        raise ValueError(f"{CARD} is of another format")
    if said["version"] != VERSION:
        raise EmbryoDBError(
            f"its format has version {said['version']!r:.20}, and this embryodb reads {VERSION}. Upgrade embryodb."
        )
    return checked(Card, said, "card")


def _tables(archive: zipfile.ZipFile) -> dict[str, pa.Table]:
    sizes = {one.filename: one.file_size for one in archive.infolist()}
    for suffix, limit in ((".json", MOST_JSON), ("", LARGEST_UNPACKED)):
        if sum(size for name, size in sizes.items() if name.endswith(suffix)) > limit:
            raise EmbryoDBError(f"it unpacks to over {bytes_text(limit)}, the limit for a reference.")
    tables = {}
    for name in (name for name in HELD if any(member.startswith(f"{name}/") for member in sizes)):
        schema, order = schema_of(name), TABLES[name].order or TABLES[name].key[1:]
        rows = pa.table([_decoded(archive, f"{name}/{one.name}", one.type) for one in schema], schema=schema)
        tables[name] = rows.sort_by([(key, "ascending") for key in order]) if order else rows
    if missing := [name for name in REQUIRED if not len(tables.get(name, ()))]:
        raise ValueError(f"it has no {listing(missing)}")
    genes = {gene for key in tables.keys() & EXPRESSION for gene in tables[key]["gene"].unique().to_pylist()}
    if len(genes) > MOST_GENES or not all(genes):
        raise ValueError(f"it has over {MOST_GENES:,} genes, or one without a name")
    return tables


def _encoded(column: pa.Array) -> dict[str, bytes]:
    """A column's distinct values in order, each row's place among them, and the lengths of lists."""
    found = {}
    if pa.types.is_list(column.type):
        found["lengths"] = _packed(pc.list_value_length(column).fill_null(-1).to_numpy())
        column = column.flatten()
    distinct = column.unique().sort()
    values = distinct.to_pylist()
    if column.type == pa.float32():  # in as few digits as give the same number
        values = [value and float(str(np.float32(value))) for value in values]
    return found | {
        "json": json.dumps(values, separators=(",", ":")).encode(),
        "codes": _packed(pc.index_in(column, distinct).to_numpy()),
    }


def _decoded(archive: zipfile.ZipFile, name: str, kind: pa.DataType) -> pa.Array:
    if pa.types.is_list(kind):
        lengths = _integers(_unpacked(archive, f"{name}.lengths", LARGEST_UNPACKED))
        items = _decoded(archive, name, kind.value_type)
        offsets = np.r_[0, np.cumsum(lengths.clip(0), dtype=int)]
        if offsets[-1] != len(items) or items.null_count:
            raise ValueError(f"the lists in {name} have gaps")
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=pa.array(lengths < 0))
    values = json.loads(_unpacked(archive, f"{name}.json", MOST_JSON))
    if not isinstance(values, list):
        raise ValueError(f"{name}.json is no list")
    distinct, codes = pa.array(values, kind), _integers(_unpacked(archive, f"{name}.codes", LARGEST_UNPACKED))
    if pa.types.is_floating(kind) and (pc.max(pc.abs(distinct)).as_py() or 0) > LARGEST_NUMBER:
        raise ValueError(f"{name} has numbers above {LARGEST_NUMBER:g}")
    if kind == pa.string():
        for text in filter(None, values):
            _printable(text)
        if (pc.sum(pc.binary_length(distinct).take(codes)).as_py() or 0) > MOST_TEXT:
            raise ValueError(f"{name} has over {bytes_text(MOST_TEXT)} of text")
    return distinct.take(codes)


def _packed(integers: Ints) -> bytes:
    """Differences, with the sign in the lowest bit and like bytes together, which deflate packs well."""
    steps = np.diff(integers, prepend=0).astype("<i4")
    return ((steps << 1) ^ (steps >> 31)).astype("<i4").view(np.uint8).reshape(-1, 4).T.tobytes()


def _integers(content: bytes) -> Ints:
    folded = np.frombuffer(content, np.uint8).reshape(4, -1).T.copy().view("<i4")[:, 0]
    return np.cumsum((folded >> 1) ^ -(folded & 1), dtype=np.int32)
