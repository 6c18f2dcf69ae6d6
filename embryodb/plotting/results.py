"""A stored comparison, as its figures read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import numpy as np
import pyarrow.compute as pc

from embryodb.atlas import AtlasLike, open
from embryodb.core.arrays import Floats
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.forest import levels_of
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Lineage
from embryodb.core.names import find_name
from embryodb.core.options import require_choice, several
from embryodb.plotting.style import (
    literal,
)
from embryodb.plotting.subjects import axis_names, length_unit, the_only
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_specimen

Compared = Literal["cycle_length", "position", "division_axis", "presence", "expression", "pace"]
Level = Literal["cell", "clade", "embryo"]
Row = dict[str, Any]

LEAST_LIFE = 0.01  # of the whole time: the stub of a cell whose birth alone is known


@dataclass(frozen=True)
class Result:
    """One condition of one stored comparison."""

    snapshot: Snapshot
    design: Row

    @classmethod
    def of(cls, atlas: AtlasLike, condition: str | None, comparison: str | None) -> Self:
        snapshot = open(atlas).snapshot
        rows = snapshot.read("comparisons").to_pylist()
        if not rows:
            raise EmbryoDBError(f"{snapshot.root} has no comparison. Run `embryodb compare`.")
        for column, asked in (("condition", condition), ("comparison", comparison)):
            if asked is not None:
                known = sorted({row[column] for row in rows})
                if not (found := find_name(asked, known)):
                    raise EmbryoDBError(f"There is no {column} {asked!r}. There are: {listing(known, 10)}.")
                rows = [row for row in rows if row[column] == found]
        for column in ("comparison", "condition"):
            the_only(sorted({row[column] for row in rows}), column, snapshot)
        return cls(snapshot, rows[0])

    def rows(self, table: str, **equal: object) -> list[Row]:
        found = self.snapshot.read(table, name=self.design["comparison"])
        for column, value in (equal | {"condition": self.design["condition"]}).items():
            found = found.filter(pc.field(column) == value)
        return list(found.to_pylist())

    def tests(self, level: Level | None, measure: Compared | None, gene: str | Sequence[str]) -> list[Row]:
        """The rows of one level, measure and gene: by default, the first of each that there is."""
        rows, genes = self.rows("differences"), several(gene)
        if len(genes) > 1:
            raise EmbryoDBError("This figure shows one gene. Give --gene once.")
        measure = measure or ("expression" if genes else None)
        for column, asked, choices in (("measure", measure, Compared), ("level", level, Level)):
            known = [one for one in get_args(choices) if any(row[column] == one for row in rows)]
            if asked:
                require_choice(f"--{column}", asked, choices)
            if not known or asked not in (None, *known):
                raise EmbryoDBError(
                    f"{self.title} has no tests of that {column}. It has: {listing(known, 6)}."
                )
            rows = [row for row in rows if row[column] == (asked or known[0])]
        if rows[0]["measure"] != "expression":
            return rows
        known = sorted({row["gene"] for row in rows})
        if not (found := find_name(genes[0], known) if genes else the_only(known, "gene", self.snapshot)):
            raise EmbryoDBError(f"{self.title} has no tests of {genes[0]}. It has: {listing(known, 20)}.")
        return [row for row in rows if row["gene"] == found]

    def cells(self, *, is_control: bool) -> dict[str, Row]:
        if not (rows := self.rows("compared_cells", is_control=is_control)):
            raise EmbryoDBError(
                f"{self.title} has no identified cells. The figures volcano and cell need none."
            )
        return {row["name"]: row for row in rows}

    @property
    def title(self) -> str:
        return f"{self.design['condition']} against {self.design['control']}"

    @property
    def axes(self) -> tuple[str, str, str]:
        if not (target := self.design["matched_to"]):
            return "Long axis", "Middle axis", "Short axis"
        return axis_names(self.snapshot, target)

    def heading(self, test: Row) -> str:
        return literal(f"{test['gene']} in " * bool(test["gene"]) + self.title, 60)

    def group(self, *, is_control: bool) -> str:
        name, members = ("control", "controls") if is_control else ("condition", "specimens")
        return f"{literal(self.design[name], 24)} (n = {len(self.design[members])})"

    def label(self, text: str) -> str:
        about = read_specimen(self.snapshot, self.design["controls"][0])
        target = read_specimen(self.snapshot, self.design["matched_to"] or about.specimen)
        timed = (target if about.kind == "fixed" else about).time_calibrated
        return text.format(time="min" if timed else "frames", length=length_unit(target))


def typical_lineage(rows: dict[str, Row]) -> Lineage:
    """A nucleus at each cell's birth and one at its end. Medians may disagree, so daughters are kept after mothers."""
    names = sorted(rows)
    number = {name: cell for cell, name in enumerate(names)}
    parent = np.array([number.get(rows[name]["mother"], -1) for name in names])
    birth, end = (np.array([rows[name][key] for name in names]) for key in ("birth_time", "end_time"))
    if not (least := LEAST_LIFE * (end.max() - birth.min())):
        birth, end, least = birth * 0, end * 0 + 1, LEAST_LIFE
    for cells in levels_of(parent):
        birth[cells] = np.where(parent[cells] < 0, birth[cells], end[parent[cells]] + least / 100)
        end[cells] = np.maximum(end[cells], birth[cells] + least)
    times, frame = np.unique(np.r_[birth, end], return_inverse=True)
    count = len(names)
    return build_lineage(
        frame=frame,
        position=None,
        parent=np.r_[np.where(parent < 0, -1, parent + count), :count],
        names=names * 2,
        new_cell=np.arange(2 * count) < count,
        dies=[False] * count + [rows[name]["dies"] for name in names],
        frame_times=dict(enumerate(times)),
    )


def by_cell(rows: dict[str, Row], lineage: Lineage, key: str) -> Floats:
    return np.array([rows.get(name, {}).get(key) for name in lineage.cells.name], float)
