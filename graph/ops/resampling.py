"""Upsampling by whole factors."""

from __future__ import annotations

from axfuse.graph.axes import Axes, AxisNames, as_names
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.ops.windows import PerAxis, Window, per_axis, positive, tap_axes
from axfuse.graph.primitives.elementwise import absolute, narrow, where, widen
from axfuse.graph.primitives.leaves import formula, iota
from axfuse.graph.primitives.views import align, fold_by_name, positions, view_by_name
from axfuse.graph.tensor import Tensor, check_tensors


def upsample(
    x: Tensor, scale: PerAxis, mode: str = "nearest", align_corners: bool = True, over: AxisNames | None = None
) -> Tensor:
    """`x` stretched by a whole factor along some axes: `scale={"H": 2, "W": 3}`, or `scale=2, over=("H", "W")`.

    `mode` is "nearest" or "linear". With `align_corners`, linear maps the first and last samples onto each other;
    without it, the outer edges of their cells.
    """
    check_tensors("upsample", x)
    if mode not in ("nearest", "linear"):
        raise Error(f'upsample takes mode="nearest" or mode="linear", but got {mode!r}.')
    if over is None and not hasattr(scale, "keys"):
        raise AxisError(f'say which axes to upsample, as in scale={{"H": 2}} or over="H": got only scale={scale!r}.')
    names = as_names(scale if over is None else over)  # type: ignore[arg-type]
    x.axes.positions(names, "upsample along")
    given = per_axis(scale, dict.fromkeys(names), "scale", 1)
    factors = {name: positive(factor, f'the scale on "{name}"') for name, factor in given.items()}
    if mode == "nearest":
        axes = x.axes.resized({name: x.axes[name].extent * factor for name, factor in factors.items()})
        at = positions(axes)
        return view_by_name(x, axes, {name: at[name] // factor for name, factor in factors.items()})
    result = widen(x)
    for name in reversed(x.axes.names):  # the innermost axis vectorises worst, so it goes while the data is smallest
        if factors.get(name, 1) > 1:
            result = _interpolate(result, name, factors[name], align_corners)
    return narrow(result, x)


def _interpolate(x: Tensor, name: str, factor: int, align_corners: bool) -> Tensor:
    """Each sample adds a triangle to a window of the result. So the gradient is a sum over a window, not a scatter."""
    length = x.axes[name].extent
    taps, before = (3 * factor - 2, factor - 1) if align_corners else (2 * factor - factor % 2, factor // 2)
    window = Window(name, taps, stride=factor, dilation=1, before=before, after=0)
    (tap,) = tap_axes(x.axes, [window])

    # How far the result's position lies from the sample, as an exact fraction of the samples' spacing.
    plane = Axes([x.axes[name], tap])
    sample, offset = positions(plane)[name], positions(plane)[tap.name] - before
    if align_corners:
        distance = formula(offset * (length - 1) - sample * (factor - 1), plane, x.dtype)
        spacing = formula(length * factor - 1, (), x.dtype)
    else:
        distance, spacing = formula(offset * 2 + 1 - factor, plane, x.dtype), formula(2 * factor, (), x.dtype)
        here = iota(plane, name)
        beyond_the_ends = where(distance < 0, here == 0, here == formula(length - 1))
        distance = where(beyond_the_ends, 0, distance)
    weight = (spacing - absolute(distance)) * (1 / spacing)

    axes = Axes([*x.axes, tap])
    shares = align(x, axes, "upsample") * weight
    if align_corners:  # the window is wider than the triangle
        shares = where(weight > 0, shares, 0)
    at = positions(axes)
    stretched = x.axes.resized({name: length * factor})
    return fold_by_name(shares, stretched, {name: window.position(at[name], at[tap.name])})
