"""The one training loop, for every head."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from embryodb.segmentation.learning.crops import Example, draw_crops
from embryodb.segmentation.learning.losses import loss
from embryodb.segmentation.learning.optimiser import Optimiser
from embryodb.segmentation.network import LAYOUTS, Network, best_device, fast_type

SAVE_EVERY = 200
SETTLING = 0.25  # the last share of the steps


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
        return step > max((1 - SETTLING) * self.steps, 100)

    def batch_at(self, step: int) -> tuple[int, tuple[int, int, int]]:
        """The number of crops and their shape."""
        crop = self.wide if self.wide and self.settling(step) else self.crop
        return max(round(self.batch * math.prod(self.crop) / math.prod(crop)), 1), crop

    def rate_at(self, step: int) -> float:
        """A short rise, a level stretch, and a straight fall to nothing."""
        return self.rate * min(step / 30, 1, (self.steps + 1 - step) / (0.7 * self.steps))


def fit(
    network: Network, examples: Sequence[Example], schedule: Schedule, checkpoint: Path | None = None
) -> Iterator[tuple[int, float]]:
    """Train in place, giving each step's number and loss. A checkpoint that exists is carried on from.

    A step's crops depend on its number alone, so a resumed run ends as an unbroken one would.
    """
    design, device = network.design, best_device()
    network.to(device, memory_format=LAYOUTS[design.dimensions])  # type: ignore[call-overload]
    optimiser, precision = Optimiser(network), fast_type(device)
    state = network.state_dict() | optimiser.state | {"step": torch.tensor(0)}
    if checkpoint and checkpoint.exists():
        for name, saved in load_file(checkpoint).items():
            state[name].copy_(saved)
    for step in range(int(state["step"]) + 1, schedule.steps + 1):
        rng = np.random.default_rng([schedule.seed, step])
        pixels, labels = draw_crops(examples, *schedule.batch_at(step), schedule.stretch, rng)
        network.train(not schedule.settling(step))
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == torch.bfloat16):
            outputs = network(torch.from_numpy(pixels).to(device).squeeze(2))
        total = loss(outputs, labels, design, rng)
        total.backward()
        optimiser.step(schedule.rate_at(step), step)
        state["step"].fill_(step)
        if checkpoint and (step % SAVE_EVERY == 0 or step == schedule.steps):
            partial = checkpoint.with_suffix(".partial")
            save_file({name: one.contiguous() for name, one in state.items()}, partial)
            partial.replace(checkpoint)
        yield step, total.item()
