"""One specimen's nuclei and cells as arrays. Change a field with `dataclasses.replace`."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from embryodb.core.arrays import Flags, Floats, Ints, Texts
from embryodb.core.errors import EmbryoDBError, listing
from embryodb.core.forest import Forest
from embryodb.core.names import name_key

CYCLES_PER_STAGE = 8  # the fewest complete cycles whose median stands for a stage of development
MOST_STAGES = 8


@dataclass(frozen=True)
class Cells(Forest):
    """The cell forest in pre-order: the clone of cell `c` is `range(c, subtree_end[c])`."""

    root: Ints
    generation: Ints  # 0 at a root
    subtree_end: Ints
    start: Ints  # one longer than the others: cell c owns the nucleus rows start[c]:start[c + 1]
    fate: Texts  # division, death, loss or end
    given_name: Texts  # what people gave, or None
    name: Texts  # the given name, else a matched one, or None

    @property
    def first_row(self) -> Ints:
        return self.start[:-1]

    @property
    def last_row(self) -> Ints:
        return self.start[1:] - 1

    def children(self, cell: int) -> list[int]:
        found, child = [], cell + 1
        while child < self.subtree_end[cell]:
            found.append(child)
            child = int(self.subtree_end[child])
        return found

    def founder_among(self, tops: ArrayLike) -> Ints:
        """Each cell's nearest one of these cells at or above it, or -1."""
        founder = np.full(len(self), -1)
        for top in np.unique(tops).tolist():
            founder[top : self.subtree_end[top]] = top
        return founder


@dataclass(frozen=True)
class Contacts:
    """Touching cells, as pairs of nucleus rows of one frame."""

    rows: Ints  # (k, 2)
    area: Floats


