"""Sham groups and planted phenotypes in real embryos, and the methods that `compare` is measured against.

The even-numbered embryos of each set shaped the method. The odd-numbered ones shaped nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import stats

from embryodb.comparison.cohort import Embryo, mean
from embryodb.comparison.differences import Contrast
from embryodb.comparison.linear_model import Design, benjamini_hochberg, variance_prior
from embryodb.core.lineage import Floats
from embryodb.core.names import mother_name, standard_name

LAB_MINUTES, LAB_SDS = 5, 3
NEVER = 100.0  # a factor that puts a division beyond the movie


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
