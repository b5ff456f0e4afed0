"""Converters for reductions and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable

import axfuse as af
from axfuse._positional import axis_at, with_units
from axfuse.graph.dtypes import INT64, carried, is_float
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.accumulation import accumulate
from axfuse.graph.primitives.reductions import norm, peak, reduce
from axfuse.graph.primitives.scalar import LOG_ADD, MULTIPLY
from axfuse.graph.tensor import Tensor
from axfuse.onnx.ops.arithmetic import as_real, divide
from axfuse.onnx.registry import Call, Numbers, converts

Names = tuple[str, ...]


def _mean(x: Tensor, over: Names) -> Tensor:
    return af.mean(x, over) if is_float(x.dtype) else divide(af.sum(x.astype(INT64), over), af.size(x, over, INT64))


def _log_sum_exp(x: Tensor, over: Names) -> Tensor:
    top = peak(x, over)
    shift = af.where(af.abs(top) == math.inf, 0, top)
    return af.log(af.sum(af.exp(x - shift), over)) + shift


_REDUCTIONS: dict[str, Callable[[Tensor, Names], Tensor]] = {
    "ReduceL1": lambda x, over: af.sum(af.abs(x), over),
    "ReduceL2": lambda x, over: norm(as_real(x), over),
    "ReduceLogSum": lambda x, over: af.log(af.sum(as_real(x), over)),
    "ReduceLogSumExp": lambda x, over: _log_sum_exp(as_real(x), over),
    "ReduceMax": lambda x, over: reduce(scalar.MAXIMUM, x, over) if x.dtype != bool else af.sum(x, over) > 0,
    "ReduceMean": _mean,
    "ReduceMin": lambda x, over: reduce(scalar.MINIMUM, x, over),
    "ReduceProd": af.prod,
    "ReduceSum": af.sum,
    "ReduceSumSquare": lambda x, over: af.sum(x * x, over),
}


@converts(*_REDUCTIONS)
def _reduce(
    call: Call, x: Tensor, axes: Numbers | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Tensor:
    over = tuple(dict.fromkeys(axis.name for axis in call.axes(x, [] if axes is None else axes)))
    over = over if over or noop_with_empty_axes else x.axes.names
    result = _REDUCTIONS[call.node.op](x.astype(carried(x.dtype)), over).astype(x.dtype)
    return with_units(result, x.axes) if keepdims else result


@converts("ArgMax", "ArgMin")
def _arg_extreme(call: Call, x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
    over, find = axis_at(x, axis).name, af.argmax if call.node.op == "ArgMax" else af.argmin
    found = af.size(x, over, "int32") - 1 - find(af.flip(x, over), over) if select_last_index else find(x, over)
    return (with_units(found, x.axes) if keepdims else found).astype(INT64)


@converts("CumSum")
def _cumsum(call: Call, x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    return af.cumsum(x, axis_at(x, call.integer(axis)).name, bool(exclusive), bool(reverse))


@converts("CumProd")
def _cumprod(call: Call, x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    return accumulate(MULTIPLY, x, axis_at(x, call.integer(axis)).name, bool(exclusive), bool(reverse))


@converts("LogCumSumExp")
def _log_cumsum_exp(call: Call, x: Tensor, *, axis: int) -> Tensor:
    return accumulate(LOG_ADD, x, axis_at(x, axis).name)