@dataclass(frozen=True)
class Lineage:
    """Nuclei sorted by cell and then frame, with their cell forest. A "row" indexes these arrays.

    A fixed specimen is a lineage with one frame. Make one with `build_lineage`.
    """

    nucleus: Ints  # the lasting id of each row; not consecutive
    cell: Ints
    frame: Ints
    position: Floats  # (n, 3) as x, y, z; z is 0 in flat data; all NaN in a lineage without positions
    cells: Cells
    frames: Ints  # the movie's frame numbers, ascending; may include empty frames
    times: Floats  # the time of each of `frames`
    # "stated": micrometres. "assumed": micrometres unless a voxel size is given. "unknown": voxels.
    space: Literal["stated", "assumed", "unknown"] = "stated"
    time_calibrated: bool = False  # whether `times` are minutes, not frames
    source_id: pa.Array | None = None  # text; None where the source's ids are `nucleus` itself
    volume: Floats | None = None  # NaN where not known
    label: Ints | None = None  # the value in the label image; 0 where there is none
    link_probability: Floats | None = None  # of the link from the predecessor
    features: dict[str, pa.Array] = field(default_factory=dict)  # whatever else a source brings, by row
    extra_links: Ints | None = None  # (k, 2) rows, earlier first: merges, which a tree cannot hold
    contacts: Contacts | None = None
    notes: Counter[str] = field(default_factory=Counter)  # what a reader left out or changed, and how often

    def __len__(self) -> int:
        return len(self.nucleus)

    @cached_property
    def time(self) -> Floats:
        """The time of each row."""
        return self.times[self.frame_index]

    @cached_property
    def frame_index(self) -> Ints:
        """The place of each row's frame in `frames`."""
        return np.searchsorted(self.frames, self.frame)

    @cached_property
    def lifetimes(self) -> tuple[Floats, Floats]:
        """Each cell's birth and end. A division falls midway between the mother's last frame and the next."""
        cells = self.cells
        last = self.frame_index[cells.last_row]
        following = np.minimum(last + (cells.fate == "division"), len(self.times) - 1)
        end = (self.times[last] + self.times[following]) / 2
        return np.where(cells.parent < 0, self.time[cells.first_row], end[cells.parent]), end

    @cached_property
    def censored(self) -> tuple[Flags, Flags]:
        """Whether each cell's birth, and whether its end, was not seen, so that `lifetimes` gives only a bound."""
        return self.cells.parent < 0, (self.cells.fate == "loss") | (self.cells.fate == "end")

    def cycle_length(self, time: ArrayLike) -> Floats:
        """The usual length of the cell cycles that are under way at some times. See `cycle_length`."""
        return cycle_length(self.cells.parent, *self.lifetimes, time)

    @property
    def has_positions(self) -> bool:
        """False for a lineage that is only a tree with times, as from a table of division times."""
        return not np.isnan(self.position[:1]).any()

    def require_positions(self, specimen: str, purpose: str) -> None:
        """Refuse a lineage without positions. `purpose` is a command's name, or a phrase such as "a 3D figure"."""
        if not self.has_positions:
            raise EmbryoDBError(
                f"{specimen} is a lineage without positions, and {purpose} needs them. "
                "Leave it out, or import its tracks."
            )

    @cached_property
    def is_flat(self) -> bool:
        return not self.position[:, 2].any()

    @cached_property
    def predecessor(self) -> Ints:
        """The row that each row is linked from, or -1."""
        rows = np.arange(-1, len(self) - 1)
        mother = self.cells.parent
        rows[self.cells.first_row] = np.where(mother < 0, -1, self.cells.last_row[mother])
        return rows

    @cached_property
    def source_ids(self) -> pa.Array:
        """Each row's id in the source, as text."""
        return pa.array(self.nucleus).cast(pa.string()) if self.source_id is None else self.source_id

    @cached_property
    def _by_nucleus(self) -> Ints:
        return np.argsort(self.nucleus)

    def rows_of(self, nucleus: ArrayLike) -> Ints:
        """The rows of nucleus ids, which must all exist."""
        if np.array_equal(nucleus, self.nucleus):
            return np.arange(len(self))
        return self._by_nucleus[np.searchsorted(self.nucleus, nucleus, sorter=self._by_nucleus)]

    def clone(self, cell: int | str) -> slice:
        """The rows of a cell and of all below it. A name that a clone repeats means its top."""
        found = self._cells_by_name.get(name_key(cell), []) if isinstance(cell, str) else [cell]
        if not found or not 0 <= found[0] < len(self.cells):
            raise EmbryoDBError(f"The lineage has no cell {cell!r}. Its `cells.name` lists the names.")
        if found[-1] >= (end := self.cells.subtree_end[found[0]]):
            raise EmbryoDBError(
                f"The unrelated cells {listing(found)} are named {cell!r}. Give the number of one."
            )
        return slice(int(self.cells.start[found[0]]), int(self.cells.start[end]))

    @cached_property
    def _cells_by_name(self) -> dict[str | None, list[int]]:
        found = defaultdict(list)
        for cell in np.flatnonzero(self.cells.name).tolist():
            found[name_key(self.cells.name[cell])].append(cell)
        return found

    def rows_at(self, frame: int) -> Ints:
        """The rows of one frame, in cell order."""
        return np.flatnonzero(self.frame == frame)

    def rows_by_frame(self) -> list[Ints]:
        """`rows_at` each of `frames`."""
        order: Ints = np.argsort(self.frame, kind="stable")
        return np.split(order, np.searchsorted(self.frame[order], self.frames[1:]))

    def rows_near(self, time: float) -> Ints:
        """The rows of the frame that is nearest to a time."""
        return self.rows_at(self.frames[abs(self.times - time).argmin()])

    @cached_property
    def _keys(self) -> Ints:
        return (self.cell.astype(np.int64) << 32) + self.frame

    def _rows_from(self, cell: ArrayLike, frame: ArrayLike) -> Ints:
        """Each cell's first row in or after a frame, or else its last."""
        cell = np.asarray(cell, np.int64)
        rows = np.searchsorted(self._keys, (cell << 32) + np.asarray(frame, np.int64))
        return np.minimum(rows, self.cells.start[cell + 1] - 1)

    def rows_in(self, cell: ArrayLike, frame: ArrayLike) -> Ints:
        """The row of each cell in each frame, or -1 where the cell has no nucleus in it."""
        rows = self._rows_from(cell, frame)
        return np.where((self.frame[rows] == frame) & (self.cell[rows] == cell), rows, -1)

    def rows_at_time(self, cell: ArrayLike, time: ArrayLike) -> Ints:
        """The row of each cell in the frame nearest a time. Outside its life, its first or last row."""
        nearest = np.searchsorted((self.times[1:] + self.times[:-1]) / 2, time)
        return self._rows_from(cell, self.frames[nearest])

    def interpolate(self, values: Floats, cell: Ints, time: Floats) -> Floats:
        """(rows, k) values along cells' tracks at some times, held before and after each cell's life."""
        first, last = self.cells.first_row[cell], self.cells.last_row[cell]
        span = 2 * np.ptp(self.times) + 1
        key = np.clip(time, self.time[first], self.time[last]) + span * cell
        row = np.clip(np.interp(key, self.time + span * self.cell, np.arange(len(self))), first, last)
        below = row.astype(int)
        return values[below] + (row - below)[..., None] * (
            values[np.minimum(below + 1, last)] - values[below]
        )


def cycle_length(parent: Ints, birth: Floats, end: Floats, time: ArrayLike) -> Floats:
    """The usual length of the cell cycles that are under way at some times: every stage's unit of time.

    Complete cycles, from a division to the next, are grouped into stages by their midpoints, and the stages'
    medians are interpolated. Where no cycle is complete it is the longest life, and 1 if that is 0.
    """
    complete = np.flatnonzero((parent >= 0) & np.isin(np.arange(len(parent)), parent) & (end > birth))
    if not len(complete):
        return np.full(np.shape(time), (end - birth).max(initial=0) or 1.0)
    middle, length = (birth + end) / 2, end - birth
    count = np.clip(len(complete) // CYCLES_PER_STAGE, 1, MOST_STAGES)
    stages = np.array_split(complete[np.argsort(middle[complete], kind="stable")], count)
    knots, lengths = ([np.median(values[stage]) for stage in stages] for values in (middle, length))
    return np.asarray(np.interp(np.asarray(time, float), knots, lengths))


def cells_alive(
    birth: Floats, end: Floats, time: ArrayLike, side: Literal["left", "right"] = "right"
) -> Ints:
    """How many cells there are just after some times or, on the `left` side, just before."""
    born, ended = (np.searchsorted(np.sort(one), np.asarray(time), side) for one in (birth, end))
    return born - ended
