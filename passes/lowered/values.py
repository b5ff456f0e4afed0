"""What a kernel computes for one position of its loops, as a small expression graph.

Its depth is bounded by the rules that form kernels, so walks over it may recurse.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import field, replace
from operator import attrgetter, eq, is_
from typing import Self

from axfuse.graph.dtypes import DType, Scalar, is_float
from axfuse.graph.index import Guard, Index, Substitution, Var, needed
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import ScalarOp
from axfuse.graph.records import record
from axfuse.graph.tensor import Tensor

_DEPTH = attrgetter("depth")


@record
class Value:
    dtype: DType
    operands: tuple[Value, ...]
    depth: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.depth = 1 + max(map(_DEPTH, self.operands)) if self.operands else 1  # type: ignore[misc]

    @property
    def forms(self) -> tuple[Index, ...]:
        """The indices that this value itself holds."""
        return ()

    def substitute(self, values: Substitution) -> Self:
        return self

    def with_operands(self, operands: tuple[Value, ...]) -> Value:
        return replace(self, operands=operands)


@record
class Literal(Value):
    number: Scalar


@record
class Passed(Value):
    """The one of its group's `numbers` at `place`, which the kernel gets as an argument."""

    place: int


@record
class Position(Value):
    """An index as a number."""

    form: Index

    @property
    def forms(self) -> tuple[Index, ...]:
        return (self.form,)

    def substitute(self, values: Substitution) -> Self:
        return replace(self, form=self.form.substitute(values))


@record
class Read(Value):
    """An element of a stored tensor. The code generator flattens `index` to one offset."""

    tensor: Tensor
    index: tuple[Index, ...]

    @property
    def forms(self) -> tuple[Index, ...]:
        return self.index

    def substitute(self, values: Substitution) -> Self:
        index = tuple([form.substitute(values) for form in self.index])
        return self if all(map(is_, index, self.index)) else type(self)(self.dtype, self.operands, self.tensor, index)


@record
class Apply(Value):
    op: ScalarOp

    def with_operands(self, operands: tuple[Value, ...]) -> Value:
        return Apply(self.dtype, operands, self.op)


@record
class Choose(Value):
    """The first operand where the guards hold, else the second. Only the chosen one is evaluated."""

    guards: tuple[Guard, ...]

    @property
    def forms(self) -> tuple[Index, ...]:
        return tuple(guard.position for guard in self.guards)

    def substitute(self, values: Substitution) -> Self:
        return replace(self, guards=needed(guard.substitute(values) for guard in self.guards))


@record
class Blend(Choose):
    """A choice whose operands may both be evaluated anywhere, except that a read is made only where the guards hold."""


@record
class Cases(Value):
    """The operand at the position `which`. Kernels unroll the loops that it depends on."""

    which: Index

    @property
    def forms(self) -> tuple[Index, ...]:
        return (self.which,)

    def substitute(self, values: Substitution) -> Self:
        return replace(self, which=self.which.substitute(values))


@record
class Lookup(Value):
    """The second operand, with `row` set to the first. A row out of range is a fault of `node`, and gives zero."""

    row: Var
    node: Tensor


@record
class Entry(Value):
    """What a table has for the byte that is the first operand. The second is a read that only names the table."""


@record
class Total(Value):
    """Its operand, combined over the kernel's inner loops."""

    op: Reduce

    @property
    def sums_products(self) -> bool:
        """Whether each step can be one multiply-add."""
        (term,) = self.operands
        product = isinstance(term, Apply) and term.op is scalar.MULTIPLY
        return product and self.op.combine is scalar.ADD and is_float(self.dtype) and self.dtype.itemsize >= 4


@record
class Tally(Value):
    """Its operand, summed over a run of outer positions for each inner one. It is stored, and nothing else reads it."""


@record
class Product(Value):
    """What a template has built: a contraction's sum, or a sort's next key."""


@record
class Store:
    """`tensor[index] = value` where the guards hold."""

    tensor: Tensor
    index: tuple[Index, ...]
    value: Value
    guards: tuple[Guard, ...] = ()

    @property
    def forms(self) -> tuple[Index, ...]:
        return (*self.index, *(guard.position for guard in self.guards))


def choose(guards: Iterable[Guard], inside: Value, outside: Value) -> Value:
    guards = needed(guards)
    if any(guard.never for guard in guards):
        return outside
    return Choose(inside.dtype, (inside, outside), guards) if guards else inside


def walk(values: Iterable[Value], enter: Callable[[Value], bool] | None = None) -> list[Value]:
    """Each value once, after the operands of those that `enter` accepts."""
    found: dict[Value, None] = {}
    _visit(values, enter, found)
    return list(found)


def _visit(values: Iterable[Value], enter: Callable[[Value], bool] | None, found: dict[Value, None]) -> None:
    for value in values:
        if value not in found:
            if value.operands and (enter is None or enter(value)):
                _visit(value.operands, enter, found)
            found[value] = None


def plain_reads(values: Iterable[Value]) -> list[Read]:
    """The reads that lie outside every branch."""
    return [value for value in walk(values, lambda value: not is_conditional(value)) if isinstance(value, Read)]


def reads(values: Iterable[Value]) -> list[Read]:
    return [value for value in walk(values) if isinstance(value, Read)]


def is_conditional(value: Value) -> bool:
    return isinstance(value, (Choose, Lookup))


def transform(values: Iterable[Value], change: Callable[[Value], Value]) -> list[Value]:
    """Rebuild from the leaves up, keeping shared values shared."""
    values = list(values)
    rebuilt: dict[Value, Value] = {}
    for value in walk(values):
        operands = tuple(map(rebuilt.__getitem__, value.operands))
        rebuilt[value] = change(value if operands == value.operands else value.with_operands(operands))
    return [rebuilt[value] for value in values]


def substituted(values: Iterable[Value], loops: Substitution) -> list[Value]:
    return transform(values, lambda value: value.substitute(loops))


def substitute_stores(stores: Iterable[Store], values: Substitution) -> list[Store]:
    stores = list(stores)
    if all(map(eq, values, values.values())):
        return stores
    moved = substituted((store.value for store in stores), values)
    return [
        Store(
            store.tensor,
            tuple(form.substitute(values) for form in store.index),
            value,
            needed(guard.substitute(values) for guard in store.guards),
        )
        for store, value in zip(stores, moved)
    ]
