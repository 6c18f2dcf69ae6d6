"""A sample sheet: a row for each file, with the options of `import` as columns."""

import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from embryodb.commands.import_.sample import Sample, parse
from embryodb.core.errors import EmbryoDBError
from embryodb.formats.images import address_of
from embryodb.formats.tables.headers import key
from embryodb.formats.tables.layout import NUMBER
from embryodb.formats.tables.numbers import without_missing
from embryodb.formats.tables.table import Column, Table, read_table
from embryodb.formats.units import micrometres, minutes

# Each option's headers, besides its own name.
SPELLINGS = {field.name: () for field in fields(Sample) if field.name not in ("own", "place")} | {
    "file": ("path", "filename", "file_path", "files"),
    "name": ("specimen", "specimen_name"),
    "fixed": ("kind",),
    "gene": ("genes",),
    "units": ("unit",),
    "frame_minutes": ("frame_interval", "interval", "time_step", "minutes_per_frame"),
    "start_time": ("start",),
    "stage": ("age",),
    "temperature": ("temperature_c", "temp"),
}
TIMES = ("frame_minutes", "start_time", "stage")


def read_sheet(path: Path, defaults: Mapping[str, Any]) -> list[Sample]:
    """The samples of a sheet. An empty cell takes its value from `defaults`."""
    table = read_table(path, [word for option, others in SPELLINGS.items() for word in (option, *others)])
    columns = {option: [table.find(option, *others)] for option, others in SPELLINGS.items()}
    columns["file"] = [table.need("file", *SPELLINGS["file"]).filled()]
    columns["gene"] += [column for column in table.columns if re.fullmatch(r"gene\d+", key(column.header))]
    if not any(columns["voxel_size"]):
        columns["voxel_size"] = _voxel_columns(table)
    if not len(table):
        raise EmbryoDBError(f"{path}: this sheet lists no file. Add a row for each.")

    own = table.rest(*(column for found in columns.values() for column in found))
    texts = {
        option: [(column, _texts(column, option)) for column in found if column]
        for option, found in columns.items()
    }
    samples = []
    for row in range(len(table)):
        given = dict(defaults)
        for option, found in texts.items():
            if words := [word for _, cells in found if (word := cells[row])]:
                what = f"{table.place(row)}, column '{found[0][0].header}'"
                given[option] = _value(option, words, len(found), what, path.parent)
        others = {name: values[row].as_py() for name, values in own.items()}
        samples.append(Sample(**given, own=others, place=table.place(row)))
    return samples


def _voxel_columns(table: Table) -> list[Column | None]:
    """The columns of a voxel size that is given axis by axis."""
    stems = ("voxel", "voxel_size", "pixel_size")
    z, y, x = (
        [f"{stem}_{axis}" for axis in axes for stem in stems] for axes in (["z"], ["y", "xy"], ["x", "xy"])
    )
    return [table.find(*z), table.need(*y), table.need(*x)] if table.find(*z, *y, *x) else []


def _texts(column: Column, option: str) -> list[str | None]:
    """The cells, with the header's unit on each bare number."""
    cells = (column.text() if option in ("file", "name") else without_missing(column.text())).to_pylist()
    if option in TIMES and all(map(NUMBER.fullmatch, filter(None, cells))):  # by the table's decimal mark
        cells = [
            cell and str(number) for cell, number in zip(cells, column.numbers(optional=True), strict=True)
        ]
    if (option in TIMES and minutes(column.unit)) or (option == "voxel_size" and micrometres(column.unit)):
        return [cell and cell + str(column.unit) * cell[-1].isdigit() for cell in cells]
    return cells


def _value(option: str, words: list[str], columns: int, what: str, folder: Path) -> Any:
    if option == "gene":
        return parse(
            option, [part for word in words for part in re.split("[,;|\n]", word) if part.strip()], what
        )
    if option == "voxel_size" and columns > 1:
        if len(words) < columns:
            raise EmbryoDBError(f"{what}: the voxel size lacks an axis. Fill it in.")
        return parse(option, [parse(option, word.replace(",", "."), what)[0] for word in words], what)
    value = parse(option, words[0], what)
    if not isinstance(value, Path) or address_of(value):
        return value
    return folder / str(value).replace("\\", "/")  # a sheet made on Windows has backslashes
