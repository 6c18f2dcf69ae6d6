"""Judge a model on images that it has not seen, and choose its thresholds there."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from embryodb.segmentation.arrays import label_array
from embryodb.segmentation.detectors import Learned, usual_slices
from embryodb.segmentation.learning.annotations import Annotated
from embryodb.segmentation.model import Model
from embryodb.segmentation.scoring import accuracy
from embryodb.segmentation.segmenter import Labelled, Segmenter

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
