"""A model: the design of a residual U-Net, in 2D or 3D, and its weights, as one safetensors file."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import numpy as np
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from embryodb.core.devices import Array, moved, namespace
from embryodb.core.errors import EmbryoDBError

if TYPE_CHECKING:
    from embryodb.segmentation.network import Network

Head = Literal["spatial", "classes", "three-class", "discriminative", "cosine"]

FEATURES = 8  # the length of a discriminative or cosine embedding
BACKGROUND, INNER, OUTER, TIP = range(4)
SHARED = -1  # the label of a pixel that lies in several masks
DIAMETERS = {2: 20.0, 3: 10.0}  # of an object as networks see it, in pixels
WIDTHS = {2: (32, 64, 96, 128), 3: (32, 64, 96)}
MOST_ZOOM = 20
STEPS = 1500  # of training
KEY = "embryodb.segmentation.1"
BUNDLED = Path(__file__).parent / "models"
NORM_EPSILON = 1e-5  # torch's


class Convolution(NamedTuple):
    given: int  # channels
    made: int
    kernel: int = 3
    stride: int = 1


@dataclass(frozen=True)
class Design:
    """The network's shape, and how to read its outputs. Lengths are pixels of the network's grid."""

    dimensions: int  # 2 or 3
    head: Head = "spatial"
    channels: int = 1
    widths: tuple[int, ...] = WIDTHS[2]  # of each level
    stride: int = 2  # of the first level
    zoom: tuple[float, ...] | None = None  # from the training images; None adapts to each image
    voxel_size: tuple[float, ...] | None = None  # of the images that `zoom` applies to
    smallest: float = 8.0  # an object's area or volume
    foreground: float = 0.5  # the least probability of an object's pixel
    confidence: float = 0.45  # the least of an object
    relative: float = 0.0  # the least again, as a share of what is usual in the object's frame
    reach: float = 1.0  # of a seed's claim, in distances at which belonging is as likely as not

    @property
    def sound(self) -> bool:
        """Whether the numbers, which may come from a stranger's file, can be worked with."""
        zoom, size = self.zoom or (1, 1, 1), self.voxel_size or (1, 1, 1)
        return (
            len(zoom) == len(size) == 3
            and all(1e-3 < one <= MOST_ZOOM for one in zoom)
            and all(0 < one < math.inf for one in (*size, self.smallest, self.reach))
            and 0 < self.foreground < 1
            and 1 <= len(self.widths) <= 7
            and self.dimensions in DIAMETERS
            and self.stride in (1, 2)
            and min(self.channels, *self.widths) >= 1
        )

    @property
    def diameter(self) -> float:
        return DIAMETERS[self.dimensions]

    @property
    def multiple(self) -> int:
        """What the sides of an input must divide by."""
        return self.stride << (len(self.widths) - 1)

    @property
    def outputs(self) -> int:
        """Embedding heads give the foreground first; `spatial` then seediness, offsets and bandwidths."""
        sizes = {"spatial": 2 + 2 * self.dimensions, "classes": 4, "three-class": 3}
        return sizes.get(self.head, 1 + FEATURES)

    @property
    def layers(self) -> dict[str, Convolution]:
        """Each has a batch norm. After them a linear head gives each pixel of a cell its own outputs."""
        widths, layers = self.widths, {}
        layers["down.0"] = Convolution(self.channels, widths[0], self.stride + 2, self.stride)
        layers |= {f"down.{at}": Convolution(a, b, 3, 2) for at, (a, b) in enumerate(pairwise(widths), 1)}
        for at, width in enumerate(widths):
            layers |= {f"encode.{at}.{one}": Convolution(width, width) for one in range(2 if at else 1)}
        layers |= {f"up.{at}": Convolution(b, a, 1) for at, (a, b) in enumerate(pairwise(widths))}
        for at, width in enumerate(widths[:-1]):
            depth = 2 if self.dimensions == 2 and at < 2 else 1
            layers |= {f"decode.{at}.{one}": Convolution(width, width) for one in range(depth)}
        return layers


Features = TypeVar("Features")


def unet(
    design: Design,
    layer: Callable[..., Features],
    merge: Callable[[Features, Features], Features],
    made: Features,
) -> Features:
    """The network up to its head, in the arithmetic of torch or of `convolution`.

    Args:
        layer: Applies the layer of a name to features, adds any `residual`, and rectifies unless `relu` is false.
        merge: Upsamples features, and adds the finer ones of the way down.
    """

    def residual(block: str, given: Features) -> Features:
        *first, last = (name for name in design.layers if name.startswith(block))
        made = given
        for name in first:
            made = layer(name, made)
        return layer(last, made, residual=given)

    skips = []
    for at in range(len(design.widths)):
        skips.append(made := residual(f"encode.{at}", layer(f"down.{at}", made)))
    skips.pop()
    for at in reversed(range(len(skips))):
        made = residual(f"decode.{at}", merge(layer(f"up.{at}", made, relu=False), skips.pop()))
    return made


