"""Train the networks of each round on true lineages, through belief propagation. Needs torch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, repeat
from typing import Self

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from embryodb.core.arrays import Flags, Ints
from embryodb.core.forest import child_counts
from embryodb.core.graphs import components
from embryodb.core.training import AdamW, Schedule, train
from embryodb.tracking import features
from embryodb.tracking import parameters as p
from embryodb.tracking.candidates import Events, candidate_events, candidate_links, doubtful_slots
from embryodb.tracking.features import Context
from embryodb.tracking.graph import Detections, LinkEstimate
from embryodb.tracking.inference import belief_propagation, marginals, network_scores
from embryodb.tracking.model import Network, Networks, forward
from embryodb.tracking.motion import correct_drift, initial_links

SCORED = ("moves", "divisions", "nuclei")


@dataclass(frozen=True)
class OptimiserSettings:
    rng: np.random.Generator
    epochs: int
    rate: float


@dataclass(frozen=True)
class TrainingExample:
    nuclei: Detections
    truth: LinkEstimate
    labelled: Flags  # whether each nucleus's parent, or its lack of one, is true and not estimated

    @classmethod
    def of(cls, nuclei: Detections, parent: Ints, labelled: Flags | None = None) -> Self:
        """Without the links that no event holds: those over long gaps, and to three daughters or more."""
        held = (child_counts(parent)[parent] <= 2) & (
            nuclei.frame - nuclei.frame[parent] <= p.TRAINING_GAP + 1
        )
        labelled = np.ones(len(nuclei), bool) if labelled is None else labelled
        return cls(correct_drift(nuclei), LinkEstimate.certain(np.where(held, parent, -1)), labelled)


@dataclass(frozen=True)
class _Batch:
    """Events that share no slot with any outside."""

    features: dict[str, torch.Tensor]  # by network
    outputs: torch.Tensor  # where starts, ends and false detections are in the flattened outputs for nuclei
    event: torch.Tensor
    slot: torch.Tensor
    slots: int
    labels: torch.Tensor
    weight: torch.Tensor


def train_rounds(
    examples: Sequence[TrainingExample], start: Sequence[Networks], settings: OptimiserSettings
) -> Iterator[Networks]:
    """Yield each round's networks. They begin as those of `start`, or else as the previous round's."""
    estimates, rng = [initial_links(example.nuclei) for example in examples], settings.rng
    networks: Networks = {}
    for number in range(p.ROUNDS):
        networks = dict(start[number] if number < len(start) else networks)
        contexts = [Context(one.nuclei, links) for one, links in zip(examples, estimates, strict=True)]
        doubtful = [doubtful_slots(context, p.SURE if number else p.SURE_AT_FIRST) for context in contexts]
        links = list(map(candidate_links, contexts, repeat(p.TRAINING_GAP), doubtful))
        samples = [_sample_links(*case, rng) for case in zip(examples, contexts, links, strict=True)]
        quick = replace(settings, epochs=4, rate=2 * settings.rate)
        networks |= train_classifier("links", samples, p.LAYERS["links"], networks, quick)
        events = list(map(candidate_events, contexts, links, repeat(networks)))
        batches = [
            one for case in zip(examples, contexts, events, strict=True) for one in _batches(*case, rng)
        ]
        networks |= _train_scores(batches, networks, settings)
        del batches, links, samples
        estimates = [
            some.estimate(marginals(some, network_scores(context, some, networks)), context.links)
            for context, some in zip(contexts, events, strict=True)
        ]
        yield networks


def _sample_links(
    example: TrainingExample, context: Context, links: Ints, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """An importance sample of links, rich in hard ones: features, whether each is a move or a birth, and weights."""
    (source, target), competition = links, features.competition(context, links)
    true, estimated = example.truth.parent[target] == source, context.links.parent[target] == source
    birth = true & example.truth.newborn[target]
    settled = context.settled_in[target] & context.settled_out[source]
    easy = (true == estimated) & ~birth & (settled | true)
    chance = np.where(easy, 0, np.where(true | estimated, 1, np.exp(-1 - competition[3] - competition[5])))
    chance = chance.clip(p.EASY_SHARE / 2) * example.labelled[target]
    kept = rng.random(len(source)) < chance
    inputs = features.of_links(context, *links[:, kept], *competition[:, kept])
    return inputs, np.column_stack([true & ~birth, birth])[kept], 1 / chance[kept, None]


def _batches(
    example: TrainingExample, context: Context, events: Events, rng: np.random.Generator
) -> Iterator[_Batch]:
    events, count, frame = events.including(example.truth), events.nuclei, context.nuclei.frame
    (event, slot), labels = events.cover, events.indicator(example.truth)
    part = components(len(events) + 2 * count, event, len(events) + slot)[: len(events)]
    parts = part.max() + 1
    labelled = (
        np.bincount(event, np.append(example.labelled, np.full(count, example.labelled.all()))[slot]) > 0
    )

    # A component is easy if it holds no division and the last round was sure of it, and right.
    unsettled = np.append(~context.settled_in & (frame > 0), ~context.settled_out & (frame < frame[-1]))
    hard = (np.bincount(event, unsettled[slot]) > 0) | (labels != events.indicator(context.links))
    size = np.bincount(part, minlength=parts)
    chance = np.where(np.bincount(part, hard & labelled, parts) > 0, 1, (p.EASY_SHARE * size / 3).clip(max=1))
    size *= (rng.random(parts) < chance) & (size > 1) & (np.bincount(part, labelled, parts) > 0)
    order, batch = rng.permutation(parts), np.empty(parts, np.int64)
    capacity = size.sum() // max(round(size.sum() / p.BATCH_EVENTS), 1) + 1
    batch[order] = (np.cumsum(size[order]) - size[order]) // capacity
    batch = np.where(size > 0, batch, -1)[part]

    for number in np.unique(batch[batch >= 0]):
        inside = batch == number
        moves, divisions, starts, ends, false = events.by_kind(inside)
        unlinked = [np.flatnonzero(starts), np.flatnonzero(ends), events.false[false]]
        nuclei, row = np.unique(np.concatenate(unlinked), return_inverse=True)
        slots, local = np.unique(slot[inside[event]], return_inverse=True)
        inputs = (
            features.of_moves(context, *events.moves[:, moves]),
            features.of_divisions(context, *events.divisions[:, divisions]),
            features.of_nuclei(context, nuclei),
        )
        yield _Batch(
            {name: torch.from_numpy(one).half() for name, one in zip(SCORED, inputs, strict=True)},
            torch.from_numpy(3 * row + np.repeat(np.arange(3), [len(one) for one in unlinked])),
            torch.from_numpy((np.cumsum(inside) - 1)[event[inside[event]]]),
            torch.from_numpy(local),
            len(slots),
            torch.from_numpy(labels[inside]),
            torch.from_numpy(labelled[inside] / chance[part[inside]]),
        )


def _train_scores(batches: list[_Batch], start: Networks, settings: OptimiserSettings) -> Networks:
    def total(index: torch.Tensor, values: torch.Tensor, count: int) -> torch.Tensor:
        return values.new_zeros(count).scatter_add(0, index, values)

    def loss(networks: Networks, number: int) -> torch.Tensor:
        batch = batches[number]
        moves, divisions, nuclei = (
            forward(networks[one], batch.features[one].float()).ravel() for one in SCORED
        )
        score = torch.cat([moves, divisions, nuclei[batch.outputs]]).double()
        odds = belief_propagation(score, batch.event, batch.slot, batch.slots, total, torch)
        return cross_entropy(odds, batch.labels.double(), batch.weight, reduction="sum") / p.BATCH_EVENTS

    samples = {name: torch.cat([one.features[name][::16] for one in batches]).float() for name in SCORED}
    return train_networks(loss, len(batches), samples, p.LAYERS, start, settings)


def train_classifier(
    name: str,
    samples: Sequence[Sequence[np.ndarray]],
    layers: Sequence[int],
    start: Networks,
    settings: OptimiserSettings,
) -> Networks:
    """A network that gives log odds, from each movie's rows of features, of labels and of weights."""
    inputs, labels, weight = (
        torch.from_numpy(np.concatenate(part, dtype=np.float32)).contiguous()
        for part in zip(*samples, strict=True)
    )
    batches = torch.from_numpy(settings.rng.permutation(len(labels))).split(p.BATCH_ROWS)

    def loss(networks: Networks, number: int) -> torch.Tensor:
        rows = batches[number]
        return cross_entropy(forward(networks[name], inputs[rows]), labels[rows], weight[rows])

    sample = {name: inputs[:: 1 + len(labels) // 50_000]}
    return train_networks(loss, len(batches) if len(labels) else 0, sample, {name: layers}, start, settings)


def train_networks(
    loss: Callable[[Networks, int], torch.Tensor],
    batches: int,
    samples: Mapping[str, torch.Tensor],
    layers: Mapping[str, Sequence[int]],
    start: Networks,
    settings: OptimiserSettings,
) -> Networks:
    """Train a change to each network, which sees standardised features, so that weights decay towards the start.

    Args:
        loss: Of some networks, on one of the `batches`.
        samples: Of each network's features.
        layers: The widths of a network that has no start.
    """
    means = {name: one.mean(0).nan_to_num() for name, one in samples.items()}
    sds = {name: (one - means[name]).square().mean(0).sqrt() for name, one in samples.items()}
    # A feature that is constant here keeps its start's weights: Adam would blow its rounding errors up into others.
    scales = {
        name: torch.where((sd < p.CONSTANT_SD) & (name in start), torch.inf, sd + p.SD_FLOOR)
        for name, sd in sds.items()
    }
    bases = {name: list(map(torch.from_numpy, start[name])) for name in samples if name in start}
    changes = {
        name: list(map(torch.zeros_like, bases[name]))
        if name in bases
        else _random_network([len(means[name]), *layers[name]], settings.rng)
        for name in samples
    }

    def current() -> Networks:
        found = {}
        for name, (weights, biases, *rest) in changes.items():
            first = weights / scales[name][:, None]
            change = [first, biases - means[name] @ first, *rest]
            found[name] = list(map(torch.add, change, bases[name])) if name in bases else change
        return found

    tensors = [one.requires_grad_() for network in changes.values() for one in network]
    epochs = max(settings.epochs, p.FEWEST_STEPS // max(batches, 1))
    order = np.concatenate([settings.rng.permutation(batches) for _ in range(epochs)])
    optimiser = AdamW(tensors, p.MAX_GRADIENT_NORM, p.WEIGHT_DECAY)
    schedule, doing = Schedule(len(order), settings.rate), f"Training on {', '.join(samples)}"
    train(lambda step: loss(current(), order[step - 1]), optimiser, schedule, doing)
    return {name: [one.detach().numpy() for one in network] for name, network in current().items()}


def _random_network(widths: Sequence[int], rng: np.random.Generator) -> Network:
    layers = [(rng.normal(0, 1 / np.sqrt(a), (a, b)), np.zeros(b)) for a, b in pairwise(widths)]
    return [torch.from_numpy(one).float() for layer in layers for one in layer]
