"""Integer linear programs, through PuLP on HiGHS."""

import numpy as np
import pulp
from numpy.typing import ArrayLike
from scipy import sparse

from embryodb.core.errors import EmbryoDBError


def choose(
    costs: ArrayLike, matrix: sparse.sparray, lower: ArrayLike, upper: ArrayLike, seconds: float | None = None
) -> np.ndarray:
    """The cheapest choice of yes or no for each variable, with `lower <= matrix @ choice <= upper`."""
    return choose_with_gap(costs, matrix, lower, upper, seconds)[0]


def choose_with_gap(
    costs: ArrayLike, matrix: sparse.sparray, lower: ArrayLike, upper: ArrayLike, seconds: float | None = None
) -> tuple[np.ndarray, float]:
    """As `choose`, with how much cheaper the best choice could be: 0 unless the time ran out.

    Args:
        lower: One bound, or one for each row. Bounds may be infinite.
        seconds: After this long, settle for the best choice so far.
    """
    prices, rows = np.asarray(costs, float).tolist(), sparse.csr_array(matrix, dtype=float)
    if not prices:
        return np.zeros(0, bool), 0.0
    problem = pulp.LpProblem("choice", pulp.LpMinimize)
    variables = [problem.add_variable(f"x{at}", cat=pulp.LpBinary) for at in range(len(prices))]
    problem.setObjective(pulp.LpAffineExpression(zip(variables, prices, strict=True)))
    terms = list(zip((variables[at] for at in rows.indices), rows.data.tolist(), strict=True))
    bounds = (np.broadcast_to(bound, rows.shape[0]).tolist() for bound in (lower, upper))
    for start, end, low, high in zip(rows.indptr[:-1], rows.indptr[1:], *bounds, strict=True):
        senses = {pulp.LpConstraintGE: low, pulp.LpConstraintLE: high}
        for sense, bound in ({pulp.LpConstraintEQ: low} if low == high else senses).items():
            if np.isfinite(bound):
                problem.addConstraint(pulp.LpConstraint(terms[start:end], sense, rhs=bound))
    problem.solve(pulp.HiGHS(msg=False, timeLimit=seconds))
    if problem.sol_status not in (pulp.LpSolutionOptimal, pulp.LpSolutionIntegerFeasible):
        raise EmbryoDBError(
            "No choice was found that meets every constraint. Allow more time, or relax them."
        )
    bound = problem.solverModel.getInfo()
    gap = (
        0.0
        if problem.sol_status == pulp.LpSolutionOptimal
        else bound.objective_function_value - bound.mip_dual_bound
    )
    return np.array([(variable.varValue or 0) > 0.5 for variable in variables]), gap
