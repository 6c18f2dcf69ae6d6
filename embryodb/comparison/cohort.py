"""What is measured of each embryo, and of several embryos on one tree of cell names."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from embryodb.comparison import parameters as tuned
from embryodb.core.arrays import Flags, Floats, Ints, Texts, means
from embryodb.core.forest import Forest, child_counts, climb, preorder
from embryodb.core.lineage import Lineage, cells_alive

WHOLE = "embryo"  # the name of a row that is about all cells

CellType = tuple[str, str]  # a column, and one of its labels
ALL = ("", WHOLE)


@dataclass(frozen=True)
class Census:
    """One embryo, without regard to which cell is which. Keys are the cell types that it has, and ALL."""

    counts: dict[CellType, int]  # empty for a movie
    levels: dict[str, dict[CellType, float]]  # by gene: the mean over nuclei
    cycles: Floats  # of each complete one: the embryo's cell count at its start and its end, and its length

    @classmethod
    def of(
        cls, lineage: Lineage, complete: Flags, levels: Mapping[str, Floats], types: Mapping[CellType, Flags]
    ) -> Self:
        types = {ALL: np.ones(len(lineage), bool), **types}
        birth, end = lineage.lifetimes
        births, times = np.sort(birth), np.c_[birth, end][complete]
        most = np.maximum.accumulate(cells_alive(birth, end, births))
        stages = most[np.searchsorted(births, times, "right") - 1]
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


@dataclass(frozen=True)
class Embryo:
    """The identified cells of one embryo. Running means are over the first 1, 2 ... PHASES parts of a track."""

    names: Texts
    mothers: Texts  # None where there is none, or she has no name
    cells: dict[str, np.ndarray]  # the fields of `Cohort` that have an entry for each cell
    levels: dict[str, Floats]  # by gene: running means
    traced_until: float  # NaN for a fixed embryo
    census: Census
    repeated: list[str]  # names that were left out, since two cells bore them at once


def measure_embryo(
    lineage: Lineage, names: Texts, levels: Mapping[str, Floats], types: Mapping[CellType, Flags]
) -> Embryo:
    """Reduce a lineage to what a comparison needs.

    Args:
        names: The identity of each cell, or None.
        levels: By gene, for each row; NaN where not measured.
        types: The rows of each cell type.
    """
    cells, (birth, end) = lineage.cells, lineage.lifetimes
    names, repeated = _distinct(names, birth, end)
    named, divided = names.astype(bool), cells.fate == "division"
    start, fixed = lineage.time.min(), len(lineage.frames) == 1
    vague, vague_end = tuned.VAGUE * lineage.cycle_length([birth, end])
    born = (cells.parent >= 0) & (birth > start + vague) & (lineage.time[cells.first_row] < birth + vague)
    traced_until = np.nan if fixed else float(np.quantile(end[~divided], 1 - tuned.TRACED_SHARE))
    # A track that stops well before nearly all others is how most files record a death.
    vanished = (
        (cells.fate == "loss") & (end + vague_end < traced_until) & (traced_until >= lineage.time.max())
    )
    # A table with one row for each cell gives tracks that never move, or have only their ends.
    still = np.array_equal(lineage.position[cells.first_row], lineage.position[cells.last_row])
    summary = still or np.diff(cells.start).max() <= 2
    kept, labels = np.flatnonzero(named), np.array([*names, None])
    columns = {
        "birth": birth,
        "end": end,
        "born": born,
        "divided": divided,
        "died": (cells.fate == "death") | vanished,
        "summary": np.full(len(cells), summary),
        "unnamed_daughters": child_counts(cells.parent, ~named) > 0,
        "axis": np.full((len(cells), 3), np.nan) if summary else _division_axes(lineage, names),
    }
    columns = {key: values[kept] for key, values in columns.items()}
    columns["position"] = _running_means(lineage, lineage.position, kept)
    census = Census.of(lineage, born & divided, levels, types)
    running = {
        gene: _running_means(lineage, values[:, None], kept)[..., 0] for gene, values in levels.items()
    }
    return Embryo(names[kept], labels[cells.parent[kept]], columns, running, traced_until, census, repeated)


def _distinct(names: Texts, birth: Floats, end: Floats) -> tuple[Texts, list[str]]:
    """The first piece of a broken track keeps its name. Cells that share one at the same time all lose it."""
    names, repeated = names.copy(), []
    for name, count in Counter(names[names.astype(bool)]).items():
        if count > 1:
            bearers = np.flatnonzero(names == name)
            bearers = bearers[np.argsort(birth[bearers], kind="stable")]
            overlap = (birth[bearers[1:]] < end[bearers[:-1]]).any() or birth[bearers[1]] == birth[bearers[0]]
            names[bearers[0 if overlap else 1 :]] = None
            repeated += [name] * bool(overlap)
    return names, repeated


def _running_means(lineage: Lineage, values: Floats, cells: Ints) -> Floats:
    """(cells, PHASES, k) means of (rows, k) values."""
    first, length = lineage.cells.first_row[cells, None], np.diff(lineage.cells.start)[cells, None]
    stop = first - (-length * np.arange(1, tuned.PHASES + 1) // tuned.PHASES)
    known, zero = np.isfinite(values[:, :1]), np.zeros((1, values.shape[1] + 1))
    sums = np.vstack([zero, np.hstack([np.where(known, values, 0), known]).cumsum(axis=0)])
    within = sums[stop] - sums[first]
    return within[..., :-1] / np.where(within[..., -1:] > 0, within[..., -1:], np.nan)


def _division_axes(lineage: Lineage, names: Texts) -> Floats:
    """From the newborn daughter whose name comes first to her sister."""
    cells, axis = lineage.cells, np.full((len(names), 3), np.nan)
    mothers = np.flatnonzero((cells.child_count == 2) & (child_counts(cells.parent, names.astype(bool)) == 2))
    one, other = cells.daughters[mothers].T
    step = lineage.position[cells.first_row[other]] - lineage.position[cells.first_row[one]]
    axis[mothers] = np.where((names[one] < names[other])[:, None], step, -step)
    return axis


@dataclass(frozen=True)
class Cohort(Forest):
    """Embryos by cells, on the union of their trees in pre-order. What an embryo lacks is NaN or False."""

    names: Texts
    subtree_end: Ints
    traced_until: Floats  # for each embryo
    seen: Flags
    birth: Floats  # or when it is first seen
    end: Floats
    born: Flags  # its birth was seen
    divided: Flags
    died: Flags
    summary: Flags  # the embryo has one value for each cell, and no time courses
    unnamed_daughters: Flags
    axis: Floats  # (embryos, cells, 3)
    position: Floats  # (embryos, cells, PHASES, 3)
    levels: dict[str, Floats]  # (embryos, cells, PHASES)

    @classmethod
    def of(cls, embryos: Sequence[Embryo], mother_of: Callable[[str], str | None]) -> Self:
        """Join embryos. `mother_of` gives the ancestry that none of them shows, and so the founders' clades."""
        names, parent, subtree_end = _union_tree(embryos, mother_of)
        number = {name: cell for cell, name in enumerate(names)}
        places = [np.array([number[name] for name in embryo.names], int) for embryo in embryos]

        def table(columns: Sequence[np.ndarray | None]) -> np.ndarray:
            like = next(one for one in columns if one is not None)
            found = np.full(
                (len(embryos), len(names), *like.shape[1:]), like.dtype != bool and np.nan, like.dtype
            )
            for row, place, column in zip(found, places, columns, strict=True):
                if column is not None:
                    row[place] = column
            return found

        fields = {key: table([embryo.cells[key] for embryo in embryos]) for key in embryos[0].cells}
        genes = sorted({gene for embryo in embryos for gene in embryo.levels})
        levels = {gene: table([embryo.levels.get(gene) for embryo in embryos]) for gene in genes}
        traced_until = np.array([embryo.traced_until for embryo in embryos])
        return cls(
            parent, names, subtree_end, traced_until, np.isfinite(fields["birth"]), levels=levels, **fields
        )

    @cached_property
    def generation(self) -> Ints:
        return climb(self.parent)[1]

    def clade_sums(self, values: np.ndarray) -> Floats:
        """(embryos, cells, ...) sums over each cell's clade, itself included."""
        sums = np.concatenate([np.zeros_like(values[:, :1], float), values.cumsum(axis=1)], axis=1)
        return sums[:, self.subtree_end] - sums[:, :-1]


