"""Cross-validate the constants of `registration.parameters`: python -m recipes.registration_parameters [NAME...]

Each case is a tuning specimen and a target that leaves it out. Its score is the share of nuclei that are named
right, less the mean squared error of their probabilities. The covariance has a recipe of its own.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from embryodb.core.point_cloud import PointCloud
from embryodb.registration import parameters
from embryodb.registration.identification import Failure, Models, identify
from embryodb.registration.summary import summarise
from embryodb.registration.template import Target
from recipes.crossvalidation import cross_validate
from testbed import registration_trials as trials

CANDIDATES = {
    "TEMPERATURE": [1.15, 1.6],
    "HEAVY_TAIL": [10],
    "FIRST_BLUR": [0.3],
    "SMOOTHING": [0.5],
    "SAMPLING_ERROR": [0],
    "SETTLED_LEAD": [6],
}
# Values that switch a step off, or that take about half its time.
NEUTRAL = {
    "SMOOTHING": 0,
    "PATIENCE": (0, 2, 8),
    "ROUGH_RANK": 48,
    "ROUGH_ANCHORS": 40,
    "BELIEF_ROUNDS": 6,
    "ROUNDS": 10,
}


def tuning_cases(pools, sets):
    """(target, specimen), one for each embryo. `pools` has `trials.pooled` for some of `trials.tuning_sets`."""

    def target(name, without=None):
        canonical, members, presence = pools[name]
        return Target(
            canonical, summarise(canonical, [one for one in members if one is not without]), presence
        )

    worms = target("worms")
    for number, lineage in enumerate(sets["other worms"][:18]):
        onto = worms if number % 3 == 2 else Target(sets["worms"][number])
        damage = {"missing": 0.1, "spurious": 0.05} if number % 4 == 3 else {}
        yield onto, trials.still(lineage, (100, 180, 100, 260, 140)[number % 5], number, **damage)
    for number, lineage in enumerate(sets["two labs"][20:]):
        yield worms, trials.still(lineage, (100, 180)[number % 2], number)
    for lineage, member, count in zip(sets["ascidians"], pools["ascidians"][1], (110, 200), strict=False):
        yield target("ascidians", without=member), trials.still(lineage, count, 0)


def score(case):
    target, specimen = case
    if isinstance(found := identify(PointCloud.of(specimen.lineage.position), Models(target)), Failure):
        return 0
    named = specimen.true_name.astype(bool)
    right = named & (found.cell >= 0) & (target.lineage.cells.name[found.cell] == specimen.true_name)
    return right[named].mean() - np.mean((found.probability - right) ** 2)


def report(pools, sets, names):
    cases = [case for case in tuning_cases(pools, sets) if case[1]]
    candidates, neutral = (
        {key: each[key] for key in names or each if key in each} for each in (CANDIDATES, NEUTRAL)
    )
    cross_validate(parameters, candidates, cases, score, neutral=neutral)


if __name__ == "__main__":
    sets = trials.tuning_sets()
    with tempfile.TemporaryDirectory() as folder:
        pools = {name: trials.pooled(Path(folder, name), sets[name]) for name in ("worms", "ascidians")}
    report(pools, sets, sys.argv[1:])
