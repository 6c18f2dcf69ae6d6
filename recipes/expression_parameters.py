"""Vary each tuned constant of expression on the tuning movies: python -m recipes.expression_parameters [NAME...].

It prints the scores at two thirds and three halves of each value, on two folds of the movies, in about 40 CPU
seconds a constant. Change a constant where both folds gain, and `tests/expression` still passes.
"""

import sys

import pandas as pd

from embryodb.expression import parameters
from testbed import expression_trials as trials

TUNED = (
    "FADE_ERROR",
    "OFFSET_COST",
    "PATTERNED_OFFSET_COST",
    "DIM_AS_OFF",
    "MOST_DIMMING",
    "MIXTURE_COST",
    "HEIGHT_COST",
    "OVERLAP_COST",
    "SHARE_COST",
    "FEW_COST",
    "NOISE_REACH",
    "NOISE_GROWTH",
    "BOUND_COST",
    "MOST_INDEPENDENT",
)
FACTORS = (2 / 3, 3 / 2)


def scores() -> str:
    found = pd.DataFrame([trials.trial(file) for file in trials.epic(tuning=True)]).astype(float)
    return " | ".join(
        f"live {trials.balanced_accuracy(fold, 'live'):.3f}, stains {trials.balanced_accuracy(fold, 'stains'):.3f}, "
        f"cut {fold.both.sum() / fold.either.sum():.3f}"
        for fold in (found[::2], found[1::2])
    )


def main(names: list[str]) -> None:
    print(f"as they are: {scores()}")
    for name in names or TUNED:
        value = getattr(parameters, name)
        for factor in FACTORS:
            setattr(parameters, name, type(value)(value * factor))
            print(f"{name} = {value * factor:.3g}: {scores()}", flush=True)
        setattr(parameters, name, value)


if __name__ == "__main__":
    main(sys.argv[1:])
