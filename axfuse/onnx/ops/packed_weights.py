"""Converters for weights that are quantised in blocks, and whose codes share bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

import axfuse as af
from axfuse._assumptions import fixed
from axfuse._positional import axis_at, expand, leaf, make_axes, named, reshape, usual_names
from axfuse.graph.dtypes import FLOAT16, FLOAT32, INT32, is_float
from axfuse.graph.index import counters
from axfuse.graph.lengths import product
from axfuse.graph.ops.bits import float_values
from axfuse.graph.ops.block_formats import FORMATS
from axfuse.graph.ops.quantized import bits_of, packed_codes, quantized
from axfuse.graph.primitives.elementwise import narrow, widen
from axfuse.graph.primitives.fields import field
from axfuse.graph.primitives.leaves import Constant
from axfuse.graph.primitives.views import view
from axfuse.graph.tensor import Tensor, fixed_shape
from axfuse.onnx.ops.gathering import names_apart
from axfuse.onnx.ops.products import matmul, swap_last
from axfuse.onnx.ops.quantization import dequantized, in_steps, spread
from axfuse.onnx.reading import element_type
from axfuse.onnx.registry import Call, choose, converts, refuse
from axfuse.onnx.tiny import Tiny, codes_of, decoded, unpacked

_UINT8 = np.dtype("uint8")
# The levels of bitsandbytes' FP4 and NF4, and of GGUF's IQ4_NL.
_FP4 = [sign * twelfths / 12 for sign in (1, -1) for twelfths in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
]
_IQ4 = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]


def _check_blocks(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8) or block_size < 1:
        raise af.Error(f"it needs codes of 2, 4 or 8 bits in blocks, but has {bits} bits in blocks of {block_size}.")


def _shaped(x: Tensor, shape: Sequence[int], what: str, names: str = "KC") -> Tensor:
    if product(x.axes.extents) != math.prod(shape):
        raise af.AxisError(f"its {what} should have {math.prod(shape)} entries, but have the shape {x.shape}.")
    return reshape(x, shape, names[: len(shape)])


@converts("com.microsoft.MatMulNBits")
def _matmul_n_bits(
    call: Call,
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # it allows rounding `x`, which the session's `precision` decides here
    weight_prepacked: int = 0,
) -> Tensor:
    refuse(weight_prepacked=weight_prepacked)
    _check_blocks(bits, block_size)
    if 0 in data.shape:  # a projection that is left out
        y = af.full(make_axes(x.axes.names, [*x.axes.extents[:-1], N]), 0, FLOAT32)
        return narrow(y if bias is None else y + expand(bias, y.axes), x)
    blocks = -(-K // block_size)
    codes = packed_codes(_shaped(data, [N, blocks * -(-block_size * bits // 8)], "codes"), bits, K)

    def at_each_code(part: Tensor) -> Tensor:
        if groups is None:
            return spread(field(part), codes, 1, block_size)
        return af.take(part, named(groups, "G")[{"G": slice(K)}], "C").rename(G="C")

    if zeros is None:
        steps = widen(codes - 2 ** (bits - 1))
    elif is_float(zeros.dtype):
        steps = widen(codes) - widen(at_each_code(_shaped(zeros, [N, blocks], "zero points")))
    else:
        zeros = unpacked(_shaped(zeros, [N, -(-blocks * bits // 8)], "zero points"), bits, blocks)
        steps = widen(codes - at_each_code(zeros).astype(INT32))
    y = matmul(call, widen(x), swap_last(steps * widen(at_each_code(_shaped(scales, [N, blocks], "scales")))))
    return narrow(y if bias is None else y + expand(bias, y.axes), x)


@converts("com.microsoft.GatherBlockQuantized", tiny=True)
def _gather_blocks(
    call: Call,
    data: Tensor | Tiny,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | Tiny | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """An index out of range gives zeros."""
    if isinstance(data, Tiny):
        codes, zeros = in_steps(data, None if zeros is None else decoded(zeros))
    else:
        _check_blocks(bits, block_size)
        codes = packed_codes(data, bits, fixed(data.axes[-1].extent) * 8 // bits)
        zeros = (
            af.full((), 2 ** (bits - 1), INT32)
            if zeros is None
            else unpacked(codes_of(zeros), bits, scales.axes[-1].extent)
        )
    zeros = field(zeros) if zeros is not None and zeros.axes else zeros
    table = dequantized(
        codes, field(scales), zeros, quantize_axis, block_size or fixed(axis_at(codes, quantize_axis).extent)
    )
    rows = axis_at(table, gather_axis).name
    indices, count = (
        named(indices, names_apart(indices.axes.names, table.axes.names)),
        af.size(table, rows, indices.dtype),
    )
    inside = (indices >= -count) & (indices < count)
    values = af.take(table, af.where(inside, af.where(indices < 0, indices + count, indices), 0), rows)
    return narrow(af.where(af.broadcast(inside, values.axes), values, 0).order(values.axes.names), scales)


def _looked_up(levels: Sequence[float], codes: Tensor) -> Tensor:
    return af.take(leaf(np.array(levels, FLOAT32), ["level"]), codes, "level")


@converts("com.microsoft.MatMulBnb4")
def _matmul_with_levels(
    call: Call,
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Tensor:
    _check_blocks(4, block_size)
    levels = choose({"0": _FP4, "1": _NF4}, str(quant_type), "the quant_type")
    axes = af.Axes({"K": N, "C": K})
    row, column = counters(axes.extents)
    at = row * K + column
    codes = bits_of(view(_shaped(data, [-(-N * K // 2)], "codes"), axes, [at // 2]), 4 - at % 2 * 4, 4)
    scale = view(_shaped(scales, [-(-N * K // block_size)], "scales"), axes, [at // block_size])
    weights = narrow(_looked_up(levels, codes) * widen(scale), x)
    return matmul(call, x, swap_last(weights) if transB else weights)


def _nibbles(blocks: Tensor, start: int) -> Tensor:
    """The 32 codes of each block: the lower halves of 16 bytes, and then the upper ones."""
    axes = blocks.axes.resized({"C": 32})
    block, at = counters(axes.extents)
    return bits_of(view(blocks, axes, [block, start + at % 16]), at // 16 * 4, 4)


def _iq4_nl(blocks: Tensor) -> Tensor:
    low, high = (blocks[{"C": byte}].astype(INT32) for byte in (0, 1))
    return _looked_up(_IQ4, _nibbles(blocks, 2)) * float_values(low | high << 8, FLOAT16)


def _mxfp4(blocks: Tensor) -> Tensor:
    """GGUF doubles the levels and halves the scale, so its greatest exponent is a number too."""
    levels = np.arange(16, dtype=_UINT8).view(ml_dtypes.float4_e2m1fn).astype(FLOAT32) * 2 + 0
    return _looked_up(levels.tolist(), _nibbles(blocks, 1)) * _looked_up(_HALVED_POWERS, blocks[{"C": 0}])


class _Codebook(NamedTuple):
    length: int  # weights in a block
    size: int  # its bytes
    decode: Callable[[Tensor], Tensor]


_HALVED_POWERS = [2.0 ** (exponent - 128) for exponent in range(256)]
_CODEBOOKS = {"iq4_nl": _Codebook(32, 18, _iq4_nl), "mxfp4": _Codebook(32, 17, _mxfp4)}


@converts("DequantizePacked")
def _dequantize_packed(call: Call, x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int) -> Tensor:
    row = choose({f"gguf:{name}": each for name, each in (FORMATS | _CODEBOOKS).items()}, format, "the format")
    if not shape or min(shape) < 0 or shape[-1] % row.length:
        raise af.AxisError(f"{format} has blocks of {row.length}, which do not fill the shape {tuple(shape)}.")
    blocks = math.prod(shape) // row.length
    if x.dtype != _UINT8 or fixed_shape(x) != (blocks * row.size,):
        raise af.Error(f"it needs {blocks * row.size} bytes, but got {x.dtype} of shape {x.shape}.")
    names = make_axes(usual_names(len(shape)), shape).names
    if not blocks:
        values = af.full(make_axes(names, shape), 0, FLOAT32)
    elif isinstance(row, _Codebook):
        values = reshape(row.decode(reshape(x, [blocks, row.size], "KC")), shape, names)
    else:
        data = x.op.array if isinstance(x.op, Constant) else call.folder.value(x)
        values = quantized(data.reshape(*shape[:-1], -1), names, names[-1], format.removeprefix("gguf:"))
    return values.astype(element_type(output_dtype))
