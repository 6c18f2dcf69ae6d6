"""How the cells of a template vary between embryos: one Gaussian over all their positions.

Neighbours move together, and so do clones. Where there are members, their covariance is tapered by distance
and kinship, so that twenty embryos give far more than twenty modes. Generic kernels stand in for the rest.
The weights were fitted by maximum likelihood to C. elegans embryos, in units of the nuclear spacing.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.spatial.distance import cdist

from embryodb.lineage.model import Floats, Ints
from embryodb.registration.target import Template

V = dict(
    g1=0.008,
    sis=0.016,
    clone=0.03,
    wide=0.05,
    far=0.003,
    tap=1.0,
    dr=0.2,
    wa=0.07,
    own=0.09,
    white=0.032,
    div=[],
)
AFFINE = 12  # the first modes: for each axis, its change with x, y and z, and its shift


@dataclass(frozen=True)
class Variation:
    """The covariance `modes @ modes.T`, plus a 3 x 3 block for each cell."""

    modes: Floats  # (m, 3, rank), float32
    own: Floats  # (m, 3, 3)

    def leading(self, rank: int) -> "Variation":
        """The same with only about the largest modes; the others become part of each cell's own variance."""
        flat = self.modes.reshape(-1, self.modes.shape[2])
        if flat.shape[1] <= rank:
            return self
        basis = np.linalg.qr(flat.T @ (flat @ flat[_spread_out(len(flat), rank)].T))[0]
        modes = (flat @ basis).reshape(-1, 3, rank)
        return Variation(modes, self.own + blocks(self.modes) - blocks(modes))


def variation(template: Template, anchors: int) -> Variation:
    """The covariance as seen through some of the cells (Nystrom's method); exact if they are all."""
    count = len(template.cell)
    anchor = farthest_points(template.mean, anchors) if anchors < count else np.arange(count)
    trust = template.trust
    learnt = template.deviations / np.sqrt(max(len(template.deviations), 1))
    families = [
        each.astype(np.float32)
        for each in (learnt, template.drift[None], template.wander, template.settling[None])
    ]

    def kernels(squared: Floats, kin: Floats, sisters: Floats) -> tuple[Floats, ...]:
        """What multiplies the identity, and the covariance of each family of samples."""
        near, wide, clone = (
            np.exp(-squared / 4.5),
            np.exp(-squared / 12.5),
            kin * np.exp(-np.sqrt(squared) / 3),
        )
        local = V["g1"] * np.exp(-squared / 2) + V["sis"] * sisters + V["clone"] * clone
        plain = (1 - trust) * local + (V["wide"] - 0.02 * trust) * wide
        length = 6.0
        while length < 1.5 * np.abs(template.mean).max():
            plain += V["far"] * length**1.5 * np.exp(-squared / (2 * length**2))
            length *= 2.5
        tapered = trust * V["tap"] * (0.07 + 0.23 * near + 0.18 * kin + 0.12 * sisters)
        return (
            plain,
            tapered,
            V["dr"] * (1 + kin),
            V["wa"] * (1 - trust) * (clone + near * 0.5),
            0.1 + 0 * kin,
        )

    related = template.ancestors[:, :, None] == template.ancestors[:, None, anchor]
    squared = cdist(template.mean, template.mean[anchor], "sqeuclidean").astype(np.float32)
    plain, *tapers = kernels(
        squared.clip(max=1e6), related.mean(axis=0, dtype=np.float32), related[0].astype(np.float32)
    )
    joint = np.zeros((count, 3, len(anchor), 3), np.float32)
    for samples, taper in zip(families, tapers, strict=True):
        if samples.any():
            product = samples.reshape(len(samples), -1).T @ samples[:, anchor].reshape(len(samples), -1)
            product = product.reshape(count, 3, -1)
            product *= np.repeat(taper, 3, axis=1)[:, None]
            joint += product.reshape(joint.shape)
    for axis in range(3):
        joint[:, axis, :, axis] += plain
    for length, size in V["div"]:
        r = (template.mean[:, None] - template.mean[anchor]) / length
        joint += (
            (r[..., :, None] * r[..., None, :] + (2 - squared / length**2)[..., None, None] * np.eye(3))
            * np.exp(-squared / 2 / length**2)[..., None, None]
            * size
            / 2
        ).transpose(0, 2, 1, 3)
    inner = joint[anchor].reshape(3 * len(anchor), -1)
    inner[np.diag_indices_from(inner)] += 2e-3
    root = cholesky(inner, lower=True, check_finite=False)
    modes = solve_triangular(root, joint.reshape(3 * count, -1).T, lower=True, check_finite=False).T
    modes = np.ascontiguousarray(modes).reshape(count, 3, -1)

    plain, *tapers = kernels(np.zeros(1), np.ones(1), np.ones(1))
    tapers[0] += V["own"] * trust
    white = (0.003 + V["white"] * (1 - trust)) * template.room**2 + sum(size for _, size in V["div"])
    own = (plain + white)[:, None, None] * np.eye(3) - blocks(modes)
    for samples, taper in zip(families, tapers, strict=True):
        own += taper * blocks(samples.transpose(1, 2, 0))
    return Variation(modes, own)


def affine_modes(mean: Floats) -> Floats:
    """Modes for every affine change, with unit coefficients."""
    return np.einsum("ab,mc->mabc", np.eye(3), np.c_[mean, np.ones(len(mean))]).reshape(-1, 3, AFFINE)


def blocks(modes: Floats) -> Floats:
    """The covariance that modes give each cell."""
    return np.vecdot(modes[:, :, None], modes[:, None]).astype(np.float64)


def farthest_points(points: Floats, count: int) -> Ints:
    """Some of the points, each as far as can be from those before it."""
    chosen, distance = [0], np.full(len(points), np.inf)
    for _ in range(count - 1):
        np.minimum(distance, cdist(points[chosen[-1:]], points, "sqeuclidean")[0], out=distance)
        chosen.append(int(distance.argmax()))
    return np.array(chosen)


def _spread_out(total: int, count: int) -> Ints:
    return np.linspace(0, total - 1, count).astype(int)
