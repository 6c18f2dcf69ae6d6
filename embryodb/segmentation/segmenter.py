"""From raw pixels to labels: choose a detector, fit the image to it, and carry the result back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numba
import numpy as np
from scipy import sparse

from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import normalised
from embryodb.core.options import require_choice
from embryodb.segmentation import parameters as p
from embryodb.segmentation.detectors import (
    Clustering,
    Detector,
    External,
    LabelFunction,
    Learned,
    Slices,
    usual_slices,
)
from embryodb.segmentation.model import Model

Method = Literal["auto", "network", "classical"]

GPU_VOXELS = 2**24  # a CPU has segmented fewer before torch has loaded


class Scale(NamedTuple):
    """How one frame is shown to the detector."""

    ranges: list[tuple[float, float]]  # of each channel's intensity
    zoom: tuple[float, ...]


class Labelled(NamedTuple):
    labels: np.ndarray  # Z, Y, X; not every number is used
    confidence: np.ndarray  # by label


@dataclass(frozen=True)
class Segmenter:
    detector: Detector
    voxel_size: tuple[float, ...] | None = None  # None unless the image is calibrated
    diameter: float | None = None  # in the units of the voxel size, else in pixels
    oversegment: bool = False

    def __post_init__(self) -> None:
        pixel = self.voxel_size[2] if self.voxel_size else 1
        if self.diameter is not None and not 2 * pixel <= self.diameter < np.inf:
            raise EmbryoDBError(
                f"--diameter {self.diameter} is no size here, where a pixel is {pixel:g} wide. Give 2 pixels or more."
            )

    @property
    def slices(self) -> Slices | None:
        return self.detector.slices if isinstance(self.detector, Learned) else None

    @property
    def smallest(self) -> float:
        """The least size of an object on the working grid."""
        return self.detector.design.smallest ** (1.5 if self.slices else 1)

    def accepted(self, confidence: np.ndarray) -> np.ndarray:
        """Which of a whole frame's objects to keep. In a clear frame a doubtful one is likely debris."""
        if self.oversegment or not len(confidence):
            return np.ones(len(confidence), bool)
        return confidence >= self.detector.design.relative * np.quantile(confidence, p.USUAL_CONFIDENCE)

    def label(self, pixels: np.ndarray, scale: Scale, seeds: np.ndarray | None = None) -> Labelled:
        """Segment C, Z, Y, X in one piece.

        Args:
            seeds: A voxel in each object, as Z, Y, X. There will be no other objects.
        """
        if isinstance(self.detector, External):
            labels = self.detector(pixels, seeds).labels
            return Labelled(labels, np.ones(labels.max() + 1))
        size = np.array(pixels.shape[1:])
        shape = tuple(np.rint(size * scale.zoom).clip(1).astype(int).tolist())
        if seeds is not None:
            if not len(seeds):
                return Labelled(np.zeros(size, np.int32), np.zeros(1))
            seeds = np.ravel_multi_index(((seeds + 0.5) * shape / size).astype(int).T, shape, mode="clip")
        labels, depth, sizes, scores = self.detector(resized(normalised(pixels, scale.ranges), shape), seeds)
        confidence = scores / (sizes + self.smallest)  # so a small object needs more
        if seeds is None:
            least = self.detector.design.confidence * (p.OVERSEGMENT_SHARE if self.oversegment else 1)
            kept = (sizes >= self.smallest) & (confidence >= least)
            labels = (np.arange(len(kept), dtype=np.int32) * kept).take(labels)
        if self.oversegment:
            from embryodb.segmentation.watershed import split_at_necks

            whole, labels = labels, split_at_necks(labels, self.detector.design.diameter)
            mothers = np.zeros(labels.max() + 1, int)
            mothers[labels] = whole
            confidence = confidence[mothers]
        return Labelled(resized_labels(labels, depth, pixels.shape[1:]), confidence)


