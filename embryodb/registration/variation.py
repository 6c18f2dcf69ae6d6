"""How the cells of a template vary between embryos: one Gaussian over all their positions.

Neighbours move together, and so do clones. Where there are members, their covariance is tapered by distance
and kinship, so that twenty embryos give far more than twenty modes. Generic kernels stand in for the rest.
The weights were fitted by maximum likelihood to C. elegans embryos, in units of the nuclear spacing.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.linalg import blas, cholesky
from scipy.spatial.distance import cdist

from embryodb.lineage.model import Floats, Ints
from embryodb.registration.template import Template

V = dict(
    sis=0.016,
    clone=0.022,
    wide=0.012,
    far=0.003,
    dr=0.2,
    wa=0.07,
    own=0.09,
    white=0.032,
    floor=0.003,
    tc=0.05,
    tn=0.2,
    tw=0.08,
    tk=0.18,
    ts=0.12,
    gk=12,
    d1=0.024,
    d2=0.04,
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
    joint = _covariance(template, np.arange(count)[:, None], anchor)
    inner = joint[anchor].reshape(3 * len(anchor), -1) + np.diag(np.full(3 * len(anchor), 1e-3, np.float32))
    root = cholesky(inner, lower=True, overwrite_a=True, check_finite=False)
    flat = blas.strsm(1.0, root, joint.reshape(3 * count, -1).T, lower=True, overwrite_b=True).T
    modes, each = flat.reshape(count, 3, -1), np.arange(count)[:, None]
    own = _covariance(template, each, each)[:, :, 0] - blocks(modes)
    white = (V["floor"] + V["white"] * (1 - template.trust)) * _generic(template) * template.room**2
    learnt = V["own"] * template.trust * blocks(template.deviations.transpose(1, 2, 0))
    return Variation(modes, own + learnt + (white + 1e-4)[:, None, None] * np.eye(3))


def _covariance(template: Template, rows: Ints, columns: Ints) -> Floats:
    """Between (m, 1) cells and either (k,) others or themselves, as (m, 3, 3, k) -> (m, 3, k, 3)."""
    trust, generic, mean = template.trust, _generic(template), template.mean.T.astype(np.float32)
    apart = mean[:, rows] - mean[:, columns].reshape(3, -1, columns.shape[-1])
    squared = (apart**2).sum(axis=0)

    def bell(length: float) -> Floats:
        return np.exp(np.maximum(squared / (-2 * length**2), -20))

    if (template.ancestors[0] == template.cell).all():  # without a tree, nearness stands in for kinship
        kin, sisters = bell(4), bell(1)
    else:
        related = np.array([line[rows] == line[columns] for line in template.ancestors], np.float32)
        kin, sisters = related.mean(axis=0), related[0]
    clone, near = kin * np.exp(np.sqrt(squared) / -3), bell(1.5)
    plain = (1 - trust) * (V["sis"] * sisters + V["clone"] * clone) + V["wide"] * bell(2.5)
    length = 6.0
    while length < 1.5 * np.abs(template.mean).max():
        plain += V["far"] * length**1.5 * bell(length)
        length *= 2.5
    # Tissue flows without changing its volume, which these curl kernels say.
    swirl = np.zeros_like(plain)
    for length, size in ((1.0, V["d1"] * (1 - trust)), (2.5, V["d2"])):
        flow = size / 2 * bell(length)
        plain, swirl = plain + flow * (2 - squared / length**2), swirl + flow / length**2
    tapers = (
        (
            template.deviations,
            trust * (V["tc"] + V["tn"] * near + V["tw"] * bell(4) + V["tk"] * kin + V["ts"] * sisters),
        ),
        (template.drift[None], V["dr"] * (1 + kin)),
        (template.wander, V["wa"] * (1 - trust) * (clone + near / 2)),
        (template.settling[None], np.float32(0.1)),
    )
    found = np.empty((len(rows), 3, squared.shape[1], 3), np.float32)
    samples = [(each.astype(np.float32), taper) for each, taper in tapers if each.any()]
    for a, b in product(range(3), repeat=2):
        total = generic * (swirl * apart[a] * apart[b] + plain * (a == b))
        for each, taper in samples:
            if columns.ndim == 1:
                total += taper * (each[..., a].T @ each[:, columns, b])
            else:
                total += taper * (each[..., a] * each[..., b]).sum(axis=0)[:, None]
        found[:, a, :, b] = total
    return found


def _generic(template: Template) -> float:
    """How much of the generic kernels a template needs, given what its members show."""
    return V["gk"] / max(template.members, V["gk"])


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
