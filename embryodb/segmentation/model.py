"""A trained network as one safetensors file, with its design in the header."""

import hashlib
import json
import os
import threading
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import product
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from embryodb.core.errors import EmbryoDBError
from embryodb.segmentation.design import Design
from embryodb.segmentation.network import LAYOUTS, Layer, Network, best_device, fast_type

KEY = "embryodb.segmentation.1"
BUNDLED = Path(__file__).parent / "models"
BATCH_PIXELS = 2**20  # of planes that go through a 2D network together

# As many threads may run a network at once as torch's own threads leave room for.
_TURNS = threading.Semaphore(max((os.cpu_count() or 1) // torch.get_num_threads(), 1))


@dataclass(frozen=True)
class Model:
    design: Design
    weights: bytes  # as safetensors, so that a model pickles as plain data

    def __repr__(self) -> str:
        return f"Model({self.design}, {hashlib.sha256(self.weights).hexdigest()})"

    @classmethod
    def of(cls, network: Network) -> "Model":
        tensors = {name: one.half() if one.ndim > 2 else one for name, one in network.state_dict().items()}
        return cls(network.design, save({name: one.cpu().contiguous() for name, one in tensors.items()}))

    @classmethod
    @cache
    def bundled(cls, dimensions: int) -> "Model":
        return cls.read(BUNDLED / f"nuclei-{dimensions}d.safetensors")

    @classmethod
    def read(cls, path: Path) -> "Model":
        path = path.expanduser()
        try:
            with safe_open(path, "pt") as file:
                design = TypeAdapter(Design).validate_python(json.loads((file.metadata() or {})[KEY]))
            if not design.sound:
                raise ValueError(design)
            model = cls(design, path.read_bytes())
            _ready(model.shape, model.weights)
        except OSError as error:
            raise EmbryoDBError(f"The model {path} cannot be opened. Check its path.") from error
        except (SafetensorError, KeyError, ValidationError, ValueError, RuntimeError) as error:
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

    def predict(self, pixels: np.ndarray, augment: bool = False) -> np.ndarray:
        """From normalised C, Z, Y, X to Z, Y, X, output. A 2D network takes each plane alone.

        Args:
            augment: Average over all flips, and over swapping Y and X.
        """
        d, given = self.design.dimensions, torch.from_numpy(pixels)
        step = max(BATCH_PIXELS // pixels[0, 0].size, 1)
        batches = given.movedim(1, 0).split(step) if d == 2 else [given[None]]
        views = list(product([False, True][: 1 + augment], repeat=d + 1))
        outputs = torch.empty(*pixels.shape[1:], self.design.outputs)
        with _TURNS, torch.inference_mode():
            for batch, into in zip(batches, outputs.split(step) if d == 2 else [outputs[None]], strict=True):
                into.copy_(self._seen(batch, *views[0]))
                for view in views[1:]:
                    into.add_(self._seen(batch, *view).cpu())
        return (outputs.div_(len(views)) if augment else outputs).numpy()

    def _seen(self, batch: torch.Tensor, swap: bool, *flips: bool) -> torch.Tensor:
        """The outputs for one view of a batch, turned back."""
        d, axes = self.design.dimensions, [at for at, flip in enumerate(flips) if flip]
        batch = batch.flip([2 + at for at in axes]) if axes else batch
        batch = batch.mT if swap else batch
        margins = [side for size in reversed(batch.shape[2:]) for side in (0, -size % self.design.multiple)]
        outputs = _ready(self.shape, self.weights)(functional.pad(batch, margins).to(best_device()))
        outputs = outputs[(slice(None), *map(slice, batch.shape[2:]))]
        outputs = outputs.transpose(-2, -3) if swap else outputs
        outputs = outputs.flip([1 + at for at in axes]) if axes else outputs
        if self.design.head == "spatial":
            for y in (d, 2 * d) if swap else ():  # of the offsets, and of the bandwidths
                outputs[..., [y, y + 1]] = outputs[..., [y + 1, y]]
            for at in axes:
                outputs[..., 2 + at] *= -1
        return outputs


@lru_cache(maxsize=2)
def _ready(design: Design, weights: bytes) -> Network:
    """The network with its batch norms folded in, in the fastest layout and precision."""
    with torch.device("meta"):  # so that a design claims no memory that its weights do not fill
        network = Network(design).eval()
    network.load_state_dict({name: one.float() for name, one in load(weights).items()}, assign=True)
    for layer in [one for one in network.modules() if isinstance(one, Layer)]:
        layer[0] = fuse_conv_bn_eval(layer[0], layer.pop(1))  # type: ignore[type-var, arg-type]
    device = best_device()
    return network.to(device, fast_type(device), memory_format=LAYOUTS[design.dimensions])  # type: ignore[call-overload]
