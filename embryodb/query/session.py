"""A DuckDB connection to one snapshot."""

import difflib
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import duckdb

from embryodb.errors import EmbryoDBError
from embryodb.query.catalog import PREAMBLE, Catalog
from embryodb.store.scan import connect
from embryodb.store.snapshot import Snapshot

Parameters = Sequence[object] | Mapping[str, object] | None


class Session:
    def __init__(self, snapshot: Snapshot) -> None:
        self.connection = connect(snapshot)
        self._catalog = Catalog(snapshot.manifest)
        self.connection.execute("SET VARIABLE atlas = ?", [snapshot.table_root])
        self.connection.execute(PREAMBLE)
        # A lazy relation keeps its connection alive, and so the snapshot's files.
        weakref.finalize(self.connection, snapshot.close)

    def relation(self, query: str, parameters: Parameters = None) -> duckdb.DuckDBPyRelation:
        """The lazy result of a query's last statement."""
        with user_errors():
            for statement in self._catalog.needed_by(query):
                self.connection.execute(statement)
            try:
                result = self.connection.sql(query, params=parameters)
            except duckdb.CatalogException as error:
                # DuckDB can suggest only the names that have been defined so far.
                if not (
                    missing := re.search(r"Table (?:Function )?with name (.+) does not exist", str(error))
                ):
                    raise
                close = difflib.get_close_matches(missing[1].lower(), self._catalog.public, n=1)
                cure = f"Did you mean {close[0]}?" if close else 'The query "SHOW TABLES" lists the tables.'
                raise EmbryoDBError(f"There is no table or macro {missing[1]}. {cure}") from error
            return self.connection.sql("SELECT true AS success") if result is None else result


@contextmanager
def user_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        message = str(error).removeprefix("Invalid Input Error: ")
        if isinstance(error, duckdb.IOException):
            message += "\nIf the file is part of the atlas, `embryodb validate` lists all damage."
        raise EmbryoDBError(message) from error
