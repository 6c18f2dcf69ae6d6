"""What one stain or live reporter says about the nuclei of a target."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from embryodb.core.arrays import spans
from embryodb.core.lineage import Floats, Ints, Lineage

SEEN = 0.3  # the match probability from which a nucleus counts as observed


@dataclass(frozen=True)
class Placement:
    """Pairs of a measured row and a row of the target that it may be, whatever the gene."""

    source: Ints
    target: Ints
    probability: Floats


@dataclass(frozen=True)
class Source:
    """One gene in one specimen. Arrays have an entry for each row of the target that it bears on.

    A target nucleus is one of its candidates with the chance `trust * mass`. Otherwise their values came from
    some other cell, and say nothing of it. `on` and `off` are likelihoods beside that of such another cell.
    """

    specimen: str
    kind: Literal["stain", "reporter"]
    own: bool  # measured in the target itself
    stage: float | None  # as declared
    rows: Ints  # ascending
    mass: Floats
    on: Floats
    off: Floats
    share: float  # of other cells that are on

    def likelihoods(self, trust: float) -> tuple[Floats, Floats]:
        """If the nucleus is off, and if it is on."""
        unmatched = 1 - trust * self.mass
        return unmatched + trust * self.off, unmatched + trust * self.on

    def log_ratio(self, trust: float) -> Floats:
        off, on = self.likelihoods(trust)
        return np.log(on / off)

    @property
    def seen(self) -> Ints:
        return self.rows[self.mass >= SEEN]


@dataclass(frozen=True)
class Measurement:
    """One gene in one specimen, by its own rows, with NaN where there is no value."""

    specimen: str
    kind: Literal["stain", "reporter"]
    value: Floats
    score: Floats
    placement: Placement | None
    stage: float | None = None

    def source(self, score: Floats | None = None) -> Source:
        return observe(
            self.specimen, self.kind, self.score if score is None else score, self.placement, self.stage
        )

    @property
    def is_seen(self) -> bool:
        """Whether it observes any nucleus of the target."""
        if (placed := self.placement) is None:
            return True
        mass = np.bincount(placed.target, placed.probability * np.isfinite(self.score[placed.source]))
        return bool((mass >= SEEN).any())


def observe(
    specimen: str,
    kind: Literal["stain", "reporter"],
    score: Floats,
    placement: Placement | None,
    stage: float | None = None,
) -> Source:
    """Carry scores, with NaN where there is none, onto the target. Without a placement they are its own."""
    # A stain errs by swapping cells. A reporter errs by being early, late or dim, which favours neither state.
    share = float(np.clip(np.nanmean(score), 0.02, 0.98)) if kind == "stain" else 0.5
    other = share * score + (1 - share) * (1 - score)
    on, off = score / other, (1 - score) / other
    if placement is None:
        rows = np.flatnonzero(~np.isnan(score))
        return Source(specimen, kind, True, stage, rows, np.ones(len(rows)), on[rows], off[rows], share)
    usable = ~np.isnan(score[placement.source]) & (placement.probability > 0)
    source, probability = placement.source[usable], placement.probability[usable]
    rows, slot = np.unique(placement.target[usable], return_inverse=True)
    probability = probability / np.maximum(np.bincount(slot, probability), 1)[slot]
    mass, on, off = (
        np.bincount(slot, probability * values).astype(float) for values in (1, on[source], off[source])
    )
    return Source(specimen, kind, False, stage, rows, mass, on, off, share)


def place_stain(target: Lineage, row: Ints, target_cell: Ints, frame: Ints, probability: Floats) -> Placement:
    """Put each row at its target cell's nucleus nearest to a frame."""
    time = target.times[np.searchsorted(target.frames, frame)]
    return Placement(row, nearest_rows(target, target.time, target_cell, time), probability)


def place_movie(
    target: Lineage, movie: Lineage, clock: Floats, cell: Ints, target_cell: Ints, probability: Floats
) -> Placement:
    """Give each nucleus of a target cell the movie's nearest in time. `clock` is each row's target time.

    A cell covers its match from birth to division even if it ran early or late, but not past where its
    track starts or ends.
    """
    match, rows = spans(target.cells.start[target_cell], target.cells.start[target_cell + 1])
    source = nearest_rows(movie, clock, cell[match], target.time[rows])
    steps = [np.median(np.diff(times)) for times in (np.unique(clock), target.times) if len(times) > 1]
    slack = max(steps, default=np.inf) / 2
    cells = movie.cells
    first = np.where(cells.parent >= 0, -np.inf, clock[cells.first_row] - slack)[cell[match]]
    last = np.where(cells.fate == "division", np.inf, clock[cells.last_row] + slack)[cell[match]]
    covered = (target.time[rows] >= first) & (target.time[rows] <= last)
    return Placement(source[covered], rows[covered], probability[match][covered])


def nearest_rows(lineage: Lineage, clock: Floats, cell: Ints, time: Floats) -> Ints:
    """The row of each cell that is nearest to each time, by a clock that gives every row's."""
    first, last = lineage.cells.first_row[cell], lineage.cells.last_row[cell]
    span = np.ptp(clock) + 1
    later = np.searchsorted(lineage.cell * span + clock, cell * span + time).clip(first, last)
    earlier = np.maximum(later - 1, first)
    return np.where(time - clock[earlier] < clock[later] - time, earlier, later)
