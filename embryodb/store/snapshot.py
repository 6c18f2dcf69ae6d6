"""One commit of an atlas, held open: its files stay until the snapshot is closed."""

import difflib
import os
import re
import weakref
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import duckdb

from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.names import composed, find_name
from embryodb.spec import IMAGES, Column, Key, Manifest, Part, Table
from embryodb.spec.manifest import groups_of, key_of
from embryodb.store.history import read_manifest, snapshot_file
from embryodb.store.locks import lease

if TYPE_CHECKING:
    import pyarrow as pa
    from fsspec import AbstractFileSystem

    from embryodb.store.remote import TableFiles

Parts = dict[Key, Part]


class Snapshot:
    def __init__(
        self,
        root: str,
        manifest: Manifest,
        *,
        lease: BinaryIO | None = None,
        filesystem: "AbstractFileSystem | None" = None,
    ) -> None:
        self.root = root  # an absolute path, or a URL
        self.manifest = manifest
        self.filesystem = filesystem  # None for a local atlas
        self._release = lease and weakref.finalize(self, lease.close)  # also when it is no longer used
        self.verified: set[str] = set()  # the paths whose checksums have been found right

    def close(self) -> None:
        if self._release:
            self._release()

    def locate(self, part: Part) -> str:
        """The path or URL of a part's file or image group."""
        return f"{self.root}/{part['path']}" if "path" in part else part["link"]

    @cached_property
    def remote_tables(self) -> "TableFiles | None":
        if not self.filesystem:
            return None
        from embryodb.store.remote import TableFiles

        return TableFiles(self)

    @property
    def table_root(self) -> str:
        """What DuckDB puts before a part's path."""
        return self.remote_tables.ROOT if self.remote_tables else self.root

    def open_file(self, part: Part) -> BinaryIO:
        path = f"{self.table_root}/{part['path']}"
        return self.remote_tables.open(path) if self.remote_tables else open(path, "rb")

    @cached_property
    def by_key(self) -> Parts:
        return parts_of(self.manifest)

    def without(self, keys: Collection[Key]) -> "Snapshot":
        kept = {key: part for key, part in self.by_key.items() if key not in keys}
        return Snapshot(self.root, with_parts(self.manifest, kept), filesystem=self.filesystem)

    @cached_property
    def _by_specimen(self) -> dict[tuple[str, str | None], list[Part]]:
        found = defaultdict(list)
        for key, part in self.by_key.items():
            found[key.table, key.specimen].append(part)
        return found

    def parts(
        self,
        table: str,
        specimen: str | None = None,
        *,
        gene: str | None = None,
        target: str | None = None,
        name: str | None = None,
    ) -> list[Part]:
        """The parts of a table, or of `IMAGES`, that agree with all that is given."""
        if specimen is not None:
            candidates = self._by_specimen.get((table, self.specimen(specimen)), [])
        elif table == IMAGES:
            candidates = self.manifest["images"]
        else:
            candidates = self.manifest["tables"].get(table, [])
        gene, target = gene and self.gene(gene), target and self.specimen(target)
        return [
            part
            for part in candidates
            if (gene is None or part.get("gene") == gene)
            and (target is None or part.get("target") == target)
            and (name is None or part.get("name") == name)
        ]

    @cached_property
    def _keys_by_id(self) -> dict[str, Key]:
        return {part["id"]: key for key, part in self.by_key.items()}

    def inputs_of(self, part: Part) -> list[Key]:
        """The keys that a part was derived from, with those that were absent."""
        present = [self._keys_by_id[source] for source in part.get("inputs", ())]
        return present + list(map(Key._make, part.get("absent", ())))

    def row_count(
        self, table: str, specimen: str | None = None, *, gene: str | None = None, target: str | None = None
    ) -> int:
        """The rows in the `parts` of a table, by the manifest alone."""
        return sum(part["rows"] for part in self.parts(table, specimen, gene=gene, target=target))

    def read(
        self,
        table: str,
        specimen: str | None = None,
        *,
        gene: str | None = None,
        target: str | None = None,
        name: str | None = None,
        columns: Sequence[str] | None = None,
    ) -> "pa.Table":
        """The stored rows of those parts, in the order in which they were written; no rows if there are none."""
        from embryodb.store.parquet import read_parts

        parts = self.parts(table, specimen, gene=gene, target=target, name=name)
        return read_parts(self, table, parts, columns)

    @cached_property
    def specimens(self) -> list[str]:
        return [part["specimen"] for part in self.parts("specimens")]

    @cached_property
    def genes(self) -> list[str]:
        return list(dict.fromkeys(key.gene for key in self.by_key if key.gene))

    def gene(self, name: str) -> str:
        """The gene that a name means: that of this spelling, else the only one that differs in letter case."""
        return find_name(name, self.genes) or composed(name)

    def specimen(self, name: str) -> str:
        """The atlas's spelling of a specimen's name, whose accents may be composed or not; else the composed one."""
        if name.isascii() or name in self.specimens:
            return name
        return next((other for other in self.specimens if composed(other) == composed(name)), composed(name))

    def require(self, specimen: str) -> str:
        """The atlas's spelling of a specimen, which it must have."""
        specimen = self.specimen(specimen)
        if Key("specimens", specimen) in self.by_key:
            return specimen
        cure = f"It has: {listing(self.specimens)}." if self.specimens else "It is empty."
        if close := difflib.get_close_matches(specimen, self.specimens, n=3):
            cure = f"Did you mean {' or '.join(map(repr, close))}?"
        raise EmbryoDBError(f"{self.root} has no specimen {specimen!r}. {cure}")


