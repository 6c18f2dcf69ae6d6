"""From raw pixels to labels: choose a detector, fit the image to it, and carry the result back."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np

from embryodb.errors import EmbryoDBError
from embryodb.segmentation.design import Design
from embryodb.segmentation.detectors import LIMITS, Clustering, Detector, Learned, Slices
from embryodb.segmentation.grids import resized, resized_labels
from embryodb.segmentation.intensity import normalised

Method = Literal["auto", "network", "classical"]

NEEDS_TORCH = "needs torch. Install it with `pip install 'embryodb[learn]'`."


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
        if self.diameter is not None and not 0 < self.diameter < np.inf:
            raise EmbryoDBError(f"--diameter {self.diameter} is no size. Give a positive one, or leave it out.")

    @property
    def slices(self) -> Slices | None:
        return self.detector.slices if isinstance(self.detector, Learned) else None

    @property
    def smallest(self) -> float:
        """The least size of an object on the working grid."""
        return self.detector.design.smallest ** (1.5 if self.slices else 1)

    def label(self, pixels: np.ndarray, scale: Scale, seeds: np.ndarray | None = None) -> Labelled:
        """Segment C, Z, Y, X in one piece.

        Args:
            seeds: A voxel in each object, as Z, Y, X. There will be no other objects.
        """
        size = np.array(pixels.shape[1:])
        shape = tuple(np.rint(size * scale.zoom).clip(1).astype(int).tolist())
        if seeds is not None:
            if not len(seeds):
                return Labelled(np.zeros(size, np.int32), np.zeros(1))
            seeds = np.ravel_multi_index(((seeds + 0.5) * shape / size).astype(int).T, shape, mode="clip")
        labels, depth, score = self.detector(resized(normalised(pixels, scale.ranges), shape), seeds)
        inside = np.flatnonzero(labels)
        own = labels.ravel()[inside]
        sizes = np.bincount(own, minlength=1)
        confidence = np.bincount(own, score, 1) / sizes.clip(1)
        if seeds is None:
            least = self.detector.design.seediness * (0.5 if self.oversegment else 1)
            labels.ravel()[inside[((sizes < self.smallest) | (confidence < least))[own]]] = 0
        if self.oversegment:
            from embryodb.segmentation.regions import split_at_necks

            whole, labels = labels, split_at_necks(labels, self.detector.design.diameter)
            mothers = np.zeros(labels.max() + 1, int)
            mothers[labels] = whole
            confidence = confidence[mothers]
        return Labelled(resized_labels(labels, depth, pixels.shape[1:]), confidence)


def has_torch() -> bool:
    return bool(find_spec("torch") and find_spec("safetensors"))


def choose_detector(
    flat: bool,
    model: Path | None = None,
    method: Method = "auto",
    clustering: Clustering = "greedy",
    slices: Slices | None = None,
    augment: bool = False,
    oversegment: bool = False,
    seeded: bool = False,
) -> Detector:
    """The detector that the options of `segment` ask for, refusing those that do not go together."""
    for value, kind in ((method, Method), (clustering, Clustering), (slices or "axes", Slices)):
        if value not in get_args(kind):
            raise EmbryoDBError(f"{value!r} is not one of {', '.join(get_args(kind))}.")
    given = {"--model": model, "--clustering": clustering != "greedy", "--slices": slices, "--augment": augment}
    learned = next((option for option, value in given.items() if value), None)
    if seeded and (clustering != "greedy" or slices == "ilp" or oversegment):
        raise EmbryoDBError("--seeds goes with none of --clustering, --slices ilp and --oversegment.")
    if method == "classical" and learned:
        raise EmbryoDBError(f"{learned} is for networks. Leave it out, or --method classical.")
    if method == "classical" or (method == "auto" and not learned and not has_torch()):
        from embryodb.segmentation.classical import Classical

        return Classical(Design(2, smallest=25, seediness=0.15) if flat else Design(3, smallest=60, seediness=0.15))
    if not has_torch():
        raise EmbryoDBError(f"{learned or '--method network'} {NEEDS_TORCH}")
    from embryodb.segmentation.model import Model

    chosen = Model.read(Path(model).expanduser()) if model else Model.bundled(2 if flat or slices else 3)
    head = chosen.design.head
    if chosen.design.dimensions == 3 and (flat or slices):
        raise EmbryoDBError(f"{model} is a 3D model, which cannot segment planes. Give a 2D one.")
    if chosen.design.dimensions == 2:
        slices = None if flat else slices or ("axes" if head == "spatial" else "ilp")
    if head != "spatial" and (seeded or clustering != "greedy"):
        raise EmbryoDBError(f"--seeds and --clustering need a spatial head, but {model} has a {head} one.")
    if head in LIMITS and (augment or slices == "axes"):
        raise EmbryoDBError(f"The {head} features of {model} cannot be averaged. Leave out --augment and --slices.")
    return Learned(chosen, clustering, slices, augment, oversegment)
