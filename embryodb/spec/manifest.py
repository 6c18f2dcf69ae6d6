"""`atlas.json`: which files make up a snapshot. Plain dictionaries, so that unknown fields survive."""

import re
from typing import Literal, NamedTuple, NotRequired

from typing_extensions import TypedDict

from embryodb.spec.tables import TABLES

FORMAT_VERSION = 2  # of the tables
BLOCKED_VERSION = 3  # the same with `blocks`, whose rows a reader of version 2 would take for sorted
IMAGES = "images"  # stands for the table in the key of an image group

TABLE_NAME = re.compile(r"[a-z][a-z0-9_]*")
PART_PATH = re.compile(r"tables/[a-z][a-z0-9_]*/\w[\w.-]*\.parquet|images/\w[\w.-]*", re.ASCII)

MANIFEST_RULES = {
    "schema": "atlas.json follows its JSON Schema.",
    "newest": "atlas.json is not older than the newest snapshot.",
    "unique": "No two parts have the same id, or the same key.",
    "current": "A part's `inputs` are in the snapshot, and its `absent` keys are not.",
    "file": "Each listed file is in the atlas and can be read.",
    "checksum": "A file has the listed size and SHA-256.",
    "rows": "The parts in a file cover its rows exactly.",
    "columns": "A file has all of its table's columns.",
    "types": "They have the table's types.",
    "split": "A part's rows have its specimen, gene and target.",
    "order": "A part's rows are sorted as its table says, within its `blocks` if it has any.",
}


class Key(NamedTuple):
    """What a part is about. A snapshot has at most one part for each key."""

    table: str
    specimen: str | None = None
    gene: str | None = None
    target: str | None = None
    name: str | None = None

    def __str__(self) -> str:
        return f"{self.table} of {', '.join(repr(word) for word in self[1:] if word) or 'the atlas'}"


class Part(TypedDict):
    """A run of rows in one Parquet file, or one image group."""

    id: str
    """Names this content. It stays the same when the rows move to another file."""
    run: str
    """The run that wrote it."""
    stage: str
    """That run's command."""
    specimen: NotRequired[str]
    gene: NotRequired[str]
    target: NotRequired[str]
    name: NotRequired[str]
    """Tells apart parts that agree in specimen, gene and target."""
    path: NotRequired[str]
    """The file or group, relative to the atlas. Only a linked image has none."""
    link: NotRequired[str]
    """The absolute path or URL of an image that is stored elsewhere."""
    rows: NotRequired[int]
    first_row: NotRequired[int]
    """Where the rows start, in a file that holds several parts."""
    blocks: NotRequired[list[int]]
    """Of `nuclei`: the frames at which blocks start. The file has block after block, each sorted as the table says."""
    bytes: NotRequired[int]
    """The size of the whole file."""
    sha256: NotRequired[str]
    """Of the whole file."""
    inputs: NotRequired[list[str]]
    """Ids of the parts that it was derived from. It is retired when one of them goes."""
    absent: NotRequired[list[list[str | None]]]
    """Keys (table, specimen, gene, target, name) that its run looked for in vain. It is retired when one comes."""
    digest: NotRequired[str]
    """Of the inputs, options and release that gave it. While these stay the same, its stage does nothing."""
    steps: NotRequired[dict[str, str]]
    """For each stage of a study that led to it, a digest of that step's files and options."""
    attributes: NotRequired[dict[str, object]]
    """What an image's metadata cannot hold."""


class Manifest(TypedDict):
    """One snapshot of an embryodb atlas."""

    format: Literal["embryodb"]
    version: int
    """The format version: 3 if a part has `blocks`, and else 2. A reader refuses one that it does not know."""
    commit: int
    """Counts commits; 0 is the empty atlas."""
    previous: int | None
    """The commit that `undo` returns to."""
    tables: dict[str, list[Part]]
    images: list[Part]


def empty_manifest() -> Manifest:
    return Manifest(format="embryodb", version=FORMAT_VERSION, commit=0, previous=None, tables={}, images=[])


def groups_of(manifest: Manifest) -> list[tuple[str, list[Part]]]:
    """The parts of each table, and of `IMAGES`."""
    return [*manifest["tables"].items(), (IMAGES, manifest["images"])]


def version_of(manifest: Manifest) -> int:
    """The earliest format version that describes a manifest of current tables."""
    blocked = any("blocks" in part for part in manifest["tables"].get("nuclei", ()))
    return BLOCKED_VERSION if blocked else FORMAT_VERSION


def key_of(table: str, part: Part) -> Key:
    """Parts of the history, and of tables that this version does not know, never replace one another."""
    keyed = table == IMAGES or (table in TABLES and TABLES[table].role != "history")
    name = part.get("name") if keyed else part["id"]
    return Key(table, part.get("specimen"), part.get("gene"), part.get("target"), name)
