from itertools import product

import numpy as np
import pytest
from scipy import sparse

from embryodb.core.errors import EmbryoDBError
from embryodb.core.ilp import choose, choose_with_gap


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_is_the_cheapest_of_all(seed):
    rng, choices = np.random.default_rng(seed), np.array(list(product([0, 1], repeat=8)))
    costs, matrix = rng.integers(-4, 5, 8), rng.integers(-1, 3, (5, 8)) * (rng.random((5, 8)) < 0.3)
    lower, upper = matrix @ rng.choice(choices) + rng.choice([0, 1, np.inf], (2, 5)) * [[-1], [1]]
    feasible = choices[((choices @ matrix.T >= lower) & (choices @ matrix.T <= upper)).all(axis=1)]
    chosen, gap = choose_with_gap(costs, sparse.csr_array(matrix), lower, upper)
    assert (feasible == chosen).all(axis=1).any() and costs @ chosen == (feasible @ costs).min() and gap == 0


def test_constraints_that_cannot_hold_are_an_error():
    with pytest.raises(EmbryoDBError, match="No choice"):
        choose([1, 1], sparse.csr_array([[1, 1]]), 3, np.inf)
