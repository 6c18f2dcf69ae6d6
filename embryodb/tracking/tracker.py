"""Track a movie: rounds that each judge every event in the light of the last round's lineage, then one choice."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from embryodb.core.lineage import Floats, Ints
from embryodb.tracking.candidates import propose_links
from embryodb.tracking.context import Context
from embryodb.tracking.drift import steadied
from embryodb.tracking.evidence import Evidence, Traits
from embryodb.tracking.known import Known
from embryodb.tracking.model import Model, shipped_model
from embryodb.tracking.motion import first_guess
from embryodb.tracking.movie import Movie
from embryodb.tracking.scoring import probabilities, score_events, shortlist
from embryodb.tracking.solving import solve

MOST_ROUNDS = 8
CAUTION = 1.3  # on movies that the networks have not seen, their log odds are too large by this factor
CALM = 2e-4  # rounds stop when no larger share of links changes


@dataclass(frozen=True)
class Settings:
    gap: int = 2  # the most steps in a row that a nucleus may be missing from
    shortest: float | None = None  # cell cycle, in usual intervals
    seconds: float = 30  # for each integer program


@dataclass(frozen=True)
class Tracks:
    parent: Ints
    probability: Floats  # of the link from the parent
    gap: float  # of the integer programs


def find_tracks(
    movie: Movie,
    traits: Traits | None = None,
    known: Known | None = None,
    model: Model | None = None,
    settings: Settings | None = None,
) -> Tracks:
    known, model, settings = (
        known or Known.nothing(len(movie)),
        model or shipped_model(),
        settings or Settings(),
    )
    movie = steadied(movie)
    guess, evidence = known.imposed(first_guess(movie)), Evidence(traits, movie.step) if traits else None
    for number in range(MOST_ROUNDS):
        networks = model.rounds[min(number, len(model.rounds) - 1)]
        context = Context(movie, guess)
        events = shortlist(context, propose_links(context, settings.gap), networks).including(known.pins)
        score = np.where(known.allows(events), score_events(context, events, networks).clip(-40, 40), -np.inf)
        probability = probabilities(events, score)
        if evidence:
            probability = probabilities(events, score + evidence.weigh(context, events, probability))
        guess = known.imposed(events.guess(probability))
        if number >= len(model.rounds) - 1 and (guess.parent != context.guess.parent).mean() <= CALM:
            break
    solution = solve(movie, events, probability, known, settings.shortest, settings.seconds)
    parent = np.where(known.parent >= 0, known.parent, events.parents(solution.chosen))
    support = expit(logit(events.support(probability, parent)) / CAUTION)
    return Tracks(parent, np.where(known.parent >= 0, 1, support), solution.gap)
