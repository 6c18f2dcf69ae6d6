"""Positions, times, volumes and ids from the columns of any table of nuclei."""

import re
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.lineage import Floats, Ints
from embryodb.formats.registry import ReadOptions
from embryodb.formats.tables.table import Column, Table
from embryodb.formats.units import VOXELS, micrometres, unit_word

Space = Literal["stated", "assumed", "unknown"]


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


def measurements(table: Table, options: ReadOptions) -> dict[str, pa.Array]:
    """The columns that hold genes, as features. A cell that is no number is named with its line."""
    found = [*map(table.find, options.genes), *map(table.find, options.columns)]
    return {column.header: pa.array(column.numbers(optional=True)) for column in found if column}


def joined(first: pa.Array | Ints, second: pa.Array | Ints) -> pa.Array:
    """Ids of the form `first:second`."""
    return pc.binary_join_element_wise(pc.cast(first, pa.string()), pc.cast(second, pa.string()), ":")


def is_unique(values: pa.Array) -> bool:
    return len(values.unique()) == len(values)
