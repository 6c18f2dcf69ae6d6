"""From one pose, infer the deformation and the matching together, by expectation propagation (Minka 2001).

Each cell's match is a Gaussian site, with a precision and an information vector (the precision times the mean).
Its cavity is its displacement given every site but its own. So a cell's position is predicted from all the
other cells' matches, and the deformation cannot explain away a wrong match.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np
from scipy.linalg import blas, lapack
from scipy.special import expit, log_expit

from embryodb.core.arrays import Floats, Ints
from embryodb.core.geometry import affine, is_mirror, moved
from embryodb.core.parallel import stream
from embryodb.core.point_cloud import PointCloud
from embryodb.core.statistics import logistic_regression
from embryodb.registration import parameters as tuned
from embryodb.registration.belief_propagation import (
    MANY_CELLS,
    Matching,
    Predictive,
    invert,
    propagate,
    summed_offsets,
)
from embryodb.registration.covariance import AFFINE, Model, blocks
from embryodb.registration.pose_search import strain
from embryodb.registration.template import Template

EPSILON, EYE = 1e-9, np.eye(3)
LEAST_SITE = 1e-6  # the share of a sure match's precision that an unmatched cell's site has


class Deformation:
    """The Gaussian posterior of a model's modes, solved once for the sites' precisions.

    Information vectors, (m, 3, 1), can then change cheaply.

    Args:
        modes: (m, 3, rank), the affine ones first.
        precision: (m, 3, 3), of the sites.
        scale: The prior variance of the other modes.
    """

    def __init__(self, modes: Floats, precision: Floats, scale: float):
        count, _, rank = modes.shape
        prior = np.where(np.arange(rank) < AFFINE, 1, 1 / scale)
        halves = np.linalg.cholesky(precision + EPSILON * EYE).mT.astype(np.float32)

        def gram(first: int) -> Floats:
            rows = (halves[first : first + MANY_CELLS] @ modes[first : first + MANY_CELLS]).reshape(-1, rank)
            return rows.T @ rows

        system = reduce(np.add, (stream if count > MANY_CELLS else map)(gram, range(0, count, MANY_CELLS))).T
        np.fill_diagonal(system, system.diagonal() + prior)
        root = lapack.spotrf(system, lower=True, overwrite_a=True)[0]
        log_det = 2 * np.log(np.diag(root)).sum(dtype=float) - np.log(prior).sum()
        self._root = lapack.strtri(root, lower=True, overwrite_c=True)[0]
        self._white = blas.strmm(1.0, self._root, modes.reshape(-1, rank).T, lower=True).T
        self._marginal = blocks(self._white.reshape(count, 3, rank))
        self._without, determinant = invert(EYE - self._marginal @ precision)
        self._log_det = log_det + np.log(determinant.clip(EPSILON)).sum()
        others = self._root[:, AFFINE:].ravel("F")
        self.modes_used = rank - AFFINE - float(others @ others) / scale
        self.precision, self.cavity_covariance = precision, self._without @ self._marginal

    def cavity_mean(self, information: Floats) -> Floats:
        mean = self._white @ (self._white.T @ information.reshape(len(self._white), -1).astype(np.float32))
        return self._without @ (mean.reshape(information.shape) - self._marginal @ information)

    def balancing(self, precision: Floats, cavity_mean: Floats, gradient: Floats) -> Floats:
        """The information with which sites of some precision balance the log likelihood's gradient."""
        return precision @ (cavity_mean + self.cavity_covariance @ gradient) + gradient

    def cost(self, information: Floats, cavity_mean: Floats) -> float:
        """What the deformation takes from the log evidence, in expectation propagation's estimate."""
        mean = cavity_mean + self._marginal @ (information - self.precision @ cavity_mean)
        return float(self._log_det + (cavity_mean * (information - self.precision @ mean)).sum()) / 2

    def coefficients(self, information: Floats) -> Floats:
        """The posterior mean of each mode."""
        return information.ravel().astype(np.float32) @ self._white @ self._root


