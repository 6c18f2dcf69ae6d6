"""The `sql` command: a query's result as a table, CSV, TSV, JSON or Parquet."""

import io
import logging
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TextIO

import duckdb

from embryodb.atlas import AtlasLike, open
from embryodb.core.errors import EmbryoDBError
from embryodb.core.files import new_output
from embryodb.core.options import require_choice
from embryodb.core.report import Report
from embryodb.core.text import FORMULA, aligned, bytes_text
from embryodb.query.session import user_errors

if TYPE_CHECKING:
    import pandas as pd

TABLE_ROWS = 10_000

Format = Literal["table", "csv", "tsv", "json", "parquet"]

_SUFFIXES: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".json": "json",
    ".parquet": "parquet",
    ".txt": "table",
}


@dataclass(frozen=True)
class Answer(Report):
    """A lazy result. `str` gives its text, `table` a DataFrame, and `relation` DuckDB's own."""

    relation: duckdb.DuckDBPyRelation
    format: Format

    @property
    def table(self) -> "pd.DataFrame":
        with user_errors():
            return self.relation.df()

    def __str__(self) -> str:
        text = io.StringIO()
        self.write(text)
        return text.getvalue().removesuffix("\n")

    def write(self, stream: TextIO) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder, "answer"))
            with Path(folder, "answer").open(encoding="utf-8", newline="") as file:
                shutil.copyfileobj(file, stream)

    def save(self, path: Path) -> None:
        with user_errors():
            if self.format == "table":
                path.write_text(self._table() + "\n", encoding="utf-8", newline="\n")
            elif self.format in ("csv", "tsv"):
                rows = self._with_text(rf"regexp_replace({{}}, '{FORMULA}', '''\0')", "varchar", _inert)
                rows.write_csv(str(path), sep="," if self.format == "csv" else "\t")
            elif self.format == "json":
                target = str(path).replace("'", "''")
                self.relation.query("_answer", f"COPY _answer TO '{target}' (FORMAT json, ARRAY true)")
            else:
                self.relation.write_parquet(str(path), compression="zstd")

    def _table(self) -> str:
        # Python would need another package for a time zone.
        rows = self._with_text("{}::VARCHAR", "timestamp with time zone").limit(TABLE_ROWS + 1).fetchall()
        more = f"\nOnly the first {TABLE_ROWS:,} rows are shown. --format csv gives all." * (
            len(rows) > TABLE_ROWS
        )
        return aligned(self.relation.columns, rows[:TABLE_ROWS]) + more

    def _with_text(
        self, template: str, kind: str, header: Callable[[str], str] = str
    ) -> duckdb.DuckDBPyRelation:
        """The relation with an expression applied to each column of one type."""
        columns = enumerate(zip(self.relation.columns, self.relation.types, strict=True), 1)
        return self.relation.select(
            *(
                duckdb.SQLExpression(
                    template.replace("{}", f"#{index}") if type_.id == kind else f"#{index}"
                ).alias(header(name))
                for index, (name, type_) in columns
            )
        )


def _inert(header: str) -> str:
    return re.sub(FORMULA, r"'\g<0>", header)


def sql(
    atlas: AtlasLike,
    query: str,
    *,
    format: Format | None = None,
    out: Path | None = None,
    replace: bool = False,
) -> Answer | None:
    """Answer a query in DuckDB's SQL. "SHOW TABLES" lists the tables.

    Args:
        query: The query.
        format: By default a table, or what the suffix of --out says.
        out: A new file to write in place of standard output.
        replace: Replace that file if it exists.
    """
    opened = open(atlas)
    if format is not None:
        require_choice("--format", format, Format)
    if out is None:
        if format == "parquet":
            raise EmbryoDBError("Parquet is not text: name a file with --out.")
        return Answer(opened.sql(query, output="relation"), format or "table")
    out = Path(out).expanduser()
    format = format or _SUFFIXES.get(out.suffix.lower())
    if format is None:
        raise EmbryoDBError(
            f"{out}: its suffix is none of {', '.join(_SUFFIXES)}. Change it, or give --format."
        )
    empty = out.is_file() and not out.stat().st_size
    with new_output(out, opened.snapshot.root, replace=replace or empty) as staged:
        Answer(opened.sql(query, output="relation"), format).save(staged)
    logging.getLogger("embryodb").info("Wrote %s (%s).", out, bytes_text(out.stat().st_size))
    return None
