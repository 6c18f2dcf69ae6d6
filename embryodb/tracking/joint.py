"""Choose candidates and their links together, after Schiegg et al. (2015).

Detection and transition classifiers take turns: a candidate gains if it has a good past and future, and a
transition if its ends are good candidates. One integer program then picks both, under exclusion constraints.
"""

import numpy as np
from scipy import sparse
from scipy.special import expit

from embryodb.core.lineage import Floats, Ints
from embryodb.tracking.context import stacked
from embryodb.tracking.events import Events
from embryodb.tracking.fragments import Fragments, Surroundings
from embryodb.tracking.model import Round, forward
from embryodb.tracking.packing import pack
from embryodb.tracking.shapes import Shapes

# The classifiers in the order in which they are asked. The first sees one frame at a time.
TURNS = [
    ("candidates", 0),
    *((kind, turn) for turn in (1, 2, 3) for kind in ("moves", "divisions", "candidates")),
]
FAINTEST = -8.0  # the log odds below which a candidate or a transition counts for nothing
FAINT, SURE = 0.02, 0.8  # a sure candidate whose rivals are all faint is no variable
LINK_GAIN = 0.2  # beside that of a fragment in the right candidate


class Verdicts:
    """The log odds so far of a movie's `candidates`, and of the `moves` and `divisions` between them."""

    def __init__(self, fragments: Fragments) -> None:
        self.fragments, self.around = fragments, Surroundings(fragments, fragments.tiling(-fragments.members))
        self.events = Events(len(fragments), *(np.zeros(shape, np.int64) for shape in ((2, 0), (3, 0), 0)))
        self.odds = {"candidates": np.zeros(len(fragments)), "moves": np.zeros(0), "divisions": np.zeros(0)}

    def describe(self, kind: str) -> Floats:
        return {"candidates": self._candidates, "moves": self._moves, "divisions": self._divisions}[kind]()

    def record(self, kind: str, turn: int, odds: Floats) -> None:
        self.odds[kind] = odds.clip(FAINTEST, -FAINTEST)
        if kind == "candidates" and turn < 2:
            self.around = Surroundings(self.fragments, self.fragments.tiling(odds))
            self.events = self.around.events(odds)
            self.odds |= {
                kind: np.full(one.shape[1], FAINTEST)
                for kind, one in (("moves", self.events.moves), ("divisions", self.events.divisions))
            }

    def _candidates(self) -> Floats:
        fragments, around, shapes = self.fragments, self.around, self.fragments.shapes
        (source, target), (mother, one, other) = self.events.moves, self.events.divisions
        moves, divisions, count = self.odds["moves"], self.odds["divisions"], len(fragments)
        best = [
            _most(source, moves, count),
            _most(target, moves, count),
            _most(mother, divisions, count),
            np.maximum(_most(one, divisions, count), _most(other, divisions, count)),
        ]
        onward, back, own = (
            np.maximum(best[0], best[2]),
            np.maximum(best[1], best[3]),
            self.odds["candidates"],
        )
        size, hollow = (
            np.log(shapes.volume),
            np.log(np.linalg.det(shapes.covariance)) / 2 - np.log(shapes.volume),
        )
        looks = [size - around.size, shapes.elongation - around.elongation, hollow - np.median(hollow)]
        rivals = [
            rival
            for values in (own, onward, back, fragments.contact, -np.abs(looks[0]), -looks[2])
            for rival in _rivals(fragments, values)
        ]
        edges = fragments.step == 0, fragments.step == fragments.step[-1]
        kinds = fragments.members > 1, fragments.members > 2, shapes.position.shape[1] == 2
        return stacked(
            count, *looks, shapes.elongation, fragments.contact, *kinds, *edges, own, *best, *rivals
        )

    def _moves(self) -> Floats:
        source, target = self.events.moves
        fit = self._fit(source, self.fragments.shapes[target])
        return stacked(len(source), *fit, self.odds["candidates"][target], self.fragments.contact[target])

    def _divisions(self) -> Floats:
        mother, *daughters = self.events.divisions
        whole, a, b = (self.fragments.shapes[one] for one in self.events.divisions)
        apart = b.position - a.position
        return stacked(
            len(mother),
            *self._fit(mother, a + b),
            *np.sort(self.odds["candidates"][np.array(daughters)], axis=0),
            np.abs(np.log(a.volume / b.volume)),
            np.linalg.norm(apart, axis=1) / whole.radius,
            whole.across(apart),
            a.unlikeness(b),
        )

    def _fit(self, source: Ints, reached: Shapes) -> list[Floats]:
        left, stray = self.fragments.shapes[source], self.around.stray(source, reached)
        far, grew = np.linalg.norm(stray, axis=1), np.log(reached.volume / left.volume)
        sure = self.odds["candidates"][source] > 0
        growth = float(np.median(np.append(grew[sure & (far < left.radius / 2)], 0)))
        return [
            self.odds["candidates"][source],
            np.log(far / left.radius + 0.05),
            np.log(far / self.around.noise[source] + 0.3),
            np.log(left.distance(stray) + 0.1),
            grew.clip(-2, 2),
            np.log(np.abs(grew - growth) + 0.03),
            np.log(left.unlikeness(reached) + 0.03),
            reached.elongation - left.elongation,
            left.elongation,
            np.log(left.volume) - self.around.size[source],
            self.fragments.contact[source],
            *(np.full(len(source), one) for one in (left.position.shape[1] == 2, *self.around.fickleness)),
        ]


