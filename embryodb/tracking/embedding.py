"""An embedding of a sample of each nucleus's voxels: LineageTracer, from Lalit's dissertation. Needs torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from embryodb.core.arrays import Floats, Ints
from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Image, normalised
from embryodb.core.parallel import in_threads
from embryodb.tracking import parameters as p
from embryodb.tracking.graph import Detections, LinkEstimate, nearest
from embryodb.tracking.model import Networks, forward
from embryodb.tracking.training import OptimiserSettings, train_networks


@dataclass(frozen=True)
class VoxelSamples:
    points: Floats  # (nuclei, POINTS, features): offset, intensity and the backbone's response
    encoding: Floats  # (nuclei, features), of the position

    @classmethod
    def of(cls, points: Floats, nuclei: Detections) -> "VoxelSamples":
        angles = nuclei.position.T[:, :, None] * (np.pi / 2 * 2 ** np.arange(p.OCTAVES))
        angles = angles.reshape(len(nuclei), -1)
        return cls(points, np.hstack([np.sin(angles), np.cos(angles)], dtype=np.float32))

    def forward(self, networks: Networks, rows: Ints | slice) -> torch.Tensor:
        outputs = forward(networks["points"], torch.from_numpy(self.points[rows]).float())
        attention, outputs = outputs[..., :1].softmax(1), outputs[..., 1:]
        pooled = outputs.mean(1), outputs.amax(1), (attention * outputs).sum(1)
        inputs = torch.cat([*pooled, torch.from_numpy(self.encoding[rows])], 1)
        return torch.nn.functional.normalize(forward(networks["clouds"], inputs))

    def embed(self, networks: Networks) -> Floats:
        tensors = {name: list(map(torch.from_numpy, network)) for name, network in networks.items()}
        starts = range(0, len(self.points), p.BATCH_ROWS)
        try:
            return torch.cat([self.forward(tensors, slice(at, at + p.BATCH_ROWS)) for at in starts]).numpy()
        except (KeyError, IndexError, RuntimeError) as error:
            raise EmbryoDBError(
                "The model was trained on another kind of image, 2D or 3D. Train one on images like these."
            ) from error


def sample_voxels(
    image: Image,
    channel: int,
    masks: Image,
    frames: Sequence[int],
    backbone: Callable[[np.ndarray], np.ndarray],
) -> Floats:
    """The points of every mask, by frame and label. `backbone` takes normalised CZYX to ZYX and features."""

    def of_frame(frame: int) -> Floats:
        labels, pixels = masks.volume(frame), normalised(image.volume(frame, channel)[None])
        inside = np.flatnonzero(labels)
        inside = inside[np.argsort(labels.flat[inside], kind="stable")]
        _, first, sizes = np.unique(labels.flat[inside], return_index=True, return_counts=True)
        strata = (
            np.arange(p.POINTS) + np.random.default_rng(frame).random((len(first), p.POINTS))
        ) / p.POINTS
        voxel = np.unravel_index(inside[first[:, None] + (strata * sizes[:, None]).astype(int)], labels.shape)
        position = np.stack(voxel, axis=-1) * image.spacing
        offset = position - position.mean(axis=1, keepdims=True)
        offset /= np.median(offset.std(axis=(1, 2))) + p.TINY
        values = np.arcsinh(pixels[0][voxel])[..., None], np.arcsinh(backbone(pixels)[voxel])
        return np.concatenate([offset, *values], axis=-1).astype(np.float16)

    return np.concatenate(in_threads(of_frame, frames, "Sampling pixels"))


def train_embedding(
    movies: Sequence[tuple[VoxelSamples, Detections, LinkEstimate]], settings: OptimiserSettings
) -> Networks:
    """Draw the nuclei of a track together, and push its nearest neighbours away, by the hard triplet loss."""
    anchors = [
        (*one, row)
        for one in movies
        for row in np.flatnonzero(one[2].next >= 0)[:: 1 + len(one[1]) // 20_000]
    ]

    def loss(networks: Networks, _: int) -> torch.Tensor:
        samples, nuclei, truth, row = anchors[settings.rng.integers(len(anchors))]
        tracks = nearest(nuclei.tree, nuclei.position[:, [row]], nuclei.frame[[row]], p.BATCH_TRACKS)[1][:, 0]
        views = [tracks[(tracks >= 0) & (truth.next[tracks] >= 0)]]
        for _ in range(p.VIEW_SPAN):
            views.append(np.where(truth.next[views[-1]] < 0, views[-1], truth.next[views[-1]]))
        rows = np.concatenate([views[0], *settings.rng.permutation(views[1:])[: p.VIEWS - 1]])
        vectors = samples.forward(networks, rows)
        distance = (2 + p.SQUARED_DISTANCE_FLOOR - 2 * vectors @ vectors.T).sqrt()
        same = torch.from_numpy(truth.first[rows] == truth.first[rows, None])
        hardest_positive, hardest_negative = (distance * same).amax(1), (distance + 2 * same).amin(1)
        return (hardest_positive - hardest_negative + p.TRIPLET_MARGIN).relu().mean()

    first = movies[0][0]
    inputs = {
        "points": torch.from_numpy(first.points[:2000]).float().flatten(0, 1),
        "clouds": torch.tensor([[-1], [1]]).float().expand(2, 3 * p.POINT_WIDTH + first.encoding.shape[1]),
    }
    layers = {
        "points": (p.POINT_WIDTH, p.POINT_WIDTH + 1),
        "clouds": (2 * p.EMBEDDING_WIDTH, p.EMBEDDING_WIDTH),
    }
    return train_networks(loss, min(len(anchors) // p.BATCH_TRACKS + 30, 300), inputs, layers, {}, settings)
