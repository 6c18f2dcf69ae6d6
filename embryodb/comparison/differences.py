"""One condition against its controls: every measure, for the embryo, each clade and each cell."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from embryodb.comparison import parameters as tuned
from embryodb.comparison.alignment import align
from embryodb.comparison.cohort import ALL, WHOLE, Cohort, Embryo, cell_types, median_cycles
from embryodb.comparison.fates import FateChange, fate_changes, movement_profiles
from embryodb.comparison.linear_model import (
    TINY,
    Design,
    Estimate,
    benjamini_hochberg,
    moderated_test,
    proportion_test,
    simes,
    stagewise_q,
    strongest_clade,
    welch_test,
)
from embryodb.comparison.timing import Timing
from embryodb.core.arrays import Flags, Floats, Texts
from embryodb.core.forest import levels_of
from embryodb.core.geometry import squares
from embryodb.core.statistics import first_known, mean, median

Scale = Callable[[Floats], Floats]


@dataclass(frozen=True)
class Tests:
    """The tests of one measure at one level. An entry whose effect is NaN is no row."""

    level: str
    measure: str
    names: Texts
    values: Floats  # (embryos, names), in the measure's own unit
    effect: Floats
    low: Floats
    high: Floats
    p: Floats
    gene: str | None = None
    size: Floats | None = None  # of each clade, in measured cells
    interest: Floats | float = 1.0  # a weight that does not depend on which embryos are treated
    q: Floats | None = None


@dataclass(frozen=True)
class MeanTree:
    """The typical embryo of a group, on the cohort's tree, at its own pace."""

    shown: Flags
    birth: Floats
    end: Floats
    died: Flags
    position: Floats


