"""What a model is, apart from its weights: a residual U-Net, in 2D or 3D, that does no work at full resolution."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple, TypeVar

Head = Literal["spatial", "classes", "three-class", "discriminative", "cosine"]

FEATURES = 8  # the length of a discriminative or cosine embedding
BACKGROUND, INNER, OUTER, TIP = range(4)
SHARED = -1  # the label of a pixel that lies in several masks
DIAMETERS = {2: 20.0, 3: 10.0}  # of an object as networks see it, in pixels
WIDTHS = {2: (32, 64, 96, 128), 3: (32, 64, 96)}
MOST_ZOOM = 20
STEPS = 1500  # of training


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
