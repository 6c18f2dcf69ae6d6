"""Read the file of nuclei whose cells the user knows."""

from pathlib import Path

import numpy as np

from embryodb.core.lineage import Ints, Lineage
from embryodb.formats.tables.table import Column, read_table

NUCLEUS = ("id", "source_id", "nucleus", "source", "moving")
CELL = ("cell", "name", "target", "target_cell", "target_id", "fixed")


def read_landmarks(path: Path, specimens: dict[str, Lineage], target: Lineage) -> dict[str, Ints]:
    """For each specimen, pairs of one of its rows and a cell of the target."""
    table = read_table(path, ["specimen", *NUCLEUS, *CELL], optional_header=True)
    if len(table.columns) == 2 and not any(table.headers):
        nuclei, cells = table.columns
    else:
        nuclei, cells = table.need(*NUCLEUS), table.need(*CELL)
    if len(specimens) > 1 or table.find("specimen"):
        owner = np.array(table.need("specimen").filled().text().to_pylist())
    else:
        owner = np.full(len(table), next(iter(specimens)))
    found = {}
    for name, lineage in specimens.items():
        lines = np.flatnonzero(owner == name)
        if not len(lines) and not np.isin(owner, list(specimens)).any():
            table.need("specimen").refuse(0, "is not a specimen that is being registered")
        own = lineage.cells.first_row[_cells(nuclei, lines, lineage, f"nucleus of {name}")]
        found[name] = np.column_stack([own, _cells(cells, lines, target, "cell of the target")])
    return found


def _cells(column: Column, lines: Ints, lineage: Lineage, what: str) -> Ints:
    """The cells that some lines give, each by a name or by the id of one of its nuclei."""
    known = dict(zip(lineage.source_ids.to_pylist(), lineage.cell.tolist(), strict=True))
    names = [(name, cell) for cell, name in enumerate(lineage.cells.name) if name]
    known |= {name.lower(): cell for name, cell in names} | dict(names)
    words, found = column.filled().ids().to_pylist(), []
    for line in lines.tolist():
        cell = known.get(word := str(words[line]), known.get(word.lower()))
        if cell is None:
            column.refuse(line, f"is no {what}", "Give a name, or an id from the imported file.")
        if cell in found:
            column.refuse(line, "is a landmark twice", "Keep one.")
        found.append(cell)
    return np.array(found, int)
