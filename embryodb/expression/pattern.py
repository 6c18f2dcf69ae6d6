"""Where a stain's nuclei lie: the ways in which light may vary over them, and whether neighbours are alike."""

import numpy as np

from embryodb.core.lineage import Floats, Ints

SPAN = 3.5  # from one end of a specimen to the other, in SDs
# The rows of a design are 1, x, y, frame and z, which are `PLAIN`, and then curved fades with depth.
ACROSS, TIME, DEPTH, PLAIN = slice(1, 3), 3, 4, 5
BENDS = np.array([[-2], [-1], [-0.5], [0.5], [1], [2]])  # the curves are exponentials, at these rates per SD


def design_of(position: Floats, frame: Ints, sample: Ints) -> Floats:
    """The rows of a design, standardised on the sample and held within its range."""
    axes = np.array([position[:, 0], position[:, 1], frame, position[:, 2]], np.float64)
    for axis in axes:
        axis -= axis[sample].mean()
        axis /= axis[sample].std() + 1e-9
        axis.clip(max(axis[sample].min(), -3), min(axis[sample].max(), 3), out=axis)
    return np.vstack([np.ones(len(frame)), axes, 2 * np.expm1(BENDS * axes[-1]) / np.sinh(2 * BENDS)])


def neighbours(position: Floats, frame: Ints) -> Ints:
    """Each nucleus's three nearest in its own frame. In another frame, the nearest would be itself."""
    place = position - position.mean(0)
    distance = (place**2).sum(1) - 2 * place @ place.T
    distance += (frame[:, None] != frame) * (np.ptp(distance) + 1)
    np.fill_diagonal(distance, np.inf)
    return np.argpartition(distance, min(3, len(place) - 1))[:, :3]


def coherence(values: Floats, near: Ints) -> Floats:
    """The share of each row's variance that neighbours have in common, less what luck could give."""
    rest, luck = values - values.mean(-1, keepdims=True), 2 * np.sqrt(2 / 3 / len(near))
    found = (rest * rest[..., near].mean(-1)).sum(-1) / ((rest**2).sum(-1) + 1e-300)
    return np.clip((found - luck) / max(1 - luck, 0.5), 0, 1)