def _rivals(fragments: Fragments, values: Floats) -> list[Floats]:
    """The highest value of the overlapping candidates that have more fragments than each, and of the rest."""
    sizes = np.unique(fragments.members)[:, None]
    best = np.array([fragments.best_rival(values, alike) for alike in fragments.members == sizes])
    larger = sizes > fragments.members
    return [best.max(axis=0, where=which, initial=FAINTEST) for which in (larger, ~larger)]


def _most(group: Ints, values: Floats, groups: int) -> Floats:
    found = np.full(groups, FAINTEST)
    np.maximum.at(found, group, values.astype(float))
    return found


def judge(fragments: Fragments, networks: Round, turns: int = len(TURNS)) -> Verdicts:
    verdicts = Verdicts(fragments)
    for kind, turn in TURNS[:turns]:
        verdicts.record(kind, turn, forward(networks[f"{kind}{turn}"], verdicts.describe(kind))[:, 0])
    return verdicts


def choose_candidates(verdicts: Verdicts, whole: np.ndarray, seconds: float) -> tuple[Ints, float]:
    """The candidates that are one object each and hold every fragment, and the optimality gap.

    Args:
        whole: For each candidate, whether it must stay as it is. Only those of one fragment are heeded.
    """
    fragments, events, count = verdicts.fragments, verdicts.events, len(verdicts.fragments)
    likely = expit(verdicts.odds["candidates"])
    single = fragments.members == 1
    offered = single | ((likely > FAINT) & (fragments.holds @ whole[single] == 0))
    rivalled = fragments.holds @ ((offered & (likely > FAINT)) @ fragments.holds > 1) > 0
    settled = offered & (likely > SURE) & ~rivalled
    offered &= fragments.holds @ (settled @ fragments.holds) == 0
    event, slot = events.cover
    cover = sparse.csc_array((np.ones(len(event)), (slot, event)))[:, : events.bounds[2]]
    worth = expit(np.append(verdicts.odds["moves"], verdicts.odds["divisions"])) - 0.1
    cells = np.flatnonzero(offered)
    links = np.flatnonzero((worth > 0) & (np.tile(~offered & ~settled, 2) @ cover == 0))

    # A fragment is in one chosen candidate, and only such a one has a way in and a way out.
    used = sparse.eye_array(count, format="csc")[:, cells]
    matrix = sparse.block_array(
        [[fragments.holds[cells].T, None], [-sparse.vstack([used, used]), cover[:, links]]]
    )
    limits = np.concatenate([np.ones(fragments.holds.shape[1]), settled, settled])
    gain = np.append((fragments.members * likely)[cells], LINK_GAIN * worth[links])
    arrival = fragments.step[np.append(events.moves[1], events.divisions[1])]
    chosen, gap = pack(
        gain, matrix, limits, np.append(2 * fragments.step[cells], 2 * arrival[links] + 1), seconds
    )
    settled[cells[chosen[: len(cells)]]] = True
    settled |= single & (fragments.holds @ (settled @ fragments.holds) == 0)
    return np.flatnonzero(settled), gap / max((fragments.members * likely)[settled].sum(), 1)
