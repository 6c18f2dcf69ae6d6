"""Sham groups and planted phenotypes in real embryos, and the methods that `compare` is measured against.

The even-numbered embryos of each set shaped the method. The odd-numbered ones shaped nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import permutations, product

import numpy as np
from scipy import stats

from embryodb.comparison.cohort import Embryo, measure_embryo
from embryodb.comparison.differences import Contrast
from embryodb.comparison.linear_model import Design, benjamini_hochberg, variance_prior
from embryodb.core.arrays import Floats
from embryodb.core.names import mother_name, standard_name
from embryodb.core.statistics import mean
from embryodb.formats import read_embryos
from testbed.data import data

LAB_MINUTES, LAB_SDS = 5, 3
NEVER = 100.0  # a factor that puts a division beyond the movie
EPIC = (1, 0.09, 0.09)  # the voxel
PLANTINGS, FACTORS = ("a clone", "5 single cells"), (1.1, 1.2, 1.35)
# Clones, each with the one whose cycles it takes, or with a factor for its own.
FATES = {
    "E, MS or C with another's cycles": [*permutations(("E", "MS", "C"), 2)] * 4,
    "An AB clone with its sister's": [("ABal", "ABar"), ("ABar", "ABal"), ("ABa", "ABp"), ("ABp", "ABa")] * 3,
    "A clone 1.25 or 2 times as fast or slow": [
        *product(("E", "MS", "C", "D", "ABal", "ABpr"), (0.5, 0.8, 1.25, 2))
    ],
    "Nothing": [("E", 1)] * 11,
}


@cache
def wild_types():
    """The 22 tables of division times."""
    read = read_embryos(data("lineage", "celegans_timing", "wt", "DivTime.tsv.gz"))
    lineages = [one.lineage for one in read if "sulston" not in one.name]
    return [measure_embryo(one, one.cells.name, {}, {}) for one in lineages]


@cache
def epic(tuning=False):
    files = sorted(data("lineage", "celegans_epic").glob("CD*"))[not tuning :: 2]
    lineages = (next(read_embryos(file)).lineage for file in files)
    return [
        measure_embryo(replace(one, position=one.position * EPIC[::-1]), one.cells.name, {}, {})
        for one in lineages
    ]


def draws(embryos, n, count, seed, most=22):
    """Sham groups, each with its controls. Groups of one take each embryo in turn."""
    rng = np.random.default_rng(seed)
    for draw in range(count):
        order = rng.permutation(len(embryos))
        if n == 1:
            order = np.r_[draw % len(order), order[order != draw % len(order)]]
        yield [embryos[one] for one in order[:n]], [embryos[one] for one in order[n:most]]


def contrast(treated: Sequence[Embryo], controls: Sequence[Embryo]) -> Contrast:
    embryos = [*treated, *controls]
    design = Design(np.arange(len(embryos)) < len(treated), np.zeros(len(embryos), int))
    return Contrast(embryos, design, lambda name: mother_name(name) if standard_name(name) else None)


def clone_of(embryo: Embryo, top: str) -> list[str]:
    """The names of a cell and its descendants."""
    found = {top: None}
    for name, mother in zip(embryo.names, embryo.mothers, strict=True):
        if mother in found:
            found[name] = None
    return list(found)


def retimed(embryo: Embryo, factors: Mapping[str, float]) -> Embryo:
    """With some cycles longer or shorter, and the movie ending when it did."""
    birth, end, divided = (embryo.cells[key].copy() for key in ("birth", "end", "divided"))
    last, delay = end.max(), {}
    for cell, (name, mother) in enumerate(zip(embryo.names, embryo.mothers, strict=True)):
        late = delay.get(mother, 0)
        delay[name] = late + (end[cell] - birth[cell]) * (factors.get(name, 1) - 1) * divided[cell]
        birth[cell] += late
        end[cell] += delay[name]
    return cut_at(replace(embryo, cells=embryo.cells | {"birth": birth, "end": end}), last)


def cut_at(embryo: Embryo, last: float) -> Embryo:
    """With the times that a movie would give if it ended then."""
    kept, end = embryo.cells["birth"] < last, embryo.cells["end"]
    cells = embryo.cells | {"end": end.clip(max=last), "divided": embryo.cells["divided"] & (end < last)}
    return replace(
        embryo,
        names=embryo.names[kept],
        mothers=embryo.mothers[kept],
        cells={key: values[kept] for key, values in cells.items()},
        levels={gene: values[kept] for gene, values in embryo.levels.items()},
        traced_until=min(embryo.traced_until, np.quantile(cells["end"][kept & ~cells["divided"]], 0.25)),
    )


def transformed(embryo: Embryo, clone: str, model: str, donor: Embryo) -> Embryo:
    """With a clone's cycles those of the clone `model` in another embryo, descendant by descendant."""
    lengths = []
    for one in (embryo, donor):
        whole = one.cells["born"] & one.cells["divided"]
        lengths.append(
            dict(zip(one.names[whole], (one.cells["end"] - one.cells["birth"])[whole], strict=True))
        )
    own, lent = lengths
    pace = np.median([own[name] / lent[name] for name in own.keys() & lent.keys()])
    pairs, factors = [(clone, model)], {}
    for name, other in pairs:
        if name in own and other in lent:
            factors[name] = lent[other] * pace / own[name]
        elif name in own and other in donor.names and lent.get(donor.mothers[donor.names == other][0]):
            factors[name] = NEVER
        pairs += zip(
            sorted(embryo.names[embryo.mothers == name]),
            sorted(donor.names[donor.mothers == other]),
            strict=False,
        )
    return retimed(embryo, factors)


