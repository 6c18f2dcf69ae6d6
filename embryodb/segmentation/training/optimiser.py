"""Optimisation: Muon (Jordan et al., 2024) for convolutions and Adam for the rest, over random crops."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from embryodb.core import training
from embryodb.core.devices import gpu
from embryodb.core.parallel import stream
from embryodb.segmentation import parameters as p
from embryodb.segmentation.network import Network, fast_type, laid_out
from embryodb.segmentation.training.augmentation import Example, draw_crops
from embryodb.segmentation.training.losses import Targets, loss, targets_of

NEWTON_SCHULZ = 3.4445, -4.775, 2.0315  # the coefficients of x, x³ and x⁵, from Jordan et al.
EPSILON = 1e-8
MOST_FEEDERS = 6  # threads that draw crops and their targets ahead of the steps


class Optimiser:
    def __init__(self, network: nn.Module) -> None:
        self.weights = dict(network.named_parameters())
        self.state = {f"mean.{name}": torch.zeros_like(one) for name, one in self.weights.items()}
        self.state |= {
            f"square.{name}": torch.zeros_like(one) for name, one in self.weights.items() if one.ndim < 3
        }

    @torch.no_grad()
    def step(self, rate: float, number: int) -> None:
        """Use up the gradients of the step with this number, from 1."""
        nn.utils.clip_grad_norm_(self.weights.values(), p.GRADIENT_NORM)
        for name, weight in self.weights.items():
            gradient, weight.grad = weight.grad, None
            assert gradient is not None
            mean = self.state[f"mean.{name}"].lerp_(gradient, 1 - p.MOMENTUM)
            if weight.ndim < 3:
                square = self.state[f"square.{name}"].lerp_(gradient.square(), 1 - p.SQUARE_MOMENTUM)
                unbiased = square / (1 - p.SQUARE_MOMENTUM**number)
                weight.addcdiv_(mean, unbiased.sqrt_().add_(EPSILON), value=-rate)
            else:
                ahead = gradient.lerp_(mean, p.MOMENTUM).movedim(1, -1)
                update = _orthogonal(ahead.flatten(1)).reshape(ahead.shape).movedim(-1, 1)
                size = p.MUON_STEP * max(len(weight), weight[0].numel()) ** 0.5
                weight.mul_(1 - rate * p.WEIGHT_DECAY).add_(update, alpha=-rate * size)


def _orthogonal(matrix: Tensor) -> Tensor:
    """Bring the singular values near 1, by a Newton-Schulz iteration."""
    matrix = (matrix / (matrix.norm() + 1e-12)).to(fast_type(matrix.device))
    linear, cubic, quintic = NEWTON_SCHULZ
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear
        )
    return matrix


@dataclass(frozen=True)
class Schedule:
    steps: int
    crop: tuple[int, int, int]
    batch: int
    stretch: float = 0.12  # see `draw_crops`
    rate: float = 4e-3
    seed: int = 0
    wide: tuple[int, int, int] | None = None  # the crop while settling, with fewer in a batch

    def settling(self, step: int) -> bool:
        """Whether batch norms are fixed, so that the weights fit the network as it will be used."""
        return step > max((1 - p.SETTLING) * self.steps, 100)

    def batch_at(self, step: int) -> tuple[int, tuple[int, int, int]]:
        """The number of crops and their shape."""
        crop = self.wide if self.wide and self.settling(step) else self.crop
        return max(round(self.batch * math.prod(self.crop) / math.prod(crop)), 1), crop


def fit(
    network: Network, examples: Sequence[Example], schedule: Schedule, checkpoint: Path | None = None
) -> Iterator[tuple[int, float]]:
    """Train in place, giving each step's number and loss. A checkpoint that exists is carried on from.

    A step's crops depend on its number alone, so a resumed run ends as an unbroken one would.
    """
    design, device = network.design, gpu() or torch.device("cpu")
    network._apply(lambda tensor: laid_out(tensor.to(device)))
    optimiser, precision = Optimiser(network), fast_type(device)
    saved = training.Checkpoint(checkpoint, network.state_dict() | optimiser.state) if checkpoint else None
    done = saved.restore() if saved else 0

    def batch(step: int) -> tuple[np.ndarray, Targets]:
        rng = np.random.default_rng([schedule.seed, step])
        pixels, labels = draw_crops(examples, *schedule.batch_at(step), schedule.stretch, rng)
        return pixels, targets_of(labels, design, rng)

    def batch_loss(step: int) -> Tensor:
        pixels, targets = next(batches)
        network.train(not schedule.settling(step))
        with torch.autocast(device.type, torch.bfloat16) if precision == torch.bfloat16 else nullcontext():
            outputs = network(torch.from_numpy(pixels).to(device).squeeze(2))
        return loss(outputs, targets, design)

    rates = training.Schedule(schedule.steps, schedule.rate, decay=p.RATE_DECAY)
    with closing(stream(batch, range(done + 1, schedule.steps + 1), MOST_FEEDERS)) as batches:
        yield from training.training_steps(batch_loss, optimiser, rates, "Training", saved)
