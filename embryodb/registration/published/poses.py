"""First guesses at the pose, from doubtful pairs or from the principal axes."""

import numpy as np
from scipy.spatial.transform import Rotation

from embryodb.core.lineage import Floats
from embryodb.registration.published.clouds import Cloud
from embryodb.registration.transforms import Transform, fit_similarity, similarity_matrices

TRIALS = 4000
SCORED = 400  # of the trials, those whose two triangles are most alike
SCORED_PAIRS = 1000
CONSENSUSES = 4


def ransac(source: Floats, target: Floats, tolerance: float, rng: np.random.Generator) -> list[Transform]:
    """Similarities that many pairs agree with (Fischler and Bolles 1981), each from pairs not yet explained.

    Both sides are in a `Cloud`'s units, so true triangles have about the same size.
    """
    triples = rng.integers(len(source), size=(TRIALS, 3))
    ours, theirs = (
        np.linalg.norm(points[triples] - points[np.roll(triples, 1, axis=1)], axis=2)
        for points in (source, target)
    )
    unlike = ((np.abs(ours - theirs) + 1e-3) / (np.minimum(ours, theirs) + 1e-9)).max(axis=1)
    triples = triples[np.argsort(unlike)[:SCORED]]
    matrices = similarity_matrices(source[triples], target[triples])
    voters = rng.permutation(len(source))[:SCORED_PAIRS]
    source, target = source[voters], target[voters]
    error = matrices[:, :3, :3] @ source.T + matrices[:, :3, 3:] - target.T
    squared = np.einsum("tap,tap->tp", error, error) / tolerance**2
    agrees = squared < 1
    poses = []
    for _ in range(CONSENSUSES):
        best = agrees.sum(axis=1).argmax()
        inliers = agrees[best]
        if len(np.unique(target[inliers], axis=0)) < 3:
            break
        poses.append(fit_similarity(source[inliers], target[inliers]))
        agrees = agrees & (squared[best] > 4)
    return poses


def axis_poses(moving: Cloud, fixed: Cloud) -> list[Transform]:
    """The 24 rotations that lay principal axes on principal axes."""
    matrices = np.tile(np.eye(4), (24, 1, 1))
    matrices[:, :3, :3] = fixed.axes.T @ Rotation.create_group("O").as_matrix() @ moving.axes
    return [Transform(matrix) for matrix in matrices]
