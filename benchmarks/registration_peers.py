"""pycpd on saved pairs of clouds. It runs in its own environment: python registration_peers.py PAIRS.npz"""

import itertools
import json
import sys
import time

import numpy as np
from pycpd import AffineRegistration, DeformableRegistration
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist


def upright(points):
    """On the principal axes, at unit size."""
    centred = points - points.mean(axis=0)
    return centred @ np.linalg.svd(centred, full_matrices=False)[2].T / centred.std()


def match(moving, fixed):
    """Affine drift from the eight flips of the axes, non-rigid drift from the best, then an assignment."""
    moving, fixed = upright(moving), upright(fixed)
    fits = [AffineRegistration(X=fixed, Y=moving * flip) for flip in itertools.product((1, -1), repeat=3)]
    best = min((fit.register()[0] for fit in fits), key=lambda moved: cdist(fixed, moved).min(axis=1).mean())
    bent = DeformableRegistration(X=fixed, Y=best).register()[0]
    rows, columns = linear_sum_assignment(cdist(bent, fixed, "sqeuclidean"))
    partner = np.full(len(moving), -1)
    partner[rows] = columns
    return partner.tolist()


if __name__ == "__main__":
    clouds, began = list(np.load(sys.argv[1]).values()), time.process_time()
    partners = [match(*pair) for pair in zip(clouds[::2], clouds[1::2], strict=True)]
    print(json.dumps({"partners": partners, "cpu": (time.process_time() - began) / len(partners)}))
