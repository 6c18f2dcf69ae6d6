"""Choose candidates and their links together, after Schiegg et al. (2015).

Detection and transition classifiers take turns: a candidate gains if it has a good past and future, and a
transition if its ends are good candidates. One integer program then picks both, under exclusion constraints.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse
from scipy.special import expit

from embryodb.core.lineage import Flags, Floats, Ints, child_counts
from embryodb.tracking import parameters as p
from embryodb.tracking.appearance import Ellipsoids
from embryodb.tracking.candidates import Events
from embryodb.tracking.context import stacked
from embryodb.tracking.ilp import solve_packing
from embryodb.tracking.joint.hypotheses import Hypotheses, Neighbourhoods
from embryodb.tracking.model import Networks, forward

if TYPE_CHECKING:
    from embryodb.tracking.training import OptimiserSettings

# The cascade of classifiers, as kind and turn. The first sees one frame at a time.
CASCADE = [
    ("candidates", 0),
    *((kind, turn) for turn in (1, 2, 3) for kind in ("moves", "divisions", "candidates")),
]
LOWEST = -p.HYPOTHESIS_ODDS_LIMIT


class Scores:
    """The log odds so far of a movie's `candidates`, and of the `moves` and `divisions` between them."""

    def __init__(self, hypotheses: Hypotheses) -> None:
        self.hypotheses, self.around = hypotheses, Neighbourhoods(hypotheses, -hypotheses.fragment_count)
        self.events = Events.linking(len(hypotheses), np.zeros((2, 0), int), np.zeros((3, 0), int))
        self.odds = {"candidates": np.zeros(len(hypotheses)), "moves": np.zeros(0), "divisions": np.zeros(0)}

    def features(self, kind: str) -> Floats:
        return {"candidates": self._candidates, "moves": self._moves, "divisions": self._divisions}[kind]()

    def update(self, kind: str, turn: int, odds: Floats) -> None:
        self.odds[kind] = odds.clip(LOWEST, -LOWEST)
        if kind == "candidates" and turn < 2:
            self.around = Neighbourhoods(self.hypotheses, odds)
            self.events = self.around.candidate_events(odds)
            self.odds["moves"] = np.full(self.events.moves.shape[1], LOWEST)
            self.odds["divisions"] = np.full(self.events.divisions.shape[1], LOWEST)

    def labels(self, kind: str, match: Ints, parent: Ints) -> Flags:
        """Which are true, given the true object that each candidate is, or -1, and each true object's parent."""
        if kind == "candidates":
            return match >= 0
        source, *targets = match[self.events.moves if kind == "moves" else self.events.divisions]
        linked = np.all([(target >= 0) & (parent[target] == source) for target in targets], axis=0)
        return linked & (source >= 0) & (child_counts(parent)[source] == len(targets))

    def _candidates(self) -> Floats:
        hypotheses, shapes, own = self.hypotheses, self.hypotheses.shapes, self.odds["candidates"]
        (source, target), (mother, *daughters) = self.events.moves, self.events.divisions
        best = np.full((4, len(hypotheses)), LOWEST)  # as a source, a target, a mother and a daughter
        for role, ends in enumerate(([source], [target], [mother], daughters)):
            for end in ends:
                np.maximum.at(best[role], end, self.odds["moves" if role < 2 else "divisions"].astype(float))
        onward, back = np.maximum(best[:2], best[2:])
        size = np.log(shapes.volume)
        concavity = np.log(np.linalg.det(shapes.covariance)) / 2 - size
        looks = [
            size - self.around.size,
            shapes.elongation - self.around.elongation,
            concavity - np.median(concavity),
        ]
        compared = own, onward, back, hypotheses.contact, -np.abs(looks[0]), -looks[2]
        competitors = [one for values in compared for one in self._competitors(values)]
        kinds = hypotheses.fragment_count > 1, hypotheses.fragment_count > 2, shapes.position.shape[1] == 2
        edges = hypotheses.frame == 0, hypotheses.frame == hypotheses.frame[-1]
        return stacked(
            len(own), *looks, shapes.elongation, hypotheses.contact, *kinds, *edges, own, *best, *competitors
        )

    def _competitors(self, values: Floats) -> list[Floats]:
        """The highest value of the overlapping candidates that have more fragments than each, and of the rest."""
        count = self.hypotheses.fragment_count
        sizes = np.unique(count)[:, None]
        best = np.array([self.hypotheses.best_competitor(values, alike) for alike in count == sizes])
        return [best.max(axis=0, where=which, initial=LOWEST) for which in (sizes > count, sizes <= count)]

    def _moves(self) -> Floats:
        source, target = self.events.moves
        fit = self._transition(source, self.hypotheses.shapes[target])
        return stacked(len(source), *fit, self.odds["candidates"][target], self.hypotheses.contact[target])

    def _divisions(self) -> Floats:
        mother, *daughters = self.events.divisions
        whole, a, b = (self.hypotheses.shapes[one] for one in self.events.divisions)
        axis = b.position - a.position
        return stacked(
            len(mother),
            *self._transition(mother, a + b),
            *np.sort(self.odds["candidates"][np.array(daughters)], axis=0),
            np.abs(np.log(a.volume / b.volume)),
            np.linalg.norm(axis, axis=1) / whole.radius,
            whole.transverseness(axis),
            a.shape_distance(b),
        )

    def _transition(self, source: Ints, target: Ellipsoids) -> list[Floats]:
        origin, residual = self.hypotheses.shapes[source], self.around.residual(source, target)
        distance, growth = np.linalg.norm(residual, axis=1), np.log(target.volume / origin.volume)
        odds = self.odds["candidates"][source]
        usual_growth = float(np.median(np.append(growth[(odds > 0) & (distance < origin.radius / 2)], 0)))
        return [
            odds,
            np.log(distance / origin.radius + p.DISTANCE_FLOOR),
            np.log(distance / self.around.noise[source] + p.RESIDUAL_FLOOR),
            np.log(origin.mahalanobis(residual) + p.MAHALANOBIS_FLOOR),
            growth.clip(-2, 2),
            np.log(np.abs(growth - usual_growth) + p.SHAPE_FLOOR),
            np.log(origin.shape_distance(target) + p.SHAPE_FLOOR),
            target.elongation - origin.elongation,
            origin.elongation,
            np.log(origin.volume) - self.around.size[source],
            self.hypotheses.contact[source],
            *(np.full(len(source), one) for one in (origin.position.shape[1] == 2, *self.around.variability)),
        ]


