"""Train the network that finds a lineage's errors, in about 3 CPU minutes: python -m recipes.error_model.

The movies are those that the tracker was trained on, corrupted. The score on every eighth is printed first.
"""

from collections.abc import Iterator

import numpy as np
import torch
from safetensors.numpy import save_file

from embryodb.core.training import AdamW, Schedule, train
from embryodb.tracking.graph import LinkEstimate
from embryodb.tracking.model import Network, forward
from embryodb.tracking.motion import initial_links
from embryodb.tracking.proofreading import BUILT_IN, Evidence
from testbed.proofreading import CORRUPTIONS, Tracked, corrupted, detections, tracked
from testbed.tracking_cases import TRAINING_FRAMES, epic, flat_movie, phallusia, up_to_350

LAYERS, STEPS, BATCH, RATE, WEIGHT_DECAY = (64, 32, 1), 5000, 1024, 5e-3, 0.5
EASY, EASY_SHARE = (
    0.999,
    0.1,
)  # of the right links that the tracker is this sure of, the share that is trained on
MOST_ERRORS = 0.04  # the share of wrong links beyond which nobody would proofread

Example = tuple[np.ndarray, np.ndarray, np.ndarray]  # features, whether each link is wrong, and weights


def movies() -> Iterator[Tracked]:
    rng, kinds = np.random.default_rng(0), list(CORRUPTIONS)
    worms = [up_to_350(worm) for worm in epic(held_out=False)]
    others = [
        *phallusia(held_out=False),
        *(flat_movie(name).during(0, stop) for name, stop in TRAINING_FRAMES.items()),
    ]
    for at, worm in enumerate(worms + worms[1:]):
        yield tracked(corrupted(worm, kinds[at % len(kinds)], rng.uniform(0.7, 1.2), 100 + at))
    for at, case in enumerate(others * 2):
        yield tracked(corrupted(case, kinds[0], rng.uniform(0, 0.6), at))
    for at, case in enumerate([*worms[::6], *others]):  # as another tracker's, with no probabilities
        case = corrupted(case, kinds[0], rng.uniform(0, 0.06), at)
        parent = initial_links(detections(case)).parent
        parent = np.where(rng.random(case.frame.max() + 1)[case.frame] < 0.3, parent, case.parent)
        yield Tracked(case, parent, parent >= 0)


def example(movie: Tracked) -> Example:
    evidence = Evidence(detections(movie.case), LinkEstimate(movie.parent, movie.probability.astype("f4")))
    easy = (evidence.right > EASY) & ~movie.wrong
    kept = ~easy | (np.random.default_rng(0).random(len(easy)) < EASY_SHARE)
    rows = np.flatnonzero(kept & (movie.case.frame > movie.case.frame.min()))
    return evidence.features(rows).astype("f4"), movie.wrong[rows], np.where(easy[rows], 1 / EASY_SHARE, 1)


def fit(examples: list[Example]) -> Network:
    rng, (x, y, weight) = np.random.default_rng(0), map(np.concatenate, zip(*examples, strict=True))
    mean, sd = x.mean(axis=0), np.maximum(x.std(axis=0), 0.2)
    x, y, weight = (torch.tensor(one, dtype=torch.float32) for one in ((x - mean) / sd, y, weight))
    network = []
    for inputs, outputs in zip((x.shape[1], *LAYERS), LAYERS, strict=False):
        network += [rng.normal(0, inputs**-0.5, (inputs, outputs)), np.zeros(outputs)]
    network = [torch.tensor(one, dtype=torch.float32, requires_grad=True) for one in network]

    def loss(_: int) -> torch.Tensor:
        batch = rng.integers(len(y), size=BATCH)
        odds = forward(network, x[batch])[:, 0]
        return torch.nn.functional.binary_cross_entropy_with_logits(odds, y[batch], weight[batch])

    train(loss, AdamW(network, 1.0, WEIGHT_DECAY), Schedule(STEPS, RATE))
    first, bias, *rest = (one.detach().numpy() for one in network)
    return [first / sd[:, None], bias - (mean / sd) @ first, *rest]


def validate(examples: list[Example]) -> None:
    network = fit([one for at, one in enumerate(examples) if at % 8])
    x, y, weight = map(np.concatenate, zip(*examples[::8], strict=True))
    order = np.argsort(-forward(network, x)[:, 0])
    top = order[np.cumsum(weight[order]) <= 2 * y.sum()]
    print(f"Twice as many links as there are errors hold {y[top].sum() / y.sum():.1%} of them.")


def save(network: Network) -> None:
    save_file({str(at): np.ascontiguousarray(one, "f4") for at, one in enumerate(network)}, BUILT_IN)


if __name__ == "__main__":
    made = [example(movie) for movie in movies() if movie.wrong.mean() < MOST_ERRORS]
    validate(made)
    save(fit(made))