@dataclass(frozen=True)
class Model:
    design: Design
    weights: bytes  # as safetensors, so that a model pickles as plain data

    def __repr__(self) -> str:
        return f"Model({self.design}, {hashlib.sha256(self.weights).hexdigest()})"

    @classmethod
    def of(cls, network: "Network") -> "Model":
        tensors = {name: one.half() if one.ndim > 2 else one for name, one in network.state_dict().items()}
        return cls(
            network.design, save({name: one.cpu().contiguous().numpy() for name, one in tensors.items()})
        )

    @classmethod
    @cache
    def bundled(cls, dimensions: int) -> "Model":
        return cls.read(BUNDLED / f"nuclei-{dimensions}d.safetensors")

    @classmethod
    def read(cls, path: Path) -> "Model":
        path = path.expanduser()
        try:
            with safe_open(path, "np") as file:
                design = TypeAdapter(Design).validate_python(json.loads((file.metadata() or {})[KEY]))
            if not design.sound:
                raise ValueError(design)
            model = cls(design, path.read_bytes())
            _folded(design, model.weights)
        except OSError as error:
            raise EmbryoDBError(f"The model {path} cannot be opened. Check its path.") from error
        except (SafetensorError, KeyError, ValueError, TypeError) as error:
            raise EmbryoDBError(
                f"{path} is damaged, or no segmentation model. Give a file from `embryodb train segment`."
            ) from error
        return model

    def to_bytes(self) -> bytes:
        return save(load(self.weights), {KEY: TypeAdapter(Design).dump_json(self.design).decode()})

    @property
    def shape(self) -> Design:
        """The part of the design that the weights depend on."""
        design = self.design
        return Design(design.dimensions, design.head, design.channels, design.widths, design.stride)

    def predict(self, pixels: np.ndarray, augment: bool = False, device: Any = None) -> Array:
        """From normalised C, Z, Y, X to Z, Y, X, output. A 2D network takes each plane alone.

        Args:
            augment: Average over all flips, and over swapping Y and X.
            device: Of torch, on which the outputs are made and left. By default numpy holds them.
        """
        network, given = _ready(self.shape, self.weights, device), moved(pixels, device)
        outputs, xp, d = network(given), namespace(given), self.design.dimensions
        views = list(product([False, True], repeat=d + 1))[1:] if augment else []
        for swap, *flips in views:
            axes = [at for at, flip in enumerate(flips, 3 - d) if flip]
            view = xp.flip(given, [1 + at for at in axes])
            seen = xp.flip(network(view.mT).swapaxes(1, 2) if swap else network(view), axes)
            if self.design.head == "spatial":
                for y in (d, 2 * d) if swap else ():  # of the offsets, and of the bandwidths
                    seen[..., [y, y + 1]] = seen[..., [y + 1, y]]
                for at in axes:
                    seen[..., at + d - 1] *= -1
            outputs += seen
        return outputs / (1 + len(views)) if augment else outputs


def _folded(design: Design, weights: bytes) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each layer's weights and bias, with its batch norm folded in. They must be finite, and fit the design."""
    tensors, d = load(weights), design.dimensions

    def tensor(name: str, *shape: int) -> np.ndarray:
        if tensors[name].shape != shape or not np.isfinite(tensors[name]).all():
            raise ValueError(name)
        return tensors[name].astype(np.float32)

    cell = design.stride**d * design.outputs
    layers = {"head": (tensor("head.weight", cell, design.widths[0]), tensor("head.bias", cell))}
    for name, (given, made, kernel, _) in design.layers.items():
        gain, bias, mean, variance = (
            tensor(f"{name}.1.{one}", made) for one in ("weight", "bias", "running_mean", "running_var")
        )
        gain /= np.sqrt(variance + NORM_EPSILON)
        layers[name] = (tensor(f"{name}.0.weight", made, given, *[kernel] * d).T * gain).T, bias - gain * mean
    return layers


@lru_cache(maxsize=2)
def _ready(design: Design, weights: bytes, device: Any) -> Callable[[Array], Array]:
    if device is None:
        from embryodb.segmentation import convolution

        return convolution.prepared(design, _folded(design, weights))
    from embryodb.segmentation import network

    return network.prepared(design, _folded(design, weights), device)
