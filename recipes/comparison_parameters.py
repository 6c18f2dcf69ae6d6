"""Choose the constants of `compare` by cross-validation: python -m recipes.comparison_parameters

The cases are changes planted in the tuning embryos, and sham groups. A test's score is the share of the changed cells
that it finds, where a false call takes back 19 true ones, as q < 0.05 implies. Fate changes get minus the Brier score.
"""

from itertools import product

import numpy as np

from embryodb.comparison import parameters
from recipes.crossvalidation import cross_validate
from testbed import comparison_trials as trials

DRAWS = 12  # of each kind; the whole recipe takes about 4 CPU minutes
FALSE_CALL = 1 / parameters.SIGNIFICANT - 1
TESTS = {
    "PRIOR_DF": [(1, 6), (1, 24)],
    "TAIL_DF": [(1.5, 4), (1.5, 12)],
    "TAIL_EMBRYOS": [5, 20],
    "SCREENING_SHARE": [0.25, 0.75],
}
TESTS_NEUTRAL = {"SCREENING_SHARE": 1e-9, "TAIL_EMBRYOS": 0, "LEAST_VARIANCE": 1e-9}
FATES = {
    "FATE_TOLERANCE": [0.02, 0.08],
    "FATE_EVIDENCE": [parameters.FATE_EVIDENCE | {"timing": weight} for weight in (0.8, 1.8)],
}
FATES_NEUTRAL = {
    "FATE_TOLERANCE": 0,
    "FATE_KINSHIP": 1,
    "FATE_HETEROCHRONY": 1,
    "FATE_KEPT": 0,
    "FATE_DEGREES": (1,),
}


def test_cases(rng):
    for embryos, n, kind in product(
        (trials.wild_types()[::2], trials.epic(tuning=True)), (1, 4), trials.PLANTINGS
    ):
        for group, controls in trials.draws(embryos, n, DRAWS, rng.integers(2**32)):
            factors = trials.planted_cycles(controls[0], kind, rng)
            yield [trials.retimed(one, factors) for one in group], controls, [*factors]
            yield group, controls, []


def test_score(case):
    compared = trials.contrast(*case[:2])
    called, changed = (
        trials.scores(compared)["embryodb"] < parameters.SIGNIFICANT,
        np.isin(compared.cohort.names, case[2]),
    )
    return ((called & changed).sum() - FALSE_CALL * (called & ~changed).sum()) / max(
        changed.sum(), FALSE_CALL
    )


def fate_cases(rng):
    for changes in trials.FATES.values():
        for trial, (top, model) in enumerate(changes):
            yield *trials.planted_fate(trials.wild_types()[::2], trial, top, model, rng), top, model


def fate_score(case):
    """The parts of a transformed clone are transformed too, and count neither way."""
    group, controls, top, model = case
    found = {
        (one.name, one.resembles): one.probability for one in trials.contrast(group, controls).fate_changes()
    }
    if isinstance(model, str):
        parts = [pair for pair in found if pair[0].startswith(top) and pair[1].startswith(model)]
        found |= dict.fromkeys(parts, 0) | {(top, model): 1 - found.get((top, model), 0)}
    return -sum(error**2 for error in found.values())


if __name__ == "__main__":
    rng = np.random.default_rng(1000)
    cross_validate(parameters, TESTS, [*test_cases(rng)], test_score, neutral=TESTS_NEUTRAL)
    cross_validate(parameters, FATES, [*fate_cases(rng)], fate_score, neutral=FATES_NEUTRAL)
