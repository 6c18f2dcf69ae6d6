"""`train match`: train a matching network on the nuclei of an atlas."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embryodb.atlas import AtlasLike, open
from embryodb.core.errors import EmbryoDBError
from embryodb.core.files import new_output
from embryodb.core.options import require_torch, several
from embryodb.core.point_cloud import FEWEST
from embryodb.core.report import Report
from embryodb.core.text import counted
from embryodb.registration.published.icp import normalised
from embryodb.store.specimens import read_lineage

STEPS = 3000
FRAMES = 600  # about the most that are used, spread over the specimens


@dataclass(frozen=True)
class TrainedMatcher(Report):
    out: Path
    frames: int
    accuracy: float  # of the network alone, on warps that it has not seen of the same frames

    def __str__(self) -> str:
        return (
            f"Wrote {self.out}, trained on {counted(self.frames, 'frame')}. It matches {self.accuracy:.0%} of "
            "nuclei in new warps of them; between real embryos expect fewer."
        )


def train_match(
    atlas: AtlasLike, *specimens: str | Sequence[str], out: str | Path, steps: int = STEPS, seed: int = 0
) -> TrainedMatcher:
    """Train the network of `register --method dgmc` on simulated warps of your own nuclei.

    It needs no names or tracks, and does not change the atlas.

    Args:
        specimens: Whose frames to train on, above all the target's. By default every specimen's.
        out: A new file for the model, in the safetensors format.
        steps: How many pairs of clouds to train on.
        seed: Of the first weights and the warps.
    """
    if steps < 1 or seed < 0:
        raise EmbryoDBError("--steps must be 1 or more, and --seed 0 or more.")
    snapshot, out = open(atlas).snapshot, Path(out).expanduser().absolute()
    names = several(specimens) or snapshot.specimens
    clouds = []
    for name in names:
        lineage = read_lineage(snapshot, name)
        frames, counts = np.unique(lineage.frame, return_counts=True)
        frames = frames[counts >= FEWEST]
        for frame in frames[:: -1 - len(frames) * len(names) // FRAMES]:
            with suppress(EmbryoDBError):  # a flat frame teaches nothing
                clouds.append(normalised(lineage.position[lineage.rows_at(frame)]))
    if not clouds:
        raise EmbryoDBError(
            f"{snapshot.root}: no frame of these specimens has {FEWEST} nuclei or more in three dimensions. "
            "Import or name one that does."
        )
    require_torch("Learned matching")
    from safetensors.torch import save

    from embryodb.registration.published.dgmc import accuracy_on_warps, train_network

    with new_output(out, snapshot.root) as staged:
        network = train_network(clouds, steps, seed)
        staged.write_bytes(save(network.state_dict()))
    return TrainedMatcher(out, len(clouds), accuracy_on_warps(network, clouds, seed + 1))
