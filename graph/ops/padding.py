"""Reading past the ends of an axis: padding from the tensor itself, and rolling."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral

from axfuse.graph.axes import Axes, Axis, Requirement
from axfuse.graph.dtypes import Scalar
from axfuse.graph.errors import AxisError, Error
from axfuse.graph.lengths import Size
from axfuse.graph.primitives import views
from axfuse.graph.primitives.elementwise import clip, maximum
from axfuse.graph.primitives.joining import concat
from axfuse.graph.primitives.leaves import formula, iota
from axfuse.graph.primitives.views import align, as_pair, positions, view_by_name
from axfuse.graph.tensor import Tensor, check_tensors


def pad(x: Tensor, amounts: Mapping[str, int | Sequence[int]], value: Scalar = 0, mode: str = "constant") -> Tensor:
    """`x` made longer at the ends of some axes: `{"H": 1, "W": (0, 2)}`.

    The mode "constant" adds `value`, "reflect" mirrors about the end elements, "wrap" goes on from the other end, and
    "edge" repeats the end elements.
    """
    if mode != "constant" and mode not in _MODES:
        raise Error(f'the mode of pad is "constant", "reflect", "wrap" or "edge", but got {mode!r}.')
    constant = views.pad(x, amounts, value)  # this checks the other arguments
    if mode == "constant":
        return constant
    for name, amount in amounts.items():
        before, after = as_pair(amount, name)
        if before or after:
            message = f'cannot pad "{name}" in the mode "{mode}": it has length 0.'
            filled = Requirement(x.axes[name].extent, 1, message, at_least=True)
            x = _MODES[mode](view_by_name(x, x.axes, {}, requirements=[filled]), name, before, after)
    return x


def padded_positions(name: str, length: Size, before: Size, padded: Size, mode: str) -> Tensor:
    """Where in `length` elements each of `padded` reads, for amounts that need not be fixed."""
    at = iota({name: padded}, name) - formula(before)
    last = formula(length - 1, (), at.dtype)
    if mode == "reflect":
        at = last - abs(at % maximum(2 * last, 1) - last)
    return at % (last + 1) if mode == "wrap" else clip(at, 0, last)


def roll(x: Tensor, shifts: Mapping[str, int]) -> Tensor:
    """`x` moved forwards along some axes, as in `{"T": 1}`. What passes one end comes back at the other."""
    check_tensors("roll", x)
    if not isinstance(shifts, Mapping) or not all(isinstance(shift, Integral) for shift in shifts.values()):
        raise AxisError(f'roll takes integer shifts by axis name, as in {{"T": 1}}, but got {shifts!r}.')
    x.axes.positions(shifts, "roll")
    for name, shift in shifts.items():
        x = _repeated(x, x.axes, name, int(shift))
    return x


def _repeated(period: Tensor, axes: Axes, name: str, start: int) -> Tensor:
    """Copies of `period` end to end along `name`, of which one begins at the position `start`."""
    return view_by_name(period, axes, {name: (positions(axes)[name] - start) % period.axes[name].extent})


def _longer(x: Tensor, name: str, amount: int) -> Axes:
    return x.axes.resized({name: x.axes[name].extent + amount})


def _wrap(x: Tensor, name: str, before: int, after: int) -> Tensor:
    return _repeated(x, _longer(x, name, before + after), name, before)


def _reflect(x: Tensor, name: str, before: int, after: int) -> Tensor:
    def beyond(inwards: Tensor, count: int) -> Tensor:
        """Going outwards from an end. The mirror image turns round if the axis is shorter than the padding."""
        there_and_back = concat([inwards, inwards[{name: slice(-2, 0, -1)}]], name)
        return _repeated(there_and_back, x.axes.resized({name: count}), name, -1)

    head = views.flip(beyond(x[{name: slice(before + 1)}], before), name)
    return concat([head, x, beyond(views.flip(x, name)[{name: slice(after + 1)}], after)], name)


def _edge(x: Tensor, name: str, before: int, after: int) -> Tensor:
    def copies(end: int, count: int) -> Tensor:
        return align(x[{name: end}], Axes(Axis(name, count) if axis.name == name else axis for axis in x.axes), "pad")

    return concat([copies(0, before), x, copies(-1, after)], name)


_MODES: dict[str, Callable[[Tensor, str, int, int], Tensor]] = {"reflect": _reflect, "wrap": _wrap, "edge": _edge}
