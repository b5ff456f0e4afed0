"""Looking through views: a node as an access to the value beneath it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from axfuse.graph.axes import Axes, numbered
from axfuse.graph.index import Guard, Index, IndexLike, Substitution, Var, as_index, assign, counters, needed
from axfuse.graph.lengths import Size, greatest, least
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Op, Tensor, count, sizes
from axfuse.passes.analysis.inverse import Inverse, invert

# Mentions of variables. Each reshape whose lengths do not divide multiplies them, so a long chain is cut by a copy.
LONGEST_INDEX = 128


@dataclass(frozen=True)
class Contiguous(Op):
    """A copy of the input in a buffer of its own. Every buffer is row-major, so a view beneath sets the order."""

    purpose: str = ""  # only equal purposes are merged: keeping a copy for the backward pass would cost memory
    transparent = True


def contiguous(x: Tensor, purpose: str = "") -> Tensor:
    return Tensor(Contiguous(purpose), [x], x.axes, x.dtype)


@dataclass(frozen=True, eq=False)
class Access:
    """`base[index]` where the guards hold, and zero elsewhere."""

    base: Tensor
    index: tuple[Index, ...]
    guards: tuple[Guard, ...] = ()

    @property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(form.variables for form in (*self.index, *(g.position for g in self.guards))))

    def substitute(self, values: Substitution) -> Access:
        index = tuple(form.substitute(values) for form in self.index)
        return Access(self.base, index, needed(guard.substitute(values) for guard in self.guards))

    def as_node(self, loops: Sequence[Index], axes: Axes | None = None) -> Tensor:
        """A view whose axes are `loops`."""
        lengths = [loop.size if isinstance(loop, Var) else 1 for loop in loops]
        placed = self.substitute(assign(loops, counters(lengths)))
        return reindex(self.base, numbered(lengths) if axes is None else axes, placed.index, placed.guards)


def own_loops(node: Tensor) -> tuple[Index, ...]:
    return counters(sizes(node))


def is_too_long(index: Sequence[Index]) -> bool:
    return sum([form.mentions for form in index]) > LONGEST_INDEX


def pads_with_zero(node: Tensor) -> bool:
    return isinstance(node.op, View) and node.op.fill is None


def access(
    node: Tensor, at: Sequence[Index] | None = None, through: Callable[[Tensor], bool] = pads_with_zero
) -> Access:
    """`node` at the position `at`, seen through the views that `through` accepts."""
    index = own_loops(node) if at is None else tuple(at)
    if not through(node):
        return Access(node, index)
    guards: list[Guard] = []
    first = node
    while through(node):
        if isinstance(node.op, View):
            values = assign(own_loops(node), index)
            beneath = tuple(form.substitute(values) for form in node.op.index)
            if node is not first and is_too_long(beneath):
                break
            guards += [guard.substitute(values) for guard in node.op.conditions(node.inputs[0].axes)]
            index = beneath
        node = node.inputs[0]
    return Access(node, index, needed(guards))


def beneath_views(node: Tensor, stored: Collection[Tensor] = ()) -> Tensor:
    """The first node that is no view, or is `stored`."""
    while isinstance(node.op, View) and node not in stored:
        (node,) = node.inputs
    return node


def reindex(x: Tensor, axes: Axes, index: Iterable[IndexLike], guards: Iterable[Guard] = ()) -> Tensor:
    """A view of `x` that pads with zero. Views compose, and one that changes nothing is left out."""
    forms = tuple(map(as_index, index))
    outer = [*guards, *map(Guard, forms, sizes(x))]
    seen = access(x, forms)
    implied = set(map(Guard, seen.index, sizes(seen.base)))
    extra = tuple(guard for guard in needed([*outer, *seen.guards]) if guard not in implied)
    if not extra and axes.extents == sizes(seen.base) and seen.index == own_loops(seen.base):
        return seen.base
    return Tensor(View(seen.index, extra), [seen.base], axes, x.dtype)


def covering(form: Index, length: Size) -> tuple[Size, Size]:
    """The start and the length of a range that holds both an axis and all that `form` reads beyond it."""
    assert not isinstance(form.low, float) and not isinstance(form.high, float)
    start = least(form.low, 0)
    return start, greatest(form.high + 1, length) - start


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x` with the axis `order[i]` at position `i`."""
    if not isinstance(x.op, View) and all(map(operator.eq, order, range(len(order)))):
        return x
    axes = Axes(x.axes[axis] for axis in order)
    loops = counters(axes.extents)
    return reindex(x, axes, [loops[order.index(axis)] for axis in range(len(order))])


def rearrangement(node: Tensor) -> Inverse | None:
    """For a view that shows every element of its source once: its loops, as forms over the source's."""
    op, source = node.op, node.inputs[0] if node.inputs else node
    if not isinstance(op, View) or count(node) != count(source) or not count(node) or op.conditions(source.axes):
        return None
    inverse = invert(own_loops(node), op.index, own_loops(source))
    return None if inverse.free or inverse.guards else inverse


def only_rearranges(node: Tensor) -> bool:
    """Whether `node` has exactly the elements of its first input."""
    return node.op.transparent or rearrangement(node) is not None
