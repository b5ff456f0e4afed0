"""Looking through views: a node as an access to the value beneath it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from axfuse.graph.axes import Axes, numbered
from axfuse.graph.index import Guard, Index, IndexLike, Substitution, Var, as_index, assign, counters, flatten, needed
from axfuse.graph.lengths import Size, greatest, least
from axfuse.graph.primitives.views import View, conditions
from axfuse.graph.records import record
from axfuse.graph.tensor import Op, Tensor, count, sizes
from axfuse.passes.analysis.inverse import Inverse, invert

# Mentions of variables. Each reshape whose lengths do not divide multiplies them, so a long chain is cut by a copy.
LONGEST_INDEX = 128

Forms = tuple[Index, ...]
Guards = tuple[Guard, ...]
_remembered = lru_cache(maxsize=16384)  # layers repeat, and so does the arithmetic on their indices


@dataclass(frozen=True)
class Contiguous(Op):
    """A copy of the input in a buffer of its own. Every buffer is row-major, so a view beneath sets the order."""

    purpose: str = ""  # only equal purposes are merged: keeping a copy for the backward pass would cost memory
    transparent = True


def contiguous(x: Tensor, purpose: str = "") -> Tensor:
    return Tensor(Contiguous(purpose), [x], x.axes, x.dtype)


@record
class Access:
    """`base[index]` where the guards hold, and zero elsewhere."""

    base: Tensor
    index: tuple[Index, ...]
    guards: tuple[Guard, ...] = ()

    @property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(form.variables for form in (*self.index, *(g.position for g in self.guards))))

    def substitute(self, values: Substitution) -> Access:
        return Access(self.base, *_substituted(self.index, self.guards, values))

    def as_node(self, loops: Sequence[Index], axes: Axes | None = None) -> Tensor:
        """A view whose axes are `loops`."""
        own, index, guards = _over_own_loops(tuple(self.index), tuple(self.guards), tuple(loops))
        return reindex(self.base, own if axes is None else axes, index, guards)


def _substituted(index: Forms, guards: Guards, values: Substitution) -> tuple[Forms, Guards]:
    return tuple([form.substitute(values) for form in index]), needed(guard.substitute(values) for guard in guards)


@_remembered
def _over_own_loops(index: Forms, guards: Guards, loops: Forms) -> tuple[Axes, Forms, Guards]:
    lengths = [loop.size if isinstance(loop, Var) else 1 for loop in loops]
    return numbered(lengths), *_substituted(index, guards, assign(loops, counters(lengths)))


def own_loops(node: Tensor) -> tuple[Index, ...]:
    return counters(node.axes.extents)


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
    guards: Guards = ()
    first = node
    while through(node):
        if isinstance(node.op, View):
            beneath, own = _composed(index, sizes(node), node.op.index, node.op.guards, sizes(node.inputs[0]))
            if node is not first and is_too_long(beneath):
                break
            index, guards = beneath, needed(guards + own) if guards else own
        node = node.inputs[0]
    return Access(node, index, guards)


@_remembered
def _composed(
    at: Forms, extents: tuple[Size, ...], index: Forms, guards: Guards, source: tuple[Size, ...]
) -> tuple[Forms, Guards]:
    """Where a view of these `extents` reads its source for the position `at`, and under which conditions."""
    return _substituted(index, conditions(index, guards, source), assign(counters(extents), at))


def beneath_views(node: Tensor, stored: Collection[Tensor] = ()) -> Tensor:
    """The first node that is no view, or is `stored`."""
    while isinstance(node.op, View) and node not in stored:
        (node,) = node.inputs
    return node


def beneath_reshapes(node: Tensor) -> Tensor:
    """Beneath views that together only reshape."""
    seen = access(node)
    in_order = flatten(seen.index, sizes(seen.base)) == flatten(own_loops(node), sizes(node))
    return seen.base if in_order and count(seen.base) == count(node) and not seen.guards else node


def reindex(x: Tensor, axes: Axes, index: Iterable[IndexLike], guards: Iterable[Guard] = ()) -> Tensor:
    """A view of `x` that pads with zero. Views compose, and one that changes nothing is left out."""
    forms = tuple(map(as_index, index))
    seen = access(x, forms)
    if extra := conditions(forms, tuple(guards), sizes(x)) + seen.guards:
        implied = set(map(Guard, seen.index, sizes(seen.base)))
        extra = tuple(guard for guard in needed(extra) if guard not in implied)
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
    if not isinstance(x.op, View) and sorted(order) == list(order):
        return x
    return reindex(x, *_permuted(x.axes.names, sizes(x), tuple(order)))


@_remembered
def _permuted(names: tuple[str, ...], extents: tuple[Size, ...], order: tuple[int, ...]) -> tuple[Axes, Forms]:
    axes = Axes({names[axis]: extents[axis] for axis in order})
    loops = counters(axes.extents)
    return axes, tuple([loops[order.index(axis)] for axis in range(len(order))])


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
