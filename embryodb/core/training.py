"""The training loop of every network: schedule, optimiser, checkpoints and progress. Imports torch when used."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from embryodb.core.progress import progress

if TYPE_CHECKING:
    from torch import Tensor

WARM_UP = 30  # steps
CHECKPOINT_INTERVAL = 200  # steps


@dataclass(frozen=True)
class Schedule:
    """The learning rate: a linear warm-up, a plateau, and a linear decay to zero."""

    steps: int
    rate: float  # on the plateau
    decay: float = 1.0  # the last share of the steps

    def rate_at(self, step: int) -> float:
        """Steps count from 1."""
        return self.rate * min(step / WARM_UP, 1, (self.steps + 1 - step) / (self.decay * self.steps))


class Optimiser(Protocol):
    def step(self, rate: float, number: int) -> None:
        """Apply and clear the gradients of the step with this number, from 1."""


class AdamW:
    """Adam with decoupled weight decay, on gradients whose norm is clipped to `max_norm`."""

    def __init__(self, parameters: Iterable["Tensor"], max_norm: float, weight_decay: float = 0.0) -> None:
        import torch

        self._parameters, self._max_norm = list(parameters), max_norm
        self._adam = torch.optim.AdamW(self._parameters, weight_decay=weight_decay, fused=True)

    def step(self, rate: float, number: int) -> None:
        import torch

        torch.nn.utils.clip_grad_norm_(self._parameters, self._max_norm, foreach=True)
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        self._adam.zero_grad()


@dataclass(frozen=True)
class Checkpoint:
    """A safetensors file of the tensors that training changes in place: the network's and the optimiser's."""

    path: Path
    state: Mapping[str, "Tensor"]

    def restore(self) -> int:
        """Load the state if it was saved, and return the number of steps done."""
        from safetensors.torch import load_file

        if not self.path.exists():
            return 0
        saved = load_file(self.path)
        for name, tensor in self.state.items():
            tensor.copy_(saved[name])
        return int(saved["step"])

    def save(self, step: int) -> None:
        import torch
        from safetensors.torch import save_file

        tensors = {name: one.contiguous() for name, one in self.state.items()}
        save_file(tensors | {"step": torch.tensor(step)}, partial := self.path.with_suffix(".partial"))
        partial.replace(self.path)


def training_steps(
    loss: Callable[[int], "Tensor"],
    optimiser: Optimiser,
    schedule: Schedule,
    doing: str = "Training",
    checkpoint: Checkpoint | None = None,
) -> Iterator[tuple[int, float]]:
    """Minimise `loss(step)`, and yield each step's number, from 1, and its loss.

    Training resumes from a checkpoint that exists. It then ends as an unbroken run would, provided that each
    step's batch depends on its number alone.
    """
    done = checkpoint.restore() if checkpoint else 0
    for step in progress(range(done + 1, schedule.steps + 1), doing):
        value = loss(step)
        value.backward()
        optimiser.step(schedule.rate_at(step), step)
        if checkpoint and (step % CHECKPOINT_INTERVAL == 0 or step == schedule.steps):
            checkpoint.save(step)
        yield step, value.item()


def train(
    loss: Callable[[int], "Tensor"], optimiser: Optimiser, schedule: Schedule, doing: str = "Training"
) -> list[float]:
    """Run all `training_steps`, and return their losses."""
    return [value for _, value in training_steps(loss, optimiser, schedule, doing)]
