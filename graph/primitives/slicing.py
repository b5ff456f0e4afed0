"""Reading and replacing a part of a tensor, at positions that are numbers or that a tensor gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from axfuse.graph.axes import Axes
from axfuse.graph.dtypes import BOOL, INT64, INTEGERS
from axfuse.graph.errors import AxisError
from axfuse.graph.index import Guard
from axfuse.graph.lengths import Size
from axfuse.graph.measured import Measured
from axfuse.graph.primitives.elementwise import cast, maximum, where
from axfuse.graph.primitives.indexing import one_hot, take
from axfuse.graph.primitives.leaves import formula, full
from axfuse.graph.primitives.views import align, flip, positions, region, subscript, view, within
from axfuse.graph.tensor import Op, Operand, Tensor, check_tensors


@dataclass(frozen=True)
class Patched(Op):
    """Its first input. The other three give the same as a `Scatter` would, which can change a variable in place."""

    batch: int
    rows: str
    transparent = True

    def gradient(self, node: Tensor, upstream: Tensor, position: int) -> Tensor | None:
        return upstream if position == 0 else None


def select(x: Tensor, selection: Mapping[str, Any]) -> Tensor:
    """`x[{"H": slice(0, 8), "N": 3}]`: a slice keeps its axis and an integer drops it, as in NumPy.

    An integer, or a bound of a slice, may be a tensor without axes.
    """
    plain, picked = _parted(x, selection)
    x = subscript(x, plain) if plain or not picked else x
    for name, position in picked.items():
        x = take(x, position, name)
    return x


def set_slice(x: Tensor, selection: Mapping[str, Any], value: Operand) -> Tensor:
    """`x` with `value` in the place of `x[selection]`. `value` may be a number, or lack some of the axes."""
    check_tensors("write into", x)
    plain, picked = _parted(x, selection)
    if picked:
        name, position = picked.popitem()
        row = set_slice(take(x, position, name), plain | picked, value)
        return _patched(where(one_hot(Axes([x.axes[name]]), position, name), row, x), x, name, position, row)
    whole = _replaced(x, plain, value)
    if not plain:
        return whole
    name = max(plain, key=lambda name: not isinstance(plain[name], slice))
    axes, starts, steps, _ = region(x.axes, {name: plain[name]})
    along = Axes([axes[name]] if name in steps else [])
    indices = formula(positions(along).get(name, 0) * steps.get(name, 0) + starts[name], along, INT64)
    return _patched(whole, x, name, indices, subscript(whole, {name: plain[name]}))


def _patched(whole: Tensor, x: Tensor, name: str, indices: Tensor, rows: Tensor) -> Tensor:
    batch = x.axes.position(name)
    picks = Axes([*x.axes[:batch], *indices.axes])
    sparse = [x, align(indices, picks, "write"), align(rows, Axes([*picks, *x.axes[batch + 1 :]]), "write")]
    return Tensor(Patched(batch, name), [align(whole, x.axes, "write"), *sparse], x.axes, whole.dtype)


def _replaced(x: Tensor, selection: Mapping[str, Any], value: Operand) -> Tensor:
    axes, starts, steps, requirements = region(x.axes, selection)
    at = positions(x.axes)
    guards = [Guard(at[name] - start, 1) for name, start in starts.items() if name not in steps]
    for name, step in steps.items():
        offset = at[name] - (starts[name] if step > 0 else starts[name] + (axes[name].extent - 1) * step)
        guards.append(Guard(offset % abs(step), 1))
        at[name] = offset // abs(step)
    index = [at[name] for name in axes.names]
    selected = view(full(axes, True, BOOL), x.axes, index, guards=guards, requirements=requirements)
    if isinstance(value, Tensor):
        value = align(within(value, axes, "the slice's new value"), axes, "write")
        value = view(flip(value, [name for name, step in steps.items() if step < 0]), x.axes, index)
    return where(selected, value, x)


def _parted(x: Tensor, selection: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The integers and slices, whose tensor bounds become measured lengths, and the tensors that are positions."""
    if not isinstance(selection, Mapping):
        region(x.axes, selection)  # raises
    x.axes.positions(selection, "slice")
    plain, picked = {}, {}
    for name, chosen in selection.items():
        if isinstance(chosen, Tensor):
            picked[name] = _from_start(chosen, x.axes[name].extent, name)
        elif isinstance(chosen, slice) and any(isinstance(end, Tensor) for end in (chosen.start, chosen.stop)):
            if not isinstance(chosen.step, int | None) or (chosen.step or 1) < 0:
                raise AxisError(f'a slice on "{name}" whose bounds are tensors needs a step from 1 up.')
            start, stop = (_measured(end, x.axes[name].extent, name) for end in (chosen.start, chosen.stop))
            plain[name] = slice(start, stop, chosen.step)
        else:
            plain[name] = chosen
    return plain, picked


def _from_start(position: Tensor, length: Size, name: str, clips: bool = False) -> Tensor:
    if position.axes or position.dtype not in INTEGERS:
        raise AxisError(
            f'a position on "{name}" must be an integer with no axes, but got {position!r}. Use af.take for several.'
        )
    position = cast(position, INT64)
    wrapped = position + formula(length, (), INT64)
    return where(position >= 0, position, maximum(wrapped, 0) if clips else where(wrapped < 0, position, wrapped))


def _measured(end: Any, length: Size, name: str) -> Any:
    return Measured(_from_start(end, length, name, clips=True)) if isinstance(end, Tensor) else end
