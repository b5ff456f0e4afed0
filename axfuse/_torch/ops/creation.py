"""Converters for ops that make a tensor from numbers, or at random."""

from __future__ import annotations

from typing import Any

import axfuse as af
from axfuse._torch.registry import Call, as_tensor, converts
from axfuse._torch.tensors import Unsupported
from axfuse.graph.dtypes import INT64, is_float
from axfuse.graph.tensor import Operand, Tensor

_MOST_INTEGERS = 2**32  # to draw among. The remainder of 48 random bits then favours none by more than 1 in 65,536


@converts("empty", "empty_strided", "empty_permuted", "empty_like", "new_empty", "_efficientzerotensor")
def _empty(call: Call, *_: Any) -> Tensor:
    return call.spread(0)


@converts("full", "full_like", "fill", "copy")
def _filled(call: Call, like: Any, value: Operand, non_blocking: bool = False) -> Tensor:
    return call.spread(value)


@converts("scalar_tensor")
def _scalar(call: Call, value: Operand) -> Tensor:
    return call.spread(value)


@converts("arange.start_step")
def _range(call: Call, start: Operand, end: Operand, step: Operand) -> Tensor:
    return _steps(call, None, start=start, step=step)


@converts("prims::iota")
def _steps(call: Call, length: Any, *, start: Operand, step: Operand) -> Tensor:
    axes, dtype = call.axes(), call.wide if is_float(call.dtype) else INT64
    return af.iota(axes, axes.names[0], dtype) * as_tensor(step, dtype) + as_tensor(start, dtype)


def _unit(call: Call, dtype: Any = "float32") -> Tensor:
    return af.random_uniform(call.axes(), call.random(), dtype=dtype)


@converts("rand", "rand_like")
def _rand(call: Call, like: Any) -> Tensor:
    return _unit(call, call.dtype)


@converts("uniform")
def _uniform(call: Call, like: Tensor, low: float, high: float) -> Tensor:
    return af.random_uniform(call.axes(), call.random(), low, high, call.dtype)


@converts("randn", "randn_like")
def _randn(call: Call, like: Any) -> Tensor:
    return af.random_normal(call.axes(), call.random(), dtype=call.wide)


@converts("normal_functional")
def _normal_like(call: Call, like: Tensor, mean: Operand, std: Operand) -> Tensor:
    return _normal(call, mean, std)


@converts("normal")
def _normal(call: Call, mean: Operand, std: Operand, shape: Any = None) -> Tensor:
    noise = _randn(call, None)
    factor, shift = (call.spread_as(value, noise) for value in (std, mean))
    return noise * factor + shift


@converts("exponential")
def _exponential(call: Call, like: Tensor, rate: Operand) -> Tensor:
    """Never zero, since samplers divide by it."""
    return -af.log1p(-af.maximum(_unit(call, call.wide), 2.0**-25)) / rate


@converts("log_normal")
def _log_normal(call: Call, like: Tensor, mean: Operand, std: Operand) -> Tensor:
    return af.exp(_normal(call, mean, std))


@converts("bernoulli")
def _bernoulli(call: Call, x: Tensor, chance: Operand | None = None) -> Tensor:
    unit = _unit(call)
    return unit < call.spread_as(x if chance is None else chance, unit)


@converts("native_dropout")
def _dropout(call: Call, x: Tensor, rate: Operand, training: bool | None) -> list[Tensor]:
    if training is False:
        return [x, af.full(x.axes, True, "bool")]
    if not isinstance(rate, int | float):
        raise Unsupported("its rate changes from call to call")
    kept = af.random_uniform(x.axes, call.random()) >= rate
    return [x.astype(call.wide) * af.where(kept, as_tensor(1 / (1 - rate) if rate < 1 else 0, call.wide), 0), kept]


@converts("randint.default")
def _integers_below(call: Call, high: int, shape: Any) -> Tensor:
    return _integers(call, 0, high, shape)


@converts("randint_like.default")
def _integers_below_like(call: Call, like: Tensor, high: int) -> Tensor:
    return _integers(call, 0, high, like)


@converts("randint_like.low_dtype")
def _integers_like(call: Call, like: Tensor, low: int, high: int) -> Tensor:
    return _integers(call, low, high, like)


@converts("randint.low")
def _integers(call: Call, low: int, high: int, shape: Any) -> Tensor:
    if not (isinstance(low, int) and isinstance(high, int) and 0 < high - low <= _MOST_INTEGERS):
        raise Unsupported(f"it needs a fixed range of 1 to {_MOST_INTEGERS:,} values")
    upper, lower = ((_unit(call) * 2.0**24).astype(INT64) for _ in range(2))
    return (upper << 24 | lower) % (high - low) + low
