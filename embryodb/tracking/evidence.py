"""Evidence beyond position and volume, weighed anew for each movie by its own confident events.

A logistic regression tells likely events from their close rivals by shape and appearance alone. Its log odds
estimate a likelihood ratio, which is added to the networks' scores. A trait that says nothing gets no weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from embryodb.core.lineage import Floats, Ints
from embryodb.tracking.context import Context
from embryodb.tracking.events import Events
from embryodb.tracking.shapes import Shapes

REDUNDANT = 4.0  # evidence that parts likely events from rivals by this much in log odds is half believed
FEWEST = 5  # events on either side, below which nothing is fitted
MOST = 100_000  # that are fitted to
RIDGE = 3.0


@dataclass(frozen=True)
class Traits:
    """Of each nucleus. NaN is a missing value."""

    values: Sequence[Floats] = ()  # such as the intensity of each channel, one of which may report division
    embeddings: Sequence[Floats] = ()  # each (n, k), compared by their cosine
    shapes: Shapes | None = None

    def __bool__(self) -> bool:
        return bool(self.values or self.embeddings or self.shapes)


class Evidence:
    def __init__(self, traits: Traits, step: Ints) -> None:
        self.values = [_standardised(one, step) for one in traits.values]
        embeddings = map(np.nan_to_num, traits.embeddings)
        self.embeddings = [one / (np.linalg.norm(one, axis=1, keepdims=True) + 1e-12) for one in embeddings]
        self.shapes = traits.shapes

    def weigh(self, context: Context, events: Events, probability: Floats) -> Floats:
        """What to add to each event's score, given how likely each is without."""
        moves, divisions, _, _, lone = np.split(probability, events.bounds[1:-1])
        mothers, mother = np.unique(events.divisions[0], return_inverse=True)
        reported = _news(self._reports(context, mothers), np.bincount(mother, divisions).clip(max=1))
        return np.concatenate(
            [
                _news(self._alike(*events.moves), moves),
                _news(self._divides(*events.divisions), divisions) + reported[mother],
                np.zeros(2 * events.nuclei),
                _news(
                    [form for one in self.values for form in (one[events.lone], np.abs(one[events.lone]))],
                    lone,
                ),
            ]
        )

    def _alike(self, source: Ints, target: Ints) -> list[Floats]:
        changes = [np.abs(one[target] - one[source]) for one in self.values]
        changes += [np.linalg.norm(one[target] - one[source], axis=1) for one in self.embeddings]
        if self.shapes:
            changes.append(self.shapes[source].unlikeness(self.shapes[target]))
        return [form for change in changes for form in _forms(change)]

    def _reports(self, context: Context, mother: Ints) -> list[Floats]:
        """What tells whether a nucleus divides at all. Rival divisions of one mother would hide it."""
        earlier = np.where(context.guess.before[mother] < 0, mother, context.guess.before[mother])
        return [value[one] for value in self.values for one in (mother, earlier)]

    def _divides(self, mother: Ints, one: Ints, other: Ints) -> list[Floats]:
        found = self._alike(one, other)
        for value in self.values:
            daughters = (value[one] + value[other]) / 2
            found += [daughters]
        for vectors in self.embeddings:
            found += _forms(np.linalg.norm((vectors[one] + vectors[other]) / 2 - vectors[mother], axis=1))
        if self.shapes:
            whole, a, b = self.shapes[mother], self.shapes[one], self.shapes[other]
            apart = b.position - a.position
            found += [
                *_forms(whole.unlikeness(a + b)),
                whole.across(apart),
                a.across(apart) + b.across(apart),
            ]
        return found


def _forms(change: Floats) -> list[Floats]:
    """Two curves of a distance, so that its cost can rise quickly at first and level off, or not."""
    usual = np.median(change) + 0.1 * change.mean() + 1e-9 if len(change) else 1
    return [np.log(change / usual + 0.5), np.minimum(change / usual, 6)]


def _standardised(values: Floats, step: Ints) -> Floats:
    """Against the rest of a frame where it has enough nuclei, since intensities fade."""
    known = np.isfinite(values)
    if not known.any():
        return np.zeros(len(values))
    centred = np.where(known, values - np.median(values[known]), 0)
    scaled = np.arcsinh(centred / (np.abs(centred[known]).mean() + 1e-30))
    return known * (scaled - (np.bincount(step, scaled) / (np.bincount(step, known) + 10))[step])


def _news(columns: Sequence[Floats], probability: Floats) -> Floats:
    """The log ratio, less what geometry has already said.

    Neighbours look alike, so weak evidence mostly repeats the positions. And it may say which of the doubtful
    events are real, but not that more of them are.
    """
    ratio = log_ratio(columns, probability)
    if not ratio.any():
        return ratio
    likely, rival, doubtful = (
        np.average(ratio, weights=weights + 1e-12)
        for weights in (probability, 1 - probability, probability * (1 - probability))
    )
    strength = max(float(likely - rival), 0.0)
    return (ratio - doubtful) * strength / (strength + REDUNDANT)


def log_ratio(columns: Sequence[Floats], probability: Floats) -> Floats:
    """For each event, how much more its features are like those of likely events than of their near rivals."""
    likely, rival = probability**2, (1 - probability) ** 2 * np.minimum(probability / 0.01, 1) ** 0.25
    if not columns or min(likely.sum(), rival.sum()) < FEWEST:
        return np.zeros(len(probability))
    features = np.column_stack(columns)
    features = np.column_stack(
        [(features - features.mean(axis=0)) / (features.std(axis=0) + 1e-9), np.ones(len(features))]
    )
    some = slice(None, None, 1 + len(features) // MOST)
    sample, mass = features[some], min(likely[some].sum(), rival[some].sum())
    likely, rival = (one[some] * mass / one[some].sum() for one in (likely, rival))
    weights = np.zeros(features.shape[1])
    for _ in range(8):
        guessed = expit(sample @ weights)
        slope = (likely - guessed * (likely + rival)) @ sample - RIDGE * weights
        curvature = sample.T * (guessed * (1 - guessed) * (likely + rival)) @ sample
        weights += np.linalg.solve(curvature + RIDGE * np.eye(len(weights)), slope)
    return (features @ weights).clip(-6, 6)
