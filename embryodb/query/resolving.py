"""What a time or a cell that a user typed means, by the same rules as in SQL."""

from typing import Any

from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Ints, Lineage
from embryodb.query.session import Session, user_errors
from embryodb.store.snapshot import Snapshot


def rows_at_time(snapshot: Snapshot, specimen: str, lineage: Lineage, time: str | float) -> Ints:
    """The rows of the frame nearest to a time. For a fixed specimen, its declared stage will do."""
    query = """SELECT f.frame, f.fault, s.kind = 'fixed' AND abs(s.stage - minutes($time)) < 0.5
        FROM _frame($specimen, $time) f, _stored_specimens($specimen) s"""
    frame, fault, is_its_stage = _first_row(snapshot, query, specimen=specimen, time=str(time))
    if fault and not is_its_stage:
        raise EmbryoDBError(fault)
    return lineage.rows_at(lineage.frames[0] if is_its_stage else frame)


def find_cell(snapshot: Snapshot, specimen: str, lineage: Lineage, cell: str | int) -> int:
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
