"""A DuckDB connection to one snapshot."""

import difflib
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import duckdb

from embryodb.errors import EmbryoDBError
from embryodb.query.catalog import PREAMBLE, Catalog
from embryodb.store.scan import connect
from embryodb.store.snapshot import Snapshot

Parameters = Sequence[object] | Mapping[str, object] | None


class Session:
    def __init__(self, snapshot: Snapshot) -> None:
        self.connection = connect(snapshot)
        self._catalog = Catalog(snapshot.manifest, direct=True)
        self.connection.execute("SET VARIABLE atlas = ?", [snapshot.table_root])
        self.connection.execute(PREAMBLE)
        # A lazy relation keeps its connection alive, and so the snapshot's files.
        weakref.finalize(self.connection, snapshot.close)

    def relation(self, query: str, parameters: Parameters = None) -> duckdb.DuckDBPyRelation:
        """The lazy result of a query's last statement."""
        with user_errors():
            try:
                for definition in self._catalog.needed_by(query):
                    self._bind(definition)
                *earlier, last = self.connection.extract_statements(query) or [""]
                for statement in earlier:
                    self._bind(statement)
                result = self._bind(last, parameters)
            except duckdb.CatalogException as error:
                # DuckDB can suggest only the names that have been defined so far.
                if not (
                    missing := re.search(r"Table (?:Function )?with name (.+) does not exist", str(error))
                ):
                    raise
                close = difflib.get_close_matches(missing[1].lower(), self._catalog.public, n=1)
                cure = f"Did you mean {close[0]}?" if close else 'The query "SHOW TABLES" lists the tables.'
                raise EmbryoDBError(f"There is no table or macro {missing[1]}. {cure}") from error
            except duckdb.BinderException as error:
                if (
                    not (unknown := re.search(r'Referenced column ("[^"]+")', str(error)))
                    or unknown[1] not in query
                ):
                    raise
                raise EmbryoDBError(
                    f"There is no column {unknown[1]}. A text takes single quotes: '{unknown[1][1:-1]}'."
                ) from error
            return self.connection.sql("SELECT true AS success") if result is None else result

    def _bind(self, statement: Any, parameters: Parameters = None) -> duckdb.DuckDBPyRelation | None:
        """Once a statement has needed the general macros they stay, as a lazy relation binds again."""
        try:
            return self.connection.sql(statement, params=parameters)
        except duckdb.BinderException:
            if not self._catalog.direct:
                raise
        self._switch()
        try:
            return self.connection.sql(statement, params=parameters)
        except duckdb.Error:
            self._switch()
            raise

    def _switch(self) -> None:
        for definition in self._catalog.switch():
            self.connection.execute(definition)


@contextmanager
def user_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        message = str(error).removeprefix("Invalid Input Error: ")
        if isinstance(error, duckdb.IOException):
            message += "\nIf the file is part of the atlas, `embryodb validate` lists all damage."
        raise EmbryoDBError(message) from error
