"""Fit small networks by gradient descent. Needs torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from embryodb.core.lineage import Floats
from embryodb.tracking.model import Network, Round, forward

FEWEST_STEPS = 60


@dataclass(frozen=True)
class Pace:
    rng: np.random.Generator
    epochs: int
    rate: float


def descend(
    loss: Callable[[Round, int], torch.Tensor],
    pieces: int,
    samples: Mapping[str, torch.Tensor],
    layers: Mapping[str, Sequence[int]],
    start: Round,
    pace: Pace,
) -> Round:
    """Adam on a change to each network, which decays towards its start and sees standardised features.

    Args:
        loss: Of some networks, on one of the `pieces` of the data.
        samples: Of each network's features.
        layers: The widths of a network that has no start.
    """
    centres = {name: one.mean(0).nan_to_num() for name, one in samples.items()}
    spreads = {name: (one - centres[name]).square().mean(0).sqrt() for name, one in samples.items()}
    # A feature that is constant here keeps its start's weights: Adam would blow its rounding errors up into others.
    scales = {
        name: torch.where((one < 1e-4) & (name in start), torch.inf, one + 0.2)
        for name, one in spreads.items()
    }
    bases = {name: list(map(torch.from_numpy, start[name])) for name in samples if name in start}
    changes = {
        name: list(map(torch.zeros_like, bases[name]))
        if name in bases
        else _fresh([len(centres[name]), *layers[name]], pace.rng)
        for name in samples
    }

    def current() -> Round:
        found = {}
        for name, (weights, biases, *rest) in changes.items():
            first = weights / scales[name][:, None]
            change = [first, biases - centres[name] @ first, *rest]
            found[name] = list(map(torch.add, change, bases[name])) if name in bases else change
        return found

    tensors = [one.requires_grad_() for network in changes.values() for one in network]
    optimiser = torch.optim.AdamW(tensors, pace.rate, weight_decay=0.05, fused=True)
    epochs = max(pace.epochs, FEWEST_STEPS // max(pieces, 1))
    order = np.concatenate([pace.rng.permutation(pieces) for _ in range(epochs)])
    for done, piece in enumerate(order):
        optimiser.param_groups[0]["lr"] = pace.rate * min((done + 1) / 30, 1) * (1 - done / len(order))
        optimiser.zero_grad()
        loss(current(), piece).backward()
        torch.nn.utils.clip_grad_norm_(tensors, 0.3, foreach=True)
        optimiser.step()
    return {name: [one.detach().numpy() for one in network] for name, network in current().items()}


def classifier(
    name: str, samples: Sequence[Sequence[Floats]], layers: Sequence[int], start: Round, pace: Pace
) -> Round:
    """A network that gives log odds, from each movie's rows of features, of labels and of weights."""
    described, labels, weight = (
        torch.from_numpy(np.concatenate(part, dtype=np.float32)) for part in zip(*samples, strict=True)
    )
    pieces = torch.from_numpy(pace.rng.permutation(len(labels))).split(1024)

    def loss(networks: Round, piece: int) -> torch.Tensor:
        rows = pieces[piece]
        return binary_cross_entropy_with_logits(
            forward(networks[name], described[rows]), labels[rows], weight[rows]
        )

    sample = described[:: 1 + len(labels) // 50_000]
    return descend(loss, len(pieces) if len(labels) else 0, {name: sample}, {name: layers}, start, pace)


def _fresh(widths: Sequence[int], rng: np.random.Generator) -> Network:
    layers = [(rng.normal(0, a**-0.5, (a, b)), np.zeros(b)) for a, b in pairwise(widths)]
    return [torch.from_numpy(one).float() for layer in layers for one in layer]