def choose_detector(
    flat: bool,
    seeded: bool = False,
    channels: int = 1,
    voxels: int = 0,
    model: Path | Model | LabelFunction | None = None,
    method: Method = "auto",
    clustering: Clustering = "greedy",
    slices: Slices | None = None,
    augment: bool = False,
    oversegment: bool = False,
) -> Detector:
    """The detector that the options of `segment` ask for, refusing those that do not go together."""
    require_choice("--method", method, Method)
    require_choice("--clustering", clustering, Clustering)
    require_choice("--slices", slices or "axes", Slices)
    given = {"--clustering": clustering != "greedy", "--slices": slices, "--augment": augment}
    learned = next((option for option, value in ({"--model": model} | given).items() if value), None)
    if seeded and (clustering != "greedy" or slices == "ilp" or oversegment):
        raise EmbryoDBError("--seeds goes with none of --clustering, --slices ilp and --oversegment.")
    if method == "classical" and learned:
        raise EmbryoDBError(f"{learned} is for networks. Leave it out, or --method classical.")
    if callable(model):
        if seeded or oversegment or any(given.values()):
            raise EmbryoDBError("A function does its own clustering. Leave out the options of our networks.")
        return External(model, 2 if flat else 3, channels)
    if method == "classical":
        from embryodb.segmentation.classical import Classical

        return Classical(2 if flat else 3)
    chosen = model or Model.bundled(2 if flat or slices else 3)
    name, chosen = ("the model", chosen) if isinstance(chosen, Model) else (chosen, Model.read(Path(chosen)))
    head = chosen.design.head
    if chosen.design.dimensions == 3 and (flat or slices):
        raise EmbryoDBError(f"Planes need a 2D model, but {name} is 3D. Give another.")
    slices = None if flat else slices or usual_slices(chosen.design, flat)
    if head != "spatial" and (seeded or clustering != "greedy"):
        raise EmbryoDBError(f"--seeds and --clustering need a spatial head, but {name} has a {head} one.")
    if head in p.FEATURE_DISTANCE and (augment or slices == "axes"):
        raise EmbryoDBError(
            f"The {head} features of {name} cannot be averaged. Leave out --augment and --slices."
        )
    large = voxels * (8 if augment else 1) > GPU_VOXELS
    return Learned(chosen, clustering, slices, augment, oversegment, large)


def resized(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resample the last three axes linearly, averaging along those that shrink."""
    for axis in sorted((-3, -2, -1), key=lambda axis: shape[axis] / pixels.shape[axis]):
        old, new = pixels.shape[axis], shape[axis]
        if old != new:
            width, place = max(old / new, 1), _places(new, old)[:, None]
            taps = np.floor(place - width) + 1 + np.arange(np.ceil(2 * width))
            weights = (1 - np.abs(taps - place) / width).clip(0).astype(np.float32)
            weights /= weights.sum(axis=1, keepdims=True)
            index = np.arange(new).repeat(taps.shape[1]), taps.clip(0, old - 1).astype(int).ravel()
            lines = np.moveaxis(pixels, axis, 0)
            made = sparse.csr_array((weights.ravel(), index), (new, old)) @ lines.reshape(old, -1)
            pixels = np.moveaxis(made.reshape(new, *lines.shape[1:]), 0, axis)
    return np.ascontiguousarray(pixels)


def resized_labels(labels: np.ndarray, depth: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Labels on another grid, with smooth outlines: where `depth`, which is positive inside, crosses 0."""
    if labels.shape == shape:
        return labels
    made = np.zeros(shape, np.int32)
    zs, ys, xs = map(_places, shape, labels.shape)
    _sample(labels, np.ascontiguousarray(depth, np.float32), zs, ys, xs, made)
    return made


def _places(new: int, old: int) -> np.ndarray:
    return ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)


@numba.njit(cache=True, nogil=True)
def _sample(
    labels: np.ndarray, depth: np.ndarray, zs: np.ndarray, ys: np.ndarray, xs: np.ndarray, made: np.ndarray
) -> None:
    occupied = np.empty(labels.shape[2] + 1, np.bool_)
    for i, j in np.ndindex(made.shape[:2]):
        planes, rows = range(int(zs[i]), int(np.ceil(zs[i])) + 1), range(int(ys[j]), int(np.ceil(ys[j])) + 1)
        occupied[:] = False
        for z in planes:
            for y in rows:
                for x in range(labels.shape[2]):
                    occupied[x] |= labels[z, y, x] != 0
        for k in range(len(xs)):
            if not (occupied[int(xs[k])] or occupied[int(xs[k]) + 1]):
                continue
            total, most, label = 0.0, 0.0, 0
            for z in planes:
                for y in rows:
                    for x in range(int(xs[k]), int(np.ceil(xs[k])) + 1):
                        weight = (1 - abs(z - zs[i])) * (1 - abs(y - ys[j])) * (1 - abs(x - xs[k]))
                        total += weight * depth[z, y, x]
                        if labels[z, y, x] and weight > most:
                            most, label = weight, labels[z, y, x]
            made[i, j, k] = label if total > 0 else 0
