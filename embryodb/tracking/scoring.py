"""One round of tracking: from a tentative lineage to candidate events and their scores."""

from functools import partial

import numpy as np
from scipy.special import expit

from embryodb.core.lineage import Floats, Ints
from embryodb.tracking import features
from embryodb.tracking.beliefs import believe
from embryodb.tracking.candidates import propose_events
from embryodb.tracking.context import Context
from embryodb.tracking.events import Events
from embryodb.tracking.model import Round, apply


def shortlist(context: Context, links: Ints, networks: Round) -> Events:
    columns = [*links, *features.rivalry(context, links)]
    return propose_events(
        context, links, apply(networks["links"], partial(features.of_links, context), columns)
    )


def score_events(context: Context, events: Events, networks: Round) -> Floats:
    moves = apply(networks["moves"], partial(features.of_moves, context), list(events.moves))
    divisions = apply(networks["divisions"], partial(features.of_divisions, context), list(events.divisions))
    start, end, lone = apply(
        networks["nuclei"], partial(features.of_nuclei, context), [np.arange(events.nuclei)]
    ).T
    return np.concatenate([moves[:, 0], divisions[:, 0], start, end, lone[events.lone]], dtype=np.float64)


def probabilities(events: Events, score: Floats) -> Floats:
    return expit(believe(score, *events.cover, 2 * events.nuclei))
