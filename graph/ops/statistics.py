"""Reductions that are a few steps over sums and extremes."""

from __future__ import annotations

import math
from numbers import Real

from axfuse.graph.axes import AxisNames, as_names
from axfuse.graph.errors import Error
from axfuse.graph.ops.numbers import isfinite
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.elementwise import absolute, cast, exp, log, maximum, narrow, where, widen
from axfuse.graph.primitives.reductions import peak, reduce, root, sum, var
from axfuse.graph.tensor import Tensor, check_tensors


def any(x: Tensor, over: AxisNames) -> Tensor:
    """Whether some element along `over` is not zero. That is False over an empty axis."""
    check_tensors("reduce", x)
    return reduce(scalar.MAXIMUM, cast(x != 0, "int32"), over) > 0


def all(x: Tensor, over: AxisNames) -> Tensor:
    """Whether no element along `over` is zero. That is True over an empty axis."""
    check_tensors("reduce", x)
    return ~any(x == 0, over)


def logsumexp(x: Tensor, over: AxisNames) -> Tensor:
    """`log(sum(exp(x)))` along `over`, without overflow. Where all are -inf it is -inf, with a zero gradient."""
    over, wide = as_names(over), widen(x)
    top = peak(wide, over)
    shift = where(isfinite(top), top, 0)
    total = sum(exp(wide - shift), over)
    return narrow(where(total == 0, -math.inf, log(where(total == 0, 1, total)) + shift), x)


def std(x: Tensor, over: AxisNames, correction: int = 0) -> Tensor:
    """The root of `var`. Where it is 0, so is its gradient."""
    return narrow(root(var(widen(x), over, correction)), x)


def norm(x: Tensor, over: AxisNames, p: float = 2) -> Tensor:
    """`sum(abs(x) ** p) ** (1 / p)` along `over`, for `p` from 1 to infinity. Where it is 0, so is its gradient."""
    if not isinstance(p, Real) or not float(p) >= 1:
        raise Error(f"a norm's p is a number from 1 to math.inf, but got {p!r}.")
    over, sizes = as_names(over), absolute(widen(x))
    if p == 1:
        return narrow(sum(sizes, over), x)
    if p == math.inf:
        return narrow(maximum(reduce(scalar.MAXIMUM, sizes, over), 0), x)
    top = peak(sizes, over)
    scale = where(isfinite(top) & (top > 0), top, 1)  # so that the powers neither overflow nor vanish
    scaled = (widen(x) if p == 2 else sizes) / scale
    return narrow(root(sum(scaled ** float(p), over), float(p)) * scale, x)
