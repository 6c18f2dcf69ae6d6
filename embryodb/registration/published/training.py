"""Train the matching network on clouds and simulated warps of them, where every match is known."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from embryodb.core.geometry import smooth_field
from embryodb.core.lineage import Floats, Ints
from embryodb.core.point_cloud import FEWEST, PointCloud
from embryodb.core.training import AdamW, Schedule, train
from embryodb.registration.published.dgmc import Network, graph_of, likeness
from embryodb.registration.published.icp import normalised, resolution

LARGEST = 1200  # nuclei in a training pair
CANDIDATES, ROUNDS = 12, 4  # of consensus; fewer than in use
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
        score, near = first.topk(min(CANDIDATES, len(fixed)))
        for _ in range(ROUNDS):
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
