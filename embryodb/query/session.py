"""A DuckDB connection to one snapshot, and what a typed time or cell means by the rules of its macros."""

import difflib
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import duckdb

from embryodb.core.errors import EmbryoDBError
from embryodb.query.catalog import PREAMBLE, Catalog
from embryodb.store.snapshot import Snapshot, connect

if TYPE_CHECKING:
    from embryodb.core.arrays import Ints
    from embryodb.core.lineage import Lineage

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
                statements = self.connection.extract_statements(query)
                for statement in statements[:-1]:
                    self._bind(statement)
                result = self._bind(statements[-1], parameters) if statements else None
            except (duckdb.CatalogException, duckdb.BinderException) as error:
                if message := _explained(str(error), query, self._catalog.public):
                    raise EmbryoDBError(message) from error
                raise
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


def _explained(error: str, query: str, public: list[str]) -> str | None:
    """Our own message for a common slip. DuckDB can suggest only the names that have been defined so far."""
    if (column := re.search(r'Referenced column "([^"]+)"', error)) and f'"{column[1]}"' in query:
        return f"There is no column \"{column[1]}\". A text takes single quotes: '{column[1]}'."
    if not (missing := re.search(r"Table (Function )?with name (.+) does not exist", error)):
        return None
    called, name = missing.groups()
    if name.lower() in public:
        cure = "a table: filter it with WHERE" if called else "a macro: give its arguments in brackets"
        return f"{name} is {cure}."
    close = difflib.get_close_matches(name.lower(), public, n=1)
    cure = f"Did you mean {close[0]}?" if close else 'The query "SHOW TABLES" lists the tables.'
    return f"There is no table or macro {name}. {cure}"


@contextmanager
def user_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        message = str(error).removeprefix("Invalid Input Error: ")
        if isinstance(error, duckdb.IOException):
            message += "\nIf the file is part of the atlas, `embryodb validate` lists all damage."
        raise EmbryoDBError(message) from error


def rows_at_time(snapshot: Snapshot, specimen: str, lineage: "Lineage", time: str | float) -> "Ints":
    """The rows of the frame nearest to a time. For a fixed specimen, its declared stage will do."""
    query = """SELECT f.frame, f.fault, s.kind = 'fixed' AND abs(s.stage - minutes($time)) < 0.5
        FROM _frame($specimen, $time) f, _stored_specimens($specimen) s"""
    frame, fault, is_its_stage = _first_row(snapshot, query, specimen=specimen, time=str(time))
    if fault and not is_its_stage:
        raise EmbryoDBError(fault)
    return lineage.rows_at(lineage.frames[0] if is_its_stage else frame)


def find_cell(snapshot: Snapshot, specimen: str, lineage: "Lineage", cell: str | int) -> int:
    """The cell of a name or number. Digits that name no cell are a number."""
    if isinstance(cell, str) and cell.isdecimal() and cell not in lineage.cells.name:
        cell = int(cell)
    query = "SELECT cell, fault FROM _cell($specimen, $cell)"
    number, fault = _first_row(snapshot, query, specimen=specimen, cell=cell)
    if fault:
        raise EmbryoDBError(fault)
    return number


def _first_row(snapshot: Snapshot, query: str, **parameters: object) -> tuple[Any, ...]:
    with user_errors():
        return Session(snapshot).relation(query, parameters).fetchall()[0]
