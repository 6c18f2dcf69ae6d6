"""Choose the constants of the tracker's search by cross-validation: python -m recipes.tracking_parameters [NAME...]

A trial takes about 6 CPU seconds. The movies are training movies, corrupted anew. The score is minus the root of a
movie's errors, so that every movie is about as noisy. Each neutral value does less work, so it wins a tie.
"""

import sys

import numpy as np

from embryodb.tracking import parameters
from recipes.crossvalidation import cross_validate
from testbed import tracking_cases as cases
from testbed.proofreading import corrupted, tracked

CANDIDATES = {"MOST_ROUNDS": [20], "CONVERGED": [2e-4], "SURE": [0.99999], "SURE_AT_FIRST": [0.98]}
QUICKER = {"MOST_ROUNDS": 8, "CONVERGED": 3e-3, "SURE": 0.999, "SURE_AT_FIRST": 0.9, "FLOW_FITS": 1}
QUICKER |= {"UNSETTLED_NEIGHBOURS": 5, "SETTLED_NEIGHBOURS": 2, "LEAST_DIVISION_ODDS": -11.0}


def movies() -> list[cases.Case]:
    worms = [cases.up_to_350(worm) for worm in cases.epic(held_out=False)[::5]]
    cancer, skin = (
        cases.flat_movie(name).during(0, cases.TRAINING_FRAMES[name]) for name in ("cancer", "epidermis")
    )
    return [
        worms[0].corrupted(0.02, 0.01, 7),
        *(worm.every(3) for worm in worms[1:3]),
        *(worm.every(3).corrupted(0.02, 0.01, 7) for worm in worms[3:8]),
        *(worm.every(5) for worm in worms[8:10]),
        corrupted(worms[10], "All three, every 2nd frame", 1, 7),
        *(one.every(5) for one in cases.phallusia(held_out=False)[:2]),
        cancer.every(5, 1),
        cancer.every(8, 1),
        skin,
    ]


if __name__ == "__main__":
    names = sys.argv[1:] or QUICKER
    cross_validate(
        parameters,
        {name: CANDIDATES.get(name, []) for name in names},
        movies(),
        lambda case: -np.sqrt(tracked(case).wrong.sum()),
        neutral={name: QUICKER[name] for name in names},
    )
