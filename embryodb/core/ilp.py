"""Integer linear programs, through PuLP on HiGHS."""

import operator

import highspy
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
    problem.setObjective(_expression(variables, prices))
    members, weights = [variables[at] for at in rows.indices], rows.data.tolist()
    bounds = (np.broadcast_to(bound, rows.shape[0]).tolist() for bound in (lower, upper))
    for start, end, low, high in zip(rows.indptr[:-1], rows.indptr[1:], *bounds, strict=True):
        for relation, bound in (
            [(operator.eq, low)] if low == high else [(operator.ge, low), (operator.le, high)]
        ):
            if np.isfinite(bound):
                problem.addConstraint(relation(_expression(members[start:end], weights[start:end]), bound))
    problem.solve(pulp.HiGHS(msg=False, timeLimit=seconds))
    solver = problem.solverModel  # PuLP 3 and 4 report the status differently
    info = solver.getInfo()
    if info.primal_solution_status != highspy.kSolutionStatusFeasible:
        raise EmbryoDBError(
            "No choice was found that meets every constraint. Allow more time, or relax them."
        )
    optimal = solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
    gap = 0.0 if optimal else info.objective_function_value - info.mip_dual_bound
    return np.array([round(variable.varValue or 0) == 1 for variable in variables]), gap


def _expression(variables: list[pulp.LpVariable], weights: list[float]) -> pulp.LpAffineExpression:
    """PuLP 4 makes by `from_list` what PuLP 3 makes by the constructor."""
    make = getattr(pulp.LpAffineExpression, "from_list", pulp.LpAffineExpression)
    return make(list(zip(variables, weights, strict=True)))
