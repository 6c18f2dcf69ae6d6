"""Muon (Jordan et al., 2024) for the convolutions, and Adam for the rest. Its state is plain tensors."""

import torch
from torch import Tensor, nn

from embryodb.segmentation.network import fast_type

DECAY = 0.05


class Optimiser:
    def __init__(self, network: nn.Module) -> None:
        self.weights = dict(network.named_parameters())
        self.state = {f"mean.{name}": torch.zeros_like(one) for name, one in self.weights.items()}
        self.state |= {
            f"square.{name}": torch.zeros_like(one) for name, one in self.weights.items() if one.ndim < 3
        }

    @torch.no_grad()
    def step(self, rate: float, number: int) -> None:
        """Use up the gradients of the step with this number, from 1."""
        nn.utils.clip_grad_norm_(self.weights.values(), 2.0, foreach=True)
        for name, weight in self.weights.items():
            gradient, weight.grad = weight.grad, None
            assert gradient is not None
            mean = self.state[f"mean.{name}"].lerp_(gradient, 0.1)
            if weight.ndim < 3:
                square = self.state[f"square.{name}"].lerp_(gradient.square(), 0.01)
                weight.addcdiv_(mean, (square / (1 - 0.99**number)).sqrt_().add_(1e-8), value=-rate)
            else:
                ahead = gradient.lerp_(mean, 0.9).movedim(1, -1)
                update = _orthogonal(ahead.flatten(1)).reshape(ahead.shape).movedim(-1, 1)
                size = 0.2 * max(len(weight), weight[0].numel()) ** 0.5
                weight.mul_(1 - rate * DECAY).add_(update, alpha=-rate * size)


def _orthogonal(matrix: Tensor) -> Tensor:
    """Bring the singular values near 1, by a Newton-Schulz iteration."""
    matrix = (matrix / (matrix.norm() + 1e-12)).to(fast_type(matrix.device))
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445
        )
    return matrix
