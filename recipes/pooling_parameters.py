"""Cross-validate the constants of `pooling.parameters`: python -m recipes.pooling_parameters [NAME...]

Each case is an unnamed tuning movie, corrupted or with a planted phenotype, and a pool that leaves it out. Its score
is the share of cells that are identified, less the mean squared error of their probabilities.

The phenotypes here are milder than real ones. COVER_WEIGHT, ROOT_KIN, STAGE_ERROR and LARGE_CLONE each seem idle, but
without all four a real mutant is refused. So take changes only if the cross-validated score beats the present one.
"""

import sys
from math import inf

import numpy as np

from embryodb.pooling import parameters
from embryodb.pooling.live import match_to_canonical, pool_live
from embryodb.simulate import disguise
from recipes.crossvalidation import cross_validate
from testbed.data import data
from testbed.pooling_phenotypes import displaced, dividing_once_more, identification, retimed
from testbed.pooling_trials import NOISY, between, part, real, true_names

CANDIDATES = {
    "MATCH_GAIN": [2.5, 3.5],
    "USUAL_DISTANCE": [0.5, 0.8],
    "USUAL_CYCLE_RATIO": [0.08, 0.18],
    "AXIS_CONCENTRATION": [2.5, 5.0],
    "OUTLASTS": [0.15, 0.3],
}
# Values that switch a term off.
NEUTRAL = {
    **dict.fromkeys(
        ["INHERITED_OFFSET", "BEAM_MEMORY", "HEIR_BONUS", "COVER_WEIGHT", "ROOT_KIN", "STAGE_ERROR"], 0
    ),
    **dict.fromkeys(
        ["CLONE_SIZE_WEIGHT", "LEAP_CREDIT", "MOTHER_LEAD", "DIVISION_GAP_STEPS", "FALSE_ALARMS"], 0
    ),
    **dict.fromkeys(["DISPLACED", "RETIMED", "LARGE_CLONE"], inf),
    "NORMAL_FIT": 0,
    "LEAST_OVERLAP_WEIGHT": 1,
    "DEFORMATION_RIDGE": 1e9,
}
CLONES = "E", "MS", "C", "ABal", "ABp", "ABa", "AB"


def tuning_cases():
    """(embryo, canonical embryo, movie). The benchmark has the other half of EPIC's files."""
    worms = [real(path) for path in sorted(data("lineage", "celegans_epic").glob("*.gz"))[::2][:24]]
    pools = [
        pool_live({str(at): between(worms[at], 1, 260) for at in members}).lineage
        for members in (range(5), range(5, 7))
    ]
    rng = np.random.default_rng(0)
    for number, worm in enumerate(worms[7:]):
        first, clone = (1, 12, 28, 50)[number % 4], CLONES[number % len(CLONES)]
        movie, changed = (
            between(worm, first, 190),
            retimed(between(worm, first, 999), clone, (0.5, 2)[number % 2], number % 3 == 0),
        )
        other = (
            displaced(movie, clone, rng.uniform(0.4, 1), rng)
            if number % 3
            else dividing_once_more(movie, clone, rng)
        )
        for turn, (lineage, damage) in enumerate(
            (
                (movie, NOISY if number % 2 else {"missing": 0.05, "spurious": 0.05, "swap": 0.01}),
                (part(changed, changed.frame <= movie.frames[-1]), {}),
                (other, {}),
            )
        ):
            yield number, pools[(number + turn) % 2], disguise(lineage, number, **damage)
    paths = sorted(data("lineage", "phallusia_astec").glob("*.mastodon"))
    ascidians = [between(real(path, 0.3), 64, 260) for path in paths]
    pool = pool_live({str(at): ascidians[at] for at in range(2)}).lineage
    yield from ((number, pool, disguise(ascidians[number], number)) for number in range(2, 5))


def score(case):
    canonical, movie, names = case
    if isinstance(member := match_to_canonical(movie, canonical), str):
        return 0
    right, _, probability = identification(names, member.matches, canonical).T
    return np.mean(right - (probability - right) ** 2)


if __name__ == "__main__":
    embryos, pools, movies = zip(*tuning_cases(), strict=True)
    cases = [(pool, one.lineage, true_names(one)) for pool, one in zip(pools, movies, strict=True)]
    candidates, neutral = (
        {key: each[key] for key in sys.argv[1:] or each if key in each} for each in (CANDIDATES, NEUTRAL)
    )
    cross_validate(parameters, candidates, cases, score, neutral=neutral, folds=np.array(embryos) % 4)