def classify(hypotheses: Hypotheses, networks: Networks, stages: int = len(CASCADE)) -> Scores:
    scores = Scores(hypotheses)
    for kind, turn in CASCADE[:stages]:
        scores.update(kind, turn, forward(networks[f"{kind}{turn}"], scores.features(kind))[:, 0])
    return scores


def train_cascade(
    movies: Sequence[tuple[Hypotheses, Ints, Ints]], start: Networks, settings: "OptimiserSettings"
) -> Networks:
    """Train the classifiers in turn. Each movie comes with the arguments of `Scores.labels`. Needs torch."""
    from embryodb.tracking.training import train_classifier

    scores, networks = [Scores(movie[0]) for movie in movies], dict(start)
    for kind, turn in CASCADE:
        labels = [one.labels(kind, *movie[1:])[:, None] for one, movie in zip(scores, movies, strict=True)]
        samples = [
            (one.features(kind), true, np.ones(true.shape)) for one, true in zip(scores, labels, strict=True)
        ]
        networks |= train_classifier(name := f"{kind}{turn}", samples, p.JOINT_LAYERS, networks, settings)
        for one, (inputs, _, _) in zip(scores, samples, strict=True):
            one.update(kind, turn, forward(networks[name], inputs)[:, 0])
    return networks


def choose_candidates(scores: Scores, locked: Flags, seconds: float) -> tuple[Ints, float]:
    """The candidates that are one object each and hold every fragment, and the relative optimality gap.

    gain = sum over candidates of fragments * P(candidate) + LINK_WEIGHT sum over events of (P(event) - LINK_COST)

    Args:
        locked: For each candidate, whether it must stay as it is. Only those of one fragment are heeded.
    """
    hypotheses, events, membership = scores.hypotheses, scores.events, scores.hypotheses.membership
    probability, single = expit(scores.odds["candidates"]), hypotheses.fragment_count == 1
    possible = probability > p.UNLIKELY_HYPOTHESIS
    offered = single | (possible & (membership @ locked[single] == 0))
    contested = membership @ ((offered & possible) @ membership > 1) > 0
    fixed = offered & (probability > p.LIKELY_HYPOTHESIS) & ~contested
    offered &= ~hypotheses.overlapping(fixed)
    event, slot = events.cover
    cover = sparse.csc_array((np.ones(len(event)), (slot, event)))[:, : events.bounds[2]]
    detection_gain = hypotheses.fragment_count * probability
    link_gain = p.LINK_WEIGHT * (
        expit(np.append(scores.odds["moves"], scores.odds["divisions"])) - p.LINK_COST
    )
    cells = np.flatnonzero(offered)
    links = np.flatnonzero((link_gain > 0) & (np.tile(~offered & ~fixed, 2) @ cover == 0))

    # A fragment is in one chosen candidate, and only such a one has a way in and a way out.
    used = sparse.eye_array(len(hypotheses), format="csc")[:, cells]
    matrix = sparse.block_array(
        [[membership[cells].T, None], [-sparse.vstack([used, used]), cover[:, links]]]
    )
    limits = np.concatenate([np.ones(membership.shape[1]), fixed, fixed])
    arrival = hypotheses.frame[np.append(events.moves[1], events.divisions[1])]
    time = np.append(2 * hypotheses.frame[cells], 2 * arrival[links] + 1)
    chosen, gap = solve_packing(
        np.append(detection_gain[cells], link_gain[links]), matrix, limits, time, seconds
    )
    fixed[cells[chosen[: len(cells)]]] = True
    fixed |= single & ~hypotheses.overlapping(fixed)
    return np.flatnonzero(fixed), gap / max(detection_gain[fixed].sum(), 1)
