"""Imaris's statistics: a table of positions, with the other tables of its folder or workbook joined by ID."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from embryodb.core.errors import EmbryoDBError, listing
from embryodb.formats.registry import Embryo, ReadOptions
from embryodb.formats.tables import columns, nuclei
from embryodb.formats.tables.files import ZIP, read_bytes
from embryodb.formats.tables.headers import key
from embryodb.formats.tables.table import Table, read_sheets, read_table
from embryodb.formats.tracks.signatures import IMARIS_POSITIONS, imaris_positions, imaris_statistics
from embryodb.formats.units import minutes

EXPECTED = ("Unit", "Category", "Collection", "Time", "TrackID", "ID")
POSITION = re.compile(r"(?:nucleus|cell)?position([xyz])(?:referenceframe)?")


def read(path: Path, options: ReadOptions) -> Iterator[Embryo]:
    positions, others = _tables(path)
    table, notes = _plain(positions), Counter[str]()
    wanted = {key(name) for name in (*options.genes, *options.columns)}
    added: dict[str, pa.Array] = {}
    for title, other in others.items():
        joined = _statistics(title, other, table, wanted)
        notes["tables of statistics are not of single objects, and were left out"] += not joined
        added |= joined
    # A statistic must not stand in for a column of the positions, as "Time Index" would.
    taken = {key(word) for word in (*nuclei.EXPECTED, *(one.name for one in table.columns))}
    added = {name: values for name, values in added.items() if key(name) not in taken}
    if table.find("time"):
        added = {name: values for name, values in added.items() if not name.startswith("Time (")}
    table = replace(table, headers=[*table.headers, *added], cells=[*table.cells, *added.values()])
    for embryo in nuclei.embryos_of(table, options):
        yield replace(embryo, lineage=replace(embryo.lineage, notes=embryo.lineage.notes + notes))


def _tables(path: Path) -> tuple[Table, dict[str, Table]]:
    """The table of positions, and the others by their titles."""
    if path.is_dir():
        if len(found := imaris_positions(path)) > 1:
            raise EmbryoDBError(
                f"it holds {listing(file.name for file in found)}. Give these files, or folder/*."
            )
        path = found[0]
    if read_bytes(path, 4) != ZIP:
        others = imaris_statistics(path)
        return read_table(path, EXPECTED), {
            title: read_table(file, EXPECTED) for title, file in others.items()
        }
    sheets = read_sheets(path, EXPECTED)
    placed = [
        title for title, one in sheets.items() if any(POSITION.fullmatch(key(c.name)) for c in one.columns)
    ]
    main = min(placed or sheets, key=lambda title: key(title) not in IMARIS_POSITIONS[:1])
    return sheets.pop(main), sheets


def _plain(table: Table) -> Table:
    """Positions with the headers of a plain table, from those of any version of Imaris."""
    headers = []
    for column in (table := table.drop(table.find("Death"))).columns:
        name, unit = key(column.name), f" ({column.unit})" if column.unit else ""
        if axis := POSITION.fullmatch(name):
            headers.append(axis[1] + unit)
        elif name in ("time", "birth") and (minutes(column.unit) or name == "birth"):
            headers.append("time" + unit if minutes(column.unit) else "frame")
        elif name == "time" and (column.numbers() % 1 == 0).all() and not table.find("Time Index"):
            headers.append("frame")
        else:
            headers.append("TrackID" if name in ("trackid", "parent") else column.header)
    if not any(header.split(" ")[0] == "x" for header in headers):
        raise EmbryoDBError(
            "this is one of Imaris's statistics. Give its folder, or the file of positions in it."
        )
    return replace(table, headers=headers)


def _statistics(title: str, table: Table, positions: Table, wanted: set[str]) -> dict[str, pa.Array]:
    """A table's values for each row of `positions`. They stand before its column Unit."""
    ids, own, unit, channel = (
        table.find("ID"),
        positions.find("ID"),
        table.find("Unit"),
        table.find("Channel"),
    )
    if not (ids and own and unit and len(table)) or table.find("Variable"):
        return {}
    values = [one for one in table.columns[: table.columns.index(unit)] if one.values().type != pa.string()]
    channels = channel.text().fill_null("").to_numpy(False) if channel else np.full(len(table), "")
    found = {}
    for number in (distinct := np.unique(channels)):
        rows = np.flatnonzero(channels == number)
        row = columns.look_up(own.ids(), ids.ids().take(rows))
        for column in values if (row >= 0).any() else ():
            name = title if len(values) == 1 else column.header
            name = (f"{name} Ch={number}" if len(distinct) > 1 else name).replace(" ", "_")
            if key(name) not in wanted:
                name = name.removesuffix("_Img=1")
            if key(name) in ("volume", "time") and unit.cells[0].is_valid:
                name = f"{name} ({unit.cells[0]})"
            found[name] = pa.array(column.numbers(optional=True)[rows[row]], mask=row < 0)
    return found
