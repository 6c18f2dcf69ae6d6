"""What finds objects on the working grid: a network with its clustering, or a user's function."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from secrets import token_hex
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import softmax

from embryodb.core.devices import Array, gpu, namespace, on_host, totals
from embryodb.core.errors import EmbryoDBError
from embryodb.core.graphs import components
from embryodb.measure.regions import whole_labels
from embryodb.segmentation import parameters as p
from embryodb.segmentation.embeddings import Embedding, by_proposals, by_seeds, sigmoid
from embryodb.segmentation.metrics import overlaps
from embryodb.segmentation.model import BACKGROUND, INNER, Design, Model

Clustering = Literal["greedy", "multicut", "proposals"]
Slices = Literal["axes", "ilp"]
LabelFunction = Callable[[np.ndarray], ArrayLike]

_ONE_AT_A_TIME = threading.Lock()
# Tiles whose outputs are held at once, by device. torch does not let threads share Apple's GPU.
_TURNS = {"cpu": threading.Semaphore(4), "cuda": threading.Semaphore(3), "mps": threading.Semaphore(1)}


class Detection(NamedTuple):
    labels: np.ndarray  # Z, Y, X
    depth: np.ndarray  # positive in the foreground, and smooth across its edge
    sizes: np.ndarray  # by label
    scores: np.ndarray  # by label, summed over its pixels

    @classmethod
    def of(cls, labels: np.ndarray, depth: np.ndarray, score: np.ndarray) -> "Detection":
        """From the score of each labelled pixel, in their order."""
        return cls(
            labels, depth, np.bincount(own := labels[labels > 0], minlength=1), np.bincount(own, score, 1)
        )


class Detector(Protocol):
    @property
    def design(self) -> Design: ...

    def __call__(self, pixels: np.ndarray, seeds: np.ndarray | None) -> Detection:
        """From normalised C, Z, Y, X and perhaps the flat indices of one pixel in each object."""


@dataclass(frozen=True)
class External:
    """Another program's model. It gets raw pixels on their own grid, from one thread at a time."""

    function: LabelFunction
    dimensions: int
    channels: int = 1
    token: str = field(default_factory=token_hex)  # what a function does is unknown, so no two runs are alike

    @property
    def design(self) -> Design:
        return Design(self.dimensions, channels=self.channels, smallest=1, confidence=0)

    def __call__(self, pixels: np.ndarray, seeds: np.ndarray | None) -> Detection:
        shape = pixels.shape[-self.dimensions :]
        own = pixels.reshape((*[self.channels] * (self.channels > 1), *shape)).copy()  # which it may change
        with _ONE_AT_A_TIME:
            made = self.function(own)
            given = "a tuple" if isinstance(made, tuple) else (labels := np.array(made)).shape
        if given != shape:
            raise EmbryoDBError(
                f"The model gave {given} for pixels of shape {shape}. It must give their labels."
            )
        labels = labels.reshape(pixels.shape[1:])
        numbered, inside = np.zeros(labels.shape, np.int32), labels != 0
        numbered[inside] = 1 + np.unique(whole_labels(labels[inside]), return_inverse=True)[1]
        return Detection.of(numbered, inside, np.ones(inside.sum()))


def usual_slices(design: Design, flat: bool) -> Slices | None:
    """How a model goes about an image, unless it is told."""
    if flat or design.dimensions == 3:
        return None
    return "axes" if design.head == "spatial" else "ilp"


