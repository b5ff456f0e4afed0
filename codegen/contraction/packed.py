"""What the kernels for a product with quantised weights share: its operands and its epilogue, at named positions."""

from __future__ import annotations

from collections.abc import Sequence

from axfuse.codegen.contraction.description import Position
from axfuse.codegen.emit.block import Block, lane_of
from axfuse.codegen.emit.c_types import Term, register_type
from axfuse.codegen.emit.kernel import Writer
from axfuse.codegen.emit.loops import flat_stores, spread, with_offsets
from axfuse.codegen.emit.products import store_product
from axfuse.graph.index import Guard, Index, assign, counter
from axfuse.graph.lengths import ceil_div, typical
from axfuse.graph.tensor import count, sizes
from axfuse.passes.analysis.access import own_loops
from axfuse.passes.analysis.inverse import extent, variables
from axfuse.passes.fusion.groups import Group
from axfuse.passes.lowered.packed import GROUP, PANEL, PackedProduct, Plane, planes_of
from axfuse.passes.lowered.values import Literal, Value, choose, substituted


class PackedKernel:
    """The templates name a row `m`, a `panel` of columns and a `group` of terms."""

    def __init__(self, group: Group, writer: Writer, op: PackedProduct) -> None:
        assert group.anchor is not None
        self.writer, self.op = writer, op
        left, zero, _, _, *self._words = group.anchor.inputs[: 4 + op.planes]
        self._further = with_offsets(group.operands[4 + op.planes :])
        *rows, self._column = own_loops(group.anchor)
        self._rows, self._term, self._block = variables(rows), own_loops(left)[-1], own_loops(zero)[-1]
        self._factor_column, self._blocks = own_loops(zero)[0], sizes(zero)[1]
        self._left, *factors = with_offsets(group.operands[:4])
        self._factors = dict(zip(("zero", "scale", "shift"), factors))
        self._stores = flat_stores(group.stores)
        self.m, self.n, self.k = extent(self._rows), typical(sizes(zero)[0]), typical(sizes(left)[-1])
        self.groups, self.panels = ceil_div(self.k, GROUP), ceil_div(self.n, PANEL)
        self.weight_type = self._words[0].dtype
        self.planes = planes_of(op.bits) or [Plane(8 * self.weight_type.itemsize, 0)]

    def constant(self, name: str) -> float | None:
        """The zero, the scale or the shift, if it is one number."""
        factor = self._factors[name]
        return factor.number if isinstance(factor, Literal) else None

    def left(self, width: int, runs: Sequence[int], group: Index | None = None) -> str:
        """Declares `x` with the number of each of these runs of `width` terms in the group."""
        block, group = Block(self.writer, width=width), counter("group", self.groups) if group is None else group
        for run in runs:
            term = group * GROUP + run * width + lane_of(width)
            self._declare(block, f"x{run}", self._left, self._left_at(term), Guard(term, self.k))
        return str(block)

    def _left_at(self, term: Index) -> Position:
        return spread(counter("m", self.m), self._rows) | assign([self._term], [term])

    def _factor_position(self, part: int, within: Index, panel: str = "panel") -> tuple[Position, list[Guard]]:
        column = counter(panel, self.panels) * PANEL + within
        number = counter("group", self.groups) * (GROUP // self.op.block) + part
        at = assign([self._factor_column, self._block], [column, number])
        return at, [Guard(column, self.n), Guard(number, self._blocks)]

    def _factors_at(self, block: Block, suffix: str, at: Position, guards: Sequence[Guard]) -> str:
        for name, value in self._factors.items():
            self._declare(block, name + suffix, value, at, *guards)
        return str(block)

    def _declare(self, block: Block, name: str, value: Value, at: Position, *guards: Guard) -> None:
        (placed,) = substituted([value], at)
        text = block.widened(choose(guards, placed, Literal(value.dtype, (), 0)), block.width)
        block.lines.append(f"const {register_type(value.dtype, block.width)} {name} = {text};")

    def words(self, plane: int, panel: str = "panel") -> str:
        """A pointer to the panel's vectors."""
        self.writer.reaches(count(self._words[plane]))
        start = f"(long){panel} * {self.groups * self.planes[plane].bits * PANEL}"
        return f"(global const uint *){self.writer.buffer(self._words[plane])} + {start}"

    def _result_at(self, width: int, suffix: str = "") -> Position:
        column = counter("n_vector", self.n // width) * width + lane_of(width)
        return spread(counter("m" + suffix, self.m), self._rows) | assign([self._column], [column])

    def store(self, width: int, suffix: str = "") -> str:
        """The epilogue for `product`, which is the row `m` at `n_vector`. The first two names may have a suffix."""
        return store_product(self.writer, self._stores, self._result_at(width, suffix), Term("product" + suffix, width))
