"""How the cells of a template vary between embryos: one Gaussian over all their positions.

Neighbours move together, and so do clones. Where there are members, their covariance is tapered by distance
and kinship, so that twenty embryos give far more than twenty modes. Generic kernels stand in for the rest.
Their weights, in squared nuclear spacings, were fitted to C. elegans; each fit rescales them.
"""

from itertools import combinations_with_replacement

import numpy as np
from scipy.linalg import blas, cholesky
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from embryodb.core.lineage import Floats, Ints
from embryodb.registration.template import Template

AFFINE = 12  # the first modes: for each axis, its change with x, y and z, and its shift
SLACK = 0.08  # how far a starting pose may be out, as a strain


class Model:
    """A template whose covariance is `modes @ modes.T`, plus a 3 x 3 block of each cell's `own`.

    Args:
        anchors: The modes are those seen through this many cells (Nystrom's method); with all, it is exact.
        rank: Keep only about this many, the largest.
    """

    def __init__(self, template: Template, anchors: int, rank: int | None = None):
        mean, count = template.mean, len(template.cell)
        modes, each = _modes(template, anchors), np.arange(count)[:, None]
        if rank and modes.shape[1] > rank:
            probes = modes[np.linspace(0, 3 * count - 1, rank).astype(int)]
            modes = modes @ np.linalg.qr(modes.T @ (modes @ probes.T))[0]
        modes = modes.reshape(count, 3, -1)
        self.template, self._alone = template, _alone(template)
        self.own = self._alone + _covariance(template, np.arange(count), each)[:, :, 0] - blocks(modes)
        extent = np.sqrt(np.average(mean**2, axis=0, weights=template.weight).mean())
        self.slack = SLACK * np.tile([1, 1, 1, extent], 3)
        affine = np.einsum("ab,mc->mabc", np.eye(3), np.c_[mean, np.ones(count)]).reshape(-1, 3, AFFINE)
        self.modes = np.concatenate([affine * self.slack, modes], axis=2, dtype=np.float32)
        self.volume = 1.5 * float(template.weight @ template.room**3)  # that the embryo takes up

    def covariance(self, cells: Ints, bend: float, noise: float) -> Floats:
        """The whole (3 k, 3 k) covariance of some cells, with its joint and its own parts scaled."""
        joint, each = _covariance(self.template, cells, cells), np.arange(len(cells))
        joint *= np.float32(bend)
        joint[each, :, each] += noise * self._alone[cells]
        affine = self.modes[cells, :, :AFFINE].reshape(-1, AFFINE)
        whole = joint.reshape(len(affine), -1) + affine @ affine.T.copy()
        whole[np.diag_indices_from(whole)] *= 1 + 1e-4  # single precision must still find it definite
        return whole


def blocks(modes: Floats) -> Floats:
    """The covariance that (m, 3, rank) modes give each cell."""
    return np.vecdot(modes[:, :, None], modes[:, None]).astype(np.float64)


def _alone(template: Template) -> Floats:
    """The (m, 3, 3) covariance that each cell shares with no other.

    Where the members' cells keep no place among their neighbours, neither will a specimen's. It cannot show
    that itself, since a wrong matching of such cells leaves smaller errors than the true one.
    """
    trust, room = template.trust, template.room[:, None, None] ** 2
    white = ((0.001 * trust + 0.035 * (1 - trust) ** 2) * _generic(template) * room + 1e-4) * np.eye(3)
    if not template.members:
        return white
    distance, near = KDTree(template.mean).query(template.mean, range(2, min(len(room), 17) + 1))
    weight = np.exp(-((distance / template.room[:, None]) ** 2) / 1.6) * template.weight[near] + 1e-9
    weight /= weight.sum(axis=1, keepdims=True)
    deviations = template.deviations.transpose(1, 2, 0)
    around = sum(
        share[:, None, None] * deviations[other] for share, other in zip(weight.T, near.T, strict=True)
    )
    rough = blocks(deviations - around)
    rough = (rough + np.einsum("mk,mkab->mab", weight, rough[near])) / 2
    size = np.trace(rough, axis1=1, axis2=2)[:, None, None] / (3 * room)
    share = np.sqrt(_generic(template)) * np.minimum(0.2 + 5 * size, 2)
    return white + 0.03 * trust * blocks(deviations) + share * rough


