"""Embryos without regard to which cell is which: counts and levels of cell types, and the pace of a movie."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from embryodb.core.arrays import means
from embryodb.core.lineage import Flags, Floats, Lineage

WHOLE = "embryo"  # the name of a row that is about all cells

CellType = tuple[str, str]  # a column, and one of its labels
ALL = ("", WHOLE)


@dataclass(frozen=True)
class Census:
    """Of one embryo. Keys are the cell types that it has, and ALL."""

    counts: dict[CellType, int]  # empty for a movie
    levels: dict[str, dict[CellType, float]]  # by gene: the mean over nuclei
    cycles: (
        Floats  # of each complete cycle: the embryo's cell count at its start and at its end, and its length
    )

    @classmethod
    def of(
        cls, lineage: Lineage, complete: Flags, levels: Mapping[str, Floats], types: Mapping[CellType, Flags]
    ) -> Self:
        types = {ALL: np.ones(len(lineage), bool), **types}
        birth, end = lineage.lifetimes
        births = np.sort(birth)
        alive = np.arange(1, len(births) + 1) - np.searchsorted(np.sort(end), births, "right")
        times = np.c_[birth, end][complete]
        stages = np.maximum.accumulate(alive)[np.searchsorted(births, times, "right") - 1]
        return cls(
            {kind: int(rows.sum()) for kind, rows in types.items()} if len(lineage.frames) == 1 else {},
            {
                gene: {kind: float(means(rows * 1, values, 2)[1]) for kind, rows in types.items()}
                for gene, values in levels.items()
            },
            np.c_[stages, np.diff(times)],
        )

    def count(self, kind: CellType) -> float:
        """0 where the embryo's cells were sorted into other types, and NaN where they were not sorted."""
        return self.counts.get(kind, 0 if any(column == kind[0] for column, _ in self.counts) else np.nan)


def cell_types(censuses: Sequence[Census]) -> dict[str, CellType]:
    """By name, the types of each column that sorts the cells of some embryo.

    Columns may share a label. It is listed once if it counts the same cells, and otherwise after each column's name.
    """
    sorting = {kind[0] for one in censuses for kind, count in one.counts.items() if count < one.counts[ALL]}
    found: dict[str, dict[bytes, CellType]] = defaultdict(dict)
    for kind in dict.fromkeys(kind for census in censuses for kind in census.counts if kind[0] in sorting):
        found[kind[1]].setdefault(np.array([one.count(kind) for one in censuses], float).tobytes(), kind)
    return {
        label if len(kinds) == 1 else " ".join(kind): kind
        for label, kinds in sorted(found.items())
        for kind in kinds.values()
    }


def median_cycles(censuses: Sequence[Census]) -> Floats:
    """Of each embryo, between the cell counts that all movies span, since cycles lengthen as an embryo develops."""
    every = [census.cycles for census in censuses]
    first = max((one[:, 0].min() for one in every if len(one)), default=0)
    last = min((one[:, 1].max() for one in every if len(one)), default=0)
    shared = [one[(one[:, 0] >= first) & (one[:, 1] <= last), 2] for one in every]
    return np.array([np.median(lengths) if len(lengths) else np.nan for lengths in shared])
