"""Write the cells of a lineage as Newick trees, one line for each founder."""

import re
from pathlib import Path

import numpy as np

from embryodb.core.lineage import Lineage
from embryodb.formats.tracks.outgoing import labels, lost_merges


def write(lineage: Lineage, out: Path) -> list[str]:
    """A branch runs from the mother's last nucleus, or a founder's first, to the cell's last."""
    cells, names = lineage.cells, labels(lineage)
    end = lineage.time[cells.last_row]
    length = end - np.where(cells.parent < 0, lineage.time[cells.first_row], end[cells.parent])
    parent, subtree_end = cells.parent.tolist(), cells.subtree_end.tolist()

    def node(cell: int) -> str:
        return f"{_quoted(names[cell] or f'cell{cell}')}:{length[cell]:.10g}"

    with out.open("w", encoding="utf-8") as file:
        for cell, after in enumerate(subtree_end):
            if after > cell + 1:
                file.write("(")
                continue
            file.write(node(cell))
            while (cell := parent[cell]) >= 0 and subtree_end[cell] == after:
                file.write(f"){node(cell)}")
            file.write("," if cell >= 0 else ";\n")
    return lost_merges(lineage)


def _quoted(name: str) -> str:
    """Unquoted, an underscore would read as a space."""
    if re.fullmatch(r"[A-Za-z0-9.]+", name):
        return name
    return "'" + re.sub(r"\s", " ", name).replace("'", "''") + "'"
