"""Starting poses, from the shapes of two clouds alone.

With both clouds whitened, any affine map between them is close to a rotation, however the specimen was
squashed or its voxels scaled. Thousands of rotations are scored by looking up the target's density.
"""

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from embryodb.core.geometry import distinct_rotations, even_rotations
from embryodb.core.lineage import Floats
from embryodb.registration.kernels import density_scores
from embryodb.registration.nuclei import Nuclei
from embryodb.registration.template import Template
from embryodb.registration.transforms import similarity_matrices

GRID, REACH = 48, 3.6  # cells along each side of the density map, and its half-width in SDs
SAMPLE = 600  # more points than this say no more about the shape
ROTATIONS = 3000
APART = 25  # degrees between distinct poses


def starting_poses(points: Floats, template: Template, hand: int, count: int) -> list[tuple[float, Floats]]:
    """The most promising distinct poses (4 x 3, for row vectors), best first. A `hand` of -1 mirrors."""
    centre, root = _moments(points, np.ones(len(points)))
    middle, shape = _moments(template.mean, template.weight)
    whiten = np.linalg.inv(root) * [1, 1, hand]
    white = (points[:: -(-len(points) // SAMPLE)] - centre) @ whiten * (GRID / 2 / REACH)
    field = _density((template.mean - middle) @ np.linalg.inv(shape), template.weight)

    def score(turns: Floats) -> Floats:
        flat = np.ascontiguousarray(turns.reshape(-1, 3, 3))
        total = density_scores(white, flat, field) - strain(whiten @ flat @ shape)
        return total.reshape(turns.shape[:-2])

    turns = even_rotations(ROTATIONS)
    turns = turns[distinct_rotations(turns, score(turns), APART, 3 * count)]
    for degrees in (8, 5, 3, 1.5):
        steps = Rotation.from_rotvec(np.r_[[np.zeros(3)], np.eye(3), -np.eye(3)] * degrees, degrees=True)
        for _ in range(2):
            tried = turns[:, None] @ steps.as_matrix()
            turns = tried[np.arange(len(tried)), score(tried).argmax(axis=1)]
    turns = turns[distinct_rotations(turns, score(turns), APART, count)]
    return [
        (s, np.r_[linear, [middle - centre @ linear]])
        for s, linear in zip(score(turns), whiten @ turns @ shape, strict=True)
    ]


def landmark_pose(nuclei: Nuclei, template: Template, hand: int) -> Floats | None:
    """The similarity that three or more landmarks give, if their cells are among the candidates."""
    row, cell = nuclei.landmarks.T
    place = template.place_of(cell)
    if (place >= 0).sum() < 3:
        return None
    pairs = nuclei.position[row[place >= 0]], template.mean[place[place >= 0]]
    return similarity_matrices(*pairs, mirror=hand < 0)[:3].T


def strain(linear: Floats) -> Floats:
    """Minus the log prior of linear maps: 0 for a similarity, and mild enough to allow wrong voxel sizes."""
    size = np.abs(np.linalg.det(linear)) ** (2 / 3)
    return 6 * np.log1p(((linear**2).sum(axis=(-2, -1)) / (3 * size) - 1) / 0.15)


def _moments(points: Floats, weight: Floats) -> tuple[Floats, Floats]:
    """The centre and the square root of the covariance, without stray points."""
    near = np.ones(len(points), bool)
    for _ in range(3):
        centre = np.average(points[near], axis=0, weights=weight[near])
        values, axes = np.linalg.eigh(np.cov(points[near].T, aweights=weight[near], bias=True))
        spread = np.sqrt(values.clip(values[-1] * 1e-6))
        near = (((points - centre) @ axes / spread) ** 2).sum(axis=1) < 14
    return centre, axes * spread @ axes.T


def _density(white: Floats, weight: Floats) -> Floats:
    counts = np.histogramdd(white, GRID, [(-REACH, REACH)] * 3, weights=weight)[0].astype(np.float32)
    width = max(0.4 * (47 / weight.sum()) ** (1 / 3), 0.13)
    density = gaussian_filter(counts, width * GRID / 2 / REACH, mode="constant", truncate=3)
    return np.log(0.3 + density * counts.sum() / (density**2).sum())