def parts_of(manifest: Manifest) -> Parts:
    return {key_of(table, part): part for table, parts in groups_of(manifest) for part in parts}


def with_parts(manifest: Manifest, parts: Parts) -> Manifest:
    """A copy of a manifest that lists these parts."""
    tables = defaultdict(list)
    for key, part in parts.items():
        tables[key.table].append(part)
    images = tables.pop(IMAGES, [])
    return {**manifest, "tables": dict(tables), "images": images}


def readable_path(path: Path) -> Path:
    """DuckDB and Arrow take paths as UTF-8."""
    if (shown := str(path).encode(errors="backslashreplace").decode()) != str(path):
        raise EmbryoDBError(f"The path {shown} is not UTF-8. Rename it.")
    return path


def open_snapshot(atlas: str | os.PathLike[str], commit: int | None = None) -> Snapshot:
    """The current snapshot of a local atlas, or an earlier one."""
    root = readable_path(Path(atlas).expanduser().resolve())
    manifest = read_manifest(root, commit)
    while (held := lease(snapshot_file(root, manifest["commit"]))) is None:
        # Either `gc` took that snapshot just now, or the atlas was copied without its history.
        manifest, tried = read_manifest(root, commit), manifest
        if manifest["commit"] == tried["commit"]:
            break
    return Snapshot(str(root), manifest, lease=held)


def connect(snapshot: Snapshot) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config={"python_enable_replacements": False})
    connection.execute("SET parquet_metadata_cache = true")
    if snapshot.remote_tables:
        connection.register_filesystem(snapshot.remote_tables)
    return connection


def literal_path(path: str) -> str:
    """DuckDB reads paths as globs; this one matches itself alone."""
    return re.sub(r"([\[*?])", r"[\1]", path)


def column_value(column: Column, version: int, alias: str = "") -> str:
    """A column of a file of some format version, which may be too old to have it."""
    return f"NULL::{column.type}" if column.since > version else f'{alias}"{column.name}"'


def column_list(table: Table, version: int) -> str:
    return ", ".join(f'{column_value(column, version)} AS "{column.name}"' for column in table.columns)


def no_rows(table: Table) -> str:
    typed = ", ".join(f'NULL::{column.type} AS "{column.name}"' for column in table.columns)
    return f"SELECT {typed} WHERE false"
