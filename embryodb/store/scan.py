"""DuckDB over a snapshot's files."""

import re

import duckdb

from embryodb.spec import Table
from embryodb.store.snapshot import Snapshot


def connect(snapshot: Snapshot) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config={"python_enable_replacements": False})
    connection.execute("SET parquet_metadata_cache = true")
    if snapshot.remote_tables:
        connection.register_filesystem(snapshot.remote_tables)
    return connection


def literal_path(path: str) -> str:
    """DuckDB reads paths as globs; this one matches itself alone."""
    return re.sub(r"([\[*?])", r"[\1]", path)


def column_list(table: Table) -> str:
    return ", ".join(f'"{column.name}"' for column in table.columns)


def no_rows(table: Table) -> str:
    typed = ", ".join(f'NULL::{column.type} AS "{column.name}"' for column in table.columns)
    return f"SELECT {typed} WHERE false"
