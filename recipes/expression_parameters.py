"""Choose expression's constants by cross-validation: python -m recipes.expression_parameters [NAME...]

Without names, each term of the model is switched off in turn, to show whether it earns its place. Named constants are
also tried at two thirds and three halves of their values. A trial takes about 20 CPU seconds. The score is minus the
Brier score, in percent, of the nuclei that are clearly on or off, in the tuning movies and in simulated stains.

The costs of complexity stand in for each other: any one can go at little loss, but not all. So take out one at a time,
and only if `tests/expression`, which has rarer cases, still passes.
"""

import sys
from functools import partial

import numpy as np

from embryodb.expression import parameters
from embryodb.expression.background import score_values
from recipes.crossvalidation import cross_validate
from testbed import expression_stains as stains
from testbed import expression_trials as trials

SEEDS = range(1000, 1010)  # no test or benchmark uses these
OFF_AT = {
    0: """FITTED_FREEDOM FADE_ERROR OFFSET_COST PATTERNED_OFFSET_COST MOST_LIFT MOST_DIMMING MIXTURE_COST HEIGHT_COST
        OVERLAP_COST SHARE_COST FEW_COST ZERO_COST ZERO_COUNT_COST SCORE_STEP_COST SCORE_PATTERN_ODDS DRIFT_SDS
        FAR_SPILL""",
    1: "DIM_AS_OFF DEPTH_LAYERS",
    1e9: "FADE_REACH NOISE_GROWTH MOST_BLEACHING MOST_INDEPENDENT",
    (-2, -1): "EVEN_SIGNAL",
}
NEUTRAL = {name: value for value, names in OFF_AT.items() for name in names.split()}


def brier(probability, on, off):
    return -100 * np.mean((probability - on)[on | off] ** 2)


def of_movie(file):
    """The mean over the movie as a live reporter, and as stains."""
    movie, values = trials.read(file)
    frames = [
        movie.rows_at(frame) for cells in trials.STAGES if (frame := trials.first_frame_with(movie, cells))
    ]
    ways = (
        (trials.as_reporter(movie, values), values),
        (trials.as_stains(movie, values, frames), values[np.concatenate(frames)]),
    )
    return np.mean([brier(found, shown > trials.ON, shown < trials.OFF) for found, shown in ways])


def of_stain(stain):
    found = score_values(stain.values, stain.position, stain.frame).score()
    return brier(found, stain.level >= 0.8, stain.level <= 0.15)


if __name__ == "__main__":
    cases = [partial(of_movie, file) for file in trials.epic(tuning=True)]
    cases += [partial(of_stain, stains.make(kind, seed)) for kind in stains.KINDS for seed in SEEDS]
    cases += [partial(of_stain, stains.of_kind(kind, seed)) for kind in stains.VALUES for seed in SEEDS]
    names = sys.argv[1:]
    candidates = {name: [getattr(parameters, name) * factor for factor in (2 / 3, 3 / 2)] for name in names}
    neutral = {name: value for name, value in NEUTRAL.items() if name in names or not names}
    cross_validate(parameters, candidates, cases, lambda case: case(), neutral=neutral)
