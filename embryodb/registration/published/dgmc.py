"""Deep graph matching consensus (Fey et al. 2020) on spline convolutions (Fey et al. 2018)."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from embryodb.core.errors import EmbryoDBError
from embryodb.core.lineage import Floats, Ints
from embryodb.registration.published.clouds import Cloud
from embryodb.registration.published.graphs import FEATURES, KNOTS, Graph, graph_of

WIDTH = 32
COLOURS = 16  # random values on each node, which agreeing neighbourhoods pass on alike
CANDIDATES = 20
ROUNDS, SETTLING = 40, 10  # of consensus, and how many of them are left out of the average
MEMORY = 0.9  # the share of earlier rounds' verdicts that is kept, so that a wrong match can be undone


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
        self, moving: Cloud, fixed: Cloud, contacts: tuple[Ints, Ints] | None, seed: int
    ) -> tuple[Ints, Floats]:
        """For each moving nucleus the likeliest fixed ones, best first, and their probabilities."""
        ours, theirs = map(graph_of, (moving, fixed), contacts or (None, None))
        there, most = self.embedding(theirs), min(CANDIDATES, len(fixed))
        blocks = [likeness(block, there).topk(most) for block in self.embedding(ours).split(1024)]
        score, near = map(torch.cat, zip(*blocks, strict=True))
        verdict, total = torch.zeros_like(score), torch.zeros_like(score)
        rng = torch.Generator().manual_seed(seed)
        for turn in range(ROUNDS):
            shares = _balanced(((score + verdict) / 2).softmax(dim=1), near, len(fixed))
            verdict = MEMORY * verdict + self.agreement(ours, theirs, near, shares, rng)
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
        shares = shares / torch.full((count,), 0.01).index_add(0, near.flatten(), shares.flatten())[near]
        shares /= shares.sum(dim=1, keepdim=True)
    return shares


def _rows(values: Tensor, index: Tensor) -> Tensor:
    return nn.functional.embedding(index, values)
