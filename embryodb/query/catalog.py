"""The statements that define views and macros over a manifest's files.

For each stored table T there is a macro `_stored_T(of_specimen := NULL, of_gene := NULL)`, which opens only
the files that it needs, and a view T of all its rows unless `sql/T.sql` defines another. No specimen or gene
name enters a statement: files are looked up by the names' MD5.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from embryodb.spec import TABLES, Manifest
from embryodb.store.scan import column_list, no_rows

_SQL = Path(__file__).with_name("sql")

PREAMBLE = r"""
-- Join tables in the order written. Parquet does not say how few specimens there are, so DuckDB would take a join
-- on `specimen` alone for a cheap one, and pair every row of a specimen with every other.
SET disabled_optimizers = 'join_order';
-- The atlas's folder, as a glob that matches itself alone.
SET VARIABLE _root = regexp_replace(coalesce(getvariable('atlas'), '.'), '([\[*?])', '[\1]', 'g');"""

_HEADER = """\
-- The views and macros of this embryodb atlas, for any DuckDB client. Each commit writes this file anew.
-- Outside the atlas's folder, first say where it is:  SET VARIABLE atlas = 'path/to/study.atlas';
"""


@cache
def _written() -> frozenset[str]:
    return frozenset(path.stem for path in _SQL.glob("*.sql"))


@cache
def _text(name: str) -> str:
    return (_SQL / f"{name}.sql").read_text(encoding="utf-8").strip()


class Catalog:
    """Hands out each definition once, after those that it uses. Views bind when made, which takes time."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        tables = TABLES.keys() | manifest["tables"].keys()
        self.public = sorted(name for name in _written() | tables if not name.startswith("_"))
        self._pending = {
            *_written(),
            *tables,
            *(f"_{kind}_{table}" for kind in ("stored", "files") for table in tables),
        }

    def needed_by(self, query: str) -> Iterator[str]:
        """The definitions, not yet handed out, that a user's query may need."""
        words = re.findall(r"\w+", query.lower())
        lists_all = any(
            word in ("show", "information_schema") or word.startswith("duckdb_") for word in words
        )
        return self.define(self.public if lists_all else words)

    def define(self, names: Iterable[str]) -> Iterator[str]:
        for name in names:
            if name in self._pending:
                self._pending.remove(name)
                statement = self._statement(name)
                if not name.startswith("_files_"):
                    yield from self.define(_uses(statement))
                yield statement

    def _statement(self, name: str) -> str:
        if name in _written():
            return _text(name)
        if name.startswith("_files_"):
            return self._files(name.removeprefix("_files_"))
        if name.startswith("_stored_"):
            return self._stored(name.removeprefix("_stored_"))
        if name in TABLES and not (TABLES[name].open and self._manifest["tables"].get(name)):
            return f"CREATE OR REPLACE TEMP VIEW {name} AS FROM _stored_{name}();"
        return f'CREATE OR REPLACE TEMP VIEW "{name}" AS FROM {_scan(name, "union_by_name = true")};'

    def _files(self, table: str) -> str:
        """A variable that maps 'all', each specimen, and each gene of a specimen to the paths of their files."""
        files: dict[str, dict[str, None]] = defaultdict(dict)
        for part in self._manifest["tables"].get(table, []):
            specimen = _md5(part.get("specimen", ""))
            for key in (
                "all",
                specimen,
                *([specimen + _md5(part["gene"].lower())] if "gene" in part else []),
            ):
                files[key][part["path"]] = None
        entries = ",\n".join(f"{key}=[{','.join(paths)}]" for key, paths in files.items())
        return f"SET VARIABLE _files_{table} = '{{{entries}}}'::MAP(VARCHAR, VARCHAR[]);"

    def _stored(self, table: str) -> str:
        head = f"CREATE OR REPLACE TEMP MACRO _stored_{table}(of_specimen := NULL, of_gene := NULL) AS TABLE"
        spec = TABLES[table]
        if not self._manifest["tables"].get(table):
            return f"{head} {no_rows(spec)};"
        if not spec.split:
            return f"{head} SELECT {column_list(spec)} FROM {_scan(table)};"
        by_gene = "gene" in spec.split
        key = "md5(of_specimen)" + " || coalesce(md5(lower(of_gene)), '')" * by_gene
        path = "regexp_extract(_file, 'tables/[^/]+/[^/]+$')"
        tests = [
            f"(of_specimen IS NULL OR list_contains(getvariable('_files_{table}')[{key}], {path}))",
            "(of_specimen IS NULL OR _specimen = of_specimen)",
            *["(of_gene IS NULL OR lower(_gene) = lower(of_gene))"] * by_gene,
        ]
        # Beside the arguments, the columns go by other names, or they would capture a caller's bare `specimen`.
        hidden = ", ".join(f'stored."{column.name}" AS _{column.name}' for column in spec.columns)
        shown = ", ".join(f'_{column.name} AS "{column.name}"' for column in spec.columns)
        scan = f"SELECT {hidden}, stored.filename AS _file FROM {_scan(table)} stored"
        return f"{head} SELECT {shown} FROM (\nFROM ({scan})\nWHERE {' AND '.join(tests)});"


def _uses(statement: str) -> list[str]:
    """The tables and macros that one of our own statements names. A column or alias may share their names."""
    code = re.sub(r"--.*", "", statement)
    found = re.findall(r"\b(?:(_files_\w+)|(\w+)(?=\()|(?:FROM|JOIN)\s+(\w+))", code)
    return ["".join(groups) for groups in found]


def _md5(name: str) -> str:
    return hashlib.md5(name.encode(), usedforsecurity=False).hexdigest()


def _scan(table: str, *options: str) -> str:
    files = f"[getvariable('_root') || '/' || path FOR path IN getvariable('_files_{table}')['all']]"
    return f"read_parquet({', '.join([files, 'hive_partitioning = false', *options])})"


def script(manifest: Manifest) -> str:
    """The text of atlas.sql."""
    catalog = Catalog(manifest)
    return "\n\n".join([_HEADER + PREAMBLE, *catalog.define(catalog.public)]) + "\n"
