"""The hooks of contraction/packed.cl.j2: a CPU's product with quantised weights, which it decodes in registers."""

from __future__ import annotations

from axfuse.codegen.emit.block import Block, Term, lane_of
from axfuse.codegen.emit.c_types import register_type
from axfuse.codegen.emit.kernel import Writer, render
from axfuse.codegen.emit.loops import declare, flat_stores, spread, with_offsets
from axfuse.graph.index import Guard, Index, IndexLike, assign, counter
from axfuse.graph.lengths import ceil_div, typical
from axfuse.graph.tensor import count, sizes
from axfuse.passes.analysis.access import own_loops
from axfuse.passes.analysis.inverse import extent, variables
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.packed import GROUP, PANEL, PackedProduct, planes_of
from axfuse.passes.lowered.values import Literal, Product, Value, choose, substituted, walk
from axfuse.passes.tiling.packed_tiles import LEFT_TYPES, packed_tile


class PackedKernel:
    group_size = 1

    def __init__(self, group: Group, writer: Writer, op: PackedProduct) -> None:
        assert group.anchor is not None
        self.writer, self.op, self.width = writer, op, writer.target.vector_width
        left, zero, _, _, *self._words = group.anchor.inputs
        *rows, self._column = own_loops(group.anchor)
        self._rows, self._term, self._block = variables(rows), own_loops(left)[-1], own_loops(zero)[-1]
        self._factor_column, self._blocks = own_loops(zero)[0], sizes(zero)[1]
        self._left, *factors = with_offsets(group.operands[:4])
        self._factors = dict(zip(("zero", "scale", "shift"), factors))
        self._stores = flat_stores(group.stores)
        self.m, self.n, self.k = extent(self._rows), typical(sizes(zero)[0]), typical(sizes(left)[-1])
        self.groups, self.panels, self.planes = ceil_div(self.k, GROUP), ceil_div(self.n, PANEL), planes_of(op.bits)
        self.tile = packed_tile(op, typical(self.m), self.n, self.k, writer.target)
        self.left_type = LEFT_TYPES[self.tile.method][0]
        self._items = {
            "row_block": ceil_div(self.m, self.tile.block_rows),
            "column_block": ceil_div(self.panels, self.tile.block_panels),
        }
        self.work_items = self._items["row_block"] * self._items["column_block"]
        # Several tiles of rows share the work of decoding a panel, unless the codes are whole bytes already.
        shared = self.tile.block_rows > self.tile.rows and (op.bits < 8 or op.left == "float")
        self.stages = shared and self.k * PANEL * 4 <= 2**20
        # Pairs of bytes add up in 16 bits, for so many quads.
        self.chain = min(2**15 // (2 * 128 * (2**op.bits - 1)), op.block // 4)

    def body(self) -> str:
        return render("contraction/packed", kernel=self, index=self.writer.index_type)

    def is_always(self, name: str, number: int) -> bool:
        factor = self._factors[name]
        return isinstance(factor, Literal) and factor.number == number

    # Hooks

    def dot(self, method: str) -> str:
        return self.writer.helper(f"dot_{method}_x", self.width)

    def decode_item(self) -> str:
        return declare(self.writer, "item", self._items)

    def left(self) -> str:
        """Declares `x0` and `x1`, the two halves of a group of the row `m`."""
        block = Block(self.writer, width=16)
        for half in (0, 1):
            term = counter("group", self.groups) * GROUP + half * 16 + lane_of(16)
            at = spread(counter("m", self.m), self._rows) | assign([self._term], [term])
            self._declare(block, f"x{half}", self._left, at, Guard(term, self.k))
        return str(block)

    def factors(self, part: int, vector: int) -> str:
        """Declares `zero`, `scale` and `shift` with the vector's number, for one block of the group."""
        block, per_group = Block(self.writer, width=self.width), GROUP // self.op.block
        column = counter("panel", self.panels) * PANEL + vector * self.width + lane_of(self.width)
        number = counter("group", self.groups) * per_group + part
        at = assign([self._factor_column, self._block], [column, number])
        for name, value in self._factors.items():
            self._declare(block, f"{name}{vector}", value, at, Guard(column, self.n), Guard(number, self._blocks))
        return str(block)

    def _declare(self, block: Block, name: str, value: Value, at: dict[Index, IndexLike], *guards: Guard) -> None:
        (placed,) = substituted([value], at)
        text = block.widened(choose(guards, placed, Literal(value.dtype, (), 0)), block.width)
        block.lines.append(f"const {register_type(value.dtype, block.width)} {name} = {text};")

    def words(self, plane: int) -> str:
        """A pointer to the panel's vectors."""
        self.writer.reaches(count(self._words[plane]))
        start = f"(long)panel * {self.groups * self.planes[plane].bits * PANEL}"
        return f"(global const uint *){self.writer.buffer(self._words[plane])} + {start}"

    def store(self, width: int) -> str:
        """The epilogue for `product`, which is the row `m` at `n_vector`."""
        column = counter("n_vector", self.n // width) * width + lane_of(width)
        at = spread(counter("m", self.m), self._rows) | assign([self._column], [column])
        products = [value for value in walk(store.value for store in self._stores) if isinstance(value, Product)]
        block = Block(self.writer, at, width, dict.fromkeys(products, Term("product", width)))
        for store in self._stores:
            block.store(store)
        return str(block)
