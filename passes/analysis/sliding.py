"""A contraction as a convolution, or a gradient of one, whose window slides along two axes one step at a time."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass

from axfuse.graph.index import Index, Var
from axfuse.graph.lengths import Size, ceil_div, typical
from axfuse.passes.analysis.access import Access
from axfuse.passes.analysis.inverse import typical_extent, variables
from axfuse.passes.analysis.loop_nest import LoopNest


@dataclass(frozen=True)
class Window:
    """The data is read at `position + step * tap`. Each phase of a dilated window has tiles of its own."""

    position: Var
    tap: Var
    step: int

    @property
    def flipped(self) -> bool:
        return self.step < 0

    @property
    def upright_tap(self) -> Index:
        return self.tap.size - 1 - self.tap if self.flipped else self.tap

    @property
    def phases(self) -> int:
        return abs(self.step)

    def tiles(self, size: int) -> Size:
        """In each phase."""
        return ceil_div(self.position.size, size * self.phases)

    def only_slides(self, form: Index) -> bool:
        """Whether `form` depends on the position and the tap only through the element that they read."""
        reach = self.phases * (self.tap.size - 1)
        element = Var("element", self.position.size + reach) - reach * self.flipped
        return self.tap not in form.substitute({self.position: element - self.step * self.tap}).variables


@dataclass(frozen=True)
class Convolution:
    nest: LoopNest
    data: Access
    other: Access  # the filter, or the delta for a filter gradient
    windows: tuple[Window, ...]
    images: tuple[Var, ...]  # the data's other loops: those that go with the positions
    channels: tuple[Var, ...]  # and those that go with the taps
    filters: tuple[Var, ...]  # the other operand's own loops

    @property
    def taps(self) -> int:
        return self.windows[0].tap.typical

    @property
    def upright_filter(self) -> Access:
        return self.other.substitute({each.tap: each.upright_tap for each in self.windows})

    def tiles(self, size: int) -> int:
        """Typically."""
        return typical_extent(self.images) * math.prod(w.phases * typical(w.tiles(size)) for w in self.windows)


def sliding_convolution(nest: LoopNest, taps: Container[Size]) -> Convolution | None:
    """If its window is square, and has one of these numbers of `taps` along each side."""
    op = nest.op
    if nest.size(nest.batch) > 1:
        return None
    data, other = nest.operand(1 - op.weight), nest.operand(op.weight)
    own, filters = (variables(nest.at(loops)) for loops in (nest.rows, nest.columns)[:: 1 if op.weight else -1])
    summed = variables(nest.at(nest.summed))
    with_positions, with_taps = (summed, own) if op.filter_gradient else (own, summed)
    windows = []
    for form in (form for form in data.index if len(form.variables) > 1):
        position = [loop for loop in with_positions if loop in form.variables]
        tap = [loop for loop in with_taps if loop in form.variables and loop.size in taps]
        if len(form.variables) != 2 or not position or not tap:
            return None
        if not isinstance(step := form.stride(tap[0]) or 1, int):  # upsampling hides the stride
            return None
        windows.append(Window(position[0], tap[0], step))
    sliding = {loop for window in windows for loop in (window.position, window.tap)}
    tied = [*data.index, *(guard.position for guard in data.guards)]
    if len(windows) != 2 or len(sliding) != 4 or not all(w.only_slides(form) for w in windows for form in tied):
        return None
    if windows[0].tap.size != windows[1].tap.size or any(w.phases > w.position.typical for w in windows):
        return None
    images, channels = (tuple(loop for loop in loops if loop not in sliding) for loops in (with_positions, with_taps))
    return Convolution(nest, data, other, tuple(windows), images, channels, filters) if channels else None
