"""The XML of cell properties that ASTEC and MorphoNet write.

Each property lists `<cell cell-id="...">` elements whose text is a Python literal. Patterns pick the numbers
and strings out of it.
"""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from embryodb.core.arrays import Floats, Ints
from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Contacts, Lineage
from embryodb.formats.registry import ReadOptions
from embryodb.formats.tracks.incoming import linked_lineage, rows_of
from embryodb.formats.tracks.xml_columns import blocks, feed, numbers_if_all, safe_parser

ALIASES = {
    "lineage": "cell_lineage lineage_tree lin_tree",
    "barycenter": "cell_barycenter barycenters",
    "volume": "cell_volume volumes_information vol",
    "name": "cell_name cell_names names",
    "contact": "cell_contact_surface cell_cell_contact_information",
    "fate": "cell_fate fate",
    "": "cell_labels_in_time time_labels cell_history cell_life life",  # these follow from the lineage
}
PROPERTIES = {alias: name for name, aliases in ALIASES.items() for alias in aliases.split()}
WRAPPING = re.compile(r"(?:np\.\w+|array)\(|[\[\](),]|(?<=\d)L")
STRING = re.compile(r"'([^']*)'|\"([^\"]*)\"")
BACKGROUND = 1  # the label of what surrounds the embryo


class Properties:
    """The values of a file, by property and cell id."""

    def __init__(self, path: Path) -> None:
        self.values: defaultdict[str, dict[int, list[float] | str]] = defaultdict(dict)
        self.contacts: list[tuple[int, int, float]] = []
        self.unread: set[str] = set()
        self._property = ""
        self._text: list[str] = []
        self._cells: list[int] = []
        parser = safe_parser()
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._text.append
        for block in blocks(path):
            feed(parser, block)
        feed(parser, b"", last=True)

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._text.clear()
        if tag == "cell":
            self._cells.append(int(attributes["cell-id"]))
        else:
            self._property = PROPERTIES.get(tag.lower(), tag)

    def _end(self, tag: str) -> None:
        text = "".join(self._text).strip()
        self._text.clear()
        if tag != "cell":
            return
        name, cell = self._property, self._cells.pop()
        if not name or text in ("", "None", "[]"):
            return
        if self._cells and name == "contact":
            self.contacts.append((self._cells[0], cell, self._numbers(text, cell, 1)[0]))
        elif name in ("lineage", "barycenter", "volume"):
            self.values[name][cell] = self._numbers(text, cell, {"barycenter": 3, "volume": 1}.get(name))
        elif self._cells or ("," in text and not STRING.search(text)):
            self.unread.add(name)
        else:
            strings = [single or double for single, double in STRING.findall(text)]
            self.values[name][cell] = "; ".join(strings) if strings else WRAPPING.sub("", text)

    def _numbers(self, text: str, cell: int, count: int | None) -> list[float]:
        with suppress(ValueError):
            found = [float(word) for word in WRAPPING.sub(" ", text).split()]
            if count in (None, len(found)):
                return found
        raise EmbryoDBError(f"the {self._property} of cell {cell} cannot be {text[:60]!r}. Correct it.")


def read(path: Path, options: ReadOptions) -> Lineage:
    file = Properties(path)
    values = file.values
    centres = values.pop("barycenter", {})
    if not centres:
        raise EmbryoDBError("it has no cell_barycenter, so no positions. Run astec_embryoproperties first.")
    successors = values.pop("lineage", {})
    links = np.array([(cell, later) for cell in successors for later in successors[cell]], np.int64)
    links = links.reshape(-1, 2)
    base = _labels_per_frame(links)
    ids = np.array([cell for cell in centres if cell % base > BACKGROUND], np.int64)
    pairs = rows_of(ids, links)
    absent = links[pairs < 0]
    notes = {
        "entries for the background were left out": len(centres) - len(ids),
        "cells without a barycentre were left out, with their links": len(set(absent[absent % base > 1])),
        **{f"property {name} holds lists, and was left out": 1 for name in sorted(file.unread)},
    }
    cells, volumes = ids.tolist(), values.pop("volume", {})
    texts = {name: pa.array(map(values[name].get, cells), pa.string()) for name in values}
    names = texts.pop("name", None)
    features = {name: numbers_if_all(column) for name, column in texts.items()}
    contacts = None
    if file.contacts:
        contacts, features["outer_surface"] = _contacts(np.array(file.contacts), ids, base)
    return linked_lineage(
        ids // base,
        np.array([centres[cell] for cell in cells], float).reshape(-1, 3),
        pairs[(pairs >= 0).all(axis=1)],
        names=names,
        volume=np.array([volumes.get(cell, [np.nan]) for cell in cells])[:, 0] if volumes else None,
        contacts=contacts,
        features=features,
        notes=notes,
        ids=ids,
        label=ids % base,
        place=lambda row: f"cell {ids[row]}",
    )


def _labels_per_frame(links: Ints) -> int:
    """An id is frame * base + label. The base is the one by which most links go on by one frame."""
    return max((10**4, 10**3, 10**5, 10**6), key=lambda base: (np.diff(links // base) == 1).sum())


def _contacts(listed: Floats, ids: Ints, base: int) -> tuple[Contacts, Floats]:
    """Each touching pair once, with the mean of its two sides, and each cell's area on the outside."""
    cells, area = listed[:, :2].astype(np.int64), listed[:, 2]
    rows = rows_of(ids, cells)
    outer = (rows[:, 0] >= 0) & (cells[:, 1] % base <= BACKGROUND)
    inner = (rows >= 0).all(axis=1) & (rows[:, 0] != rows[:, 1]) & (np.diff(cells // base)[:, 0] == 0)
    keys, pair = np.unique(np.sort(rows[inner]) @ [len(ids), 1], return_inverse=True)
    mean = np.bincount(pair, area[inner]) / np.bincount(pair)
    outside = np.bincount(rows[outer, 0], area[outer], len(ids)).astype(float)
    return Contacts(np.column_stack(np.divmod(keys, len(ids))), mean), outside
