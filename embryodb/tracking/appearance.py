"""Evidence beyond position and volume: shapes, intensities and embeddings, weighed anew for each movie.

A logistic regression tells likely events from their close competitors by appearance alone. Its log odds estimate
a likelihood ratio, which is added to the networks' scores. A feature that says nothing gets no weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from embryodb.core.arrays import Floats, Ints
from embryodb.core.statistics import logistic_regression
from embryodb.tracking import parameters as p
from embryodb.tracking.candidates import Events
from embryodb.tracking.graph import LinkEstimate


@dataclass(frozen=True)
class Ellipsoids:
    """Objects by their moments up to the second."""

    volume: Floats
    position: Floats  # (n, dimensions)
    covariance: Floats  # (n, dimensions, dimensions), with that of a voxel, so that none is singular

    @classmethod
    def of_voxels(
        cls, volume: Floats, position: Floats, covariance: Floats, spacing: Floats, flat: bool
    ) -> Self:
        """From the moments of voxel centres, in three dimensions. `spacing` is as x, y, z."""
        kept = slice(2 if flat else 3)
        return cls(volume, position[:, kept], (covariance + np.diag(spacing**2 / 12))[:, kept, kept])

    def __getitem__(self, index: Ints | slice) -> "Ellipsoids":
        return Ellipsoids(self.volume[index], self.position[index], self.covariance[index])

    def __add__(self, other: "Ellipsoids") -> "Ellipsoids":
        """Each with its counterpart, as one object."""
        volume = self.volume + other.volume
        share, apart = (other.volume / volume)[:, None], other.position - self.position
        between = (share * (1 - share) * apart)[:, :, None] * apart[:, None]
        within = self.covariance + share[:, :, None] * (other.covariance - self.covariance)
        return Ellipsoids(volume, self.position + share * apart, within + between)

    @property
    def radius(self) -> Floats:
        """The root mean square distance from the centre."""
        return np.sqrt(np.trace(self.covariance, axis1=1, axis2=2))

    @property
    def elongation(self) -> Floats:
        variances = np.linalg.eigvalsh(self.covariance)
        return np.log(variances[:, -1] / variances[:, 0]) / 2

    @property
    def _mean_variance(self) -> Floats:
        return np.linalg.det(self.covariance) ** (1 / self.position.shape[1])

    def shape_distance(self, other: "Ellipsoids") -> Floats:
        """The root of the Bhattacharyya distance at equal volume and position."""
        a, b = (one.covariance / one._mean_variance[:, None, None] for one in (self, other))
        return np.sqrt(np.log(np.linalg.det((a + b) / 2)).clip(0) / 2)

    def mahalanobis(self, offset: Floats) -> Floats:
        """The length of one vector for each object."""
        whitened = np.linalg.solve(self.covariance, offset[:, :, None])[:, :, 0]
        return np.sqrt(np.einsum("ij,ij->i", offset, whitened))

    def transverseness(self, offset: Floats) -> Floats:
        """How much a direction goes across an object rather than along it, as a logarithm."""
        euclidean = np.linalg.norm(offset, axis=1) / np.sqrt(self._mean_variance)
        return np.log((self.mahalanobis(offset) + p.DIRECTION_FLOOR) / (euclidean + p.DIRECTION_FLOOR))


@dataclass(frozen=True)
class Appearance:
    """Of each nucleus. NaN is a missing value."""

    values: Sequence[Floats] = ()  # such as the intensity of each channel, one of which may report division
    embeddings: Sequence[Floats] = ()  # each (n, k), compared by their cosine
    shapes: Ellipsoids | None = None

    def __bool__(self) -> bool:
        return bool(self.values or self.embeddings or self.shapes)

    def __getitem__(self, rows: slice) -> "Appearance":
        values, embeddings = ([one[rows] for one in some] for some in (self.values, self.embeddings))
        return Appearance(values, embeddings, self.shapes and self.shapes[rows])


class AppearanceTerm:
    def __init__(self, appearance: Appearance, frame: Ints) -> None:
        self.values, self.shapes = [_standardised(one, frame) for one in appearance.values], appearance.shapes
        embeddings = map(np.nan_to_num, appearance.embeddings)
        self.embeddings = [
            one / (np.linalg.norm(one, axis=1, keepdims=True) + p.TINIER) for one in embeddings
        ]

    def __call__(self, links: LinkEstimate, events: Events, probability: Floats) -> Floats:
        """What to add to each event's score, given how likely each is without."""
        moves, divisions, _, _, false = events.by_kind(probability)
        # Whether a nucleus divides at all is fitted apart: competing divisions of one mother would hide it.
        mothers, mother = np.unique(events.divisions[0], return_inverse=True)
        earlier = np.where(links.previous[mothers] < 0, mothers, links.previous[mothers])
        reporters = [value[one] for value in self.values for one in (mothers, earlier)]
        mitosis = _discounted(reporters, np.bincount(mother, divisions).clip(max=1))
        oddities = [form for one in self.values for form in (one[events.false], np.abs(one[events.false]))]
        terms = [
            _discounted(self._differences(*events.moves), moves),
            _discounted(self._of_divisions(*events.divisions), divisions) + mitosis[mother],
            np.zeros(len(events.starts) + len(events.ends)),
            _discounted(oddities, false),
        ]
        return np.concatenate(terms)

    def _differences(self, source: Ints, target: Ints) -> list[Floats]:
        changes = [np.abs(one[target] - one[source]) for one in self.values]
        changes += [np.linalg.norm(one[target] - one[source], axis=1) for one in self.embeddings]
        if self.shapes:
            changes.append(self.shapes[source].shape_distance(self.shapes[target]))
        return [form for change in changes for form in _basis(change)]

    def _of_divisions(self, mother: Ints, one: Ints, other: Ints) -> list[Floats]:
        found = self._differences(one, other) + [(value[one] + value[other]) / 2 for value in self.values]
        for vectors in self.embeddings:
            found += _basis(np.linalg.norm((vectors[one] + vectors[other]) / 2 - vectors[mother], axis=1))
        if self.shapes:
            whole, a, b = self.shapes[mother], self.shapes[one], self.shapes[other]
            axis = b.position - a.position
            found += _basis(whole.shape_distance(a + b))
            found += [whole.transverseness(axis), a.transverseness(axis) + b.transverseness(axis)]
        return found


