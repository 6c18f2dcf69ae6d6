"""Choose the constants of map-scrna by cross-validation: python -m recipes.scrna_parameters [NAME...]

Without names, each term of the model is switched off in turn, to show whether it earns its place. Named constants are
also tried at two thirds and three halves of their values. A trial takes about 35 CPU seconds. A fly's score is its
median r; a worm's is its clade accuracy plus twice its AUROC, which varies half as much. No case uses the sequenced
cells or the draws of markers of the benchmarks' held-out tables.
"""

import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from embryodb.scrna import parameters
from recipes.crossvalidation import cross_validate
from testbed import scrna_cases as flies
from testbed import scrna_worm as worms

DRAWS = range(4)
STAGES = (330, 345, 345, 352)  # cells of the pooled embryo
TERMS = (  # that 0 switches off
    "FIELD_WEIGHT DEPTH_POWER MARKER_COUNT_POWER DISAGREEMENT INHERITANCE BLUR EDGE REGRESSION_SHARE WHITENING "
    "LABEL_SHARPNESS LABEL_EVENNESS BALANCING_SWEEPS PERDURANCE LEVEL_POWER"
)
NEUTRAL = dict.fromkeys(TERMS.split(), 0) | {"SELECTION_EVIDENCE": 1e9}


def of_fly(case):
    return case.mapped()[0]


def of_worm(case, **options):
    return np.dot(case.mapped(**options), [1, 2])


def cases_of(draw, stack):
    reporters = worms.pooled(Path(".peers", "scrna"), "tuning", STAGES[draw])
    some = np.random.default_rng(draw).permutation(reporters.markers.columns)[draw:].tolist()
    tracked = [stack.enter_context(worms.tracked(draw, count, "tuning", worms.ANY)) for count in (16, 45)]
    fly = [
        flies.fly(draw, 4),
        flies.noisy(flies.fly(draw, 4 << draw % 2), draw),
        flies.headless(flies.fly(draw, 8)),
    ]
    return [
        partial(of_worm, reporters, marker=some),
        *(partial(of_worm, case) for case in tracked),
        *(partial(of_fly, case) for case in fly),
    ]


if __name__ == "__main__":
    names = sys.argv[1:]
    candidates = {name: [getattr(parameters, name) * factor for factor in (2 / 3, 3 / 2)] for name in names}
    neutral = {name: value for name, value in NEUTRAL.items() if name in names or not names}
    with ExitStack() as stack:
        folds, cases = zip(*((draw, case) for draw in DRAWS for case in cases_of(draw, stack)), strict=True)
        cross_validate(parameters, candidates, cases, lambda case: case(), neutral=neutral, folds=folds)
