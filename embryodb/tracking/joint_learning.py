"""Train the classifiers of overlapping candidates, by matching candidates to true masks. Needs torch."""

from collections.abc import Sequence

import numpy as np

from embryodb.core.lineage import Ints
from embryodb.tracking.descent import Pace, classifier
from embryodb.tracking.fragments import Fragments
from embryodb.tracking.guess import Guess
from embryodb.tracking.joint import TURNS, Verdicts
from embryodb.tracking.model import Round, forward

LAYERS = (32, 16, 1)


def learn_joint(movies: Sequence[tuple[Fragments, Ints, Ints]], start: Round, pace: Pace) -> Round:
    """Each movie comes with the true object that each candidate is, or -1, and each true object's parent."""
    verdicts, networks = [Verdicts(fragments) for fragments, _, _ in movies], dict(start)
    for kind, turn in TURNS:
        name = f"{kind}{turn}"
        samples = [
            (
                one.describe(kind),
                (labels := _labels(one, kind, *movie[1:]))[:, None],
                np.ones((len(labels), 1)),
            )
            for one, movie in zip(verdicts, movies, strict=True)
        ]
        networks |= classifier(name, samples, LAYERS, networks, pace)
        for one, (described, _, _) in zip(verdicts, samples, strict=True):
            one.record(kind, turn, forward(networks[name], described)[:, 0])
    return networks


def _labels(verdicts: Verdicts, kind: str, match: Ints, parent: Ints) -> np.ndarray:
    if kind == "candidates":
        return match >= 0
    source, *targets = match[verdicts.events.moves if kind == "moves" else verdicts.events.divisions]
    linked = [(target >= 0) & (parent[target] == source) for target in targets]
    return (
        np.all(linked, axis=0)
        & (source >= 0)
        & (Guess(parent, np.ones(len(parent))).successors[source] == len(targets))
    )
