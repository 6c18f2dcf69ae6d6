"""Deep graph matching consensus (Fey et al. 2020) on spline convolutions (Fey et al. 2018).

The network is trained on clouds and simulated warps of them, where every match is known.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from embryodb.core.arrays import Floats, Ints, ranks
from embryodb.core.errors import EmbryoDBError
from embryodb.core.geometry import smooth_field
from embryodb.core.point_cloud import FEWEST, PointCloud
from embryodb.core.training import AdamW, Schedule, train
from embryodb.registration.published.icp import normalised, resolution
from embryodb.registration.published.shape_context import local_frames

# Model files depend on the constants down to COLOURS.
NEIGHBOURS = 8
REACHES = (0.15, 0.3, 0.6, 1.2)  # in radii, over which a node sums its surroundings
SURROUNDINGS = 1200  # nuclei used for that
FEATURES = 5 + 4 * len(REACHES)
KNOTS = 3  # of a convolution's kernel, along each axis
FEATURE_GAINS = 5, 2, 30, 3  # bring the components of the two sent vectors to about unit size
LONGEST_PULL = 0.6  # radii: the most by which the offset of the surroundings is divided
LEAST_MASS, LEAST_EXPONENT = 1e-6, -30  # of the surroundings
WIDTH = 32
COLOURS = 16  # random values on each node, which agreeing neighbourhoods pass on alike
CANDIDATES = 20
ROUNDS, SETTLING = 40, 10  # of consensus, and how many of them are left out of the average
MEMORY = 0.9  # the share of earlier rounds' corrections that is kept, so that a wrong match can be undone
UNCLAIMED = 0.01  # the mass of the empty match in Sinkhorn's scaling


class Graph(NamedTuple):
    features: Tensor  # (n, FEATURES)
    neighbours: Tensor  # (n, k)
    basis: Tensor  # (n, KNOTS ** 3, k): each edge's share in each knot; 0 where there is no edge


def graph_of(cloud: PointCloud, contacts: Ints | None = None) -> Graph:
    """Join each nucleus to its nearest neighbours, or to the nearest of the cells that it touches.

    Directions are measured in axes that turn with the cloud and, unlike principal axes, have no arbitrary
    sign: away from the centroid, and towards where the cloud's covariance sends the point.
    """
    points = cloud.position
    covariance = points.T @ points / len(points)
    sent = points @ covariance
    frames = local_frames(points, sent)
    once, twice = (np.einsum("nab,nb->an", frames, vector) for vector in (sent, sent @ covariance))
    a, b, c, d = FEATURE_GAINS
    features = [np.linalg.norm(points, axis=1) - 1, a * once[0], b * once[2] - 1, c * twice[1], d * twice[2]]
    others = cloud.thinned(SURROUNDINGS, np.random.default_rng(0)).position
    squared = torch.cdist(_tensor(points), _tensor(others)).square()
    for reach in REACHES:
        weight = torch.exp((squared / (-2 * reach**2)).clamp(min=LEAST_EXPONENT)).numpy()
        total = weight.sum(axis=1) + LEAST_MASS
        pull = np.einsum("nab,nb->an", frames, weight @ others / total[:, None] - points)
        features += [3 * np.log(total / total.mean()), *(3 * pull / min(reach, LONGEST_PULL))]

    neighbours, linked = _nearest(cloud) if contacts is None else _touching(cloud, contacts)
    offset = frames @ (points[neighbours] - points[:, None]).mT
    at = (np.tanh(offset / resolution(cloud)) + 1) * (KNOTS - 1) / 2
    x, y, z = np.moveaxis(np.maximum(1 - np.abs(at[:, :, None] - np.arange(KNOTS)[:, None]), 0), 1, 0)
    basis = (x[:, :, None, None] * y[:, None, :, None] * z[:, None, None]).reshape(len(points), KNOTS**3, -1)
    basis *= (linked / np.maximum(linked.sum(axis=1, keepdims=True), 1))[:, None]
    return Graph(_tensor(np.column_stack(features)), torch.from_numpy(neighbours), _tensor(basis))


def _nearest(cloud: PointCloud) -> tuple[Ints, Floats]:
    neighbours = cloud.tree.query(cloud.position, range(2, min(NEIGHBOURS + 1, len(cloud)) + 1))[1]
    return neighbours, np.ones(neighbours.shape)


def _touching(cloud: PointCloud, contacts: Ints) -> tuple[Ints, Floats]:
    one, other = np.unique(np.vstack([contacts, contacts[:, ::-1]]), axis=0).T
    rank = ranks(one, -np.linalg.norm(cloud.position[one] - cloud.position[other], axis=1))
    neighbours = np.full((len(cloud), NEIGHBOURS), -1)
    neighbours[one[rank < NEIGHBOURS], rank[rank < NEIGHBOURS]] = other[rank < NEIGHBOURS]
    return np.maximum(neighbours, 0), (neighbours >= 0) * 1.0


def _tensor(values: Floats) -> Tensor:
    return torch.from_numpy(values.astype(np.float32))


class SplineConv(nn.Module):
    """A convolution whose kernel is a linear B-spline of the direction and length of an edge."""

    def __init__(self, width: int):
        super().__init__()
        self.own = nn.Linear(width, width)
        self.kernel = nn.Linear(KNOTS**3 * width, width, bias=False)

    def forward(self, values: Tensor, graph: Graph) -> Tensor:
        return self.own(values) + self.kernel((graph.basis @ _rows(values, graph.neighbours)).flatten(1))


class SplineCNN(nn.Module):
    def __init__(self, width: int, depth: int):
        super().__init__()
        self.layers = nn.ModuleList(SplineConv(width) for _ in range(depth))
        self.out = nn.Linear(width * (depth + 1), width)

    def forward(self, values: Tensor, graph: Graph) -> Tensor:
        found = [values]
        for layer in self.layers:
            found.append(layer(found[-1], graph).relu())
        return self.out(torch.cat(found, dim=1))


class Network(nn.Module):
    """Scores pairs of nodes by their embeddings, then by how well their neighbours' matches agree."""

    def __init__(self) -> None:
        super().__init__()
        self.read = nn.Sequential(nn.Linear(FEATURES, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH))
        self.embed = SplineCNN(WIDTH, 5)
        self.spread = SplineCNN(COLOURS, 1)
        self.judge = nn.Sequential(nn.Linear(COLOURS, 2 * COLOURS), nn.ReLU(), nn.Linear(2 * COLOURS, 1))

    def embedding(self, graph: Graph) -> Tensor:
        return 3 * self.embed(self.read(graph.features), graph)

    def agreement(
        self, ours: Graph, theirs: Graph, near: Tensor, shares: Tensor, rng: torch.Generator
    ) -> Tensor:
        """What one round adds to the scores of the candidates `near`, which are (n, k) nodes of `theirs`."""
        colour = torch.randn(len(near), COLOURS, generator=rng)
        sent = (shares[..., None] * colour[:, None]).flatten(0, 1)
        received = torch.zeros(len(theirs.features), COLOURS).index_add(0, near.flatten(), sent)
        difference = self.spread(colour, ours)[:, None] - _rows(self.spread(received, theirs), near)
        return self.judge(difference.square())[..., 0]

    @torch.no_grad()
    def candidates(
        self, moving: PointCloud, fixed: PointCloud, contacts: tuple[Ints, Ints] | None, seed: int
    ) -> tuple[Ints, Floats]:
        """For each moving nucleus the likeliest fixed ones, best first, and their probabilities."""
        ours, theirs = map(graph_of, (moving, fixed), contacts or (None, None))
        there, most = self.embedding(theirs), min(CANDIDATES, len(fixed))
        blocks = [likeness(block, there).topk(most) for block in self.embedding(ours).split(1024)]
        score, near = map(torch.cat, zip(*blocks, strict=True))
        correction, total = torch.zeros_like(score), torch.zeros_like(score)
        rng = torch.Generator().manual_seed(seed)
        for turn in range(ROUNDS):
            shares = _balanced(((score + correction) / 2).softmax(dim=1), near, len(fixed))
            correction = MEMORY * correction + self.agreement(ours, theirs, near, shares, rng)
            total += shares * (turn >= SETTLING)
        probability, order = (total.double() / (ROUNDS - SETTLING)).sort(descending=True)
        return near.gather(1, order).numpy(), probability.numpy()