def _modes(template: Template, anchors: int) -> Floats:
    count = len(template.cell)
    anchor = _far_apart(template, anchors) if anchors < count else np.arange(count)
    joint = _covariance(template, np.arange(count), anchor).reshape(count, 3, -1)
    inner = joint[anchor].reshape(joint.shape[2], -1)
    inner[np.diag_indices_from(inner)] += 1e-3 + 1e-4 * inner.diagonal()
    root = cholesky(inner.T, lower=True, overwrite_a=True, check_finite=False)
    return blas.strsm(1.0, root, joint.reshape(3 * count, -1).T, lower=True, overwrite_b=True).T


def _covariance(template: Template, cells: Ints, others: Ints) -> Floats:
    """The (m, 3, k, 3) covariance of m cells with (k,) others or, given (m, 1) others, each with one."""
    trust, mean = template.trust, template.mean.T.astype(np.float32)
    apart = mean[:, cells, None] - mean[:, others].reshape(3, -1, others.shape[-1])
    squared = (apart**2).sum(axis=0)

    def bell(length: float) -> Floats:
        return np.exp(np.maximum(squared / (-2 * length**2), -20))

    if (template.ancestors[0] == template.cell).all():  # without a tree, nearness stands in for kinship
        kin, sisters = bell(4), bell(1)
    else:
        related = np.array([line[cells, None] == line[others] for line in template.ancestors], np.float32)
        kin, sisters = related.mean(axis=0), related[0]
    clone, near = kin * np.exp(np.sqrt(squared) / -3), bell(1.5)
    plain, length = (1 - trust) * (0.016 * sisters + 0.022 * clone) + 0.012 * bell(2.5), 6.0
    while length < 1.5 * np.abs(mean).max():
        plain, length = plain + 0.003 * length**1.5 * bell(length), 2.5 * length
    swirl = np.zeros_like(plain)
    for length, size in ((1.0, 0.012 * (1 - trust)), (2.5, 0.02)):  # flows that keep the tissue's volume
        flow = size * bell(length)
        plain, swirl = plain + flow * (2 - squared / length**2), swirl + flow / length**2
    tapered = (
        (template.deviations, trust * (0.05 + 0.2 * near + 0.08 * bell(4) + 0.18 * kin + 0.12 * sisters)),
        (template.drift[None], 0.2 * (1 + kin)),
        (template.wander, 0.07 * (1 - trust) * (clone + near / 2)),
        (template.settling[None], np.float32(0.1)),
    )
    samples = [(np.array(each.T, np.float32, order="C"), taper) for each, taper in tapered if each.any()]
    found = np.empty((len(squared), 3, squared.shape[1], 3), np.float32)
    for a, b in combinations_with_replacement(range(3), 2):
        generic = _generic(template) * (swirl * apart[a] * apart[b] + (plain if a == b else 0))
        for row, column in {(a, b), (b, a)}:
            total = generic.copy()
            for each, taper in samples:
                ours, theirs = each[row][cells], each[column][others]
                total += taper * (
                    np.dot(ours, theirs.T) if others.ndim == 1 else np.vecdot(ours[:, None], theirs)
                )
            found[:, row, :, column] = total
    return found


def _generic(template: Template) -> float:
    """How much of the generic kernels a template needs, beside what its members show."""
    return 12 / max(template.members, 12)


def _far_apart(template: Template, count: int) -> Ints:
    """Some of the cells, each as far as can be from those before it."""
    chosen, distance = [0], np.full(len(template.mean), np.inf)
    for _ in range(count - 1):
        np.minimum(distance, cdist(template.mean[chosen[-1:]], template.mean, "sqeuclidean")[0], out=distance)
        chosen.append(int(distance.argmax()))
    return np.array(chosen)
