"""The hooks of contraction/handed.cl.j2: an epilogue that runs in warps of its own, the finishers.

The warps that multiply only add the bias and round, leave the tile in local memory, and go on to the next one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from axfuse.codegen.contraction.boxes import Cut
from axfuse.codegen.contraction.description import Position
from axfuse.codegen.contraction.epilogue import EarlyRead, Epilogue
from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.c_types import Term
from axfuse.codegen.emit.kernel import Writer
from axfuse.graph.dtypes import FLOAT32, HALVES
from axfuse.graph.lengths import ceil_div
from axfuse.graph.primitives import scalar
from axfuse.passes.lowered.values import Apply, Literal, Passed, Product, Store, Value, walk

_WORKING_REGISTERS = 40  # of a finisher, besides the vectors that it has in hand
_MOST_TURNS = 5


class HandedEpilogue(Epilogue):
    widths = (8, 4, 2)

    def __init__(
        self, writer: Writer, stores: Sequence[Store], position: Callable[..., Position], rows: Cut, columns: Cut
    ) -> None:
        super().__init__(writer, stores, position, rows, columns)
        self._products = self.staged
        self.biases: list[EarlyRead] = []
        self.dtype = FLOAT32  # of what is handed over
        if rounded := self._rounded_product():
            inside = set(walk([rounded]))
            biases = [(read, words) for read, words, each_row in self._vector_reads([rounded], 2) if not each_row]
            if all(isinstance(x, (Apply, Literal, Passed, Product)) for x in inside.difference(dict(biases))):
                self.biases = [EarlyRead(f"bias{n}", read, words, False) for n, (read, words) in enumerate(biases)]
                self.staged, self.dtype = [rounded], rounded.dtype

    def _rounded_product(self) -> Value | None:
        """The first value in a half type, if the product reaches the results only through that."""
        rounded = next((x for x in walk(self._values) if _rounds_to_half(x) and self._has_product(walk([x]))), None)
        return None if self._has_product(walk(self._values, lambda x: x is not rounded)) else rounded

    def _has_product(self, values: Iterable[Value]) -> bool:
        return not set(self._products).isdisjoint(values)

    def share_out(self, finishers: int, registers: int) -> None:
        """A finisher takes a block of 64 rows in `pieces`, each of so many `turns` of one vector."""
        found = self._vector_reads([store.value for store in self.stores if not store.guards], self.width)
        whole = [(read, words) for read, words, each_row in found if each_row]
        self.ahead = [EarlyRead(f"ahead{n}", read, words, True) for n, (read, words) in enumerate(whole)]
        in_hand = self.width * self.dtype.itemsize // 4 + 2 * sum(each.words for each in self.ahead)
        turns = ceil_div(64 * self.used_columns // self.width, finishers)
        most = min(max((registers - _WORKING_REGISTERS) // in_hand, 1), _MOST_TURNS)
        self.turns = min(range(1, most + 1), key=lambda each: ceil_div(turns, each) * (each + 0.5))
        self.pieces = ceil_div(turns, self.turns)

    def rounded_pair(self, name: str, sums: str) -> str:
        """Sets the word `name` to what is handed over for two sums. Each bias has its words in `<name>_now`."""
        known: dict[Value, Term] = dict.fromkeys(self._products, Term(sums, 2))
        for bias, read, _, _ in self.biases:
            known[read] = self._held(f"{bias}_now", read, 2)
        block = self._block(2, known)
        bits = block.to_memory(block.widened(self.staged[0], 2), self.dtype, 2)
        return f"{block}\n{name} = as_uint({bits});"

    def handed(self, words: str) -> str:
        """Declares `product`."""
        return f"const float{self.width} product = {Block(self.writer).from_words(words, self.dtype, self.width)};"


def _rounds_to_half(value: Value) -> bool:
    return isinstance(value, Apply) and value.dtype in HALVES and (value.op is scalar.CAST or not value.op.exact)
