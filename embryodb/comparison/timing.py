"""Pace, cycle lengths with their censoring, presence, and the part of each life that all embryos show."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from embryodb.comparison import parameters as tuned
from embryodb.comparison.cohort import Cohort
from embryodb.core.arrays import Flags, Floats
from embryodb.core.forest import child_counts, levels_of
from embryodb.core.statistics import first_known, mean, median

MAD_TO_SD = 1.4826
STEPS = 5  # of the biweight, and of expectation maximisation


@dataclass(frozen=True)
class Timing:
    """Durations are at the controls' pace."""

    cohort: Cohort
    treated: Flags

    @cached_property
    def complete(self) -> Flags:
        """The cycles that were seen from birth to division."""
        return self.cohort.born & self.cohort.divided

    @cached_property
    def log_pace(self) -> Floats:
        """Of each embryo, over the controls': the ratio of cycle lengths that most of its cells share."""
        log = np.log2(np.where(self.complete, self.cohort.end - self.cohort.birth, np.nan))
        control = ~self.treated
        pace: Floats = np.zeros(len(log))
        for _ in range(2):
            pace = biweight_location(median(log[control] + pace[control, None]) - log)
            pace -= mean(pace[control])
        # A changed clone that is lost in one embryo's noise stands out in the group's mean, and is then left out too.
        level = log + pace[:, None]
        noise = MAD_TO_SD * median(abs(level[control] - mean(level[control])).ravel())
        if noise > 0 and control.sum() > 1:
            error = noise * np.sqrt((1 / control.sum() + 1 / self.treated.sum()) / (1 - 1 / control.sum()))
            gap = mean(level[control]) - mean(level[self.treated])
            pace[self.treated] += biweight_location(gap[None], error)[0]
        return pace

    @cached_property
    def staged_pace(self) -> tuple[float, float]:
        """In log2, with its error: what to put back into the condition's cycles, of a pace that some stage lacks.

        An embryo that slows only late has no one pace, and its early cycles are not short. Of the paces that
        its stages show, the nearest to the controls' is the one to take out. This is 0 where the stages agree.
        """
        log, control = np.log2(self.cycles), ~self.treated
        gap = log - mean(log[control])
        cells = np.flatnonzero(np.isfinite(gap[self.treated]).any(axis=0))
        cells = cells[np.argsort(median(self.clock[0][control])[cells], kind="stable")]
        ends = tuned.FIRST_STAGE * 2 ** np.arange(len(cells).bit_length())
        pace, found = float(np.nan_to_num(mean(self.log_pace[self.treated]))), (0.0, 0.0)
        for stage in np.split(cells, ends[ends <= len(cells) - tuned.FIRST_STAGE]):
            by_cell, by_embryo = mean(gap[self.treated][:, stage]), median(gap[:, stage], 1)
            centre = median(by_cell)
            sampling = MAD_TO_SD * median(abs(by_cell - centre)) / np.sqrt(len(stage))
            error = np.hypot(sampling, self._chance(by_embryo))
            lack, margin = np.sign(pace) * centre, tuned.STAGE_ERRORS * error
            excess = min(lack - margin**2 / lack, abs(pace)) if lack > margin else 0  # Breiman's garrote
            if excess > abs(found[0]):  # what is put back brings the embryos' chance differences of pace
                found = -np.sign(pace) * excess, min(excess, np.hypot(error, self._chance(self.log_pace)))
        return found

    def _chance(self, by_embryo: Floats) -> float:
        """The standard error of the difference between the groups. A condition scatters at least as controls do."""
        own, control = (by_embryo[group & np.isfinite(by_embryo)] for group in (self.treated, ~self.treated))
        spread, usual = (one.var(ddof=1) if len(one) > 1 else 0.0 for one in (own, control))
        return float(np.sqrt(max(spread, usual) / max(len(own), 1) + usual / max(len(control), 1)))

    @cached_property
    def pace(self) -> Floats:
        """A column of factors from each embryo's time to the controls'."""
        return 2 ** np.nan_to_num(self.log_pace)[:, None]

    @cached_property
    def duration(self) -> Floats:
        """For how long each cell was seen."""
        return (self.cohort.end - self.cohort.birth) * self.pace

    @cached_property
    def cycles(self) -> Floats:
        return np.where(self.complete, self.duration, np.nan)

    @cached_property
    def usual_cycle(self) -> Floats:
        """Of each cell: in the controls, else in the others, else as much of it as was seen."""
        partial = np.fmax.reduce(np.where(self.cohort.divided, self.duration, np.nan))
        return first_known(median(self.cycles[~self.treated]), median(self.cycles), partial)

    def log_cycles(self) -> Floats:
        """Log2 cycle lengths. One that a movie's end cut off near its usual length is its expectation (Tobit).

        To leave it out would keep only the quick cells of a short movie.
        """
        cohort, log = self.cohort, np.log2(self.cycles)
        cut = cohort.born & ~cohort.divided & ~cohort.died & (self.duration > 0)
        bound = np.log2(np.where(cut, self.duration, np.nan))
        spread = MAD_TO_SD * median(abs(log - median(log))[:, self.complete.sum(axis=0) > 2].ravel())
        if not spread > 0:
            return log
        filled, (low, high) = log.copy(), tuned.CENSORED_RANGE
        for group in (self.treated, ~self.treated):
            cells = np.flatnonzero(cut[group].any(axis=0) & self.complete.any(axis=0))
            block = np.flatnonzero(group)[:, None], cells
            seen, centre = log[block], first_known(median(log[block]), np.log2(self.usual_cycle[cells]))
            reach = (bound[block] - centre) / spread
            near = np.where((reach > low) & (reach < high), bound[block], np.nan)
            for _ in range(STEPS):
                hazard = np.sqrt(2 / np.pi) / special.erfcx((near - centre) / spread / np.sqrt(2))
                filled[block] = first_known(seen, centre + spread * hazard)
                centre = np.where(np.isfinite(seen).any(axis=0), mean(filled[block]), centre)
        return filled

    def presence(self) -> Floats:
        """1 where a cell lives on, 0 where it died or is overdue, and NaN where the embryo cannot tell."""
        cohort, seen = self.cohort, self.cohort.seen
        present = np.where(seen & np.isfinite(cohort.traced_until)[:, None], 1.0, np.nan)
        due, watched_until, slowing = (np.full(seen.shape, start) for start in (np.nan, np.nan, 1.0))
        orphaned = cohort.clade_sums(seen) > 0  # a descendant of it is there
        daughters = np.array([child_counts(cohort.parent, row) for row in seen])
        for cells in levels_of(cohort.parent)[1:]:
            mother = cohort.parent[cells]
            cycle = self.usual_cycle[mother] * slowing[:, mother] / self.pace
            begun = first_known(cohort.birth[:, mother], due[:, mother])
            due[:, cells] = np.where(cohort.divided[:, mother], cohort.end[:, mother], begun + cycle)
            slower = self.cycles[:, mother] / self.usual_cycle[mother]
            slowing[:, cells] = first_known(slower, slowing[:, mother]).clip(1)
            until = np.maximum(cohort.end[:, mother], cohort.traced_until[:, None])
            until = first_known(until, watched_until[:, mother])
            unnamed = cohort.unnamed_daughters[:, mother]
            # Daughters are named by the division's axis, so a mother may have both of hers under other names.
            renamed = (daughters[:, mother] >= 2) & ~seen[:, cells]
            watched_until[:, cells] = np.where(unnamed | renamed, np.nan, until)
            overdue = due[:, cells] + (tuned.OVERDUE - 1) * cycle <= watched_until[:, cells]
            present[:, cells] = np.select([unnamed, overdue & ~orphaned[:, cells]], [1, 0], present[:, cells])
        lifespan = median(np.where(cohort.died, self.duration, np.nan))
        present[~cohort.divided & (self.duration < tuned.OVERDUE * lifespan)] = np.nan
        present[cohort.died] = 0
        return present

    @cached_property
    def _windows(self) -> Floats:
        """The share of each track that is compared: up to the phase that both groups usually reach."""
        cohort = self.cohort
        life = first_known(self.usual_cycle, np.fmax.reduce(self.duration))
        whole = cohort.divided | cohort.died | cohort.summary | (self.duration == 0)
        phase = np.where(whole, 1, self.duration / np.where(life > 0, life, np.nan))
        common = np.fmin(*(median(phase[group]) for group in (self.treated, ~self.treated))).clip(max=1)
        return np.where(cohort.summary | (self.duration == 0), 1, common / phase)

    def averaged(self, running: Floats) -> Floats:
        """Running means at the end of those windows, so that a movie's length changes no cell's value."""
        step = np.rint(np.nan_to_num(self._windows) * tuned.PHASES).clip(1, tuned.PHASES).astype(int)
        found = running[np.arange(len(running))[:, None], np.arange(running.shape[1]), step - 1]
        found[~(self._windows * tuned.LEAST_COVERAGE <= 1)] = np.nan
        return found

    @cached_property
    def clock(self) -> tuple[Floats, Floats]:
        """Births and ends at the controls' pace, with each movie's first divisions lined up with theirs."""
        cohort = self.cohort
        birth, end = cohort.birth * self.pace, cohort.end * self.pace
        divisions = np.where(self.complete, end, np.nan)
        usual = divisions[np.argmax(self.complete.sum(axis=1) * ~self.treated)]
        usual = median((divisions - median(divisions - usual, 1)[:, None])[~self.treated])
        lead = (divisions - usual)[:, np.argsort(usual)]
        first = np.isfinite(lead).cumsum(axis=1) <= tuned.FIRST_DIVISIONS
        shift = np.nan_to_num(median(np.where(first, lead, np.nan), 1))[:, None]
        return birth - shift, end - shift


def biweight_location(values: Floats, sd: Floats | None = None) -> Floats:
    """Tukey's robust mean of each row, which a minority that lies far off does not move at all."""
    centre = median(values, 1)
    for _ in range(STEPS):
        residual = values - centre[:, None]
        reach = tuned.BIWEIGHT * (MAD_TO_SD * median(abs(residual), 1)[:, None] if sd is None else sd)
        weight = (1 - (residual / np.where(reach > 0, reach, np.nan)) ** 2).clip(0) ** 2
        centre = centre + np.nan_to_num(mean(weight * residual, 1) / mean(weight, 1))
    return centre
