"""Rotary position embedding."""

from __future__ import annotations

from numbers import Real

import numpy as np

from axfuse.graph.axes import Axes
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.primitives.elementwise import cast, cos, narrow, sin, widen
from axfuse.graph.primitives.leaves import constant, iota
from axfuse.graph.primitives.views import align, flip, merge, split, within
from axfuse.graph.tensor import Tensor, check_tensors


def rotary_embedding(
    x: Tensor, over: str, positions: str | Tensor, base: float = 10000.0, interleaved: bool = False
) -> Tensor:
    """`x` with pair `i` of its `D` features on `over` turned by the angle `position * base ** (-2 * i / D)`.

    `positions` is the name of the axis that counts them from 0, or a tensor of them. Feature `i` pairs with
    `i + D / 2`, as in Hugging Face's Llama, or with its neighbour if `interleaved`.
    """
    check_tensors("rotate", x)
    width = x.shape[x.axes.position(over, "rotate the features on")]
    if width is None or width % 2:
        raise AxisError(f'rotary_embedding needs a known, even length on "{over}", but got {x.axes}.')
    if not isinstance(base, Real) or not float(base) > 0:
        raise Error(f"the base of a rotary embedding is a number above 0, but got {base!r}.")
    if isinstance(positions, str):
        positions = iota([x.axes[x.axes.position(positions, "count positions along")]], positions)
    wide, side = widen(x), x.axes.fresh_name("side")
    positions = cast(within(positions, x.axes.without(over), "the positions"), wide.dtype)

    rates = constant(float(base) ** (np.arange(width // 2) * -2 / width), over, dtype=wide.dtype)
    angles = align(positions, Axes([*positions.axes, *rates.axes]), "rotate") * rates
    parts = {over: width // 2, side: 2} if interleaved else {side: 2, over: width // 2}
    pairs = split(wide, over, parts)
    partners = flip(pairs, side) * (iota({side: 2}, side, wide.dtype) * 2 - 1)
    return narrow(merge(pairs * cos(angles) + partners * sin(angles), list(parts), over), x)