def _union_tree(
    embryos: Sequence[Embryo], mother_of: Callable[[str], str | None]
) -> tuple[Texts, Ints, Ints]:
    """Each name under the mother that most embryos give it, with sisters in the order of their names."""
    votes: Counter[tuple[str, str | None]] = Counter()
    for embryo in embryos:
        votes.update(zip(embryo.names.tolist(), embryo.mothers.tolist(), strict=True))
    mothers: dict[str, str | None] = {}
    for (name, mother), _ in votes.most_common():
        mothers[name] = mothers.get(name) or mother
    waiting = [name for name, mother in mothers.items() if mother is None]
    for name in waiting:
        mothers[name] = mother = mother_of(name)
        if mother and mother not in mothers:
            mothers[mother] = None
            waiting.append(mother)
    # A division whose daughters no embryo names is still a division.
    dividing = {name for embryo in embryos for name in embryo.names[embryo.cells["unnamed_daughters"]]}
    for name in dividing - set(mothers.values()):
        mothers |= {f"{name}.{side}": name for side in (1, 2) if f"{name}.{side}" not in mothers}
    names = np.array(sorted(mothers), object)
    number: dict[str | None, int] = defaultdict(lambda: -1, {name: cell for cell, name in enumerate(names)})
    parent = _without_cycles([number[mothers[name]] for name in names])
    if not len(names):
        return names, parent, parent
    place, size = preorder(parent, climb(parent)[1])
    order = np.argsort(place)
    return names[order], np.where(parent < 0, -1, place[parent])[order], (place + size)[order]


def _without_cycles(parent: list[int]) -> Ints:
    """Embryos whose names contradict each other can make a cell its own ancestor. It then becomes a root."""
    reached_from: dict[int, int] = {}
    for start in range(len(parent)):
        cell = start
        while cell >= 0 and cell not in reached_from:
            reached_from[cell], cell = start, parent[cell]
        if cell >= 0 and reached_from[cell] == start:
            parent[cell] = -1
    return np.array(parent, int)
