"""The hooks of the templates for running totals."""

from __future__ import annotations

from axfuse.codegen.emit.block import Block, lane_of, scalar_expression
from axfuse.codegen.emit.c_types import Term, component, literal, register_type
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import flat_stores, spread, with_offsets
from axfuse.codegen.emit.products import store_product
from axfuse.graph.index import Index, IndexLike, assign, counter
from axfuse.graph.lengths import Size, ceil_div, product, typical
from axfuse.graph.primitives.accumulation import Accumulate
from axfuse.graph.tensor import count, sizes
from axfuse.passes.analysis.access import own_loops
from axfuse.passes.analysis.inverse import variables
from axfuse.passes.analysis.sweeps import sweep_of
from axfuse.passes.fusion.groups import Group

# In columns. Cores then share few cache lines, and the totals stay in the first cache.
_NARROWEST_STRIP, _WIDEST_STRIP = 64, 1024
_CPU_SHARE = 4096  # elements that are worth a work-item
_GPU_GROUP = 128


class RunningKernel:
    """It sees its tensor as `rows` by `length` by `columns`, and the C code has a `row`, a `step` and a `column`.

    A vector's place along the last of those that is longer than 1 is `slot` times its width.
    """

    stretch = 128  # steps, whose total is taken apart from the earlier ones, so that rounding errors do not pile up

    def __init__(self, group: Group, writer: Writer, op: Accumulate) -> None:
        assert group.anchor is not None
        node, target = group.anchor, writer.target
        self.writer, self.reverse, self._op, self._dtype = writer, op.reverse, op, node.dtype
        (self._operand,), self._stores = with_offsets(group.operands), flat_stores(group.stores)
        self._loops, self.length = own_loops(node), sizes(node)[op.axis]
        self.rows, self.columns = product(sizes(node)[: op.axis]), product(sizes(node)[op.axis + 1 :])
        self._along, self.width, self.team, _ = sweep_of(node, target)
        self.identity = literal(op.identity(node.dtype), node.dtype)
        self.ragged = (self.length if self._along else self.columns) % self.width != 0
        self.strip = self.share = 1  # the columns and the rows of a work-item
        if target.has.work_groups:
            self.group_size = self.team if self._along else min(_GPU_GROUP, target.max_group)
        else:
            for_each_core = ceil_div(typical(self.columns), ceil_div(target.units, max(typical(self.rows), 1)))
            self.strip = min(ceil_div(max(for_each_core, 1), _NARROWEST_STRIP) * _NARROWEST_STRIP, _WIDEST_STRIP)
            self.group_size, self.share = 1, max(_CPU_SHARE // max(typical(self.length * self.columns), 1), 1)
        self.strips = ceil_div(self.columns, self.strip)
        items = ceil_div(self.rows, self.share) * self.strips * self.team
        self.work_items: Size = ceil_div(items, self.group_size) * self.group_size
        writer.reaches(count(node) + self.rows + self.share + self.strip + self.stretch + 2 * self.width * self.team)

    def body(self) -> str:
        name = "along" if self._along else "across"
        return render(f"loop/running_{name}", kernel=self, index=self.writer.index_type)

    def type(self, width: int) -> str:
        return register_type(self._dtype, width)

    def columns_from(self, first: str) -> str:
        """How many its strip has."""
        index, columns = self.writer.index_type, self.writer.size(self.columns)
        if self.strips == 1:
            return columns
        return "1" if self.strip == 1 else f"min({columns} - {first}, ({index}){self.strip})"

    def combined(self, earlier: str, later: str, width: int = 1) -> str:
        return scalar_expression(self._op.combine, [earlier, later], self._dtype, width)

    def shifted(self, name: str, lanes: int, filler: str) -> str:
        """The vector, moved so many lanes onward."""
        sources = (lane + (lanes if self.reverse else -lanes) for lane in range(self.width))
        parts = (component(name, self.width, lane) if 0 <= lane < self.width else filler for lane in sources)
        return f"({self.type(self.width)})({', '.join(parts)})"

    def last(self, name: str) -> str:
        return component(name, self.width, 0 if self.reverse else self.width - 1)

    def load(self, destination: str, width: int = 1) -> str:
        block = Block(self.writer, self._position(width), width)
        text = block.widened(self._operand, width)
        return f"{block}\n{destination} = {text};"

    def store(self, name: str, width: int = 1) -> str:
        if self._dtype.itemsize < 4:  # its registers are wider, and have not wrapped around
            block = Block(self.writer)
            name = f"({block.from_memory(block.to_memory(name, self._dtype, width), self._dtype, width)})"
        if width == 1 or not any(store.guards for store in self._stores):
            return store_product(self.writer, self._stores, self._position(width), Term(name, width))
        lanes = ((self._position(width, lane), Term(component(name, width, lane))) for lane in range(width))
        return "\n".join(store_product(self.writer, self._stores, *each) for each in lanes)

    def _position(self, width: int, lane: int | None = None) -> dict[Index, IndexLike]:
        step, column, axis = counter("step", self.length), counter("column", self.columns), self._op.axis
        if width > 1:
            slot = counter("slot", (self.length if self._along else self.columns) // width)
            place = slot * width + (lane_of(width) if lane is None else lane)
            step, column = (place, column) if self._along else (step, place)
        outer = spread(counter("row", self.rows), variables(self._loops[:axis]))
        return outer | assign([self._loops[axis]], [step]) | spread(column, variables(self._loops[axis + 1 :]))
