"""Newick trees, read and written: a node is a cell, and its branch is its life. They hold no positions."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from embryodb.core.arrays import Floats, Ints
from embryodb.core.errors import EmbryoDBError
from embryodb.core.forest import child_counts, levels_of
from embryodb.core.lineage import Lineage
from embryodb.formats.files import Damaged, decode, read_bytes
from embryodb.formats.registry import ReadOptions
from embryodb.formats.tables.layout import NUMBER
from embryodb.formats.tables.timing import count_in_minutes, lineage_of_cells
from embryodb.formats.tracks.incoming import without_placeholders
from embryodb.formats.tracks.outgoing import labels, lost_merges

TOKEN = re.compile(r"\s*(?:\[[^]]*]\s*)*+('(?:[^']|'')*+'|[(),:;]|[^(),:;'\[\]]+|$)")
UNNAMED = re.compile(r"cell\d+")  # as `write` calls a cell without a name


def read(path: Path, options: ReadOptions) -> Lineage:
    """Each tree of the file is a founder, which starts at the time 0."""
    if options.fixed:
        raise EmbryoDBError("this is a Newick tree, which holds no positions. Leave out --fixed.")
    parent, names, length = _parse(decode(read_bytes(path)))
    timed = np.isfinite(length).any()
    if timed and np.isnan(length[(child_counts(parent) > 0) & (parent >= 0)]).any():
        raise EmbryoDBError("some cells that divide have no branch length. Give all one, or none.")
    notes = count_in_minutes(length, options) if timed else Counter[str]()
    notes["trees have no branch lengths, so time counts generations"] = int(not timed)
    end = np.append(np.nan_to_num(length) if timed else np.ones(len(parent)), 0)
    for level in levels_of(parent):
        end[level] += end[parent[level]]
    labels = pa.array([None if UNNAMED.fullmatch(name) else name for name in names], pa.string())
    lineage = lineage_of_cells(
        parent, np.zeros(len(parent)), end[:-1], without_placeholders(labels, notes), notes
    )
    return replace(lineage, time_calibrated=bool(timed))


def _parse(text: str) -> tuple[Ints, list[str], Floats]:
    """Each node's parent, label and branch length, in pre-order. No recursion, so a tree may be of any depth."""
    parent: list[int] = []
    names: dict[int, str] = {}
    lengths: dict[int, float] = {}
    at, node, before = 0, -1, ";"
    while (found := TOKEN.match(text, at)) and (token := found[1].strip()):
        if before in "(,;":  # a node starts
            parent.append(node)
            node = len(parent) - 1
        if token in ",)" and parent[node] >= 0 and before != ":":
            node = parent[node]
        elif token == ";" and parent[node] < 0:
            node = -1
        elif before == ":" and NUMBER.fullmatch(token) and "," not in token and not token.startswith("-"):
            lengths[node] = float(token)
        elif token[0] not in "(),:;" and before in "(,;)":
            names[node] = token[1:-1].replace("''", "'") if token[0] == "'" else token.replace("_", " ")
        elif not (
            (token == "(" and before in "(,;") or (token == ":" and before != ":" and node not in lengths)
        ):
            break
        at, before = found.end(), token if token in ("(", ")", ",", ":", ";") else "word"
    if not found or token:
        line = text.count("\n", 0, at) + 1
        raise EmbryoDBError(f"line {line}: {text[at : at + 20]!r} has no place in a Newick tree. Correct it.")
    if not parent or (node >= 0 and (parent[node] >= 0 or before in "(,:")):
        raise Damaged("it ends before its tree does")
    nodes = range(len(parent))
    length = np.array([lengths.get(node, np.nan) for node in nodes])
    return np.array(parent), [names.get(node, "") for node in nodes], length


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
