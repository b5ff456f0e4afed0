"""The hooks of loop/sorted_scatter.cl.j2."""

from __future__ import annotations

from dataclasses import replace

from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.c_types import Term, literal, register_type
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import declare
from axfuse.codegen.loop.scatter import ScatterLoops
from axfuse.graph.lengths import ceil_div, typical
from axfuse.graph.primitives.indexing import Scatter
from axfuse.graph.primitives.reductions import Reduce
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.values import Literal, Product, Value
from axfuse.passes.powers import power_below


class SortedScatterKernel(ScatterLoops):
    def __init__(self, group: Group, writer: Writer, op: Scatter) -> None:
        super().__init__(group, writer, op)
        self.type, self._total = register_type(self.node.dtype, self._width), Product(self.node.dtype, ())
        self.items = self._batch * self.rows * self._vectors
        self.group_size = power_below(min(64 if self.in_place else 256, writer.target.max_group))
        self.team = self._team(writer.target.units) if op.combine else 1
        self.work_items = ceil_div(self.items, self.group_size // self.team) * self.group_size

    def _team(self, units: int) -> int:
        """Picks are seldom spread evenly, so it is sized for a row that has many times its share."""
        items, share = typical(self.items), ceil_div(typical(self.picks), typical(self.rows))
        neighbours = min(typical(self._vectors), 8, ceil_div(items, 2 * units))
        return power_below(max(min(2 * share, 2048 * units // items, self.group_size // neighbours), 1))

    def body(self) -> str:
        return render("loop/sorted_scatter", kernel=self, index=self.writer.index_type)

    def decode_item(self) -> str:
        return declare(self.writer, "item", {"batch": self._batch, "row": self.rows, "feature": self._vectors})

    def load_key(self) -> str:
        block = Block(self.writer, self._at)
        block.lines.append(f"const ulong key = {block.value(self._where).text};")
        return str(block)

    def identity(self) -> str:
        dtype = self.node.dtype
        return literal(Reduce(self.op.combine, ()).identity(dtype) if self.op.combine else 0, dtype)

    def load_base(self) -> str:
        return self._assign(self._old if self.in_place else self._store.value)

    def update(self) -> str:
        return self._assign(self._combined(self._total, self._update))

    def join(self, name: str) -> str:
        theirs = Literal(self.node.dtype, (), 0)
        return self._assign(self._combined(self._total, theirs), {theirs: Term(name, self._width)})

    def store(self) -> str:
        block = self._block({})
        block.store(replace(self._store, value=self._total))
        return str(block)

    def _block(self, known: dict[Value, Term]) -> Block:
        return Block(self.writer, self._at, self._width, {self._total: Term("total", self._width), **known})

    def _assign(self, value: Value, known: dict[Value, Term] | None = None) -> str:
        block = self._block(known or {})
        text = block.widened(value, self._width)
        return f"{block}\ntotal = {text};"
