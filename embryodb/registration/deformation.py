"""The Gaussian posterior of a template's deformation, given a Gaussian "site" for each cell's match.

A site has a precision and a pull, which is its precision times its mean. A cell's `shift` and `doubt` are the
mean and covariance of its displacement given every site but its own.
"""

import numpy as np
from scipy.linalg import blas, lapack

from embryodb.core.lineage import Floats
from embryodb.registration.kernels import invert
from embryodb.registration.variation import AFFINE, blocks


class Deformation:
    """Solved once for the sites' precisions. Pulls can then change cheaply, and come in stacks (m, 3, k).

    Args:
        modes: (m, 3, rank), the affine ones first.
        site: (m, 3, 3) precisions.
        bend: The prior variance of the other modes.
    """

    def __init__(self, modes: Floats, site: Floats, bend: float):
        count, _, rank = modes.shape
        prior = np.r_[np.ones(AFFINE), np.full(rank - AFFINE, 1 / bend)]
        halves = np.linalg.cholesky(site + 1e-9 * np.eye(3)).mT.astype(np.float32)
        system = blas.ssyrk(1.0, (halves @ modes).reshape(-1, rank).T, lower=True)
        system[np.diag_indices(rank)] += prior
        root = lapack.spotrf(system, lower=True, overwrite_a=True)[0]
        log_det = 2 * np.log(np.diag(root)).sum(dtype=float) - np.log(prior).sum()
        self._root = lapack.strtri(root, lower=True, overwrite_c=True)[0]
        self._white = blas.strmm(1.0, self._root, modes.reshape(-1, rank).T, lower=True).T
        self._spread = blocks(self._white.reshape(count, 3, rank))
        self._without, determinant = invert(np.eye(3) - self._spread @ site)
        self._log_det = log_det + np.log(determinant.clip(1e-9)).sum()
        others = self._root[:, AFFINE:].ravel("F")
        self.modes_used = rank - AFFINE - float(others @ others) / bend
        self.site, self.doubt = site, self._without @ self._spread

    def shift(self, pull: Floats) -> Floats:
        mean = self._white @ (self._white.T @ pull.reshape(len(self._white), -1).astype(np.float32))
        return self._without @ (mean.reshape(pull.shape) - self._spread @ pull)

    def pulled(self, pull: Floats, shift: Floats, force: Floats) -> Floats:
        """Pulls moved most of the way to those that balance the log likelihood's gradient, `force`."""
        return pull + 0.8 * (self.site @ (shift + self.doubt @ force) + force - pull)

    def cost(self, pull: Floats, shift: Floats) -> float:
        """What the deformation takes from the log evidence, in expectation propagation's estimate."""
        mean = shift + self._spread @ (pull - self.site @ shift)
        return float(self._log_det + (shift * (pull - self.site @ mean)).sum()) / 2

    def coefficients(self, pull: Floats) -> Floats:
        """The posterior mean of each mode."""
        return pull.ravel().astype(np.float32) @ self._white @ self._root
