"""What a model is, apart from its weights."""

from dataclasses import dataclass
from typing import Literal

Head = Literal["spatial", "classes", "three-class", "discriminative", "cosine"]

FEATURES = 8  # the length of a discriminative or cosine embedding
BACKGROUND, INNER, OUTER, TIP = range(4)
SHARED = -1  # the label of a pixel that lies in several masks
DIAMETERS = {2: 20.0, 3: 12.0}  # of an object as networks see it, in pixels


@dataclass(frozen=True)
class Design:
    """The network's shape, and how to read its outputs. Lengths are pixels of the network's grid."""

    dimensions: Literal[2, 3]
    head: Head = "spatial"
    channels: int = 1
    widths: tuple[int, ...] = (32, 64, 96, 128)  # of each level
    stride: int = 2  # of the first level
    zoom: tuple[float, float, float] | None = None  # from the training images; None adapts to each image
    voxel_size: tuple[float, float, float] | None = None  # of the images that `zoom` applies to
    smallest: float = 8.0  # an object's area or volume
    foreground: float = 0.5  # the least probability of an object's pixel
    seediness: float = 0.5  # the least of an object's best pixel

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
