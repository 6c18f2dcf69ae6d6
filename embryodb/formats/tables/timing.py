"""Tables with a row for each cell and no positions: division times or cycle lengths, by embryo."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from embryodb.core.arrays import Floats, Ints, spans
from embryodb.core.errors import EmbryoDBError
from embryodb.core.forest import child_counts, levels_of
from embryodb.core.indexing import build_lineage
from embryodb.core.lineage import Lineage
from embryodb.core.names import mother_name
from embryodb.formats.registry import Embryo, ReadOptions
from embryodb.formats.tables import columns
from embryodb.formats.tables.layout import key
from embryodb.formats.tables.table import MISSING, Column, Table, without_missing
from embryodb.formats.tracks.incoming import mostly_systematic
from embryodb.formats.units import minutes

NAME = ("cell", "cell_name", "name", "lineage", "blastomere")
MOTHER = ("mother", "parent", "mother_name", "parent_name", "mother_cell", "parent_cell")
MEASURES = {
    "divisions": ("division_time", "div_time", "division", "time_of_division", "division_timing"),
    "cycles": ("cycle_length", "cell_cycle_length", "cc_length", "cc", "cell_cycle", "cycle", "lifetime", "duration"),
}  # fmt: skip
EXPECTED = (*NAME, *MEASURES["divisions"], *MEASURES["cycles"])
UNNAMED = ("time", "value", "minutes", "min", "t", "length")  # headers that name no embryo
# Nor do these.
SUMMARIES = {"mean", "average", "avg", "median", "sd", "std", "stdev", "sem", "cv", "n", "generation"}
DESCRIPTIONS = {"divisions": "division times", "cycles": "cycle lengths"}
# To tell division times from cycle lengths. All are from 28 embryos of C. elegans, whole and cut short.
RATIO, REGULAR = 2.5, 0.85  # at least this share of cycles are within this factor of their mothers'
SLOWING = 1.25  # a usual cycle over its mother's
BETTER = 0.75  # the error of predicting values as division times, over that as cycle lengths, is below this
ENOUGH = 30  # cells with a mother and a grandmother, for that comparison to suffice
ELAPSED = 3.3  # with fewer, a division's time is below so many of its cell's cycles
# Times are rounded to 10 ticks, and the frames around a division are 1 tick from it.
TICKS = 10_000  # in a minute
LONGEST = 10**8  # minutes
MOST_NUCLEI = 1_000_000  # past this, a cell has only its first and last


def name_column(table: Table) -> Column | None:
    """The column of cells' names, if their mothers are known: from Sulston's names, or from a column."""
    column = table.find(*NAME) or (table.columns[0] if table.columns else None)
    if not column or not len(table) or column.values().type != pa.string():
        return None
    named_mothers = table.find(*NAME) and table.find(*MOTHER)
    return column if named_mothers or mostly_systematic(column.text()) else None


def embryos_of(table: Table, options: ReadOptions) -> Iterator[Embryo]:
    """A wide table has a column for each embryo. A long one has a column of embryos, and one of times."""
    table.check_width()
    spellings = [word for kind, words in MEASURES.items() if options.timing in (None, kind) for word in words]
    if table.find(*spellings) or options.split_by or table.find(*columns.EMBRYO, *columns.SAMPLE):
        return columns.each_specimen(table, options, lambda rows: next(_read(rows, options, spellings)))
    if options.genes or options.columns or options.fixed:
        raise EmbryoDBError(
            "this lists cells by name, but has no positions (x, y, z) and no 'division time'."
        )
    return _read(table, options)


def _read(table: Table, options: ReadOptions, measures: list[str] | None = None) -> Iterator[Embryo]:
    """An embryo for each column of numbers, or for the one that is among `measures`."""
    named, mothers = name_column(table) or table.need(*NAME), table.find(*MOTHER)
    names, parent = _tree(named.filled(), mothers)
    rest = [one for one in table.columns if one not in (named, mothers) and one.cells.null_count < len(table)]
    features, kind = {}, options.timing
    if measures:
        rest = [table.need(*measures, *UNNAMED)]
        features = table.rest(named, mothers, *rest) | columns.measurements(table, options)
        kind = kind or next((k for k, words in MEASURES.items() if table.find(*words) is rest[0]), None)
    rest = [one for one in rest if one.header or not _counts_rows(one)]
    timed = [one for one in rest if _is_numeric(one) and np.isfinite(_minutes(one)).any()]
    timed = [one for one in timed if key(one.name) not in SUMMARIES] or timed
    if not timed:
        raise EmbryoDBError("this lists cells by name, but has no positions (x, y, z) and no times.")
    values = np.full((len(timed), len(names)), np.nan)
    values[:, : len(table)] = [_minutes(one) for one in timed]
    shared = Counter({"columns hold no embryo's times, and were left out": len(rest) - len(timed)})
    shared += count_in_minutes(values, options, any(minutes(one.unit) for one in timed))
    kind = kind or _kind(values, parent)
    for number, (column, own) in enumerate(zip(timed, values, strict=True), 1):
        notes = shared.copy()
        lineage = (_from_divisions if kind == "divisions" else _from_cycles)(names, parent, own, notes)
        row = np.asarray(lineage.features["row"])
        row = pa.array(row, mask=(row < 0) | (row >= len(table)))
        name = column.name if minutes(column.unit) else column.header
        anonymous = measures or (name.lower() in ("", *UNNAMED) and len(timed) == 1)
        yield Embryo(
            replace(lineage, features={header: cells.take(row) for header, cells in features.items()}),
            name=None if anonymous else name or str(number),
            alone=len(timed) == 1,
            description=DESCRIPTIONS[kind],
        )


def _counts_rows(column: Column) -> bool:
    return _is_numeric(column) and bool((np.diff(column.numbers(optional=True)) == 1).all())


def _is_numeric(column: Column) -> bool:
    """Whether most cells are numbers. The others are then refused by line, and not passed over."""
    words = column.text().drop_null().to_pylist()
    numbers = sum(word[-1].isdigit() and not word[0].isalpha() for word in words)
    return 2 * numbers >= sum(word.lower() not in MISSING for word in words)


def _minutes(column: Column) -> Floats:
    return column.numbers(optional=True) * (minutes(column.unit) or 1)


def count_in_minutes(values: Floats, options: ReadOptions, stated: bool = False) -> Counter[str]:
    """Scale times that count frames, in place: whole numbers without a unit, given the time between frames."""
    known = values[np.isfinite(values)]
    if stated:
        return Counter()
    if not options.frame_minutes or (known != np.rint(known)).any():
        return Counter({"specimens have times without a unit, which were taken as minutes": 1})
    values *= options.frame_minutes
    return Counter({"specimens have times that were taken as frames, and scaled by --frame-minutes": 1})


def _tree(named: Column, mothers: Column | None) -> tuple[list[str], Ints]:
    """The cells' names, then those of mothers that have no row, and each one's mother or -1."""
    names = (named.text() if mothers else columns.standard_names(named.text())).to_pylist()
    row: dict[str, int] = {}
    for index, name in enumerate(names):
        if row.setdefault(name, index) != index:
            named.refuse(index, "is there twice", "Keep one row for each cell, or add a column 'embryo'.")
    above = without_missing(mothers.text()).to_pylist() if mothers else list(map(mother_name, names))
    names += [name for name in dict.fromkeys(above) if name and name not in row]
    row = {name: index for index, name in enumerate(names)}
    above += [None if mothers else mother_name(name) for name in names[len(above) :]]
    parent = np.array([row.get(name or "", -1) for name in above])
    top = np.append(parent, -1)
    for _ in range(len(names).bit_length()):
        top = top[top]
    if (top >= 0).any():
        named.refuse(int(np.argmax(top >= 0)), "has ancestors that form a cycle", "Correct their mothers.")
    return names, parent


def _kind(values: Floats, parent: Ints) -> str:
    """Whether (embryos, cells) values are times of `divisions`, or lengths of `cycles`.

    Read correctly, they give cycles that are much like their mothers', and so predict each value best.
    """

    def of_mother(own: Floats) -> Floats:
        return np.where(parent < 0, np.nan, own[:, parent])

    def is_regular(cycles: Floats) -> bool:
        known = np.isfinite(cycles + of_mother(cycles))
        own, mothers = cycles[known], of_mother(cycles)[known]
        return ((own > 0) & (own <= RATIO * mothers) & (mothers <= RATIO * own)).mean() >= REGULAR

    seen = np.where(values == 0, np.nan, values)
    steps = seen - of_mother(seen)
    if (known := np.isfinite(steps + of_mother(steps))).any():
        as_times, as_cycles = (np.median(abs(own - SLOWING * of_mother(own))[known]) for own in (steps, seen))
        if is_regular(steps) and as_times < BETTER * as_cycles:
            sure = known.sum() >= ENOUGH or (values == 0).any()
            if sure or np.median((seen / steps)[known & (steps > 0)]) < ELAPSED:
                return "divisions"
        elif is_regular(seen) and as_times >= as_cycles:
            return "cycles"
    raise EmbryoDBError(
        "this lists cells by name without positions, and its numbers do not show whether they are division "
        "times or cycle lengths. If they are either, give --timing divisions or --timing cycles."
    )


def _from_divisions(names: list[str], parent: Ints, time: Floats, notes: Counter[str]) -> Lineage:
    """A time of 0 is from before the movie: that cell is left out, and its daughters start at 0 as roots."""
    early = (time == 0) & ~(time < 0).any()
    time = np.where(early, np.nan, time)
    birth = np.append(time, np.nan)[parent]
    notes["cells divided before the movie, so their daughters' cycles are censored"] += early.sum()
    notes["cells divide no later than their mothers, and were not linked to them"] += (time <= birth).sum()
    linked = np.isfinite(birth) & ~(time <= birth)
    start = np.where(np.append(early, False)[parent] & ~early, 0, np.nan)
    return _seen_cells(names, np.where(linked & ~early, parent, -1), start, time, notes)


def _from_cycles(names: list[str], parent: Ints, cycle: Floats, notes: Counter[str]) -> Lineage:
    """Add up cycles. A mother whose own is unknown becomes a root, which divides at 0 or after a usual cycle."""
    cycle = np.where(cycle > 0, cycle, np.nan)
    orphans = np.flatnonzero(np.isfinite(cycle) & (parent < 0))  # each needs a mother, for its birth to count
    parent = np.append(parent, np.full(len(orphans), -1))
    parent[orphans] = len(cycle) + np.arange(len(orphans))
    cycle = np.append(cycle, np.full(len(orphans), np.nan))
    measured = np.isfinite(cycle)
    censored = ~measured & (child_counts(parent, measured) > 0)
    time, usual = np.zeros(len(cycle) + 1), 0.0
    for level in levels_of(parent):
        usual = float(np.median(cycle[level][measured[level]])) if measured[level].any() else usual
        birth = time[parent[level]]
        time[level] = birth + np.where(measured[level], cycle[level], usual * (birth > 0))
    time = np.where(measured | censored, time[:-1], np.nan)
    linked = ~censored & np.isfinite(np.append(time, np.nan)[parent])
    notes["cells have no cycle length, so their divisions were placed in time by guess"] += censored.sum()
    names = [*names, *[""] * len(orphans)]
    return _seen_cells(names, np.where(linked, parent, -1), np.full(len(time), np.nan), time, notes)


def _seen_cells(
    names: list[str], parent: Ints, start: Floats, division: Floats, notes: Counter[str]
) -> Lineage:
    """The cells that divide and their daughters, of which a division has two. The feature `row` indexes `names`."""
    divides = np.isfinite(division)
    crowded = np.append(child_counts(parent) > 2, False)[parent]  # a list of both ways to name two sisters
    kept = np.flatnonzero(divides | np.isfinite(start) | ((parent >= 0) & ~crowded))
    if not len(kept):
        raise EmbryoDBError("an embryo has no division after the time 0. Remove its column.")
    parent = np.where(parent < 0, -1, np.searchsorted(kept, parent))[kept]
    unnamed = np.repeat(np.arange(len(kept)), (2 * divides[kept] - child_counts(parent)).clip(0))
    row = np.append(kept, np.full(len(unnamed), -1))
    start, division = (np.append(times, np.nan)[row] for times in (start, division))
    labels = pa.array([*names, None], pa.string()).take(row % (len(names) + 1))
    return lineage_of_cells(
        np.append(parent, unnamed), start, division, labels, notes, {"row": pa.array(row)}
    )


def lineage_of_cells(
    parent: Ints,
    start: Floats,
    end: Floats,
    names: pa.Array,
    notes: Counter[str],
    features: dict[str, pa.Array] | None = None,
) -> Lineage:
    """A lineage without positions, with a frame just before and just after each division.

    Args:
        start: When a root is first seen. NaN: just before its end.
        end: When a cell divides, or a leaf is last seen. NaN: a leaf that is seen only at its start.
    """
    if np.abs(np.nan_to_num([start, end])).max() > LONGEST:
        raise EmbryoDBError(f"it has times beyond {LONGEST:,} minutes. Correct them, or give their unit.")
    first, last = np.zeros((2, len(parent)))
    for level in levels_of(parent):
        birth, stop = (np.rint(times[level] * TICKS / 10) * 10 for times in (start, end))
        as_root = np.where(np.isnan(birth), np.maximum(stop - 1, stop == 0), birth)
        first[level] = np.where(parent[level] < 0, as_root, last[parent[level]] + 2)
        last[level] = np.fmax(stop - 1, first[level])
    ticks = np.unique([*first, *last, min(first.min(), 0)])
    begins, stops = np.searchsorted(ticks, first), np.searchsorted(ticks, last) + 1
    if (stops - begins).sum() <= MOST_NUCLEI:
        cell, frame = spans(begins, stops)
    else:
        notes["cells have only their first and last nucleus, as the tree is large"] += len(parent)
        cell, later = spans(np.zeros(len(parent), int), 1 + (stops > begins + 1))
        frame = np.where(later, stops[cell] - 1, begins[cell])
    born = np.diff(cell, prepend=-1) > 0
    final = np.flatnonzero(np.append(born[1:], True))
    return build_lineage(
        frame=frame,
        position=None,
        parent=np.where(born, np.append(final, -1)[parent[cell]], np.arange(len(cell)) - 1),
        names=names.take(cell),
        new_cell=born,
        frame_times=dict(enumerate((ticks / TICKS).tolist())),
        features={name: values.take(cell) for name, values in (features or {}).items()},
        notes=notes,
    )


def has_event_frames(lineage: Lineage) -> bool:
    """Whether a lineage's frames mark divisions, as those of `lineage_of_cells` do, and no camera's exposures."""
    return not lineage.has_positions and bool((np.diff(lineage.times) < 3 / TICKS).any())
