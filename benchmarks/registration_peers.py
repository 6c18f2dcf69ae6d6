"""A peer on saved pairs of clouds, in its own environment: python registration_peers.py PEER PAIRS.npz"""

import itertools
import json
import sys
import time
from importlib import import_module
from unittest.mock import MagicMock

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist


def upright(points):
    """On the principal axes, at unit size."""
    centred = points - points.mean(axis=0)
    return centred @ np.linalg.svd(centred, full_matrices=False)[2].T / centred.std()


def partners(cost):
    rows, columns = linear_sum_assignment(cost)
    partner = np.full(len(cost), -1)
    partner[rows] = columns
    return partner.tolist()


def pycpd(moving, fixed):
    """Affine drift from the eight flips of the axes, non-rigid drift from the best, then an assignment."""
    from pycpd import AffineRegistration, DeformableRegistration

    moving, fixed = upright(moving), upright(fixed)
    fits = [AffineRegistration(X=fixed, Y=moving * flip) for flip in itertools.product((1, -1), repeat=3)]
    best = min((fit.register()[0] for fit in fits), key=lambda moved: cdist(fixed, moved).min(axis=1).mean())
    return partners(cdist(DeformableRegistration(X=fixed, Y=best).register()[0], fixed, "sqeuclidean"))


def platymatch(moving, fixed):
    """The functions behind its napari panel, with the panel's defaults. A nucleus's radius is half the spacing."""
    from platymatch.estimate_transform import apply_transform, perform_icp, shape_context
    from platymatch.utils import utils

    ours, theirs = (
        shape_context.get_unary(utils.get_centroid(xyz, False), utils.get_mean_distance(xyz), xyz, role)
        for xyz, role in ((moving.T, "moving"), (fixed.T, "fixed"))
    )
    radius, guesses = np.median(np.sort(cdist(fixed, fixed))[:, 1]) / 2, []
    for pair in itertools.product(ours[:2], theirs):
        rows, columns = linear_sum_assignment(cdist(*pair, shape_context.get_unary_distance))
        guesses.append(shape_context.do_ransac(moving[rows].T, fixed[columns].T, 4, 8000, radius))
    moved = apply_transform.apply_affine_transform(moving.T, max(guesses, key=lambda guess: guess[1])[0])
    moved = apply_transform.apply_affine_transform(moved, perform_icp.perform_icp(moved, fixed.T))
    return partners(cdist(moved.T, fixed))


if __name__ == "__main__":
    for window in ("platymatch._dock_widget", "qtpy.QtWidgets"):  # for PlatyMatch's panel alone
        sys.modules[window] = MagicMock()
    import_module(sys.argv[1])
    np.random.seed(0)  # PlatyMatch draws from the global generator
    match = {"pycpd": pycpd, "platymatch": platymatch}[sys.argv[1]]
    clouds, began = list(np.load(sys.argv[2]).values()), time.process_time()
    found = [match(*pair) for pair in zip(clouds[::2], clouds[1::2], strict=True)]
    print(json.dumps({"partners": found, "cpu": (time.process_time() - began) / len(found)}))