class Contrast:
    """The embryos of one condition and the controls, with their batches.

    Args:
        mother_of: What a cell's name says of its mother.
        staged: Fixed embryos are of one stage, so a cell that one of them lacks is missing.
        space: Each cell's place in a canonical embryo, for positions to be given along its axes.
    """

    def __init__(
        self,
        embryos: Sequence[Embryo],
        design: Design,
        mother_of: Callable[[str], str | None] = lambda _: None,
        *,
        staged: bool = False,
        space: Mapping[str, Floats] | None = None,
    ) -> None:
        self.embryos, self.treated, self._batches, self._staged = embryos, design.treated, design, staged
        self.cohort = Cohort.of(embryos, mother_of)
        self._space = (
            np.array([space.get(name, [np.nan] * 3) for name in self.cohort.names]) if space else None
        )
        self.timing = Timing(self.cohort, self.treated)
        self.identified = bool(design.in_both(self.cohort.seen).any())
        mixed = np.asarray(design.strata.any(axis=2).all(axis=0))
        self.paired = mixed[design.batch] | ~mixed.any()  # the embryos that effects are estimated from
        self.confounded: list[str] = []  # the measures for which batches could not be allowed for

    def differences(self) -> list[Tests]:
        found = [*self._census()]
        if self.identified:
            position, axis = self._aligned
            flat = not (abs(self.cohort.position[..., 2]) > 0).any()
            found += [*self.cycle_lengths(), *self._presence()]
            found += self._vectors("position", position, 3 - flat, lambda length: length)
            found += self._vectors("division_axis", axis, 2 - flat, _degrees)
            found += [tests for gene in self._levels for tests in self._expression(gene)]
        return self.adjusted([tests for tests in found if np.isfinite(tests.effect).any()])

    def fate_changes(self) -> list[FateChange]:
        if not self.identified:
            return []
        profiles = [("timing", np.log2(self.timing.cycles))]
        profiles += [("expression", log_like(levels)(levels)) for levels in self._levels.values()]
        profiles += movement_profiles(self._aligned[0], self.cohort.parent, ~self.treated)
        return fate_changes(self.cohort, profiles, self.treated)

    def mean_tree(self, group: Flags) -> MeanTree:
        cohort, pace = self.cohort, 2 ** np.nan_to_num(mean(self.timing.log_pace[group]))
        birth, end = (times[group] / pace for times in self.timing.clock)
        seen, divided, died = (
            flags[group].sum(axis=0) for flags in (cohort.seen, cohort.divided, cohort.died)
        )
        end = np.where(2 * divided >= seen, median(np.where(cohort.divided[group], end, np.nan)), median(end))
        # A cell is typical if half of the embryos that show her mother, or any of her descendants, show her.
        rare = (cohort.parent >= 0) & (2 * seen < seen[cohort.parent])
        for cells in levels_of(cohort.parent)[1:]:
            rare[cells] |= rare[cohort.parent[cells]]
        shown = ~rare & (seen > 0) & (2 * seen >= (cohort.clade_sums(cohort.seen[group]) > 0).sum(axis=0))
        return MeanTree(shown, median(birth), end, 2 * died > seen, mean(self._aligned[0][group]))

    def adjusted(self, found: Sequence[Tests]) -> list[Tests]:
        """With q: embryos' rows are one family for each measure, as are clades', weighted by size, and cells'."""
        done = []
        for measure in dict.fromkeys(tests.measure for tests in found):
            embryo, clade, cell = (
                [tests for tests in found if (tests.measure, tests.level) == (measure, level)]
                for level in ("embryo", "clade", "cell")
            )
            clade_q = benjamini_hochberg(_joined(clade, "p"), _joined(clade, "size") * self._weights(clade))
            tops, count = {tests.gene: np.full(len(tests.p), -1) for tests in cell}, len(self.cohort.names)
            for place, tests in enumerate(clade):
                assert tests.size is not None
                top = strongest_clade(self.cohort.parent, tests.p, tests.size)
                tops[tests.gene] = np.where(top < 0, -1, top + place * count)
            cell_q = stagewise_q(
                _joined(cell, "p"), self._weights(cell), np.hstack([[], *tops.values()]).astype(int), clade_q
            )
            for family, q in (
                (embryo, benjamini_hochberg(_joined(embryo, "p"))),
                (clade, clade_q),
                (cell, cell_q),
            ):
                pieces = np.split(q, np.cumsum([len(tests.p) for tests in family], dtype=int))
                done += [replace(tests, q=piece) for tests, piece in zip(family, pieces, strict=False)]
        return done

    def _weights(self, family: Sequence[Tests]) -> Floats:
        """Tests that few embryos inform have little power and most of the tracing errors, so they count for less."""
        counts = [self._batches.counts(np.isfinite(tests.values)) for tests in family]
        information = [n * n_control / (n + n_control).clip(1) for n, n_control in counts]
        shares = [(one / one.max(initial=TINY)) ** 2 for one in information]
        return np.hstack(
            [[], *(share * tests.interest for share, tests in zip(shares, family, strict=True))]
        ).clip(TINY)

    def cycle_lengths(self) -> Iterator[Tests]:
        timing, design = self.timing, self._design("cycle_length", self.timing.cycles)
        if not (both := design.in_both(timing.complete)).any():
            return
        pace = timing.log_pace[:, None]
        yield self._whole("pace", [WHOLE], 2**pace, pace)
        shift, error = timing.staged_pace
        put_back = shift * self.treated[:, None]
        log = np.where(both, timing.log_cycles() + put_back, np.nan)
        # A cycle that was filled in removes a bias, but does not count as a replicate.
        counts = np.array([design.counts(np.isfinite(one)) for one in (log, timing.cycles + 0 * log)])
        within = np.array([self.cohort.clade_sums(one) for one in counts])
        widening = [np.sqrt(one[0] / one[1].clip(1)).max(axis=0).clip(1) for one in (counts, within)]
        estimate = moderated_test(log[..., None], design, np.nan_to_num(mean(log))).widened(
            widening[0], error
        )
        yield self._tests("cell", "cycle_length", timing.cycles * 2**put_back, estimate)
        clades, _, size = clade_means(self.cohort, design, log)
        estimate = self._clade_test(clades, size, design).widened(widening[1], error)
        yield self._tests("clade", "cycle_length", 2**clades, estimate, size=size)

    def _presence(self) -> Iterator[Tests]:
        design = self._design("presence", self._present)
        present = np.where(design.in_both(np.isfinite(self._present)), self._present, np.nan)
        if not np.isfinite(present).any():
            return
        effect = mean(present[self.treated]) - mean(present[~self.treated])
        low, high, p = proportion_test(present, design)
        low, high, p = np.minimum(low, effect), np.maximum(high, effect), p + 0 * effect
        yield Tests("cell", "presence", self.cohort.names, present, effect, low, high, p)
        shares, share, size = clade_means(self.cohort, design, present)
        # Most clades are whole in every control, so their variance says nothing of how rare a loss is.
        estimate = self._clade_test(shares, size, design, resolution=0.5 / size.clip(1))
        clades = self._tests("clade", "presence", shares, estimate, size=size)
        rarity = np.ones(len(p))
        for top in np.flatnonzero(self.cohort.clade_sums(p[None] < 1)[0]):
            rarity[top] = simes(p[top : self.cohort.subtree_end[top]])
        yield replace(clades, p=np.maximum(clades.p, rarity))
        if not any(embryo.census.counts for embryo in self.embryos):
            whole = self._whole("presence", [WHOLE], share, share)
            yield replace(whole, p=np.maximum(whole.p, simes(p)))

    def _vectors(self, measure: str, vectors: Floats, rank: int, unit: Scale) -> Iterator[Tests]:
        """Values are distances from the controls' mean, and the effect is the distance between the means."""
        design, control = self._design(measure, vectors[..., 0]), ~self.treated
        n, n_control = design.counts(np.isfinite(vectors[..., 0]))
        if not (both := (n > 0) & (n_control > 0)).any():
            return
        vectors = np.where(both[:, None], vectors - mean(vectors[control]), np.nan)
        clades, _, size = clade_means(self.cohort, design, vectors)
        for level, values, covariate in (
            ("cell", vectors, np.nan_to_num(self._usual_times[0])),
            ("clade", np.where(self._testable(size)[:, None], clades, np.nan), np.log(size.clip(1))),
        ):
            estimate = moderated_test(values, design, covariate, rank=rank)
            length, margin = np.sqrt(squares(estimate.effect)), estimate.margin
            effect, low, high = map(unit, (length, (length - margin).clip(0), length + margin))
            distance = unit(np.sqrt(squares(values - mean(values[control]))))
            yield Tests(level, measure, self.cohort.names, distance, effect, low, high, estimate.p, size=size)
        # A control is nearer to a mean that it is part of.
        fair = np.where(n_control >= tuned.FEWEST_CONTROLS, n_control, np.nan)
        distance = np.sqrt(squares(vectors) / (1 + np.where(control, -1, 1)[:, None] / fair))
        scatter = mean(unit(distance), 1)[:, None]
        yield self._whole(measure, [WHOLE], scatter, scatter)

    def _expression(self, gene: str) -> Iterator[Tests]:
        levels = self._levels[gene]
        design, scale = self._design("expression", levels), log_like(levels)
        estimate = moderated_test(scale(levels)[..., None], design, np.nan_to_num(scale(mean(levels))))
        cofactor = cofactor_of(levels)

        def interest(values: Floats) -> Floats:
            """Where a gene is off in every embryo there is little to find (independent filtering)."""
            share = np.fmax.reduce(values, initial=0) / (tuned.EXPRESSED * cofactor)
            return share.clip(tuned.LEAST_INTEREST, 1) ** 2

        yield self._tests("cell", "expression", levels, estimate, gene=gene, interest=interest(levels))
        clades, whole, size = clade_means(self.cohort, design, levels, cofactor)
        tested = np.where(self._testable(size), scale(clades), np.nan)[..., None]
        estimate = moderated_test(tested, design, np.nan_to_num(scale(mean(clades))))
        yield self._tests(
            "clade", "expression", clades, estimate, gene=gene, size=size, interest=interest(clades)
        )
        yield self._whole("expression", [WHOLE], whole, scale(whole), gene)

    def _census(self) -> Iterator[Tests]:
        """What needs no identity: counts and shares of cell types, mean levels, and the median cycle."""
        censuses = [embryo.census for embryo in self.embryos]
        types = cell_types(censuses)
        kinds, types = list(types), {WHOLE: ALL} | types
        counts = np.array([[one.count(kind) for kind in types.values()] for one in censuses], float)
        shares = counts[:, 1:] / counts[:, :1]
        yield self._whole("presence", [WHOLE, *kinds], counts, counts)
        yield self._whole("presence", [f"share of {kind}" for kind in kinds], shares, shares)
        for gene in sorted({gene for census in censuses for gene in census.levels}):
            names = kinds if self.identified and gene in self._levels else [WHOLE, *kinds]
            levels = np.array(
                [[one.levels.get(gene, {}).get(types[name], np.nan) for name in names] for one in censuses]
            )
            yield self._whole("expression", names, levels, log_like(levels)(levels), gene)
        if not self._batches.in_both(self.timing.complete).any():
            cycle = median_cycles(censuses)[:, None]
            pace = mean(np.log2(cycle[~self.treated])) - np.log2(cycle)
            yield self._whole("pace", [WHOLE], 2**pace, pace)

    @cached_property
    def _present(self) -> Floats:
        present = self.timing.presence()
        if self._staged:
            fixed = np.isnan(self.cohort.traced_until)
            present[fixed] = np.where(self.cohort.seen[fixed].any(axis=0), self.cohort.seen[fixed], np.nan)
        return present

    @cached_property
    def _levels(self) -> dict[str, Floats]:
        """Of the genes and cells that were measured in both groups."""
        found = {}
        for gene, running in self.cohort.levels.items():
            levels = self.timing.averaged(running)
            if (both := self._batches.in_both(np.isfinite(levels))).any():
                found[gene] = np.where(both, levels, np.nan)
        return found

    @cached_property
    def _usual_times(self) -> tuple[Floats, Floats]:
        birth, end = (first_known(median(times[~self.treated]), median(times)) for times in self.timing.clock)
        return birth, end

    @cached_property
    def _aligned(self) -> tuple[Floats, Floats]:
        cohort = self.cohort
        return align(
            self.timing.averaged(cohort.position), cohort.axis, self._usual_times, ~self.treated, self._space
        )

    def _design(self, measure: str, values: Floats) -> Design:
        """With batches, unless they leave nothing to compare."""
        measured = np.isfinite(values).sum(axis=1) > 0
        if not self._batches.is_confounded(measured):
            return self._batches
        if measured[self.treated].any() and measured[~self.treated].any() and measure not in self.confounded:
            self.confounded.append(measure)
        return Design(self.treated, np.zeros(len(measured), int))

    def _testable(self, size: Floats) -> Flags:
        """A clade of one measured cell repeats that cell's test, and only a founder's is wanted anyway."""
        cohort = self.cohort
        return (size > 1) | ((cohort.child_count > 0) & (cohort.generation <= tuned.FOUNDER_GENERATIONS))

    def _clade_test(
        self, values: Floats, size: Floats, design: Design, resolution: Floats | float = TINY
    ) -> Estimate:
        values = np.where(self._testable(size), values, np.nan)[..., None]
        return moderated_test(values, design, np.log(size.clip(1)), resolution=resolution)

    def _whole(
        self, measure: str, names: list[str], values: Floats, scaled: Floats, gene: str | None = None
    ) -> Tests:
        estimate = welch_test(scaled, self._design(measure, scaled))
        return self._tests("embryo", measure, values, estimate, gene=gene, names=np.array(names, object))

    def _tests(self, level: str, measure: str, values: Floats, estimate: Estimate, **more: Any) -> Tests:
        effect, margin = estimate.effect[:, 0].round(12), estimate.margin
        more = {"names": self.cohort.names, "low": effect - margin, "high": effect + margin} | more
        return Tests(level, measure, values=values, effect=effect, p=estimate.p, **more)