def planted_cycles(embryo, kind, rng):
    """One factor for the cycles of some cells, of a kind in `PLANTINGS`."""
    whole = embryo.names[embryo.cells["born"] & embryo.cells["divided"]]
    if kind == "a clone":
        while not 7 <= np.isin(whole, cells := clone_of(embryo, rng.choice(whole))).sum() <= 70:
            pass
    else:
        cells = rng.choice(whole, 5, replace=False)
    return dict.fromkeys(cells, rng.choice(FACTORS) ** rng.choice([-1, 1]))


def planted_fate(embryos, trial, top, model, rng):
    """One embryo with a change from `FATES`, and its controls, which leave out the donor."""
    others = list(embryos)
    embryo, donor = others.pop(trial % len(embryos)), others.pop(rng.integers(len(embryos) - 1))
    if isinstance(model, str):
        return [transformed(embryo, top, model, donor)], others
    return [retimed(embryo, dict.fromkeys(clone_of(embryo, top), model))], others


def scores(compared: Contrast) -> dict[str, Floats]:
    """For each cell's cycle, by method: q, or for the lab's rule 0.05 times 3 over the SDs by which it is off."""
    (ours,) = (tests for tests in compared.adjusted([*compared.cycle_lengths()]) if tests.level == "cell")
    cycles, treated = compared.timing.cycles, compared.treated  # every method has the pace taken out
    minutes, sd, _ = _summary(cycles[~treated])
    off = abs(mean(cycles[treated]) - minutes)
    one, other = _summary(np.log2(cycles[treated])), _summary(np.log2(cycles[~treated]))
    df = (one[2] + other[2] - 2).clip(0)
    with np.errstate(all="ignore"):
        total = sum(np.nan_to_num(group[1] ** 2 * (group[2] - 1)) for group in (one, other))
        prior, prior_df = variance_prior((total / df).clip(1e-5), df, np.zeros(len(df)))
        variance = (total + prior * prior_df) / (df + prior_df) * (1 / one[2] + 1 / other[2])
        moderated = 2 * stats.t.sf(abs(one[0] - other[0]) / np.sqrt(variance), df + prior_df)
        welch = stats.ttest_ind_from_stats(*one, *other, equal_var=False).pvalue
        lab = np.where(off > LAB_MINUTES, 0.05 * LAB_SDS * sd / off, np.nan)
    return {
        "embryodb": ours.q,
        "moderated t": benjamini_hochberg(moderated),
        "Welch": benjamini_hochberg(welch),
        "5 min and 3 SD": np.where(other[2] > 2, lab, np.nan),
    }


def _summary(values: Floats) -> tuple[Floats, Floats, Floats]:
    """The mean, standard deviation and count of each column."""
    count, centre = np.isfinite(values).sum(axis=0), mean(values)
    return (
        centre,
        np.sqrt(mean((values - centre) ** 2) * count / np.where(count > 1, count - 1, np.nan)),
        count,
    )
