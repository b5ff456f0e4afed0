"""A group is what one kernel does: loops, and the stores inside them. Each stored node starts as a group of its own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from axfuse.graph.dtypes import as_scalar, carried
from axfuse.graph.index import Guard, Index, Var, as_index, assign, counter, counters
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.accumulation import Accumulate
from axfuse.graph.primitives.contraction import Contract
from axfuse.graph.primitives.indexing import Gather, Scatter
from axfuse.graph.primitives.joining import Concat
from axfuse.graph.primitives.leaves import Fill, Iota
from axfuse.graph.primitives.loops import Handover, Repeat, Scope, Within
from axfuse.graph.primitives.reductions import Reduce
from axfuse.graph.primitives.scalar import Map
from axfuse.graph.primitives.sorting import Lowest, MergeRuns
from axfuse.graph.primitives.suppression import Suppress
from axfuse.graph.primitives.views import View
from axfuse.graph.tensor import Tensor, sizes
from axfuse.passes.analysis.access import Contiguous, own_loops
from axfuse.passes.analysis.inverse import variables
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.lowered.attention import Attention, AttentionLoopNest
from axfuse.passes.lowered.attention_gradient import AttentionGradient, GradientLoopNest
from axfuse.passes.lowered.exchange import Exchange
from axfuse.passes.lowered.packed import Packed, PackedProduct
from axfuse.passes.lowered.table import FromTable
from axfuse.passes.lowered.transform import Transform, weighted_terms
from axfuse.passes.lowered.values import (
    Apply,
    Cases,
    Entry,
    Literal,
    Lookup,
    Position,
    Product,
    Read,
    Store,
    Total,
    Value,
    choose,
    reads,
)
from axfuse.passes.lowered.winograd import Winograd


class Boundary(NamedTuple):
    """`reader` takes `operand` from memory, and did not join the kernel that makes it.

    `reason` is the rest of a sentence that starts with the reader, and calls the other kernel "that kernel".
    """

    reader: Tensor
    operand: Tensor
    reason: str


@dataclass(eq=False)
class Group:
    """Stores at each position of the `outer` loops, or of the `inner` ones too, over which totals are taken."""

    outer: tuple[Var, ...]
    inner: tuple[Var, ...]
    stores: list[Store]
    nodes: list[Tensor]  # every node that it computes, inlined ones too
    anchor: Tensor | None = None  # the contraction or scatter that owns the loops
    operands: tuple[Value, ...] = ()  # of the anchor
    numbers: tuple[int, ...] = ()  # the bits of its `Passed` values
    bias_gradient: Tensor | None = None  # the anchor's second result
    unrolled: bool = False  # it computes a Transform, so that only an epilogue can join it
    stencil: bool = False  # it holds a short window, written out term by term
    run: int = 0  # the outer positions that each of its tallies sums
    hoisted: bool = False  # it runs only after a variable was assigned
    late: bool = False  # it runs once the call has succeeded
    overwrites: dict[Tensor, Tensor] = field(default_factory=dict)  # variables, each with the result in its memory
    reuses: dict[Tensor, Tensor] = field(default_factory=dict)  # the same for a temporary that it is the last to read
    overwrites_carry: bool = False  # a scatter, whose base and result are the memory of a loop's carry
    follows: list[Tensor] = field(default_factory=list)  # results that it does not read, but has to wait for
    round: int = 0  # of the last measured length that it needs
    scope: Scope = frozenset()
    results: list[Tensor] = field(default_factory=list)  # the anchor's further ones. A loop's group has no kernel
    boundaries: list[Boundary] = field(default_factory=list)  # one for each read of another group's result

    _inputs: tuple[list[Value], list[Tensor]] = field(default_factory=lambda: ([], []), repr=False)  # found last

    @property
    def values(self) -> list[Value]:
        return [*self.operands, *[store.value for store in self.stores]]

    @property
    def inputs(self) -> list[Tensor]:
        if (values := self.values) != self._inputs[0]:
            self._inputs = values, list({read.tensor: None for read in reads(values)})
        return [*self._inputs[1], *self.follows] if self.follows else self._inputs[1]

    @property
    def outputs(self) -> list[Tensor]:
        second = [] if self.bias_gradient is None else [self.bias_gradient]
        return [*[store.tensor for store in self.stores], *second, *self.results]


class Lowering:
    """Writes stored nodes as groups, with all the nodes between them inlined."""

    def __init__(self, stored: set[Tensor]) -> None:
        self._stored = stored
        self._rows: Iterator[int] = itertools.count()
        self._values: dict[tuple[Tensor, tuple[Index, ...]], Value] = {}
        self._nodes: dict[Tensor, None] = {}

    def group(self, node: Tensor) -> Group:
        self._values, self._nodes, self._rows = {}, {}, itertools.count()
        group = self._group(node)
        group.nodes = [*(each for each in self._nodes if each is not node), node]
        return group

    def _group(self, node: Tensor) -> Group:
        op, loops = node.op, own_loops(node)
        if isinstance(op, Contract):
            return self._contraction(LoopNest(node))
        if isinstance(op, Attention):
            nest = AttentionLoopNest(node)
            return Group(variables(loops), (), [nest.store], [], node, nest.values(self._value))
        if isinstance(op, PackedProduct | Winograd | MergeRuns | Lowest | Suppress | Accumulate):
            operands = tuple(self._value(x, own_loops(x)) for x in node.inputs)
            return Group(variables(loops), (), [Store(node, loops, Product(node.dtype, ()))], [], node, operands)
        if isinstance(op, AttentionGradient):
            whole = Store(node, loops, Product(node.dtype, ()))
            return Group(variables(loops), (), [whole], [], node, GradientLoopNest(node).values(self._value))
        if isinstance(op, Scatter):
            return self._scatter(node, op)
        if isinstance(op, Repeat):
            handed = [x for x in node.inputs if isinstance(x.op, Handover)]
            return Group((), (), [], [], node, tuple(Read(x.dtype, (), x, ()) for x in handed))
        if not isinstance(op, Reduce):
            store = Store(node, loops, self._compute(node, loops))
            return Group(variables(loops), (), [store], [], unrolled=isinstance(op, Transform))
        loops = own_loops(node.inputs[0])
        kept = tuple(loop for axis, loop in enumerate(loops) if axis not in op.over)
        total = Total(node.dtype, (self._value(node.inputs[0], loops),), op)
        return Group(variables(kept), variables(loops[axis] for axis in op.over), [Store(node, kept, total)], [])

    def _contraction(self, nest: LoopNest) -> Group:
        node, wide = nest.node, carried(nest.node.dtype)
        operands = []
        for position in (0, 1):
            read = nest.operand(position)
            stored = read.base in self._stored
            element = Read(read.base.dtype, (), read.base, read.index) if stored else self._value(read.base, read.index)
            operands.append(choose(read.guards, element, Literal(element.dtype, (), 0.0)))
        index = nest.loops[: nest.rank]
        result: Value = Product(wide, ())
        if nest.op.biased:
            result = Apply(wide, (result, self._value(node.inputs[2], index)), scalar.ADD)
        if node.dtype != wide:
            result = Apply(node.dtype, (result,), scalar.CAST)
        if nest.op.parts > 1:
            index = (counter("part", nest.op.parts), *index)
        return Group(variables(index), (), [Store(node, index, result)], [], node, tuple(operands))

    def _scatter(self, node: Tensor, op: Scatter) -> Group:
        base, indices, updates, *keys = node.inputs
        loops = own_loops(node)
        picks = counters(sizes(indices)[op.batch :], "pick")
        at = (*loops[: op.batch], *picks)
        turn = (*loops[: op.batch], counter("turn", sizes(keys[0])[-1])) if keys else ()
        where = self._value(keys[0], turn) if keys else self._value(indices, at)
        operands = (where, self._value(updates, (*at, *loops[op.batch + 1 :])))
        return Group(
            variables(loops), variables(picks), [Store(node, loops, self._value(base, loops))], [], node, operands
        )

    def _value(self, node: Tensor, at: tuple[Index, ...]) -> Value:
        if (value := self._values.get(key := (node, at))) is None:
            stored = node in self._stored and not isinstance(node.op, Fill)
            value = self._values[key] = Read(node.dtype, (), node, at) if stored else self._compute(node, at)
        return value

    def _compute(self, node: Tensor, at: tuple[Index, ...]) -> Value:
        op, dtype = node.op, node.dtype
        self._nodes[node] = None
        if isinstance(op, Map):
            return Apply(dtype, tuple([self._value(x, at) for x in node.inputs]), op.scalar)
        if isinstance(op, Fill):
            return Literal(dtype, (), op.value)
        if isinstance(op, (Contiguous, Packed, Exchange, Handover, Within)):
            return self._value(node.inputs[0], at)
        if isinstance(op, Concat):
            return self._concat(node.inputs, op.axis, at)
        if isinstance(op, Transform):
            steps = range(len(op.matrix[0]))
            terms = [self._value(node.inputs[0], (*at[: op.axis], as_index(j), *at[op.axis + 1 :])) for j in steps]
            return Cases(dtype, tuple(weighted_terms(row, terms) for row in op.matrix), at[op.axis])
        if isinstance(op, FromTable):
            codes, table = node.inputs
            return Entry(dtype, (self._value(codes, at), self._value(table, (as_index(0),))))
        if isinstance(op, Gather):
            table, indices = node.inputs
            row, features = Var(f"row{next(self._rows)}", sizes(table)[op.batch]), at[len(indices.axes) :]
            entry = self._value(table, (*at[: op.batch], row, *features))
            return Lookup(dtype, (self._value(indices, at[: len(indices.axes)]), entry), row, node)
        here = assign(own_loops(node), at)
        if isinstance(op, Iota):
            return Position(dtype, (), op.formula.substitute(here))
        assert isinstance(op, View), op
        (source,) = node.inputs
        inside = self._value(source, tuple(form.substitute(here) for form in op.index))
        outside = Literal(dtype, (), op.fill.value if op.fill else as_scalar(0, dtype))
        return choose((guard.substitute(here) for guard in op.conditions(source.axes)), inside, outside)

    def _concat(self, parts: Sequence[Tensor], axis: int, at: tuple[Index, ...]) -> Value:
        if len(parts) == 1:
            return self._value(parts[0], at)
        half = len(parts) // 2
        length = sum(sizes(part)[axis] for part in parts[:half])
        later = (*at[:axis], at[axis] - length, *at[axis + 1 :])
        sides = self._concat(parts[:half], axis, at), self._concat(parts[half:], axis, later)
        return choose([Guard(at[axis], length)], *sides)
