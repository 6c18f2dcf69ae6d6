"""What one stain or live reporter says about the nuclei of a target."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from embryodb.core.arrays import Floats, Ints, spans
from embryodb.core.lineage import Lineage
from embryodb.expression import parameters as p
from embryodb.expression.background import Scores

Kind = Literal["stain", "reporter"]


@dataclass(frozen=True)
class Curated:
    """States that a person gave, by a specimen's rows."""

    rows: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    state: Ints = field(default_factory=lambda: np.empty(0, np.int8))


@dataclass(frozen=True)
class Placement:
    """Pairs of a measured row and a row of the target that it may be, whatever the gene."""

    source: Ints
    target: Ints
    probability: Floats


@dataclass(frozen=True)
class Candidates:
    """The measured nuclei that each of a source's target rows may be."""

    slot: Ints  # an index into the source's rows
    probability: Floats
    score: Floats
    signal: Floats  # the value less its background; NaN where only a state is known


@dataclass(frozen=True)
class Source:
    """One gene in one specimen. Arrays have an entry for each row of the target that it bears on.

    A target nucleus is one of its candidates with the probability `trust * mass`. Otherwise their values came
    from some other cell, and say nothing of it. `on` and `off` are likelihoods beside that of such another cell.
    """

    specimen: str
    kind: Kind
    own: bool  # measured in the target itself
    stage: float | None  # as declared
    rows: Ints  # ascending
    mass: Floats
    on: Floats
    off: Floats
    share: float  # of other cells that are on
    candidates: Candidates
    background: float = 0.0  # its usual level, if that is clear of zero

    def likelihoods(self, trust: float) -> tuple[Floats, Floats]:
        """If the nucleus is off, and if it is on."""
        trust = p.OWN_TRUST if self.own else trust
        unmatched = 1 - trust * self.mass
        return unmatched + trust * self.off, unmatched + trust * self.on

    def log_ratio(self, trust: float) -> Floats:
        off, on = self.likelihoods(trust)
        return np.log(on / off)

    @cached_property
    def seen(self) -> Ints:
        return self.rows[self.mass >= p.SEEN]


@dataclass(frozen=True)
class Measurement:
    """One gene in one specimen, by its own rows."""

    specimen: str
    kind: Kind
    scores: Scores
    placement: Placement | None  # None in the target itself
    stage: float | None = None
    curated: Curated = field(default_factory=Curated)

    def source(self, ubiquity: float | None = None) -> Source:
        """Given the probability that its lowest population is signal."""
        score, signal = self.scores.score(ubiquity), self.scores.signal(ubiquity)
        score[self.curated.rows] = self.curated.state
        value = self.scores.value
        background = (
            float(np.nanmean(value - signal)) if (value > 0).any() and not (value <= 0).any() else 0.0
        )
        return observe(self.specimen, self.kind, score, self.placement, self.stage, signal, background)

    @property
    def is_seen(self) -> bool:
        """Whether it observes any nucleus of the target."""
        known = np.isfinite(self.scores.above)
        known[self.curated.rows] = True
        if (placed := self.placement) is None:
            return bool(known.any())
        return bool((np.bincount(placed.target, placed.probability * known[placed.source]) >= p.SEEN).any())


def observe(
    specimen: str,
    kind: Kind,
    score: Floats,
    placement: Placement | None,
    stage: float | None = None,
    signal: Floats | None = None,
    background: float = 0.0,
) -> Source:
    """Carry scores, with NaN where there is none, onto the target. Without a placement they are its own."""
    # A stain errs by swapping cells. A reporter errs by being early, late or dim, which favours neither state.
    share = float(np.clip(np.nanmean(score), p.LEAST_SHARE, 1 - p.LEAST_SHARE)) if kind == "stain" else 1 / 2
    source: Ints
    probability: Floats
    if placement is None:
        source = rows = np.flatnonzero(~np.isnan(score))
        slot, probability = np.arange(len(rows)), np.ones(len(rows))
    else:
        usable = ~np.isnan(score[placement.source]) & (placement.probability > 0)
        source, probability = placement.source[usable], placement.probability[usable]
        rows, slot = np.unique(placement.target[usable], return_inverse=True)
        probability = probability / np.maximum(np.bincount(slot, probability), 1)[slot]
    score = score[source]
    weight = probability / (share * score + (1 - share) * (1 - score))
    mass, on, off = (
        np.bincount(slot, one) * 1.0 for one in (probability, weight * score, weight * (1 - score))
    )
    candidates = Candidates(slot, probability, score, score * np.nan if signal is None else signal[source])
    return Source(
        specimen, kind, placement is None, stage, rows, mass, on, off, share, candidates, background
    )


def place_stain(target: Lineage, row: Ints, target_cell: Ints, frame: Ints, probability: Floats) -> Placement:
    """Put each row at its target cell's nucleus nearest to a frame."""
    time = target.times[np.searchsorted(target.frames, frame)]
    return Placement(row, target.rows_at_time(target_cell, time), probability)


def place_movie(
    target: Lineage, movie: Lineage, clock: Floats, cell: Ints, target_cell: Ints, probability: Floats
) -> Placement:
    """Give each nucleus of a target cell the movie's nearest in time. `clock` is each frame's target time.

    A cell covers its match from birth to division even if it ran early or late, but not past where its
    track starts or ends.
    """
    match, rows = spans(target.cells.start[target_cell], target.cells.start[target_cell + 1])
    cells, cell, time = movie.cells, cell[match], target.time[rows]
    source = movie.rows_at_time(cell, np.interp(time, clock, movie.times))
    steps = [np.median(np.diff(times)) for times in (np.unique(clock), target.times) if len(times) > 1]
    slack = max(steps, default=np.inf) / 2
    first = np.where(cells.parent >= 0, -np.inf, clock[movie.frame_index[cells.first_row]] - slack)
    last = np.where(cells.fate == "division", np.inf, clock[movie.frame_index[cells.last_row]] + slack)
    covered = (time >= first[cell]) & (time <= last[cell])
    return Placement(source[covered], rows[covered], probability[match][covered])
