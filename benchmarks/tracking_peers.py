"""Run in the peers' environment: python -m benchmarks.tracking_peers TOOL IN.npz OUT.npz.

IN holds `frame` and `position`, in units of the usual distance between neighbours. OUT gets one row of parents
for each of the tool's settings, and the CPU seconds of each.
"""

import json
import sys
import time
from itertools import pairwise

import numpy as np


def laptrack(frame, position, reach, split):
    from laptrack import LapTrack

    starts = np.searchsorted(frame, np.arange(frame.max() + 2))
    tracker = LapTrack(cutoff=reach**2, splitting_cutoff=split**2, gap_closing_cutoff=(0.7 * reach) ** 2)
    graph = tracker.predict(np.split(position, starts[1:-1]))
    return [(starts[a[0]] + a[1], starts[b[0]] + b[1]) for a, b in graph.edges]


def _highs(costs, _, __, matrix, bounds, *___, **____):
    """Solves btrack's program in place of GLPK, which takes many minutes on one embryo."""
    from scipy.optimize import milp

    rows = matrix.tocsr(), np.ravel(bounds), np.ravel(bounds)
    found = milp(np.ravel(costs), integrality=1, bounds=(0, 1), constraints=rows, options={"time_limit": 60})
    return "optimal", found.x.round()


def btrack(frame, position, reach, scale):
    import btrack
    from btrack.config import HypothesisModel, MotionModel, TrackerConfig
    from scipy.sparse import dok_array

    btrack.optimise.optimiser.ilp = _highs
    btrack.optimise.optimiser.spmatrix = lambda *given: dok_array(
        given[3]
    )  # cvxopt's fills in quadratic time
    eye, position = np.eye(3), position * scale
    motion = MotionModel(
        measurements=3,
        states=6,
        A=np.block([[eye, eye], [0 * eye, eye]]),
        H=np.hstack([eye, 0 * eye]),
        P=150 * np.diag([0.1] * 3 + [1] * 3),
        G=15 * np.array([[0.5] * 3 + [1] * 3]),
        R=5 * eye,
        accuracy=7.5,
        prob_not_assign=0.1,
        max_lost=2,
    )
    hypotheses = HypothesisModel(
        hypotheses=["P_FP", "P_init", "P_term", "P_link", "P_branch"],
        lambda_time=5.0,
        lambda_dist=3.0,
        lambda_link=10.0,
        lambda_branch=50.0,
        eta=1e-10,
        theta_dist=20.0,
        theta_time=5.0,
        dist_thresh=reach * scale,
        time_thresh=2,
        apop_thresh=5,
        segmentation_miss_rate=0.1,
        apoptosis_rate=0.001,
        relax=True,
    )
    with btrack.BayesianTracker(verbose=False) as tracker:
        tracker.configure(TrackerConfig(motion_model=motion, hypothesis_model=hypotheses))
        tracker.max_search_radius = reach * scale
        tracker.append({"t": frame, **dict(zip("xyz", position.T, strict=True))})
        tracker.volume = tuple(zip(position.min(axis=0) - 1, position.max(axis=0) + 1, strict=True))
        tracker.track()
        tracker.optimize()
        tracks = {one.ID: (one.parent, [ref for ref in one.refs if ref >= 0]) for one in tracker.tracks}
    links = []
    for number, (mother, rows) in tracks.items():
        chain = (tracks[mother][1][-1:] if mother != number and mother in tracks else []) + rows
        links += pairwise(chain)
    return links


def motile(frame, position, reach, ending):
    import motile
    import networkx as nx
    from motile import costs
    from motile.constraints import MaxChildren, MaxParents
    from scipy.spatial import KDTree

    graph = nx.DiGraph()
    graph.add_nodes_from((row, {"t": int(at)}) for row, at in enumerate(frame))
    lifted = np.column_stack([position, 100 * frame])
    tree = KDTree(lifted)
    for span, count in ((1, 3), (2, 1)):  # each nucleus's nearest in the frames before
        distance, source = tree.query(
            lifted - [0, 0, 0, 100 * span], range(1, count + 1), distance_upper_bound=reach + ending
        )
        for target, rank in zip(*np.nonzero(np.isfinite(distance)), strict=True):
            graph.add_edge(
                int(source[target, rank]), int(target), cost=distance[target, rank] + 0.6 * (span - 1)
            )
    solver = motile.Solver(motile.TrackGraph(graph, frame_attribute="t"))
    solver.add_cost(costs.EdgeSelectedCost(weight=1, attribute="cost", constant=-reach))
    solver.add_cost(costs.NodeSelectedCost(constant=-10))
    solver.add_cost(
        costs.NodeDisappearCost(constant=ending)
    )  # a cost on splits does the same, far more slowly
    solver.add_constraint(MaxParents(1))
    solver.add_constraint(MaxChildren(2))
    solver.solve(timeout=600, num_threads=1)
    return list(solver.get_selected_subgraph().edges)


SETTINGS = {
    laptrack: [(0.8, 0.8), (1.2, 1.2), (2, 1.2), (2, 2)],
    btrack: [(1.2, 20), (1.5, 40)],
    motile: [(1.5, 0.5), (0.8, 0.5)],
}


def traccuracy(frame, position, truth, found):
    from networkx import DiGraph
    from traccuracy import TrackingGraph
    from traccuracy.matchers import PointMatcher
    from traccuracy.metrics import BasicMetrics, DivisionMetrics

    def graph(parent):
        made = DiGraph()
        made.add_nodes_from(
            (row, {"t": int(frame[row]), **dict(zip("xyz", position[row], strict=True))})
            for row in range(len(frame))
        )
        made.add_edges_from((int(parent[row]), int(row)) for row in np.flatnonzero(parent >= 0))
        return TrackingGraph(made, location_keys=("x", "y", "z"))

    matched = PointMatcher(1e-4).compute_mapping(graph(truth), graph(found))
    return (
        BasicMetrics().compute(matched).results | DivisionMetrics().compute(matched).results["Frame Buffer 0"]
    )


def run(name, source, out=None, count=None):
    given = np.load(source)
    if name == "traccuracy":
        print(json.dumps(traccuracy(**given), default=float))
        return
    __import__(name)
    tool, parents, seconds = globals()[name], [], []
    for setting in SETTINGS[tool][: count and int(count)]:
        began = time.process_time()
        links = np.array(tool(given["frame"], given["position"], *setting), int).reshape(-1, 2)
        seconds.append(time.process_time() - began)
        parents.append(np.full(len(given["frame"]), -1))
        parents[-1][links[:, 1]] = links[:, 0]
    np.savez(out, parents=parents, seconds=seconds)


if __name__ == "__main__":
    run(*sys.argv[1:])
