"""From labelled images to a model, with thresholds that are chosen on held-out images."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from safetensors.torch import load

from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import normalised
from embryodb.segmentation.arrays import label_array
from embryodb.segmentation.design import WIDTHS, Design, Head
from embryodb.segmentation.detectors import Learned, usual_slices
from embryodb.segmentation.metrics import accuracy
from embryodb.segmentation.model import Model
from embryodb.segmentation.network import Network
from embryodb.segmentation.segmenter import Labelled, Segmenter
from embryodb.segmentation.training.annotations import Annotated, are_rods, fitted, held_out
from embryodb.segmentation.training.augmentation import Example
from embryodb.segmentation.training.optimiser import Schedule, fit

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
        return (
            self.shown.pixels,
            self.shown.labels.clip(0),
            labelled(Model.of(self.network), self.shown).labels,
        )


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
    trained = (
        Trained(*tuned(Model.of(network), validation)) if validation else Trained(Model.of(network), None)
    )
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


TRIALS: tuple[dict[str, Any], ...] = (
    {},
    {"foreground": 0.65},
    {"foreground": 0.75},
    {"foreground": 0.35},
    {"reach": 1.5},
)  # each on top of the best so far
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
