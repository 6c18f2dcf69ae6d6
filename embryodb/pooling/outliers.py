"""Keep one embryo's wrong units, or impossible cycles, out of the means."""

from collections.abc import Mapping

import numpy as np

from embryodb.core.lineage import Flags, Floats, Ints
from embryodb.pooling import parameters as p


def inliers(values: Floats, plausible: float) -> Flags:
    """Which of the embryos' sizes or durations are like most. Of equal parties, the more plausible wins."""
    least, most = np.log(p.OUTLIER_FACTORS)
    apart = np.abs(np.log(values[:, None] / values))
    medoid = np.lexsort((np.abs(np.log(values / plausible)), np.minimum(apart, most).sum(axis=1).round(6)))[0]
    return apart[medoid] <= np.clip(p.OUTLIER_DEVIATIONS * np.median(apart[medoid]), least, most)


def mean_size(sizes: Mapping[str, float], radius: float) -> tuple[float, dict[str, str]]:
    """The mean of some embryos' sizes, as multiples of a template of this radius, and a note on each outlier."""
    values = np.array([*sizes.values()])
    usual = inliers(values * radius, p.TYPICAL_RADIUS)
    mean = float(values[usual].mean())
    note = "It is {:.3g} times the size of the others, and did not count for size. Check its units."
    return mean, {
        name: note.format(sizes[name] / mean) for name, kept in zip(sizes, usual, strict=True) if not kept
    }


def typical(cell: Ints, time: Floats, cycle: Floats) -> Flags:
    """Which of the embryos' times for some cells are near enough to their median to be averaged.

    Args:
        cycle: For each time, the length of that cell's cycle.
    """
    order = np.lexsort((time, cell))
    first, stop = (np.searchsorted(cell[order], cell, side) for side in ("left", "right"))
    lower, upper = time[order][(first + stop - 1) // 2], time[order][(first + stop) // 2]
    return np.abs(time - np.clip(time, lower, upper)) <= p.OUTLYING_TIME * cycle
