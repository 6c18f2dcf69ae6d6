"""The statements that define views and macros over a manifest's files.

For each stored table T there is a macro `_stored_T(of_specimen := NULL, of_gene := NULL)`, which opens only
the files that it needs, and a view T of all its rows unless `sql/T.sql` defines another. No specimen or gene
name enters a statement: files are looked up by the names' MD5.

That macro has two forms. The general one lists every file and filters the list, at a cost for each file. The direct
one lists only the specimen's files, but DuckDB cannot bind it where the specimen or gene is a column.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from pathlib import Path
from unicodedata import normalize

from embryodb.core.names import composed
from embryodb.spec import TABLES, Manifest
from embryodb.store.snapshot import column_list, column_value, no_rows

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

    def __init__(self, manifest: Manifest, *, direct: bool = False) -> None:
        self._manifest, self.direct = manifest, direct
        tables = TABLES.keys() | manifest["tables"].keys()
        self.public = sorted(name for name in _written() | tables if not name.startswith("_"))
        self._pending = {
            *_written(),
            *tables,
            "_spelling",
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

    def switch(self) -> list[str]:
        """Change to the other form of the `_stored_` macros. Gives anew those that were handed out."""
        self.direct = not self.direct
        return [self._stored(table) for table in TABLES if f"_stored_{table}" not in self._pending]

    def _statement(self, name: str) -> str:
        if name in _written():
            return _text(name)
        if name == "_spelling":
            return self._spelling()
        if name.startswith("_files_"):
            return self._files(name.removeprefix("_files_"))
        if name.startswith("_stored_"):
            return self._stored(name.removeprefix("_stored_"))
        if name in TABLES and not (TABLES[name].open and self._manifest["tables"].get(name)):
            return f"CREATE OR REPLACE TEMP VIEW {name} AS FROM _stored_{name}();"
        return f'CREATE OR REPLACE TEMP VIEW "{name}" AS FROM {_scan(name, "union_by_name = true")};'

    def _spelling(self) -> str:
        """A macro for the gene that a name means: that of this spelling, else the only one that differs in case."""
        parts = (part for parts in self._manifest["tables"].values() for part in parts)
        lowered = {gene: composed(gene).lower() for part in parts if (gene := part.get("gene"))}
        spellings = Counter(lowered.values())
        known = {_md5(composed(gene)): gene for gene in lowered}
        known |= {"_" + _md5(word): gene for gene, word in lowered.items() if spellings[word] == 1}
        entries = ",\n".join(f"{key}={gene.encode().hex()}" for key, gene in known.items())
        return f"""SET VARIABLE _genes = '{{{entries}}}'::MAP(VARCHAR, VARCHAR);
CREATE OR REPLACE TEMP MACRO _spelling(of_gene) AS coalesce(decode(unhex(coalesce(
    getvariable('_genes')[md5(nfc_normalize(of_gene::VARCHAR))],
    getvariable('_genes')['_' || md5(lower(nfc_normalize(of_gene::VARCHAR)))]))), of_gene::VARCHAR);"""

    def _files(self, table: str) -> str:
        """A variable that maps 'all', each specimen, and each gene of a specimen to the paths of their files."""
        files: dict[str, dict[str, None]] = defaultdict(dict)
        specimens = {part["specimen"] for part in self._manifest["tables"].get("specimens", [])}
        for part in self._manifest["tables"].get(table, []):
            name = part.get("specimen", "")
            genes = ["", *([_md5(part["gene"])] if "gene" in part else [])]
            forms = [name, *({normalize("NFD", name)} - specimens)]  # as macOS may write its accents
            for key in ("all", *(_md5(form) + gene for form in forms for gene in genes)):
                files[key][part["path"]] = None
        entries = ",\n".join(f"{key}=[{','.join(paths)}]" for key, paths in files.items())
        return f"SET VARIABLE _files_{table} = '{{{entries}}}'::MAP(VARCHAR, VARCHAR[]);"

    def _stored(self, table: str) -> str:
        head = f"CREATE OR REPLACE TEMP MACRO _stored_{table}(of_specimen := NULL, of_gene := NULL) AS TABLE"
        spec, version = TABLES[table], self._manifest["version"]
        if not self._manifest["tables"].get(table):
            return f"{head} {no_rows(spec)};"
        if not spec.split:
            return f"{head} SELECT {column_list(spec, version)} FROM {_scan(table)};"
        by_gene = "gene" in spec.split
        key = "md5(of_specimen)" + " || coalesce(md5(_spelling(of_gene)), '')" * by_gene
        files = f"getvariable('_files_{table}')"
        tests = [
            "(of_specimen IS NULL OR _specimen IN (of_specimen, nfc_normalize(of_specimen::VARCHAR)))",
            *["(of_gene IS NULL OR _gene = _spelling(of_gene))"] * by_gene,
        ]
        # Beside the arguments, the columns go by other names, or they would capture a caller's bare `specimen`.
        hidden = ", ".join(
            f"{column_value(column, version, 'stored.')} AS _{column.name}" for column in spec.columns
        )
        shown = ", ".join(f'_{column.name} AS "{column.name}"' for column in spec.columns)
        if self.direct:  # where there is no such file, any other gives the columns
            paths = f"coalesce({files}[coalesce({key}, 'all')], {files}['all'][:1])"
            scan = f"SELECT {hidden} FROM {_read(paths)} stored"
        else:
            path = r"regexp_extract(replace(_file, '\', '/'), 'tables/[^/]+/[^/]+$')"  # Windows gives either
            tests.insert(0, f"(of_specimen IS NULL OR list_contains({files}[{key}], {path}))")
            scan = f"SELECT {hidden}, stored.filename AS _file FROM {_scan(table)} stored"
        return f"{head} SELECT {shown} FROM (\nFROM ({scan})\nWHERE {' AND '.join(tests)});"


@lru_cache(512)
def _uses(statement: str) -> list[str]:
    """The tables and macros that one of our own statements names. A column or alias may share their names."""
    code = re.sub(r"--.*", "", statement)
    found = re.findall(r"\b(?:(_files_\w+)|(\w+)(?=\()|(?:FROM|JOIN)\s+(\w+))", code)
    return ["".join(groups) for groups in found]


def _md5(name: str) -> str:
    return hashlib.md5(name.encode(), usedforsecurity=False).hexdigest()


def _scan(table: str, *options: str) -> str:
    return _read(f"getvariable('_files_{table}')['all']", *options)


def _read(paths: str, *options: str) -> str:
    files = f"[getvariable('_root') || '/' || _path FOR _path IN {paths}]"
    return f"read_parquet({', '.join([files, 'hive_partitioning = false', *options])})"


def script(manifest: Manifest) -> str:
    """The text of atlas.sql."""
    catalog = Catalog(manifest)
    return "\n\n".join([_HEADER + PREAMBLE, *catalog.define(catalog.public)]) + "\n"
