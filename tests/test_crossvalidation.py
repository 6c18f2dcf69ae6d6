from types import ModuleType

import numpy as np

from recipes.crossvalidation import cross_validate


def test_it_moves_what_helps_drops_what_does_not_and_keeps_the_rest():
    parameters = ModuleType("parameters")
    vars(parameters).update(WRONG=1, RIGHT=2, IDLE=5)
    noise = np.random.default_rng(0).normal(size=40)

    def score(case):
        return -((parameters.WRONG - 3) ** 2) - (parameters.RIGHT - 2) ** 2 + parameters.IDLE * case

    changes = cross_validate(
        parameters,
        {"WRONG": [0, 3], "RIGHT": [1, 3]},
        noise - noise.mean(),
        score,
        neutral={"IDLE": 0, "RIGHT": 0},
    )
    assert changes == {"WRONG": 3, "IDLE": 0}
    assert (parameters.WRONG, parameters.RIGHT, parameters.IDLE) == (1, 2, 5)
