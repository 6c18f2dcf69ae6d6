"""Positions, times, volumes and ids from the columns of any table of nuclei."""

import re
from dataclasses import replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.errors import EmbryoDBError, listing
from embryodb.formats.registry import ReadOptions
from embryodb.formats.table import Column, Table
from embryodb.formats.table_layout import NUMBER
from embryodb.formats.units import VOXELS, micrometres, minutes, unit_word
from embryodb.lineage.model import Floats, Ints

Space = Literal["stated", "assumed", "unknown"]


def fold_headers(table: Table, subheaders: bool = False) -> Table:
    """Move the rows without numbers under a header into it: units and, if asked, the subheaders."""
    headers, row = table.headers, 0
    while row < min(3, len(table)):
        cells = [str(column[row].as_py() or "") for column in table.cells]
        if table.cells[0].type != pa.string() or any(map(NUMBER.fullmatch, cells)):
            break
        if any(
            cell.startswith(("(", "[")) or micrometres(cell) or unit_word(cell) in VOXELS for cell in cells
        ):
            cells = [cell and f"({cell.strip('()[]')})" for cell in cells]
        elif not subheaders:
            cells = [""] * len(cells)
        headers = [a if a == b else f"{a} {b}".strip() for a, b in zip(headers, cells, strict=True)]
        row += 1
    return replace(table, headers=headers, cells=[c[row:] for c in table.cells], lines=table.lines[row:])


def nuclei_rows(table: Table) -> Table:
    """The table, which must have rows."""
    if not len(table):
        raise EmbryoDBError(f"{table.path}: this table has no nuclei. Check that it was saved whole.")
    return table


def scale_of(axes: list[Column], unit: str | None, unstated: Space) -> tuple[list[float], Space]:
    """The factor that takes each axis to micrometres, or 1. An axis without a unit has that of the first."""
    unit = next((axis.unit for axis in axes if axis.unit), unit)
    factors = [micrometres(axis.unit or unit) for axis in axes]
    if all(factors):
        return [factor for factor in factors if factor], "stated"
    if any(factors):
        raise EmbryoDBError(
            f"{axes[0].table.path}: only some of {listing(repr(axis.header) for axis in axes)} are lengths. "
            "Put all in micrometres, or remove the units from the headers and give --voxel-size."
        )
    return [1.0] * len(axes), "unknown" if unit else unstated


def positions(axes: list[Column], scale: list[float]) -> Floats:
    return np.column_stack([axis.numbers() * factor for axis, factor in zip(axes, scale, strict=True)])


def volumes(column: Column, scale: list[float], space: Space) -> Floats | None:
    """Volumes in the cubed unit of the scaled positions. None if theirs cannot be converted to that."""
    unit = re.sub(r"\^?[23²³]$", "", column.unit or "")
    if not unit or (space == "unknown" and unit_word(unit) in VOXELS):
        factor = float(np.prod(scale))
    elif space != "unknown" and (length := micrometres(unit)):
        factor = length ** len(scale)
    else:
        return None
    found = column.numbers(optional=True)
    if (found < 0).any():
        column.refuse(int(np.argmax(found < 0)), "is no volume", "Correct it, or leave it empty.")
    return found * factor


def frame_times(column: Column, frame: Ints, unit: str | None) -> dict[int, float] | None:
    """The minutes of each frame, if the unit is a time."""
    if not (factor := minutes(unit)):
        return None
    time = column.numbers()
    frames, first = np.unique(frame, return_index=True)
    usual = first[np.searchsorted(frames, frame)]
    if (odd := ~np.isclose(time, time[usual], rtol=1e-6)).any():
        row = int(odd.argmax())
        other = column.table.place(int(usual[row]))
        column.refuse(row, f"is not the time of the same frame at {other}", "Give each frame one time.")
    if (early := np.diff(time[first]) <= 0).any():
        column.refuse(int(first[early.argmax() + 1]), "is no later than the frame before")
    return dict(zip(frames.tolist(), (time[first] * factor).tolist(), strict=True))


def measurements(table: Table, options: ReadOptions) -> dict[str, pa.Array]:
    """The columns that hold genes, as features. A cell that is no number is named with its line."""
    found = [*map(table.find, options.genes), *map(table.find, options.columns)]
    return {column.header: pa.array(column.numbers(optional=True)) for column in found if column}


def joined(first: pa.Array | Ints, second: pa.Array | Ints) -> pa.Array:
    """Ids of the form `first:second`."""
    return pc.binary_join_element_wise(pc.cast(first, pa.string()), pc.cast(second, pa.string()), ":")


def is_unique(values: pa.Array) -> bool:
    return len(values.unique()) == len(values)
