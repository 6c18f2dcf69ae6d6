"""Train the networks of each round on known lineages, through belief propagation. Needs torch."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch.nn.functional import binary_cross_entropy_with_logits

from embryodb.lineage.model import Floats, Ints
from embryodb.tracking import features
from embryodb.tracking.beliefs import believe
from embryodb.tracking.candidates import propose_links
from embryodb.tracking.context import Context
from embryodb.tracking.events import Events
from embryodb.tracking.guess import Guess
from embryodb.tracking.model import Network, Round, forward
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
    complete: bool = True  # whether a missing link is known to be missing
    weight: float = 1.0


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


def learn(
    lessons: Sequence[Lesson],
    start: Sequence[Round] = (),
    *,
    epochs: int = 10,
    rate: float = 3e-3,
    seed: int = 0,
) -> Iterator[Round]:
    """Yield each round's networks. They begin as those of `start`, or else as the previous round's."""
    rng = np.random.default_rng(seed)
    guesses = [first_guess(lesson.movie) for lesson in lessons]
    networks: Round = {}
    for number in range(ROUNDS):
        networks = dict(start[number] if number < len(start) else networks)
        contexts = [Context(lesson.movie, guess) for lesson, guess in zip(lessons, guesses, strict=True)]
        links = [propose_links(context, GAP) for context in contexts]
        networks |= _learn_links(
            list(map(_links, lessons, contexts, links, [rng] * len(links))), networks, rate, rng
        )
        events = [shortlist(context, some, networks) for context, some in zip(contexts, links, strict=True)]
        batches = [
            batch for case in zip(lessons, contexts, events, strict=True) for batch in _batches(*case, rng)
        ]
        networks |= _learn_scores(batches, networks, epochs, rate, rng)
        del batches, links
        guesses = [
            some.guess(probabilities(some, score_events(context, some, networks)))
            for context, some in zip(contexts, events, strict=True)
        ]
        logging.getLogger("embryodb").info("Trained round %d of %d.", number + 1, ROUNDS)
        yield networks


def _links(
    lesson: Lesson, context: Context, links: Ints, rng: np.random.Generator
) -> tuple[Floats, Floats, Floats]:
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
    chance = chance.clip(EASY_SHARE / 2) * (lesson.complete | (truth.parent[target] >= 0))
    kept = rng.random(len(source)) < chance
    labels = np.column_stack([real & ~truth.born[target], real & truth.born[target]])[kept]
    described = features.of_links(context, *links[:, kept], *rivalry[:, kept])
    return described, labels.astype(np.float32), (lesson.weight / chance[kept, None]).astype(np.float32)


def _learn_links(
    samples: list[tuple[Floats, Floats, Floats]], start: Round, rate: float, rng: np.random.Generator
) -> Round:
    described, labels, weight = (
        torch.from_numpy(np.concatenate(part)) for part in zip(*samples, strict=True)
    )
    pieces = torch.from_numpy(rng.permutation(len(labels))).split(1024)

    def loss(networks: Round, piece: int) -> torch.Tensor:
        rows = pieces[piece]
        return binary_cross_entropy_with_logits(
            forward(networks["links"], described[rows]), labels[rows], weight[rows]
        )

    return _descend(
        loss, len(pieces), {"links": described[:: 1 + len(labels) // 50_000]}, start, 4, 2 * rate, rng
    )


def _batches(lesson: Lesson, context: Context, events: Events, rng: np.random.Generator) -> Iterator[Batch]:
    truth, count = lesson.truth, events.nuclei
    events = events.including(truth)
    (event, slot), happens = events.cover, events.happen(truth)
    graph = coo_array(
        (np.ones(len(event), bool), (event, len(events) + slot)), (len(events) + 2 * count,) * 2
    )
    parts, part = connected_components(graph, directed=False)
    part = part[: len(events)]
    known = np.ones(len(events), bool)
    if not lesson.complete:
        known = np.bincount(event, np.append(truth.parent >= 0, truth.successors > 0)[slot]) > 0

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
            torch.from_numpy(lesson.weight * known[inside] / chance[part[inside]]),
        )


def _learn_scores(
    batches: list[Batch], start: Round, epochs: int, rate: float, rng: np.random.Generator
) -> Round:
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
    return _descend(loss, len(batches), samples, start, epochs, rate, rng)


def _total(index: torch.Tensor, values: torch.Tensor, count: int) -> torch.Tensor:
    return values.new_zeros(count).scatter_add(0, index, values)


def _descend(
    loss: Callable[[Round, int], torch.Tensor],
    pieces: int,
    samples: dict[str, torch.Tensor],
    start: Round,
    epochs: int,
    rate: float,
    rng: np.random.Generator,
) -> Round:
    """Adam on a change to each network's start, whose first layer sees standardised features."""
    centres = {name: one.mean(0).nan_to_num() for name, one in samples.items()}
    scales = {
        name: (one - centres[name]).square().mean(0).sqrt().nan_to_num() + 0.2
        for name, one in samples.items()
    }
    bases = {name: [torch.from_numpy(one) for one in start[name]] for name in samples if name in start}
    changes = {
        name: [torch.zeros_like(one) for one in bases[name]]
        if name in bases
        else _fresh(name, len(centres[name]), rng)
        for name in samples
    }

    def current() -> Round:
        found = {}
        for name, (weights, biases, *rest) in changes.items():
            first = weights / scales[name][:, None]
            layers = [first, biases - centres[name] @ first, *rest]
            found[name] = list(map(torch.add, layers, bases[name])) if name in bases else layers
        return found

    tensors = [one.requires_grad_() for network in changes.values() for one in network]
    optimiser = torch.optim.AdamW(tensors, rate, weight_decay=0.05, fused=True)
    order = np.concatenate([rng.permutation(pieces) for _ in range(epochs)])
    for done, piece in enumerate(order):
        optimiser.param_groups[0]["lr"] = rate * min((done + 1) / 30, 1) * (1 - done / len(order))
        optimiser.zero_grad()
        loss(current(), piece).backward()
        torch.nn.utils.clip_grad_norm_(tensors, 0.3, foreach=True)
        optimiser.step()
    return {name: [one.detach().numpy() for one in network] for name, network in current().items()}


def _fresh(name: str, inputs: int, rng: np.random.Generator) -> Network:
    sizes = (inputs, *LAYERS[name])
    layers = [(rng.normal(0, a**-0.5, (a, b)), np.zeros(b)) for a, b in zip(sizes, sizes[1:], strict=False)]
    return [torch.from_numpy(one).float() for layer in layers for one in layer]