class LandmarkPrior:
    """Turns the labels of a specimen's nuclei into odds for the candidates of one template."""

    def __init__(self, cloud: PointCloud, template: Template):
        self._template, self._marked = template, cloud.labelled
        self._place = template.place_of(cloud.label[self._marked])

    def met(self, points: Floats) -> int:
        """How many landmarks lie near their cells."""
        if not len(self._marked):
            return 0
        apart = np.linalg.norm(points[self._marked] - self._template.mean[self._place], axis=1)
        reach = tuned.LANDMARK_REACH * self._template.local_spacing[self._place]
        return int(((apart < reach) & (self._place >= 0)).sum())

    def widen(self, near: Ints) -> Ints:
        """Make each landmark's cell one of its nucleus's candidates."""
        if len(self._marked):
            absent = (near[self._marked] != self._place[:, None]).all(axis=1) & (self._place >= 0)
            near[self._marked[absent], -1] = self._place[absent]
        return near

    def weigh(self, odds: Floats, near: Ints) -> None:
        """Multiply odds by the landmarks'."""
        if len(self._marked):
            agrees = near[self._marked] == self._place[:, None]
            odds[self._marked] *= np.where(agrees, tuned.LANDMARK_ODDS, 1 / tuned.LANDMARK_ODDS)


@dataclass(frozen=True)
class Hyperparameters:
    """What is estimated about the specimen along the way."""

    own_scale: float = 1.0  # multiplies each cell's own variance
    joint_scale: float = 1.0  # multiplies the variance of the joint modes
    missing: float = tuned.MISSING  # the share of visible cells without a nucleus
    spurious: float = tuned.SPURIOUS  # the share of nuclei without a cell
    cut: Floats | None = None  # of a partial stack, as in `Start`


