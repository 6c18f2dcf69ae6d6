"""What finds objects on the working grid: a network with its clustering, or the classical detector."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import numpy as np
from scipy.special import expit, logit, softmax

from embryodb.segmentation.design import BACKGROUND, INNER, Design
from embryodb.segmentation.embeddings import Embedding, by_proposals, by_seeds

if TYPE_CHECKING:
    from embryodb.segmentation.model import Model

Clustering = Literal["greedy", "multicut", "proposals"]
Slices = Literal["axes", "ilp"]

LIMITS = {"discriminative": 1.5, "cosine": 0.7}  # between the features of one object
CORES = {"classes": 0.2, "three-class": 0.5}  # the least share of inner; tips weigh more, and get too much


class Found(NamedTuple):
    labels: np.ndarray  # Z, Y, X
    depth: np.ndarray  # positive in the foreground, and smooth across its edge
    score: np.ndarray  # of each labelled pixel, in their order; an object's confidence follows their mean


class Detector(Protocol):
    @property
    def design(self) -> Design: ...

    def __call__(self, pixels: np.ndarray, seeds: np.ndarray | None) -> Found:
        """From normalised C, Z, Y, X and perhaps the flat indices of one pixel in each object."""


def usual_slices(design: Design, flat: bool) -> Slices | None:
    """How a model goes about an image, unless it is told."""
    if flat or design.dimensions == 3:
        return None
    return "axes" if design.head == "spatial" else "ilp"


@dataclass(frozen=True)
class Learned:
    model: "Model"
    clustering: Clustering = "greedy"
    slices: Slices | None = None
    augment: bool = False
    fine: bool = False  # err towards too many pieces

    @property
    def design(self) -> Design:
        return self.model.design

    def __call__(self, pixels: np.ndarray, seeds: np.ndarray | None) -> Found:
        predict = partial(self.model.predict, augment=self.augment)
        if self.slices is None:
            return self.read(predict(pixels), seeds)
        from embryodb.segmentation.slices import from_three_axes, linked

        if self.slices == "axes":
            return self.read(from_three_axes(predict, pixels, self.design.head == "spatial"), seeds)
        planes = [self.read(plane[None], None) for plane in predict(pixels)]
        labels, depth, score = map(np.concatenate, zip(*planes, strict=True))
        scores = np.full(labels.shape, self.design.confidence, np.float32)
        scores[labels > 0] = score
        firsts = np.cumsum([0, *labels.max(axis=(1, 2))[:-1]])
        labels = linked(np.where(labels > 0, labels + firsts[:, None, None], 0))
        return Found(labels, np.where(labels > 0, np.abs(depth), depth), scores[labels > 0])

    def read(self, outputs: np.ndarray, seeds: np.ndarray | None) -> Found:
        """The objects that a network's outputs show."""
        head = self.design.head
        if head == "spatial":
            return self._spatial(outputs, seeds)
        from embryodb.segmentation import regions

        if head in LIMITS:
            features, score = outputs[..., 1:], expit(outputs[..., 0])
            if head == "cosine":
                features = features / np.linalg.norm(features, axis=-1, keepdims=True).clip(1e-6)
            limit = LIMITS[head] * (0.5 if self.fine else 1)
            labels = regions.by_features(features, score > self.design.foreground, limit)
        else:
            shares = softmax(outputs, axis=-1)
            score, inner = 1 - shares[..., BACKGROUND], shares[..., INNER]
            cores = regions.label(inner > (0.85 if self.fine else CORES[head]), connectivity=1)
            cores *= (np.bincount(cores.ravel()) >= self.design.smallest / 4)[cores]
            labels = regions.flooded(inner, cores, score > self.design.foreground)
        return Found(labels, score - self.design.foreground, score[labels > 0])

    def _spatial(self, outputs: np.ndarray, seeds: np.ndarray | None) -> Found:
        design = self.design
        depth = outputs[..., 0] - np.float32(logit(design.foreground))
        pixels = Embedding.of(outputs, np.flatnonzero(depth > 0), design.diameter)
        if seeds is not None:
            labels = by_seeds(pixels, Embedding.of(outputs, seeds, design.diameter))
        elif self.clustering == "proposals":
            labels = by_proposals(pixels, design.smallest)
        elif self.clustering == "multicut":
            from embryodb.segmentation.regions import by_multicut

            labels = by_multicut(pixels).ravel()[pixels.index]
        else:
            labels = pixels.nearest(*pixels.centres(design.smallest, 0.7 if self.fine else design.reach))
        score = pixels.seediness * expit(outputs[..., 0].flat[pixels.index])
        return Found(pixels.painted(labels), depth, score[labels > 0])