def _joined(family: Sequence[Tests], field: str) -> Floats:
    return np.hstack([[], *(getattr(tests, field) for tests in family)])


def _degrees(chord: Floats) -> Floats:
    """The angle between two unit vectors that lie this far apart."""
    return np.degrees(2 * np.arcsin(np.minimum(chord / 2, 1)))


def clade_means(
    cohort: Cohort, design: Design, values: Floats, cofactor: float | None = None
) -> tuple[Floats, Floats, Floats]:
    """Each embryo's mean over each clade and over all cells, and the number of measured cells in each clade.

    A cell counts in full if half of each group shows it. In the cells that it lacks, an embryo is taken to lie
    as far from the usual as in the rest: by a difference or, given a cofactor, by a ratio. A ratio needs cells
    with enough of the signal, since those in which a gene is off say nothing of the others.
    """
    known, usual = np.isfinite(values), mean(values)[None]
    counts = design.counts(known)
    weight = np.minimum(*(count / max(count.max(), 1) for count in counts))
    weight = np.minimum(2 * weight, 1)[None]

    def average(values: Floats, weight: Floats) -> Floats:
        mass, total = (
            np.concatenate([cohort.clade_sums(one), one.sum(axis=1, keepdims=True)], axis=1)
            for one in (weight, weight * np.nan_to_num(values))
        )
        return total / np.where(mass > TINY, mass, np.nan)

    own = average(values, known * weight)
    expected = average(usual, known * weight)
    whole = average(usual, weight)
    if cofactor:
        own, expected, whole = (np.arcsinh(one / cofactor) for one in (own, expected, whole))
        shown = average(known * 1.0, weight * np.hypot(np.nan_to_num(usual), cofactor))
        found = np.where(shown >= tuned.LEAST_SIGNAL, cofactor * np.sinh(own - expected + whole), np.nan)
    else:
        found = own - expected + whole
    size = cohort.clade_sums(weight.reshape(1, values.shape[1], -1)[..., 0] > 0)[0]
    return found[:, :-1], found[:, -1:], size


def cofactor_of(levels: Floats) -> float:
    """The level below which a ratio means nothing. Negative levels show how large the noise is."""
    known = levels[np.isfinite(levels)]
    if not known.any():
        return 1.0
    noise = np.sqrt(np.nan_to_num(mean(known[known < 0] ** 2)))
    return float(max(2 * noise, tuned.LEAST_COFACTOR * np.quantile(abs(known[known != 0]), tuned.BRIGHT)))


def log_like(levels: Floats) -> Scale:
    """The inverse hyperbolic sine: log2 for levels well above the cofactor, and linear through zero."""
    cofactor = cofactor_of(levels)
    return lambda values: np.arcsinh(values / cofactor) / np.log(2)
