"""Train the networks of each round on known lineages, through belief propagation. Needs torch."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from embryodb.core.graphs import components
from embryodb.core.lineage import Ints
from embryodb.tracking import features
from embryodb.tracking.beliefs import believe
from embryodb.tracking.candidates import propose_links
from embryodb.tracking.context import Context
from embryodb.tracking.descent import Pace, classifier, descend
from embryodb.tracking.drift import steadied
from embryodb.tracking.events import Events
from embryodb.tracking.guess import Guess
from embryodb.tracking.model import Round, forward
from embryodb.tracking.motion import first_guess
from embryodb.tracking.movie import Movie
from embryodb.tracking.scoring import probabilities, score_events, shortlist

ROUNDS, GAP = 4, 2
LAYERS = {"links": (32, 16, 2), "moves": (64, 32, 1), "divisions": (96, 32, 1), "nuclei": (32, 16, 3)}
SCORED = ("moves", "divisions", "nuclei")
BATCH = 3000  # events
EASY_SHARE = 0.04  # of the cases that are beyond doubt, the share that is learnt from


@dataclass(frozen=True)
class Lesson:
    movie: Movie
    truth: Guess
    sure: np.ndarray  # whether each nucleus's parent, or its lack of one, is known and not guessed

    @classmethod
    def of(cls, movie: Movie, parent: Ints, sure: np.ndarray | None = None) -> "Lesson":
        """Without the links that no event holds: those over long gaps, and to three daughters or more."""
        held = (np.bincount(parent + 1)[parent + 1] <= 2) & (movie.step - movie.step[parent] <= GAP + 1)
        truth = Guess(np.where(held, parent, -1), np.ones(len(movie), np.float32))
        return cls(steadied(movie), truth, np.ones(len(movie), bool) if sure is None else sure)


@dataclass(frozen=True)
class Batch:
    """Events that share no slot with any outside."""

    described: dict[str, torch.Tensor]  # features, by network
    outputs: torch.Tensor  # where the starts, ends and lone ones are in the flattened outputs for nuclei
    event: torch.Tensor
    slot: torch.Tensor
    slots: int
    happens: torch.Tensor
    weight: torch.Tensor


def learn(lessons: Sequence[Lesson], start: Sequence[Round], pace: Pace) -> Iterator[Round]:
    """Yield each round's networks. They begin as those of `start`, or else as the previous round's."""
    guesses = [first_guess(lesson.movie) for lesson in lessons]
    networks: Round = {}
    for number in range(ROUNDS):
        networks = dict(start[number] if number < len(start) else networks)
        contexts = [Context(lesson.movie, guess) for lesson, guess in zip(lessons, guesses, strict=True)]
        links = [propose_links(context, GAP) for context in contexts]
        samples = [_links(*case, pace.rng) for case in zip(lessons, contexts, links, strict=True)]
        networks |= classifier(
            "links", samples, LAYERS["links"], networks, replace(pace, epochs=4, rate=2 * pace.rate)
        )
        events = [shortlist(context, some, networks) for context, some in zip(contexts, links, strict=True)]
        batches = [
            one for case in zip(lessons, contexts, events, strict=True) for one in _batches(*case, pace.rng)
        ]
        networks |= _learn_scores(batches, networks, pace)
        del batches, links, samples
        guesses = [
            some.guess(probabilities(some, score_events(context, some, networks)))
            for context, some in zip(contexts, events, strict=True)
        ]
        logging.getLogger("embryodb").info("Trained round %d of %d.", number + 1, ROUNDS)
        yield networks


def _links(lesson: Lesson, context: Context, links: Ints, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """A sample of links, rich in hard ones: their features, whether each is a move or a birth, and weights."""
    (source, target), truth, rivalry = links, lesson.truth, features.rivalry(context, links)
    real = truth.parent[target] == source
    guessed = context.guess.parent[target] == source
    easy = (
        (real == guessed)
        & ~(real & truth.born[target])
        & ((context.steady[target] & context.leads[source]) | real)
    )
    chance = np.where(easy, EASY_SHARE / 2, np.where(real | guessed, 1, np.exp(-1 - rivalry[3] - rivalry[5])))
    chance = chance.clip(EASY_SHARE / 2) * lesson.sure[target]
    kept = rng.random(len(source)) < chance
    labels = np.column_stack([real & ~truth.born[target], real & truth.born[target]])[kept]
    described = features.of_links(context, *links[:, kept], *rivalry[:, kept])
    return described, labels, 1 / chance[kept, None]


def _batches(lesson: Lesson, context: Context, events: Events, rng: np.random.Generator) -> Iterator[Batch]:
    truth, count = lesson.truth, events.nuclei
    events = events.including(truth)
    (event, slot), happens = events.cover, events.happen(truth)
    part = components(len(events) + 2 * count, event, len(events) + slot)[: len(events)]
    parts = part.max() + 1
    known = np.bincount(event, np.append(lesson.sure, np.full(count, lesson.sure.all()))[slot]) > 0

    # A part is easy if it holds no division and the last round was sure of it, and right.
    doubt = np.append(
        ~context.steady & (context.movie.step > 0),
        ~context.leads & (context.movie.step < context.movie.steps - 1),
    )
    hard = (np.bincount(event, doubt[slot]) > 0) | (happens != events.happen(context.guess))
    size = np.bincount(part, minlength=parts)
    chance = np.where(np.bincount(part, hard & known, parts) > 0, 1, (EASY_SHARE * size / 3).clip(max=1))
    size *= (rng.random(parts) < chance) & (size > 1) & (np.bincount(part, known, parts) > 0)
    order = rng.permutation(parts)
    batch = np.empty(parts, np.int64)
    batch[order] = (np.cumsum(size[order]) - size[order]) // (
        size.sum() // max(round(size.sum() / BATCH), 1) + 1
    )
    batch = np.where(size > 0, batch, -1)[part]

    for number in np.unique(batch[batch >= 0]):
        inside = batch == number
        moves, divisions, starts, ends, lone = np.split(inside, events.bounds[1:-1])
        asked = [np.flatnonzero(starts), np.flatnonzero(ends), events.lone[lone]]
        nuclei, row = np.unique(np.concatenate(asked), return_inverse=True)
        slots, local = np.unique(slot[inside[event]], return_inverse=True)
        described = (
            features.of_moves(context, *events.moves[:, moves]),
            features.of_divisions(context, *events.divisions[:, divisions]),
            features.of_nuclei(context, nuclei),
        )
        yield Batch(
            {name: torch.from_numpy(one).half() for name, one in zip(SCORED, described, strict=True)},
            torch.from_numpy(3 * row + np.repeat(np.arange(3), [len(one) for one in asked])),
            torch.from_numpy((np.cumsum(inside) - 1)[event[inside[event]]]),
            torch.from_numpy(local),
            len(slots),
            torch.from_numpy(happens[inside]),
            torch.from_numpy(known[inside] / chance[part[inside]]),
        )


def _learn_scores(batches: list[Batch], start: Round, pace: Pace) -> Round:
    def loss(networks: Round, piece: int) -> torch.Tensor:
        batch = batches[piece]
        moves, divisions, nuclei = (
            forward(networks[name], batch.described[name].float()).ravel() for name in SCORED
        )
        score = torch.cat([moves, divisions, nuclei[batch.outputs]]).double()
        odds = believe(score, batch.event, batch.slot, batch.slots, _total, torch)
        return (
            binary_cross_entropy_with_logits(odds, batch.happens.double(), batch.weight, reduction="sum")
            / BATCH
        )

    samples = {name: torch.cat([one.described[name][::16] for one in batches]).float() for name in SCORED}
    return descend(loss, len(batches), samples, LAYERS, start, pace)


def _total(index: torch.Tensor, values: torch.Tensor, count: int) -> torch.Tensor:
    return values.new_zeros(count).scatter_add(0, index, values)
