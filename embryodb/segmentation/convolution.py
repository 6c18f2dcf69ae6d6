"""The network on a CPU, without torch.

Convolutions of 3 x 3 (x 3) use Winograd's minimal filtering F(4, 3) along every axis (Lavin and Gray, 2016), which
takes a quarter of the multiplications in 2D and an eighth in 3D. The others are direct. A 2D network takes planes as Z.
The kernels have their own SIMD vector, as numba's loop vectoriser keeps no block of sums in registers.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import config, extending, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable

from embryodb.core.parallel import cores, stream
from embryodb.segmentation.model import Design, unet

ROWS = 6  # of a matrix product, whose sums stay in registers
BLOCKS = 12  # of 4 x 4 (x 4) outputs, which are transformed together within the cache
BAND = 16  # rows of the head's outputs, which get their bias while they are in the cache
LINE = 16  # floats in a line of the cache
LEAST_TASK = 2**17  # floats that are worth a thread
FILTER_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24

kernel = numba.njit(cache=True, nogil=True, error_model="numpy")
inlined = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)  # type: ignore[call-overload]
intrinsic: Callable[..., Any] = extending.intrinsic  # whose callers leave out the first argument

# Those by which numba files its cache, which unlike machines may share. NUMBA_CPU_NAME=generic makes them empty.
_FEATURES = get_host_cpu_features() if (_SET := vars(config)["CPU_FEATURES"]) is None else _SET
LANES = 32 if "+avx512f" in _FEATURES else 16  # two registers, so that six vectors hide the latency of an FMA
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


class Filter(NamedTuple):
    weights: np.ndarray  # (Winograd's product,) vector of outputs, input, lane
    bias: np.ndarray
    size: tuple[int, ...]  # as Z, Y, X
    stride: tuple[int, ...]

    @classmethod
    def of(cls, weights: np.ndarray, bias: np.ndarray, stride: int, first: bool) -> "Filter":
        """From torch's output, input and axes. Channels are padded to whole vectors, but for the `first` inputs."""
        made, given, *size = weights.shape
        spare = [(0, 0), (0, 0 if first else -given % LANES), (0, -made % LANES)]
        weights = np.pad(weights.reshape(made, given, -1).T, spare)
        weights = weights.reshape(*weights.shape[:2], -1, LANES).swapaxes(1, 2)
        if size[0] == 3 and stride == 1 and not first:
            transform = reduce(np.kron, [FILTER_TRANSFORM] * len(size)).astype(np.float32)
            weights = np.tensordot(transform, weights, 1)
        else:
            weights = weights.swapaxes(0, 1).reshape(weights.shape[1], -1, LANES)
        (aligned := _zeros(weights.shape))[:] = weights
        return cls(aligned, np.pad(bias, spare[2]), (1, *size)[-3:], (1, *[stride] * len(size))[-3:])


class Features(NamedTuple):
    padded: np.ndarray  # Z, Y, X, channel, with zeros around: 1 before, and enough for whole blocks after
    inner: np.ndarray
    flat: np.ndarray  # `padded`, from the first of `inner`


def prepared(
    design: Design, weights: Mapping[str, tuple[np.ndarray, np.ndarray]]
) -> Callable[[np.ndarray], np.ndarray]:
    """The network with each layer's weights and bias, from normalised C, Z, Y, X to Z, Y, X, output."""
    filters = {
        name: Filter.of(*weights[name], one.stride, name == "down.0") for name, one in design.layers.items()
    }
    return lambda pixels: Pass(design, filters)(pixels, *weights["head"])