def _basis(distance: Floats) -> list[Floats]:
    """Two basis functions of a distance, so that its cost can rise quickly at first and level off, or not."""
    usual = np.median(distance) + p.MEAN_SHARE * distance.mean() + p.TINY if len(distance) else 1
    return [np.log(distance / usual + p.SURPRISE_FLOOR), np.minimum(distance / usual, p.EVIDENCE_LIMIT)]


def _standardised(values: Floats, frame: Ints) -> Floats:
    """Against the rest of a frame where it has enough nuclei, since intensities fade."""
    finite = np.isfinite(values)
    if not finite.any():
        return np.zeros(len(values))
    centred = np.where(finite, values - np.median(values[finite]), 0)
    scaled = np.arcsinh(centred / (np.abs(centred[finite]).mean() or 1))
    return finite * (
        scaled - (np.bincount(frame, scaled) / (np.bincount(frame, finite) + p.FADING_PRIOR))[frame]
    )


def _discounted(columns: Sequence[Floats], probability: Floats) -> Floats:
    """The log likelihood ratio, less what geometry has already said.

    Neighbours look alike, so weak evidence mostly repeats the positions. And it may say which of the uncertain
    events are real, but not that more of them are.
    """
    ratio = log_likelihood_ratio(columns, probability)
    if not ratio.any():
        return ratio
    likely, unlikely, uncertain = (
        np.average(ratio, weights=weights + p.TINIER)
        for weights in (probability, 1 - probability, probability * (1 - probability))
    )
    separation = max(float(likely - unlikely), 0)
    return (ratio - uncertain) * separation / (separation + p.HALF_TRUSTED)


def log_likelihood_ratio(columns: Sequence[Floats], probability: Floats) -> Floats:
    """For each event, how much more its features are like those of likely events than of their competitors."""
    closeness = np.minimum(probability / p.CLOSE_COMPETITOR, 1) ** p.COMPETITOR_POWER
    positive, negative = probability**2, (1 - probability) ** 2 * closeness
    if not columns or min(positive.sum(), negative.sum()) < p.FEWEST_EVENTS:
        return np.zeros(len(probability))
    design = np.column_stack(columns)
    design = np.column_stack(
        [(design - design.mean(axis=0)) / (design.std(axis=0) + p.TINY), np.ones(len(design))]
    )
    some = slice(None, None, 1 + len(design) // p.MOST_EVENTS)
    mass = min(positive[some].sum(), negative[some].sum())  # of each class
    positive, negative = (one[some] * mass / one[some].sum() for one in (positive, negative))
    weights = positive + negative
    fitted = logistic_regression(design[some], positive / weights.clip(p.TINIER), p.RIDGE, weights=weights)
    return (design @ fitted).clip(-p.EVIDENCE_LIMIT, p.EVIDENCE_LIMIT)
