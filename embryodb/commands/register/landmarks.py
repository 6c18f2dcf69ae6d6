"""Read the file of nuclei whose cells the user knows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from embryodb.core.arrays import Ints
from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Lineage
from embryodb.core.names import name_key
from embryodb.formats.tables.table import Column, read_table

Landmarks = Sequence[Sequence[str]]  # pairs of a nucleus and a cell of the target, each by a name or an id

NUCLEUS = ("id", "source_id", "nucleus", "source", "moving")
CELL = ("cell", "name", "target", "target_cell", "target_id", "fixed")


def read_landmarks(path: Path, specimens: dict[str, Lineage], target: Lineage) -> dict[str, Landmarks]:
    """Each specimen's landmarks, which must all exist."""
    table = read_table(path, ["specimen", *NUCLEUS, *CELL], optional_header=True)
    if len(table.columns) == 2 and not any(table.headers):
        nuclei, cells = table.columns
    else:
        nuclei, cells = table.need(*NUCLEUS), table.need(*CELL)
    if len(specimens) > 1 or table.find("specimen"):
        owner = np.array(table.need("specimen").filled().text().to_pylist())
    else:
        owner = np.full(len(table), next(iter(specimens)))
    found: dict[str, Landmarks] = {}
    for name, lineage in specimens.items():
        lines = np.flatnonzero(owner == name)
        if not len(lines) and not np.isin(owner, list(specimens)).any():
            table.need("specimen").refuse(0, "is not a specimen that is being registered")
        ours = _words(nuclei, lines, lineage, f"nucleus of {name}")
        found[name] = list(zip(ours, _words(cells, lines, target, "cell of the target"), strict=True))
    return found


def labels_of(landmarks: Landmarks, name: str, specimen: Lineage, target: Lineage) -> Ints:
    """For each of a specimen's rows, the target's cell if it is a landmark, or -1."""
    label = np.full(len(specimen), -1)
    if landmarks:
        ours, theirs = map(_cells, zip(*landmarks, strict=True), (specimen, target))
        if lost := [pair for pair, *both in zip(landmarks, ours, theirs, strict=True) if min(both) < 0]:
            raise EmbryoDBError(
                f"The landmark {' = '.join(lost[0])} of {name} no longer exists. "
                'Give --landmarks again, or --landmarks "" for none.'
            )
        label[specimen.cells.first_row[ours]] = theirs
    return label


def _cells(words: Sequence[str], lineage: Lineage) -> list[int]:
    """The cells that are given by a name or by the id of one of their nuclei; -1 if there is none."""
    known = dict(zip(lineage.source_ids.to_pylist(), lineage.cell.tolist(), strict=True))
    names = [(name, cell) for cell, name in enumerate(lineage.cells.name) if name]
    known |= {_folded(name): cell for name, cell in names} | dict(names)
    return [known[word] if word in known else known.get(_folded(word), -1) for word in words]


def _folded(name: str) -> str:
    """Alike in any letter case, and in both spellings of Conklin's names."""
    return str(name_key(name)).lower()


def _words(column: Column, lines: Ints, lineage: Lineage, what: str) -> list[str]:
    """The words on some lines. A movie's cell goes by its name if it can, as that outlasts a new pool."""
    words = list(map(str, column.filled().ids().take(lines).to_pylist()))
    cells = _cells(words, lineage)
    for place, (line, cell) in enumerate(zip(lines.tolist(), cells, strict=True)):
        if cell < 0:
            column.refuse(line, f"is no {what}", "Give a name, or an id from the imported file.")
        if cell in cells[:place]:
            column.refuse(line, "is a landmark twice", "Keep one.")
    if len(lineage.frames) == 1:
        return words
    names = [name or word for name, word in zip(lineage.cells.name[cells], words, strict=True)]
    return names if _cells(names, lineage) == cells else words