@dataclass(frozen=True)
class Pass:
    """One pass of a network over some pixels."""

    design: Design
    filters: Mapping[str, Filter]
    spare: dict[tuple[int, ...], np.ndarray] = field(default_factory=dict)  # by shape, to be used again

    def __call__(self, pixels: np.ndarray, head: np.ndarray, bias: np.ndarray) -> np.ndarray:
        design, sizes, deep = self.design, np.array(pixels.shape[1:]), self.design.dimensions - 2
        shape = sizes + -sizes % design.multiple ** np.array([deep, 1, 1])
        given, image = self._features(shape, design.channels), tuple(map(slice, sizes))

        def compress(part: slice) -> None:  # numpy's own arcsinh is not vectorised
            for z in range(sizes[0])[part]:
                wide = 4 * np.abs(plane := np.moveaxis(pixels[:, z], 0, -1)).clip(max=1e18)
                np.copysign(np.log(wide + np.sqrt(wide * wide + 1)), plane, out=given.inner[image][z])

        _split(compress, sizes[0], pixels.size)
        last = unet(design, self.layer, self.merge, given).inner[..., : head.shape[1]]
        self.spare.clear()
        (planes, rows, columns, width), run = last.shape, design.stride * design.outputs
        outputs = np.empty((*shape, design.outputs), np.float32)
        cells = outputs.reshape(planes, -1, rows, design.stride, columns, run)
        head = head.reshape(-1, 1, design.stride, run, width).mT.copy()
        bias = np.tile(bias.reshape(-1, 1, design.stride, 1, run), (columns, 1))
        bands = [(z, slice(y, y + BAND)) for z in range(planes) for y in range(0, rows, BAND)]

        def apply_head(part: slice) -> None:
            for z, band in bands[part]:
                made = np.matmul(last[z, band, None], head, out=cells[z, :, band])
                made += bias

        _split(apply_head, len(bands), outputs.size)
        return outputs[image]

    def layer(
        self, name: str, given: Features, residual: Features | None = None, relu: bool = True
    ) -> Features:
        """Only Winograd's layers add a residual, and they all rectify."""
        weights, bias, size, stride = self.filters[name]
        shape, width = np.array(given.inner.shape[:3]) // stride, len(bias)
        made, steps = self._features(shape, width), np.array(given.padded.strides) // 4
        if weights.ndim == 4:
            block = np.where(np.array(size) > 1, 4, 1)
            corners = _grid(-(-shape // block)) * block
            starts, ends = corners @ steps[:3], shape - corners
            taps = np.arange(width) + np.arange(width) // LANES * LANES * len(weights)
            added = residual.flat if residual else made.flat[:0]
            apply = partial(_winograd, _grid(block + size - 1) @ steps[:3], added)
        else:
            corner = [self.design.dimensions - 2, 1, 1, 0] - (np.array([*size, 1]) - 1) // 2
            taps, lines = (_grid([*size, steps[2]]) + corner) @ steps, _grid(shape[:2])
            starts, ends = lines * stride[:2] @ steps[:2], lines @ made.padded.strides[:2] // 4
            apply = partial(_direct, shape[2], steps[2] * stride[2], 0.0 if relu else -np.inf)
        apply = partial(apply, given.padded, taps, weights, bias, made.flat)
        _split(lambda part: apply(starts[part], ends[part]), len(starts), made.inner.size)
        if residual:
            self.spare[residual.padded.shape] = residual.padded
        return made

    def merge(self, coarse: Features, skip: Features) -> Features:
        planes, rows, columns, width = coarse.inner.shape
        fine = skip.inner.reshape(planes, -1, rows, 2, 2 * columns * width)

        def add(part: slice) -> None:
            for z in range(planes)[part]:
                fine[z] += coarse.inner[z].repeat(2, axis=1).reshape(rows, 1, -1)

        _split(add, planes, fine.size)
        return skip

    def _features(self, shape: np.ndarray, channels: int) -> Features:
        deep, (planes, rows, columns) = self.design.dimensions - 2, shape.tolist()
        spare = deep * (2 + -planes % 4), 2 + -rows % 4, 2 + 2 * ROWS
        wide = (*(shape + spare).tolist(), channels)
        padded = self.spare.pop(wide) if wide in self.spare else _zeros(wide)
        inner = padded[deep : deep + planes, 1 : 1 + rows, 1 : 1 + columns]
        return Features(padded, inner, padded.ravel()[np.ravel_multi_index((deep, 1, 1, 0), wide) :])


def _grid(shape: Any) -> np.ndarray:
    """A row for each index."""
    return np.indices(shape).reshape(len(shape), -1).T.copy()


def _zeros(shape: tuple[int, ...]) -> np.ndarray:
    """Aligned to the lines of the cache."""
    floats = np.zeros(math.prod(shape) + LINE, np.float32)
    return floats[-floats.ctypes.data // 4 % LINE :][: math.prod(shape)].reshape(shape)


def _split(work: Callable[[slice], None], count: int, floats: int) -> None:
    """Share `count` items, which make this many floats together, among the cores."""
    if (parts := min(cores(), count, floats // LEAST_TASK)) < 2:
        return work(slice(count))
    list(stream(work, [slice(at * count // parts, (at + 1) * count // parts) for at in range(parts)]))


class Vector(types.Type):
    """Floats that LLVM keeps in SIMD registers on any processor. Takes +, - and *, also with a number on the left."""


_VECTOR = Vector("float32 lanes")
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.gep(data, [values[1]])


def _spread(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_FLOATS(None), number, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, LANES)(None))


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    """The floats from a flat index of a contiguous array. Like the others, this checks no bounds."""

    def emit(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load(builder.bitcast(_address(context, builder, *call), _FLOATS.as_pointer()), align=4)

    return _VECTOR(array, types.intp), emit


@intrinsic
def broadcast(_: Any, array: Any, at: Any) -> Any:
    """One float in every lane."""

    def emit(context: Any, builder: Any, *call: Any) -> Any:
        return _spread(builder, builder.load(_address(context, builder, *call)))

    return _VECTOR(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, at: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, values), _FLOATS.as_pointer())
        builder.store(values[2], address, align=4)

    return types.none(array, types.intp, vector), emit


@intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Begin to bring a float into the second-level cache."""

    def emit(context: Any, builder: Any, *call: Any) -> None:
        address = builder.bitcast(_address(context, builder, *call), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 2, 1))])

    return types.none(array, types.intp), emit


@intrinsic
def at_least(_: Any, vector: Any, floor: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        least = _spread(builder, values[1])
        return builder.select(builder.fcmp_ordered(">", values[0], least), values[0], least)

    return _VECTOR(vector, types.float32), emit


def _define(operation: Callable[..., Any], instruction: str) -> None:
    type_callable(operation)(lambda _: lambda left, right: _VECTOR if right == _VECTOR else None)

    @lower_builtin(operation, types.Any, Vector)
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, right = values
        if signature.args[0] != _VECTOR:
            left = _spread(builder, context.cast(builder, left, signature.args[0], types.float32))
        return getattr(builder, instruction)(left, right, flags=["contract"])


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


@inlined
def _product(rows: np.ndarray, first: int, step: int, taps: np.ndarray, weights: np.ndarray, at: int) -> Any:
    """Six rows, whose inputs lie `taps` floats after their starts, times a vector of weights for each input."""
    a = b = c = d = e = f = 0 * load(weights, at)
    for tap in range(len(taps)):
        weight, start = load(weights, at + tap * LANES), first + taps[tap]
        a = a + weight * broadcast(rows, start)
        b = b + weight * broadcast(rows, start + step)
        c = c + weight * broadcast(rows, start + 2 * step)
        d = d + weight * broadcast(rows, start + 3 * step)
        e = e + weight * broadcast(rows, start + 4 * step)
        f = f + weight * broadcast(rows, start + 5 * step)
    return a, b, c, d, e, f


@inlined
def _six(array: np.ndarray, at: int, step: int) -> Any:
    a, b, c = load(array, at), load(array, at + step), load(array, at + 2 * step)
    return a, b, c, load(array, at + 3 * step), load(array, at + 4 * step), load(array, at + 5 * step)


@inlined
def _put(array: np.ndarray, at: int, step: int, six: Any) -> None:
    store(array, at, six[0])
    store(array, at + step, six[1])
    store(array, at + 2 * step, six[2])
    store(array, at + 3 * step, six[3])
    store(array, at + 4 * step, six[4])
    store(array, at + 5 * step, six[5])


@inlined
def _forward(six: Any) -> Any:
    """Winograd's transform of six inputs along an axis."""
    a, b, c, d, e, f = six
    p, q, r, s = e - 4 * c, d - 4 * b, e - c, d - b
    return 4 * (a - c) + r, p + q, p - q, r + 2 * s, r - 2 * s, (f - d) - 4 * s


@inlined
def _backward(array: np.ndarray, at: int, step: int) -> None:
    """Turn six products along an axis into four outputs, in place."""
    a, b, c, d, e, f = _six(array, at, step)
    p, q, r, s = b + c, b - c, d + e, d - e
    store(array, at, a + p + r)
    store(array, at + step, q + 2 * s)
    store(array, at + 2 * step, p + 4 * r)
    store(array, at + 3 * step, q + 8 * s + f)


@kernel
def _direct(
    columns: int, step: int, floor: float, given: np.ndarray, taps: np.ndarray, weights: np.ndarray,
    bias: np.ndarray, made: np.ndarray, starts: np.ndarray, lines: np.ndarray,
) -> None:  # fmt: skip
    """Lines of outputs, from the flat indices at which they and their inputs start."""
    width = len(bias)
    for line in range(len(lines)):
        for lane in range(0, width, LANES):
            to, offset = lines[line] + lane, load(bias, lane)
            for x in range(0, columns, ROWS):
                sums = _product(given, starts[line] + x * step, step, taps, weights, lane * len(taps))
                _put(made, to + x * width, width, sums)
            for x in range(columns + ROWS - 1):  # what ran over the end is zero again
                at = to + x * width
                store(made, at, at_least(load(made, at) + offset, floor) if x < columns else 0 * offset)


@kernel
def _winograd(
    places: np.ndarray, added: np.ndarray, given: np.ndarray, taps: np.ndarray, weights: np.ndarray,
    bias: np.ndarray, made: np.ndarray, starts: np.ndarray, remaining: np.ndarray,
) -> None:  # fmt: skip
    """Blocks of outputs, from their flat indices and their distances to the far ends of the axes.

    Args:
        places: Of a block's inputs, from its start.
    """
    width, slots, deep = len(bias), len(places) + 1, len(places) > 36  # a slot a product, and one more
    row, plane = 6 * LANES, 36 * LANES
    work = np.zeros(BLOCKS * width * slots + LINE, np.float32)  # by block, vector of channels and slot
    work = work[-np.intp(work.ctypes.data) // 4 % LINE :]
    for first in range(0, len(starts), BLOCKS):
        count = min(BLOCKS, len(starts) - first)
        for block in range(count):
            for lane in range(0, width, LANES):
                start, at = starts[first + block] + lane, (block * width + lane) * slots + LANES
                for z in range(len(places) // 36):
                    for y in range(6 * z, 6 * z + 6):
                        _put(work, at + y * row, LANES, _forward(_six(given, start + places[6 * y], width)))
                    for x in range(36 * z, 36 * z + 6):
                        _put(work, at + x * LANES, row, _forward(_six(work, at + x * LANES, row)))
                for x in range(36 * deep):
                    _put(work, at + x * LANES, plane, _forward(_six(work, at + x * LANES, plane)))
        for product in range(len(places)):  # each overwrites the inputs of the one before
            for lane in range(0, width, LANES):
                for block in range(first + BLOCKS, min(first + 2 * BLOCKS, len(starts))):
                    for line in range(0, LANES, LINE):
                        prefetch(given, starts[block] + places[product] + lane + line)
                        prefetch(made, starts[block] + places[product] + lane + line)
                for block in range(0, count, ROWS):
                    at, step = product * LANES + block * width * slots, width * slots
                    sums = _product(work, at + LANES, step, taps, weights, (product * width + lane) * width)
                    _put(work, at + lane * slots, step, sums)
        for block in range(count):
            for lane in range(0, width, LANES):
                start, at = starts[first + block] + lane, (block * width + lane) * slots
                for x in range(36 * deep):
                    _backward(work, at + x * LANES, plane)
                for z in range(min(4 if deep else 1, remaining[first + block, 0])):
                    for x in range(36 * z, 36 * z + 6):
                        _backward(work, at + x * LANES, row)
                    for y in range(6 * z, 6 * z + min(4, remaining[first + block, 1])):
                        _backward(work, at + y * row, LANES)
                        for x in range(6 * y, 6 * y + min(4, remaining[first + block, 2])):
                            to, total = start + places[x], load(work, at + x * LANES) + load(bias, lane)
                            store(made, to, at_least(total + load(added, to) if len(added) else total, 0))
