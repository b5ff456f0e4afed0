"""One description of dot, convolution and their gradients, as a batch of M by N products over K terms."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

from axfuse.codegen.emit.block import Block, lane_of
from axfuse.codegen.emit.c_types import Term
from axfuse.codegen.emit.kernel import Writer
from axfuse.codegen.emit.loops import Reshaper, all_forms, flat_stores, spread, with_offsets
from axfuse.codegen.emit.products import store_product
from axfuse.graph.dtypes import FLOAT32
from axfuse.graph.index import Guard, Index, IndexLike, counter, flatten, needed
from axfuse.graph.lengths import Size, typical
from axfuse.graph.tensor import Tensor, sizes
from axfuse.passes.analysis.access import Access
from axfuse.passes.analysis.inverse import extent, variables
from axfuse.passes.analysis.loop_nest import LoopNest
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.values import Choose, Literal, Product, Read, Store, Value, choose, substituted

Position = dict[Index, IndexLike]


class Operand(NamedTuple):
    """`tensor[offset]` where the guards hold, else zero."""

    tensor: Tensor
    offset: Index
    guards: tuple[Guard, ...]
    decoded: Value | None = (
        None  # a quantised weight has no buffer, but this formula, and `offset` only orders its loads
    )

    def at(self, position: Mapping[Index, IndexLike], *extra: Guard) -> Operand:
        guards = needed([*(guard.substitute(position) for guard in self.guards), *extra])
        decoded = self.decoded and substituted([self.decoded], position)[0]
        return Operand(self.tensor, self.offset.substitute(position), guards, decoded)

    def given(self, known: tuple[Guard, ...]) -> Operand:
        """Without the guards that are known to hold."""
        return self._replace(guards=tuple(guard for guard in self.guards if guard not in known))

    @property
    def value(self) -> Value:
        dtype = self.tensor.dtype
        element = self.decoded or Read(dtype, (), self.tensor, (self.offset,))
        return choose(self.guards, element, Literal(dtype, (), 0.0))


class Contraction:
    """What the skeletons share. Their C code has the variables `batch` and `part`, and `m` and `n` where it stores."""

    def __init__(self, group: Group, writer: Writer) -> None:
        assert group.anchor is not None
        nest = LoopNest(group.anchor)
        self.writer, self.nest, self.parts, self.packed = writer, nest, nest.op.parts, nest.op.packed
        self.batch_loops, self.rows, self.columns = (
            variables(nest.at(x)) for x in (nest.batch, nest.rows, nest.columns)
        )
        left, right = map(_operand, with_offsets(group.operands), map(nest.operand, (0, 1)))
        reshaper = Reshaper(all_forms(each._replace(decoded=None).value for each in (left, right)))
        self.summed = reshaper.merge(reshaper.split(variables(nest.at(nest.summed))))
        self.left, self.right = (
            reduce(Operand.at, reshaper.changes if x.decoded is None else reshaper.exact_changes, x)
            for x in (left, right)
        )
        self.stores = flat_stores(group.stores)
        self.bias_gradient: Store | None = None
        if group.bias_gradient is not None:
            kept = nest.at(sorted(loop for loop in nest.op.right if loop < nest.rank))
            offset = flatten([counter("part", self.parts)] * (self.parts > 1) + list(kept), sizes(group.bias_gradient))
            self.bias_gradient = Store(group.bias_gradient, (offset,), Product(FLOAT32, ()))
        self.in_batch = spread(counter("batch", extent(self.batch_loops)), self.batch_loops)

    @property
    def m(self) -> Size:
        return extent(self.rows)

    @property
    def n(self) -> Size:
        return extent(self.columns)

    @property
    def k(self) -> Size:
        return extent(self.summed)

    def position(self, m: Index | None = None, n: Index | None = None, k: Index | None = None) -> Position:
        position = dict(self.in_batch)
        for flat, loops in ((m, self.rows), (n, self.columns), (k, self.summed)):
            position |= {} if flat is None else spread(flat, loops)
        return position

    def skippable(self, position: Position, allowed: set[str]) -> tuple[Guard, ...]:
        """The guards that both operands have, and that depend only on the C variables `allowed`.

        Where one fails, the terms are zero times zero, and can be skipped.
        """
        left, right = (operand.at(position).guards for operand in (self.left, self.right))
        return tuple(g for g in left if g in right and all(loop.name in allowed for loop in g.position.variables))

    def store_position(self, along: str, width: int) -> Position:
        sides = {"m": counter("m", self.m), "n": counter("n", self.n)}
        if width > 1:
            length = self.m if along == "m" else self.n
            sides[along] = counter(f"{along}_vector", length // width) * width + lane_of(width)
        return self.position(**sides)

    def contiguous_stores(self, along: str, width: int) -> int:
        """How many stores can go as vectors along "m" or "n"; -1 if vectors would straddle a guard."""
        if typical(self.m if along == "m" else self.n) < width:
            return -1
        block = Block(self.writer, self.store_position(along, width), width)
        if any(block.varies(guard.position) for store in self.stores for guard in block.guards(store.guards)):
            return -1
        return sum(block.is_run(block.place(store.index[0])) for store in self.stores)

    def store_results(self, along: str, width: int, product: str, row: Position | None = None) -> str:
        """The epilogue for one result, or for a vector of them at `m_vector` or `n_vector`. `row` stands for `m`."""
        position = self.store_position(along, width) | (row or {})
        return store_product(self.writer, self.stores, position, Term(product, width))

    def store_bias_gradient(self, total: str) -> str:
        assert self.bias_gradient is not None
        block = Block(self.writer, self.store_position("n", 1), 1, {self.bias_gradient.value: Term(total)})
        block.store(self.bias_gradient)
        return str(block)


def _operand(value: Value, read: Access) -> Operand:
    padded = isinstance(value, Choose) and bool(read.guards)
    element, guards = (value.operands[0], value.guards) if isinstance(value, Choose) and padded else (value, ())
    stored = isinstance(element, Read) and element.tensor is read.base
    return Operand(read.base, flatten(read.index, sizes(read.base)), guards, None if stored else element)
