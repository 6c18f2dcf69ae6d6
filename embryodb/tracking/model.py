"""The multilayer perceptrons that score events, and their file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from embryodb.core.arrays import Floats, Ints
from embryodb.core.errors import EmbryoDBError

BUILT_IN = Path(__file__).with_name("default.safetensors")
BATCH = 8192  # events scored at a time, within the processor's cache

Network = list[Any]  # weights and biases in turn; arrays, or tensors in training
Networks = dict[str, Network]  # by what each scores


def forward(network: Network, features: Any) -> Any:
    """Each feature is kept in one piece, along which numpy adds and compares quickest."""
    values = features.swapaxes(-1, -2)
    for layer in range(0, len(network), 2):
        if layer and isinstance(values, np.ndarray):
            np.maximum(values, np.zeros(values.shape[-1], values.dtype), out=values)
        elif layer:
            values = values.relu()
        values = network[layer].T @ values
        values += network[layer + 1][:, None]
    return values.swapaxes(-1, -2)


def predict(
    network: Network, features: Callable[..., Floats], columns: Sequence[Ints | Floats] | Ints
) -> Floats:
    """The network's outputs for the features of each event, whose arguments are in `columns`."""
    found = np.empty((len(columns[0]), len(network[-1])), np.float32)
    for start in range(0, len(found), BATCH):
        batch = slice(start, start + BATCH)
        found[batch] = forward(network, features(*(column[batch] for column in columns)))
    return found


@dataclass(frozen=True)
class Model:
    rounds: list[Networks]
    joint: Networks  # the classifiers of overlapping candidates
    appearance: Networks = field(default_factory=dict)  # the embedding of pixels, if `train track` had images

    def arrays(self) -> dict[str, Floats]:
        groups = {str(number): networks for number, networks in enumerate(self.rounds)}
        return {
            f"{group}.{name}.{layer}": values
            for group, networks in (groups | {"joint": self.joint, "appearance": self.appearance}).items()
            for name, network in networks.items()
            for layer, values in enumerate(network)
        }

    def to_bytes(self) -> bytes:
        return save(
            {name: np.ascontiguousarray(values, np.float32) for name, values in self.arrays().items()}
        )


@cache
def built_in_model() -> Model:
    return _from_arrays(load_file(BUILT_IN))


def read_model(path: Path | None) -> Model:
    if path is None:
        return built_in_model()
    try:
        model = _from_arrays(load_file(Path(path).expanduser()))
    except OSError as error:
        raise EmbryoDBError(f"{path} cannot be read. Give the file that `train track` wrote.") from error
    except (SafetensorError, ValueError, TypeError):
        model = Model([], {})
    shapes = [
        {name: one.shape for name, one in Model(m.rounds, m.joint).arrays().items()}
        for m in (model, built_in_model())
    ]
    if shapes[0] != shapes[1] or not all(np.isfinite(one).all() for one in model.arrays().values()):
        raise EmbryoDBError(f"{path} is no tracking model of this version. Make one with `train track`.")
    return model


def _from_arrays(arrays: dict[str, Floats]) -> Model:
    groups: dict[str, Networks] = {}
    for key in sorted(arrays):
        group, name, _ = key.split(".")
        groups.setdefault(group, {}).setdefault(name, []).append(arrays[key].astype(np.float32))
    joint, appearance = groups.pop("joint", {}), groups.pop("appearance", {})
    return Model(list(groups.values()), joint, appearance)
