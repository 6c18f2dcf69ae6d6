"""Each embryo's mean over each clade, and the scale on which levels are compared."""

from collections.abc import Callable

import numpy as np

from embryodb.comparison import parameters
from embryodb.comparison.cohort import Cohort, mean
from embryodb.comparison.linear_model import TINY, Design
from embryodb.core.lineage import Floats

Scale = Callable[[Floats], Floats]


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

    own, expected, whole = (
        average(values, known * weight),
        average(usual, known * weight),
        average(usual, weight),
    )
    if cofactor:
        own, expected, whole = (np.arcsinh(one / cofactor) for one in (own, expected, whole))
        shown = average(known * 1.0, weight * np.hypot(np.nan_to_num(usual), cofactor))
        found = np.where(shown >= parameters.LEAST_SIGNAL, cofactor * np.sinh(own - expected + whole), np.nan)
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
    return float(max(2 * noise, parameters.LEAST_COFACTOR * np.quantile(abs(known[known != 0]), 0.99)))


def log_like(levels: Floats) -> Scale:
    """The inverse hyperbolic sine: log2 for levels well above the cofactor, and linear through zero."""
    cofactor = cofactor_of(levels)
    return lambda values: np.arcsinh(values / cofactor) / np.log(2)
