"""DuckDB over a snapshot's files."""

import re

import duckdb

from embryodb.spec import Column, Table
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


def column_value(column: Column, version: int, alias: str = "") -> str:
    """A column of a file of some format version, which may be too old to have it."""
    return f"NULL::{column.type}" if column.since > version else f'{alias}"{column.name}"'


def column_list(table: Table, version: int) -> str:
    return ", ".join(f'{column_value(column, version)} AS "{column.name}"' for column in table.columns)


def no_rows(table: Table) -> str:
    typed = ", ".join(f'NULL::{column.type} AS "{column.name}"' for column in table.columns)
    return f"SELECT {typed} WHERE false"
