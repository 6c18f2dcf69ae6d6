"""Train a model on random crops, and choose its thresholds on held-out images."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor, nn

from embryodb.core import training
from embryodb.core.devices import gpu
from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import normalised
from embryodb.core.parallel import stream
from embryodb.segmentation import parameters as p
from embryodb.segmentation.detectors import Learned, usual_slices
from embryodb.segmentation.examples import (
    Annotated,
    Example,
    are_rods,
    draw_crops,
    fitted,
    held_out,
)
from embryodb.segmentation.losses import Targets, loss, targets_of
from embryodb.segmentation.metrics import accuracy
from embryodb.segmentation.model import WIDTHS, Design, Head, Model
from embryodb.segmentation.network import Network, fast_type, laid_out
from embryodb.segmentation.segmenter import Labelled, Segmenter
from embryodb.segmentation.tiles import label_array

BATCH_PIXELS = {2: 50_000, 3: 130_000}
VALIDATIONS = 4  # during a run
MOST_VALIDATED = 20  # images


@dataclass(frozen=True)
class Progress:
    """What a callback gets after each step."""

    step: int
    steps: int
    loss: float  # a running mean
    accuracy: float | None  # at the latest validation
    network: Network
    shown: Annotated

    def preview(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One validation image as C, Z, Y, X, its true labels, and those that the network gives now."""
        found = labelled(Model.of(self.network), self.shown)
        return self.shown.pixels, self.shown.labels.clip(0), found.labels


@dataclass(frozen=True)
class Trained:
    model: Model
    accuracy: float | None  # at IoU 0.5 on the held-out images, which also chose the thresholds


def train(
    images: Sequence[Annotated],
    head: Head | None,
    steps: int,
    start: Path | None,
    scratch: bool,
    slices: bool,
    seed: int,
    beside: Path | None = None,
    on_progress: Callable[[Progress], object] | None = None,
) -> Trained:
    """Train, validate and choose thresholds. A checkpoint lies `beside` a path until that is done."""
    if steps < 1 or seed < 0 or head not in (None, *get_args(Head)):
        raise EmbryoDBError(
            f"Give 1 or more --steps, a --seed from 0, and a --head of {', '.join(get_args(Head))}."
        )
    if len({(len(one.pixels), len(one.labels) == 1) for one in images}) != 1:
        raise EmbryoDBError("Give images that are all flat or all volumes, with the same number of channels.")
    if start and scratch:
        raise EmbryoDBError("Give either --start or --scratch.")
    d = 2 if slices or len(images[0].labels) == 1 else 3
    first = None if scratch else Model.read(Path(start)) if start else Model.bundled(d)
    if first and first.design.dimensions != d:
        raise EmbryoDBError(f"{start} is a {first.design.dimensions}D model, but this one will be {d}D.")
    head = head or (
        first.design.head if first and start else "three-class" if are_rods(images) else "spatial"
    )
    training, validation = held_out(images, seed)
    validation = validation[:MOST_VALIDATED]
    design = replace(
        first.shape if first else Design(d, widths=WIDTHS[d]), head=head, channels=len(images[0].pixels)
    )
    design, zooms, crop = fitted(design, training)
    schedule = Schedule(steps, crop, max(round(BATCH_PIXELS[d] / np.prod(crop)), 2), seed=seed)
    examples = [
        Example(normalised(one.pixels), one.labels, tuple(zoom), (1 + len(np.unique(one.labels))) ** 0.5)
        for one, zoom in zip(training, zooms, strict=True)
    ]
    network = _network(design, first, seed)
    digest = hashlib.sha256(repr((design, schedule, first)).encode())
    for example in examples:
        digest.update(example.pixels.tobytes() + example.labels.tobytes())
    checkpoint = beside and beside.with_name(f"{beside.name}.{digest.hexdigest()[:8]}.checkpoint")

    logger, loss, score = logging.getLogger("embryodb"), None, None
    if checkpoint and checkpoint.exists():
        logger.info("Resuming from %s", checkpoint)
    for step, latest in fit(network, examples, schedule, checkpoint):
        loss = latest if loss is None else 0.95 * loss + 0.05 * latest
        if step % max(steps // VALIDATIONS, 50) == 0 and step < steps:
            model = Model.of(network)
            scores = [accuracy(one.labels, labelled(model, one).labels)[0] for one in validation]
            score = float(np.mean(scores)) if scores else None
            judged = "" if score is None else f", accuracy {score:.3f}"
            logger.info("Step %d of %d: loss %.3f%s", step, steps, loss, judged)
        if on_progress:
            on_progress(Progress(step, steps, loss, score, network, (validation or training)[0]))
    model = Model.of(network)
    trained = Trained(*tuned(model, validation)) if validation else Trained(model, None)
    if checkpoint:
        checkpoint.unlink()
    return trained


def _network(design: Design, first: Model | None, seed: int) -> Network:
    """With the weights of the first model, apart from a head or first layer of another shape."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        network = Network(design)
    if first:
        own, weights = network.state_dict(), load(first.weights)
        network.load_state_dict(
            {name: one for name, one in weights.items() if one.shape == own[name].shape}, False
        )
    return network


# Changes to the thresholds, each on top of the best so far.
TRIALS: list[dict[str, Any]] = [{}, *({"foreground": one} for one in (0.65, 0.75, 0.35)), {"reach": 1.5}]
CONFIDENCES = (0.45, 0.3, 0.5, 0.55, 0.6, 0.65)
WORTH = 0.001  # a smaller gain is chance


def labelled(model: Model, image: Annotated) -> Labelled:
    detector = Learned(model, slices=usual_slices(model.design, len(image.labels) == 1))
    return label_array(Segmenter(detector, image.voxel_size), image.pixels)


def tuned(model: Model, images: Sequence[Annotated]) -> tuple[Model, float]:
    """The model with the thresholds that do best at IoU 0.5 and over 0.5 to 0.9, and its accuracy at 0.5."""
    best, scores = model, np.full(1, -1.0)
    for change in TRIALS[: None if model.design.head == "spatial" else -1]:
        design = replace(best.design, confidence=min(CONFIDENCES), **change)
        found = [labelled(replace(model, design=design), image) for image in images]
        for least in CONFIDENCES:
            kept = (labels * (confidence >= least)[labels] for labels, confidence in found)
            trial = np.mean(
                [accuracy(image.labels, one) for image, one in zip(images, kept, strict=True)], axis=0
            )
            if trial[0] + trial.mean() > scores[0] + scores.mean() + 2 * WORTH:
                best, scores = replace(model, design=replace(design, confidence=least)), trial
    return best, float(scores[0])


NEWTON_SCHULZ = 3.4445, -4.775, 2.0315  # the coefficients of x, x³ and x⁵, from Jordan et al.
EPSILON = 1e-8
MOST_FEEDERS = 6  # threads that draw crops and their targets ahead of the steps


class Optimiser:
    """Muon (Jordan et al., 2024) for convolutions, and Adam for the rest."""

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