def likeness(ours: Tensor, theirs: Tensor) -> Tensor:
    """Minus half the squared distance between embeddings, but for a constant in each row."""
    return ours @ theirs.T - theirs.square().sum(dim=1) / 2


def load_network(model: Path) -> Network:
    network = Network()
    try:
        network.load_state_dict(load_file(Path(model).expanduser()))
    except FileNotFoundError as error:
        raise EmbryoDBError(f"{model} does not exist. Make it with `embryodb train match`.") from error
    except (OSError, SafetensorError, RuntimeError) as error:
        raise EmbryoDBError(f"{model} is no matching model. Make one with `embryodb train match`.") from error
    if not all(weights.isfinite().all() for weights in network.parameters()):
        raise EmbryoDBError(f"{model} has weights that are not numbers. Train it again.")
    return network


def _balanced(shares: Tensor, near: Tensor, count: int) -> Tensor:
    """Sinkhorn's scaling, so that each of `count` nodes is claimed about once."""
    for _ in range(10):
        shares = shares / torch.full((count,), UNCLAIMED).index_add(0, near.flatten(), shares.flatten())[near]
        shares /= shares.sum(dim=1, keepdim=True)
    return shares


def _rows(values: Tensor, index: Tensor) -> Tensor:
    return nn.functional.embedding(index, values)


