"""What the attention skeletons share.

Each takes a block of queries past all the keys, a tile at a time. For each row it keeps the greatest score so far, and
rescales its sums whenever that rises. Their C code has the variable `batch`.
"""

from __future__ import annotations

from collections.abc import Iterable

from axfuse.codegen.contraction.description import Operand, Position
from axfuse.codegen.emit.block import Block, Term, lane_of
from axfuse.codegen.emit.kernel import Writer
from axfuse.codegen.emit.loops import flat_stores, spread, with_offsets
from axfuse.graph.index import Index, counter, flatten
from axfuse.graph.tensor import sizes
from axfuse.passes.analysis.inverse import extent, variables
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.attention import AttentionLoopNest
from axfuse.passes.lowered.values import Product, Value, walk


class AttentionKernel:
    store_width: int

    def __init__(self, group: Group, writer: Writer) -> None:
        assert group.anchor is not None
        nest = AttentionLoopNest(group.anchor)
        self.writer, self.zeroed = writer, nest.op.zeroed.name
        self._loops = {
            "batch": variables(nest.batch),
            "m": variables(nest.rows),
            "n": variables(nest.columns),
            "key": variables([nest.key]),
            "feature": variables([nest.feature]),
        }
        self.lengths = {name: extent(loops) for name, loops in self._loops.items()}
        (self._score,), self._stores = with_offsets(group.operands[3:]), flat_stores(group.stores)
        self._operands = [Operand(x.base, flatten(x.index, sizes(x.base)), x.guards) for x in nest.operands]

    def position(self, **flat: Index) -> Position:
        flat["batch"] = counter("batch", self.lengths["batch"])
        return {loop: at for name, form in flat.items() for loop, at in spread(form, self._loops[name]).items()}

    def _with_product(self, at: Position, width: int, values: Iterable[Value]) -> Block:
        """A block in which the C variable `product` is known."""
        known: dict[Value, Term] = {x: Term("product", width) for x in walk(values) if isinstance(x, Product)}
        return Block(self.writer, at, width, known)

    def _in_row(self, along: str, width: int, values: Iterable[Value] = ()) -> Block:
        """At row `m`, and the vector `<along>_vector`."""
        vector = counter(f"{along}_vector", self.lengths[along] // width) * width + lane_of(width)
        return self._with_product(self.position(m=counter("m", self.lengths["m"]), **{along: vector}), width, values)

    def _widest_store(self, most: int) -> int:
        return next((width for width in (16, 8, 4, 2) if width <= most and self._stores_vectors(width)), 1)

    def _stores_vectors(self, width: int) -> bool:
        if self.lengths["n"] % width:
            return False
        block = self._in_row("n", width)
        return not any(block.varies(guard.position) for store in self._stores for guard in block.guards(store.guards))

    def store_results(self) -> str:
        block = self._in_row("n", self.store_width, [store.value for store in self._stores])
        for store in self._stores:
            block.store(store)
        return str(block)
