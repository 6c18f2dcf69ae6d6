"""How the cells of a template vary between embryos: one Gaussian over all their positions.

The covariance of cells i and j is a sum of named terms, weight * kernel(i, j) * structure(i, j). A kernel is a
number that falls with distance or kinship. A structure is a 3 x 3 block: the identity, a flow, or the sum of
outer products of one of the template's stacks of factors. Tapering the members' covariance by kernels lets
twenty embryos give far more than twenty modes. `recipes/registration_covariance.py` fits the weights.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from itertools import combinations_with_replacement

import numpy as np
from scipy.linalg import blas, cholesky
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from embryodb.core.arrays import Floats, Ints
from embryodb.registration import parameters as tuned
from embryodb.registration.template import Template

Weights = Mapping[tuple[str, str], float]  # by structure and kernel

AFFINE = 12  # the first modes: for each axis, its change with x, y and z, and its shift
JITTER = 1e-4  # relative to the diagonal: single precision must still find a covariance definite
NUGGET = 1e-3  # squared spacings, that keep the anchors' covariance well conditioned
LEAST_EXPONENT = -20  # of a kernel; smaller ones would make slow, denormal numbers


class Model:
    """A template whose covariance is `modes @ modes.T`, plus a 3 x 3 block of each cell's `own`.

    Args:
        anchors: The modes are those seen through this many cells (Nystrom's method); with all, it is exact.
        rank: Keep only about this many, the largest.
    """

    def __init__(self, template: Template, anchors: int, rank: int | None = None):
        self.template, self._weights = template, weights_for(template)
        mean, count = template.mean, len(template.cell)
        modes, each = self._nystrom(anchors), np.arange(count)
        if rank and modes.shape[1] > rank:
            probes = modes[np.linspace(0, 3 * count - 1, rank).astype(int)]
            modes = modes @ np.linalg.qr(modes.T @ (modes @ probes.T))[0]
        modes = modes.reshape(count, 3, -1)
        self._independent = independent_covariance(template, self._weights)
        diagonal = joint_covariance(template, self._weights, each, each[:, None])[:, :, 0]
        self.own = self._independent + diagonal - blocks(modes)
        extent = np.sqrt(np.average(mean**2, axis=0, weights=template.weight).mean())
        self.affine_sd = tuned.POSE_SD * np.tile([1, 1, 1, extent], 3)
        self.modes = np.concatenate([affine_modes(mean) * self.affine_sd, modes], axis=2, dtype=np.float32)

    def covariance(self, cells: Ints, joint_scale: float, own_scale: float) -> Floats:
        """The whole (3 k, 3 k) covariance of some cells, with its joint and its independent parts scaled."""
        joint, each = joint_covariance(self.template, self._weights, cells, cells), np.arange(len(cells))
        joint *= np.float32(joint_scale)
        joint[each, :, each] += own_scale * self._independent[cells]
        affine = self.modes[cells, :, :AFFINE].reshape(-1, AFFINE)
        whole = joint.reshape(len(affine), -1) + affine @ affine.T.copy()
        whole[np.diag_indices_from(whole)] *= 1 + JITTER
        return whole

    def _nystrom(self, anchors: int) -> Floats:
        template, count = self.template, len(self.template.cell)
        anchor = _farthest_points(template.mean, anchors) if anchors < count else np.arange(count)
        joint = joint_covariance(template, self._weights, np.arange(count), anchor).reshape(count, 3, -1)
        inner = joint[anchor].reshape(joint.shape[2], -1)
        inner[np.diag_indices_from(inner)] += NUGGET + JITTER * inner.diagonal()
        root = cholesky(inner.T, lower=True, overwrite_a=True, check_finite=False)
        return blas.strsm(1.0, root, joint.reshape(3 * count, -1).T, lower=True, overwrite_b=True).T


def weights_for(template: Template) -> Weights:
    """Between the weights for a target with no members and those for one with very many."""
    share = template.reliability
    return {term: (1 - share) * none + share * many for term, (none, many) in tuned.COVARIANCE.items()}


def affine_modes(points: Floats) -> Floats:
    return np.einsum("ab,mc->mabc", np.eye(3), np.c_[points, np.ones(len(points))]).reshape(-1, 3, AFFINE)


def blocks(modes: Floats) -> Floats:
    """The covariance that (m, 3, rank) modes give each cell."""
    return np.vecdot(modes[:, :, None], modes[:, None]).astype(np.float64)


def independent_covariance(template: Template, weights: Weights) -> Floats:
    """The (m, 3, 3) covariance that each cell shares with no other: the terms whose kernel is "self".

    The structure "roughness" is how the members' cells move against their neighbours. Where those keep no
    place, neither will a specimen's. It cannot show that itself, since a wrong matching of such cells leaves
    smaller errors than the true one.
    """
    local = template.local_spacing
    structures: dict[str, Floats] = {"isotropic": local[:, None, None] ** 2 * np.eye(3)}
    if "members" in template.factors:
        nearest = range(2, min(len(local), tuned.ROUGHNESS_NEIGHBOURS + 1) + 1)
        distance, near = KDTree(template.mean).query(template.mean, nearest)
        share = _bell((distance / local[:, None]) ** 2, tuned.ROUGHNESS_LENGTH) * template.weight[near]
        share /= share.sum(axis=1, keepdims=True)
        own = template.factors["members"].transpose(1, 2, 0)
        around = sum(part[:, None, None] * own[other] for part, other in zip(share.T, near.T, strict=True))
        rough = blocks(own - around)
        structures |= {
            "roughness": rough,
            "roughness around": np.einsum("mk,mkab->mab", share, rough[near]),
        }
    terms = (weights.get((name, "self"), 0) * structure for name, structure in structures.items())
    return sum(terms, tuned.LEAST_VARIANCE * np.eye(3))


def joint_covariance(template: Template, weights: Weights, cells: Ints, others: Ints) -> Floats:
    """The (m, 3, k, 3) covariance of m cells with (k,) others or, given (m, 1) others, each with one."""
    mean = template.mean.T.astype(np.float32)
    apart = mean.take(cells, 1)[..., None] - mean.take(others, 1).reshape(3, -1, others.shape[-1])
    squared = (apart**2).sum(axis=0)
    kernel = _kernels(template, cells, others, squared)

    isotropic, radial = np.zeros_like(squared), np.zeros_like(squared)  # times I, and times apart apart.T
    tapers: dict[str, Floats] = defaultdict(lambda: np.zeros_like(squared))
    for (structure, name), weight in weights.items():
        if name == "self" or not weight or structure not in {"isotropic", "flow", *template.factors}:
            continue
        term = np.float32(weight) * kernel(name)
        if structure == "isotropic":
            isotropic += term
        elif structure == "flow":  # the curl of a Gaussian field, which keeps the tissue's volume
            isotropic += term * (2 - squared / tuned.LENGTHS[name] ** 2)
            radial += term / tuned.LENGTHS[name] ** 2
        else:
            tapers[structure] += term

    stacks = [(np.array(template.factors[name].T, np.float32, order="C"), tapers[name]) for name in tapers]
    product = (lambda a, b: a @ b.T) if others.ndim == 1 else (lambda a, b: np.vecdot(a[:, None], b))
    found = np.empty((len(squared), 3, squared.shape[1], 3), np.float32)
    for a, b in combinations_with_replacement(range(3), 2):
        generic = radial * apart[a] * apart[b] + (isotropic if a == b else 0)
        for row, column in {(a, b), (b, a)}:
            tapered = (taper * product(stack[row][cells], stack[column][others]) for stack, taper in stacks)
            found[:, row, :, column] = sum(tapered, generic)
    return found


def _kernels(template: Template, cells: Ints, others: Ints, squared: Floats) -> Callable[[str], Floats]:
    """The kernels between cells, by name. Without a tree, nearness stands in for kinship."""

    @cache
    def kernel(name: str) -> Floats:
        match name:
            case "all":
                return np.ones_like(squared)
            case "kin" if (template.ancestors[0] == template.cell).all():
                return kernel("far")
            case "kin":  # the share of the last generations in which they have the same ancestor
                shared = [line[cells, None] == line[others] for line in template.ancestors]
                return np.divide(np.sum(shared, axis=0, dtype=np.uint8), len(shared), dtype=np.float32)
            case "clone":
                return kernel("kin") * np.exp(np.sqrt(squared) / -tuned.CLONE_LENGTH)
            case "large":  # bending on every scale up to the embryo's, more on the larger ones
                total, length = np.zeros_like(squared), tuned.LARGE_LENGTH
                while length < tuned.LARGEST_BEND * np.abs(template.mean).max():
                    total += (length / tuned.LARGE_LENGTH) ** tuned.LARGE_EXPONENT * _bell(squared, length)
                    length *= tuned.LARGE_RATIO
                return total
            case _:
                return _bell(squared, tuned.LENGTHS[name])

    return kernel


def _bell(squared: Floats, length: float) -> Floats:
    return np.exp(np.maximum(squared / (-2 * length**2), LEAST_EXPONENT))


def _farthest_points(points: Floats, count: int) -> Ints:
    """Some of the points, each as far as can be from those before it."""
    chosen, distance = [0], np.full(len(points), np.inf)
    for _ in range(count - 1):
        np.minimum(distance, cdist(points[chosen[-1:]], points, "sqeuclidean")[0], out=distance)
        chosen.append(int(distance.argmax()))
    return np.array(chosen)