LARGEST = 1200  # nuclei in a training pair
TRAINING_CANDIDATES, TRAINING_ROUNDS = 12, 4  # of consensus; fewer than in use
LEARNING_RATE = 4e-3
# The simulated differences between specimens, at their most severe. Chosen to span those of real embryos.
MISSING, STRAIN = 0.08, 0.08  # the share of nuclei that are lost; the SD of the affine map's entries
BEND, BEND_LENGTH = 0.12, 0.7  # radii
JITTER, SPURIOUS_OFFSET = (0.1, 0.3), 0.7  # resolutions
TEST_PAIRS = 20


def warped_copy(cloud: PointCloud, rng: np.random.Generator) -> tuple[PointCloud, Ints]:
    """The cloud as another specimen might show it, and the original of each nucleus there, or -1."""
    severity = rng.uniform(0, 1)
    lost = min(rng.binomial(len(cloud), MISSING * severity), len(cloud) - FEWEST)
    kept = rng.permutation(len(cloud))[lost:]
    false = rng.choice(cloud.position, lost // 2) + SPURIOUS_OFFSET * resolution(cloud) * rng.normal(
        size=(lost // 2, 3)
    )
    points: Floats = np.vstack([cloud.position[kept], false])
    points = points + STRAIN * severity * points @ rng.normal(size=(3, 3))
    points = points + severity * BEND * smooth_field(points, BEND_LENGTH, rng)
    points = points + rng.uniform(*JITTER) * resolution(cloud) * rng.normal(size=points.shape)
    return normalised(points), np.r_[kept, np.full(len(false), -1)]


def train_network(clouds: Sequence[PointCloud], steps: int, seed: int) -> Network:
    """Fit a network, on one pair of clouds a step."""
    rng, colours = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        network = Network()

    def loss(step: int) -> torch.Tensor:
        fixed = clouds[int(rng.integers(len(clouds)))].thinned(LARGEST, rng)
        moving, source = warped_copy(fixed, rng)
        ours, theirs, truth = graph_of(moving), graph_of(fixed), torch.from_numpy(source)
        first = likeness(network.embedding(ours), network.embedding(theirs))
        score, near = first.topk(min(TRAINING_CANDIDATES, len(fixed)))
        for _ in range(TRAINING_ROUNDS):
            score = score + network.agreement(ours, theirs, near, score.softmax(dim=1), colours)
        right = near == truth[:, None]
        return cross_entropy(first, truth, ignore_index=-1) + cross_entropy(score, right.float())

    train(loss, AdamW(network.parameters(), max_norm=1.0), Schedule(steps, LEARNING_RATE), "Training")
    return network


def accuracy_on_warps(network: Network, clouds: Sequence[PointCloud], seed: int) -> float:
    """The share of nuclei whose likeliest partner is their original, in new warped copies."""
    rng, shares = np.random.default_rng(seed), []
    for index in rng.integers(len(clouds), size=TEST_PAIRS):
        fixed = clouds[index].thinned(LARGEST, rng)
        moving, source = warped_copy(fixed, rng)
        chosen = network.candidates(moving, fixed, None, seed)[0][:, 0]
        shares.append(np.mean((chosen == source)[source >= 0]))
    return float(np.mean(shares))
