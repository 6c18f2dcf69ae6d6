"""An embedding of each nucleus's pixels as a point cloud: LineageTracer, from Lalit's dissertation. Needs torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from embryodb.core.errors import EmbryoDBError
from embryodb.core.image import Image, in_threads
from embryodb.core.intensity import normalised
from embryodb.core.lineage import Floats, Ints
from embryodb.segmentation.model import Model as Segmenter
from embryodb.tracking.descent import Pace, descend
from embryodb.tracking.guess import Guess
from embryodb.tracking.model import Round, forward
from embryodb.tracking.movie import Movie

POINTS = 64  # sampled from each mask
OCTAVES = 4  # of the positional encoding
WIDTH, SIZE = 32, 32  # of a point's description, and of the embedding
TRACKS, VIEWS, MARGIN = 24, 3, 0.2  # a batch has so many tracks, and nuclei of each
NEAR = 3  # the most steps between the nuclei of one track in a batch


@dataclass(frozen=True)
class Clouds:
    points: Floats  # (nuclei, POINTS, features): offset, intensity and the segmentation network's response
    places: Floats  # (nuclei, features): the positional encoding

    def embedded(self, networks: Round, rows: Ints | slice) -> torch.Tensor:
        described = forward(networks["points"], torch.from_numpy(self.points[rows]).float())
        weight, described = described[..., :1].softmax(1), described[..., 1:]
        pooled = [
            described.mean(1),
            described.amax(1),
            (weight * described).sum(1),
            torch.from_numpy(self.places[rows]),
        ]
        return torch.nn.functional.normalize(forward(networks["clouds"], torch.cat(pooled, 1)))

    def embed(self, networks: Round) -> Floats:
        tensors = {name: list(map(torch.from_numpy, network)) for name, network in networks.items()}
        try:
            batches = [
                self.embedded(tensors, slice(at, at + 1024)) for at in range(0, len(self.points), 1024)
            ]
        except (KeyError, IndexError, RuntimeError) as error:
            raise EmbryoDBError(
                "The model learnt from another kind of image, flat or in depth. Train one on images like these."
            ) from error
        return torch.cat(batches).numpy()


def sample_points(image: Image, channel: int, masks: Image, frames: Sequence[int]) -> Floats:
    """The points of every mask, by frame and label."""
    segmenter = Segmenter.bundled(2 if image.flat else 3)

    def of_frame(frame: int) -> Floats:
        labels, pixels = masks.volume(frame), normalised(image.volume(frame, channel)[None])
        inside = np.flatnonzero(labels)
        inside = inside[np.argsort(labels.flat[inside], kind="stable")]
        _, first, sizes = np.unique(labels.flat[inside], return_index=True, return_counts=True)
        spread = (np.arange(POINTS) + np.random.default_rng(frame).random((len(first), POINTS))) / POINTS
        voxel = np.unravel_index(inside[first[:, None] + (spread * sizes[:, None]).astype(int)], labels.shape)
        place = np.stack(voxel, axis=-1) * image.spacing
        offset = place - place.mean(axis=1, keepdims=True)
        offset /= np.median(offset.std(axis=(1, 2))) + 1e-9
        response = np.arcsinh(segmenter.predict(pixels)[voxel])
        return np.concatenate([offset, np.arcsinh(pixels[0][voxel])[..., None], response], axis=-1).astype(
            np.float16
        )

    return np.concatenate(in_threads(of_frame, frames, "Sampling pixels"))


def make_clouds(points: Floats, movie: Movie) -> Clouds:
    angles = (movie.position.T[:, :, None] * (np.pi / 2 * 2.0 ** np.arange(OCTAVES))).reshape(len(movie), -1)
    return Clouds(points, np.hstack([np.sin(angles), np.cos(angles)], dtype=np.float32))


def learn_appearance(movies: Sequence[tuple[Clouds, Movie, Guess]], pace: Pace) -> Round:
    """Draw the nuclei of a track together, and push its nearest neighbours away, by the hard triplet loss."""
    anchors = [
        (*one, row)
        for one in movies
        for row in np.flatnonzero(one[2].after >= 0)[:: 1 + len(one[1]) // 20_000]
    ]

    def loss(networks: Round, _: int) -> torch.Tensor:
        clouds, movie, truth, row = anchors[pace.rng.integers(len(anchors))]
        tracks = movie.finder.nearest(movie.position[:, [row]], movie.step[[row]], TRACKS)[1][:, 0]
        views = [tracks[(tracks >= 0) & (truth.after[tracks] >= 0)]]
        for _ in range(NEAR):
            views.append(np.where(truth.after[views[-1]] < 0, views[-1], truth.after[views[-1]]))
        rows = np.concatenate([views[0], *pace.rng.permutation(views[1:])[: VIEWS - 1]])
        vectors = clouds.embedded(networks, rows)
        distance = (2.0001 - 2 * vectors @ vectors.T).sqrt()
        same = torch.from_numpy(truth.first[rows] == truth.first[rows, None])
        return ((distance * same).amax(1) - (distance + 2 * same).amin(1) + MARGIN).relu().mean()

    points, places = movies[0][0].points, movies[0][0].places
    samples = {
        "points": torch.from_numpy(points[:2000]).float().flatten(0, 1),
        "clouds": torch.tensor([[-1.0], [1.0]]).expand(2, 3 * WIDTH + places.shape[1]),
    }
    layers = {"points": (WIDTH, WIDTH + 1), "clouds": (2 * SIZE, SIZE)}
    return descend(loss, min(len(anchors) // TRACKS + 30, 300), samples, layers, {}, pace)
