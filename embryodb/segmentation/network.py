"""The network in torch, for training and for GPUs."""

from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from embryodb.segmentation.model import Design, unet


class Conv3d(nn.Conv3d):
    """Asks for oneDNN. Left to choose, torch gives one small float32 volume to a kernel five times as slow."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training or input.type() != "torch.FloatTensor" or not torch.backends.mkldnn.is_available():
            return super().forward(input)
        geometry = self.padding, self.stride, self.dilation, self.groups
        return torch.ops.aten.mkldnn_convolution(input, self.weight, self.bias, *geometry)


CONVOLUTIONS = {2: nn.Conv2d, 3: Conv3d}
NORMS = {2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
LAYOUTS = {2: torch.channels_last, 3: torch.channels_last_3d}


def fast_type(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it, as it is slow where it is emulated."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


class Network(nn.Module):
    """The first layer takes a stride, and the last gives each of its cells' pixels their own outputs."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design, d = design, design.dimensions
        for name, (given, made, kernel, stride) in design.layers.items():
            convolution = CONVOLUTIONS[d](given, made, kernel, stride, (kernel - 1) // 2, bias=False)
            parent: nn.Module = self
            for part in name.split(".")[:-1]:
                parent = cast(nn.Module, parent._modules.setdefault(part, nn.ModuleList()))
            parent.add_module(name.split(".")[-1], nn.Sequential(convolution, NORMS[d](made)))
        self.head = nn.Linear(design.widths[0], design.stride**d * design.outputs)
        with torch.no_grad():  # the pixels of a cell start alike
            self.head.weight.copy_(0.1 * self.head.weight[: design.outputs].repeat(design.stride**d, 1))
            self.head.bias.zero_()

    def forward(self, pixels: Tensor) -> Tensor:
        """From normalised (batch, channel, *space) to (batch, *space, output)."""
        return _outputs(
            self.design, lambda name, given: self.get_submodule(name)(given), pixels, pixels.dtype
        )


def prepared(
    design: Design, weights: Mapping[str, tuple[np.ndarray, np.ndarray]], device: torch.device
) -> Callable[[Tensor], Tensor]:
    """The network with each layer's weights and bias, from normalised C, Z, Y, X to Z, Y, X, output."""
    d, precision = design.dimensions, fast_type(device)
    tensors = {
        name: [laid_out(torch.tensor(one).to(device, precision)) for one in pair]
        for name, pair in weights.items()
    }

    def apply(name: str, given: Tensor) -> Tensor:
        weight, bias = tensors[name]
        if name == "head":
            return functional.linear(given, weight, bias)
        _, _, kernel, stride = design.layers[name]
        return (functional.conv2d if d == 2 else functional.conv3d)(
            given, weight, bias, stride, (kernel - 1) // 2
        )

    def predict(pixels: Tensor) -> Tensor:
        margins = [side for size in reversed(pixels.shape[-d:]) for side in (0, -size % design.multiple)]
        batch = functional.pad(pixels.movedim(1, 0) if d == 2 else pixels[None], margins)
        outputs = _outputs(design, apply, batch, precision)
        return outputs.flatten(0, d - 2)[tuple(map(slice, pixels.shape[1:]))].float()

    return predict


def laid_out(tensor: Tensor) -> Tensor:
    """With channels last, which is faster but for Apple's GPU, where not every operation takes it."""
    last = tensor.ndim > 3 and tensor.device.type != "mps"
    return tensor.contiguous(memory_format=LAYOUTS[tensor.ndim - 2] if last else torch.contiguous_format)


def _outputs(
    design: Design, apply: Callable[[str, Tensor], Tensor], pixels: Tensor, precision: torch.dtype
) -> Tensor:
    d = design.dimensions

    def layer(name: str, given: Tensor, residual: Tensor | None = None, relu: bool = True) -> Tensor:
        made = apply(name, given) if residual is None else apply(name, given).add_(residual)
        return made.relu_() if relu else made

    def merge(coarse: Tensor, skip: Tensor) -> Tensor:  # in planes, as Apple's GPU may not upsample volumes
        if d == 3 and coarse.device.type == "mps":
            planes = coarse.repeat_interleave(2, 2).flatten(1, 2)
            return functional.interpolate(planes, scale_factor=2.0).view_as(skip) + skip
        return functional.interpolate(coarse, scale_factor=2.0).add_(skip)

    made = unet(design, layer, merge, laid_out(torch.asinh(4 * pixels).to(precision)))
    cells = apply("head", made.movedim(1, -1)).unflatten(-1, (*[design.stride] * d, -1))
    order = [axis for at in range(1, d + 1) for axis in (at, at + d)]
    return cells.permute(0, *order, -1).reshape(len(pixels), *pixels.shape[2:], -1)