@dataclass(frozen=True)
class Learned:
    model: Model
    clustering: Clustering = "greedy"
    slices: Slices | None = None
    augment: bool = False
    oversegment: bool = False  # err towards too many pieces
    large: bool = False  # whether the job is worth loading torch for a GPU

    @property
    def design(self) -> Design:
        return self.model.design

    def __call__(self, pixels: np.ndarray, seeds: np.ndarray | None) -> Detection:
        device = gpu() if self.large else None
        predict = partial(self.model.predict, augment=self.augment, device=device)
        with _TURNS[device.type if device else "cpu"]:
            if self.slices is None:
                return self.read(predict(pixels), seeds)
            if self.slices == "axes":
                return self.read(from_three_axes(predict, pixels, self.design.head == "spatial"), seeds)
            planes = [self.read(plane[None], None) for plane in on_host(predict(pixels))]
        labels, depth = (np.concatenate([one[field] for one in planes]) for field in range(2))
        firsts = np.cumsum([0, *(len(one.sizes) for one in planes[:-1])])
        labels = np.where(labels > 0, labels + firsts[:, None, None], 0)
        score = np.concatenate([one.scores / one.sizes.clip(1) for one in planes])[labels]
        score, labels = np.where(labels > 0, score, self.design.confidence), linked(labels)
        return Detection.of(labels, np.where(labels > 0, np.abs(depth), depth), score[labels > 0])

    def read(self, outputs: Array, seeds: np.ndarray | None) -> Detection:
        """The objects that a network's outputs show. Greedy clustering runs where they are, and the rest in numpy."""
        head = self.design.head
        if head != "spatial" or self.clustering != "greedy" or seeds is not None:
            outputs = on_host(outputs)
        if head == "spatial":
            return self._spatial(outputs, seeds)
        from embryodb.segmentation import watershed

        if head in p.FEATURE_DISTANCE:
            features, score = outputs[..., 1:], sigmoid(outputs[..., 0])
            if head == "cosine":
                features = features / np.linalg.norm(features, axis=-1, keepdims=True).clip(1e-6)
            limit = p.FEATURE_DISTANCE[head] * (p.OVERSEGMENT_SHARE if self.oversegment else 1)
            labels = watershed.by_features(features, score > self.design.foreground, limit)
        else:
            shares = softmax(outputs, axis=-1)
            score, inner = 1 - shares[..., BACKGROUND], shares[..., INNER]
            cores = watershed.label(
                inner > (p.OVERSEGMENT_CORE if self.oversegment else p.CORE_PROBABILITY[head]), connectivity=1
            )
            cores *= (np.bincount(cores.ravel()) >= self.design.smallest / 4)[cores]
            labels = watershed.flooded(inner, cores, score > self.design.foreground)
        return Detection.of(labels, score - self.design.foreground, score[labels > 0])

    def _spatial(self, outputs: Array, seeds: np.ndarray | None) -> Detection:
        design, xp = self.design, namespace(outputs)
        depth = outputs[..., 0] - math.log(design.foreground / (1 - design.foreground))
        pixels = Embedding.of(outputs, xp.where(depth.ravel() > 0)[0], design.diameter)
        if not len(pixels.index):
            return Detection.of(np.zeros(depth.shape, np.int32), on_host(depth), np.zeros(0))
        if seeds is not None:
            labels = by_seeds(pixels, Embedding.of(outputs, seeds, design.diameter))
        elif self.clustering == "multicut":
            from embryodb.segmentation.watershed import by_multicut

            labels = by_multicut(pixels).ravel()[pixels.index]
        else:
            (votes, vote), reach = pixels.votes(), p.OVERSEGMENT_REACH if self.oversegment else design.reach
            if self.clustering == "proposals":
                labels = by_proposals(votes, design.smallest)[vote]
            else:
                labels = votes.nearest(*votes.centres(design.smallest, reach))[vote]
        score, count = pixels.seediness * sigmoid(pixels.outputs[0]), int(labels.max()) + 1
        sums = totals(labels, pixels.weight, count), totals(labels, score, count)
        return Detection(*map(on_host, (pixels.painted(labels), depth, *sums)))


def from_three_axes(predict: Callable[[np.ndarray], Array], pixels: np.ndarray, spatial: bool) -> Array:
    """Average the outputs for the planes across each axis. Two of the three see each offset and bandwidth."""
    merged = None
    for across in range(3):
        outputs = predict(np.ascontiguousarray(np.moveaxis(pixels, 1 + across, 1)))
        outputs = (xp := namespace(outputs)).moveaxis(outputs, 0, across)
        if merged is None:
            merged = xp.zeros(
                (*pixels.shape[1:], outputs.shape[-1] + 2 * spatial), dtype=xp.float32, device=outputs.device
            )
        common = 2 if spatial else outputs.shape[-1]
        merged[..., :common] += outputs[..., :common] / 3
        if spatial:
            columns = [first + axis for first in (2, 5) for axis in range(3) if axis != across]
            merged[..., columns] += outputs[..., 2:] / 2
    return merged


def linked(planes: np.ndarray) -> np.ndarray:
    """Join the objects of each plane, whose labels differ from those of all others, by an integer program.

    A link costs 1 - IoU, and an object's first and last section each cost by their width, up to the median.
    """
    from embryodb.core.ilp import choose

    found = [
        (*overlaps(planes[z], planes[z + step]), z, step)
        for step in range(1, p.PLANE_REACH + 1)
        for z in range(len(planes) - step)
    ]
    areas = np.bincount(planes[planes > 0])
    if not found or not areas.any():
        return planes
    below, above, iou = (np.concatenate([one[at] for one in found]) for at in range(3))
    z, step = np.repeat([one[3:] for one in found], [len(one[0]) for one in found], axis=0).T
    ends = p.END_COST * np.sqrt(np.minimum(areas / np.median(areas[areas > 0]), 1))
    costs = 1 - iou + p.SKIP_COST * (step - 1) - ends[below] - ends[above]
    useful = np.flatnonzero(costs < 0)
    rows, columns = np.append(below[useful], len(areas) + above[useful]), np.tile(np.arange(len(useful)), 2)
    once = sparse.csr_array((np.ones(len(rows)), (rows, columns)), (2 * len(areas), len(useful)))
    links = useful[choose(costs[useful], once[once.sum(axis=1) > 1], -np.inf, 1)]
    labels = components(len(areas), below[links], above[links])[planes]
    for at in np.unique(z[links][step[links] > 1]) + 1:
        missed = (labels[at] == 0) & (labels[at - 1] == labels[at + 1])
        labels[at][missed] = labels[at - 1][missed]
    return labels
