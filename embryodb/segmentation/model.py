"""A trained network as one safetensors file, with its design in the header."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from embryodb.core.devices import Array, moved, namespace
from embryodb.core.errors import EmbryoDBError
from embryodb.segmentation import convolution
from embryodb.segmentation.design import Design

if TYPE_CHECKING:
    from embryodb.segmentation.network import Network

KEY = "embryodb.segmentation.1"
BUNDLED = Path(__file__).parent / "models"
NORM_EPSILON = 1e-5  # torch's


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
        return convolution.prepared(design, _folded(design, weights))
    from embryodb.segmentation import network

    return network.prepared(design, _folded(design, weights), device)
