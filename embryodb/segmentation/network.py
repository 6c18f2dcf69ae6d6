"""A residual U-Net, in 2D or 3D, that does no work at full resolution."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from embryodb.segmentation.design import Design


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


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fast_type(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it, as it is slow where it is emulated."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


class Layer(nn.Sequential):
    """A convolution and its batch norm."""

    def __init__(self, dimensions: int, given: int, made: int, kernel: int = 3, stride: int = 1) -> None:
        convolution = CONVOLUTIONS[dimensions](given, made, kernel, stride, (kernel - 1) // 2, bias=False)
        super().__init__(convolution, NORMS[dimensions](made))


class Residual(nn.ModuleList):
    def __init__(self, dimensions: int, width: int, depth: int) -> None:
        super().__init__(Layer(dimensions, width, width) for _ in range(depth))

    def forward(self, given: Tensor) -> Tensor:
        *first, last = self
        made = given
        for layer in first:
            made = layer(made).relu_()
        return last(made).add_(given).relu_()


class Network(nn.Module):
    """The first layer takes a stride, and the last gives each of its cells' pixels their own outputs."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design = design
        d, widths, stride = design.dimensions, design.widths, design.stride
        stem = Layer(d, design.channels, widths[0], stride + 2, stride)
        self.down = nn.ModuleList([stem, *(Layer(d, a, b, 3, 2) for a, b in pairwise(widths))])
        self.encode = nn.ModuleList(Residual(d, width, 2 if at else 1) for at, width in enumerate(widths))
        self.up = nn.ModuleList(Layer(d, b, a, 1) for a, b in pairwise(widths))
        self.decode = nn.ModuleList(
            Residual(d, width, 2 if d == 2 and at < 2 else 1) for at, width in enumerate(widths[:-1])
        )
        self.head = nn.Linear(widths[0], stride**d * design.outputs)
        if self.head.weight.is_meta:  # arithmetic on these would load torch's compiler, which takes a second
            return
        with torch.no_grad():  # the pixels of a cell start alike
            self.head.weight.copy_(0.1 * self.head.weight[: design.outputs].repeat(stride**d, 1))
            self.head.bias.zero_()

    def forward(self, pixels: Tensor) -> Tensor:
        """From normalised (batch, channel, *space) to (batch, *space, output)."""
        d, stride = self.design.dimensions, self.design.stride
        made = torch.asinh(4 * pixels).to(self.head.weight.dtype).contiguous(memory_format=LAYOUTS[d])
        skips = []
        for down, encode in zip(self.down, self.encode, strict=True):
            skips.append(made := encode(down(made).relu_()))
        for at in reversed(range(len(self.up))):
            made = self.decode[at](
                functional.interpolate(self.up[at](made), scale_factor=2.0).add_(skips[at])
            )
        cells = self.head(made.movedim(1, -1)).unflatten(-1, (*[stride] * d, -1))
        order = [axis for at in range(1, d + 1) for axis in (at, at + d)]
        return cells.permute(0, *order, -1).reshape(len(pixels), *pixels.shape[2:], -1)
