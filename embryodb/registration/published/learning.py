"""Train the matching network on clouds and simulated warps of them, where every match is known."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from embryodb.core.geometry import smooth_field
from embryodb.core.lineage import Floats, Ints
from embryodb.registration.published.clouds import FEWEST, Cloud
from embryodb.registration.published.dgmc import Network, likeness
from embryodb.registration.published.graphs import graph_of

LARGEST = 1200  # nuclei in a training pair
CANDIDATES, ROUNDS = 12, 4  # of consensus; fewer than in use


def warped_copy(cloud: Cloud, rng: np.random.Generator) -> tuple[Cloud, Ints]:
    """The cloud as another specimen might show it, and the original of each nucleus there, or -1."""
    severity = rng.uniform(0, 1)
    lost = min(rng.binomial(len(cloud), 0.08 * severity), len(cloud) - FEWEST)
    kept = rng.permutation(len(cloud))[lost:]
    false = rng.choice(cloud.points, lost // 2) + 0.7 * cloud.spacing * rng.normal(size=(lost // 2, 3))
    points: Floats = np.vstack([cloud.points[kept], false])
    points = points + 0.08 * severity * points @ rng.normal(size=(3, 3))
    points = points + severity * 0.12 * smooth_field(points, 0.7, rng)
    points = points + rng.uniform(0.1, 0.3) * cloud.spacing * rng.normal(size=points.shape)
    return Cloud.of(points), np.r_[kept, np.full(len(false), -1)]


def learn(clouds: Sequence[Cloud], steps: int, seed: int) -> Network:
    """Fit a network, on one pair of clouds a step."""
    rng, colours = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        network = Network()
    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = 4e-3 * min((step + 1) / 30, 1 - step / steps)
        fixed = clouds[int(rng.integers(len(clouds)))].thinned(LARGEST, rng)
        moving, source = warped_copy(fixed, rng)
        ours, theirs, truth = graph_of(moving), graph_of(fixed), torch.from_numpy(source)
        first = likeness(network.embedding(ours), network.embedding(theirs))
        score, near = first.topk(min(CANDIDATES, len(fixed)))
        for _ in range(ROUNDS):
            score = score + network.agreement(ours, theirs, near, score.softmax(dim=1), colours)
        right = near == truth[:, None]
        loss = cross_entropy(first, truth, ignore_index=-1) + cross_entropy(score, right.float())
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        if (step + 1) % 250 == 0:
            logging.getLogger("embryodb").info("step %d of %d: loss %.2f", step + 1, steps, loss.item())
    return network


def accuracy_on_warps(network: Network, clouds: Sequence[Cloud], seed: int) -> float:
    """The share of nuclei whose likeliest partner is their original, in new warped copies."""
    rng, shares = np.random.default_rng(seed), []
    for index in rng.integers(len(clouds), size=20):
        fixed = clouds[index].thinned(LARGEST, rng)
        moving, source = warped_copy(fixed, rng)
        chosen = network.candidates(moving, fixed, None, seed)[0][:, 0]
        shares.append(np.mean((chosen == source)[source >= 0]))
    return float(np.mean(shares))