class Fit:
    """One explanation of a specimen. `pose` takes it into the template's units."""

    # These hold after `run`.
    matching: Matching
    deformation: Deformation
    predictive: Predictive
    information: Floats  # that, with `deformation`, gave `matching`
    expected: Floats  # each cell's predicted position
    visible: Floats  # the probability that each cell is within the stack
    evidence: float  # the log probability density of the nuclei
    log_ratio: float  # that, for each nucleus, over the density of nuclei scattered through the target

    def __init__(self, model: Model, cloud: PointCloud, pose: Floats, cut: Floats | None = None):
        self.model, self.template, self.cloud, self.pose = model, model.template, cloud, pose
        self.points = moved(pose, cloud.position)
        self.hyper, self.landmarks = Hyperparameters(cut=cut), LandmarkPrior(cloud, model.template)
        count = len(model.template.cell)  # of the sites, which the next step uses
        self._sites: tuple[Floats, Floats] = np.zeros((count, 3, 3)), np.zeros((count, 3, 1))
        self._strain, self._log_jacobian = float(strain(pose)), np.linalg.slogdet(pose)[1]
        self._volumes = self.template.weight * self.template.local_spacing**3

    @property
    def mirrored(self) -> bool:
        return is_mirror(self.pose)

    @property
    def hidden(self) -> float:
        """The share of the embryo that lies beyond the stack."""
        return float(np.average(1 - self.visible, weights=self.template.weight))

    @property
    def clutter(self) -> float:
        """The density of spurious nuclei."""
        return self.hyper.spurious * len(self.points) / self._volume

    def run(self, blurs: Iterable[float], settle: int = 0) -> Self:
        """Take a step for each blur, an extra SD in spacings. Each is followed by `settle` cheap ones."""
        for blur in blurs:
            covariance = self.hyper.own_scale * self.model.own + blur**2 * EYE
            precision, information = self._sites
            if not precision.any():  # the first matches come from the pose alone
                self.predictive = Predictive(covariance)
                gradient = self._rematch(information)
                precision = self._site_precision(precision, gradient)
                self._sites = precision, gradient
                continue
            solved = self.deformation = Deformation(self.model.modes, precision, self.hyper.joint_scale)
            self.predictive = Predictive(covariance + solved.cavity_covariance)
            gradient = self._rematch(shift := solved.cavity_mean(information))
            for _ in range(settle):
                change = solved.balancing(precision, shift, gradient) - information
                information = information + tuned.SETTLING_STEP * change
                gradient = self._rematch(shift := solved.cavity_mean(information), self.matching.near)
            self.information = information
            self._weigh(solved.cost(information, shift))
            if not blur:
                self._estimate()
            if self.hyper.cut is not None:
                self.hyper = replace(self.hyper, cut=self.fitted_cut())
            new = self._site_precision(solved.cavity_covariance, gradient)
            self._sites = (
                tuned.DAMPING * precision + (1 - tuned.DAMPING) * new,
                tuned.DAMPING * information + (1 - tuned.DAMPING) * solved.balancing(new, shift, gradient),
            )
        return self

    def moved_to(self, model: Model, perturbation: Floats | None = None, pair: Floats | None = None) -> "Fit":
        """A fit to another model, perhaps of another frame, that starts from these matches.

        Args:
            perturbation: Coefficients of the model's modes, by which that start is deformed.
            pair: Probabilities to use in place of the matching's.
        """
        old, new, found = self.template, model.template, self.matching
        change = np.r_[
            self.deformation.coefficients(self.information)[:AFFINE] * self.model.affine_sd, [0] * 4
        ]
        units = affine(np.eye(3) * old.spacing / new.spacing, (old.centre - new.centre) / new.spacing)
        fit = Fit(model, self.cloud, units @ np.linalg.solve(np.eye(4) + change.reshape(4, 4), self.pose))
        place = new.place_of(old.cell)[found.near]
        pair = found.pair if pair is None else pair
        weight, place = pair * found.robust_weight * (place >= 0), place.clip(0)
        share, sure = (
            np.bincount(place.ravel(), each.ravel(), len(new.cell)) for each in (weight, weight * pair)
        )
        offset = summed_offsets(fit.points, place, new.mean, weight) / share.clip(EPSILON)[:, None]
        if perturbation is not None:
            offset += model.modes[:, :, AFFINE:] @ perturbation
        precision = invert(model.own * self.hyper.own_scale + tuned.RESTART_VARIANCE * np.eye(3))[0]
        precision *= sure.clip(LEAST_SITE, 1)[:, None, None]
        fit.hyper, fit._sites = self.hyper, (precision, precision @ offset[..., None])
        return fit

    def fitted_cut(self) -> Floats | None:
        """The logistic regression, on position, that tells the nuclei from the cells that seem hidden.

        None if its plane misses the embryo, as it does where the missing nuclei are scattered.
        """
        found, count = self.matching, len(self.points)
        hidden = (found.alive - found.by_cell(found.pair)).clip(0)
        if self.hyper.cut is not None:  # those on the near side are missing for other reasons
            hidden *= (1 - self.visible) / self.missed(self.hyper.missing)
        points = np.r_[self.points, self.expected]
        design, is_nucleus = np.c_[points, np.ones(len(points))], np.arange(len(points)) < count
        precision = tuned.CUT_PRECISION * np.array([1, 1, 1, tuned.CUT_OFFSET_PRECISION])
        weights = np.r_[np.ones(count), hidden]
        plane = logistic_regression(design, is_nucleus, precision, weights=weights)
        return plane @ self.pose if (design @ plane).min() < 0 else None

    def missed(self, missing: float) -> Floats:
        """The probability that a living cell has no nucleus."""
        return 1 - (1 - missing) * self.template.presence * self.visible

    def _rematch(self, shift: Floats, near: Ints | None = None) -> Floats:
        """Match nuclei to shifted cells, and return the log likelihood's gradient there."""
        template, cut = self.template, self.hyper.cut
        expected = self.expected = template.mean + shift[..., 0]
        if cut is None:
            self.visible = np.ones(len(expected))
        else:
            plane = np.linalg.solve(self.pose.T, cut)
            self.visible = expit(expected @ plane[:3] + plane[3])
        # The nuclei take up their share of the embryo, even if a wild cut would leave them less.
        filled = min(len(self.points) / template.weight.sum(), 1) * self._volumes.sum()
        self._volume = float(max(self._volumes @ self.visible, filled))
        if near is None:
            near = self.landmarks.widen(self.predictive.candidates(self.points, expected, template.weight))
        # A nucleus is visible whatever cell it is, so the cut bears only on the cells that have none.
        detected = (1 - self.hyper.missing) * template.presence
        odds, squared = self.predictive.density(self.points, near, expected, detected / self.clutter)
        self.landmarks.weigh(odds, near)
        tree = template.mother, template.born, template.ended
        pair, alive, log_z = propagate(
            odds, near, *tree, self.missed(self.hyper.missing), tuned.BELIEF_ROUNDS
        )
        self.matching = Matching(near, pair, squared, alive, log_z)
        offset = summed_offsets(self.points, near, expected, pair * self.matching.robust_weight)
        return np.einsum("mab,mb->ma", self.predictive.precision, offset)[..., None]

    def _weigh(self, deformation_cost: float) -> None:
        """Sum the terms of the log evidence."""
        count, hyper = len(self.points), self.hyper
        clutter = count * (np.log(self.clutter) - hyper.spurious)
        unmatched_prior = tuned.PRIOR_NUCLEI / 2 * (np.log1p(-hyper.missing) - hyper.spurious)
        visibility = 0.0
        if hyper.cut is not None:
            log_odds = self.cloud.position @ hyper.cut[:3] + hyper.cut[3]
            visibility = log_expit(log_odds).sum() - tuned.CUT_COST * np.sqrt(count)
        total = self.matching.log_z + clutter + unmatched_prior + visibility
        total -= deformation_cost + self._strain
        self.evidence = float(total + count * self._log_jacobian)
        self.log_ratio = float(total / count - np.log(count / self._volume) + 1)

    def _estimate(self) -> None:
        found, count, prior = self.matching, len(self.points), tuned.PRIOR_NUCLEI
        by_cell = found.by_cell(found.pair)
        matched = by_cell.sum()
        within = self.visible * self.template.presence  # of the unmatched cells, those that should be seen
        if self.hyper.cut is not None:
            within *= self.hyper.missing / (1 - (1 - self.hyper.missing) * self.visible)
            expected = matched + (found.alive - by_cell) @ within
        else:
            expected = found.alive @ within
        scatter = (found.pair * found.robust_weight * found.squared).sum() / 3
        bending = self.deformation.coefficients(self.information)[AFFINE:]
        # Where cells and nuclei are both left over, most are only displaced, unless members show the spread.
        displaced = tuned.DISPLACED * (1 - self.template.reliability) * max(min(count, expected) - matched, 0)
        unpaired = tuned.PRIOR_UNMATCHED * prior - matched - displaced
        own_scale = (self.hyper.own_scale * scatter + prior) / (matched + prior)
        joint_scale = (bending @ bending + tuned.PRIOR_MODES) / (
            self.deformation.modes_used + tuned.PRIOR_MODES
        )
        self.hyper = replace(
            self.hyper,
            own_scale=np.clip(own_scale, *tuned.OWN_SCALE_RANGE),
            joint_scale=np.clip(joint_scale, *tuned.JOINT_SCALE_RANGE),
            missing=np.clip((expected + unpaired) / (expected + prior), *tuned.MISSING_RANGE),
            spurious=max(count + unpaired, tuned.PRIOR_UNMATCHED * prior) / (count + prior),
        )

    def _site_precision(self, cavity_covariance: Floats, gradient: Floats) -> Floats:
        """A cell that is torn between nuclei, or probably has none, holds the deformation less firmly."""
        found, covariance = self.matching, self.predictive.covariance
        weight = found.pair * found.robust_weight
        share, scatter = found.by_cell(weight), found.by_cell(weight * found.robust_weight * found.squared)
        torn = (scatter - (gradient * (covariance @ gradient)).sum(axis=(1, 2))) / 3
        firmness = np.maximum(share - torn, tuned.LEAST_FIRMNESS * share).clip(LEAST_SITE, 1)
        return invert(covariance / firmness[:, None, None] - cavity_covariance)[0]
